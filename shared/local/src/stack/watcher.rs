//! Notices what is written and sent, by this process or any other.

use std::collections::BTreeMap;

use foldstream_lambda::trigger::{Batch, Content};
use foldstream_log::Event;
use foldstream_projection::Effect;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::resources::{self, EVENTS_TABLE};
use super::{Function, Row, Stack, rows};
use crate::broker::arn;
use crate::error::Error;
use crate::{Accepted, StreamPoller, lock};

/// Something that happened on a [`Live`](super::Live) stack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Happening {
    /// An event was appended, or with a log in PostgreSQL, relayed.
    Event(Box<Event>),
    /// The standard topic took an envelope.
    Envelope(Accepted),
    /// A row's fields changed, or it was removed.
    Row(Row),
    /// The AWS destination with this name took an effect.
    Effect(String, Accepted),
    /// A handler or a process has done an effect.
    Handled(Box<Effect>),
    /// The clock was moved, and now shows this time.
    Clock(Timestamp),
    /// A stream was parked, or now fails in another way.
    #[non_exhaustive]
    Parked {
        /// The projection as `NAME@VERSION`, or the FIFO destination.
        consumer: String,
        /// The stream's entity id.
        stream: String,
        /// The event that fails.
        sequence: i64,
        /// Why.
        reason: String,
    },
    /// A parked stream goes on.
    #[non_exhaustive]
    Healed {
        /// The projection as `NAME@VERSION`, or the FIFO destination.
        consumer: String,
        /// The stream's entity id.
        stream: String,
    },
    /// A record went to a dead-letter queue.
    DeadLetter(Accepted),
    /// An invocation failed or handed records back, for this reason. It will be made again.
    Failed(Function, String),
    /// Chaos made a delivery.
    #[non_exhaustive]
    Chaos {
        /// To whom.
        function: Function,
        /// The ids of its events, in the order given.
        events: Vec<String>,
        /// Whether it was made to fail, before or after the function ran.
        failed: bool,
    },
}

pub(super) struct Watcher {
    pub log: StreamPoller,
    views: StreamPoller,
    /// How many of each destination's messages have been reported.
    seen: BTreeMap<String, usize>,
}

impl Watcher {
    /// Watches from now on.
    pub async fn start(stack: &Stack) -> Result<Self, Error> {
        let services = stack.services();
        Ok(Self {
            log: StreamPoller::open(services, EVENTS_TABLE, "LATEST")?,
            views: resources::follow_views(services).await?,
            seen: BTreeMap::new(),
        })
    }

    pub fn appended(&mut self) -> Result<Vec<Happening>, Error> {
        let records = self.log.take_records()?;
        let events = records.iter().filter_map(event_in);
        Ok(events.map(|event| Happening::Event(event.into())).collect())
    }

    pub fn results(&mut self, stack: &Stack) -> Result<Vec<Happening>, Error> {
        let mut new = |place: &str| {
            let seen = self.seen.entry(place.into()).or_default();
            let accepted = stack.services().accepted_since(place, seen);
            accepted.into_iter().flatten()
        };
        let mut found = Vec::new();
        for envelope in new(&arn("sns", resources::TOPIC)) {
            // A log in PostgreSQL has no stream to watch.
            let event = stack
                .databases
                .log
                .as_ref()
                .and_then(|_| Event::from_envelope(&envelope.body).ok());
            found.extend(event.map(|it| Happening::Event(it.into())));
            found.push(Happening::Envelope(envelope));
        }
        let records = self.views.take_records()?;
        found.extend(
            (0..records.len()).filter_map(|place| change(&records[place], &records[..place])),
        );
        for (name, place) in stack.destinations() {
            found.extend(new(place).map(|effect| Happening::Effect(name.into(), effect)));
        }
        let handled = std::mem::take(&mut *lock(&stack.handled));
        found.extend(
            handled
                .into_iter()
                .map(|effect| Happening::Handled(effect.into())),
        );
        for queue in [resources::DEAD_LETTERS, resources::SUBSCRIBER_DEAD_LETTERS] {
            found.extend(new(queue).map(Happening::DeadLetter));
        }
        Ok(found)
    }
}

/// The event that a stream record or a queue's message holds.
pub(super) fn event_in(record: &Value) -> Option<Event> {
    let payload = json!({"Records": [record]}).to_string();
    match Batch::parse(&payload).ok()?.contents().first()? {
        Content::Event(event) => Some(Event::clone(event)),
        _ => None,
    }
}

/// What a record of the views table's stream means, if more than bookkeeping.
fn change(record: &Value, earlier: &[Value]) -> Option<Happening> {
    let [old, new] = ["OldImage", "NewImage"].map(|image| &record["dynamodb"][image]);
    if record["dynamodb"]["Keys"]["sk"]["S"] == "note" {
        return note(old, new);
    }
    let row = |image: &Value| rows::row(serde_json::from_value(image.clone()).ok()?);
    let (before, after) = (row(old).and_then(|row| row.json), row(new)?);
    let streams = match new["_checkpoints"]["M"].as_object() {
        Some(listed) => {
            let moved = listed
                .iter()
                .filter(|(stream, at)| old["_checkpoints"]["M"][stream] != **at);
            moved.map(|(stream, _)| stream.clone()).collect()
        }
        None => last_checkpoints(&after, earlier),
    };
    (before != after.json).then_some(Happening::Row(Row {
        before,
        streams,
        ..after
    }))
}

/// A step with per-stream checkpoints writes those first, and then its rows.
fn last_checkpoints(row: &Row, earlier: &[Value]) -> Vec<String> {
    let prefix = format!("stream#{}#{}#", row.id.projection, row.id.version);
    let stream = |record: &Value| {
        let image = &record["dynamodb"]["NewImage"];
        let is_its =
            image["sk"]["S"] == "checkpoint" && image["pk"]["S"].as_str()?.starts_with(&prefix);
        image["_stream"]["S"]
            .as_str()
            .filter(|_| is_its)
            .map(String::from)
    };
    let newest_first = earlier.iter().rev().map(stream);
    newest_first
        .skip_while(Option::is_none)
        .map_while(|it| it)
        .collect()
}

fn note(old: &Value, new: &Value) -> Option<Happening> {
    let image = if new.is_null() { old } else { new };
    let text = |name: &str, kind: &str| image[name][kind].as_str().map(String::from);
    let consumer = match text("_projection", "S") {
        Some(name) => format!("{name}@{}", text("_version", "N")?),
        None => text("_destination", "S")?,
    };
    let stream = text("_stream", "S")?;
    if new.is_null() {
        return Some(Happening::Healed { consumer, stream });
    }
    let is_news = old["_from"] != new["_from"] || old["_reason"] != new["_reason"];
    is_news.then_some(Happening::Parked {
        consumer,
        stream,
        sequence: text("_from", "N")?.parse().ok()?,
        reason: text("_reason", "S")?,
    })
}
