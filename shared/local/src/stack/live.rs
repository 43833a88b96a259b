//! A stack that keeps running, and says what happens on it.

use std::time::Duration;

use aws_sdk_dynamodb::types::{
    AttributeDefinition, AttributeValue, BillingMode, KeySchemaElement, KeyType,
    ScalarAttributeType,
};
use foldstream_projection::Application;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::chaos::{Chaos, Fate};
use super::http::Listener;
use super::resources::{self, has_table};
use super::watcher::{Watcher, event_in};
use super::{Function, Happening, LiveClock, Stack};
use crate::error::{Doing, Error};
use crate::request::list;
use crate::{Hosting, Services};

/// Short enough to look immediate.
const IDLE_PAUSE: Duration = Duration::from_millis(50);
/// Keeps a function that always fails from filling the screen.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);
/// The template's minute is too long to wait after fixing a projection.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// Its one item says how far the log's stream had been delivered, for the next run on the file.
const BOOKMARK_TABLE: &str = "bookmark";

/// A [`Stack`] whose mappings and sweep run for as long as you ask it what happens.
///
/// ```
/// use foldstream_local::{Happening, Hosting, Live};
/// use foldstream_log::{Append, NewEvent};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let mut live = Live::start(foldstream_shop::application(), &Hosting::default()).await?;
/// let scanned = NewEvent::new("parcel:scanned", r#"{"place":"York"}"#);
/// live.stack().log().append(Append::new("parcel-1", "parcel").event(scanned)).await?;
///
/// let happenings = live.advance().await?;
/// assert!(happenings.iter().any(|it| matches!(it, Happening::Row(_))));
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct Live {
    stack: Stack,
    watcher: Watcher,
    feeds: Vec<Feed>,
    left_out: Vec<Function>,
    next_sweep: Instant,
    bookmark: Option<String>,
    clock: LiveClock,
    api: Option<Listener>,
}

/// One function's mapping.
struct Feed {
    function: Function,
    chaos: Option<Chaos>,
    paused_until: Instant,
}

impl Live {
    /// Starts the stack. On a file that has been used before, it first delivers whatever the last
    /// run had not finished.
    ///
    /// # Errors
    ///
    /// If the services cannot start, or the application is not valid.
    pub async fn start(application: Application, hosting: &Hosting) -> Result<Self, Error> {
        let mut stack = Stack::create(hosting, application).await?;
        for table in [BOOKMARK_TABLE, LiveClock::TABLE] {
            ensure_table(stack.services(), table).await?;
        }
        let clock = LiveClock::new(stack.services().dynamodb());
        stack.clock.lead_by(clock.lead().await?);
        stack.prepare().await?;
        let bookmark = read_bookmark(stack.services()).await?;
        stack
            .variables
            .insert(LiveClock::VARIABLE.into(), "true".into());
        if let Some(bookmark) = &bookmark {
            // The mirror's stream is another, and the mirror has just been loaded.
            for (_, poller) in stack
                .streams
                .iter_mut()
                .filter(|(it, _)| *it != Function::Mirror)
            {
                poller.position().clone_from(bookmark);
            }
        }
        let relay = stack.databases.log.as_ref().map(|_| Function::Relay);
        let feeds = relay
            .into_iter()
            .chain(stack.streams.iter().map(|(it, _)| *it));
        let feeds = feeds.chain(stack.queues.iter().map(|(it, _)| *it));
        let feeds = Vec::from_iter(feeds.map(|function| Feed {
            function,
            chaos: None,
            paused_until: Instant::now(),
        }));
        Ok(Self {
            watcher: Watcher::start(&stack).await?,
            stack,
            feeds,
            left_out: Vec::new(),
            next_sweep: Instant::now(),
            bookmark,
            clock,
            api: None,
        })
    }

    /// Serves the `api` function on this port of 127.0.0.1, or on a free one for 0, with no
    /// authentication. Its URL becomes the variable `API_URL`.
    ///
    /// # Errors
    ///
    /// If the port is taken.
    pub async fn serve_api(mut self, port: u16) -> Result<Self, Error> {
        let api = Listener::start(self.stack.handlers.api.clone(), port).await?;
        self.stack
            .variables
            .insert("API_URL".into(), api.url.clone());
        self.api = Some(api);
        Ok(self)
    }

    /// Delivers records in random order and small batches, repeats some, and fails some invocations.
    pub fn chaos(mut self, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        for feed in &mut self.feeds {
            feed.chaos = Some(Chaos::new(random.fork()));
        }
        self
    }

    /// Does not run this function, so that another process can play it.
    pub fn without(mut self, function: Function) -> Self {
        self.left_out.push(function);
        self
    }

    /// The stack, for its log, variables and services.
    pub fn stack(&self) -> &Stack {
        &self.stack
    }

    /// Runs the functions until something has happened, and returns it.
    ///
    /// # Errors
    ///
    /// If one of the stack's tables or queues has been deleted. A function's failure is a
    /// [`Happening`].
    pub async fn advance(&mut self) -> Result<Vec<Happening>, Error> {
        loop {
            let (found, busy) = self.round().await?;
            if !found.is_empty() {
                return Ok(found);
            }
            if !busy {
                tokio::time::sleep(IDLE_PAUSE).await;
            }
        }
    }

    /// At most one invocation of each function. Also says whether any has more to do.
    async fn round(&mut self) -> Result<(Vec<Happening>, bool), Error> {
        let mut found = self.watcher.appended()?;
        let position = self.watcher.log.position().clone();
        if self.stack.clock.lead_by(self.clock.lead().await?) {
            found.push(Happening::Clock(self.stack.clock.now()));
            self.next_sweep = Instant::now();
        }
        let (mut deliveries, mut busy, mut behind) = (Vec::new(), false, false);
        for feed in &mut self.feeds {
            if self.left_out.contains(&feed.function) || Instant::now() < feed.paused_until {
                behind = true;
            } else {
                busy |= feed.deliver(&mut self.stack, &mut deliveries).await?;
            }
        }
        if Instant::now() >= self.next_sweep && !self.left_out.contains(&Function::Outbox) {
            if let Err(error) = self.stack.invoke(Function::Outbox, "{}").await {
                deliveries.push(Happening::Failed(Function::Outbox, error.cause()));
            }
            self.next_sweep = Instant::now() + SWEEP_INTERVAL;
        }
        // Causes before their results: the mappings may have met events that came meanwhile.
        found.extend(self.watcher.appended()?);
        found.extend(deliveries);
        found.extend(self.watcher.results(&self.stack)?);

        let services = self.stack.services();
        let moved = !busy && !behind && self.bookmark.as_ref() != Some(&position);
        // Queues are not in the file, so what waits in one has to be published again.
        let mut queues = resources::queues(&self.stack.databases).iter();
        if moved && queues.all(|it| services.queued(it).is_empty()) {
            write_bookmark(services, &position).await?;
            self.bookmark = Some(position);
        }
        Ok((found, busy))
    }
}

impl Feed {
    /// Makes one invocation, if there is anything to deliver.
    async fn deliver(
        &mut self,
        stack: &mut Stack,
        found: &mut Vec<Happening>,
    ) -> Result<bool, Error> {
        let (function, handlers) = (self.function, &stack.handlers);
        let call = async |event: Value| {
            let response = handlers.call(function, &event.to_string()).await;
            response.map_err(|error| error.cause())
        };
        if function == Function::Relay {
            let response = call(json!({})).await;
            let is_busy = response.as_ref().is_ok_and(|it| it["finished"] != 0);
            self.pause_after(failure(response), found);
            return Ok(is_busy);
        }
        let stream = stack.streams.iter_mut().find(|(fed, _)| *fed == function);
        let queue = stack.queues.iter_mut().find(|(fed, _)| *fed == function);
        let wanted = self.chaos.as_ref().is_none_or(Chaos::has_room);
        let receive = async |event: Value| match &mut self.chaos {
            Some(chaos) => {
                chaos.hold(list(&event["Records"]).iter().cloned());
                Ok(Value::Null)
            }
            None => call(event).await,
        };
        let polled = match (stream, queue) {
            (Some((_, poller)), _) if wanted => poller.poll(receive).await?,
            (_, Some((_, poller))) if wanted => poller.poll(receive).await?,
            _ => None,
        };
        let failure = match (&mut self.chaos, polled) {
            (None, None) => return Ok(false),
            (None, Some(invocation)) => failure(invocation.response),
            (Some(chaos), _) => {
                let Some((batch, fate)) = chaos.deal() else {
                    return Ok(false);
                };
                let events = batch
                    .iter()
                    .filter_map(event_in)
                    .map(|event| event.id)
                    .collect();
                let failed = fate != Fate::Runs;
                found.push(Happening::Chaos {
                    function,
                    events,
                    failed,
                });
                let failure = match fate {
                    Fate::NeverStarts => None,
                    _ => failure(call(json!({"Records": batch})).await),
                };
                if failed || failure.is_some() {
                    chaos.hold(batch);
                }
                failure
            }
        };
        self.pause_after(failure, found);
        Ok(true)
    }

    fn pause_after(&mut self, failure: Option<String>, found: &mut Vec<Happening>) {
        if let Some(reason) = failure {
            found.push(Happening::Failed(self.function, reason));
            self.paused_until = Instant::now() + FAILURE_PAUSE;
        }
    }
}

fn failure(response: Result<Value, String>) -> Option<String> {
    match response {
        Ok(response) if list(&response["batchItemFailures"]).is_empty() => None,
        Ok(_) => Some("it handed records back".into()),
        Err(reason) => Some(reason),
    }
}

async fn ensure_table(services: &Services, name: &str) -> Result<(), Error> {
    let (step, client) = (&format!("create the table {name}"), services.dynamodb());
    if !has_table(services, name) {
        let key = KeySchemaElement::builder().attribute_name("pk");
        let kind = AttributeDefinition::builder().attribute_name("pk");
        let create = client
            .create_table()
            .table_name(name)
            .billing_mode(BillingMode::PayPerRequest)
            .key_schema(key.key_type(KeyType::Hash).build().doing(step)?)
            .attribute_definitions(
                kind.attribute_type(ScalarAttributeType::S)
                    .build()
                    .doing(step)?,
            );
        create.send().await.doing(step)?;
    }
    Ok(())
}

async fn read_bookmark(services: &Services) -> Result<Option<String>, Error> {
    let (step, client) = ("find where the last run stopped", services.dynamodb());
    let scan = client
        .scan()
        .table_name(BOOKMARK_TABLE)
        .send()
        .await
        .doing(step)?;
    let position = scan
        .items()
        .first()
        .and_then(|item| item.get("position")?.as_s().ok());
    Ok(position.cloned())
}

async fn write_bookmark(services: &Services, position: &str) -> Result<(), Error> {
    let put = services
        .dynamodb()
        .put_item()
        .table_name(BOOKMARK_TABLE)
        .item("pk", AttributeValue::S("stream".into()))
        .item("position", AttributeValue::S(position.into()));
    put.send()
        .await
        .map(drop)
        .doing("record how far the stream is delivered")
}
