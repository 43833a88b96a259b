//! Folding a row in memory, with no effects: for rebuilds, and for reads that must not be behind.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use foldstream_log::{EntityId, ErrorKind as LogErrorKind, Position, Sequence};

use super::input::{Input, InputEvents};
use super::step::{RowsByKey, Step, check_attributes};
use super::work::Attempt;
use super::{Draft, Fold, Rebuild, Taken};
use crate::catalog::Acceptance;
use crate::definition::Verdict;
use crate::format::checkpoint::Checkpoint;
use crate::format::row::{self, Row};
use crate::mutex::lock;
use crate::pass::{Lane, Portion, Purpose, Scope, SharedEvent, Wanted};
use crate::reason::Brief;
use crate::store::limits;
use crate::{Error, ErrorKind, Placement, Risk};

impl Fold<'_> {
    pub(crate) async fn read_row(&self, key: &str) -> Result<Row, Error> {
        let location = row::locate(self.definition, key).map_err(Error::invalid)?;
        let item = self.pass.engine.get_one(location.clone()).await?;
        Ok(Row::audited(
            self.definition,
            key.to_owned(),
            location,
            item,
        ))
    }

    /// The row and the stream's checkpoint, as they were at one moment.
    async fn read_with_checkpoint(
        &self,
        key: &str,
        stream: &EntityId,
    ) -> Result<(Sequence, Row), Error> {
        if self.definition.placement == Placement::InRow {
            let row = self.read_row(key).await?;
            return Ok((row.checkpoint(stream), row));
        }
        let (engine, consumer) = (self.pass.engine, &self.pass.consumer);
        let location = row::locate(self.definition, key).map_err(Error::invalid)?;
        let keys = [location.clone(), Checkpoint::key(consumer, stream)];
        let request = || engine.views().get_together(&keys);
        let mut items = engine.settings().conflicts.persist(request).await?;
        let checkpoint = Checkpoint::decode(items.pop().flatten().as_ref())?;
        let item = items.pop().flatten();
        let row = Row::decode(self.definition, key.to_owned(), location, item);
        Ok((checkpoint.sequence, row))
    }

    /// The row as it will be once `position` is folded, or as it is if that has happened.
    pub(crate) async fn row_at(&self, key: &str, position: &Position) -> Result<Row, Error> {
        let stream = &position.entity_id;
        let (checkpoint, row) = self.read_with_checkpoint(key, stream).await?;
        if checkpoint >= position.sequence {
            return Ok(row);
        }
        let source = self.source_at(stream, position.sequence).await;
        if source
            .as_ref()
            .is_err_and(|it| it.kind() == ErrorKind::Unfoldable)
        {
            let head = self.pass.engine.log().head(stream).await?;
            if head < position.sequence {
                return Err(Error::invalid(format!(
                    "the log has no event {:?}: that stream ends at {head}",
                    Brief(&position.to_string())
                )));
            }
        }
        match source? {
            Some(source) => {
                self.refold(row, source, stream, checkpoint, position.sequence)
                    .await
            }
            None => Ok(row),
        }
    }

    /// Folds the row's streams afresh, up to its checkpoints, and writes it unless it has changed
    /// meanwhile. False if there is no such row.
    pub(crate) async fn rebuild(&self, key: &str) -> Result<bool, Error> {
        if self.definition.placement != Placement::InRow {
            let message = format!(
                "rows of {} do not list their streams; rebuild them as a new version",
                self.pass.consumer
            );
            return Err(Error::invalid(message));
        }
        let mut backoff = self.pass.engine.settings().conflicts.start();
        loop {
            let read = self.read_row(key).await?;
            if read.checkpoints.is_empty() {
                return read
                    .value
                    .map(|_| false)
                    .map_err(|reason| Error::new(ErrorKind::InvalidItem, reason));
            }
            match self.replace_by_refold(&read, &read).await? {
                true => return Ok(true),
                false => backoff.lost("the row").await?,
            }
            let application = self.pass.engine.application();
            if self
                .definition
                .sources
                .iter()
                .any(|it| application.redacts(it.entity_type))
            {
                // The winner may have been an erasure, and then the events are not as they were read.
                self.pass.history.forget_read();
            }
        }
    }

    /// Puts the fold up to the checkpoints of `goal` in the place of `read`. False if the row or the
    /// catalog has changed meanwhile.
    pub(crate) async fn replace_by_refold(&self, read: &Row, goal: &Row) -> Result<bool, Error> {
        let engine = self.pass.engine;
        let reading = engine.fresh_reading().await?;
        let fold = Fold {
            rebuild: Some(Rebuild {
                reading: &reading,
                facts: Mutex::default(),
            }),
            ..*self
        };
        let rules = fold.rules(Scope::Streams);
        let refused = |reason| Error::new(ErrorKind::WrongBuild, reason);
        check_attributes(&rules, read).map_err(refused)?;
        let erases = rules
            .permit
            .is_some_and(|it| it.accepts(Risk::LostAttributes));
        if read.value.is_err() && !erases && rules.permit.is_some_and(|it| it.lacks_fields()) {
            let line = Acceptance(&self.pass.consumer, Risk::LostAttributes);
            return Err(refused(format!(
                "another build has given the row fields that this one lacks; add `{line}` to erase them"
            )));
        }
        let mut fresh = fold.refold_all(goal).await?;
        let facts = fold
            .rebuild
            .iter()
            .flat_map(|it| lock(&it.facts).clone())
            .collect::<BTreeSet<_>>();
        if !facts.is_empty() {
            return engine.learn(&reading, &facts).await.map(|_| false);
        }
        fresh.revision = None;
        if goal.checkpoints == read.checkpoints && goal.marks == read.marks {
            fresh.timers.forget_moved(&read.timers, engine.now());
        }
        fresh.timers.take_over(&read.timers);
        fresh.follow_timers(self.definition, None);
        if !erases && matches!(fresh.value, Ok(Some(_))) {
            fresh.audit.kept.clone_from(&read.audit.kept);
        }
        let unstorable = |reason| Error::new(ErrorKind::Unstorable, reason);
        let writes = vec![
            fresh
                .replace(read, self.definition, engine.now())
                .map_err(unstorable)?,
        ];
        limits::check_writes(&writes).map_err(unstorable)?;
        match self.store(writes).await? {
            Attempt::Stored => Ok(true),
            Attempt::Lost => Ok(false),
            Attempt::Unstorable(reason) => Err(unstorable(reason)),
        }
    }

    /// What `read` would be if its streams were folded from their start. A deleted stream gives it
    /// nothing, and keeps its checkpoint, so that no late delivery brings the row back.
    pub(crate) async fn refold_all(&self, read: &Row) -> Result<Row, Error> {
        let mut streams = BTreeMap::new();
        for (stream, checkpoint) in read
            .checkpoints
            .iter()
            .filter(|(_, checkpoint)| **checkpoint > Sequence::ZERO)
        {
            let source = match self.source_at(stream, *checkpoint).await {
                Err(error)
                    if error.kind() == ErrorKind::Unfoldable && self.is_deleted(stream).await? =>
                {
                    None
                }
                source => source?,
            };
            streams.extend(source.map(|source| ((source, stream), *checkpoint)));
        }
        // The streams are known to the row already, so none of them is refused or counted anew.
        let checkpoints = read
            .checkpoints
            .keys()
            .map(|stream| (stream.clone(), Sequence::ZERO))
            .collect();
        let mut row = Row {
            checkpoints,
            owners: read.owners.clone(),
            unowned: read.unowned.clone(),
            ..Row::absent(read.key.clone(), read.location.clone())
        };
        for ((source, stream), checkpoint) in streams {
            row = self
                .refold(row, source, stream, Sequence::ZERO, checkpoint)
                .await?;
        }
        Ok(Row {
            checkpoints: read.checkpoints.clone(),
            // Not the log's: after a restore, only these show that the row has had other events.
            marks: read.marks.clone(),
            ..row
        })
    }

    /// Applies one event to a row in memory, and stores neither a checkpoint nor its effects.
    pub(crate) fn evolve(
        &self,
        draft: &mut Draft,
        event: &Arc<SharedEvent>,
    ) -> Result<Taken, String> {
        let rules = self.rules(Scope::Streams);
        draft.save_if_due();
        let (verdict, effects) = draft
            .evolve(&rules, event)
            .inspect_err(|_| draft.undo(&rules))?;
        match verdict {
            Verdict::Put(value) => draft.accept(&rules, Some(value), event),
            Verdict::Remove => draft.accept(&rules, None, event),
            Verdict::Reject(reason) => {
                draft.undo(&rules);
                return Ok(Taken::Rejected(reason));
            }
        }
        Ok(Taken::Accepted(effects))
    }

    /// Whether nothing is left of the stream, as when its items were deleted by hand. A compacted
    /// one has a snapshot. One that has expired, or whose first commit is slow to show, has a head,
    /// which counts for nothing only once the stream is to be erased.
    pub(crate) async fn is_deleted(&self, stream: &EntityId) -> Result<bool, Error> {
        let log = self.pass.engine.log();
        let has_events = match log.read_page(stream, Sequence::ZERO, None, 1).await {
            Ok(page) => !page.events.is_empty(),
            Err(error) if error.kind() == LogErrorKind::InvalidRecord => true,
            Err(error) => return Err(error.into()),
        };
        Ok(!has_events
            && log.read_snapshot(stream).await?.is_none()
            && (log.head(stream).await? == Sequence::ZERO
                || self.pass.engine.recorded_erasure(stream).await?.is_some()))
    }

    /// The source that takes this stream, judged by its event at `sequence` or the nearest before it.
    async fn source_at(
        &self,
        stream: &EntityId,
        sequence: Sequence,
    ) -> Result<Option<usize>, Error> {
        self.pass.read_skips(vec![stream]).await?;
        let skips = self.pass.skips(stream);
        let mut sequence = sequence;
        while let Some(start) = skips.start_of(sequence) {
            sequence = start.previous();
        }
        if sequence <= Sequence::ZERO {
            return Ok(None);
        }
        let wanted = Wanted {
            stream,
            after: sequence.previous(),
            through: sequence,
            events: 1,
            bytes: 1,
        };
        match self.pass.history.fetch(wanted).await? {
            Ok(events) => {
                let entity_type = events.first().map_or("", |it| &it.event.entity_type);
                let source = self.definition.source_of(entity_type);
                if let (None, Some(permit)) = (source, self.rules(Scope::Streams).permit) {
                    permit
                        .check_source(entity_type)
                        .map_err(|reason| unfoldable(stream, sequence, &reason))?;
                }
                Ok(source)
            }
            Err(gap) => Err(unfoldable(stream, sequence, &gap.reason(sequence))),
        }
    }

    async fn refold(
        &self,
        mut row: Row,
        source: usize,
        stream: &EntityId,
        after: Sequence,
        through: Sequence,
    ) -> Result<Row, Error> {
        if self.definition.sources[source].latest {
            return self
                .refold_newest(row, source, stream, after, through)
                .await;
        }
        let mut lane = self.lane(stream, after, through);
        while !lane.is_over() {
            self.pass
                .gather(vec![&mut lane], Portion::of(Purpose::Gap))
                .await?;
            let events = InputEvents::InOrder(lane.clone());
            row = self.fold_in_memory(row, Input { source, events })?;
            lane.advance_past_queue();
        }
        Ok(row)
    }

    /// Folds the newest event that the row accepts, minding no gap. The log is read forwards, so
    /// this looks at longer and longer stretches of it, each before the last.
    async fn refold_newest(
        &self,
        row: Row,
        source: usize,
        stream: &EntityId,
        after: Sequence,
        through: Sequence,
    ) -> Result<Row, Error> {
        let (mut end, mut length) = (through, 1_i64);
        while end > after {
            let start = Sequence::new(end.get().saturating_sub(length)).max(after);
            let (mut lane, mut newest) = (self.lane(stream, start, end), None);
            while !lane.is_over() {
                self.pass
                    .gather(vec![&mut lane], Portion::of(Purpose::Gap))
                    .await?;
                let (stream, candidates) =
                    (stream.clone(), lane.unskipped_events().cloned().collect());
                let events = InputEvents::Latest { stream, candidates };
                match self.fold_in_memory(row.clone(), Input { source, events }) {
                    Ok(folded) if folded.checkpoints == row.checkpoints => {}
                    result => newest = Some(result),
                }
                lane.advance_past_queue();
            }
            if let Some(result) = newest {
                return result;
            }
            (end, length) = (start, length.saturating_mul(8));
        }
        Ok(row)
    }

    fn lane(&self, stream: &EntityId, after: Sequence, through: Sequence) -> Lane {
        let mut lane = Lane::new(stream.clone(), after, through);
        (lane.delivered, lane.read_size) = (vec![through], Some(usize::MAX));
        lane
    }

    fn fold_in_memory(&self, row: Row, input: Input) -> Result<Row, Error> {
        let (key, stream) = (row.key.clone(), input.stream().clone());
        let rules = self.rules(Scope::Row(&key));
        let mut step = Step::fold(
            &rules,
            &RowsByKey::from([(key.clone(), row.clone())]),
            &[input],
        );
        self.rebuild
            .iter()
            .for_each(|it| lock(&it.facts).append(&mut step.facts));
        match step.reaches.pop().and_then(|reach| reach.failure) {
            Some((sequence, reason)) => Err(unfoldable(&stream, sequence, &reason)),
            None => Ok(step.drafts.remove(&key).map_or(row, |draft| draft.row)),
        }
    }
}

fn unfoldable(stream: &EntityId, sequence: Sequence, reason: &str) -> Error {
    Error::new(
        ErrorKind::Unfoldable,
        format!(
            "event {sequence} of stream {:?} cannot be folded: {reason}",
            stream.as_str()
        ),
    )
}
