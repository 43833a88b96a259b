use std::sync::Arc;

use foldstream_messaging::Sink;
#[cfg(feature = "runtime")]
use foldstream_projection::Application;
use foldstream_projection::{Engine, Feed};
use tokio::time::Instant;

use crate::{
    BatchResponse, Error, dead_letters::DeadLetters, invocation::Invocation, metrics::Meter,
    tenancy::Tenancy,
};
#[cfg(feature = "runtime")]
use crate::{Wiring, wiring::Duty};

/// Folds events from any route into the projections of one [`Feed`], and sends their effects.
///
/// An event that cannot be folded parks its stream and is acknowledged. Only an outage or the
/// deadline hands records back.
pub struct Projector {
    engine: Engine,
    feed: Feed,
    dead_letters: DeadLetters,
    meter: Meter,
    tenancy: Tenancy,
}

impl Projector {
    /// Opens the log, the views table and, if the feed has effects, their destinations.
    ///
    /// # Errors
    ///
    /// If a variable is missing or wrong, or the application is not valid.
    #[cfg(feature = "runtime")]
    pub async fn new(application: Application, feed: Feed, wiring: &Wiring) -> Result<Self, Error> {
        let function = if feed == Feed::Subscriber {
            "subscriber"
        } else {
            "projector"
        };
        if application.projections().all(|(fed_by, _)| fed_by != feed) {
            tracing::warn!(
                function,
                "the application has no projection for this function, so events are passed over"
            );
        }
        let duty = if application.has_effects(feed) {
            Duty::FoldAndSend
        } else {
            Duty::Fold
        };
        let dead_letters = wiring.dead_letters(function)?;
        Ok(Self {
            meter: wiring.meter(function)?,
            tenancy: Tenancy::new(wiring)?,
            engine: wiring.engine_to(duty, application).await?,
            feed,
            dead_letters,
        })
    }

    /// Without AWS or metrics, for the simulator. Not part of the stable API.
    #[doc(hidden)]
    pub fn from_parts(engine: Engine, feed: Feed, dead_letters: Arc<dyn Sink>) -> Self {
        Self {
            engine,
            feed,
            dead_letters: DeadLetters::new(Some(dead_letters), "projector"),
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
        let (mut invocation, events) = Invocation::open(
            payload,
            &self.tenancy,
            &self.dead_letters,
            &self.meter,
            deadline,
        )
        .await?;
        let count = events.len();
        let report = self
            .engine
            .project(self.feed, events, invocation.budget.work)
            .await;
        invocation.take_in(&report);
        (0..count)
            .filter(|event| report.is_done(*event))
            .for_each(|event| invocation.finish(event));
        invocation.close()
    }
}
