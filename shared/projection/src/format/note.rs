//! Notes on parked streams, and the record of skipped events.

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

/// The runs of sequences in one stream that an operator told one consumer to pass over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Skips {
    runs: Vec<Skip>,
    /// Why the record cannot be read. A lane that knows this goes no further, since any event may be a skipped one.
    pub(crate) damage: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Skip {
    from: Sequence,
    through: Sequence,
    at: Timestamp,
}

impl Skips {
    pub(crate) fn key(consumer: &Consumer, stream: &EntityId) -> Key {
        keys::key(keys::stream_partition(consumer, stream), "skips")
    }

    pub(crate) fn decode(item: Option<&Item>) -> Result<Self, Error> {
        let Some(runs) = item
            .map(|item| Fields(item).map("_skips"))
            .transpose()?
            .flatten()
        else {
            return Ok(Self::default());
        };
        let skip = |name: &String| {
            let run = runs.map(name)?.unwrap_or(runs);
            Ok(Skip {
                from: run.required_sequence("from")?,
                through: run.required_sequence("through")?,
                at: run.time("at")?.unwrap_or_default(),
            })
        };
        Ok(Self {
            runs: runs.0.keys().map(skip).collect::<Result<_, Error>>()?,
            damage: None,
        })
    }

    /// Stands for a record that does not decode, which must hold up its own stream only.
    pub(crate) fn damaged(error: Error) -> Self {
        Self {
            runs: Vec::new(),
            damage: Some(format!("the record of skips is damaged: {error}")),
        }
    }

    /// The end of the skipped run that `sequence` lies in.
    pub(crate) fn covering(&self, sequence: Sequence) -> Option<Sequence> {
        self.around(sequence).map(|skip| skip.through).max()
    }

    /// The start of the skipped run that `sequence` lies in.
    pub(crate) fn start_of(&self, sequence: Sequence) -> Option<Sequence> {
        self.around(sequence).map(|skip| skip.from).min()
    }

    fn around(&self, sequence: Sequence) -> impl Iterator<Item = &Skip> {
        self.runs
            .iter()
            .filter(move |skip| (skip.from..=skip.through).contains(&sequence))
    }

    /// Records one more run, unless another was recorded since these were read.
    pub(crate) fn add(&self, note: &Note, through: Sequence, at: Timestamp) -> Write {
        use crate::store::AttributeValue::M;
        let count = i64::try_from(self.runs.len()).unwrap_or(i64::MAX);
        let added = Skip {
            from: note.from,
            through,
            at,
        };
        let run = |skip: &Skip| {
            let run = [
                ("from", number(skip.from.get())),
                ("through", number(skip.through.get())),
                ("at", time(skip.at)),
            ];
            (skip.from.to_string(), M(item(run)))
        };
        let body = item([
            ("_stream", text(note.stream.as_str())),
            (
                "_skips",
                M(self.runs.iter().chain([&added]).map(run).collect()),
            ),
            (REVISION, number(count + 1)),
        ]);
        let guard = unchanged(REVISION, (count > 0).then(|| number(count)));
        Write::new(Self::key(&note.consumer, &note.stream), Action::Put(body)).only_if(guard)
    }
}
