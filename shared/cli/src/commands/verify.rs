use std::time::Duration;

use foldstream_projection::{Application, Fault, Finding, Notice, Verification, Verified};
use serde_json::json;

use crate::error::{Error, Result};
use crate::options::Options;
use crate::output::count;
use crate::progress::Progress;

/// Longer than this, and a row is not on its way but behind.
const MAX_GRACE_SECONDS: u64 = 3_600;

/// Refold a projection from the log and compare it with its rows
///
/// Names each row that differs, is missing, is extra or is behind, and fails if there is one. It
/// only reads, and live traffic raises no false alarm.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  foldstream verify order-balance --stack shop --sample 5%")]
pub(super) struct Command {
    /// The projection's name, or NAME@VERSION
    projection: String,
    /// Check only this share of the rows, such as 0.05 or 5%, chosen afresh each time
    #[arg(long, value_name = "SHARE", default_value = "100%", value_parser = share)]
    sample: f64,
    /// How long an event may take to reach its row before the row counts as behind
    #[arg(long, value_name = "SECONDS", default_value_t = Verification::default().grace.as_secs(), value_parser = clap::value_parser!(u64).range(..=MAX_GRACE_SECONDS))]
    grace: u64,
    /// Succeed even if some rows changed too often to be compared
    #[arg(long)]
    allow_busy: bool,
    /// Compare its SQL mirror with its rows, not its rows with the log
    #[arg(long, conflicts_with_all = ["sample", "allow_busy"])]
    mirror: bool,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text
        .strip_suffix('%')
        .map_or((text, 1.0), |number| (number, 100.0));
    let share = number.parse::<f64>().ok().map(|number| number / whole);
    share
        .filter(|share| *share > 0.0 && *share <= 1.0)
        .ok_or("give a share above 0 and up to 1, such as 0.05 or 5%")
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let consumer = application.find(&self.projection)?;
        if self.mirror {
            let grace = Duration::from_secs(self.grace);
            return super::mirror::verify(options, &application, &consumer, grace).await;
        }
        let engine = options.engine(application).await?;
        let mut how = Verification::default();
        (how.sample, how.grace) = (self.sample, Duration::from_secs(self.grace));
        let progress = Progress::start("Verifying");
        let notify = |notice| match notice {
            // If it cannot be printed, the exit code still tells.
            Notice::Found(finding) => drop(progress.above(|| print(options, &finding))),
            Notice::Progress(so_far) => progress.set(extent(&so_far)),
            _ => {}
        };
        let verified = engine.verify(&consumer, how, &notify).await?;
        drop(progress);

        let Verified {
            rows,
            streams,
            findings,
            busy,
            ..
        } = verified;
        let sampled = if self.sample < 1.0 {
            "a sample of "
        } else {
            ""
        };
        let mut text = format!("Checked {sampled}{consumer}: {}.", extent(&verified));
        if busy > 0 {
            text += &format!(" {} changed too often to be compared.", count(busy, "row"));
        }
        let json = json!({
            "kind": "summary", "projection": consumer.to_string(), "sample": self.sample,
            "rows": rows, "streams": streams, "findings": findings, "busy": busy,
        });
        let printed = options.print(text, json);
        match findings {
            0 if busy > 0 && !self.allow_busy => Err(Error::new(format!(
                "{} could not be compared; run it again, or add --allow-busy",
                count(busy, "row")
            ))),
            0 => printed,
            _ => Err(Error::new(format!(
                "{consumer} does not agree with the log"
            ))),
        }
    }
}

fn extent(verified: &Verified) -> String {
    let counts = [
        (verified.rows, "row"),
        (verified.streams, "stream"),
        (verified.findings, "finding"),
    ];
    counts.map(|(number, noun)| count(number, noun)).join(", ")
}

fn print(options: &Options, finding: &Finding) -> Result<()> {
    let kind = match finding.fault {
        Fault::Differs => "differs",
        Fault::Missing => "missing",
        Fault::Extra => "extra",
        Fault::Behind => "behind",
        Fault::Unfoldable => "unfoldable",
        _ => "wrong",
    };
    let stream = finding.stream.as_ref().map(|stream| stream.as_str());
    let what = match &finding.row {
        Some(row) => format!("row {row:?}"),
        None => format!("stream {:?}", stream.unwrap_or_default()),
    };
    options.print(
        format_args!("{kind:10}  {what}: {}", finding.detail),
        json!({"kind": kind, "row": finding.row, "stream": stream, "detail": finding.detail}),
    )
}
