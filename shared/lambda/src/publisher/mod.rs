//! The function that sends events to topics, queues and buses.

mod standard;

use std::sync::Arc;

use foldstream_messaging::{EventFilter, Outcome, Sink};
use foldstream_projection::{declare::Application, operate::Engine};
use tokio::time::Instant;

use self::standard::Standard;
use crate::{
    BatchResponse, Error, dead_letters::DeadLetters, invocation::Invocation, metrics::Meter,
    tenancy::Tenancy, trigger::Batch,
};
#[cfg(feature = "runtime")]
use crate::{Wiring, wiring::Duty};

/// Sends the events of any route to every destination that the variables name, all at once.
///
/// Standard destinations get each event at least once, and need no table. FIFO destinations get
/// each stream in order and with no hole, for which checkpoints are kept in the views table.
///
/// ```no_run
/// use std::time::Duration;
///
/// use foldstream_lambda::{Config, Publisher, Wiring, sdk_loader};
/// use foldstream_projection::declare::Application;
/// use tokio::time::Instant;
///
/// # async fn example(payload: &str) -> Result<(), foldstream_lambda::Error> {
/// let config = Config::from_pairs([("EVENT_SOURCE", "shop"), ("EVENTS_BUS_NAME", "orders")]);
/// let wiring = Wiring::new(config, sdk_loader().load().await);
/// let publisher = Publisher::new(Application::new(), &wiring).await?;
///
/// let response = publisher.handle(payload, Instant::now() + Duration::from_secs(30)).await?;
/// assert_eq!(response.failures().len(), 0);
/// # Ok(())
/// # }
/// ```
pub struct Publisher {
    filter: EventFilter,
    standard: Standard,
    ordered: Option<Engine>,
    dead_letters: DeadLetters,
    meter: Meter,
    tenancy: Tenancy,
}

impl Publisher {
    /// Opens the destinations and, if one is FIFO, the log and the views table.
    ///
    /// # Errors
    ///
    /// If there is no destination, a variable is missing or wrong, or the bus does not exist.
    #[cfg(feature = "runtime")]
    pub async fn new(application: Application, wiring: &Wiring) -> Result<Self, Error> {
        Self::named("publisher", application, wiring).await
    }

    /// `function` is what its metrics and dead letters call it.
    #[cfg(feature = "runtime")]
    pub(crate) async fn named(
        function: &'static str,
        application: Application,
        wiring: &Wiring,
    ) -> Result<Self, Error> {
        let destinations = wiring.config().destinations()?;
        if destinations.is_empty() {
            return Err(Error::configuration(
                "there is nowhere to publish: set EVENTS_TOPIC_ARN, EVENTS_FIFO_TOPIC_ARN, EVENTS_QUEUE_URL or EVENTS_BUS_NAME",
            ));
        }
        let (source, filter) = (
            wiring.config().event_source()?,
            application.filter().clone(),
        );
        let dead_letters = wiring.dead_letters(function)?;
        // Only FIFO destinations use it, but a mistake is better found before one is added.
        wiring.config().live_from()?;

        let mut sinks = Vec::new();
        for (name, target) in &destinations {
            if !target.is_fifo() {
                sinks.push(wiring.sink(name, target).await?);
            }
        }
        let ordered = if sinks.len() < destinations.len() {
            Some(wiring.engine_to(Duty::Publish, application).await?)
        } else {
            None
        };
        Ok(Self {
            filter,
            standard: Standard { sinks, source },
            ordered,
            meter: wiring.meter(function)?,
            tenancy: Tenancy::new(wiring)?,
            dead_letters,
        })
    }

    /// Without AWS or metrics, for the simulator. Not part of the stable API.
    #[doc(hidden)]
    pub fn from_parts(
        application: &Application,
        source: &str,
        sinks: Vec<Arc<dyn Sink>>,
        ordered: Option<Engine>,
        dead_letters: Arc<dyn Sink>,
    ) -> Self {
        let source = source.to_owned();
        Self {
            filter: application.filter().clone(),
            standard: Standard { sinks, source },
            ordered,
            dead_letters: DeadLetters::new(Some(dead_letters), "publisher"),
            meter: Meter::default(),
            tenancy: Tenancy::default(),
        }
    }

    /// Handles one invocation, and returns before `deadline`.
    ///
    /// # Errors
    ///
    /// If the payload is refused, or a record is unfinished and cannot be handed back alone.
    pub async fn handle(&self, payload: &str, deadline: Instant) -> Result<BatchResponse, Error> {
        self.publish(Batch::parse(payload)?, deadline).await
    }

    pub(crate) async fn publish(
        &self,
        batch: Batch<'_>,
        deadline: Instant,
    ) -> Result<BatchResponse, Error> {
        let (mut invocation, mut events) = Invocation::of(
            batch,
            &self.tenancy,
            &self.dead_letters,
            &self.meter,
            deadline,
        )
        .await;
        let stop = invocation.budget.work;
        let ((outcomes, published), report) = match &self.ordered {
            None => (self.standard.send(&events, &self.filter, stop).await, None),
            Some(engine) if self.standard.sinks.is_empty() => (
                (vec![Outcome::Sent; events.len()], 0),
                Some(engine.publish(std::mem::take(&mut events), stop).await),
            ),
            Some(engine) => {
                let mut sent = (Vec::new(), 0);
                let standard = async {
                    sent = self.standard.send(&events, &self.filter, stop).await;
                    !sent.0.iter().any(|it| matches!(it, Outcome::Retry(_)))
                };
                let report = engine.publish_beside(standard, events.clone(), stop).await;
                (sent, Some(report))
            }
        };

        invocation.readings.count("Published", published);
        if let Some(report) = &report {
            invocation.take_in(report);
        }
        let mut refused = Vec::new();
        for (index, outcome) in outcomes.into_iter().enumerate() {
            // A record that comes back is judged again, so its dead letter can wait.
            let in_order = report.as_ref().is_none_or(|report| report.is_done(index));
            match outcome {
                Outcome::Retry(cause) => invocation.fault(|| cause),
                Outcome::Sent if in_order => invocation.finish(index),
                Outcome::Never(reason) if in_order => {
                    refused.push((index, events[index].id.as_str(), reason))
                }
                Outcome::Sent | Outcome::Never(_) => {}
            }
        }
        let stored = invocation.dead_letter(&refused).await;
        for ((index, _, reason), stored) in refused.into_iter().zip(stored) {
            if stored {
                invocation.finish(index)
            } else {
                invocation.fault(|| reason)
            }
        }
        invocation.close()
    }
}
