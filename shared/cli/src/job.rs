//! Running a job's segments in this process, for `backfill` and `republish`.

use std::num::NonZeroU32;
use std::time::Duration;

use foldstream_projection::{Consumer, Engine, Job, JobState, MAX_SEGMENTS, Start, Totals};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};
use crate::journal::Journal;
use crate::output::{self, count};
use crate::progress::Progress;

/// A segment needs a deadline, and simply goes on after it.
const TURN: Duration = Duration::from_secs(3_600);
/// The mappings drop records of this age, so streams that an older run passed may be behind again.
const STALE: SignedDuration = SignedDuration::from_hours(12);
const SEGMENTS: u32 = 4;
pub(crate) const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Pace {
    /// Split the log into this many parts, which run side by side. A resumed run keeps its own number
    #[arg(long, value_name = "N", default_value_t = SEGMENTS, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SEGMENTS)))]
    segments: u32,
    /// Read at most this many events a second, in all
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// Start from the beginning, instead of resuming a run that did not finish
    #[arg(long)]
    pub restart: bool,
}

impl Pace {
    /// Begins a run, or finds the unfinished one and says so.
    pub async fn start(&self, engine: &Engine, job: &Job, afresh: bool) -> Result<JobState> {
        let start = if afresh || self.restart {
            Start::Afresh
        } else {
            Start::Resume
        };
        let segments = self
            .rate
            .map_or(self.segments, |rate| self.segments.min(rate.get()));
        let state = engine.start_job(job, segments, start).await?;
        if state.totals() != Totals::default() {
            output::note(format_args!(
                "note: resuming the run of {:.0} after {}. Add --restart to look at those again.",
                state.started,
                describe(&state),
            ));
        }
        Ok(state)
    }

    /// Each segment's part of the rate.
    pub fn share(&self, segments: usize) -> Option<NonZeroU32> {
        let segments = u32::try_from(segments.max(1)).unwrap_or(u32::MAX);
        self.rate
            .map(|rate| NonZeroU32::new(rate.get() / segments).unwrap_or(NonZeroU32::MIN))
    }

    /// Finishes a started run, and gives what this call added to it and the whole run's totals.
    pub async fn finish(
        &self,
        engine: &Engine,
        job: &Job,
        state: &JobState,
        journal: &Journal,
    ) -> Result<Finished> {
        let open = unfinished(state);
        let at_once = self
            .rate
            .map_or(open.len(), |rate| open.len().min(rate.get() as usize));
        let rate = self.share(at_once);
        let work = stream::iter(open)
            .map(|index| finish_segment(engine, job, index, rate))
            .buffer_unordered(at_once.max(1));
        let progress = Progress::start(describe(state));
        let show = async {
            loop {
                sleep(POLL).await;
                progress.above(|| name_failures(journal));
                if progress.is_shown()
                    && let Ok(Some(state)) = engine.job_state(job).await
                {
                    progress.set(describe(&state));
                }
            }
        };
        let ended = tokio::select! {
            ended = work.try_collect::<Vec<_>>() => ended,
            never = show => never,
        };
        drop(progress);
        name_failures(journal);
        let ended = ended.map_err(|error| {
            Error::new(format!(
                "{error}. It is safe to run again, and goes on from where it stopped."
            ))
        })?;
        let earlier = state.segments.iter().filter(|segment| segment.done);
        let mut whole = Totals::default();
        earlier
            .map(|segment| segment.totals)
            .chain(ended)
            .for_each(|totals| whole += totals);
        Ok(Finished {
            whole,
            added: since(state.totals(), whole),
        })
    }
}

async fn finish_segment(
    engine: &Engine,
    job: &Job,
    index: u32,
    rate: Option<NonZeroU32>,
) -> Result<Totals> {
    loop {
        let state = engine
            .run_segment(job, index, rate, Instant::now() + TURN)
            .await?;
        if state.done {
            return Ok(state.totals);
        }
    }
}

/// How many effects a backfill would cause. It changes nothing.
pub(crate) async fn count_effects(engine: &Engine, consumer: &Consumer) -> Result<u64> {
    if !engine.application().causes_effects(consumer) {
        return Ok(0);
    }
    let _progress = Progress::start(format_args!("Counting the effects of {consumer}"));
    let (dry, job) = (engine.dry_run(), Job::Backfill(consumer.clone()));
    let state = dry.start_job(&job, SEGMENTS, Start::Afresh).await?;
    let segments = unfinished(&state)
        .into_iter()
        .map(|index| finish_segment(&dry, &job, index, None));
    Ok(try_join_all(segments)
        .await?
        .iter()
        .map(|it| it.effects)
        .sum())
}

pub(crate) struct Finished {
    whole: Totals,
    added: Totals,
}

impl Finished {
    /// A dry run answers for what is still to do, and a real one for the whole run.
    pub fn totals(&self, dry_run: bool) -> Totals {
        if dry_run { self.added } else { self.whole }
    }
}

fn since(before: Totals, mut now: Totals) -> Totals {
    for (now, before) in [
        (&mut now.streams, before.streams),
        (&mut now.events, before.events),
        (&mut now.folded, before.folded),
        (&mut now.effects, before.effects),
        (&mut now.muted, before.muted),
        (&mut now.published, before.published),
        (&mut now.failed, before.failed),
    ] {
        *now = now.saturating_sub(before);
    }
    now
}

pub(crate) fn unfinished(state: &JobState) -> Vec<u32> {
    let segments = (0..).zip(&state.segments);
    segments
        .filter(|(_, segment)| !segment.done)
        .map(|(index, _)| index)
        .collect()
}

/// When any segment last got further.
pub(crate) fn updated(state: &JobState) -> Timestamp {
    let times = state.segments.iter().map(|segment| segment.updated);
    times.max().unwrap_or(state.started)
}

pub(crate) async fn is_stale(engine: &Engine, job: &Job) -> Result<bool> {
    let state = engine.job_state(job).await.map_err(Error::interrupted)?;
    Ok(state.is_some_and(|state| Timestamp::now().duration_since(updated(&state)) > STALE))
}

pub(crate) fn describe(state: &JobState) -> String {
    let (totals, all) = (state.totals(), state.segments.len());
    format!(
        "{} and {}, {} of {} done",
        count(totals.streams, "stream"),
        count(totals.events, "event"),
        all - unfinished(state).len(),
        count(all, "segment"),
    )
}

fn name_failures(journal: &Journal) {
    for entry in journal.take() {
        let what = match entry.get("message").as_str() {
            "stream parked" => format!(
                "parked at {}:{}",
                entry.get("stream"),
                entry.get("sequence")
            ),
            "event not republished" => format!("cannot send {}", entry.get("event")),
            _ => continue,
        };
        output::note(format_args!("{what}: {}", entry.get("reason")));
    }
}
