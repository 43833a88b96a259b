use foldstream_lambda::{Config, Wiring};
use foldstream_log::sql::Removal;
use foldstream_projection::Application;
use serde_json::json;

use crate::error::{Error, Result};
use crate::options::{Options, Uses};
use crate::output::count;

/// Check this build, record it as deployed, and prepare an existing event log for it
///
/// Does what the setup function does during a deploy: fails if `plan` would, initializes the log,
/// and declares the entity types whose history must stay. It creates no DynamoDB table. It is safe
/// to repeat. Run it only with a build that is deployed, or is about to be.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  EVENTS_TABLE=events VIEWS_TABLE=views foldstream setup\n  EVENTS_DATABASE_URL=postgres://owner@localhost/shop foldstream setup --relay"
)]
pub(super) struct Command {
    /// Go back to a build that was deployed before, although another has been since
    #[arg(long)]
    rollback: bool,
    /// Also install the queue and the triggers from which the relay publishes a PostgreSQL log
    #[arg(long)]
    relay: bool,
    /// Only remove those again; it is refused while events wait in the queue
    #[arg(long, conflicts_with_all = ["relay", "rollback"])]
    remove_relay: bool,
    /// Remove the queue with the events that wait in it, which stay in the log unpublished
    #[arg(long, requires = "remove_relay")]
    force: bool,
}

impl Command {
    pub async fn run(self, options: &Options, application: &Application) -> Result<()> {
        if self.remove_relay {
            return remove_relay(options, self.force).await;
        }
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
        // First, so that a log on DynamoDB is refused before anything is changed.
        let queue = match self.relay {
            true => Some(wiring.relay_queue().await?),
            false => None,
        };
        let mut prepared = foldstream_lambda::prepare(application, &wiring).await?;
        if let Some(queue) = queue {
            prepared.relay_installed =
                Some(queue.install().await? || prepared.relay_installed == Some(true));
        }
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

async fn remove_relay(options: &Options, force: bool) -> Result<()> {
    let queue = options.connect(Uses::Log).await?.relay_queue().await?;
    let (text, unpublished) = match queue.remove(force).await? {
        Removal::Absent => ("The log has no relay queue.".to_owned(), None),
        Removal::Removed(0) => (
            "Removed the relay's queue and triggers.".to_owned(),
            Some(0),
        ),
        Removal::Removed(events) => (
            format!(
                "Removed the relay's queue and triggers, with {} unpublished.",
                count(events, "event")
            ),
            Some(events),
        ),
        Removal::Refused(events) => {
            return Err(Error::new(format!(
                "the queue holds {}: stop the writers and let the relay finish, or add --force. Nothing was changed.",
                count(events, "unpublished event")
            )));
        }
    };
    options.print(
        text,
        json!({"removed": unpublished.is_some(), "unpublished": unpublished.unwrap_or(0)}),
    )
}
