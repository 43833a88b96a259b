//! Finding out whether one build of an application can follow another.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_log::{Event, MemoryLog};
use futures::TryStreamExt;
use jiff::Timestamp;
use tokio::time::Instant;

use super::Events;
use super::bench::{self, TIME};
use crate::mutex::lock;
use crate::store::MemoryViews;
use crate::{Application, Deploy, Effect, Engine, Feed, Job, Notice, Start, Verdict, Verification};

/// Why one build cannot follow another.
#[derive(Clone, PartialEq, Eq)]
pub struct UnsafeChange(String);

impl fmt::Display for UnsafeChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

// As `Display`, since `unwrap` and a test that returns a `Result` print this.
impl fmt::Debug for UnsafeChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for UnsafeChange {}

impl From<crate::Error> for UnsafeChange {
    fn from(error: crate::Error) -> Self {
        Self(error.to_string())
    }
}

/// Checks that `new` can follow `old`, and run beside it.
///
/// `old` folds `before`. Then `new` is deployed, at the time of the last of those events, and each
/// event of `after` reaches one build first and then the other. Last, `new` runs the backfills that
/// its plan names, and retries what is parked. All this is done twice, so that each build gets each
/// event first. Nothing is sent.
///
/// ```
/// use foldstream_projection::declare::{Application, Change, Projection, Source};
/// use foldstream_projection::testing::{Events, check_change};
/// # #[derive(serde::Serialize, serde::Deserialize)]
/// # enum Door { #[serde(rename = "door:opened")] Opened {} }
/// # impl foldstream_log::DomainEvent for Door { const ENTITY_TYPE: &'static str = "door"; }
/// # #[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
/// # struct Visits { count: u32 }
///
/// let counting = |version, step| {
///     let count = move |row: Option<Visits>, _: &Door, _: &_| {
///         Ok(Change::put(Visits { count: row.unwrap_or_default().count + step }))
///     };
///     Application::new().projector(Projection::new("visits", version).source(Source::new(count)))
/// };
/// let opened = || Events::of("front", &[Door::Opened {}]);
///
/// // The stored rows were counted in ones, so counting in twos takes a new version.
/// assert!(check_change(&counting(1, 1), &counting(1, 2), opened(), opened()).is_err());
/// check_change(&counting(1, 1), &counting(2, 2), opened(), opened()).unwrap();
/// ```
///
/// # Errors
///
/// If the deploy is refused, a stream stays parked, a row is not what `new` folds from the log, or
/// an event's effects are lost or go twice.
pub fn check_change(
    old: &Application,
    new: &Application,
    before: Events,
    after: Events,
) -> Result<(), UnsafeChange> {
    let mut history = Vec::new();
    before.append_to(&mut history);
    let (split, deployed) = (history.len(), history.iter().filter_map(Event::time).max());
    let deployed = deployed.unwrap_or_else(Timestamp::now);
    after.append_at(deployed, &mut history);
    let (before, after) = history.split_at(split);
    bench::block_on(async || {
        let alone = Site::new(deployed);
        let engine = alone.start(new)?;
        for event in &history {
            alone.deliver(&[&engine], event).await?;
        }
        for turn in 0..2 {
            let site = Site::new(deployed);
            site.change([old, new], before, after, turn).await?;
            compare_effects(&lock(&site.sent), &lock(&alone.sent), after)?;
        }
        Ok(())
    })
}

struct Site {
    log: MemoryLog,
    views: Arc<MemoryViews>,
    now: Arc<Mutex<Timestamp>>,
    sent: Arc<Mutex<Vec<Effect>>>,
}

impl Site {
    fn new(now: Timestamp) -> Self {
        Self {
            log: MemoryLog::new(),
            views: Arc::default(),
            now: Arc::new(Mutex::new(now)),
            sent: Arc::default(),
        }
    }

    fn start(&self, application: &Application) -> Result<Engine, crate::Error> {
        let (application, now) = (
            bench::recording(application.clone(), &self.sent),
            Arc::clone(&self.now),
        );
        Engine::builder(application, Arc::new(self.log.clone()), self.views.clone())
            .clock(move || *lock(&now))
            .build()
    }

    /// Stores the event, and gives it to each engine.
    async fn deliver(&self, engines: &[&Engine], event: &Event) -> Result<(), crate::Error> {
        self.log.put_event(event.clone());
        let now = *lock(&self.now);
        *lock(&self.now) = event.time().map_or(now, |time| time.max(now));
        for engine in engines {
            for feed in [Feed::Projector, Feed::Subscriber] {
                let report = engine
                    .project(feed, vec![event.clone()], Instant::now() + TIME)
                    .await;
                report.errors.into_iter().try_for_each(Err)?;
            }
        }
        Ok(())
    }

    async fn change(
        &self,
        [old, new]: [&Application; 2],
        before: &[Event],
        after: &[Event],
        turn: usize,
    ) -> Result<(), UnsafeChange> {
        let first = self.start(old)?;
        first.deploy(Deploy::Forward).await?;
        for event in before {
            self.deliver(&[&first], event).await?;
        }
        let (old, new) = (self.start(old)?, self.start(new)?);
        let plan = new.deploy(Deploy::Forward).await?;
        if let Some(refusal) = plan.refusals().next() {
            return Err(UnsafeChange(format!("the deploy is refused. {refusal}")));
        }
        for (place, event) in after.iter().enumerate() {
            let mut engines = [&old, &new];
            engines.rotate_left((place + turn) % 2);
            self.deliver(&engines, event).await?;
        }
        let unfilled = plan
            .differences
            .iter()
            .filter(|it| it.verdict == Verdict::NeedsBackfill);
        for job in unfilled.map(|it| Job::Backfill(it.projection.clone())) {
            new.start_job(&job, 1, Start::Afresh).await?;
            new.run_segment(&job, 0, None, Instant::now() + TIME)
                .await?;
        }
        settle(&new).await?;
        verify(&new).await
    }
}

async fn settle(engine: &Engine) -> Result<(), UnsafeChange> {
    for note in engine.notes().try_collect::<Vec<_>>().await? {
        let left = match engine.runs(&note.consumer) {
            true => engine.retry(&note, Instant::now() + TIME).await?,
            false => Some(note),
        };
        if let Some(note) = left {
            return Err(UnsafeChange(format!(
                "{} stays parked at {}:{}: {}",
                note.consumer, note.stream, note.from, note.reason
            )));
        }
    }
    let drained = engine.drain_all(Instant::now() + TIME).await;
    Ok(drained.errors.into_iter().try_for_each(Err)?)
}

async fn verify(engine: &Engine) -> Result<(), UnsafeChange> {
    for (_, consumer) in engine.application().projections() {
        let first = Mutex::new(None);
        let keep = |notice| {
            if let Notice::Found(finding) = notice {
                lock(&first).get_or_insert(finding);
            }
        };
        let how = Verification {
            grace: Duration::ZERO,
            ..Verification::default()
        };
        engine.verify(&consumer, how, &keep).await?;
        if let Some(finding) = lock(&first).take() {
            let place = finding
                .row
                .or(finding.stream.map(|it| it.to_string()))
                .unwrap_or_default();
            return Err(UnsafeChange(format!(
                "{consumer} is not what the new build folds from the log, at {place:?}: {}; make the change in a new version",
                finding.detail
            )));
        }
    }
    Ok(())
}

/// `alone` has the effects that the new build causes where no other has run.
fn compare_effects(sent: &[Effect], alone: &[Effect], after: &[Event]) -> Result<(), UnsafeChange> {
    let mut versions = BTreeMap::<_, BTreeSet<_>>::new();
    for effect in sent {
        versions
            .entry((&effect.row.projection, &effect.event_id))
            .or_default()
            .insert(effect.row.version);
    }
    if let Some(((name, event), versions)) = versions.iter().find(|(_, it)| it.len() > 1) {
        return Err(UnsafeChange(format!(
            "the versions {versions:?} of {name} each cause effects for {event}"
        )));
    }
    let mut owed = alone
        .iter()
        .filter(|it| after.iter().any(|event| event.id == it.event_id));
    match owed.find(|it| !versions.contains_key(&(&it.row.projection, &it.event_id))) {
        Some(lost) => Err(UnsafeChange(format!(
            "the effect of {} for {} is lost if the old build gets the event",
            lost.row.projection, lost.event_id
        ))),
        None => Ok(()),
    }
}
