mod held;
mod mend;
mod selection;

use foldstream_projection::{Application, Engine};

use crate::consent::Consent;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::output::{self, count};
use crate::progress::Progress;
use crate::survey::Survey;
use held::Held;
use mend::Remedy;
use selection::Selection;

/// As many streams as the engine retries together.
const BATCH: usize = 100;

const EXAMPLES: &str = "Examples:
  foldstream parked list --stack shop
  foldstream parked show open-orders order-7 --stack shop
  foldstream parked retry --all --stack shop
  foldstream parked skip open-orders order-7 --events --stack shop";

/// List, show, retry or skip parked events and effects
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Command {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List what is parked, and why
    List(Selection),
    /// Show all that is known about one stream or row, with the event or effect itself
    #[command(mut_arg("consumer", |it| it.required(true)), mut_arg("key", |it| it.required(true)))]
    Show(Selection),
    /// Try again now, with this program's code
    Retry(Mending),
    /// Pass over a stream's failing event or hole, or give up a row's next effect, for good
    ///
    /// A stream is retried first, and nothing is skipped unless it still fails at the same event.
    /// A row's later effects are sent next, unless you add --rest.
    Skip {
        #[command(flatten)]
        mending: Mending,
        /// Also give up the effects that wait behind it
        #[arg(long, requires = "effects", conflicts_with = "events")]
        rest: bool,
    },
}

#[derive(clap::Args)]
struct Mending {
    #[command(flatten)]
    selection: Selection,
    /// Everything that is parked, or all of CONSUMER's
    #[arg(long, conflicts_with = "key", required_unless_present = "key")]
    all: bool,
    #[command(flatten)]
    consent: Consent,
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let engine = options.engine(application).await?;
        let mut survey = Survey::default();
        match self.action {
            Action::List(selection) => {
                let found = selection.find(&engine, &mut survey).await?;
                if found.is_empty() && !options.json {
                    output::line("Nothing is parked.")?;
                }
                found
                    .iter()
                    .try_for_each(|held| options.print(held, held.to_json()))?;
            }
            Action::Show(mut selection) => {
                selection.pending = true;
                let found = selection.find(&engine, &mut survey).await?;
                selection.demand(&found)?;
                for held in &found {
                    held.show(options, &engine).await?;
                }
            }
            Action::Retry(mending) => {
                mending
                    .run(Remedy::Retry, options, engine, &mut survey)
                    .await?
            }
            Action::Skip { mending, rest } => {
                // Only by name: a destination may just be missing from this program's variables.
                let remedy = match mending.selection.destination() {
                    _ if rest => Remedy::SkipRest,
                    Some(destination) if !engine.runs(&destination) => Remedy::Discard,
                    _ => Remedy::Skip,
                };
                mending.run(remedy, options, engine, &mut survey).await?
            }
        }
        survey.complete()
    }
}

impl Mending {
    async fn run(
        self,
        remedy: Remedy,
        options: &Options,
        engine: Engine,
        survey: &mut Survey,
    ) -> Result<()> {
        engine.check_build().await?;
        let found = self.selection.find(&engine, survey).await?;
        if !self.all {
            self.selection.demand(&found)?;
        }
        match &found[..] {
            [] if options.json => return Ok(()),
            [] => return output::line("Nothing is parked."),
            [_, _] if remedy == Remedy::Skip && !self.all => {
                return Err(Error::new(
                    "both an event and an effect are held up there; add --events or --effects",
                ));
            }
            _ => self.consent.ask(question(remedy, &found))?,
        }
        let dry_run = self.consent.dry_run;
        let engine = if dry_run { engine.dry_run() } else { engine };
        let (progress, mut left, mut printed) = (Progress::start("Starting"), 0_usize, Ok(()));
        for (done, batch) in (0..).step_by(BATCH).zip(found.chunks(BATCH)) {
            progress.set(format_args!("{done} of {} done", found.len()));
            for (held, mended) in batch
                .iter()
                .zip(remedy.apply(&engine, batch, dry_run).await)
            {
                left += usize::from(!mended.is_settled());
                // What was agreed to is finished even if nobody reads on.
                printed = printed.and(progress.above(|| mended.print(options, held, dry_run)));
            }
        }
        match left {
            0 => printed,
            _ => Err(Error::new(format!(
                "{left} of {} {} still held up",
                found.len(),
                if dry_run {
                    "would be"
                } else if left == 1 {
                    "is"
                } else {
                    "are"
                }
            ))),
        }
    }
}

fn question(remedy: Remedy, found: &[Held]) -> String {
    let events = found
        .iter()
        .filter(|held| matches!(held, Held::Event(_)))
        .count();
    let what = match found {
        [one] => one.name(),
        _ => format!(
            "{} and {}",
            count(events, "event"),
            count(found.len() - events, "effect")
        ),
    };
    match remedy {
        Remedy::Retry => format!("retry {what}, and send what follows"),
        Remedy::Skip => format!("skip {what} for good, and send what follows"),
        Remedy::SkipRest => format!("skip {what} for good, with every effect that waits behind"),
        Remedy::Discard => format!("stop retrying {what}, since no such destination is set here"),
    }
}
