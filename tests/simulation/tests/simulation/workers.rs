//! Lambda's part: invocations that get events in any order, run side by side, and die.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_lambda::{Outbox, Projector, Publisher};
use foldstream_log::Event;
use tokio::time::{Instant, sleep_until, timeout};

use crate::payload;
use crate::world::{LEDGER, Ledger, World, gain, millis, one_in};

pub const AMPLE: Duration = Duration::from_secs(60);
/// Enough for some sixty requests in a row, with which any invocation must get somewhere.
pub const TIGHT: Duration = Duration::from_millis(900);

#[derive(Clone, Copy, Debug)]
pub enum Function {
    Projector,
    Subscriber,
    /// By its place among the worker's publishers.
    Publisher(usize),
}

/// A function, and the events that it has not acknowledged.
pub struct Mapping {
    pub function: Function,
    pub waiting: Mutex<Vec<Event>>,
    /// Lambda backs off after a failure, at times for longer than FIFO deduplication lasts.
    pub paused_until: Mutex<Option<Instant>>,
}

/// One instance of every function.
pub struct Worker {
    pub world: Arc<World>,
    pub projector: Projector,
    pub subscriber: Projector,
    /// One for both topics, or one for each.
    pub publishers: Vec<Publisher>,
    pub outbox: Outbox,
}

/// How long an invocation gets. Under faults it is at times too short for anything.
pub fn some_time(world: &World) -> Duration {
    if !world.is_calm() && one_in(4) {
        millis(1_200)
    } else {
        AMPLE
    }
}

/// Runs an invocation, which may crash at any point. Otherwise it must end by its deadline, and must
/// have [gained](gain) something unless a fault or a rival hindered it.
pub async fn invoke<T>(
    world: &World,
    name: &str,
    time: Duration,
    handler: impl AsyncFnOnce(Instant) -> T,
) -> Option<T> {
    let (deadline, ledger) = (Instant::now() + time, Arc::new(Ledger::default()));
    let work = LEDGER.scope(Arc::clone(&ledger), handler(deadline));
    if world.strikes(world.rates.crash) {
        let result = timeout(millis(300), work).await.ok();
        world.mark_if(result.is_none(), "crash");
        return result;
    }
    // Timers have a grain of a millisecond.
    let result = timeout(time + Duration::from_millis(5), work).await.ok();
    world.demand(result.is_some(), "bounded", || {
        format!("{name} ran past its deadline")
    });
    if time >= TIGHT && !ledger.was_hindered.load(Ordering::Relaxed) {
        world.mark("progress demanded");
        world.demand(
            ledger.has_gained.load(Ordering::Relaxed),
            "progress",
            || format!("{name} got nowhere in {time:?}"),
        );
    }
    result
}

impl Worker {
    /// Hands some waiting events to the function, and keeps those that it does not acknowledge.
    pub async fn poll(&self, mapping: &Mapping, time: Duration) {
        let paused_until = *mapping.paused_until.lock().unwrap();
        sleep_until(paused_until.unwrap_or_else(Instant::now)).await;
        let batch = self.take_batch(mapping);
        if batch.is_empty() {
            return;
        }
        let handler = async |deadline| self.handle(mapping.function, &batch, deadline).await;
        let unfinished = invoke(
            &self.world,
            &format!("{:?}", mapping.function),
            time,
            handler,
        )
        .await;
        let is_cut_short = unfinished.as_ref().is_some_and(|it| !it.is_empty());
        self.world.mark_if(
            is_cut_short && batch.len() > 100 && self.world.is_calm(),
            "flood cut short",
        );
        if unfinished
            .as_ref()
            .is_none_or(|unfinished| !unfinished.is_empty())
            && !self.world.is_calm()
            && one_in(12)
        {
            *mapping.paused_until.lock().unwrap() = Some(Instant::now() + Duration::from_secs(360));
        }
        let back = |place: usize| match (&unfinished, mapping.function) {
            (None, _) => true,
            // A queue keeps what was reported; a stream goes on from the first that was.
            (Some(unfinished), Function::Subscriber) => unfinished.contains(&place),
            (Some(unfinished), _) => unfinished.first().is_some_and(|first| *first <= place),
        };
        // They are the oldest, so they come first again.
        mapping.waiting.lock().unwrap().splice(
            ..0,
            batch
                .into_iter()
                .enumerate()
                .filter(|(place, _)| back(*place))
                .map(|(_, event)| event),
        );
    }

    fn take_batch(&self, mapping: &Mapping) -> Vec<Event> {
        let mut waiting = mapping.waiting.lock().unwrap();
        if !one_in(3) {
            fastrand::shuffle(&mut waiting);
        }
        let size = if waiting.len() > 100 {
            waiting.len()
        } else {
            fastrand::usize(1..=8).min(waiting.len())
        };
        let mut batch: Vec<_> = waiting.drain(..size).collect();
        for event in batch
            .clone()
            .into_iter()
            .filter(|_| self.world.strikes(self.world.rates.repeat))
        {
            if one_in(4) {
                batch.push(event)
            } else {
                waiting.push(event)
            }
        }
        batch
    }

    /// Gives the places of the records that the function's response hands back.
    async fn handle(&self, function: Function, batch: &[Event], deadline: Instant) -> Vec<usize> {
        let response = match function {
            Function::Projector => {
                self.projector
                    .handle(&payload::from_stream(batch), deadline)
                    .await
            }
            Function::Subscriber => {
                self.subscriber
                    .handle(&payload::from_queue(batch), deadline)
                    .await
            }
            Function::Publisher(place) => {
                self.publishers[place]
                    .handle(&payload::from_stream(batch), deadline)
                    .await
            }
        };
        let unfinished: Vec<_> = response
            .unwrap()
            .failures()
            .map(|id| id.parse().unwrap())
            .collect();
        let has_read_log = LEDGER.with(|ledger| ledger.has_read_log.load(Ordering::Relaxed));
        self.world.mark_if(has_read_log, "gap filled");
        let is_any_acknowledged = match function {
            Function::Subscriber => unfinished.len() < batch.len(),
            _ => unfinished.first() != Some(&0),
        };
        if is_any_acknowledged {
            gain();
        }
        unfinished
    }

    pub async fn sweep(&self, time: Duration) {
        let handler = async |deadline| {
            let swept = self.outbox.handle("{}", deadline).await;
            self.world.mark_if(
                swept.as_ref().is_ok_and(|swept| swept.out_of_time),
                "out of time",
            );
            // One that says that it is through may have had nothing to do. The run's end checks that.
            if swept.is_ok_and(|swept| !swept.out_of_time) {
                gain();
            }
        };
        invoke(&self.world, "the sweep", time, handler).await;
    }
}
