//! What every command takes: where its resources are, and how to print.

use std::fmt::Display;
use std::time::Duration;

use aws_config::identity::IdentityCache;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use foldstream_lambda::{Config, LogLocation, Wiring, sdk_loader};
use foldstream_local::LiveClock;
use foldstream_projection::{Application, Engine};
use jiff::Timestamp;

use crate::error::{Error, Result};
use crate::{deployed, output};

/// For AWS to begin its answer, also over a slow line.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// For a person to find their second factor.
const PROMPT_TIMEOUT: Duration = Duration::from_secs(300);
/// With any of these, even a log in PostgreSQL needs AWS.
const LOGIN_FROM_AWS: [&str; 3] = [
    "EVENTS_DATABASE_SECRET",
    "EVENTS_DATABASE_ROOTS_SECRET",
    "EVENTS_DATABASE_IAM",
];

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command")]
pub(crate) struct Options {
    /// Take tables, destinations and LIVE_FROM from this CloudFormation stack, not from variables
    #[arg(long, global = true, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub stack: Option<String>,
    /// Print JSON Lines
    #[arg(long, global = true)]
    pub json: bool,
    /// Also print the functions' and the engine's log on standard error
    #[arg(long, short, global = true)]
    pub verbose: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Uses {
    Log,
    Views,
    LogAndViews,
}

impl Options {
    /// The resources that the stack or the variables name.
    pub async fn connect(&self, uses: Uses) -> Result<Wiring> {
        if let Some(stack) = &self.stack {
            let sdk = load_sdk().await?;
            return Ok(Wiring::new(deployed::config(&sdk, stack).await?, sdk).remote());
        }
        let config = Config::from_env();
        let or_stack = |error| Error::new(format!("{error}. Or name a stack with --stack"));
        // A missing variable is reported before the search for a Region, which can take seconds.
        let log = (uses != Uses::Views).then(|| config.log()).transpose();
        let on_dynamodb = matches!(log.map_err(or_stack)?, Some(LogLocation::Table(_)));
        if uses != Uses::Log {
            config.views_table().map_err(or_stack)?;
        } else if !on_dynamodb && LOGIN_FROM_AWS.iter().all(|it| config.get(it).is_none()) {
            let unused = SdkConfig::builder().behavior_version(BehaviorVersion::latest());
            return Ok(Wiring::new(config, unused.build()));
        }
        let wiring = Wiring::new(config, load_sdk().await?);
        let Some(clock) = dev_clock(&wiring) else {
            return Ok(wiring);
        };
        let lead = clock.lead().await?;
        Ok(wiring.with_clock(move || Timestamp::now() + lead))
    }

    /// An engine on those resources.
    pub async fn engine(&self, application: Application) -> Result<Engine> {
        let wiring = self.connect(Uses::LogAndViews).await?;
        Ok(wiring.engine(application).await?)
    }

    /// Prints one result, in the form that was asked for.
    pub fn print(&self, text: impl Display, json: impl Display) -> Result<()> {
        if self.json {
            output::line(json)
        } else {
            output::line(text)
        }
    }
}

/// The clock of `dev`, if the variables point at that.
pub(crate) fn dev_clock(wiring: &Wiring) -> Option<LiveClock> {
    wiring.config().get(LiveClock::VARIABLE)?;
    // The variable may be left over in a shell that now points at AWS.
    wiring.config().get("AWS_ENDPOINT_URL")?;
    Some(LiveClock::new(aws_sdk_dynamodb::Client::new(wiring.sdk())))
}

pub(crate) async fn load_sdk() -> Result<SdkConfig> {
    // The functions' limits on an attempt include the wait for credentials, which may be a prompt.
    let timeouts = TimeoutConfig::builder()
        .read_timeout(REPLY_TIMEOUT)
        .disable_operation_attempt_timeout()
        .disable_operation_timeout();
    let sdk = sdk_loader()
        .timeout_config(timeouts.build())
        .identity_cache(IdentityCache::lazy().load_timeout(PROMPT_TIMEOUT).build())
        .load()
        .await;
    if sdk.region().is_none() {
        return Err(Error::new(
            "no AWS Region is set: set AWS_REGION, or AWS_PROFILE to a profile that has one",
        ));
    }
    Ok(sdk)
}
