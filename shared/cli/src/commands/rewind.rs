use std::collections::BTreeSet;
use std::time::Duration;

use foldstream_log::EntityId;
use foldstream_projection::{Application, Rewound};
use serde_json::json;
use tokio::time::Instant;

use crate::consent::Consent;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::output::{self, count};
use crate::progress::Progress;
use crate::{arguments, versions};

/// For the log's new events. The sweep handles those that are left.
const TIME_LIMIT: Duration = Duration::from_secs(3_600);

/// Accept a log that has gone back, as after a restore
///
/// Takes each checkpoint back to the last event that the log still has, folds its rows afresh, and
/// handles the events that were written since. What was sent for the lost events stays sent. It is
/// safe beside live traffic, and safe to repeat.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  foldstream rewind --all --stack shop --dry-run\n  foldstream rewind order-1 --stack shop"
)]
pub(super) struct Command {
    /// The streams that have gone back
    #[arg(value_name = "STREAM", required_unless_present = "all", value_parser = arguments::entity_id)]
    streams: Vec<EntityId>,
    /// Every stream that has
    #[arg(long, conflicts_with = "streams")]
    all: bool,
    #[command(flatten)]
    consent: Consent,
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let (engine, dry_run) = (options.engine(application).await?, self.consent.dry_run);
        engine.check_build().await?;
        let mut found = {
            let _progress = Progress::start("Comparing checkpoints with the log");
            engine.rewound(&self.streams, usize::MAX).await?
        };
        let foreign: Vec<_> = found.extract_if(.., |it| it.is_foreign).collect();
        if let Some(doubt) = versions::describe_foreign(&foreign) {
            match found.is_empty() {
                true => return Err(Error::new(doubt)),
                false => output::note(format_args!("note: {doubt}")),
            }
        }
        if !found.is_empty() && !dry_run {
            self.consent.ask(format_args!(
                "forget the events that the log has lost, in {}",
                streams(&found)
            ))?;
            let _progress = Progress::start("Rewinding");
            found = engine
                .rewind(&self.streams, Instant::now() + TIME_LIMIT)
                .await
                .map_err(Error::interrupted)?;
        }
        for Rewound {
            consumer,
            stream,
            kept,
            lost,
            leaves_rows_wrong,
            ..
        } in &found
        {
            options.print(
                format_args!("{consumer}  {:?}: from {lost} back to {kept}", stream.as_str()),
                json!({
                    "consumer": consumer.to_string(), "stream": stream.as_str(), "kept": kept.get(), "lost": lost.get(),
                    "needsNewVersion": leaves_rows_wrong, "dryRun": dry_run,
                }),
            )?;
        }
        let wrong = found.iter().filter(|it| it.leaves_rows_wrong);
        for version in BTreeSet::from_iter(wrong.map(|it| &it.consumer)) {
            output::note(format_args!(
                "note: {version} keeps its checkpoints per stream, so its rows keep what the lost events gave them; replace it by a new version"
            ));
        }
        match (options.json, found.is_empty(), dry_run) {
            (true, ..) => Ok(()),
            (_, true, _) => output::line("The log has every event that was handled."),
            (.., true) => output::line(format_args!("Would rewind {}.", streams(&found))),
            _ => output::line(format_args!("Rewound {}.", streams(&found))),
        }
    }
}

fn streams(found: &[Rewound]) -> String {
    count(
        BTreeSet::from_iter(found.iter().map(|it| &it.stream)).len(),
        "stream",
    )
}
