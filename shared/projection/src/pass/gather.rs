//! Reading what lanes need: their checkpoints, their skips and their next events.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldstream_log::EntityId;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::Instant;

use super::{Gap, Lane, Next, Pass, Wanted};
use crate::budget::{Lease, page_weight};
use crate::catalog::Rider;
use crate::format::checkpoint::Checkpoint;
use crate::format::skips::Skips;
use crate::store::{Item, Key};
use crate::{Error, Note};

/// The most events gathered for a set of lanes at a time, and so the most in one step.
const MAX_GATHERED: usize = 1_000;
/// No further read starts once a set of lanes holds this much.
const MAX_GATHERED_BYTES: usize = 2 << 20;

/// Delivered events are in memory anyway. Only what is made of them counts, which is about half.
const DELIVERED_DISCOUNT: usize = 2;
/// No further read starts after this long. A hole takes several looks, and what was gathered should not wait for them all.
const MAX_GATHER_TIME: Duration = Duration::from_millis(250);
/// How much more a lane asks for after a read that it has got through.
const GROWTH: usize = 4;

/// How much to gather for a set of lanes.
#[derive(Clone, Copy)]
pub(crate) struct Portion {
    /// About this many events in all, and at least one.
    pub(crate) events: usize,
    /// The most reads of the log at once.
    pub(crate) reads: usize,
    pub(crate) purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// What lanes lack, to be folded or published from their own queues. They get even shares.
    Gap,
    /// A round for rows. Long streams go one after another, which takes fewer reads and writes.
    Fold,
    /// A round of a republish. Only different streams can be sent at once, so they get even shares.
    Republish,
}

impl Portion {
    pub(crate) const fn of(purpose: Purpose) -> Self {
        Self {
            events: MAX_GATHERED,
            reads: usize::MAX,
            purpose,
        }
    }
}

fn queue_weight(lane: &Lane) -> usize {
    let bytes: usize = lane.events().map(|event| event.weight()).sum();
    if lane.lease.is_some() {
        bytes
    } else {
        bytes / DELIVERED_DISCOUNT
    }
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
        let mut keys: Vec<_> = lanes.iter().map(key).collect();
        let rider = self.rider();
        keys.extend(rider.as_ref().map(Rider::key));
        let mut items = self.engine.get(&keys).await?;
        if let Some(rider) = rider {
            rider.arrive(items.pop().flatten());
        }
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
                    ..Checkpoint::default()
                }
            });
            lane.advance(checkpoint.sequence);
            (lane.marks, lane.restores) = (checkpoint.marks.clone(), checkpoint.restores);
            checkpoint
        };
        Ok(lanes.into_iter().zip(items).map(read).collect())
    }

    /// Gathers events for lanes that have none. Unless all are over, some lane has one afterwards.
    /// A lane whose read fails is stalled, the others go on, and the error is given.
    pub(crate) async fn gather(
        &self,
        mut lanes: Vec<&mut Lane>,
        portion: Portion,
    ) -> Result<(), Error> {
        lanes.retain(|lane| !lane.is_over());
        let most = portion.events.min(MAX_GATHERED);
        let share = (most / lanes.len().max(1)).max(1);
        let mut bytes: usize = lanes.iter().map(|lane| queue_weight(lane)).sum();
        let mut has_some = lanes.iter().any(|lane| !lane.queue.is_empty());
        lanes.retain(|lane| lane.queue.is_empty());
        if let Err(error) = self.prepare(&mut lanes, portion.purpose).await {
            lanes.into_iter().for_each(Lane::stall);
            return Err(error);
        }
        let longest = if portion.purpose == Purpose::Fold {
            most
        } else {
            share
        };
        let size = |lane: &Lane| {
            lane.read_size
                .unwrap_or(share)
                .min(longest)
                .min(lane.remaining())
        };
        if portion.purpose == Purpose::Fold {
            lanes.sort_by_key(|lane| size(lane));
        }
        let pool = match portion.purpose {
            Purpose::Gap => &self.budget.gaps,
            Purpose::Fold | Purpose::Republish => &self.budget.rounds,
        };
        let at_once = self.engine.settings().concurrency.min(portion.reads);
        let (mut lanes, mut reads) = (lanes.into_iter().peekable(), FuturesUnordered::new());
        let (began, mut asked, mut result) = (Instant::now(), 0, Ok(()));
        loop {
            while reads.len() < at_once
                && bytes < MAX_GATHERED_BYTES
                && asked < most
                && !(has_some && began.elapsed() >= MAX_GATHER_TIME)
                && let Some(lane) = lanes.peek()
            {
                let (size, mut lease) = (size(lane).min(most - asked), None);
                if portion.purpose != Purpose::Gap || self.needs_log(lane) {
                    // To wait for memory while holding some could be to wait for ever.
                    lease = match reads.is_empty() && !has_some {
                        true => Some(pool.reserve(page_weight(size)).await),
                        false => pool.try_reserve(page_weight(size)),
                    };
                    if lease.is_none() {
                        break;
                    }
                }
                asked += size;
                reads.extend(lanes.next().map(|lane| self.fill(lane, size, lease)));
            }
            match reads.next().await {
                Some(Ok(added)) => (bytes, has_some) = (bytes + added, true),
                Some(Err(error)) => result = result.and(Err(error)),
                None => return result,
            }
        }
    }

    /// Reads, in one go, what the lanes must know before they read the log. A skipped event may fold
    /// by now, so they need their skips. And a parked stream will most likely fail again at once, so
    /// it starts with one event: else each delivery would read all that waits behind the failure.
    pub(crate) async fn prepare(
        &self,
        lanes: &mut [&mut Lane],
        purpose: Purpose,
    ) -> Result<(), Error> {
        let is_reading =
            |lane: &Lane| !lane.is_over() && (purpose != Purpose::Gap || self.needs_log(lane));
        let new = lanes
            .iter()
            .filter(|lane| lane.read_size.is_none() && is_reading(lane));
        let mut maybe_parked = BTreeSet::from_iter(new.map(|lane| &lane.stream));
        maybe_parked.retain(|stream| {
            self.with(stream, |state| {
                // A round reads no more than its share, and so bounds the lanes that it is handed to.
                state.has_note = state
                    .has_note
                    .or((purpose != Purpose::Gap).then_some(false));
                state.has_note.is_none()
            })
        });
        let lacking = lanes
            .iter()
            .filter(|lane| lane.skips.is_none() && is_reading(lane));
        let (streams, mut keys) = self.unread_skips(lacking.map(|lane| &lane.stream));
        keys.extend(
            maybe_parked
                .iter()
                .map(|stream| Note::key(&self.consumer, stream)),
        );
        let mut items = self.engine.get(&keys).await?.into_iter();
        self.keep_skips(&streams, items.by_ref());
        for (stream, note) in maybe_parked.into_iter().zip(items) {
            self.with(stream, |state| state.has_note = Some(note.is_some()));
        }
        for lane in lanes {
            let (skips, has_note) =
                self.with(&lane.stream, |state| (state.skips.clone(), state.has_note));
            lane.skips = lane.skips.take().or(skips);
            lane.read_size = lane.read_size.or((has_note == Some(true)).then_some(1));
        }
        Ok(())
    }

    fn needs_log(&self, lane: &Lane) -> bool {
        self.history
            .last_undelivered(&lane.stream, lane.at, lane.target)
            .is_some()
    }

    /// Queues up to `most` events, and gives their weight.
    async fn fill(
        &self,
        lane: &mut Lane,
        most: usize,
        mut lease: Option<Lease>,
    ) -> Result<usize, Error> {
        let room = page_weight(most)
            * if lease.is_some() {
                1
            } else {
                DELIVERED_DISCOUNT
            };
        let (mut after, mut bytes) = (lane.at, 0);
        while after < lane.target && lane.queue.len() < most && bytes < room {
            let wanted = Wanted {
                stream: &lane.stream,
                after,
                through: lane.target,
                events: most - lane.queue.len(),
                bytes: room - bytes,
            };
            let fetched = match lane.skips.as_ref().and_then(|skips| skips.damage.clone()) {
                Some(damage) => Ok(Err(Gap::Broken(damage))),
                None => self.history.fetch(wanted).await,
            };
            match fetched.inspect_err(|_| lane.stall())? {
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
        // What a read brings beyond the room is dropped, so the next one asks for no more than fits.
        lane.read_size = Some(if bytes < room {
            most.saturating_mul(GROWTH)
        } else {
            lane.queue.len()
        });
        lease.iter_mut().for_each(|lease| lease.resize(bytes));
        lane.lease = lease.map(Arc::new);
        Ok(queue_weight(lane))
    }
}
