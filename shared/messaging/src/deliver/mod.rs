//! Runs a [`Schedule`] against a sink and the clock.

mod schedule;
#[cfg(test)]
mod tests;

use std::time::Duration;

use foldstream_log::{Retry, failure};
use futures::future::Either;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::{Message, Outcome, Sink};
use schedule::Schedule;

/// Each call in flight needs a connection, and each new connection a TLS handshake.
const MAX_CALLS_IN_FLIGHT: usize = 32;
/// Gives the pauses alone: the schedule counts each message's attempts.
const PAUSES: Retry =
    Retry::attempts(u32::MAX).with_pauses(Duration::from_millis(50), Duration::MAX);

enum Progress {
    Answered(Vec<usize>, Vec<Outcome>),
    Rested(Vec<usize>),
}

/// Sends the messages, and returns an outcome for each, in order, no later than the deadline.
///
/// Messages are packed by count and bytes, and up to 32 calls run at once. A failed entry gets
/// three attempts in all, and never fails its neighbours.
///
/// On a FIFO destination a message is sent only once the one before it in its group was accepted.
/// So the [`Outcome::Sent`] of a group come first, then at most one failure of either kind, and
/// then [`Outcome::Retry`] for the rest, which were not sent.
///
/// Time comes from tokio and jitter from `fastrand`'s thread-local generator, so a run with a
/// paused clock and a seed repeats exactly.
pub async fn deliver(sink: &dyn Sink, messages: &[Message], deadline: Instant) -> Vec<Outcome> {
    let mut schedule = Schedule::new(sink.profile(), messages);
    let mut waiting = FuturesUnordered::new();
    let mut in_flight = 0;
    loop {
        while in_flight < MAX_CALLS_IN_FLIGHT
            && Instant::now() < deadline
            && let Some(call) = schedule.next_call()
        {
            in_flight += 1;
            waiting.push(Either::Left(async move {
                let batch: Vec<&Message> = call.iter().map(|&entry| &messages[entry]).collect();
                let outcomes = sink.send(&batch).await;
                Progress::Answered(call, outcomes)
            }));
        }
        match timeout_at(deadline, waiting.next()).await {
            Ok(Some(Progress::Answered(call, outcomes))) => {
                in_flight -= 1;
                let Some(again) = schedule.answered(&call, outcomes) else {
                    continue;
                };
                let pause = failure::pause(PAUSES, again.failures, fastrand::f64());
                let due = Instant::now() + pause.unwrap_or_default();
                if due < deadline {
                    waiting.push(Either::Right(async move {
                        sleep_until(due).await;
                        Progress::Rested(again.entries)
                    }));
                }
            }
            Ok(Some(Progress::Rested(entries))) => schedule.resume(entries),
            Ok(None) | Err(_) => return schedule.finish(),
        }
    }
}
