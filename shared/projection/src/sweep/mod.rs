//! Doing the unfinished work that is due, with a fair share for each destination and each consumer.

mod listing;
mod shares;
mod timers;

use std::time::Duration;

use futures::future::{join_all, ready};
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt, stream};
use tokio::time::{Instant, sleep_until};

use self::listing::head_of;
use self::shares::share_out;
pub use self::timers::WaitingTimers;
use crate::budget::Pool;
use crate::deadline::{by, wind_down};
use crate::follower::{Follower, Retried, Retry};
use crate::format::sweep::Work;
use crate::outbox::Drainer;
use crate::report::Tally;
use crate::store::Item;
use crate::{Consumer, Destination, Engine, Error, Note, Pending, Report};

/// How long a batch of notes is retried before the consumer's other batches get their turn.
const TURN: Duration = Duration::from_secs(5);

/// One half of a sweep: its effects, or its notes and timers.
struct Sweep<'a> {
    engine: &'a Engine,
    tally: Tally,
    /// No work starts after this.
    stop: Instant,
    deadline: Instant,
}

impl Engine {
    /// Sends the effects, fires the timers and retries the parked streams that are due. What belongs
    /// to a projection or a destination that this engine does not know is left alone.
    ///
    /// If the deadline leaves any of it undone, the report has an [`OutOfTime`](crate::ErrorKind::OutOfTime) error.
    pub async fn sweep(&self, deadline: Instant) -> Report {
        let notes = Sweep::new(self, deadline);
        let (mut report, ()) = futures::join!(self.drain_all(deadline), notes.follow().boxed());
        report.merge(notes.tally.take());
        report
    }

    /// Sends every row's effects that are due.
    pub async fn drain_all(&self, deadline: Instant) -> Report {
        let sweep = Sweep::new(self, deadline);
        sweep
            .tally
            .check(by(deadline, sweep.send_effects().boxed().map(Ok)).await);
        sweep.tally.take()
    }
}

impl<'a> Sweep<'a> {
    fn new(engine: &'a Engine, deadline: Instant) -> Self {
        Self {
            engine,
            tally: Tally::default(),
            stop: wind_down(deadline),
            deadline,
        }
    }

    /// For the pages of effects that are being sent. The rest is for the notes and the timers.
    fn memory_for_effects(&self) -> usize {
        self.engine.memory / 4
    }

    fn run_out_of_time(&self) {
        self.tally.with(|report| report.error(Error::out_of_time()));
    }

    /// The stream's values until the time is up. Its errors go into the report.
    fn in_time<'s, T: Send + 's>(
        &'s self,
        results: impl Stream<Item = Result<T, Error>> + Send + 's,
    ) -> BoxStream<'s, T> {
        let time_up = sleep_until(self.stop).map(|()| self.run_out_of_time());
        let results = results.take_until(time_up);
        results
            .filter_map(|result| ready(self.tally.check(result)))
            .boxed()
    }

    /// The rows with effects due that this engine can send, oldest first within each page.
    fn due_outboxes(&self) -> BoxStream<'_, Vec<Pending>> {
        let engine = self.engine;
        // By name alone: the effects of a version that is no longer deployed must still go out.
        let is_ours = |name: &str| {
            engine
                .application()
                .projections
                .iter()
                .any(|(_, it)| it.name == name)
        };
        let describe = move |items: Vec<Item>| {
            let mut heads: Vec<_> = items
                .iter()
                .filter_map(|item| self.tally.check(head_of(item)))
                .collect();
            heads.retain(|(row, head)| head.is_due(engine.now()) && is_ours(&row.projection));
            heads.sort_by_key(|(_, head)| head.due);
            engine.describe(heads)
        };
        let pages = engine.listing(Work::Effects, Some(engine.now()));
        self.in_time(self.in_time(pages).flat_map(describe))
    }

    async fn send_effects(&self) {
        let engine = self.engine;
        let destinations: &Vec<_> = &engine.application().destinations().collect();
        let share_of = move |pending: Pending| {
            let name = pending
                .next
                .as_ref()
                .map(|effect| effect.destination.as_str());
            match destinations
                .iter()
                .position(|(known, _)| Some(*known) == name)
            {
                Some(share) => destinations[share]
                    .1
                    .is_connected()
                    .then_some((share, pending.row)),
                // A drainer finds out what is wrong with it, and that takes no destination's time.
                None => Some((destinations.len(), pending.row)),
            }
        };
        let list = move || {
            self.due_outboxes()
                .map(move |page| page.into_iter().filter_map(share_of).collect())
                .boxed()
        };
        let (fill, shares) = share_out(destinations.len() + 1, list);
        let bytes = self.memory_for_effects() / destinations.len().max(1);
        let mut workers = Vec::new();
        for (share, batches) in shares.into_iter().enumerate() {
            let cap = destinations
                .get(share)
                .and_then(|(_, it)| Destination::concurrency(it));
            let at_once = engine.settings().concurrency.min(cap.unwrap_or(usize::MAX));
            workers.push(async move {
                let drainer = Drainer::new(engine, &self.tally, Pool::new(bytes));
                if !drainer
                    .drain_in_turns(batches.flat_map(stream::iter).boxed(), at_once, self.stop)
                    .await
                {
                    self.run_out_of_time();
                }
            });
        }
        futures::join!(fill, join_all(workers));
    }

    /// The work that folds.
    async fn follow(&self) {
        let follower =
            &Follower::within(self.engine, self.engine.memory - self.memory_for_effects());
        futures::join!(
            self.retry_notes(follower).boxed(),
            self.fire_timers(follower).boxed()
        );
        self.tally
            .count(|counts| counts.gap_filled += follower.events_read());
    }

    async fn retry_notes(&self, follower: &Follower<'_>) {
        let engine = self.engine;
        let projections = engine
            .application()
            .projections()
            .map(|(_, consumer)| consumer);
        let consumers: &Vec<_> = &projections
            .chain(engine.ordered.iter().map(|it| it.consumer()))
            .collect();
        let due = move |items: Vec<Item>| {
            let mut notes: Vec<_> = items
                .iter()
                .filter_map(|item| self.tally.check(Note::decode(item)))
                .collect();
            notes.retain(|note| note.due <= engine.now().as_millisecond());
            notes.sort_by_key(|note| note.due);
            let share_of =
                |note: Note| Some((consumers.iter().position(|it| *it == note.consumer)?, note));
            notes.into_iter().filter_map(share_of).collect()
        };
        let list = move || {
            self.in_time(engine.listing(Work::Notes, Some(engine.now())))
                .map(due)
                .boxed()
        };
        let (fill, shares) = share_out(consumers.len(), list);
        let workers = consumers.iter().zip(shares);
        let workers: Vec<_> = workers
            .map(|(consumer, batches)| self.retry_in_turns(follower, consumer, batches))
            .collect();
        futures::join!(fill, join_all(workers));
    }

    /// Each batch gets a turn before any gets a second, so a long range holds up no other.
    async fn retry_in_turns(
        &self,
        follower: &Follower<'_>,
        consumer: &Consumer,
        mut batches: BoxStream<'_, Vec<Note>>,
    ) {
        loop {
            let mut left = Vec::new();
            while let Some(notes) = batches.next().await {
                if Instant::now() >= self.stop {
                    return self.run_out_of_time();
                }
                left.extend(
                    self.tally
                        .check(self.retry_batch(follower, consumer, notes).await)
                        .unwrap_or_default(),
                );
            }
            if left.is_empty() {
                return;
            }
            batches = stream::iter(left).chunks(100).boxed();
        }
    }

    /// Gives the notes that only the end of the turn left unfinished.
    async fn retry_batch(
        &self,
        follower: &Follower<'_>,
        consumer: &Consumer,
        notes: Vec<Note>,
    ) -> Result<Vec<Note>, Error> {
        let following = follower.follow(consumer)?;
        let starts: Vec<_> = notes
            .into_iter()
            .map(|note| by(self.stop, Retry::counted(self.engine, note)))
            .collect();
        let starts = stream::iter(starts).buffered(self.engine.settings().concurrency);
        let retries = starts
            .filter_map(|retry| ready(self.tally.check(retry).flatten()))
            .collect()
            .await;
        let results = following
            .retry(retries, Instant::now() + TURN, self.deadline)
            .await;
        self.tally
            .with(|report| report.merge(following.pass.tally.take()));
        let left = results
            .into_iter()
            .filter_map(|result| match self.tally.check(result)? {
                Retried::Unfinished(note) => Some(note),
                Retried::Healed | Retried::Failed(_) => None,
            });
        Ok(left.collect())
    }
}
