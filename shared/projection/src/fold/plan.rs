//! Sorting events by row or by stream, and working through them in the order in which they came.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use super::Fold;
use super::input::{Input, InputEvents};
use super::step::RowsByKey;
use crate::deadline::by;
use crate::pass::{Purpose, Reading, Scope, SharedEvent};
use crate::store::Key;
use crate::store::limits::MAX_ACTIONS;
use crate::store::reads::{READ_WEIGHT, ROW_WEIGHT};
use crate::{Error, Placement, RowOutcome};

/// A row that keeps its own checkpoints, and the events that address it.
struct RowWork {
    key: String,
    location: Key,
    events: Vec<Arc<SharedEvent>>,
}

fn by_stream(events: &[Arc<SharedEvent>]) -> impl Iterator<Item = &[Arc<SharedEvent>]> {
    events.chunk_by(|a, b| a.stream() == b.stream())
}

impl Fold<'_> {
    /// Folds `events`, which are distinct, with each stream's together and ascending. All their work
    /// is opened before the first request, so an outage or the deadline leaves it unacknowledged.
    pub(crate) async fn handle(&self, events: &[Arc<SharedEvent>], deadline: Instant) {
        let known = self.pass.engine.recent_reading();
        let (mut folded, mut unread) = (Vec::new(), Vec::new());
        for event in events {
            let has_source = self
                .definition
                .source_of(&event.event.entity_type)
                .is_some();
            // A checkpoint item moves over every event of its stream, in a step.
            let is_stepped = has_source && self.definition.placement == Placement::PerStream;
            let is_unread = match &*event.read(self.definition) {
                _ if is_stepped => false,
                Reading::Addressed { .. } => false,
                Reading::Failed(_) => true,
                Reading::PassedOver => {
                    self.pass
                        .tally
                        .count(|counts| counts.passed_over += u64::from(has_source));
                    !self.may_pass_over(known.as_deref(), event)
                }
            };
            if is_unread {
                self.pass.open(event.stream(), Scope::Unread);
                unread.push(Arc::clone(event));
            } else if has_source {
                folded.push(Arc::clone(event));
            }
        }
        let work = match self.definition.placement {
            Placement::InRow => self.fold_rows(self.sort_by_row(&folded)).boxed(),
            Placement::PerStream => {
                folded
                    .iter()
                    .for_each(|event| self.pass.open(event.stream(), Scope::Streams));
                self.fold_streams(&folded).boxed()
            }
        };
        let both = async {
            let (rows, unread) = futures::join!(work, self.settle_unread(&unread).boxed());
            rows.and(unread)
        };
        self.pass.tally.check(by(deadline, both).await);
        self.report_rows(&folded);
    }

    fn sort_by_row(&self, events: &[Arc<SharedEvent>]) -> Vec<RowWork> {
        let (mut rows, mut places) = (Vec::new(), BTreeMap::new());
        for event in events {
            for (key, location) in event.read(self.definition).rows() {
                let place = *places.entry(key.clone()).or_insert(rows.len());
                if place == rows.len() {
                    let (key, location) = (key.clone(), location.clone());
                    rows.push(RowWork {
                        key,
                        location,
                        events: Vec::new(),
                    });
                }
                rows[place].events.push(Arc::clone(event));
                self.pass.open(event.stream(), Scope::Row(key));
            }
        }
        rows
    }

    /// An input for each stream, in the order in which one write folds them.
    fn inputs<'e>(&self, streams: impl Iterator<Item = &'e [Arc<SharedEvent>]>) -> Vec<Input> {
        let inputs = streams.filter_map(|events| Input::new(self.definition, events.to_vec()));
        let mut inputs: Vec<_> = inputs.collect();
        inputs.sort_by(|a, b| (a.source, a.stream()).cmp(&(b.source, b.stream())));
        inputs
    }

    async fn fold_rows(&self, rows: Vec<RowWork>) -> Result<(), Error> {
        let mut rest = &rows[..];
        while !rest.is_empty() {
            let next = &rest[..rest.len().min(MAX_ACTIONS)];
            let wanted: Vec<_> = next
                .iter()
                .map(|it| (it.key.clone(), it.location.clone()))
                .collect();
            // No row shows that an event which did not decode was skipped, so even one that comes
            // next in its stream must be checked against the skips.
            let streams = |count: usize| {
                next[..count]
                    .iter()
                    .flat_map(|row| &row.events)
                    .map(|it| it.stream())
                    .collect()
            };
            let mut lease = self
                .pass
                .budget
                .rows
                .reserve(READ_WEIGHT.min(next.len() * ROW_WEIGHT))
                .await;
            let (read, weight) = self.read_rows(&wanted, streams).await?;
            lease.resize(weight);
            let (work, after) = rest.split_at(read.len());
            self.fold_read_rows(work, read).await?;
            drop(lease);
            self.pass.park_failures().await;
            rest = after;
        }
        Ok(())
    }

    async fn fold_read_rows(&self, work: &[RowWork], mut rows: RowsByKey) -> Result<(), Error> {
        let mut inputs: Vec<_> = work
            .iter()
            .map(|row| self.inputs(by_stream(&row.events)))
            .collect();
        for (row, inputs) in work.iter().zip(&mut inputs) {
            for input in inputs {
                let (skips, checkpoint) = (
                    self.pass.skips(input.stream()),
                    rows[&row.key].checkpoint(input.stream()),
                );
                match &mut input.events {
                    InputEvents::InOrder(lane) => lane.advance(checkpoint),
                    InputEvents::Latest { candidates, .. } => {
                        candidates.retain(|it| skips.covering(it.sequence()).is_none())
                    }
                }
            }
        }
        let mut lanes: Vec<_> = inputs.iter_mut().flat_map(|it| Input::lanes(it)).collect();
        self.pass.prepare(&mut lanes, Purpose::Gap).await?;
        let fold = |(row, inputs): (&RowWork, _)| {
            let (key, mut rows) = (
                row.key.clone(),
                RowsByKey::from_iter(rows.remove_entry(&row.key)),
            );
            async move {
                self.pass
                    .tally
                    .check(self.work(Scope::Row(&key), &mut rows, inputs).await)
            }
        };
        let folds = stream::iter(Vec::from_iter(work.iter().zip(inputs).map(fold)));
        folds
            .buffer_unordered(self.pass.engine.settings().concurrency)
            .count()
            .await;
        Ok(())
    }

    /// One transaction after another: they may share rows, and each carries up to 100 writes.
    async fn fold_streams(&self, events: &[Arc<SharedEvent>]) -> Result<(), Error> {
        let mut rows = RowsByKey::new();
        // One short of a transaction, which leaves room for the row that they all feed.
        for streams in Vec::from_iter(by_stream(events)).chunks(MAX_ACTIONS - 1) {
            let mut inputs = self.inputs(streams.iter().copied());
            self.pass
                .read_checkpoints(Input::lanes(&mut inputs))
                .await?;
            if self
                .pass
                .tally
                .check(self.work(Scope::Streams, &mut rows, inputs).await)
                .is_none()
            {
                rows.clear();
            }
            self.pass.park_failures().await;
        }
        Ok(())
    }

    /// Completes the report on the rows that `events` address, once the work has ended.
    fn report_rows(&self, events: &[Arc<SharedEvent>]) {
        for event in events {
            let failure = self.pass.failure(event.stream());
            let is_behind_failure = self.definition.placement == Placement::PerStream
                && failure.is_some_and(|failure| failure.sequence <= event.sequence());
            for (key, _) in event.read(self.definition).rows() {
                let outcome = match is_behind_failure || self.pass.is_open_for(event.stream(), key)
                {
                    true => RowOutcome::Failed,
                    false => RowOutcome::AlreadyApplied,
                };
                self.report_row(key, outcome);
            }
        }
    }
}
