//! The whole deployed system, in one process.

mod chaos;
mod clock;
mod databases;
mod functions;
mod http;
mod live;
mod resources;
mod rows;
mod watcher;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_lambda::{Config, Wiring, prepare};
use foldstream_log::EventLog;
use foldstream_messaging::EventFilter;
use foldstream_projection::{Application, Effect, Engine, Note};
use futures::TryStreamExt;
use serde_json::Value;

use crate::broker::arn;
use crate::error::{Doing, Error};
use crate::gateway::RESPONSE_PATH;
use crate::{Accepted, Hosting, QueuePoller, Services, StreamPoller, lock};
use clock::Clock;
pub use clock::LiveClock;
pub(crate) use databases::Databases;
pub use functions::Function;
use functions::Handlers;
pub use live::Live;
use resources::{EVENTS_TABLE, PROJECTOR_QUEUE, SUBSCRIBER_QUEUE};
pub use rows::Row;
pub use watcher::Happening;

/// The mappings' `BatchSize`.
const STREAM_BATCH: usize = 1_000;
const QUEUE_BATCH: usize = 100;
/// The filter of the mirror's mapping.
const ROWS_ONLY: &str = r#"{"dynamodb":{"Keys":{"sk":{"S":["row"]}}}}"#;
/// Each round handles all that there is, so only effects that append events for ever get this far.
const MAX_ROUNDS: usize = 1_000;

/// An application on the embedded services: the template's tables, topics, queues and mappings,
/// with the real handlers and SDK clients.
///
/// Functions run only inside [`run_until_quiet`](Self::run_until_quiet) and
/// [`invoke`](Self::invoke). An effect destination that is your own code really runs.
///
/// ```
/// use foldstream_local::Stack;
/// use foldstream_log::{Append, NewEvent};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let mut stack = Stack::start(foldstream_shop::application()).await?;
/// let scanned = NewEvent::new("parcel:scanned", r#"{"place":"York"}"#);
/// stack.log().append(Append::new("parcel-1", "parcel").event(scanned)).await?;
/// stack.run_until_quiet().await?;
///
/// assert_eq!(stack.envelopes()[0].json()["id"], "parcel-1:1");
/// let row = stack.rows().await?.remove(0);
/// assert_eq!(row.json.unwrap(), r#"{"parcelId":"parcel-1","place":"York"}"#);
/// # Ok(())
/// # }
/// ```
pub struct Stack {
    services: Services,
    variables: BTreeMap<String, String>,
    wiring: Wiring,
    engine: Engine,
    handlers: Handlers,
    databases: Databases,
    streams: Vec<(Function, StreamPoller)>,
    queues: Vec<(Function, QueuePoller)>,
    clock: Clock,
    handled: Arc<Mutex<Vec<Effect>>>,
}

impl Stack {
    /// Starts new services, creates the resources, and prepares the log as a deploy would.
    ///
    /// # Errors
    ///
    /// If the services cannot start, or the application is not valid.
    pub async fn start(application: Application) -> Result<Self, Error> {
        Self::start_on(application, &Hosting::default()).await
    }

    /// As [`start`](Self::start), on a given port, file or PostgreSQL database.
    ///
    /// # Errors
    ///
    /// As [`start`](Self::start), or if a database cannot be used.
    pub async fn start_on(application: Application, hosting: &Hosting) -> Result<Self, Error> {
        let stack = Self::create(hosting, application).await?;
        stack.prepare().await?;
        Ok(stack)
    }

    async fn prepare(&self) -> Result<(), Error> {
        let application = self.engine.application();
        prepare(application, &self.wiring)
            .await
            .doing("prepare the log")?;
        self.databases.prepare(application, &self.wiring).await
    }

    /// As [`start`](Self::start), but the log takes no events until [`Function::Setup`] has run.
    ///
    /// # Errors
    ///
    /// As [`start`](Self::start).
    pub async fn before_setup(application: Application) -> Result<Self, Error> {
        Self::create(&Hosting::default(), application).await
    }

    async fn create(hosting: &Hosting, application: Application) -> Result<Self, Error> {
        let step = "start the functions";
        let (services, databases) = (Services::start_on(hosting)?, hosting.databases.clone());
        let mut variables = resources::create(&services, &application, &databases).await?;
        databases.claim(&mut variables).await?;
        let (clock, handled) = (Clock::default(), Arc::new(Mutex::new(Vec::new())));
        let (time, seen) = (clock.clone(), Arc::clone(&handled));
        let application =
            application.watch_handlers(move |effect| lock(&seen).push(effect.clone()));
        let wiring = Wiring::new(Config::from_pairs(variables.clone()), services.sdk_config())
            .with_clock(move || time.now());
        let events_only = EventFilter::default().pattern().doing(step)?;
        let mapping = |function| {
            let poller = StreamPoller::new(&services, EVENTS_TABLE)?.filter(&events_only)?;
            Ok::<_, Error>((function, poller.batch_size(STREAM_BATCH).bisect()))
        };
        let queue = |name| QueuePoller::new(&services, name).batch_size(QUEUE_BATCH);
        let (mut streams, mut queues) = (Vec::new(), Vec::new());
        match databases.log {
            None => streams.extend([mapping(Function::Publisher)?, mapping(Function::Projector)?]),
            Some(_) => queues.push((Function::Projector, queue(PROJECTOR_QUEUE))),
        }
        queues.push((Function::Subscriber, queue(SUBSCRIBER_QUEUE)));
        if databases.mirror.is_some() {
            let rows = resources::follow_views(&services)
                .await?
                .filter(ROWS_ONLY)?;
            streams.push((Function::Mirror, rows.batch_size(STREAM_BATCH).bisect()));
        }
        Ok(Self {
            streams,
            queues,
            handlers: Handlers::new(&application, &wiring, &databases)
                .await
                .doing(step)?,
            databases,
            engine: wiring.engine(application).await.doing(step)?,
            services,
            variables,
            wiring,
            clock,
            handled,
        })
    }

    /// The services underneath, for counting requests and injecting faults.
    pub fn services(&self) -> &Services {
        &self.services
    }

    /// The event log.
    pub fn log(&self) -> &dyn EventLog {
        &**self.engine.log()
    }

    /// An engine on the stack's tables, for reading, catching up and repair.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The variables that point a function or a command in another process at this stack.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let aws = self.services.variables().into_iter();
        let aws = aws.map(|(name, value)| (name.to_owned(), value));
        aws.chain(self.variables.clone()).collect()
    }

    /// Moves the stack's clock forward: that of its functions, and the one that stamps its events.
    /// Timers that this makes due fire in the next [run](Self::run_until_quiet).
    pub fn advance_clock(&self, by: Duration) {
        self.clock.lead_by(self.clock.lead().saturating_add(by));
    }

    /// Calls one function once, and returns its response.
    ///
    /// `setup` answers the embedded services, whatever `ResponseURL` the payload names. `relay` ends
    /// as soon as nothing is due.
    ///
    /// # Errors
    ///
    /// If the invocation fails.
    pub async fn invoke(&self, function: Function, payload: &str) -> Result<Value, Error> {
        if function != Function::Setup {
            return self.handlers.call(function, payload).await;
        }
        let mut request: Value = serde_json::from_str(payload).doing("read the request")?;
        if let Some(url) = request.get_mut("ResponseURL") {
            *url = format!("{}{RESPONSE_PATH}", self.services.endpoint()).into();
        }
        if let Some(stack) = request.get_mut("StackId")
            && (self.databases.log.is_some() || self.databases.mirror.is_some())
        {
            *stack = databases::OWNER.into();
        }
        self.handlers.call(function, &request.to_string()).await
    }

    /// Runs the mappings and the sweep until they find nothing to do. Timers, effects and parked
    /// streams whose time lies in the future are not waited for.
    ///
    /// # Errors
    ///
    /// If a function keeps failing, so that its shard is blocked. Nothing is lost, and a later
    /// call carries on.
    pub async fn run_until_quiet(&mut self) -> Result<(), Error> {
        for _ in 0..MAX_ROUNDS {
            let handlers = &self.handlers;
            let call = async |function, event: Value| {
                let response = handlers.call(function, &event.to_string()).await;
                response.map_err(|error| error.cause())
            };
            let swept = handlers.call(Function::Outbox, "{}").await?;
            let mut busy = swept["effectsSent"] != 0 || swept.get("timersFired").is_some();
            if self.databases.log.is_some() {
                busy |= handlers.call(Function::Relay, "{}").await?["finished"] != 0;
            }
            for (function, poller) in &mut self.streams {
                let drained = poller
                    .drain(async |event| call(*function, event).await)
                    .await;
                busy |= !drained
                    .doing(&format!("feed {}", function.name()))?
                    .is_empty();
            }
            let mut invocations = Vec::new();
            for (function, poller) in &mut self.queues {
                invocations.extend(
                    poller
                        .drain(async |event| call(*function, event).await)
                        .await?,
                );
            }
            if invocations
                .iter()
                .any(|invocation| !invocation.unfinished.is_empty())
            {
                self.services.advance(resources::SUBSCRIBER_VISIBILITY);
            }
            if !busy && invocations.is_empty() {
                return Ok(());
            }
        }
        Err(Error::new("run until quiet", "new work keeps arriving"))
    }

    /// What the standard topic has accepted.
    pub fn envelopes(&self) -> Vec<Accepted> {
        self.services.accepted(&arn("sns", resources::TOPIC))
    }

    /// What the FIFO topic has accepted, in order.
    pub fn ordered_envelopes(&self) -> Vec<Accepted> {
        self.services.accepted(&arn("sns", resources::FIFO_TOPIC))
    }

    /// What each of the application's AWS destinations has accepted, with the destination's name.
    pub fn effects(&self) -> Vec<(String, Accepted)> {
        let mut effects = Vec::new();
        for (name, place) in self.destinations() {
            let accepted = self.services.accepted(place).into_iter();
            effects.extend(accepted.map(|message| (name.to_owned(), message)));
        }
        effects
    }

    /// The effects that the application's handlers and processes have done, in that order.
    pub fn handled(&self) -> Vec<Effect> {
        lock(&self.handled).clone()
    }

    /// The name of each AWS destination, with its URL, ARN or bus.
    fn destinations(&self) -> impl Iterator<Item = (&str, &str)> {
        let destinations = self.engine.application().destinations();
        destinations.filter_map(|(name, destination)| {
            let variable = resources::variable_of(destination.address()?).ok()?;
            Some((name, self.variables.get(variable)?.as_str()))
        })
    }

    /// The records that the functions dead-lettered, and then the messages that the subscriber
    /// or a queue-fed projector failed too often.
    pub fn dead_letters(&self) -> Vec<Accepted> {
        let queues = [resources::DEAD_LETTERS, resources::SUBSCRIBER_DEAD_LETTERS];
        queues.map(|queue| self.services.accepted(queue)).concat()
    }

    /// The views table's rows and tombstones, by projection and key.
    ///
    /// # Errors
    ///
    /// If an injected fault stops the read.
    pub async fn rows(&self) -> Result<Vec<Row>, Error> {
        rows::scan(&self.services.dynamodb()).await
    }

    /// The notes of the parked streams, by consumer and stream.
    ///
    /// # Errors
    ///
    /// If an injected fault stops the read.
    pub async fn parked(&self) -> Result<Vec<Note>, Error> {
        let notes = self.engine.notes().try_collect::<Vec<_>>().await;
        let mut notes = notes.doing("list the parked streams")?;
        notes.sort_by(|a, b| (&a.consumer, &a.stream).cmp(&(&b.consumer, &b.stream)));
        Ok(notes)
    }
}
