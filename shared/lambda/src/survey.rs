//! Counting the work that waits, for the alarms.

use std::{pin::pin, time::Duration};

use foldstream_projection::{Engine, Error, ErrorKind, Pending, WaitingTimers};
use futures::{Stream, StreamExt, TryFutureExt, stream};
use tokio::time::{Instant, timeout_at};

use crate::{
    error::describe,
    metrics::{Readings, Unit, seconds_between},
};

/// The most time that is kept back from the sweep.
pub(crate) const MAX_TIME: Duration = Duration::from_secs(8);
/// Each item is read again every minute, and an alarm needs no exact figure for a backlog.
const MAX_ITEMS: usize = 5_000;

/// How a listing ended.
#[derive(Clone, Copy, Eq, PartialEq)]
enum End {
    Whole,
    Capped,
    Failed,
}

/// Adds the gauges, and counts a survey unless an outage or the deadline stopped it.
pub(crate) async fn survey(engine: &Engine, deadline: Instant, readings: &mut Readings) {
    let (mut parked_streams, mut parked_effects, mut pending_effects, mut age) = (0, 0, 0, 0);
    let now = engine.now();
    let mut lateness = None;
    let (timers, notes, outboxes) = futures::join!(
        list(
            waiting_timers(engine),
            deadline,
            |timers: Option<WaitingTimers>| {
                let late = timers
                    .and_then(|it| it.first_due)
                    .map(|due| seconds_between(due, now));
                lateness = lateness.max(late.or(Some(0)));
            }
        ),
        list(engine.notes(), deadline, |_| parked_streams += 1),
        list(engine.outboxes(), deadline, |pending: Option<Pending>| {
            pending_effects += pending.as_ref().map_or(0, |pending| pending.count);
            match pending.filter(|pending| !pending.is_parked()) {
                None => parked_effects += 1,
                Some(pending) => {
                    let waited = pending.next.map(|next| seconds_between(next.stored, now));
                    age = age.max(waited.unwrap_or(0));
                }
            }
        }),
    );
    for (name, unit, level, end) in [
        ("ParkedStreams", Unit::Count, parked_streams, notes),
        ("ParkedEffects", Unit::Count, parked_effects, outboxes),
        ("PendingEffects", Unit::Count, pending_effects, outboxes),
        ("OldestEffectAge", Unit::Seconds, age, outboxes),
    ] {
        // Having seen nothing in part of a list must not end an alarm.
        if level > 0 || end == End::Whole {
            readings.gauge(name, unit, level);
        }
    }
    // An application without timers is not charged for the metric.
    if let Some(lateness) = lateness {
        readings.gauge("TimerLateness", Unit::Seconds, lateness);
    }
    let answered = ![timers, notes, outboxes].contains(&End::Failed);
    readings.count("Surveys", answered.into());
}

/// Only each version's first timer is looked for, so those that are not due cost nothing.
fn waiting_timers(engine: &Engine) -> impl Stream<Item = Result<WaitingTimers, Error>> {
    let versions = engine.timers(1).map_ok(|it| stream::iter(it).map(Ok));
    versions.try_flatten_stream()
}

/// Shows each item to `see`. A damaged one, which only an operator can mend, is `None`.
async fn list<T>(
    items: impl Stream<Item = Result<T, Error>>,
    deadline: Instant,
    mut see: impl FnMut(Option<T>),
) -> End {
    let mut items = pin!(items);
    for _ in 0..MAX_ITEMS {
        let cause = match timeout_at(deadline, items.next()).await {
            Ok(None) => return End::Whole,
            Ok(Some(Err(error))) if error.kind() != ErrorKind::InvalidItem => describe(&error),
            Ok(Some(item)) => {
                see(item.ok());
                continue;
            }
            Err(_) => "time ran out".into(),
        };
        tracing::warn!(cause, "could not count all the work that waits");
        return End::Failed;
    }
    End::Capped
}
