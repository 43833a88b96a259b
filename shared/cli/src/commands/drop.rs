use foldstream_projection::{Application, Consumer, Remains};
use serde_json::json;

use crate::arguments;
use crate::consent::Consent;
use crate::error::Result;
use crate::options::{Options, Uses};
use crate::output::count;
use crate::progress::Progress;

/// Delete all that an old version of a projection has stored
///
/// Take the version out of the application and deploy first. It is refused while this program still
/// has the version, or while the version has parked streams or pending effects. The log is untouched.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  foldstream drop open-orders@1 --stack shop")]
pub(super) struct Command {
    /// The version to delete
    #[arg(value_name = "NAME@VERSION", value_parser = arguments::version)]
    version: Consumer,
    #[command(flatten)]
    consent: Consent,
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let (version, dry_run) = (&self.version, self.consent.dry_run);
        let wiring = options.connect(Uses::LogAndViews).await?;
        let engine = wiring.engine(application).await?;
        let mut remains = {
            let _progress = Progress::start("Counting");
            engine.check_drop(version).await?
        };
        if remains.items > 0 && !dry_run {
            let what = describe(remains);
            self.consent.ask(format_args!(
                "delete {what} of {version}, which must no longer be deployed"
            ))?;
            let progress = Progress::start("Deleting");
            let show = |gone: Remains| {
                progress.set(format_args!(
                    "{} of {} items deleted",
                    gone.items, remains.items
                ))
            };
            remains = engine.drop_version(version, &show).await?;
        }
        if !dry_run {
            super::mirror::forget(&wiring, engine.application(), version).await;
        }
        let verb = if dry_run { "Would delete" } else { "Deleted" };
        let text = match remains.items {
            0 => format!("Nothing is stored for {version}."),
            _ => format!("{verb} {} of {version}.", describe(remains)),
        };
        let json = json!({"projection": version.to_string(), "dryRun": dry_run, "rows": remains.rows, "items": remains.items});
        options.print(text, json)
    }
}

fn describe(remains: Remains) -> String {
    let others = count(remains.items.saturating_sub(remains.rows), "other item");
    format!("{} and {others}", count(remains.rows, "row"))
}
