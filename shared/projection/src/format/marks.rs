//! Marks: which events a checkpoint was reached by. After a restore the log gives their sequences
//! to other events, and only the marks tell those from redeliveries.

use foldstream_log::{Event, Sequence};

use super::{Fields, keys, number, text, unchanged};
use crate::Error;
use crate::store::{Action, AttributeValue, Condition, Edit, Item, Key, Write};

pub(crate) const MARKS: &str = "_marks";
pub(crate) const REWOUND: &str = "_rewound";
pub(crate) const REUSED: &str = "_reused";

/// A restore takes longer than this, and writers' clocks differ by less.
pub(crate) const PAUSE_SECONDS: i64 = 60;
/// The checkpoint's own, and those from before the last pauses.
const MAX_MARKS: usize = 4;
/// Room for a ULID or a UUID.
const MAX_COMMIT_BYTES: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub(crate) sequence: Sequence,
    /// Unix seconds; 0 for an event without a time.
    pub(crate) time: i64,
    /// `None` if it is not known.
    pub(crate) commit: Option<String>,
}

impl Mark {
    pub(crate) fn of(event: &Event) -> Self {
        let commit = &event.metadata.commit_id;
        Self {
            sequence: event.sequence,
            time: event.time().map_or(0, |time| time.as_second()),
            commit: Some(match commit.len() <= MAX_COMMIT_BYTES {
                true => commit.clone(),
                false => keys::hex(&keys::digest(&[commit])[..16]),
            }),
        }
    }

    /// Whether `other`, which has this sequence, is the marked event.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.time == other.time && (self.commit.is_none() || self.commit == other.commit)
    }

    /// Within a second, commit ids decide: ours are ULIDs, which rise with the time.
    pub(crate) fn is_older_than(&self, other: &Self) -> bool {
        self.time < other.time
            || (self.time == other.time && self.commit.is_some() && self.commit < other.commit)
    }

    /// Whether one log is unlikely to hold both the marked event and `delivered`.
    pub(crate) fn contradicts(&self, delivered: &Self) -> bool {
        match delivered.sequence.cmp(&self.sequence) {
            std::cmp::Ordering::Less => self.is_older_than(delivered),
            std::cmp::Ordering::Equal => !self.is(delivered),
            std::cmp::Ordering::Greater => false,
        }
    }

    pub(crate) fn encode(&self) -> AttributeValue {
        let numbers = [number(self.sequence.get()), number(self.time)];
        AttributeValue::L(
            numbers
                .into_iter()
                .chain(self.commit.iter().map(text))
                .collect(),
        )
    }

    pub(crate) fn decode(value: &AttributeValue) -> Option<Self> {
        use AttributeValue::{L, N, S};
        let L(parts) = value else { return None };
        let [N(sequence), N(time), rest @ ..] = &parts[..] else {
            return None;
        };
        let commit = match rest.first() {
            Some(S(commit)) => Some(commit.clone()),
            _ => None,
        };
        Some(Self {
            sequence: Sequence::new(sequence.parse().ok()?),
            time: time.parse().ok()?,
            commit,
        })
    }
}

/// The marks of one checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Marks {
    /// Ascending. Empty for a checkpoint from before marks were kept.
    pub(crate) list: Vec<Mark>,
    /// In a row, this stands for [`Restores::reused`]: each row has lost other events.
    pub(crate) reused: Sequence,
}

impl Marks {
    /// A restored log's events come in any order, so one above the checkpoint may be handled before
    /// those that show the restore. The mark from before a pause is kept for them.
    pub(crate) fn advance(&mut self, event: &Event) {
        let new = Mark::of(event);
        if let Some(last) = self
            .list
            .pop()
            .filter(|last| new.time.saturating_sub(last.time) >= PAUSE_SECONDS)
        {
            self.list.push(Mark {
                commit: None,
                ..last
            });
        }
        self.list.push(new);
        self.list.drain(..self.list.len().saturating_sub(MAX_MARKS));
    }

    /// The marks that may have to make way, if the checkpoint moves on to `newest`.
    pub(crate) fn fading(&self, newest: &Mark) -> &[Mark] {
        let Some(last) = self.list.last() else {
            return &[];
        };
        let events = newest.sequence.get().saturating_sub(last.sequence.get());
        let pauses = events.min(newest.time.saturating_sub(last.time) / PAUSE_SECONDS);
        let added = usize::try_from(pauses).unwrap_or(0).min(MAX_MARKS);
        &self.list[..(self.list.len() + added).saturating_sub(MAX_MARKS)]
    }

    pub(crate) fn encode(&self) -> AttributeValue {
        let reused = (self.reused > Sequence::ZERO).then(|| number(self.reused.get()));
        AttributeValue::L(self.list.iter().map(Mark::encode).chain(reused).collect())
    }

    /// Marks only add to what is checked, so one in an unknown form is left out.
    pub(crate) fn decode(value: Option<&AttributeValue>) -> Self {
        let Some(AttributeValue::L(members)) = value else {
            return Self::default();
        };
        let reused = match members.last() {
            Some(AttributeValue::N(reused)) => Sequence::new(reused.parse().unwrap_or(0)),
            _ => Sequence::ZERO,
        };
        Self {
            list: members.iter().filter_map(Mark::decode).collect(),
            reused,
        }
    }
}

/// What restores have done to one consumer's stream. It is kept in the item that is read before any
/// of the stream's events is handled: the checkpoint, or with checkpoints in the rows, the skips.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Restores {
    /// The log has changed at this sequence or before it, and nobody has accepted that yet.
    pub(crate) rewound: Option<Sequence>,
    /// Sequences through this one have been given to two events.
    pub(crate) reused: Sequence,
}

impl Restores {
    pub(crate) fn decode(item: Option<&Item>) -> Result<Self, Error> {
        let sequence = |name| {
            item.map_or(Ok(None), |item| Fields(item).number(name))
                .map(|it| it.map(Sequence::new))
        };
        Ok(Self {
            rewound: sequence(REWOUND)?,
            reused: sequence(REUSED)?.unwrap_or_default(),
        })
    }

    /// What must be added to the ids that are made from this event, or they would be taken for repeats.
    pub(crate) fn suffix(self, event: &Event) -> String {
        let metadata = &event.metadata;
        match event.sequence <= self.reused {
            true => format!(
                "@{}",
                keys::hex(&keys::digest(&[&metadata.timestamp, &metadata.commit_id])[..8])
            ),
            false => String::new(),
        }
    }

    /// Holds while the item still says this.
    pub(crate) fn unchanged(self) -> Condition {
        let reused = Some(self.reused).filter(|it| *it > Sequence::ZERO);
        let guard = |(name, read): (&'static str, Option<Sequence>)| {
            unchanged(name, read.map(|it| number(it.get())))
        };
        Condition::All(
            [(REWOUND, self.rewound), (REUSED, reused)]
                .map(guard)
                .into(),
        )
    }

    /// Stops the stream until an operator accepts the log as it is.
    pub(crate) fn flag(self, key: Key, stream: &str, at: Sequence) -> Write {
        let at = self.rewound.map_or(at, |known| known.min(at));
        let mut edits = vec![
            Edit::Set("_stream".into(), text(stream)),
            Edit::Set(REWOUND.into(), number(at.get())),
        ];
        edits.extend(
            (self.reused > Sequence::ZERO)
                .then(|| Edit::Set(REUSED.into(), number(self.reused.get()))),
        );
        Write::new(key, Action::Update(edits))
    }
}
