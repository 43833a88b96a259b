//! One line for each thing that happens. The JSON kinds are those of `demo`, and a few more.

use std::time::Duration;

use clap::builder::styling::AnsiColor::{self, Blue, Cyan, Green, Magenta, Red, Yellow};
use foldstream_local::{Happening, Row};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::filter::Filter;
use crate::error::Result;
use crate::input::events;
use crate::journal::Journal;
use crate::reactions::{Reaction, about_handled};
use crate::report::{MAX_LAST_CELL_CHARS, attribute, cut, json_line};
use crate::{changes, output};

/// The longest that a line of the engine's log waits to be shown.
pub(super) const JOURNAL_DELAY: Duration = Duration::from_millis(500);

struct Line {
    kind: &'static str,
    colour: AnsiColor,
    /// For people, and as JSON fields.
    about: (String, Value),
    /// The JSON key of the content, and the content.
    content: (&'static str, String),
}

pub(super) struct Screen<'a> {
    pub as_json: bool,
    pub filter: &'a Filter,
    /// How far the stack's clock is ahead of this machine's.
    pub lead: SignedDuration,
}

impl Screen<'_> {
    pub fn happening(&self, happening: Happening) -> Result<()> {
        let as_json = self.as_json;
        let reason = |text: String| ("reason", text);
        let (kind, colour, about, content) = match happening {
            Happening::Event(event) => {
                let about = (
                    format!("{} {}", event.id, event.event_type),
                    json!({"eventId": event.id}),
                );
                let content = match as_json {
                    true => events::to_line(&event),
                    false => String::from_utf8_lossy(&event.payload).into(),
                };
                ("event", Blue, about, ("event", content))
            }
            Happening::Envelope(message) => {
                let id = message.json()["id"].as_str().unwrap_or_default().to_owned();
                let body = if as_json { message.body } else { String::new() };
                (
                    "envelope",
                    Cyan,
                    (id, json!({"attributes": message.attributes})),
                    ("body", body),
                )
            }
            Happening::Row(Row {
                id, json, before, ..
            }) => {
                let fields =
                    json!({"projection": id.projection, "version": id.version, "key": id.key});
                let row = match as_json {
                    true => json.unwrap_or_else(|| "null".into()),
                    false => changes::describe(before.as_deref(), json.as_deref()).join(", "),
                };
                (
                    "row",
                    Green,
                    (format!("{} {}", id.consumer(), id.key), fields),
                    ("row", row),
                )
            }
            Happening::Effect(destination, message) => {
                let text = format!("{} to {destination}", attribute(&message, "eventId"));
                let fields = json!({"destination": destination, "attributes": message.attributes});
                ("effect", Magenta, (text, fields), ("body", message.body))
            }
            Happening::Handled(effect) => {
                let about = (
                    format!("{} to {}", effect.event_id, effect.destination),
                    about_handled(&effect),
                );
                ("effect", Magenta, about, ("body", effect.body))
            }
            Happening::Clock(now) => {
                let now = format!("{now:.0}");
                let json = json!({"kind": "clock", "now": now});
                return self.plain("clock", Yellow, &format!("now {now}"), &json);
            }
            Happening::Parked {
                consumer,
                stream,
                sequence,
                reason: why,
                ..
            } => {
                let fields = json!({"consumer": consumer, "stream": stream, "sequence": sequence});
                (
                    "parked",
                    Red,
                    (format!("{consumer} {stream}:{sequence}"), fields),
                    reason(why),
                )
            }
            Happening::Healed {
                consumer, stream, ..
            } => {
                let fields = json!({"consumer": consumer});
                ("healed", Green, (consumer, fields), ("stream", stream))
            }
            Happening::DeadLetter(letter) => {
                let about = (
                    attribute(&letter, "reason"),
                    json!({"attributes": letter.attributes}),
                );
                ("deadLetter", Red, about, ("body", letter.body))
            }
            Happening::Failed(function, why) => {
                let name = function.name();
                (
                    "failed",
                    Red,
                    (name.into(), json!({"function": name})),
                    reason(why),
                )
            }
            Happening::Chaos {
                function,
                events,
                failed,
                ..
            } => {
                let text = format!(
                    "{} {}",
                    function.name(),
                    if failed { "fails on" } else { "gets" }
                );
                let fields = json!({"function": function.name(), "failed": failed});
                let events = if as_json {
                    json!(events).to_string()
                } else {
                    events.join(" ")
                };
                ("chaos", Yellow, (text, fields), ("events", events))
            }
            _ => return Ok(()),
        };
        self.print(Line {
            kind,
            colour,
            about,
            content,
        })
    }

    /// Shows what only the engine's log tells.
    pub fn journal(&self, journal: &Journal) -> Result<()> {
        for entry in journal.take().filter(|it| self.filter.shows_logged(it)) {
            if let Some(it) = Reaction::in_line(&entry) {
                self.plain(it.kind(), Magenta, &it.cells().join("  "), &it.to_json())?;
            }
            let (kind, fields, keys) = match &*entry.get("message") {
                "event rejected" => ("rejected", ["projection", "event"], ["consumer", "eventId"]),
                "effect failed" => ("failedEffect", ["row", "position"], ["row", "position"]),
                _ => continue,
            };
            let values = fields.map(|field| entry.get(field));
            let about = (values.join(" "), keys.into_iter().zip(values).collect());
            let content = ("reason", entry.get("reason"));
            self.print(Line {
                kind,
                colour: Yellow,
                about,
                content,
            })?;
        }
        Ok(())
    }

    fn for_people(&self, kind: &str, colour: AnsiColor, text: &str) -> Result<()> {
        let text = cut(text.trim_end(), MAX_LAST_CELL_CHARS);
        let time = (Timestamp::now() + self.lead).strftime("%H:%M:%S%.3fZ");
        output::labelled(colour.on_default(), &format!("{time}  {kind:9} "), text)
    }

    /// For what holds no JSON of the user's.
    fn plain(&self, kind: &str, colour: AnsiColor, text: &str, json: &Value) -> Result<()> {
        match self.as_json {
            true => output::line(json),
            false => self.for_people(kind, colour, text),
        }
    }

    fn print(&self, line: Line) -> Result<()> {
        let ((about, fields), (key, content)) = (line.about, line.content);
        if !self.as_json {
            return self.for_people(line.kind, line.colour, &format!("{about}  {content}"));
        }
        // These are text even where they look like JSON.
        let is_text = matches!(key, "reason" | "stream");
        let content = if is_text {
            json!(content).to_string()
        } else {
            content
        };
        json_line(line.kind, fields, key, &content)
    }
}
