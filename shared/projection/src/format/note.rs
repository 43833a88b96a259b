//! Notes on parked streams.

use foldstream_log::{EntityId, Sequence};
use jiff::Timestamp;

use super::sweep::{self, Work};
use super::{Fields, item, keys, number, text, time, unchanged};
use crate::store::{Action, Condition, Item, Key, Write};
use crate::{Consumer, Error, Failure, RetryPolicy};

const REVISION: &str = "_revision";

/// Says that a consumer acknowledged events of a stream which it could not handle, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Note {
    /// Who is held up.
    pub consumer: Consumer,
    /// The stream that is parked.
    pub stream: EntityId,
    /// The lowest sequence that failed.
    pub from: Sequence,
    /// The highest sequence that was acknowledged on the strength of this note.
    pub through: Sequence,
    /// Why `from` failed.
    pub reason: String,
    /// How many retries have failed.
    pub retries: u32,
    /// When the stream was parked.
    pub since: Timestamp,
    pub(crate) due: i64,
    /// A fresh random value at every write. A counter would start again when a note is cleared and
    /// made anew, and a slow retry of the old note could then clear the new one.
    pub(crate) revision: String,
}

impl Note {
    /// When the sweep retries it next; `None` if it waits for an operator.
    pub fn due(&self) -> Option<Timestamp> {
        Timestamp::from_millisecond(self.due).ok()
    }

    /// A note for this failure alone, not yet stored.
    pub(crate) fn new(failure: &Failure, policy: RetryPolicy, now: Timestamp) -> Self {
        Self {
            consumer: failure.consumer.clone(),
            stream: failure.stream.clone(),
            from: failure.sequence,
            through: failure.sequence,
            reason: failure.reason.clone(),
            retries: 0,
            since: now,
            due: sweep::due_after_failures(policy, 1, now),
            revision: String::new(),
        }
    }

    pub(crate) fn key(consumer: &Consumer, stream: &EntityId) -> Key {
        keys::key(keys::stream_partition(consumer, stream), "note")
    }

    pub(crate) fn decode(item: &Item) -> Result<Self, Error> {
        let fields = Fields(item);
        let consumer = match fields.text("_destination")? {
            Some(destination) => Consumer::Publisher {
                destination: destination.to_owned(),
            },
            None => Consumer::Projection {
                name: fields.required_text("_projection")?,
                version: fields.required_number("_version")?,
            },
        };
        Ok(Self {
            consumer,
            stream: fields.required_text("_stream")?.into(),
            from: fields.required_sequence("_from")?,
            through: fields.required_sequence("_through")?,
            reason: fields.required_text("_reason")?,
            retries: fields.required_number("_retries")?,
            since: fields.time("_since")?.unwrap_or_default(),
            due: fields.required_number(sweep::DUE)?,
            revision: fields.required_text(REVISION)?,
        })
    }

    /// Gives the note a new revision, and stores it in place of the one that it had.
    pub(crate) fn put(&mut self) -> Write {
        let read = std::mem::replace(&mut self.revision, ulid::Ulid::generate().to_string());
        let partition = keys::stream_partition(&self.consumer, &self.stream);
        let mut body = item([
            ("_stream", text(self.stream.as_str())),
            ("_from", number(self.from.get())),
            ("_through", number(self.through.get())),
            ("_reason", text(&self.reason)),
            ("_retries", number(self.retries)),
            ("_since", time(self.since)),
            (sweep::SHARD, text(Work::Notes.shard(&partition))),
            (sweep::DUE, number(self.due)),
            (REVISION, text(&self.revision)),
        ]);
        body.extend(match &self.consumer {
            Consumer::Projection { name, version } => {
                item([("_projection", text(name)), ("_version", number(*version))])
            }
            Consumer::Publisher { destination } => item([("_destination", text(destination))]),
        });
        Write::new(Self::key(&self.consumer, &self.stream), Action::Put(body))
            .only_if(Condition::Equal(REVISION.into(), text(read)))
    }

    /// Stores the note in place of the item that was read, even one that is not a sound note.
    pub(crate) fn put_over(&mut self, read: Option<&Item>) -> Write {
        let revision = read.and_then(|item| item.get(REVISION)).cloned();
        self.put().only_if(unchanged(REVISION, revision))
    }

    /// Deletes the note, unless more was acknowledged behind it since it was read.
    pub(crate) fn clear(&self) -> Write {
        let guard = Condition::Equal(REVISION.into(), text(&self.revision));
        Write::new(Self::key(&self.consumer, &self.stream), Action::Delete).only_if(guard)
    }
}
