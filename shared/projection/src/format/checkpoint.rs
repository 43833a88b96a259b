//! A stream's checkpoint as an item of its own: per-stream projections and the ordered publisher.

use foldstream_log::{EntityId, Sequence};

use super::marks::{MARKS, Marks, REUSED, REWOUND, Restores};
use super::{Fields, item, keys, number, text, unchanged};
use crate::store::{Action, AttributeValue, Condition, Item, Key, Write};
use crate::{Consumer, Error};

const SEQUENCE: &str = "_sequence";
const STREAM: &str = "_stream";
const WAITING: &str = "_waiting";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub(crate) sequence: Sequence,
    /// The publisher has not yet met the stream's first live event.
    pub(crate) waiting: bool,
    pub(crate) marks: Marks,
    pub(crate) restores: Restores,
}

impl Checkpoint {
    pub(crate) fn key(consumer: &Consumer, stream: &EntityId) -> Key {
        keys::key(keys::stream_partition(consumer, stream), "checkpoint")
    }

    pub(crate) fn decode(item: Option<&Item>) -> Result<Self, Error> {
        let restores = Restores::decode(item)?;
        // A stream that was rewound to its very start has an item, and no sequence.
        let Some(item) =
            item.filter(|it| it.contains_key(SEQUENCE) || restores == Restores::default())
        else {
            return Ok(Self {
                waiting: true,
                restores,
                ..Self::default()
            });
        };
        Ok(Self {
            sequence: Fields(item).required_sequence(SEQUENCE)?,
            waiting: item.contains_key(WAITING),
            marks: Marks::decode(item.get(MARKS)),
            restores,
        })
    }

    /// Moves the checkpoint from exactly `from`, so that the rows written with it count each event once.
    pub(crate) fn advance(&self, consumer: &Consumer, stream: &EntityId, from: Sequence) -> Write {
        self.put(consumer, stream)
            .only_if(self.unless_rewound(is_at(from)))
    }

    /// Moves the checkpoint from wherever it is, unless that is further on.
    pub(crate) fn raise(&self, consumer: &Consumer, stream: &EntityId) -> Write {
        let below = Condition::AtMost(SEQUENCE.into(), self.sequence.previous().get());
        let guard = Condition::Any(vec![Condition::Absent(SEQUENCE.into()), below]);
        self.put(consumer, stream)
            .only_if(self.unless_rewound(guard))
    }

    /// The one write that lowers a checkpoint: an operator accepts a log that went back.
    pub(crate) fn lower(&self, consumer: &Consumer, stream: &EntityId, from: Sequence) -> Write {
        self.put(consumer, stream).only_if(is_at(from))
    }

    fn reused(&self) -> Option<AttributeValue> {
        (self.restores.reused > Sequence::ZERO).then(|| number(self.restores.reused.get()))
    }

    fn unless_rewound(&self, guard: Condition) -> Condition {
        Condition::All(vec![
            guard,
            Condition::Absent(REWOUND.into()),
            unchanged(REUSED, self.reused()),
        ])
    }

    fn put(&self, consumer: &Consumer, stream: &EntityId) -> Write {
        let mut item = item([(STREAM, text(stream.as_str()))]);
        let optional = [
            (
                SEQUENCE,
                (self.sequence > Sequence::ZERO).then(|| number(self.sequence.get())),
            ),
            (WAITING, self.waiting.then_some(AttributeValue::Bool(true))),
            (
                MARKS,
                (!self.marks.list.is_empty()).then(|| self.marks.encode()),
            ),
            (REUSED, self.reused()),
        ];
        item.extend(
            optional
                .into_iter()
                .filter_map(|(name, value)| Some((name.to_owned(), value?))),
        );
        Write::new(Self::key(consumer, stream), Action::Put(item))
    }
}

fn is_at(sequence: Sequence) -> Condition {
    unchanged(
        SEQUENCE,
        (sequence != Sequence::ZERO).then(|| number(sequence.get())),
    )
}
