//! From configuration to the log, the view store, the sinks and the engine.

use std::{fmt, sync::Arc};

use aws_config::SdkConfig;
use foldstream_log::{DynamoLog, EventLog, KeySpace};
use foldstream_messaging::{Sink, SqsSink};
use foldstream_projection::{
    Address, Application, Destination, Engine,
    store::{DynamoViews, ViewStore},
};
use futures::FutureExt;
use jiff::Timestamp;

#[cfg(feature = "postgres")]
use crate::database::open as database;
use crate::{
    Config, Error, LogLocation, Target,
    dead_letters::DeadLetters,
    metrics::{Meter, Outlet},
};

/// Opens what the variables name. The functions, the command line and the local stack all start here.
///
/// ```
/// use foldstream_lambda::{Config, Wiring, sdk_loader};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// // A deployed service has `Config::from_env()`, and gets its Region from the environment too.
/// let config = Config::from_pairs([("EVENTS_TABLE", "events"), ("VIEWS_TABLE", "views")]);
/// let sdk = sdk_loader().region("eu-west-1");
/// # let sdk = sdk.no_credentials().endpoint_url("http://127.0.0.1:9");
/// let wiring = Wiring::new(config, sdk.load().await);
/// let (log, views) = (wiring.log().await?, wiring.views()?);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Wiring {
    config: Config,
    sdk: SdkConfig,
    metrics: Option<Outlet>,
    clock: Clock,
    is_remote: bool,
}

#[derive(Clone)]
struct Clock(Arc<dyn Fn() -> Timestamp + Send + Sync>);

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clock").finish_non_exhaustive()
    }
}

/// What an engine must be able to do, and so which variables it reads.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Duty {
    /// Fold projections that have no effects.
    Fold,
    /// Fold, and send effects.
    FoldAndSend,
    /// Publish to the FIFO destinations.
    Publish,
    /// Finish the work of all three.
    Sweep,
    /// Whatever the variables that are set allow.
    Operate,
    /// The same, with no right to append and no settings for handlers.
    Backfill,
}

impl Wiring {
    /// Reads no variable and makes no request.
    pub fn new(config: Config, sdk: SdkConfig) -> Self {
        Self {
            config,
            sdk,
            metrics: None,
            clock: Clock(Arc::new(Timestamp::now)),
            is_remote: false,
        }
    }

    /// Says that the variables are not this process's own, but those of a stack elsewhere. Engines
    /// then run no handler that has only the process's environment to go by.
    #[must_use]
    pub fn remote(mut self) -> Self {
        self.is_remote = true;
        self
    }

    /// Gives the engines, and a log on DynamoDB, their time of day. For tests.
    #[must_use]
    pub fn with_clock(mut self, clock: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        self.clock = Clock(Arc::new(clock));
        self
    }

    pub(crate) fn clock(&self) -> impl Fn() -> Timestamp + Send + Sync + use<> {
        let Clock(clock) = self.clock.clone();
        move || clock()
    }

    /// Makes the functions give their metrics to `write`, one JSON line for each invocation, in
    /// CloudWatch's embedded format. Without this they measure nothing. The runners of
    /// [`run`](crate::run) print the lines.
    #[must_use]
    pub fn with_metrics(mut self, write: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.metrics = Some(Outlet(Arc::new(write)));
        self
    }

    /// The variables.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The configuration of the AWS clients.
    pub fn sdk(&self) -> &SdkConfig {
        &self.sdk
    }

    /// The event log: `EVENTS_DATABASE_URL`, or else `EVENTS_TABLE`.
    ///
    /// # Errors
    ///
    /// If the variable is missing or wrong, or the database cannot be reached.
    pub async fn log(&self) -> Result<Arc<dyn EventLog>, Error> {
        match self.config.log()? {
            LogLocation::Table(table) => {
                let log = DynamoLog::in_space(
                    aws_sdk_dynamodb::Client::new(&self.sdk),
                    self.space_in(table)?,
                )
                .with_clock(self.clock());
                Ok(Arc::new(if self.config.is_exclusive()? {
                    log.with_exclusive_table()
                } else {
                    log
                }))
            }
            LogLocation::Database(url) => database(self, url).boxed().await,
        }
    }

    /// `EVENTS_TABLE` and `EVENTS_KEY_PREFIX`, unless the log is in PostgreSQL.
    ///
    /// # Errors
    ///
    /// If a variable is missing or wrong.
    pub fn key_space(&self) -> Result<Option<KeySpace>, Error> {
        match self.config.log()? {
            LogLocation::Table(table) => self.space_in(table).map(Some),
            LogLocation::Database(_) => Ok(None),
        }
    }

    pub(crate) fn space_in(&self, table: String) -> Result<KeySpace, Error> {
        match self.config.get("EVENTS_KEY_PREFIX") {
            None => Ok(KeySpace::new(table)),
            Some(prefix) => KeySpace::new(table)
                .with_prefix(prefix)
                .map_err(|error| Error::configuration(format!("EVENTS_KEY_PREFIX: {error}"))),
        }
    }

    /// The view store: `VIEWS_TABLE`.
    ///
    /// # Errors
    ///
    /// If the variable is missing or wrong.
    pub fn views(&self) -> Result<Arc<dyn ViewStore>, Error> {
        let table = self.config.views_table()?;
        Ok(Arc::new(DynamoViews::new(
            aws_sdk_dynamodb::Client::new(&self.sdk),
            table,
        )))
    }

    /// A sink for `target`. Errors call it `name`, such as the variable that it came from.
    ///
    /// # Errors
    ///
    /// If its cargo feature is off, or it is a bus that does not exist or has no `EVENT_SOURCE`.
    pub async fn sink(&self, name: &str, target: &Target) -> Result<Arc<dyn Sink>, Error> {
        match target {
            Target::Queue(url) => Ok(self.queue(url)),
            Target::Topic(arn) => self.topic(name, arn),
            // Boxed, since the depth of the SDK's futures counts against the caller's recursion limit.
            Target::Bus(bus) => self.bus(name, bus).boxed().await,
        }
    }

    /// An engine for commands: on the log and the views table, with `LIVE_FROM`, `OUTBOX_TABLE`,
    /// and those FIFO and effect destinations whose variables are set. Effects for the others are
    /// stored, and left for the `outbox` function.
    ///
    /// # Errors
    ///
    /// If the application is not valid, or a variable is missing or wrong.
    pub async fn engine(&self, application: Application) -> Result<Engine, Error> {
        self.engine_to(Duty::Operate, application).await
    }

    pub(crate) async fn engine_to(
        &self,
        duty: Duty,
        application: Application,
    ) -> Result<Engine, Error> {
        let effects = match duty {
            Duty::Fold | Duty::Publish => Vec::new(),
            Duty::FoldAndSend | Duty::Sweep | Duty::Operate | Duty::Backfill => {
                self.effect_sinks(duty, &application).await?
            }
        };
        let mut ordered = Vec::new();
        if matches!(
            duty,
            Duty::Publish | Duty::Sweep | Duty::Operate | Duty::Backfill
        ) {
            for (name, target) in self
                .config
                .destinations()?
                .iter()
                .filter(|(_, target)| target.is_fifo())
            {
                ordered.push((self.sink(name, target).await?, self.config.event_source()?));
            }
        }
        let (live_from, outbox_table) = (self.config.live_from()?, self.config.outbox_table()?);
        let views = self.views()?;

        let config = self.config.clone();
        let is_withheld = |it: &Destination| match it.is_given_surroundings() {
            true => duty == Duty::Backfill,
            false => self.is_remote,
        };
        let mut engine = Engine::builder(application, self.log().await?, views)
            .clock(self.clock())
            .named_settings(move |name| config.get(name))
            .without_handlers(is_withheld)
            .live_from(live_from)
            .outbox_table(outbox_table);
        // Lambda sets it. The other half is for the program and its batch.
        let megabytes = |text: &str| text.parse::<u16>().ok();
        if let Some(size) =
            self.config
                .parsed("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "a number", megabytes)?
        {
            engine = engine.memory(usize::from(size) << 19);
        }
        for (destination, sink) in effects {
            engine = engine.sink(&destination, sink);
        }
        for (sink, source) in ordered {
            engine = engine.ordered(sink, source);
        }
        engine.build().map_err(Error::application)
    }

    pub(crate) fn meter(&self, function: &'static str) -> Result<Meter, Error> {
        Meter::new(&self.config, self.metrics.clone(), function)
    }

    pub(crate) fn dead_letters(&self, function: &'static str) -> Result<DeadLetters, Error> {
        let queue = self.config.dead_letter_queue()?;
        Ok(DeadLetters::new(
            queue.map(|queue| self.queue(queue.as_str())),
            function,
        ))
    }

    async fn effect_sinks(
        &self,
        duty: Duty,
        application: &Application,
    ) -> Result<Vec<(String, Arc<dyn Sink>)>, Error> {
        let destinations: Vec<_> = application.destinations().collect();
        let mut sinks = Vec::new();
        for (name, destination) in destinations {
            let (variable, target) = match destination.address() {
                None => continue,
                Some(Address::Queue(variable)) => (variable, self.config.queue(variable)),
                Some(Address::Topic(variable)) => (variable, self.config.topic(variable)),
                Some(Address::Bus(variable)) => (variable, self.config.bus(variable)),
                Some(_) => {
                    return Err(Error::configuration(format!(
                        "the destination {name:?} is of an unknown kind"
                    )));
                }
            };
            if !matches!(duty, Duty::Operate | Duty::Backfill)
                || self.config.get(variable).is_some()
            {
                sinks.push((name.to_owned(), self.sink(variable, &target?).await?));
            }
        }
        Ok(sinks)
    }

    fn queue(&self, url: &str) -> Arc<dyn Sink> {
        Arc::new(SqsSink::new(aws_sdk_sqs::Client::new(&self.sdk), url))
    }

    #[cfg(feature = "sns")]
    fn topic(&self, _name: &str, arn: &str) -> Result<Arc<dyn Sink>, Error> {
        let sink = foldstream_messaging::SnsSink::new(aws_sdk_sns::Client::new(&self.sdk), arn);
        // The size is stated for the publisher's topics. An effect's topic may have another.
        let published =
            ["EVENTS_TOPIC_ARN", "EVENTS_FIFO_TOPIC_ARN"].map(|name| self.config.get(name));
        Ok(Arc::new(match self.config.topic_max_bytes()? {
            Some(bytes) if published.iter().flatten().any(|topic| topic == arn) => {
                sink.with_max_message_bytes(bytes)
            }
            _ => sink,
        }))
    }

    #[cfg(not(feature = "sns"))]
    fn topic(&self, name: &str, _arn: &str) -> Result<Arc<dyn Sink>, Error> {
        Err(not_built(name, "sns"))
    }

    /// EventBridge reports events to a missing bus as sent, so the bus is looked up first.
    #[cfg(feature = "eventbridge")]
    async fn bus(&self, name: &str, bus: &str) -> Result<Arc<dyn Sink>, Error> {
        use foldstream_messaging::{Error as Check, EventBridgeSink};
        /// Lambda allows ten seconds for a start, and an unanswered question must not use them up.
        const CHECK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3);

        let sink = EventBridgeSink::new(
            aws_sdk_eventbridge::Client::new(&self.sdk),
            bus,
            self.config.event_source()?,
        );
        match tokio::time::timeout(CHECK_TIMEOUT, sink.check()).await {
            Ok(Ok(())) => {}
            Ok(Err(missing @ Check::Missing { .. })) => {
                return Err(Error::caused(
                    crate::ErrorKind::Configuration,
                    name,
                    missing,
                ));
            }
            Ok(Err(error)) => tracing::warn!(
                bus,
                cause = crate::error::describe(&error),
                "could not check that the bus exists"
            ),
            Err(_) => tracing::warn!(
                bus,
                cause = "no reply in time",
                "could not check that the bus exists"
            ),
        }
        Ok(Arc::new(sink))
    }

    #[cfg(not(feature = "eventbridge"))]
    async fn bus(&self, name: &str, _bus: &str) -> Result<Arc<dyn Sink>, Error> {
        Err(not_built(name, "eventbridge"))
    }
}

#[cfg(not(feature = "postgres"))]
async fn database(_: &Wiring, _url: String) -> Result<Arc<dyn EventLog>, Error> {
    Err(not_built("EVENTS_DATABASE_URL", "postgres"))
}

#[cfg(not(all(feature = "eventbridge", feature = "postgres", feature = "sns")))]
pub(crate) fn not_built(name: &str, feature: &str) -> Error {
    Error::configuration(format!(
        "{name} is set, but this program was built without the `{feature}` feature of foldstream-lambda, or of foldstream-app"
    ))
}
