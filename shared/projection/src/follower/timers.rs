//! Bringing rows up to date with the log, and then firing their timers.

use std::collections::BTreeMap;

use foldstream_log::{EntityId, Sequence};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::Following;
use crate::deadline::by;
use crate::definition::Definition;
use crate::fold::{CaughtUp, Fold, streams_of};
use crate::format::row::{self, Row};
use crate::pass::Lane;
use crate::store::Key;
use crate::store::reads::READ_WEIGHT;
use crate::{Error, Note};

impl Following<'_> {
    /// Fires the due timers of the rows at `locations`, and leaves their effects unsent. An event that is
    /// in the log by now counts, delivered or not, if the row lists its stream.
    pub(crate) async fn fire(
        &self,
        definition: &Definition,
        locations: &[Key],
        deadline: Instant,
    ) -> Result<(), Error> {
        let at = self.pass.engine.now();
        let (rows, streams) = by(deadline, self.find_streams(definition, locations)).await?;
        // One long stream must leave time for the rows that do not have it.
        let half_time = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
        let streams = self.reach_heads(streams, half_time).boxed().await?;
        self.park(deadline).await;
        let (fold, caught_up) = (Fold::new(&self.pass, definition), CaughtUp { at, streams });
        by(deadline, fold.fire(&rows, &caught_up)).await
    }

    /// The rows' keys, and each of their streams with the range of the checkpoints that they have for it.
    async fn find_streams(
        &self,
        definition: &Definition,
        mut locations: &[Key],
    ) -> Result<(Vec<(String, Key)>, BTreeMap<EntityId, Reached>), Error> {
        let (mut rows, mut streams) = (Vec::new(), BTreeMap::<_, Reached>::new());
        while !locations.is_empty() {
            let _lease = self.pass.budget.rows.reserve(READ_WEIGHT).await;
            let reader = self.pass.engine.reader();
            let read = reader
                .first_few(&self.pass.rows_per_read, locations, |_| Vec::new())
                .await?;
            locations = &locations[read.large.len()..];
            for item in read.large.into_iter().flatten() {
                let Some((key, location)) = row::identify(definition, &item) else {
                    continue;
                };
                let row = Row::decode(definition, key, location, Some(item));
                for (stream, checkpoint) in streams_of(definition, &row) {
                    let reached = streams.entry(stream).or_insert(Reached {
                        least: checkpoint,
                        most: checkpoint,
                    });
                    (reached.least, reached.most) =
                        (reached.least.min(checkpoint), reached.most.max(checkpoint));
                }
                rows.push((row.key, row.location));
            }
        }
        Ok((rows, streams))
    }

    /// Leaves out the streams that an outage or the deadline has stopped.
    async fn reach_heads(
        &self,
        streams: BTreeMap<EntityId, Reached>,
        deadline: Instant,
    ) -> Result<BTreeMap<EntityId, Result<(), String>>, Error> {
        let (pass, engine) = (&self.pass, self.pass.engine);
        let notes: Vec<_> = streams
            .keys()
            .map(|it| Note::key(&pass.consumer, it))
            .collect();
        let heads: Vec<_> = streams.keys().map(|it| engine.log().head(it)).collect();
        let heads = stream::iter(heads)
            .buffered(engine.settings().concurrency)
            .err_into();
        let read = futures::future::try_join(engine.get(&notes), heads.try_collect::<Vec<_>>());
        let (notes, heads) = by(deadline, read).await?;

        let parked = || Err("is parked; see `parked list`".to_owned());
        let (mut results, mut lanes) = (BTreeMap::new(), Vec::new());
        for (((stream, reached), note), head) in streams.into_iter().zip(notes).zip(heads) {
            if note.is_some() {
                results.insert(stream, parked());
            } else if head < reached.most {
                results.insert(
                    stream,
                    Err("has gone back in the log; see `rewind`".to_owned()),
                );
            } else {
                pass.park_on_failure(&stream, head);
                lanes.push(Lane::new(stream, reached.least, head));
            }
        }
        self.start(&mut lanes, deadline).await?;
        while !lanes.iter().all(Lane::is_over) {
            self.round(&mut lanes, usize::MAX, deadline).await;
        }
        for lane in lanes.into_iter().filter(|it| !it.is_stalled()) {
            let result = pass.failure(&lane.stream).map_or(Ok(()), |_| parked());
            results.insert(lane.stream, result);
        }
        Ok(results)
    }
}

/// The lowest and the highest checkpoint that some rows have for a stream.
struct Reached {
    least: Sequence,
    most: Sequence,
}
