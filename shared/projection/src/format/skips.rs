//! The record of skipped events.

use foldstream_log::{EntityId, Sequence};
use jiff::Timestamp;

use super::marks::{Mark, REWOUND, Restores};
use super::{Fields, item, keys, number, remove, set, text, time, unchanged};
use crate::store::{Action, AttributeValue, Edit, Item, Key, Write};
use crate::{Consumer, Error, Note};

const REVISION: &str = "_revision";

/// The runs of sequences in one stream that an operator told one consumer to pass over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Skips {
    runs: Vec<Skip>,
    /// Why the record cannot be read. A lane that knows this goes no further, since any event may be a skipped one.
    pub(crate) damage: Option<String>,
    /// Only with checkpoints in the rows.
    pub(crate) restores: Restores,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Skip {
    from: Sequence,
    through: Sequence,
    /// The event at `from`.
    mark: Option<Mark>,
    at: Timestamp,
}

impl Skips {
    pub(crate) fn key(consumer: &Consumer, stream: &EntityId) -> Key {
        keys::key(keys::stream_partition(consumer, stream), "skips")
    }

    pub(crate) fn decode(item: Option<&Item>) -> Result<Self, Error> {
        let restores = Restores::decode(item)?;
        let Some(runs) = item
            .map(|item| Fields(item).map("_skips"))
            .transpose()?
            .flatten()
        else {
            return Ok(Self {
                restores,
                ..Self::default()
            });
        };
        let skip = |name: &String| {
            let run = runs.map(name)?.unwrap_or(runs);
            Ok(Skip {
                from: run.required_sequence("from")?,
                through: run.required_sequence("through")?,
                mark: run.0.get("mark").and_then(Mark::decode),
                at: run.time("at")?.unwrap_or_default(),
            })
        };
        Ok(Self {
            runs: runs.0.keys().map(skip).collect::<Result<_, Error>>()?,
            damage: None,
            restores,
        })
    }

    /// Stands for a record that does not decode, which must hold up its own stream only.
    pub(crate) fn damaged(error: Error) -> Self {
        Self {
            damage: Some(format!("the record of skips is damaged: {error}")),
            ..Self::default()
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

    /// The events that were skipped, as far as they could be read.
    pub(crate) fn marks(&self) -> impl Iterator<Item = &Mark> {
        self.runs.iter().filter_map(|skip| skip.mark.as_ref())
    }

    /// Records one more run, unless another was recorded since these were read.
    pub(crate) fn add(
        &self,
        note: &Note,
        through: Sequence,
        mark: Option<Mark>,
        at: Timestamp,
    ) -> Write {
        let added = Skip {
            from: note.from,
            through,
            mark,
            at,
        };
        let runs = self.runs.iter().chain([&added]).collect();
        self.replace(&note.consumer, &note.stream, runs, Vec::new())
    }

    /// Lets a rewound stream go on, without the runs after `kept`, which were of other events.
    pub(crate) fn rewind(&self, consumer: &Consumer, stream: &EntityId, kept: Sequence) -> Write {
        let cut = |skip: &Skip| Skip {
            through: skip.through.min(kept),
            ..skip.clone()
        };
        let runs: Vec<_> = self
            .runs
            .iter()
            .filter(|skip| skip.from <= kept)
            .map(cut)
            .collect();
        let edits = vec![remove(REWOUND)];
        self.replace(consumer, stream, runs.iter().collect(), edits)
    }

    fn replace(
        &self,
        consumer: &Consumer,
        stream: &EntityId,
        runs: Vec<&Skip>,
        mut edits: Vec<Edit>,
    ) -> Write {
        let revision =
            |count: usize| (count > 0).then(|| number(i64::try_from(count).unwrap_or(i64::MAX)));
        let run = |skip: &&Skip| {
            let mut run = item([
                ("from", number(skip.from.get())),
                ("through", number(skip.through.get())),
                ("at", time(skip.at)),
            ]);
            run.extend(
                skip.mark
                    .iter()
                    .map(|mark| ("mark".to_owned(), mark.encode())),
            );
            (skip.from.to_string(), AttributeValue::M(run))
        };
        edits.extend([
            set("_stream", text(stream.as_str())),
            set("_skips", AttributeValue::M(runs.iter().map(run).collect())),
            revision(runs.len()).map_or(remove(REVISION), |count| set(REVISION, count)),
        ]);
        Write::new(Self::key(consumer, stream), Action::Update(edits))
            .only_if(unchanged(REVISION, revision(self.runs.len())))
    }
}
