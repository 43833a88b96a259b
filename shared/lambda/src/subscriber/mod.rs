//! The function that calls an application's own handler.

mod handler;

use std::{collections::BTreeMap, panic::AssertUnwindSafe};

use foldstream_log::Event;
use futures::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use self::handler::Failure;
pub use self::handler::{Handler, Permanent};
use crate::{
    BatchResponse, Error, Wiring, dead_letters::DeadLetters, invocation::Invocation,
    metrics::Meter, tenancy::Tenancy,
};

/// Feeds a [`Handler`] from any route. To feed a projection, use a [`Projector`](crate::Projector).
///
/// The messages of a FIFO group are handled one at a time as they came. Other events are handled
/// one at a time for each stream, by sequence. Each call runs in a span named `event`, with the
/// fields `id`, `type` and `traceparent`.
pub struct Subscriber {
    handler: Handler,
    dead_letters: DeadLetters,
    meter: Meter,
    tenancy: Tenancy,
}

/// Events that are handled one after another, each with its index.
type Lane = Vec<(usize, Event)>;

#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum LaneKey {
    Group(String),
    Stream(String),
}

#[derive(Default)]
struct Progress {
    finished: Vec<usize>,
    first_fault: Option<String>,
}

impl Subscriber {
    /// Reads `DEAD_LETTER_QUEUE_URL`, which is optional. No table is needed.
    ///
    /// # Errors
    ///
    /// If the variable is wrong, or the handler takes no events, or takes one twice.
    pub fn new(handler: Handler, wiring: &Wiring) -> Result<Self, Error> {
        handler.check()?;
        Ok(Self {
            handler,
            meter: wiring.meter("subscriber")?,
            tenancy: Tenancy::new(wiring)?,
            dead_letters: wiring.dead_letters("subscriber")?,
        })
    }

    /// Handles one invocation, and returns before `deadline`.
    ///
    /// # Errors
    ///
    /// If the payload is refused, or a record is unfinished and cannot be handed back alone.
    pub async fn handle(&self, payload: &str, deadline: Instant) -> Result<BatchResponse, Error> {
        let (mut invocation, events) = Invocation::open(
            payload,
            &self.tenancy,
            &self.dead_letters,
            &self.meter,
            deadline,
        )
        .await?;
        let lanes: Vec<_> = lanes(&invocation, events)
            .map(|lane| self.run(&invocation, lane))
            .collect();
        let results: Vec<_> = stream::iter(lanes)
            .buffer_unordered(self.handler.concurrency)
            .collect()
            .await;
        for progress in results {
            progress
                .finished
                .into_iter()
                .for_each(|index| invocation.finish(index));
            if let Some(cause) = progress.first_fault {
                invocation.fault(|| cause);
            }
        }
        invocation.close()
    }

    async fn run(&self, invocation: &Invocation<'_>, lane: Lane) -> Progress {
        let mut progress = Progress::default();
        for (index, event) in lane {
            if Instant::now() >= invocation.budget.work {
                break;
            }
            let traceparent = event
                .metadata
                .trace
                .as_ref()
                .and_then(|trace| trace.get("traceparent"));
            // At this level the span is there for whatever the handler logs.
            let span = tracing::error_span!(
                "event",
                id = event.id,
                r#type = event.event_type,
                traceparent
            );
            match self.settle(invocation, index, event).instrument(span).await {
                Ok(()) => progress.finished.push(index),
                Err(cause) => {
                    progress.first_fault.get_or_insert(cause);
                    // Where there is no order to keep, a message handed back untried would only
                    // move closer to its queue's dead-letter queue.
                    let record = invocation.record(index);
                    if record.group().is_some() || record.is_from_stream() {
                        break;
                    }
                }
            }
        }
        progress
    }

    /// `Ok` once the event is handled or dead-lettered.
    async fn settle(
        &self,
        invocation: &Invocation<'_>,
        index: usize,
        event: Event,
    ) -> Result<(), String> {
        let id = event.id.clone();
        let call = AssertUnwindSafe(self.handler.call(event)).catch_unwind();
        let cause = match timeout_at(invocation.budget.work, call).await {
            Ok(Ok(Ok(()))) => return Ok(()),
            Ok(Ok(Err(Failure::Never(reason)))) => {
                let stored = invocation
                    .dead_letter(&[(index, &id, reason.clone())])
                    .await;
                return if stored == [true] {
                    Ok(())
                } else {
                    Err(reason)
                };
            }
            Ok(Ok(Err(Failure::Retry(cause)))) => cause,
            Ok(Err(_)) => "the handler panicked".into(),
            Err(_) => "the handler ran out of time".into(),
        };
        tracing::warn!(cause, "the handler failed");
        Err(cause)
    }
}

/// The lanes, in the order of their first records, so that a stream's earliest records are
/// finished first and a batch that runs out of time still moves it on.
fn lanes(invocation: &Invocation, events: Vec<Event>) -> impl Iterator<Item = Lane> + use<> {
    let mut numbers = BTreeMap::new();
    let mut lanes: Vec<Lane> = Vec::new();
    for (index, event) in events.into_iter().enumerate() {
        let key = match invocation.record(index).group() {
            Some(group) => LaneKey::Group(group.into()),
            None => LaneKey::Stream(event.entity_id.as_str().into()),
        };
        let number = *numbers.entry(key).or_insert_with(|| {
            lanes.push(Lane::new());
            lanes.len() - 1
        });
        lanes[number].push((index, event));
    }
    for (key, number) in numbers {
        if let LaneKey::Stream(_) = key {
            lanes[number].sort_by_key(|(_, event)| event.sequence);
        }
    }
    lanes.into_iter()
}
