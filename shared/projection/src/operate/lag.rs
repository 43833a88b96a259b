//! Finding events that a projection has not folded.

use std::collections::BTreeMap;

use foldstream_log::{EntityId, Position, Sequence, StreamInfo};

use super::{Finding, FindingKind};
use crate::definition::Definition;
use crate::fold::Fold;
use crate::follower::Follower;
use crate::pass::{Lane, Portion, Purpose, Reading, SharedEvent};
use crate::store::Key;
use crate::{Consumer, Engine, Error, ErrorKind, Placement};

/// How many of a stream's last events a probe looks at.
const PROBED_EVENTS: i64 = 5;

/// For each row and stream, the last event that addresses the row.
#[derive(Default)]
pub(super) struct Expected(BTreeMap<(String, EntityId), (Key, Sequence, usize)>);

impl Expected {
    /// Takes in an event that is not skipped.
    pub(super) fn add(
        &mut self,
        definition: &Definition,
        shared: &SharedEvent,
        wanted: impl Fn(&str) -> bool,
    ) {
        if let Reading::Addressed { source, rows, .. } = &*shared.read(definition) {
            for (key, location) in rows.iter().filter(|(key, _)| wanted(key)) {
                self.0.insert(
                    (key.clone(), shared.event.entity_id.clone()),
                    (location.clone(), shared.sequence(), *source),
                );
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The distinct rows, in order.
    pub(super) fn rows(&self) -> Vec<(String, Key)> {
        let rows = self
            .0
            .iter()
            .map(|((key, _), (location, ..))| (key.clone(), location.clone()));
        let mut rows: Vec<_> = rows.collect();
        rows.dedup();
        rows
    }

    pub(super) fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// Keeps only what is still not folded, and describes it.
    pub(super) async fn check(
        &mut self,
        engine: &Engine,
        definition: &Definition,
    ) -> Result<Vec<Finding>, Error> {
        let (wanted, mut done) = (self.rows(), 0);
        let (mut rest, mut findings) = (
            std::mem::take(&mut self.0).into_iter().peekable(),
            Vec::new(),
        );
        let pass = Follower::new(engine).pass(definition.consumer());
        let fold = Fold::new(&pass, definition);
        while done < wanted.len() {
            let (rows, _) = fold.read_rows(&wanted[done..], |_| Vec::new()).await?;
            done += rows.len();
            let part = Vec::from_iter(std::iter::from_fn(|| {
                rest.next_if(|((key, _), _)| rows.contains_key(key))
            }));
            let mut lanes: Vec<_> = part
                .iter()
                .map(|((_, stream), (_, last, _))| Lane::new(stream.clone(), Sequence::ZERO, *last))
                .collect();
            if definition.placement == Placement::PerStream {
                pass.read_checkpoints(lanes.iter_mut().collect()).await?;
            }
            for (((key, stream), (location, last, source)), lane) in part.into_iter().zip(lanes) {
                let row = &rows[&key];
                let checkpoint = lane.at.max(row.checkpoint(&stream));
                if checkpoint >= last {
                    continue;
                }
                // A `latest` source's checkpoint stays behind the events that it rejects.
                let is_latest = definition.sources[source].latest;
                // A tombstone that expires takes its checkpoints along.
                let may_have_expired = definition.expiry.is_some()
                    && definition.placement == Placement::InRow
                    && row.revision.is_none();
                if is_latest || may_have_expired {
                    match fold
                        .row_at(&key, &Position::new(stream.clone(), last))
                        .await
                    {
                        Ok(newest) if is_latest && newest.checkpoint(&stream) == checkpoint => {
                            continue;
                        }
                        Ok(newest) if may_have_expired && matches!(newest.value, Ok(None)) => {
                            continue;
                        }
                        Err(error) if error.kind() != ErrorKind::Unfoldable => return Err(error),
                        _ => {}
                    }
                }
                let fault = if row.revision.is_none() && matches!(row.value, Ok(None)) {
                    FindingKind::Missing
                } else {
                    FindingKind::Behind
                };
                let detail = format!(
                    "it has stream {:?} through event {checkpoint}, and lacks event {last}",
                    stream.as_str()
                );
                findings.push(Finding {
                    fault,
                    row: Some(key.clone()),
                    stream: Some(stream.clone()),
                    detail,
                });
                self.0.insert((key, stream), (location, last, source));
            }
        }
        Ok(findings)
    }
}

impl Engine {
    /// The rows that lack one of the last five events of these streams, as of now. It is a cheap
    /// look at a sample: events that are merely on their way show too.
    ///
    /// # Errors
    ///
    /// If the application lacks the projection, or a store cannot be read.
    pub async fn lag(
        &self,
        consumer: &Consumer,
        streams: &[StreamInfo],
    ) -> Result<Vec<Finding>, Error> {
        let definition = self.application().definition(consumer)?;
        let pass = Follower::new(self).pass(consumer.clone());
        let lane = |stream: &StreamInfo| {
            let after = Sequence::new(stream.head.get().saturating_sub(PROBED_EVENTS).max(0));
            Lane::new(stream.entity_id.clone(), after, stream.head)
        };
        let mut lanes: Vec<_> = streams
            .iter()
            .filter(|stream| definition.may_fold(stream))
            .map(lane)
            .collect();
        let mut expected = Expected::default();
        while !lanes.iter().all(Lane::is_over) {
            pass.gather(lanes.iter_mut().collect(), Portion::of(Purpose::Fold))
                .await?;
            for event in lanes.iter().flat_map(Lane::unskipped_events) {
                expected.add(definition, event, |_| true);
            }
            lanes.iter_mut().for_each(Lane::advance_past_queue);
        }
        expected.check(self, definition).await
    }
}
