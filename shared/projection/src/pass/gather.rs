//! Reading what lanes need: their checkpoints, their skips and their next events.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldstream_log::EntityId;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::{Gap, Lane, Next, Pass};
use crate::Error;
use crate::format::checkpoint::Checkpoint;
use crate::format::note::Skips;
use crate::store::{Item, Key};

/// The most events gathered for a set of lanes at a time, and so the most in one step.
const MAX_GATHERED: usize = 1_000;
/// No further read starts once a set of lanes holds this much.
const MAX_GATHERED_BYTES: usize = 2 << 20;

/// How much to gather for a set of lanes.
#[derive(Clone, Copy)]
pub(crate) struct Portion {
    /// About this many events in all, and at least one.
    pub(crate) events: usize,
    /// The most reads of the log at once.
    pub(crate) reads: usize,
}

impl Portion {
    pub(crate) const FULL: Self = Self {
        events: MAX_GATHERED,
        reads: usize::MAX,
    };
}

impl Pass<'_> {
    /// Those of `streams` whose skips have not been read, each with the key to read.
    pub(crate) fn unread_skips<'s>(
        &self,
        streams: impl IntoIterator<Item = &'s EntityId>,
    ) -> (Vec<EntityId>, Vec<Key>) {
        let unread = BTreeSet::from_iter(streams).into_iter();
        unread
            .filter(|stream| self.with(stream, |state| state.skips.is_none()))
            .map(|stream| (stream.clone(), Skips::key(&self.consumer, stream)))
            .unzip()
    }

    pub(crate) fn keep_skips(
        &self,
        streams: &[EntityId],
        items: impl IntoIterator<Item = Option<Item>>,
    ) {
        for (stream, item) in streams.iter().zip(items) {
            let skips = Skips::decode(item.as_ref()).unwrap_or_else(Skips::damaged);
            self.with(stream, |state| state.skips = Some(Arc::new(skips)));
        }
    }

    /// Reads the skips of these streams, together and once in a pass.
    pub(crate) async fn read_skips(&self, streams: Vec<&EntityId>) -> Result<(), Error> {
        let (streams, keys) = self.unread_skips(streams);
        self.keep_skips(&streams, self.engine.get(&keys).await?);
        Ok(())
    }

    /// Moves the lanes to their streams' checkpoint items. A damaged one fails its own lane.
    pub(crate) async fn read_checkpoints(
        &self,
        lanes: Vec<&mut Lane>,
    ) -> Result<Vec<Checkpoint>, Error> {
        let key = |lane: &&mut Lane| Checkpoint::key(&self.consumer, &lane.stream);
        let keys: Vec<_> = lanes.iter().map(key).collect();
        let items = self.engine.get(&keys).await?;
        let read = |(lane, item): (&mut Lane, Option<Item>)| {
            let checkpoint = Checkpoint::decode(item.as_ref()).unwrap_or_else(|error| {
                let first = lane.delivered.first().copied().unwrap_or(lane.at.next());
                self.fail(
                    &lane.stream,
                    first,
                    format!("the checkpoint is damaged: {error}"),
                );
                lane.end();
                Checkpoint {
                    sequence: lane.at,
                    waiting: false,
                }
            });
            lane.advance(checkpoint.sequence);
            checkpoint
        };
        Ok(lanes.into_iter().zip(items).map(read).collect())
    }

    /// Gathers events for the lanes that have none. Unless all are over, some lane has one
    /// afterwards. A lane whose read fails is stalled, the others go on, and the error is given.
    pub(crate) async fn gather(
        &self,
        mut lanes: Vec<&mut Lane>,
        portion: Portion,
    ) -> Result<(), Error> {
        lanes.retain(|lane| !lane.is_over());
        let share = (portion.events.min(MAX_GATHERED) / lanes.len().max(1)).max(1);
        let held = lanes.iter().flat_map(|lane| lane.events());
        let mut bytes: usize = held.map(|event| event.weight()).sum();
        lanes.retain(|lane| lane.queue.is_empty());
        if let Err(error) = self.give_skips(&mut lanes).await {
            lanes.into_iter().for_each(Lane::stall);
            return Err(error);
        }
        let at_once = self.engine.settings().concurrency.min(portion.reads);
        let (mut lanes, mut reads, mut result) =
            (lanes.into_iter(), FuturesUnordered::new(), Ok(()));
        loop {
            while reads.len() < at_once
                && bytes < MAX_GATHERED_BYTES
                && let Some(lane) = lanes.next()
            {
                reads.push(self.fill(lane, share));
            }
            match reads.next().await {
                Some(Ok(added)) => bytes += added,
                Some(Err(error)) => result = result.and(Err(error)),
                None => return result,
            }
        }
    }

    /// A skipped event may fold by now, so a lane that is to read the log must know its skips.
    async fn give_skips(&self, lanes: &mut [&mut Lane]) -> Result<(), Error> {
        let mut lacking: Vec<_> = lanes.iter_mut().collect();
        lacking.retain(|lane| lane.skips.is_none() && self.needs_log(lane));
        self.read_skips(lacking.iter().map(|lane| &lane.stream).collect())
            .await?;
        for lane in lacking {
            lane.skips = Some(self.skips(&lane.stream));
        }
        Ok(())
    }

    fn needs_log(&self, lane: &Lane) -> bool {
        self.history
            .last_undelivered(&lane.stream, lane.at, lane.target)
            .is_some()
    }

    /// Queues up to `most` events, and gives their weight.
    async fn fill(&self, lane: &mut Lane, most: usize) -> Result<usize, Error> {
        if let Some(damage) = lane.skips.as_ref().and_then(|skips| skips.damage.clone()) {
            lane.queue
                .push_back(Next::Gap(lane.at.next(), Gap::Broken(damage)));
            return Ok(0);
        }
        let (mut after, mut bytes) = (lane.at, 0);
        while after < lane.target && lane.queue.len() < most && bytes < MAX_GATHERED_BYTES {
            let fetch =
                self.history
                    .fetch(&lane.stream, after, lane.target, most - lane.queue.len());
            match fetch.await.inspect_err(|_| lane.stall())? {
                Ok(events) => {
                    bytes += events.iter().map(|event| event.weight()).sum::<usize>();
                    after = events.last().map_or(lane.target, |event| event.sequence());
                    lane.queue.extend(events.into_iter().map(Next::Event));
                }
                Err(gap) => {
                    lane.queue.push_back(Next::Gap(after.next(), gap));
                    break;
                }
            }
        }
        Ok(bytes)
    }
}
