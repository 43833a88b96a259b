mod filter;
mod show;
mod variables;

use std::path::PathBuf;
use std::pin::pin;

use foldstream_local::{Function, Hosting, Live};
use foldstream_projection::Application;
use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use self::filter::Filter;
use self::show::Screen;
use super::invoke::one_of;
use crate::arguments::Databases;
use crate::error::{Error, Result};
use crate::interrupt::interrupted;
use crate::journal::Journal;
use crate::options::Options;
use crate::output;

const EXAMPLES: &str = "Examples:
  foldstream dev --env-file dev.env     then, in another terminal:
  . ./dev.env && foldstream append events/shop-day.jsonl

  foldstream dev --file dev.db --chaos
  foldstream dev --stream order-1 --projection open-orders
  foldstream dev --database postgres://localhost/scratch --mirror-database postgres://localhost/scratch

Version 1 of the AWS CLI ignores AWS_ENDPOINT_URL for sqs: give it --endpoint-url as well.";

const RUNNING: &[Function] = &[
    Function::Publisher,
    Function::Projector,
    Function::Subscriber,
    Function::Outbox,
    Function::Relay,
    Function::Mirror,
];

/// Keep the whole system running on this machine, and show what happens
///
/// Serves DynamoDB, SNS, SQS and the api function on 127.0.0.1, and runs the functions until Ctrl-C.
/// With the variables that it prints, the other commands, the AWS CLI, cargo lambda and your own code work against it.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Command {
    /// The port to listen on, or 0 for a free one
    #[arg(long, default_value_t = 4566)]
    port: u16,
    /// The port for commands and rows over HTTP [default: a free one, which API_URL names]
    #[arg(long, value_name = "PORT")]
    api_port: Option<u16>,
    /// Keep the tables in this database file from one run to the next
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Write the variables to this file, for a shell to read
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
    /// Reorder, repeat and fail deliveries
    #[arg(long)]
    chaos: bool,
    /// Make the same random choices as the run that printed this seed
    #[arg(long, value_name = "N", requires = "chaos")]
    seed: Option<u64>,
    /// Do not run this function, so that you can invoke it yourself
    #[arg(long, value_name = "FUNCTION", value_parser = one_of(RUNNING))]
    without: Vec<Function>,
    #[command(flatten)]
    databases: Databases,
    #[command(flatten)]
    filter: Filter,
}

impl Command {
    pub async fn run(
        mut self,
        options: &Options,
        application: Application,
        journal: Journal,
    ) -> Result<()> {
        let mut interrupt = pin!(interrupted());
        if (&mut interrupt).now_or_never().is_some() {
            return Ok(());
        }
        let seed = self
            .chaos
            .then(|| self.seed.unwrap_or_else(|| fastrand::u32(..).into()));
        self.filter.check(&application)?;
        let mut live = self.start(application.clone(), seed).await?;
        self.announce(&live, seed, options.json)?;
        let mut screen = Screen {
            as_json: options.json,
            filter: &self.filter,
            lead: SignedDuration::ZERO,
        };
        loop {
            // A rejection may change nothing, and so come without a happening.
            let happenings = {
                let mut advance = pin!(live.advance());
                loop {
                    tokio::select! {
                        happenings = &mut advance => break happenings?,
                        () = &mut interrupt => return Ok(()),
                        () = tokio::time::sleep(show::JOURNAL_DELAY) => screen.journal(&journal)?,
                    }
                }
            };
            screen.lead = Timestamp::now().duration_until(live.stack().engine().now());
            for happening in happenings {
                if self.filter.shows(&happening, &application) {
                    screen.happening(happening)?;
                }
            }
            screen.journal(&journal)?;
        }
    }

    async fn start(&self, application: Application, seed: Option<u64>) -> Result<Live> {
        let hosting = self
            .file
            .iter()
            .fold(self.databases.hosting().port(self.port), Hosting::file);
        let live = Live::start(application, &hosting).await.map_err(|error| {
            let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref());
            match cause.map(std::io::Error::kind) {
                Some(std::io::ErrorKind::AddrInUse) => Error::new(format!(
                    "{}. Choose another with --port",
                    Error::from(error)
                )),
                _ => error.into(),
            }
        })?;
        let live = live.serve_api(self.api_port.unwrap_or(0)).await;
        let live = live.map_err(|error| {
            Error::new(format!(
                "{}. Choose another with --api-port",
                Error::from(error)
            ))
        })?;
        let live = seed.into_iter().fold(live, Live::chaos);
        Ok(self.without.iter().copied().fold(live, Live::without))
    }

    fn announce(&self, live: &Live, seed: Option<u64>, as_json: bool) -> Result<()> {
        let variables = live.stack().variables();
        let script = variables::script(&variables);
        if let Some(path) = &self.env_file {
            variables::save(path, &script)?;
        }
        if as_json {
            return output::line(json!({"kind": "ready", "variables": variables, "seed": seed}));
        }
        let endpoint = live.stack().services().endpoint();
        output::line(format_args!(
            "DynamoDB, SNS and SQS are at {endpoint}. In another terminal, run:"
        ))?;
        output::line("")?;
        match &self.env_file {
            Some(path) => {
                let path = std::path::absolute(path)?;
                output::line(format_args!(
                    ". {}",
                    variables::quoted(&path.to_string_lossy())
                ))?;
            }
            None => script.lines().try_for_each(output::line)?,
        }
        output::line("")?;
        output::line(format_args!(
            "Commands and rows are served at {}.",
            variables["API_URL"]
        ))?;
        if let Some(seed) = seed {
            output::line(format_args!(
                "Deliveries are reordered, repeated and failed (--seed {seed})."
            ))?;
        }
        match &self.file {
            Some(file) => output::line(format_args!(
                "The tables are kept in {}. Ctrl-C stops.",
                file.display()
            )),
            None if self.databases.database.is_some() => output::line(
                "Only the log is kept, and `backfill` folds its earlier events. Ctrl-C stops.",
            ),
            None => output::line("Nothing is kept. Ctrl-C stops."),
        }
    }
}
