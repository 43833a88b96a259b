//! What the embedded stack holds after a run: briefly for people, or whole as JSON Lines.

use std::collections::BTreeSet;

use clap::builder::styling::Style;
use foldstream_local::{Accepted, Row, Stack};
use foldstream_log::Event;
use foldstream_projection::{Effect, Note};
use serde_json::json;
use serde_json::value::RawValue;

use crate::error::Result;
use crate::input::json::compact;
use crate::journal::Journal;
use crate::output::{self, count, printable};
use crate::reactions::{Reaction, about_handled};

/// Lines in a section, so that the whole report stays near one screen.
const MAX_LINES: usize = 15;
const MAX_CELL_CHARS: usize = 40;
pub(crate) const MAX_LAST_CELL_CHARS: usize = 240;

pub(crate) struct Report {
    envelopes: Vec<(Event, Accepted)>,
    in_order: usize,
    rows: Vec<Row>,
    effects: Vec<(String, Accepted)>,
    handled: Vec<Effect>,
    reactions: Vec<Reaction>,
    parked: Vec<Note>,
    dead_letters: Vec<Accepted>,
    /// The projection, the event and the reason.
    rejected: Vec<[String; 3]>,
    /// The row, the position and the reason.
    failed_effects: Vec<[String; 3]>,
}

impl Report {
    pub async fn of(stack: &Stack, journal: Journal) -> Result<Self> {
        let entries = journal.entries();
        let logged = |message: &str, fields: [&str; 3]| {
            let entries = entries
                .iter()
                .filter(|entry| entry.get("message") == message);
            let lines: BTreeSet<_> = entries
                .map(|entry| fields.map(|field| entry.get(field)))
                .collect();
            Vec::from_iter(lines)
        };
        let read = |message: Accepted| Ok((Event::from_envelope(&message.body)?, message));
        let mut envelopes = stack
            .envelopes()
            .into_iter()
            .map(read)
            .collect::<Result<Vec<_>>>()?;
        // Streams are handled side by side, so their order of arrival differs from run to run.
        envelopes
            .sort_by(|(a, _), (b, _)| (&a.entity_id, a.sequence).cmp(&(&b.entity_id, b.sequence)));
        let mut effects = stack.effects();
        effects.sort_by(|(a, x), (b, y)| (a, &x.group).cmp(&(b, &y.group)));
        let mut handled = stack.handled();
        handled.sort_by(|a, b| {
            (&a.destination, &a.row, a.position).cmp(&(&b.destination, &b.row, b.position))
        });
        let mut reactions: Vec<_> = entries.iter().filter_map(Reaction::in_line).collect();
        reactions.sort();
        Ok(Self {
            handled,
            reactions,
            envelopes,
            in_order: stack.ordered_envelopes().len(),
            rows: stack.rows().await?,
            effects,
            parked: stack.parked().await?,
            dead_letters: stack.dead_letters(),
            rejected: logged("event rejected", ["projection", "event", "reason"]),
            failed_effects: logged("effect failed", ["row", "position", "reason"]),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.sections().iter().all(|(_, lines)| lines.is_empty())
    }

    pub fn print(&self) -> Result<()> {
        if self.is_empty() {
            output::line("")?;
            return output::line("No envelope, row or effect resulted.");
        }
        for (title, lines) in self
            .sections()
            .iter()
            .filter(|(_, lines)| !lines.is_empty())
        {
            output::line("")?;
            output::labelled(Style::new().bold(), title, "")?;
            table(&lines[..lines.len().min(MAX_LINES)])
                .iter()
                .try_for_each(output::line)?;
            if let Some(more @ 1..) = lines.len().checked_sub(MAX_LINES) {
                output::line(format_args!(
                    "  ... and {more} more; --json prints them all"
                ))?;
            }
        }
        Ok(())
    }

    fn sections(&self) -> [(String, Vec<[String; 3]>); 9] {
        let envelopes = self.envelopes.iter().map(|(event, _)| {
            let payload = String::from_utf8_lossy(&event.payload).into_owned();
            [event.id.clone(), event.event_type.clone(), payload]
        });
        let rows = self.rows.iter().map(|Row { id, json, .. }| {
            let name = match id.version {
                1 => id.projection.clone(),
                _ => id.consumer().to_string(),
            };
            [
                name,
                id.key.clone(),
                json.as_deref().unwrap_or("(removed)").into(),
            ]
        });
        let effects = self.effects.iter().map(|(destination, effect)| {
            [
                attribute(effect, "eventId"),
                destination.clone(),
                effect.body.clone(),
            ]
        });
        let handled = self
            .handled
            .iter()
            .map(|it| [it.event_id.clone(), it.destination.clone(), it.body.clone()]);
        let reactions = |kind| {
            let reactions = self.reactions.iter().filter(move |it| it.kind() == kind);
            reactions.map(Reaction::cells).collect()
        };
        let parked = self.parked.iter().map(|note| {
            [
                note.consumer.to_string(),
                format!("{}:{}", note.stream, note.from),
                note.reason.clone(),
            ]
        });
        let dead_letters = self.dead_letters.iter().map(|letter| {
            [
                attribute(letter, "function"),
                count(letter.body.len(), "byte"),
                attribute(letter, "reason"),
            ]
        });
        let (sent, in_order) = (self.envelopes.len(), self.in_order);
        [
            (
                format!("Envelopes: {sent} on the topic, {in_order} on the FIFO topic"),
                envelopes.collect(),
            ),
            ("Rows, by projection and key".into(), rows.collect()),
            (
                "Timers that fired, by row and name".into(),
                reactions("timer"),
            ),
            (
                "Effects, by cause and destination".into(),
                effects.chain(handled).collect(),
            ),
            ("Commands, by stream".into(), reactions("command")),
            (
                "Effects that failed, by row and position".into(),
                self.failed_effects.clone(),
            ),
            (
                "Rejected: the projection passed over these events".into(),
                self.rejected.clone(),
            ),
            (
                "Parked: these events, and later ones of their streams, wait for a fix".into(),
                parked.collect(),
            ),
            (
                "Dead letters: records that could not be handled".into(),
                dead_letters.collect(),
            ),
        ]
    }

    pub fn print_json(&self) -> Result<()> {
        for (_, message) in &self.envelopes {
            json_line(
                "envelope",
                json!({"attributes": message.attributes}),
                "body",
                &message.body,
            )?;
        }
        for Row { id, json, .. } in &self.rows {
            let about = json!({"projection": id.projection, "version": id.version, "key": id.key});
            json_line("row", about, "row", json.as_deref().unwrap_or("null"))?;
        }
        for (destination, effect) in &self.effects {
            let about = json!({"destination": destination, "attributes": effect.attributes});
            json_line("effect", about, "body", &effect.body)?;
        }
        for effect in &self.handled {
            json_line("effect", about_handled(effect), "body", &effect.body)?;
        }
        self.reactions
            .iter()
            .try_for_each(|it| output::line(it.to_json()))?;
        for [row, position, reason] in &self.failed_effects {
            let about = json!({"row": row, "position": position});
            json_line("failedEffect", about, "reason", &json!(reason).to_string())?;
        }
        for [consumer, event, reason] in &self.rejected {
            let about = json!({"consumer": consumer, "eventId": event});
            json_line("rejected", about, "reason", &json!(reason).to_string())?;
        }
        for note in &self.parked {
            let (consumer, stream) = (note.consumer.to_string(), note.stream.as_str());
            let about =
                json!({"consumer": consumer, "stream": stream, "sequence": note.from.get()});
            json_line("parked", about, "reason", &json!(note.reason).to_string())?;
        }
        for letter in &self.dead_letters {
            json_line(
                "deadLetter",
                json!({"attributes": letter.attributes}),
                "body",
                &letter.body,
            )?;
        }
        Ok(())
    }
}

/// Prints `about` with `text` under `key`. It is spliced in, so that its numbers keep their digits.
pub(crate) fn json_line(kind: &str, about: serde_json::Value, key: &str, text: &str) -> Result<()> {
    let value = match serde_json::from_str::<&RawValue>(text) {
        Ok(json) => compact(json.get()).0,
        Err(_) => json!(text).to_string(),
    };
    let about = about.to_string();
    let about = &about[1..about.len() - 1];
    output::line(format_args!(
        r#"{{"kind":"{kind}",{about},"{key}":{value}}}"#
    ))
}

pub(crate) fn attribute(message: &Accepted, name: &str) -> String {
    message.attributes.get(name).cloned().unwrap_or_default()
}

/// Lines up the first two columns.
fn table(lines: &[[String; 3]]) -> Vec<String> {
    let limits = [MAX_CELL_CHARS, MAX_CELL_CHARS, MAX_LAST_CELL_CHARS];
    let cells = |line: &[String; 3]| [0, 1, 2].map(|at| cut(&printable(&line[at]), limits[at]));
    let lines: Vec<_> = lines.iter().map(cells).collect();
    let width = |at: usize| {
        lines
            .iter()
            .map(|line| line[at].chars().count())
            .max()
            .unwrap_or(0)
    };
    let (first, second) = (width(0), width(1));
    lines
        .iter()
        .map(|[a, b, c]| format!("  {a:first$}  {b:second$}  {c}"))
        .collect()
}

pub(crate) fn cut(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
