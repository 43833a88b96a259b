use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldstream_log::{EntityId, StreamInfo};
use foldstream_projection::{
    Application, Consumer, Engine, Job, JobState, Pending, Rewound, Version, VersionState,
    WaitingTimers,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::databases::{self, Health, Reading};
use crate::error::{Error, Result};
use crate::options::{Options, Uses};
use crate::output::{self, count};
use crate::progress::Progress;
use crate::sample::Sample;
use crate::survey::Survey;
use crate::{job, versions};

/// A backfill saves its place after every round, which takes seconds.
const STOPPED_AFTER: SignedDuration = SignedDuration::from_mins(5);
/// Time for events that were merely on their way at the first look.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// A timer fires within a sweep, and the template sweeps every minute.
const LATE_AFTER: SignedDuration = SignedDuration::from_mins(2);
/// Counting them takes a read unit for about 50.
const MAX_TIMERS: usize = 100_000;

/// Show whether each projection is ok, behind or stuck
///
/// Behind is work that is still to do: events not yet folded, effects not yet sent, late timers, a
/// running backfill or one that a deploy calls for. Stuck is work that waits for you: parked streams,
/// parked effects, timers that cannot fire, a backfill that stopped, a log that has gone back.
/// With PostgreSQL, it also shows the relay's queue and the mirror's views.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  foldstream status --stack shop")]
pub(super) struct Command {
    /// Look for unfolded events in this many of the log's streams, and for lost ones in as many views items
    #[arg(long, value_name = "N", default_value_t = 200)]
    streams: usize,
    /// Fail if anything is stuck
    #[arg(long)]
    check: bool,
}

#[derive(Default)]
struct Standing {
    /// The application no longer has it, but it has left work behind.
    retired: bool,
    version: Option<Version>,
    rewound: Vec<Rewound>,
    backfill: Option<JobState>,
    parked: BTreeSet<EntityId>,
    parked_since: Option<Timestamp>,
    pending_effects: u64,
    /// Rows whose next effect is parked. The effects behind it count as pending.
    parked_effects: u64,
    oldest: Option<(Timestamp, Pending)>,
    timers: Option<WaitingTimers>,
    lagging: usize,
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let wiring = options.connect(Uses::LogAndViews).await?;
        let engine = wiring.engine(application).await?;
        let mut survey = Survey::default();
        let mut standings = held_up(&engine, &mut survey).await?;
        let progress = Progress::start("Probing streams");
        let sample = Sample::new(&**engine.log(), self.streams).rest().await?;
        probe(&engine, &sample, &mut standings).await?;
        for it in allowed("checkpoints", engine.rewound(&[], self.streams).await)? {
            standings
                .entry(it.consumer.clone())
                .or_default()
                .rewound
                .push(it);
        }
        let readings =
            databases::readings(&wiring, engine.application(), options.stack.is_some()).await;
        drop(progress);

        let now = engine.now();
        // The exit code is true even if nobody reads on.
        let printed = standings.iter().try_for_each(|(consumer, standing)| {
            if options.json {
                return output::line(standing.to_json(consumer, sample.len(), now));
            }
            let retired = if standing.retired {
                " (not in this application)"
            } else {
                ""
            };
            output::line(format_args!(
                "{:6}  {consumer}{retired}",
                standing.state(now)
            ))?;
            for detail in standing.details(sample.len(), now) {
                output::line(format_args!("          {detail}"))?;
            }
            Ok(())
        });
        let printed = printed.and_then(|()| {
            readings
                .iter()
                .try_for_each(|it| print_reading(options, it))
        });
        survey.complete()?;
        let stuck = standings
            .iter()
            .filter(|(_, standing)| standing.state(now) == "stuck");
        let mut stuck: Vec<_> = stuck.map(|(consumer, _)| consumer.to_string()).collect();
        stuck.extend(readings.into_iter().filter_map(|it| match it.health {
            Health::Stuck => Some(it.name),
            Health::Unknown => Some(format!(
                "perhaps the {}, which could not be checked",
                it.name
            )),
            _ => None,
        }));
        if self.check && !stuck.is_empty() {
            return Err(Error::new(format!("stuck: {}", stuck.join(", "))));
        }
        printed
    }
}

fn print_reading(options: &Options, reading: &Reading) -> Result<()> {
    let Reading {
        name,
        health,
        detail,
        ..
    } = reading;
    if options.json {
        return output::line(reading.to_json());
    }
    output::line(format_args!("{:6}  {name}", health.word()))?;
    output::line(format_args!("          {detail}"))
}

/// A reader who may not scan the views table still gets the rest.
fn allowed<T>(what: &str, found: Result<Vec<T>, foldstream_projection::Error>) -> Result<Vec<T>> {
    match found {
        Err(error) if error.is_denied() => {
            output::note(format_args!("note: {what} could not be checked: {error}"));
            Ok(Vec::new())
        }
        found => Ok(found?),
    }
}

async fn held_up(engine: &Engine, survey: &mut Survey) -> Result<BTreeMap<Consumer, Standing>> {
    let projections = engine.application().projections();
    let mut standings: BTreeMap<_, _> = projections
        .map(|(_, consumer)| (consumer, Standing::default()))
        .collect();
    let notes = survey.each("parked stream", engine.notes(), |note| {
        let standing = standings.entry(note.consumer).or_default();
        standing.parked.insert(note.stream);
        standing.parked_since = standing.parked_since.into_iter().chain([note.since]).min();
    });
    notes.await?;
    let outboxes = survey.each("pending row", engine.outboxes(), |pending| {
        let standing = standings.entry(pending.row.consumer()).or_default();
        let parked = u64::from(pending.is_parked());
        standing.parked_effects += parked;
        standing.pending_effects += pending.count.saturating_sub(parked);
        if let Some(stored) = pending.next.as_ref().map(|effect| effect.stored)
            && standing
                .oldest
                .as_ref()
                .is_none_or(|(oldest, _)| stored < *oldest)
        {
            standing.oldest = Some((stored, pending));
        }
    });
    outboxes.await?;
    for version in allowed("the catalog", engine.versions().await)? {
        if version.state != VersionState::Dropped || standings.contains_key(&version.projection) {
            let standing = standings.entry(version.projection.clone()).or_default();
            standing.version = Some(version);
        }
    }
    for timers in allowed("timers", engine.timers(MAX_TIMERS).await)? {
        let standing = standings.entry(timers.projection.clone()).or_default();
        standing.timers = Some(timers);
    }
    for (consumer, standing) in &mut standings {
        if matches!(consumer, Consumer::Projection { .. }) {
            standing.retired = !engine.runs(consumer);
            standing.backfill = engine.job_state(&Job::Backfill(consumer.clone())).await?;
        }
    }
    Ok(standings)
}

/// Counts the sampled streams whose last events a projection lacks twice running. Parked ones are
/// left out: they are stuck, not behind.
async fn probe(
    engine: &Engine,
    sample: &[StreamInfo],
    standings: &mut BTreeMap<Consumer, Standing>,
) -> Result<()> {
    let lagging = async |consumer: &Consumer, mut streams: Vec<StreamInfo>| {
        let findings = engine.lag(consumer, &streams).await?;
        let late: BTreeSet<_> = findings
            .into_iter()
            .filter_map(|finding| finding.stream)
            .collect();
        streams.retain(|stream| late.contains(&stream.entity_id));
        Ok::<_, Error>(streams)
    };
    let mut suspects = Vec::new();
    for (consumer, standing) in standings {
        if matches!(consumer, Consumer::Projection { .. }) && !standing.retired {
            let free = sample
                .iter()
                .filter(|stream| !standing.parked.contains(&stream.entity_id));
            let late = lagging(consumer, free.cloned().collect()).await?;
            suspects.extend((!late.is_empty()).then_some((consumer, standing, late)));
        }
    }
    if !suspects.is_empty() {
        tokio::time::sleep(SECOND_LOOK).await;
    }
    for (consumer, standing, late) in suspects {
        standing.lagging = lagging(consumer, late).await?.len();
    }
    Ok(())
}

impl Standing {
    fn backfill_state(&self, now: Timestamp) -> &'static str {
        match &self.backfill {
            None => "never",
            Some(state) if state.is_done() => "done",
            Some(state) if now.duration_since(job::updated(state)) > STOPPED_AFTER => "stopped",
            Some(_) => "running",
        }
    }

    /// How long the oldest timer has been due.
    fn timer_lateness(&self, now: Timestamp) -> Option<SignedDuration> {
        let due = self.timers.as_ref()?.first_due.filter(|due| *due <= now)?;
        Some(SignedDuration::from_secs(now.duration_since(due).as_secs()))
    }

    fn describe_timers(&self, now: Timestamp) -> Vec<String> {
        let Some(
            timers @ WaitingTimers {
                first_due: Some(due),
                ..
            },
        ) = &self.timers
        else {
            return Vec::new();
        };
        let first = match self.timer_lateness(now) {
            Some(late) => format!("the oldest is {late:#} late"),
            None => format!("the next is due at {due:.0}"),
        };
        let bound = if timers.is_capped { "at least " } else { "" };
        let mut lines = vec![format!(
            "timers: waiting in {bound}{}, {first}",
            count(timers.rows, "row")
        )];
        lines.extend(timers.reason.iter().map(|why| {
            format!(
                "timers held in {}; the oldest: {why}",
                count(timers.held, "row")
            )
        }));
        lines
    }

    fn state(&self, now: Timestamp) -> &'static str {
        let backfill = self.backfill_state(now);
        let is_unfilled = self.version.iter().any(|it| !it.unfilled.is_empty());
        let late = self.timer_lateness(now);
        let is_undeployed = self.version.iter().any(|it| it.state != VersionState::Live);
        if !self.parked.is_empty()
            || self.timers.iter().any(|it| it.held > 0)
            || (is_undeployed && late.is_some())
            || self.parked_effects > 0
            || backfill == "stopped"
            || self.rewound.iter().any(|it| !it.is_foreign)
        {
            "stuck"
        } else if self.lagging > 0
            || self.pending_effects > 0
            || backfill == "running"
            || is_unfilled
            || late > Some(LATE_AFTER)
        {
            "behind"
        } else {
            "ok"
        }
    }

    fn details(&self, probed: usize, now: Timestamp) -> Vec<String> {
        let ago = |time| {
            format!(
                "{:#} ago",
                SignedDuration::from_secs(now.duration_since(time).as_secs().max(0))
            )
        };
        let mut lines = Vec::new();
        if let Some(version) = &self.version {
            if (version.state == VersionState::Live) == self.retired {
                lines.push(format!(
                    "the catalog has it as {}",
                    versions::state(version)
                ));
            }
            lines.extend(versions::describe_windows(version));
            lines.extend(versions::describe_unfilled(version));
        }
        lines.extend(versions::describe_rewound(&self.rewound));
        lines.extend(versions::describe_foreign(&self.rewound));
        if let Some(state) = &self.backfill {
            let (word, when) = (self.backfill_state(now), ago(job::updated(state)));
            lines.push(format!(
                "backfill {word}: {}, last step {when}",
                job::describe(state)
            ));
        }
        if let Some(since) = self.parked_since {
            lines.push(format!(
                "{}, the first {}; see `parked list`",
                count(self.parked.len(), "parked stream"),
                ago(since)
            ));
        }
        if self.pending_effects + self.parked_effects > 0 {
            lines.push(format!(
                "effects: {} pending, {} parked",
                self.pending_effects, self.parked_effects
            ));
        }
        if let Some((stored, pending)) = &self.oldest {
            let failing = pending
                .reason
                .as_ref()
                .map(|reason| format!(", last failure: {reason}"));
            lines.push(format!(
                "oldest effect: row {:?}, stored {}{}",
                pending.row.key,
                ago(*stored),
                failing.unwrap_or_default()
            ));
        }
        lines.extend(self.describe_timers(now));
        if self.lagging > 0 {
            let probed = count(probed, "probed stream");
            lines.push(format!(
                "lacks events in {} of {probed}; if that lasts, run `backfill`",
                self.lagging
            ));
        }
        lines
    }

    fn to_json(&self, consumer: &Consumer, probed: usize, now: Timestamp) -> Value {
        let mut backfill = json!({"state": self.backfill_state(now)});
        if let Some(state) = &self.backfill {
            backfill = json!({
                "state": self.backfill_state(now), "started": state.started, "updated": job::updated(state),
                "segments": state.segments.len(), "segmentsLeft": job::unfinished(state).len(),
                "streams": state.totals().streams, "events": state.totals().events,
            });
        }
        let oldest = self.oldest.as_ref().map(|(stored, pending)| {
            json!({"row": pending.row.key, "stored": stored, "attempts": pending.attempts, "reason": pending.reason})
        });
        let catalog = self.version.as_ref().map(|it| json!({"state": versions::state(it), "windows": versions::windows(it), "unfilled": it.unfilled}));
        let timers = self.timers.as_ref().map(|it| {
            let late = self.timer_lateness(now).map_or(0, |it| it.as_secs());
            json!({"waiting": it.rows, "capped": it.is_capped, "firstDue": it.first_due, "lateSeconds": late, "held": it.held, "reason": it.reason})
        });
        json!({
            "timers": timers,
            "consumer": consumer.to_string(), "state": self.state(now), "retired": self.retired, "backfill": backfill,
            "parkedStreams": self.parked.len(), "parkedSince": self.parked_since,
            "pendingEffects": self.pending_effects, "parkedEffects": self.parked_effects, "oldestEffect": oldest,
            "probedStreams": probed, "laggingStreams": self.lagging,
            "catalog": catalog, "rewoundStreams": self.rewound.len(),
        })
    }
}
