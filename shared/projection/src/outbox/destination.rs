//! Effects, and where they go.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use foldstream_log::Metadata;
use foldstream_log::failure::{describe, describe_json};
use foldstream_messaging::{Message, Outcome, Sink};
use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use super::post::Post;
use crate::definition::Vocabulary;
use crate::{BoxError, Engine, RowId, Surroundings, user_code};

/// The `detail-type` of an effect on an EventBridge bus.
const DETAIL_TYPE: &str = "foldstream.effect";

/// Something to be done outside, because an event changed a row.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Effect {
    /// The same at every delivery, and for no other effect: the key to deduplicate on.
    pub id: String,
    /// The row that changed.
    pub row: RowId,
    /// Its place among the row's effects, from 1.
    pub position: i64,
    /// The id of the event that caused it, or that set its timer. `timer:NAME` if a backfill gave the
    /// timer to a row that had all its events already.
    pub event_id: String,
    /// That event's W3C trace context, if it had one.
    pub traceparent: Option<String>,
    /// The name of its timer, if one fired it.
    pub timer: Option<String>,
    /// The JSON of [`metadata`](Self::metadata), kept only for destinations that may append.
    pub(crate) carried: Option<String>,
    /// The name of its destination.
    pub destination: String,
    /// Its JSON.
    pub body: String,
    /// When it was stored.
    pub stored: Timestamp,
}

impl Effect {
    /// Decodes the body.
    ///
    /// # Errors
    ///
    /// If the body is not a `T`.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        serde_json::from_str(&self.body)
    }

    /// Metadata for the events that it leads to, as [`Metadata::caused_by`] gives it. A timer begins a
    /// new chain, with no trace.
    pub fn metadata(&self) -> Metadata {
        let carried = self
            .carried
            .as_deref()
            .and_then(|it| Metadata::from_json(it).ok());
        carried.unwrap_or_else(|| {
            let mut metadata = Metadata::default();
            metadata.causation_id = Some(self.event_id.clone());
            metadata.trace = self
                .traceparent
                .clone()
                .map(|it| [("traceparent".to_owned(), it)].into());
            metadata
        })
    }

    fn message(&self, address: &Address) -> Message {
        let body = match address {
            // A bus has no message attributes, so what they would carry goes around the body.
            Address::Bus(_) => format!(
                r#"{{"effectId":"{}","position":{},"eventId":{},"effect":{}}}"#,
                self.id,
                self.position,
                serde_json::Value::from(self.event_id.as_str()),
                self.body
            ),
            Address::Queue(_) | Address::Topic(_) => self.body.clone(),
        };
        // The group leaves out the version, so that a row's effects share one across a cut-over.
        Message::new(body)
            .attribute("effectId", &self.id)
            .attribute("position", self.position.to_string())
            .attribute("eventId", &self.event_id)
            .attribute("traceparent", self.traceparent.clone().unwrap_or_default())
            .attribute("timer", self.timer.clone().unwrap_or_default())
            .group(format!("{}#{}", self.row.projection, self.row.key))
            .deduplication_id(&self.id)
            .detail_type(DETAIL_TYPE)
    }
}

/// A handler's answer to an effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// It is done.
    Done,
    /// Try again later, for this reason. The row's later effects wait.
    Retry(String),
    /// It can never be done, for this reason: park it for an operator. The row's later effects wait.
    Never(String),
}

/// An AWS destination, by the name of the variable that says where it is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// The variable holds an SQS queue's URL.
    Queue(String),
    /// The variable holds an SNS topic's ARN.
    Topic(String),
    /// The variable holds an EventBridge bus's name.
    Bus(String),
}

/// How a destination has dealt with an effect.
pub(crate) enum Reply {
    Answer(Answer),
    /// It is done, because its command was rejected.
    Rejected,
}

type Handler = dyn Fn(Effect, &Engine) -> BoxFuture<'static, Reply> + Send + Sync;

#[derive(Clone, Copy)]
pub(crate) enum HandlerKind {
    /// It gets only the effect, and so may go by the process's environment.
    Plain,
    Surrounded,
    /// With the events that it appends.
    Process(Vocabulary),
}

/// Where effects go.
///
/// ```
/// # use foldstream_projection::declare::*;
/// let print = Destination::handler(4, |effect: Effect| async move {
///     match effect.decode::<String>() {
///         Ok(text) => {
///             println!("{}: {text}", effect.id);
///             Answer::Done
///         }
///         Err(_) => Answer::Never("it is not text".into()),
///     }
/// });
/// let application = Application::new().destination("print", print);
/// assert_eq!(application.destinations().count(), 1);
/// ```
#[derive(Clone)]
pub struct Destination(Route);

#[derive(Clone)]
enum Route {
    Aws(Address, Option<Arc<dyn Sink>>),
    Handler {
        call: Arc<Handler>,
        kind: HandlerKind,
        /// This engine leaves its effects to another.
        is_withheld: bool,
        /// The places for calls that are free, of `concurrency` in all.
        places: Arc<Semaphore>,
        concurrency: usize,
    },
}

impl Destination {
    /// The SQS queue whose URL is in this variable. Only a FIFO queue keeps a row's effects in order.
    pub fn queue(variable: impl Into<String>) -> Self {
        Self(Route::Aws(Address::Queue(variable.into()), None))
    }

    /// The SNS topic whose ARN is in this variable.
    pub fn topic(variable: impl Into<String>) -> Self {
        Self(Route::Aws(Address::Topic(variable.into()), None))
    }

    /// The EventBridge bus whose name is in this variable. The detail is
    /// `{"effectId","position","eventId","effect"}`, and its type `foldstream.effect`.
    pub fn bus(variable: impl Into<String>) -> Self {
        Self(Route::Aws(Address::Bus(variable.into()), None))
    }

    /// Your own code, of which each process runs at most `concurrency` calls at once (at least one).
    ///
    /// It gets every effect at least once, so it must be idempotent on [`Effect::id`]. A call that
    /// panics, or outlasts [`Settings::send_timeout`](crate::Settings::send_timeout), is tried again.
    ///
    /// A command that is given `--stack` does not run it, and leaves its effects to the `outbox`
    /// function. One that needs the log, rows or settings is better off with [`handler_with`](Self::handler_with).
    pub fn handler<F>(
        concurrency: usize,
        handler: impl Fn(Effect) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let call = move |effect, _: &Engine| handler(effect).map(Reply::Answer).boxed();
        Self::own_code(concurrency, HandlerKind::Plain, Arc::new(call))
    }

    /// As [`handler`](Self::handler), for code that is also given the stack's log, rows and settings.
    /// An error is a reason to try again.
    pub fn handler_with<F>(
        concurrency: usize,
        handler: impl Fn(Effect, Surroundings) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Answer, BoxError>> + Send + 'static,
    {
        let reply = |result: Result<Answer, BoxError>| {
            // The reason is logged, and serde quotes the values that it refuses.
            let reason = |error: BoxError| {
                error
                    .downcast_ref()
                    .map_or_else(|| describe(&*error), describe_json)
            };
            Reply::Answer(result.unwrap_or_else(|error| Answer::Retry(reason(error))))
        };
        let call = move |effect, engine: &Engine| {
            handler(effect, engine.surroundings()).map(reply).boxed()
        };
        Self::own_code(concurrency, HandlerKind::Surrounded, Arc::new(call))
    }

    pub(crate) fn own_code(concurrency: usize, kind: HandlerKind, call: Arc<Handler>) -> Self {
        let concurrency = concurrency.clamp(1, Semaphore::MAX_PERMITS);
        let places = Arc::new(Semaphore::new(concurrency));
        Self(Route::Handler {
            call,
            kind,
            is_withheld: false,
            places,
            concurrency,
        })
    }

    pub(crate) fn handler_kind(&self) -> Option<HandlerKind> {
        match self.0 {
            Route::Handler { kind, .. } => Some(kind),
            Route::Aws(..) => None,
        }
    }

    /// Whether it is a process, or a [handler that is given](Self::handler_with) the log, rows and settings.
    pub fn is_given_surroundings(&self) -> bool {
        matches!(
            self.handler_kind(),
            Some(HandlerKind::Surrounded | HandlerKind::Process(_))
        )
    }

    pub(crate) fn withhold(&mut self) {
        if let Route::Handler { is_withheld, .. } = &mut self.0 {
            *is_withheld = true;
        }
    }

    /// Where it is on AWS; `None` for a handler.
    pub fn address(&self) -> Option<&Address> {
        match &self.0 {
            Route::Aws(address, _) => Some(address),
            Route::Handler { .. } => None,
        }
    }

    /// Gives an AWS destination its sink; false for a handler.
    pub(crate) fn connect(&mut self, sink: Arc<dyn Sink>) -> bool {
        match &mut self.0 {
            Route::Aws(_, connected) => *connected = Some(sink),
            Route::Handler { .. } => return false,
        }
        true
    }

    pub(crate) fn is_connected(&self) -> bool {
        !matches!(
            self.0,
            Route::Aws(_, None)
                | Route::Handler {
                    is_withheld: true,
                    ..
                }
        )
    }

    /// The most calls at once, if it has a cap.
    pub(crate) fn concurrency(&self) -> Option<usize> {
        match self.0 {
            Route::Handler { concurrency, .. } => Some(concurrency),
            Route::Aws(..) => None,
        }
    }

    /// Waits for room under the concurrency cap.
    pub(crate) async fn place(&self) -> Option<SemaphorePermit<'_>> {
        match &self.0 {
            Route::Handler { places, .. } => places.acquire().await.ok(),
            Route::Aws(..) => None,
        }
    }

    pub(super) async fn send(
        &self,
        engine: &Engine,
        effect: &Effect,
        post: &Post,
        deadline: Instant,
    ) -> Reply {
        Reply::Answer(match &self.0 {
            Route::Aws(_, None) => Answer::Retry(format!(
                "destination {:?} is not connected",
                effect.destination
            )),
            Route::Aws(address, Some(sink)) => {
                match post
                    .send(&effect.destination, sink, effect.message(address), deadline)
                    .await
                {
                    Some(Outcome::Sent) => Answer::Done,
                    Some(Outcome::Never(reason)) => Answer::Never(reason),
                    Some(Outcome::Retry(reason)) => Answer::Retry(reason),
                    None => Answer::Retry("the destination gave no answer".to_owned()),
                }
            }
            Route::Handler { call, .. } => {
                let call = AssertUnwindSafe(async { call(effect.clone(), engine).await });
                match call.catch_unwind().await {
                    Ok(reply) => return reply,
                    Err(panic) => {
                        Answer::Retry(format!("the handler {}", user_code::panicked(&*panic)))
                    }
                }
            }
        })
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address() {
            Some(address) => address.fmt(f),
            None => f.write_str("Handler"),
        }
    }
}
