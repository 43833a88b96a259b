use std::path::PathBuf;

use foldstream_local::Function;

use super::invoke::one_of;
use crate::error::{Error, Result};
use crate::input::{EventFile, Input};
use crate::options::Options;
use crate::{lambda_event, output};

const EXAMPLES: &str = "Examples:
  foldstream event projector my-events.jsonl > batch.json
  foldstream read order-1 | foldstream event subscriber - | foldstream invoke subscriber -";

/// Turn plain events into the Lambda event that a function would get
///
/// Gives stream records for the publisher and the projector, and queue messages for the subscriber,
/// in the file's order. Give events a "sequence" to start mid-stream, reorder or repeat them.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Command {
    /// The function that is to get it
    #[arg(value_parser = one_of(lambda_event::FED))]
    function: Function,
    /// An event file as append takes it, or - for standard input
    file: PathBuf,
    /// The source that the subscriber's envelopes name
    #[arg(long, value_name = "TEXT", default_value = "foldstream")]
    source: String,
}

impl Command {
    pub fn run(self, options: &Options) -> Result<()> {
        let input = Input::read(&self.file)?;
        let file = EventFile::parse(&input)?;
        if file.len() == 0 {
            return Err(Error::new(format!("{} has no events", input.name)));
        }
        let event = lambda_event::build(self.function, &file, &self.source)?;
        match options.json {
            true => output::line(event),
            false => format!("{event:#}").lines().try_for_each(output::line),
        }
    }
}
