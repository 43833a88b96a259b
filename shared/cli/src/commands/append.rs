use std::path::PathBuf;
use std::pin::pin;

use foldstream_projection::Application;
use futures::FutureExt;
use serde_json::json;

use crate::error::{Error, Result};
use crate::input::vetting::Vetting;
use crate::input::{EventFile, Input};
use crate::interrupt::interrupted;
use crate::options::{Options, Uses};
use crate::output::{self, count};
use crate::progress::Progress;
use crate::writer::{Doubt, Stopped, Writer};

const EXAMPLES: &str = r#"Examples:
  foldstream append events/shop-day.jsonl
  foldstream append big.jsonl --skip 970
  echo '{"entityId":"order-9","entityType":"order","type":"order:cancelled","payload":{}}' | foldstream append -"#;

/// Append a file of events to the log
///
/// Each event is {"entityId", "entityType", "type", "payload"}: one to a line, pretty-printed, or
/// in an array. It may have "metadata", as read --metadata prints it. The whole file is checked first, and if it has a fault nothing is written.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Command {
    /// The event file, or - for standard input
    file: PathBuf,
    /// Leave out the file's first N events, to carry on after an interruption
    #[arg(long, value_name = "N", default_value_t = 0)]
    skip: usize,
    /// With --skip: a transaction whose reply never came, as the failed run named it
    #[arg(long, value_name = "MARK", requires = "skip")]
    doubt: Option<Doubt>,
    /// Also store events of a known type whose payload the application cannot decode
    #[arg(long)]
    allow_undecodable: bool,
}

impl Command {
    pub async fn run(self, options: &Options, application: &Application) -> Result<()> {
        let untouched = |error| Error::new(format!("{error}. Nothing was written."));
        let wiring = options.connect(Uses::Log).await?;
        let input = Input::read(&self.file)?;
        let mut vetting = Vetting::new(application);
        let vet = |line, event: &_| match vetting.take(line, event) {
            Err(why) if !self.allow_undecodable => Err(format!(
                "{why}; it would park its stream. Add --allow-undecodable to store it all the same"
            )),
            _ => Ok(()),
        };
        let file = EventFile::parse_with(&input, vet).map_err(untouched)?;
        if self.skip > file.len() {
            let (skip, has) = (self.skip, count(file.len(), "event"));
            return Err(Error::new(format!(
                "--skip is {skip}, but {} has {has}",
                input.name
            )));
        }
        vetting
            .warnings(&input.name, true)
            .iter()
            .for_each(output::warning);
        let log = wiring.log().await?;
        let start = match &self.doubt {
            Some(doubt) => doubt
                .settle(&*log, &file, self.skip)
                .await
                .map_err(untouched)?,
            None => self.skip,
        };
        let progress = Progress::start("Checking the streams");
        let mut writer = Writer::prepare(&*log, &file, start)
            .await
            .map_err(untouched)?;

        // A transaction in flight is finished, so that what was written is known.
        let mut interrupt = pin!(interrupted());
        while writer.left() > 0 {
            progress.set(format_args!("{} to go", count(writer.left(), "event")));
            let step = match (&mut interrupt).now_or_never() {
                Some(()) => Err(Stopped {
                    error: Error::new("interrupted"),
                    doubt: None,
                }),
                None => writer.step().await,
            };
            if let Err(Stopped { error, doubt }) = step {
                let advice = advice(writer.next, file.get(writer.next).line, doubt);
                return Err(Error::new(format!("{error}. {advice}")));
            }
        }
        drop(progress);
        let totals = json!({"events": file.len() - start, "streams": writer.streams});
        options.print(writer.summary(), totals)
    }
}

/// What is written, and the arguments with which to carry on.
fn advice(written: usize, line: usize, doubt: Option<Doubt>) -> String {
    let known = format!("The first {} of the file went in", count(written, "event"));
    match (written, doubt) {
        (0, None) => "Nothing was written.".into(),
        (_, None) => format!("{known}; carry on from line {line} with --skip {written}"),
        (_, Some(doubt)) => format!(
            "{known}, and perhaps the next transaction. To find out and carry on, run this again \
             with --skip {written} --doubt {doubt}"
        ),
    }
}
