//! Jobs: walks over every stream of the log, in parallel segments that remember where they are.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::AddAssign;
use std::time::Duration;

use foldstream_log::{EntityId, Segment, Sequence, StreamInfo};
use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::Instant;

use super::Republish;
use crate::deadline::{by, wind_down};
use crate::follower::Follower;
use crate::format::job;
use crate::pass::Lane;
use crate::store::Written;
use crate::{Consumer, Engine, Error, ErrorKind, Placement};

/// A job's segments are created in one transaction.
pub const MAX_SEGMENTS: u32 = 64;
/// The streams that are worked on together: as many as one batch read covers.
const STREAMS_PER_PAGE: usize = 100;
const EVENTS_PER_ROUND: usize = 1_000;
/// A FIFO destination takes one event of a stream in each call, and only a whole round is saved. So
/// rounds start this small and double, and a short call still gets somewhere.
const FIRST_ORDERED_ROUND: usize = 16;

/// Something to do for every stream.
#[derive(Clone)]
#[non_exhaustive]
pub enum Job {
    /// Catch a projection up.
    Backfill(Consumer),
    /// Send events again.
    Republish(Box<Republish>),
}

/// What to do about an earlier run of the same job that did not finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// Go on with it. The streams that it has passed are not looked at again.
    Resume,
    /// Abandon it. Its workers stop at their next step.
    Afresh,
}

/// What a job has done so far. Work that a crash made it repeat may be missing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Streams that are finished.
    pub streams: u64,
    /// Events that were looked at.
    pub events: u64,
    /// Events that changed a row, counted once for each row.
    pub folded: u64,
    /// Effects that were stored.
    pub effects: u64,
    /// Effects that were left out, being outside the effect window or before `LIVE_FROM`.
    pub muted: u64,
    /// Events that were sent.
    pub published: u64,
    /// Streams that were parked, or events that could not be sent. Each is logged.
    pub failed: u64,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.streams += other.streams;
        self.events += other.events;
        self.folded += other.folded;
        self.effects += other.effects;
        self.muted += other.muted;
        self.published += other.published;
        self.failed += other.failed;
    }
}

/// Where one segment of a job stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SegmentState {
    /// Whether it has been through all its streams.
    pub done: bool,
    /// What it has done.
    pub totals: Totals,
    /// When it last got further.
    pub updated: Timestamp,
    pub(crate) run: String,
    pub(crate) index: u32,
    pub(crate) segments: u32,
    pub(crate) started: Timestamp,
    /// Where the current page of streams starts, and how far each of them is.
    pub(crate) cursor: Option<String>,
    pub(crate) reached: BTreeMap<EntityId, Sequence>,
}

/// Where a job's latest run stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobState {
    /// When the run began.
    pub started: Timestamp,
    /// Its segments, in order.
    pub segments: Vec<SegmentState>,
}

impl JobState {
    /// Whether every segment is done.
    pub fn is_done(&self) -> bool {
        self.segments.iter().all(|segment| segment.done)
    }

    /// What all segments have done.
    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        self.segments
            .iter()
            .for_each(|segment| totals += segment.totals);
        totals
    }
}

/// One call's work on a segment.
pub(super) struct SegmentWorker<'a> {
    engine: &'a Engine,
    job: &'a Job,
    pub(super) state: SegmentState,
    rate: Option<NonZeroU32>,
    /// When the rate allows the next round.
    next_round: Instant,
    /// The most events in the next round.
    round_size: usize,
    /// No work goes on after this, which leaves time to save.
    pub(super) stop: Instant,
    pub(super) deadline: Instant,
}

impl SegmentWorker<'_> {
    fn at_most(&self, limit: usize) -> usize {
        self.rate
            .map_or(limit, |rate| limit.min(rate.get() as usize))
    }

    /// Waits for the rate, and gives the most events that the next round may take.
    pub(super) async fn next_round(&self) -> Result<usize, Error> {
        tokio::time::sleep_until(self.next_round.min(self.stop)).await;
        if Instant::now() >= self.stop {
            return Err(Error::out_of_time());
        }
        Ok(self.at_most(self.round_size))
    }

    /// Takes in a round, which left the page's streams where `lanes` are.
    pub(super) async fn end_round(&mut self, lanes: &[Lane], totals: Totals) -> Result<(), Error> {
        self.state.totals += totals;
        self.charge(totals.events);
        self.round_size = (self.round_size * 2).min(EVENTS_PER_ROUND);
        let moved = lanes.iter().filter(|lane| lane.at > Sequence::ZERO);
        self.state.reached = moved.map(|lane| (lane.stream.clone(), lane.at)).collect();
        // The end of a page is saved anyway.
        if lanes.iter().all(|lane| lane.at >= lane.target) {
            Ok(())
        } else {
            self.save().await
        }
    }

    fn charge(&mut self, events: u64) {
        if let Some(rate) = self.rate {
            // A slow round earns no more than a second's credit.
            let earliest = Instant::now()
                .checked_sub(Duration::from_secs(1))
                .unwrap_or(self.next_round);
            self.next_round =
                self.next_round.max(earliest) + Duration::from_secs(events) / rate.get();
        }
    }

    async fn save(&mut self) -> Result<(), Error> {
        self.state.updated = self.engine.now();
        match by(
            self.deadline,
            self.engine
                .write(job::save(&self.job.partition(), &self.state)),
        )
        .await?
        {
            Written::Done(_) => Ok(()),
            Written::Refused => Err(Error::invalid("the job was started afresh by someone else")),
        }
    }

    async fn page(&mut self) -> Result<(), Error> {
        self.next_round().await?;
        let (mut streams, cursor) = by(self.stop, self.list()).await?;
        streams.sort_by(|a, b| a.entity_id.cmp(&b.entity_id));
        let listed = streams.len() as u64;
        streams.retain(|stream| self.job.concerns(self.engine, stream));
        // Listing a stream costs about what reading an event does.
        self.charge(listed - streams.len() as u64);
        let lane = |stream: &StreamInfo| {
            let at = self
                .state
                .reached
                .get(&stream.entity_id)
                .copied()
                .unwrap_or(Sequence::ZERO);
            Lane::new(stream.entity_id.clone(), at, stream.head)
        };
        let mut lanes: Vec<_> = streams.iter().map(lane).collect();
        match self.job {
            Job::Backfill(consumer) => self.backfill(consumer, &mut lanes).boxed().await?,
            Job::Republish(republish) => {
                republish
                    .send_page(self.engine, &mut lanes, self)
                    .boxed()
                    .await?
            }
        }
        self.state.totals.streams += lanes.len() as u64;
        self.state.reached.clear();
        (self.state.done, self.state.cursor) = (cursor.is_none(), cursor);
        self.save().await
    }

    /// Catches a page of streams up together, so that they share reads and transactions.
    async fn backfill(&mut self, consumer: &Consumer, lanes: &mut [Lane]) -> Result<(), Error> {
        let mut following = Follower::new(self.engine).follow(consumer)?;
        let refills = by(self.stop, self.engine.needs_refill(consumer)).await?;
        if refills {
            following.refill();
        }
        let pass = &following.pass;
        lanes
            .iter()
            .for_each(|lane| pass.park_on_failure(&lane.stream, lane.target));
        if !refills {
            following.start(lanes, self.stop).await?;
        }
        while lanes.iter().any(|lane| lane.at < lane.target) {
            let most = self.next_round().await?;
            let events = following.round(lanes, most, self.stop).await;
            following.park(self.deadline).await;
            for lane in lanes.iter_mut().filter(|lane| pass.is_parked(&lane.stream)) {
                // The note now answers for the rest of the stream.
                lane.advance(lane.target);
            }
            let (error, counts) = (pass.tally.first_error(), pass.tally.take().counts);
            let totals = Totals {
                events,
                folded: counts.folded,
                effects: counts.effects_stored + counts.timers_due,
                muted: counts.effects_muted,
                failed: counts.parked,
                ..Totals::default()
            };
            self.end_round(lanes, totals).await?;
            if lanes
                .iter()
                .any(|lane| lane.is_over() && lane.at < lane.target)
            {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn list(&self) -> Result<(Vec<StreamInfo>, Option<String>), Error> {
        let (segment, size) = (
            Segment::new(self.state.index, self.state.segments)?,
            self.at_most(STREAMS_PER_PAGE),
        );
        let (log, cursor) = (self.engine.log(), self.state.cursor.as_deref());
        if let Job::Republish(republish) = self.job
            && let Some(named) = republish
                .named_streams(&**log, segment, cursor, size)
                .await?
        {
            return Ok(named);
        }
        let page = log.survey_streams(segment, cursor, size).await?;
        Ok((page.streams, page.cursor))
    }
}

impl Job {
    fn partition(&self) -> String {
        match self {
            Self::Backfill(consumer) => job::backfill_partition(consumer),
            Self::Republish(republish) => job::republish_partition(&republish.identity()),
        }
    }

    fn concerns(&self, engine: &Engine, stream: &StreamInfo) -> bool {
        match self {
            Self::Backfill(consumer) => {
                stream.may_hold(|it| engine.application().folds(consumer, it))
            }
            Self::Republish(republish) => republish.concerns(engine, stream),
        }
    }
}

impl Engine {
    /// Reads where a job's latest run stands; `None` if it has never been started.
    ///
    /// # Errors
    ///
    /// If the view store cannot be read.
    pub async fn job_state(&self, job: &Job) -> Result<Option<JobState>, Error> {
        let partition = job.partition();
        let Some(first) = self.get_one(job::key(&partition, 0)).await? else {
            return Ok(None);
        };
        let first = job::decode(&first)?;
        let keys: Vec<_> = (1..first.segments.min(MAX_SEGMENTS))
            .map(|index| job::key(&partition, index))
            .collect();
        let mut segments = vec![first.clone()];
        for (index, item) in (1..).zip(self.get(&keys).await?) {
            // A run that is just being started can show in part.
            let own = item
                .as_ref()
                .map(job::decode)
                .transpose()?
                .filter(|state| state.run == first.run);
            segments.push(
                own.unwrap_or_else(|| unstarted(&first.run, index, first.segments, first.started)),
            );
        }
        Ok(Some(JobState {
            started: first.started,
            segments,
        }))
    }

    /// Begins a run of `job` in this many segments, or finds the unfinished one, which keeps its
    /// own number. Nothing is done until [`run_segment`](Self::run_segment) is called for each.
    ///
    /// # Errors
    ///
    /// If `segments` is not from 1 to [`MAX_SEGMENTS`], the application lacks the projection, or
    /// the view store cannot be used.
    pub async fn start_job(
        &self,
        job: &Job,
        segments: u32,
        start: Start,
    ) -> Result<JobState, Error> {
        if !(1..=MAX_SEGMENTS).contains(&segments) {
            let message = format!("a job has 1 to {MAX_SEGMENTS} segments, not {segments}");
            return Err(Error::invalid(message));
        }
        let mut unfilled_since = None;
        if let Job::Backfill(consumer) = job {
            self.application().definition(consumer)?;
            unfilled_since = self.unfilled_since(consumer).await?;
        }
        if start == Start::Resume
            && let Some(unfinished) = self.job_state(job).await?.filter(|state| !state.is_done())
 // The streams that it has passed would lack what a later deploy has added.
 && Some(unfinished.started) >= unfilled_since
        {
            return Ok(unfinished);
        }
        let (run, started, partition) = (
            ulid::Ulid::generate().to_string(),
            self.now(),
            job.partition(),
        );
        let segments: Vec<_> = (0..segments)
            .map(|index| unstarted(&run, index, segments, started))
            .collect();
        let writes: Vec<_> = segments
            .iter()
            .map(|state| job::put(&partition, state))
            .collect();
        self.transact(writes).await?;
        Ok(JobState { started, segments })
    }

    /// Works on one segment of a started job until it is done or the deadline is near, reading at
    /// most `rate` events a second. Its place is saved as it goes, so any process can call again
    /// to go on, also after a crash.
    ///
    /// # Errors
    ///
    /// If the job has no such segment or was started afresh meanwhile, or in an outage.
    pub async fn run_segment(
        &self,
        job: &Job,
        index: u32,
        rate: Option<NonZeroU32>,
        deadline: Instant,
    ) -> Result<SegmentState, Error> {
        if matches!(job, Job::Backfill(_)) {
            // What the run is to fill may have been recorded a moment ago.
            by(deadline, self.fresh_reading()).await?;
        }
        let state = by(deadline, self.job_state(job))
            .await?
            .and_then(|state| state.segments.into_iter().nth(index as usize));
        let state = state.ok_or_else(|| {
            Error::invalid(format!("the job has no segment {index}; start it first"))
        })?;
        // The call before may have ended right after a round, which takes up to a second of the rate.
        let owed =
            Duration::from_secs(1).min(deadline.saturating_duration_since(Instant::now()) / 2);
        let mut worker = SegmentWorker {
            engine: self,
            job,
            state,
            rate,
            next_round: Instant::now() + rate.map_or(Duration::ZERO, |_| owed),
            round_size: match job {
                Job::Republish(it) if it.is_ordered() => FIRST_ORDERED_ROUND,
                _ => EVENTS_PER_ROUND,
            },
            stop: wind_down(deadline),
            deadline,
        };
        let mut backoff = self.settings().conflicts.start();
        while !worker.state.done {
            match worker.page().await {
                Ok(()) => backoff.reset(),
                Err(error) if error.kind() == ErrorKind::OutOfTime => break,
                Err(error) if error.kind() == ErrorKind::Contended => {
                    let waited = tokio::time::timeout_at(worker.stop, backoff.wait()).await;
                    if waited == Ok(false) {
                        return Err(error);
                    }
                }
                Err(error) => return Err(error),
            }
        }
        if let (Job::Backfill(consumer), true) = (job, worker.state.done) {
            by(deadline, self.end_backfill(job, consumer)).await?;
        }
        Ok(worker.state)
    }

    /// Whether a backfill must look at rows that have all their events. With checkpoints in the rows
    /// it reads them anyway.
    async fn needs_refill(&self, consumer: &Consumer) -> Result<bool, Error> {
        let definition = self.application().definition(consumer)?;
        if definition.placement == Placement::InRow {
            let has_named = definition.sources.iter().any(|it| it.checkpoint.is_some());
            let is_plain = definition.indexes.is_empty() && definition.timers.is_empty();
            return Ok(!is_plain || definition.shape.is_some() || has_named);
        }
        let reading = self.reading().await?;
        Ok(definition.shape.is_some()
            || !definition.timers.is_empty()
            || self
                .catalog
                .permit(&reading, consumer)
                .is_some_and(|it| it.has_unfilled_index()))
    }

    /// Tells the catalog, if the whole run is through and has left no stream out.
    async fn end_backfill(&self, job: &Job, consumer: &Consumer) -> Result<(), Error> {
        match self
            .job_state(job)
            .await?
            .filter(|it| it.is_done() && it.totals().failed == 0)
        {
            Some(state) => self.record_backfill(consumer, state.started).await,
            None => Ok(()),
        }
    }
}

fn unstarted(run: &str, index: u32, segments: u32, started: Timestamp) -> SegmentState {
    let (totals, cursor, reached) = Default::default();
    SegmentState {
        done: false,
        totals,
        updated: started,
        run: run.to_owned(),
        index,
        segments,
        started,
        cursor,
        reached,
    }
}
