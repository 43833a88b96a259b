use foldstream_lambda::{Config, Wiring};
use foldstream_projection::Application;
use serde_json::json;

use crate::error::{Error, Result};
use crate::options::{Options, Uses};

/// Check this build, record it as deployed, and prepare an existing event log for it
///
/// Does what the setup function does during a deploy: fails if `plan` would, initializes the log,
/// and declares the entity types whose history must stay. It creates no DynamoDB table. It is safe
/// to repeat. Run it only with a build that is deployed, or is about to be.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  EVENTS_TABLE=events VIEWS_TABLE=views foldstream setup")]
pub(super) struct Command {
    /// Go back to a build that was deployed before, although another has been since
    #[arg(long)]
    rollback: bool,
}

impl Command {
    pub async fn run(self, options: &Options, application: &Application) -> Result<()> {
        let has_views = Config::from_env().get("VIEWS_TABLE").is_some();
        let wiring = options
            .connect(if has_views {
                Uses::LogAndViews
            } else {
                Uses::Log
            })
            .await?;
        if options.stack.is_some() && !self.rollback {
            refuse_earlier_build(&wiring, application).await?;
        }
        let prepared = foldstream_lambda::prepare(application, &wiring).await?;
        options.print(&prepared, json!(prepared))
    }
}

/// A stack runs its own setup with each deploy, so an earlier build is most likely an old program.
async fn refuse_earlier_build(wiring: &Wiring, application: &Application) -> Result<()> {
    let engine = wiring.engine(application.clone()).await?;
    match engine.plan().await.is_ok_and(|plan| plan.is_rollback) {
        true => Err(Error::new(
            "this program is out of date: another build has been deployed since. If the functions run this one again, add --rollback",
        )),
        false => Ok(()),
    }
}
