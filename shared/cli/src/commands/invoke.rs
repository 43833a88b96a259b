use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use foldstream_lambda::trigger::{Batch, Content};
use foldstream_local::{Function, Stack};
use foldstream_log::{Commit, EventLog};
use foldstream_projection::Application;
use serde_json::json;

use crate::arguments::Databases;
use crate::error::{Error, Result};
use crate::input::failed_batch::FailedBatch;
use crate::input::json::Values;
use crate::input::{EventFile, Input, LineError};
use crate::journal::Journal;
use crate::output;
use crate::report::Report;
use crate::writer::Writer;

const EXAMPLES: &str = "Examples:
  foldstream invoke projector events/projector/out-of-order.json
  foldstream event projector my-events.jsonl | foldstream invoke projector -
  foldstream invoke subscriber my-message.json --log earlier-events.jsonl";

/// Run one function on one Lambda event, on this machine
///
/// Starts empty tables, topics and queues inside this process, calls the function once, and shows
/// its response and what it wrote and sent. Nothing is kept, except in a database that you name.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Command {
    /// The function to call
    #[arg(value_parser = one_of(Function::ALL))]
    function: Function,
    /// The Lambda event as JSON, a file from the bucket of failed batches, or - for standard input
    file: PathBuf,
    /// An event file to put in the log first, from which the function can fill gaps
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    databases: Databases,
    /// Print everything uncut, as JSON Lines
    #[arg(long)]
    json: bool,
}

/// Takes the name of one of these functions.
pub(super) fn one_of(functions: &[Function]) -> impl TypedValueParser<Value = Function> {
    let names = PossibleValuesParser::new(functions.iter().map(|function| function.name()));
    names.try_map(|name| Function::named(&name).ok_or("no such function"))
}

impl Command {
    pub async fn run(self, application: Application, journal: Journal) -> Result<()> {
        if self.file.as_os_str() == "-" && self.log.as_ref() == Some(&self.file) {
            return Err(Error::new(
                "standard input can give the event or --log, not both",
            ));
        }
        let input = Input::read(&self.file)?;
        if EventFile::parse(&input).is_ok_and(|plain| plain.len() > 0) {
            return Err(Error::new(format!(
                "{} holds plain events, not a Lambda event: turn it into one with the command \
                 `event`, or run it with `demo`",
                input.name
            )));
        }
        let payload = match FailedBatch::read(&input)? {
            Some(failed) => failed.payload,
            None => only_value(&input.text).map_err(|fault| fault.in_file(&input.name))?,
        };
        let Databases {
            database,
            mirror_database,
        } = &self.databases;
        let stack = match (self.function, &self.log, database, mirror_database) {
            (Function::Relay, _, None, _) => {
                return Err(Error::new(
                    "the relay needs a log in PostgreSQL: give --database URL",
                ));
            }
            (Function::Mirror, _, _, None) => {
                return Err(Error::new(
                    "the mirror needs a PostgreSQL database: give --mirror-database URL",
                ));
            }
            (Function::Setup, None, None, None) => Stack::before_setup(application).await?,
            _ => Stack::start_on(application, &self.databases.hosting()).await?,
        };
        if let Some(file) = &self.log {
            let input = Input::read(file)?;
            Writer::write_all(stack.log(), &EventFile::parse(&input)?).await?;
        }
        store_delivered(stack.log(), &payload).await;

        let response = stack.invoke(self.function, &payload).await;
        let report = Report::of(&stack, journal).await?;
        match &response {
            Ok(response) if self.json => {
                output::line(json!({"kind": "response", "response": response}))?
            }
            Ok(response) => output::line(format_args!("Response: {response}"))?,
            Err(_) => {}
        }
        if self.json {
            report.print_json()?;
        } else if response.is_ok() || !report.is_empty() {
            report.print()?;
        }
        response.map(drop).map_err(Error::from)
    }
}

fn only_value(text: &str) -> Result<String, LineError> {
    let mut values = Values::new(text);
    let first = values
        .next_value()?
        .ok_or_else(|| LineError::new(1, "the file is empty"))?;
    let cause = "a Lambda event is one JSON value, and here is a second";
    match values.next_value()? {
        Some(second) => Err(LineError::new(second.line, cause)),
        None => Ok(first.json),
    }
}

/// On AWS, a delivered event is in the log. One that the log refuses, as a repeat or because its
/// predecessor is missing, is still delivered, and the report shows what the function makes of it.
async fn store_delivered(log: &dyn EventLog, payload: &str) {
    let Ok(batch) = Batch::parse(payload) else {
        return;
    };
    let events = batch.contents().iter().filter_map(|content| match content {
        Content::Event(event) => Some(event),
        _ => None,
    });
    let mut events: Vec<_> = events.collect();
    events.sort_by_key(|event| event.sequence);
    for event in events {
        let _ = log
            .commit(&Commit::new(&event.entity_id, [event.clone()]).into())
            .await;
    }
}
