use std::sync::Arc;
use std::time::Duration;

use foldstream_log::attributes::to_json;
use foldstream_projection::{Application, Engine, ErrorKind, RowId, Rows};
use serde_json::json;
use tokio::time::Instant;

use crate::consent::Consent;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::progress::Progress;
use crate::{arguments, output};

const TIME_LIMIT: Duration = Duration::from_secs(3_600);

/// Fold one row afresh from the log, and replace it
///
/// It sends no effect, and is safe beside live traffic. Rows whose checkpoints are kept per stream
/// are rebuilt as a new version instead.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  foldstream rebuild order-balance order-2 --stack shop --dry-run"
)]
pub(super) struct Command {
    /// The projection's name, or NAME@VERSION
    projection: String,
    /// The row's key
    key: String,
    #[command(flatten)]
    consent: Consent,
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let consumer = application.find(&self.projection)?;
        let row =
            arguments::row(&consumer, &self.key).ok_or_else(|| Error::new("it has no rows"))?;
        let dry_run = self.consent.dry_run;
        let engine = options.engine(application).await?;
        engine.check_build().await?;
        let engine = if dry_run { engine.dry_run() } else { engine };
        let before = read(&engine, &row).await?;
        self.consent.ask(format_args!(
            "replace the row {row} by the fold of its events"
        ))?;
        let progress = Progress::start("Folding");
        if !engine.rebuild(&row, Instant::now() + TIME_LIMIT).await? {
            return Err(Error::new(format!(
                "there is no row {row} with events to fold again; `backfill` creates missing rows"
            )));
        }
        let after = read(&engine, &row).await?;
        drop(progress);
        if options.json {
            let (projection, key) = (json!(consumer.to_string()), json!(row.key));
            return output::line(format_args!(
                r#"{{"projection":{projection},"key":{key},"dryRun":{dry_run},"before":{before},"after":{after}}}"#
            ));
        }
        output::line(format_args!(
            "{} {row}.",
            if dry_run { "Would rebuild" } else { "Rebuilt" }
        ))?;
        output::line(format_args!("  before  {before}"))?;
        output::line(format_args!("  after   {after}"))
    }
}

/// The row as JSON: `null` if it is absent, and a string that says why if it is damaged.
async fn read(engine: &Engine, row: &RowId) -> Result<String> {
    let rows = Rows::untyped(
        engine.application(),
        &row.consumer(),
        Arc::clone(engine.views()),
    )?;
    match rows.get(&row.key).await {
        Ok(stored) => Ok(stored.map_or("null".into(), |stored| to_json(&stored.row))),
        Err(error) if error.kind() == ErrorKind::InvalidItem => {
            Ok(json!(error.to_string()).to_string())
        }
        Err(error) => Err(error.into()),
    }
}
