use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};
use serde_json::json;

use crate::error::{Error, Result};
use crate::options::{Options, Uses, dev_clock};

/// Show the clock of a running `dev`, or move it forward
///
/// Timers that become due fire at once. The clock never goes back, and with `dev --file` it keeps its lead.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  . ./dev.env && foldstream clock 7d")]
pub(super) struct Command {
    /// How far to move it, such as 90s, 12h or "7d 1h"
    #[arg(value_name = "DURATION", value_parser = duration)]
    forward: Option<Duration>,
}

pub(super) fn duration(text: &str) -> Result<Duration, String> {
    let exact = |span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours());
    let forward = text
        .parse()
        .and_then(exact)
        .ok()
        .and_then(|it| it.try_into().ok());
    forward
        .ok_or_else(|| "write a time forward in weeks or less, such as 90s, 12h or 30d".to_owned())
}

impl Command {
    pub async fn run(self, options: &Options) -> Result<()> {
        let wiring = options.connect(Uses::Log).await?;
        let not_dev = || {
            Error::new(
                "only `dev` has a clock to move: start it, and set the variables that it prints",
            )
        };
        let clock = dev_clock(&wiring).ok_or_else(not_dev)?;
        if let Some(by) = self.forward {
            clock.advance(by).await?;
        }
        let now = format!("{:.0}", Timestamp::now() + clock.lead().await?);
        options.print(format_args!("The clock shows {now}."), json!({"now": now}))
    }
}
