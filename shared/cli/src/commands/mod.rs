//! One module for each command. Its `Command` holds the arguments, and its doc comment the help.

mod append;
mod backfill;
mod clock;
mod completions;
mod demo;
mod dev;
mod doctor;
mod drop;
mod erase;
mod event;
mod explain;
mod get;
mod heal;
mod invoke;
mod mirror;
mod new;
mod parked;
mod plan;
mod query;
mod read;
mod rebuild;
mod rekey;
mod republish;
mod rewind;
mod rows;
mod setup;
mod status;
mod tail;
mod template;
mod verify;

use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::Cli;
use crate::error::{Error, Result};
use crate::journal::Journal;
use crate::options::Options;

const VARIABLES: &str = "\
new, demo, dev, clock, event, invoke and template need no account. The other commands take --stack NAME, or read:
  EVENTS_TABLE         the event log's DynamoDB table, or
  EVENTS_DATABASE_URL  the event log's PostgreSQL database
  VIEWS_TABLE          the table of rows and checkpoints
  MIRROR_DATABASE_URL  the PostgreSQL database that rows are mirrored to, if any
  LIVE_FROM            the stack's value, if it has one
and the usual AWS variables and profiles, AWS_ENDPOINT_URL included.";

/// Turns an event log into messages, read models and side effects
#[derive(Parser)]
#[command(version, after_help = VARIABLES)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    New(new::Command),
    Demo(demo::Command),
    Dev(dev::Command),
    Clock(clock::Command),
    Event(event::Command),
    Invoke(invoke::Command),
    Template(template::Command),
    Plan(plan::Command),
    Setup(setup::Command),
    Append(append::Command),
    Read(read::Command),
    Get(get::Command),
    Query(query::Command),
    Rows(rows::Command),
    Explain(explain::Command),
    Tail(tail::Command),
    Status(status::Command),
    Doctor(doctor::Command),
    Backfill(backfill::Command),
    Verify(verify::Command),
    Rebuild(rebuild::Command),
    Drop(drop::Command),
    Parked(parked::Command),
    Republish(republish::Command),
    Heal(heal::Command),
    Rewind(rewind::Command),
    Erase(erase::Command),
    Rekey(rekey::Command),
    Mirror(mirror::Command),
    Completions(completions::Command),
}

/// Makes the examples name the binary that runs, since another application's would be refused.
fn with_examples_for(command: clap::Command, binary: &str) -> clap::Command {
    let command = command.mut_subcommands(|it| with_examples_for(it, binary));
    match command.get_after_help().map(ToString::to_string) {
        Some(text) => command.after_help(text.replace(" foldstream ", &format!(" {binary} "))),
        None => command,
    }
}

impl Arguments {
    /// The process's own. If they are wrong or ask for help, it ends.
    pub fn from_process() -> Self {
        let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
        let binary = path.file_stem().unwrap_or_default().to_string_lossy();
        let matches = with_examples_for(Self::command(), &binary).get_matches();
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    pub async fn run(self, cli: Cli) -> Result<()> {
        let options = &self.options;
        let journal = Journal::install(options.verbose);
        match self.command {
            Command::New(_)
            | Command::Demo(_)
            | Command::Dev(_)
            | Command::Event(_)
            | Command::Invoke(_)
            | Command::Template(_)
                if options.stack.is_some() =>
            {
                Err(Error::new(
                    "this command runs inside this process, and takes no --stack",
                ))
            }
            Command::New(command) => command.run(options),
            Command::Dev(command) => command.run(options, cli.application, journal).await,
            Command::Clock(command) => command.run(options).await,
            Command::Event(command) => command.run(options),
            Command::Template(command) => command.run(options, &cli.application),
            Command::Completions(command) => command.run(),
            Command::Demo(command) => command.run(cli, journal).await,
            Command::Invoke(command) => command.run(cli.application, journal).await,
            Command::Plan(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Setup(command) => command.run(options, &cli.application).await,
            Command::Append(command) => command.run(options, &cli.application).await,
            Command::Read(command) => command.run(options).await,
            Command::Get(command) => command.run(options, &cli.application).await,
            Command::Query(command) => command.run(options, &cli.application).await,
            Command::Rows(command) => command.run(options, &cli.application).await,
            Command::Explain(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Erase(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Tail(command) => unlogged(journal, command.run(options)).await,
            Command::Status(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Doctor(command) => {
                unlogged(journal, command.run(options, &cli.application)).await
            }
            Command::Backfill(command) => command.run(options, cli.application, journal).await,
            Command::Verify(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Rebuild(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Drop(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Parked(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Republish(command) => command.run(options, cli.application, journal).await,
            Command::Heal(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Rewind(command) => {
                unlogged(journal, command.run(options, cli.application)).await
            }
            Command::Rekey(command) => unlogged(journal, command.run(options)).await,
            Command::Mirror(command) => {
                unlogged(journal, command.run(options, &cli.application)).await
            }
        }
    }
}

/// For long work that does not read the journal, which would otherwise grow with the log.
async fn unlogged(journal: Journal, work: impl Future<Output = Result<()>>) -> Result<()> {
    drop(journal);
    work.await
}
