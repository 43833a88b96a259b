//! Going on with a log that has gone back.
//!
//! Each stream is first flagged, which stops it, and given a note for the events that are new. Then
//! its checkpoints are lowered, and last the flag goes. So whatever interrupts this, the stream is
//! either still stopped or has a note that the sweep finishes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldstream_log::{EntityId, Read, Sequence};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::definition::Definition;
use crate::fold::Fold;
use crate::follower::Follower;
use crate::format::checkpoint::Checkpoint;
use crate::format::marks::{Mark, Marks, Restores};
use crate::format::row::{self, Row};
use crate::format::skips::Skips;
use crate::format::{Fields, keys};
use crate::pass::{Evidence, REWOUND_REASON};
use crate::store::{Item, Key, Scan, Written};
use crate::{Consumer, Engine, Error, Failure, Note, Placement};

const ITEMS_PER_PAGE: usize = 400;
/// Far longer than the items of one commit take to show.
const LANDING: Duration = Duration::from_secs(2);

/// A stream of which a consumer has handled events that the log no longer has.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rewound {
    /// Who has handled them.
    pub consumer: Consumer,
    /// The stream.
    pub stream: EntityId,
    /// The last event that both still have. The log's later ones are new to the consumer.
    pub kept: Sequence,
    /// The last sequence that the consumer had, and the log has lost or given to another event.
    pub lost: Sequence,
    /// Rows with checkpoints per stream cannot be folded afresh, so they keep what the lost events gave them.
    pub leaves_rows_wrong: bool,
    /// The log has none of the consumer's streams that were looked at, so it is most likely not the
    /// consumer's log. Such a stream is rewound only if it is named.
    pub is_foreign: bool,
}

/// How far two histories agree, and how far the lost one went.
#[derive(Clone, Copy)]
struct Fork {
    kept: Sequence,
    lost: Sequence,
}

/// An item that says which events of a stream a consumer has had.
enum Witness<'a> {
    Row(&'a Definition, Box<Row>),
    /// A checkpoint, skips or a note, which are read again.
    Stream(Consumer, EntityId),
}

impl Witness<'_> {
    /// Whose it is, and one of its streams.
    fn subject(&self) -> (Consumer, Option<&EntityId>) {
        match self {
            Self::Row(definition, row) => (definition.consumer(), row.checkpoints.keys().next()),
            Self::Stream(consumer, stream) => (consumer.clone(), Some(stream)),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Errand {
    Look,
    Accept,
}

type Forks = Vec<(Consumer, EntityId, Fork)>;

impl Engine {
    /// Compares the checkpoints of these streams, or of all if none is named, with the log. It only
    /// reads: a scan of the views table that ends after about `items`, and the log for each checkpoint.
    ///
    /// # Errors
    ///
    /// If a store cannot be read.
    pub async fn rewound(&self, streams: &[EntityId], items: usize) -> Result<Vec<Rewound>, Error> {
        self.walk_witnesses(streams, items, Errand::Look, &BTreeSet::new())
            .await
    }

    /// Accepts the log as it is now, for these streams, or for all if none is named. Checkpoints go
    /// back to the last event that the log still has, rows with their own checkpoints are folded afresh
    /// to there, and the log's new events are then handled as usual. If it is interrupted, call it again.
    ///
    /// # Errors
    ///
    /// If a store cannot be used, or a row cannot be folded afresh.
    pub async fn rewind(
        &self,
        streams: &[EntityId],
        deadline: Instant,
    ) -> Result<Vec<Rewound>, Error> {
        let mut foreign = BTreeSet::new();
        if streams.is_empty() {
            let found = self.rewound(streams, usize::MAX).await?.into_iter();
            foreign.extend(found.filter(|it| it.is_foreign).map(|it| it.consumer));
        }
        let rewound = self
            .walk_witnesses(streams, usize::MAX, Errand::Accept, &foreign)
            .await?;
        let releases: Vec<_> = rewound.iter().map(|it| self.release(it)).collect();
        let notes: Vec<_> = stream::iter(releases)
            .buffered(self.settings().concurrency)
            .try_collect()
            .await?;
        let notes: Vec<_> = notes.into_iter().flatten().collect();
        self.retry_each(&notes, deadline)
            .await
            .into_iter()
            .try_for_each(|left| left.map(drop))?;
        Ok(rewound)
    }

    async fn walk_witnesses(
        &self,
        streams: &[EntityId],
        most: usize,
        errand: Errand,
        left_out: &BTreeSet<Consumer>,
    ) -> Result<Vec<Rewound>, Error> {
        // The consumers that the log has some stream of.
        let mut at_home = BTreeSet::new();
        let definitions = self.application().projections.iter().map(|(_, it)| it);
        let adopted = definitions.filter_map(|it| {
            row::locate(it, "1")
                .ok()?
                .table
                .or(it.adoption.as_ref()?.table.clone())
        });
        let (named, mut forks) = (BTreeSet::from_iter(streams), BTreeMap::<_, Fork>::new());
        let is_named = |stream: &EntityId| named.is_empty() || named.contains(stream);
        for table in BTreeSet::from_iter(adopted.map(Some).chain([None])) {
            let (mut scan, mut seen) = (
                Some(Scan {
                    table,
                    ..Scan::new(ITEMS_PER_PAGE.min(most.max(1)))
                }),
                0,
            );
            while seen < most
                && let Some(items) = self.scan_page(&mut scan).await?
            {
                seen += items.len();
                let (mut witnesses, mut listed) = (Vec::new(), BTreeSet::new());
                for witness in items.into_iter().filter_map(|item| self.witness(item)) {
                    let is_wanted = match &witness {
                        Witness::Row(definition, row)
                            if definition.placement == Placement::PerStream =>
                        {
                            errand == Errand::Accept && !row.audit.stale.is_empty()
                        }
                        Witness::Row(_, row) => row.checkpoints.keys().any(is_named),
                        Witness::Stream(consumer, stream) => {
                            is_named(stream) && listed.insert((consumer.clone(), stream.clone()))
                        }
                    };
                    let (consumer, stream) = witness.subject();
                    if !is_wanted || left_out.contains(&consumer) {
                        continue;
                    }
                    if let Some(stream) = stream.filter(|_| !at_home.contains(&consumer))
                        && (!named.is_empty() || self.log().head(stream).await? > Sequence::ZERO)
                    {
                        at_home.insert(consumer);
                    }
                    witnesses.push(self.hear(witness, errand));
                }
                let found: Vec<Forks> = stream::iter(witnesses)
                    .buffer_unordered(self.settings().concurrency)
                    .try_collect()
                    .await?;
                for (consumer, stream, fork) in found.into_iter().flatten() {
                    forks
                        .entry((consumer, stream))
                        .and_modify(|it| *it = it.with(fork))
                        .or_insert(fork);
                }
            }
        }
        let rewound = |((consumer, stream), Fork { kept, lost })| Rewound {
            leaves_rows_wrong: self.placement(&consumer) == Some(Placement::PerStream),
            is_foreign: !at_home.contains(&consumer),
            consumer,
            stream,
            kept,
            lost,
        };
        Ok(forks.into_iter().map(rewound).collect())
    }

    fn placement(&self, consumer: &Consumer) -> Option<Placement> {
        self.application()
            .definition(consumer)
            .ok()
            .map(|it| it.placement)
    }

    /// The item that has the stream's [`Restores`].
    fn flag_key(&self, consumer: &Consumer, stream: &EntityId) -> Key {
        match self.placement(consumer) {
            Some(Placement::InRow) => Skips::key(consumer, stream),
            _ => Checkpoint::key(consumer, stream),
        }
    }

    fn witness(&self, item: Item) -> Option<Witness<'_>> {
        let mut definitions = self.application().projections.iter().map(|(_, it)| &**it);
        if let Some((definition, (key, location))) =
            definitions.find_map(|it| Some((it, row::identify(it, &item)?)))
        {
            return Some(Witness::Row(
                definition,
                Box::new(Row::audited(definition, key, location, Some(item))),
            ));
        }
        let text = |name| Fields(&item).text(name).ok().flatten();
        let (stream, partition) = (EntityId::from(text("_stream")?), text(keys::PARTITION)?);
        let projections = self.application().projections().map(|(_, it)| it);
        let mut consumers = projections.chain(self.ordered.iter().map(|it| it.consumer()));
        let consumer = consumers.find(|it| keys::stream_partition(it, &stream) == partition)?;
        Some(Witness::Stream(consumer, stream))
    }

    async fn hear(&self, witness: Witness<'_>, errand: Errand) -> Result<Forks, Error> {
        match witness {
            // It keeps its lost events. If it has no others, no backfill finds it to give it its index keys.
            Witness::Row(definition, row) if definition.placement == Placement::PerStream => {
                let pass = Follower::new(self).pass(definition.consumer());
                Fold::new(&pass, definition).refill_row(*row, None).await?;
                Ok(Forks::new())
            }
            Witness::Row(definition, row) => self.hear_row(definition, *row, errand).await,
            Witness::Stream(consumer, stream) => {
                let fork = self.fork_of_stream(&consumer, &stream).await?;
                if let (Some(fork), Errand::Accept) = (fork, errand) {
                    self.stop_stream(&consumer, &stream, fork).await?;
                }
                Ok(Vec::from_iter(fork.map(|fork| (consumer, stream, fork))))
            }
        }
    }

    /// All the row's streams go back together: a refold must not take in new events without their effects.
    async fn hear_row(
        &self,
        definition: &Definition,
        mut read: Row,
        errand: Errand,
    ) -> Result<Forks, Error> {
        let (consumer, mut backoff, mut forks) = (
            definition.consumer(),
            self.settings().conflicts.start(),
            Forks::new(),
        );
        loop {
            let (mut goal, known) = (read.clone(), forks.len());
            let is_known = |stream: &&EntityId| {
                !read
                    .unowned
                    .iter()
                    .any(|source| read.owners.get(source) == Some(*stream))
            };
            for stream in Vec::from_iter(read.checkpoints.keys().filter(is_known)) {
                let marks = read
                    .marks
                    .get(stream)
                    .into_iter()
                    .flat_map(|it| &it.list)
                    .collect();
                let evidence = Evidence {
                    stream,
                    checkpoint: read.checkpoint(stream),
                    marks,
                    changed: read.changed,
                };
                let Some(mut fork) = self.fork(&evidence).await? else {
                    continue;
                };
                let flagged =
                    Restores::decode(self.get_one(Skips::key(&consumer, stream)).await?.as_ref())?;
                fork.kept = flagged
                    .rewound
                    .map_or(fork.kept, |at| fork.kept.min(at.previous()));
                if errand == Errand::Accept {
                    self.stop_stream(&consumer, stream, fork).await?;
                    goal.checkpoints.insert(stream.clone(), fork.kept);
                    let marks = goal.marks.entry(stream.clone()).or_default();
                    marks.list = self.marks_at(stream, fork.kept).await?.list;
                    marks.reused = marks.reused.max(fork.lost);
                }
                forks.push((consumer.clone(), stream.clone(), fork));
            }
            let pass = Follower::new(self).pass(consumer.clone());
            let fold = Fold::new(&pass, definition);
            if forks.len() == known
                || errand == Errand::Look
                || fold.replace_by_refold(&read, &goal).await?
            {
                return Ok(forks);
            }
            backoff.lost("the row").await?;
            read = fold.read_row(&read.key).await?;
        }
    }

    async fn marks_at(&self, stream: &EntityId, sequence: Sequence) -> Result<Marks, Error> {
        let mut marks = Marks::default();
        if sequence > Sequence::ZERO {
            marks.list.extend(self.mark_at(stream, sequence).await?);
        }
        Ok(marks)
    }

    /// What a stream's own items say. One that is damaged says nothing.
    async fn fork_of_stream(
        &self,
        consumer: &Consumer,
        stream: &EntityId,
    ) -> Result<Option<Fork>, Error> {
        let items = self
            .get(&[Checkpoint::key, Skips::key, Note::key].map(|key| key(consumer, stream)))
            .await?;
        let checkpoint = Checkpoint::decode(items[0].as_ref()).unwrap_or_default();
        let skips = Skips::decode(items[1].as_ref()).unwrap_or_default();
        let mut marks: Vec<_> = checkpoint.marks.list.iter().chain(skips.marks()).collect();
        marks.sort_by_key(|it| it.sequence);
        let evidence = Evidence {
            stream,
            checkpoint: checkpoint.sequence,
            marks,
            changed: None,
        };
        let mut forks = Vec::from_iter(self.fork(&evidence).await?);
        let flags = [checkpoint.restores, skips.restores].into_iter();
        forks.extend(flags.filter_map(|it| {
            it.rewound.map(|at| Fork {
                kept: at.previous(),
                lost: at.max(it.reused),
            })
        }));
        if let Some(note) = items[2].as_ref().and_then(|it| Note::decode(it).ok()) {
            let head = self.log().head(stream).await?;
            // The note of a stream that was parked as rewound reaches no further than the log.
            forks.extend((note.through > head).then_some(Fork {
                kept: head,
                lost: note.through,
            }));
        }
        Ok(forks.into_iter().reduce(Fork::with))
    }

    /// Where the log parts from what `evidence` says, if it does.
    async fn fork(&self, evidence: &Evidence<'_>) -> Result<Option<Fork>, Error> {
        let (stream, mut agreed, mut lost) = (evidence.stream, Sequence::ZERO, Vec::new());
        for &mark in &evidence.marks {
            match self.has_surely_lost(stream, mark).await? {
                true => lost.push(mark.clone()),
                false if lost.is_empty() => agreed = mark.sequence,
                false => {}
            }
        }
        if evidence
            .marks
            .iter()
            .all(|it| it.sequence < evidence.checkpoint)
            && self.log().head(stream).await? < evidence.checkpoint
        {
            let time = evidence.changed.map_or(i64::MAX, |it| it.as_second());
            lost.push(Mark {
                sequence: evidence.checkpoint,
                time,
                commit: None,
            });
        }
        let (Some(first), Some(last)) = (lost.first(), lost.last()) else {
            return Ok(None);
        };
        // The events that were written after the lost one are the new ones, and they come last.
        let mut events = self.log().read(
            Read::new(stream)
                .after(agreed)
                .through(first.sequence.previous()),
        );
        let mut kept = agreed;
        while let Some(event) = events.try_next().await? {
            if !first.is_older_than(&Mark::of(&event)) {
                kept = event.sequence;
            }
        }
        Ok(Some(Fork {
            kept,
            lost: last.sequence,
        }))
    }

    /// A new event that is still landing at the marked place would pass for a compacted one.
    async fn has_surely_lost(&self, stream: &EntityId, mark: &Mark) -> Result<bool, Error> {
        if let Some(found) = self.mark_at(stream, mark.sequence).await? {
            return Ok(!mark.is(&found));
        }
        let snapshot = self.log().read_snapshot(stream).await?;
        if self.log().head(stream).await? >= mark.sequence
            && snapshot.is_none_or(|it| it.event_sequence < mark.sequence)
        {
            sleep(LANDING).await;
        }
        self.has_lost(stream, mark).await
    }

    /// Flags the stream, and makes its note cover the log's new events and no lost ones.
    async fn stop_stream(
        &self,
        consumer: &Consumer,
        stream: &EntityId,
        fork: Fork,
    ) -> Result<(), Error> {
        let (key, mut backoff) = (
            self.flag_key(consumer, stream),
            self.settings().conflicts.start(),
        );
        // Several rows may have the stream, each with a fork of its own.
        loop {
            let mut restores = Restores::decode(self.get_one(key.clone()).await?.as_ref())?;
            let guard = restores.unchanged();
            restores.reused = restores.reused.max(fork.lost);
            if self
                .write(
                    restores
                        .flag(key.clone(), stream.as_str(), fork.kept.next())
                        .only_if(guard),
                )
                .await?
                != Written::Refused
            {
                break;
            }
            backoff.lost("the stream's flag").await?;
        }
        loop {
            let read = self.get_one(Note::key(consumer, stream)).await?;
            let head = self.log().head(stream).await?;
            let failure = Failure {
                consumer: consumer.clone(),
                stream: stream.clone(),
                sequence: fork.kept.next(),
                reason: REWOUND_REASON.to_owned(),
            };
            let known = read.as_ref().and_then(|it| Note::decode(it).ok());
            let mut note = Note::new(&failure, self.settings().notes, self.now());
            (note.from, note.through) = (
                known
                    .as_ref()
                    .map_or(note.from, |it| it.from.min(note.from)),
                head,
            );
            let write = match known {
                _ if note.from <= head => note.put_over(read.as_ref()),
                Some(known) => known.clear(),
                None => return Ok(()),
            };
            if self.write(write).await? != Written::Refused {
                return Ok(());
            }
            backoff.lost("a note").await?;
        }
    }

    /// Lowers the stream's checkpoint item, if it has one, and lets it go on. Gives its note.
    async fn release(
        &self,
        Rewound {
            consumer,
            stream,
            kept,
            ..
        }: &Rewound,
    ) -> Result<Option<Note>, Error> {
        let mut backoff = self.settings().conflicts.start();
        loop {
            let items = self
                .get(&[Skips::key, Checkpoint::key].map(|key| key(consumer, stream)))
                .await?;
            let mut writes =
                vec![Skips::decode(items[0].as_ref())?.rewind(consumer, stream, *kept)];
            if self.placement(consumer) != Some(Placement::InRow) {
                let read = Checkpoint::decode(items[1].as_ref())?;
                let sequence = read.sequence.min(*kept);
                let restores = Restores {
                    rewound: None,
                    ..read.restores
                };
                let lowered = Checkpoint {
                    sequence,
                    marks: self.marks_at(stream, sequence).await?,
                    restores,
                    ..read
                };
                writes.push(lowered.lower(consumer, stream, read.sequence));
            }
            if self.transact(writes).await? != Written::Refused {
                return self.note(consumer, stream).await;
            }
            backoff.lost("a checkpoint").await?;
        }
    }
}

impl Fork {
    fn with(self, other: Self) -> Self {
        Self {
            kept: self.kept.min(other.kept),
            lost: self.lost.max(other.lost),
        }
    }
}
