use foldstream_lambda::{Config, Target};
use foldstream_log::{EntityId, Sequence};
use foldstream_projection::{Application, Job, Republish, Totals};
use jiff::Timestamp;
use serde_json::json;

use crate::arguments::{self, Types};
use crate::consent::Consent;
use crate::error::{Error, Result};
use crate::job::{Pace, is_stale};
use crate::journal::Journal;
use crate::options::{Options, Uses};
use crate::output::count;

/// The publisher's own destinations.
const NAMES: [(&str, &str); 4] = [
    ("topic", "EVENTS_TOPIC_ARN"),
    ("fifo-topic", "EVENTS_FIFO_TOPIC_ARN"),
    ("queue", "EVENTS_QUEUE_URL"),
    ("bus", "EVENTS_BUS_NAME"),
];

const EXAMPLES: &str = "Examples:
  foldstream republish --stack shop --to topic --since 2030-01-31T09:00:00Z --dry-run
  foldstream republish --stack shop --to fifo-topic --stream order-1";

/// Send events from the log to a destination again
///
/// The envelopes are those that the publisher sends. A FIFO destination delivers them even just
/// after the originals. Run the same command again to resume after an interruption.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Command {
    /// topic, fifo-topic, queue or bus for the publisher's own; or a topic's or bus's ARN, or a queue's URL
    #[arg(long, value_name = "DESTINATION")]
    to: String,
    /// Only events at or after this RFC 3339 time
    #[arg(long, value_name = "TIME", value_parser = whole_second)]
    since: Option<Timestamp>,
    /// Only events before this RFC 3339 time
    #[arg(long, value_name = "TIME")]
    until: Option<Timestamp>,
    /// Only this stream, which saves the scan of the log; may be repeated
    #[arg(long = "stream", value_name = "ID", value_parser = arguments::entity_id)]
    streams: Vec<EntityId>,
    #[command(flatten)]
    types: Types,
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    consent: Consent,
}

/// Events are stamped in whole seconds, so a fraction would leave out later events of that second.
fn whole_second(text: &str) -> Result<Timestamp, jiff::Error> {
    Timestamp::from_second(text.parse::<Timestamp>()?.as_second())
}

impl Command {
    pub async fn run(
        self,
        options: &Options,
        application: Application,
        journal: Journal,
    ) -> Result<()> {
        if self
            .since
            .zip(self.until)
            .is_some_and(|(since, until)| since >= until)
        {
            return Err(Error::new("--since must be before --until"));
        }
        let wiring = options.connect(Uses::LogAndViews).await?;
        let target = target(wiring.config(), &self.to)?;
        let republish = Republish::new(
            wiring.sink("--to", &target).await?,
            wiring.config().event_source()?,
        )
        .filter(self.types.filter())
        .streams(self.streams.clone())
        .between(self.since, self.until);
        let (job, to, dry_run) = (Job::from(republish), target.as_str(), self.consent.dry_run);
        let engine = wiring.engine(application).await?;
        engine.check_build().await?;
        for stream in &self.streams {
            if engine.log().head(stream).await? == Sequence::ZERO {
                return Err(Error::new(format!(
                    "the log has no stream {:?}",
                    stream.as_str()
                )));
            }
        }
        self.consent.ask(format_args!(
            "send every event{} to {to} again",
            self.scope()
        ))?;

        let engine = if dry_run { engine.dry_run() } else { engine };
        // A range with an end gains no events, so its run can be resumed at any age.
        let afresh = self.until.is_none() && is_stale(&engine, &job).await?;
        let state = self.pace.start(&engine, &job, afresh).await?;
        let finished = self.pace.finish(&engine, &job, &state, &journal).await?;
        let Totals {
            streams,
            events,
            published,
            failed,
            ..
        } = finished.totals(dry_run);
        let verb = if dry_run { "Would send" } else { "Sent" };
        let printed = options.print(
            format_args!("{verb} {} to {to}, of {events} read in {}.", count(published, "event"), count(streams, "stream")),
            json!({"destination": to, "dryRun": dry_run, "streams": streams, "events": events, "published": published, "failed": failed}),
        );
        match failed {
            0 => printed,
            _ => Err(Error::new(format!(
                "{} cannot be sent",
                count(failed, "event")
            ))),
        }
    }

    fn scope(&self) -> String {
        let any = |label: &str, names: &[String]| {
            (!names.is_empty()).then(|| format!(" {label} {}", names.join(" or ")))
        };
        let streams: Vec<_> = self.streams.iter().map(EntityId::to_string).collect();
        let parts = [
            any("of type", &self.types.event_types),
            any("of entity type", &self.types.entity_types),
            any("in stream", &streams),
            self.since.map(|time| format!(" since {time}")),
            self.until.map(|time| format!(" before {time}")),
        ];
        let scope: String = parts.into_iter().flatten().collect();
        if scope.is_empty() {
            " of the whole log".into()
        } else {
            scope
        }
    }
}

fn target(config: &Config, to: &str) -> Result<Target> {
    if let Some((_, variable)) = NAMES.iter().find(|(name, _)| *name == to) {
        let known = config
            .destinations()?
            .into_iter()
            .find(|(name, _)| name == variable);
        let lacking = || {
            Error::new(format!(
                "the publisher has no {to}: {variable} is not set, or not in use in the stack"
            ))
        };
        return known.map(|(_, target)| target).ok_or_else(lacking);
    }
    let given = Config::from_pairs([("--to", to)]);
    // Nearly any word is a bus's name, so a misspelt `topic` would pass for one.
    let bus = given.bus("--to").ok().filter(|_| to.starts_with("arn:"));
    given.topic("--to").or(given.queue("--to")).ok().or(bus).ok_or_else(|| {
        Error::new("--to must be topic, fifo-topic, queue or bus, a topic's or bus's ARN, or a queue's URL")
    })
}
