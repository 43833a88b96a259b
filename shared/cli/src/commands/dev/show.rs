//! One line for each thing that happens. The JSON kinds are those of `demo`, and a few more.

use std::time::Duration;

use clap::builder::styling::AnsiColor::{self, Blue, Cyan, Green, Magenta, Red, Yellow};
use foldstream_local::{Happening, Row};
use serde_json::{Value, json};

use crate::error::Result;
use crate::input::events;
use crate::journal::Journal;
use crate::output;
use crate::reactions::{Reaction, about_handled};
use crate::report::{MAX_LAST_CELL_CHARS, attribute, cut, json_line};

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

pub(super) fn happening(happening: Happening, as_json: bool) -> Result<()> {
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
        Happening::Row(Row { id, json, .. }) => {
            let fields = json!({"projection": id.projection, "version": id.version, "key": id.key});
            let row = json.unwrap_or_else(|| if as_json { "null" } else { "(removed)" }.into());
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
            return plain(as_json, "clock", Yellow, &format!("now {now}"), &json);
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
    Line {
        kind,
        colour,
        about,
        content,
    }
    .print(as_json)
}

/// Shows what only the engine's log tells.
pub(super) fn journal(journal: &Journal, as_json: bool) -> Result<()> {
    for entry in journal.take() {
        if let Some(it) = Reaction::in_line(&entry) {
            plain(
                as_json,
                it.kind(),
                Magenta,
                &it.cells().join("  "),
                &it.to_json(),
            )?;
        }
        let (kind, fields, keys) = match &*entry.get("message") {
            "event rejected" => ("rejected", ["projection", "event"], ["consumer", "eventId"]),
            "effect failed" => ("failedEffect", ["row", "position"], ["row", "position"]),
            _ => continue,
        };
        let values = fields.map(|field| entry.get(field));
        let about = (values.join(" "), keys.into_iter().zip(values).collect());
        let content = ("reason", entry.get("reason"));
        Line {
            kind,
            colour: Yellow,
            about,
            content,
        }
        .print(as_json)?;
    }
    Ok(())
}

fn for_people(kind: &str, colour: AnsiColor, text: &str) -> Result<()> {
    let text = cut(text.trim_end(), MAX_LAST_CELL_CHARS);
    output::labelled(colour.on_default(), &format!("{kind:9} "), text)
}

/// For what holds no JSON of the user's.
fn plain(as_json: bool, kind: &str, colour: AnsiColor, text: &str, json: &Value) -> Result<()> {
    match as_json {
        true => output::line(json),
        false => for_people(kind, colour, text),
    }
}

impl Line {
    fn print(self, as_json: bool) -> Result<()> {
        let ((about, fields), (key, content)) = (self.about, self.content);
        if !as_json {
            return for_people(self.kind, self.colour, &format!("{about}  {content}"));
        }
        // These are text even where they look like JSON.
        let is_text = matches!(key, "reason" | "stream");
        let content = if is_text {
            json!(content).to_string()
        } else {
            content
        };
        json_line(self.kind, fields, key, &content)
    }
}
