#[cfg(feature = "runtime")]
use foldstream_projection::Application;
use foldstream_projection::Engine;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use tokio::time::Instant;

use crate::{
    Error, ErrorKind,
    budget::Budget,
    error::describe,
    invocation::log_report,
    metrics::{Meter, Readings},
    survey::{self, survey},
    trigger,
};
#[cfg(feature = "runtime")]
use crate::{Wiring, wiring::Duty};

/// The scheduled sweep: sends the effects and fires the timers that are due, and retries parked
/// streams, of projections and of the FIFO destinations that it is given. With metrics on, it then counts what still waits.
pub struct Outbox {
    engine: Engine,
    meter: Meter,
}

/// What one sweep did.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Swept {
    /// Effects that their destination took.
    pub effects_sent: u64,
    /// Attempts at an effect that failed.
    pub effects_failed: u64,
    /// Effects that now wait for an operator.
    pub effects_parked: u64,
    /// Parked streams that a retry healed.
    pub streams_healed: u64,
    /// Timers that fired.
    #[serde(skip_serializing_if = "is_zero")]
    pub timers_fired: u64,
    /// Whether the deadline left work for the next sweep.
    pub out_of_time: bool,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// The fields that show a payload to be more than the tick of a schedule.
#[derive(Deserialize)]
struct Tick {
    #[serde(rename = "detail-type")]
    detail_type: Option<String>,
    #[serde(
        rename = "Records",
        alias = "dynamodb",
        alias = "Message",
        alias = "batchItemFailures"
    )]
    content: Option<IgnoredAny>,
}

impl Outbox {
    /// Opens the log, the views table, every effect destination and the FIFO destinations.
    ///
    /// # Errors
    ///
    /// If a variable is missing or wrong, or the application is not valid.
    #[cfg(feature = "runtime")]
    pub async fn new(application: Application, wiring: &Wiring) -> Result<Self, Error> {
        Ok(Self {
            meter: wiring.meter("outbox")?,
            engine: wiring.engine_to(Duty::Sweep, application).await?,
        })
    }

    /// Without AWS or metrics, for the simulator. Not part of the stable API.
    #[doc(hidden)]
    pub fn from_parts(engine: Engine) -> Self {
        let meter = Meter::default();
        Self { engine, meter }
    }

    /// Sweeps once, and returns before `deadline`. The payload is a scheduled event, `{}` or nothing.
    ///
    /// # Errors
    ///
    /// If the payload holds records or events, which would be acknowledged unread. Also if a table
    /// failed, so that the function's error metric shows it; what could be done has been done.
    pub async fn handle(&self, payload: &str, deadline: Instant) -> Result<Swept, Error> {
        check_tick(payload)?;
        let end = Budget::until(deadline).work;
        // The alarms matter most when the sweep has more to do than it has time for.
        let left = end.saturating_duration_since(Instant::now());
        let kept = self.meter.is_on().then(|| survey::MAX_TIME.min(left / 4));
        let report = self.engine.sweep(end - kept.unwrap_or_default()).await;
        log_report(&report);
        if let Some(kept) = kept {
            let mut readings = Readings::default();
            readings.add(&report.counts);
            survey(&self.engine, end.min(Instant::now() + kept), &mut readings).await;
            self.meter.write(&readings);
        }
        if let Some(error) = report
            .errors
            .iter()
            .find(|error| error.kind() != foldstream_projection::ErrorKind::OutOfTime)
        {
            return Err(Error::new(
                ErrorKind::Service,
                format!("sweeping: {}", describe(error)),
            ));
        }
        Ok(Swept {
            effects_sent: report.counts.effects_sent,
            effects_failed: report.counts.effects_failed,
            effects_parked: report.counts.effects_parked,
            streams_healed: report.counts.healed,
            timers_fired: report.counts.timers_fired,
            out_of_time: !report.errors.is_empty(),
        })
    }
}

pub(crate) fn check_tick(payload: &str) -> Result<(), Error> {
    if matches!(payload.trim(), "" | "null") {
        return Ok(());
    }
    let tick: Tick = trigger::whole(payload)?;
    if tick.content.is_some()
        || tick
            .detail_type
            .is_some_and(|kind| kind != "Scheduled Event")
    {
        return Err(Error::refused(
            "the payload holds records or an event, and this function takes only a scheduled event or {}",
        ));
    }
    Ok(())
}
