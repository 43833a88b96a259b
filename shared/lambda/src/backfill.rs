//! The function behind the backfill state machine.

use std::num::NonZeroU32;

#[cfg(feature = "runtime")]
use foldstream_projection::Application;
use foldstream_projection::{Engine, Job, JobState, MAX_SEGMENTS, Start, Totals};
use futures::FutureExt;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

#[cfg(feature = "runtime")]
use crate::Wiring;
use crate::{
    Error, ErrorKind,
    budget::Budget,
    metrics::{Meter, Readings},
    trigger,
};

/// For a run that is started by hand: brisk, and far below any account's concurrency.
const DEFAULT_SEGMENTS: u32 = 8;

/// Catches a projection up with the log, in segments that remember where they are.
///
/// | Payload | Does |
/// | --- | --- |
/// | `{"projection", "segments"?, "rate"?}` | Starts a run or finds the unfinished one, and lists the segments that have work left. |
/// | `{"projection", "segment", "rate"?}` | Works on that segment until it is `done` or the deadline is near. Segment 0 of a backfill that has never run starts it, as its only segment. |
/// | `{"projection", "report": true}` | Gives the totals of the latest run. |
///
/// The projection is `NAME@VERSION`, or `NAME` if it has one version. The rate is in events a
/// second for each segment. Every call is safe to repeat.
pub struct Backfill {
    engine: Engine,
    meter: Meter,
}

/// A misspelt `rate` would otherwise run at full speed against a live table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    projection: String,
    segments: Option<Vec<u32>>,
    segment: Option<u32>,
    rate: Option<NonZeroU32>,
    #[serde(default)]
    report: bool,
    /// The state machine passes the last answer back in. The console's default input has a comment.
    #[serde(rename = "progress", alias = "Comment")]
    _ignored: Option<IgnoredAny>,
}

impl Backfill {
    /// Opens the log and the views table. Effects whose destination's variable is unset are stored
    /// for the `outbox` function.
    ///
    /// # Errors
    ///
    /// If a variable is missing or wrong, or the application is not valid.
    #[cfg(feature = "runtime")]
    pub async fn new(application: Application, wiring: &Wiring) -> Result<Self, Error> {
        Ok(Self {
            meter: wiring.meter("backfill")?,
            engine: wiring
                .engine_to(crate::wiring::Duty::Backfill, application)
                .await?,
        })
    }

    /// Without AWS or metrics, for the simulator. Not part of the stable API.
    #[doc(hidden)]
    pub fn from_parts(engine: Engine) -> Self {
        let meter = Meter::default();
        Self { engine, meter }
    }

    /// Handles one request, and returns before `deadline`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::RefusedPayload`] if the request can never succeed. After any other error, call again.
    pub async fn handle(&self, payload: &str, deadline: Instant) -> Result<Value, Error> {
        let request: Request = trigger::whole(payload).map_err(|error| {
            Error::refused(format!(
                r#"{error}; a backfill takes {{"projection": "NAME@VERSION"}}, and optionally "segments", a list of numbers, and "rate", a whole number above 0"#
            ))
        })?;
        let consumer = self.engine.application().find(&request.projection);
        let consumer = consumer.map_err(failed)?;
        let (projection, job) = (consumer.to_string(), Job::Backfill(consumer));
        let budget = Budget::until(deadline);
        let answer = async {
            match request.segment {
                Some(index) => self.work(&job, index, request.rate, budget.work).await,
                None if request.report => self.report(&job).await,
                None => {
                    let segments = self.start(&job, request.segments).await?;
                    Ok(json!({"segments": segments, "rate": request.rate}))
                }
            }
        };
        let mut answer = timeout_at(budget.last, answer)
            .await
            .map_err(|_| stalled())??;
        answer["projection"] = projection.into();
        Ok(answer)
    }

    async fn start(&self, job: &Job, asked: Option<Vec<u32>>) -> Result<Vec<u32>, Error> {
        let needed = match asked.as_ref().map(|asked| asked.iter().max()) {
            None => DEFAULT_SEGMENTS,
            Some(None) => return Ok(Vec::new()),
            Some(Some(last)) if *last < MAX_SEGMENTS => last + 1,
            Some(Some(last)) => {
                return Err(Error::refused(format!(
                    "segments are numbered from 0 to {}, so there is no {last}",
                    MAX_SEGMENTS - 1
                )));
            }
        };
        let state = self.engine.start_job(job, needed, Start::Resume).await;
        let segments = state.map_err(failed)?.segments;
        if asked.is_some() && segments.len() < needed as usize {
            return Err(Error::refused(format!(
                r#"the unfinished run has {} segments; leave "segments" out to go on with it"#,
                segments.len()
            )));
        }
        let is_asked = |index: &u32| asked.as_ref().is_none_or(|asked| asked.contains(index));
        let open = (0..).zip(segments).filter(|(_, segment)| !segment.done);
        Ok(open.map(|(index, _)| index).filter(is_asked).collect())
    }

    async fn work(
        &self,
        job: &Job,
        index: u32,
        rate: Option<NonZeroU32>,
        deadline: Instant,
    ) -> Result<Value, Error> {
        let state = match self.engine.job_state(job).await.map_err(failed)? {
            None if index == 0 => {
                let started = self.engine.start_job(job, 1, Start::Resume).await;
                Some(started.map_err(failed)?)
            }
            state => state,
        };
        let before = state.and_then(|state| state.segments.into_iter().nth(index as usize));
        // Boxed, or an optimised build of a function's `main` passes the compiler's recursion limit.
        let run = self.engine.run_segment(job, index, rate, deadline).boxed();
        let after = run.await.map_err(failed)?;
        // An error, so that the state machine's retries put an end to a loop that gets nowhere.
        if !after.done && before.as_ref() == Some(&after) {
            return Err(stalled());
        }

        let (was, is) = (before.map(|before| before.totals), after.totals);
        let was = was.unwrap_or_default();
        let mut readings = Readings::default();
        readings.count("Backfilled", is.events.saturating_sub(was.events));
        readings.count("EffectsMuted", is.muted.saturating_sub(was.muted));
        readings.count("Parked", is.failed.saturating_sub(was.failed));
        self.meter.write(&readings);
        tracing::info!(
            segment = index,
            after.done,
            is.streams,
            is.events,
            "backfilled"
        );
        Ok(progress(after.done, is))
    }

    async fn report(&self, job: &Job) -> Result<Value, Error> {
        let state: JobState = (self.engine.job_state(job).await.map_err(failed)?)
            .ok_or_else(|| Error::refused("this projection has never been backfilled"))?;
        Ok(progress(state.is_done(), state.totals()))
    }
}

fn progress(done: bool, totals: Totals) -> Value {
    json!({
        "done": done,
        "streams": totals.streams,
        "events": totals.events,
        "folded": totals.folded,
        "effects": totals.effects,
        "muted": totals.muted,
        "failed": totals.failed,
    })
}

fn stalled() -> Error {
    Error::new(
        ErrorKind::Unfinished,
        "the backfill got no further before the deadline",
    )
}

fn failed(cause: foldstream_projection::Error) -> Error {
    let kind = match cause.kind() {
        foldstream_projection::ErrorKind::InvalidArgument => ErrorKind::RefusedPayload,
        _ => ErrorKind::Service,
    };
    Error::caused(kind, "backfilling", cause)
}
