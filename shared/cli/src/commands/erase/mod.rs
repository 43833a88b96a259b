mod receipt;

use std::collections::BTreeSet;
use std::time::Duration;

use foldstream_log::EntityId;
use foldstream_projection::operate::Erase;
use foldstream_projection::{Application, Engine};
use tokio::time::Instant;

use crate::arguments;
use crate::consent::Consent;
use crate::error::{Error, Result};
use crate::options::{Options, Uses};
use crate::output::{self, count};
use crate::progress::Progress;

/// Comparing a row that many streams feed reads the whole log.
const TIME_LIMIT: Duration = Duration::from_secs(24 * 3_600);

/// Take a person's data out of the log and the rows, for good
///
/// Rewrites the streams' events as the application's redaction says, replaces their snapshots and
/// rebuilds their rows. It fails, by name, on what it cannot clean, and lists the copies that are out
/// of its reach. It is safe beside live traffic, and safe to repeat.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  foldstream erase customer-7 --stack shop --dry-run
  foldstream erase --row customers customer-7 --principal
  foldstream erase --again --yes        after a restore")]
pub(super) struct Command {
    /// The streams to erase
    #[arg(value_name = "STREAM", required_unless_present_any = ["row", "again", "list"], value_parser = arguments::entity_id)]
    streams: Vec<EntityId>,
    /// Also the streams that this row lists; may be repeated
    #[arg(long, num_args = 2, value_names = ["PROJECTION", "KEY"])]
    row: Vec<String>,
    /// Also take principalId and address out of the events' metadata
    #[arg(long)]
    principal: bool,
    /// Also erase the whole payload of events that do not decode or are of an unknown type
    #[arg(long)]
    unreadable: bool,
    /// Repeat every erasure that is on record
    #[arg(long, conflicts_with_all = ["streams", "row", "principal", "unreadable"])]
    again: bool,
    /// Print the erasures that are on record, and change nothing
    #[arg(long, conflicts_with_all = ["streams", "row", "principal", "unreadable", "again"])]
    list: bool,
    #[command(flatten)]
    consent: Consent,
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let wiring = options.connect(Uses::LogAndViews).await?;
        let engine = wiring.engine(application).await?;
        if self.list {
            return engine
                .erasures()
                .await?
                .iter()
                .try_for_each(|it| receipt::print_record(options, it));
        }
        engine.check_build().await?;
        let (requests, dry_run) = (self.requests(&engine).await?, self.consent.dry_run);
        if requests.is_empty() {
            output::note("note: no erasure is on record");
            return Ok(());
        }
        let progress = Progress::start("Trying the redaction");
        let checked = engine.check_erase(&requests).await;
        let mut results = checked
            .map_err(|error| Error::new(format!("{}. Nothing was changed.", Error::from(error))))?;
        drop(progress);
        if !dry_run {
            self.consent.ask(receipt::summary(&results))?;
            let _progress = Progress::start("Erasing");
            let erased = engine.erase(&requests, Instant::now() + TIME_LIMIT).await;
            results = erased.map_err(Error::interrupted)?;
        }
        let printed = receipt::print(options, &results, dry_run, wiring.config());
        let unfinished = results.into_iter().filter_map(|it| it.complete().err());
        match &Vec::from_iter(unfinished)[..] {
            [] => printed,
            [first, rest @ ..] => {
                let more = match rest.len() {
                    0 => String::new(),
                    streams => format!(". The same goes for {}", count(streams, "other stream")),
                };
                let lead = if dry_run {
                    "after this, it would still be so that "
                } else {
                    ""
                };
                Err(Error::new(format!(
                    "{lead}{first}{more}. Settle that, and run this again."
                )))
            }
        }
    }

    async fn requests(&self, engine: &Engine) -> Result<Vec<Erase>> {
        if self.again {
            return Ok(engine
                .erasures()
                .await?
                .into_iter()
                .map(Erase::again)
                .collect());
        }
        let mut streams = BTreeSet::from_iter(self.streams.iter().cloned());
        for pair in self.row.chunks(2) {
            streams.extend(personal_streams(engine, &pair[0], &pair[1]).await?);
        }
        let request = |stream| {
            let request = Erase::new(stream);
            let request = if self.principal {
                request.with_principal()
            } else {
                request
            };
            if self.unreadable {
                request.with_unreadable()
            } else {
                request
            }
        };
        Ok(streams.into_iter().map(request).collect())
    }
}

/// Those of a row's streams that the application has a redaction for.
async fn personal_streams(engine: &Engine, projection: &str, key: &str) -> Result<Vec<EntityId>> {
    let consumer = engine.application().find(projection)?;
    let row = arguments::row(&consumer, key).ok_or_else(|| Error::new("it has no rows"))?;
    let mut streams = Vec::new();
    for stream in engine.streams_of(&row).await? {
        match engine.log().read_latest(&stream, 1).await?.pop() {
            Some(last) if !engine.application().redacts(&last.entity_type) => {
                output::note(format_args!(
                    "note: {:?} is left as it is: the application has no redaction for {:?} events",
                    stream.as_str(),
                    last.entity_type
                ))
            }
            _ => streams.push(stream),
        }
    }
    match streams.is_empty() {
        true => Err(Error::new(format!(
            "no stream of {row} has a redaction; add `.redact(..)` to the application"
        ))),
        false => Ok(streams),
    }
}
