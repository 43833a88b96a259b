mod remote;

use std::time::Duration;

use foldstream_projection::{Application, Consumer, Engine, ErrorKind, Job, Totals};
use serde_json::json;
use tokio::time::Instant;

use crate::consent;
use crate::error::{Error, Result};
use crate::job::{self, Pace, is_stale};
use crate::journal::Journal;
use crate::options::{Options, Uses};
use crate::output::{self, count};
use crate::progress::Progress;
use remote::Remote;

/// For the effects that the rounds had no time to send. The `outbox` function sends the rest.
const LAST_DRAIN: Duration = Duration::from_secs(60);

const EXAMPLES: &str = "Examples:
  foldstream backfill open-orders@2 --stack shop --dry-run
  foldstream backfill open-orders@2 --stack shop --remote --segments 16 --rate 2000";

/// Bring a projection up to date with the whole log
///
/// Catches each stream up as if its events were delivered now. It is safe beside live traffic and
/// safe to repeat, and resumes after an interruption. Events that were never folded cause their
/// effects, unless they lie before LIVE_FROM or outside the projection's window, so use --stack
/// or give LIVE_FROM the stack's value.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Command {
    /// The projection's name, or NAME@VERSION
    projection: String,
    /// Count what would be folded and the effects that it would cause, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Run it on AWS, in the stack's state machine, and follow it from here
    #[arg(long, conflicts_with = "dry_run")]
    remote: bool,
    /// Do not count the effects and ask first, as it otherwise does on a terminal
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    pace: Pace,
}

impl Command {
    pub async fn run(
        self,
        options: &Options,
        application: Application,
        journal: Journal,
    ) -> Result<()> {
        let consumer = application.find(&self.projection)?;
        let wiring = options.connect(Uses::LogAndViews).await?;
        let remote = self.remote.then(|| Remote::new(&wiring)).transpose()?;
        let engine = wiring.engine(application).await?;
        if !self.dry_run {
            engine
                .check_build()
                .await
                .map_err(|error| match error.kind() {
                    ErrorKind::WrongBuild => error.into(),
                    _ => Error::interrupted(error),
                })?;
            self.ask(&engine, &consumer).await?;
            // The count's parked streams are not real.
            journal.take().for_each(drop);
        }
        let engine = if self.dry_run {
            engine.dry_run()
        } else {
            engine
        };
        let job = Job::Backfill(consumer.clone());
        let totals = match remote {
            Some(remote) => self.run_remotely(&remote, &engine, &consumer, &job).await?,
            None => {
                let state = self
                    .pace
                    .start(&engine, &job, is_stale(&engine, &job).await?)
                    .await?;
                let finished = self.pace.finish(&engine, &job, &state, &journal).await?;
                finished.totals(self.dry_run)
            }
        };
        drop(journal);
        if totals.effects > 0 && !self.dry_run && !self.remote {
            let progress = Progress::start("Sending the last effects");
            for error in engine.drain_all(Instant::now() + LAST_DRAIN).await.errors {
                progress.above(|| {
                    output::note(format_args!(
                        "note: effects are left for the outbox function: {error}"
                    ))
                });
            }
        }
        let printed = self.print(options, &consumer, totals);
        if totals.failed > 0 {
            let streams = count(totals.failed, "stream");
            return Err(Error::new(match self.dry_run {
                true => format!("{streams} would be parked"),
                false => format!("{streams} could not be caught up; see `parked list`"),
            }));
        }
        printed
    }

    async fn ask(&self, engine: &Engine, consumer: &Consumer) -> Result<()> {
        if self.yes || !consent::has_terminal() {
            return Ok(());
        }
        match job::count_effects(engine, consumer).await? {
            0 => Ok(()),
            effects => consent::confirm(format_args!(
                "catch {consumer} up and cause {}",
                count(effects, "effect")
            )),
        }
    }

    async fn run_remotely(
        &self,
        remote: &Remote,
        engine: &Engine,
        consumer: &Consumer,
        job: &Job,
    ) -> Result<Totals> {
        let running = match self.pace.restart {
            true => None,
            false => remote.find(consumer).await?,
        };
        let execution = match running {
            Some(execution) => execution,
            None => {
                let state = self
                    .pace
                    .start(engine, job, is_stale(engine, job).await?)
                    .await?;
                let segments = job::unfinished(&state);
                remote
                    .start(consumer, &segments, self.pace.share(segments.len()))
                    .await?
            }
        };
        remote.follow(&execution, engine, job).await
    }

    fn print(&self, options: &Options, consumer: &Consumer, totals: Totals) -> Result<()> {
        let Totals {
            streams,
            events,
            folded,
            effects,
            muted,
            failed,
            ..
        } = totals;
        let verb = if self.dry_run {
            "Would catch"
        } else {
            "Caught"
        };
        let text = format!(
            "{verb} {consumer} up on {}: {folded} folded, {} caused, {muted} muted.",
            count(streams.saturating_sub(failed), "stream"),
            count(effects, "effect"),
        );
        let json = json!({
            "projection": consumer.to_string(), "dryRun": self.dry_run, "streams": streams, "events": events,
            "folded": folded, "effects": effects, "muted": muted, "parked": failed,
        });
        options.print(text, json)
    }
}
