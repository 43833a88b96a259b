use std::path::PathBuf;
use std::time::Duration;

use foldstream_local::Stack;

use crate::error::{Error, Result};
use crate::input::vetting::Vetting;
use crate::input::{EventFile, Input};
use crate::journal::Journal;
use crate::report::Report;
use crate::writer::Writer;
use crate::{Cli, output};

/// Run a file of events through the whole system, on this machine
///
/// Starts DynamoDB, SNS and SQS inside this process, appends the events, runs the functions until
/// nothing is left to do, and shows the envelopes, rows, timers, effects and commands. Nothing is kept.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  foldstream demo\n  foldstream demo my-events.jsonl --json")]
pub(super) struct Command {
    /// An event file as append takes it, or - for standard input [default: the built-in sample]
    file: Option<PathBuf>,
    /// Then move the clock forward, by 7d for example, so that timers fire
    #[arg(long, value_name = "DURATION", value_parser = super::clock::duration)]
    forward: Option<Duration>,
    /// Print everything uncut, as JSON Lines
    #[arg(long)]
    json: bool,
}

impl Command {
    pub async fn run(self, cli: Cli, journal: Journal) -> Result<()> {
        let input = match (&self.file, cli.demo_events) {
            (Some(file), _) => Input::read(file)?,
            (None, Some(text)) => Input::new("the built-in sample".into(), text.into())?,
            (None, None) => {
                return Err(Error::new(
                    "name an event file: this application has no built-in sample",
                ));
            }
        };
        let mut vetting = Vetting::new(&cli.application);
        // An event that does not decode parks its stream, and the report shows that.
        let file =
            EventFile::parse_with(&input, |line, event| vetting.take(line, event).or(Ok(())))?;
        let warnings = vetting.warnings(&input.name, false);
        let mut stack = Stack::start(cli.application).await?;
        let appended = Writer::write_all(stack.log(), &file).await?;
        stack.run_until_quiet().await?;
        if let Some(by) = self.forward {
            stack.advance_clock(by);
            stack.run_until_quiet().await?;
        }
        let report = Report::of(&stack, journal).await?;
        warnings.iter().for_each(output::warning);
        if self.json {
            return report.print_json();
        }
        output::line(format_args!(
            "{appended} DynamoDB, SNS and SQS ran inside this process."
        ))?;
        report.print()?;
        output::line("")?;
        output::line(match self.file {
            Some(_) => "Add --json to see whole envelopes.",
            None => "Add --json to see whole envelopes, or name a file of your own events.",
        })
    }
}
