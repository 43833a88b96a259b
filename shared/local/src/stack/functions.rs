use std::sync::Arc;
use std::time::Duration;

use foldstream_lambda::{Api, Backfill, Outbox, Projector, Publisher, Setup, Wiring};
use foldstream_projection::{Application, Feed};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::error::{Doing, Error};

/// The template's `Timeout`.
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

/// One of the stack's Lambda functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Function {
    /// Sends the log's events to the topics.
    Publisher,
    /// Folds events from the log's stream into rows, and sends their effects.
    Projector,
    /// Folds envelopes from a queue into rows.
    Subscriber,
    /// Sends the effects that are left, fires timers, and retries parked streams.
    Outbox,
    /// Prepares the log.
    Setup,
    /// Catches a projection up, one call of the state machine at a time.
    Backfill,
    /// Takes commands and serves rows over HTTP.
    Api,
}

impl Function {
    /// Every function.
    pub const ALL: &[Self] = &[
        Self::Publisher,
        Self::Projector,
        Self::Subscriber,
        Self::Outbox,
        Self::Setup,
        Self::Backfill,
        Self::Api,
    ];

    /// The name of its binary.
    pub fn name(self) -> &'static str {
        match self {
            Self::Publisher => "publisher",
            Self::Projector => "projector",
            Self::Subscriber => "subscriber",
            Self::Outbox => "outbox",
            Self::Setup => "setup",
            Self::Backfill => "backfill",
            Self::Api => "api",
        }
    }

    /// The function with this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|function| function.name() == name)
    }
}

/// The handlers that the deployed binaries run.
pub(super) struct Handlers {
    publisher: Publisher,
    projector: Projector,
    subscriber: Projector,
    outbox: Outbox,
    setup: Setup,
    backfill: Backfill,
    pub api: Arc<Api>,
}

impl Handlers {
    pub async fn new(
        application: &Application,
        wiring: &Wiring,
    ) -> Result<Self, foldstream_lambda::Error> {
        Ok(Self {
            publisher: Publisher::new(application.clone(), wiring).await?,
            projector: Projector::new(application.clone(), Feed::Projector, wiring).await?,
            subscriber: Projector::new(application.clone(), Feed::Subscriber, wiring).await?,
            outbox: Outbox::new(application.clone(), wiring).await?,
            setup: Setup::new(application.clone(), wiring),
            backfill: Backfill::new(application.clone(), wiring).await?,
            api: Arc::new(Api::new(application.clone(), wiring).await?),
        })
    }

    pub async fn call(&self, function: Function, payload: &str) -> Result<Value, Error> {
        let end = Instant::now() + TIMEOUT;
        let response = match function {
            Function::Publisher => self.publisher.handle(payload, end).await.map(|r| json!(r)),
            Function::Projector => self.projector.handle(payload, end).await.map(|r| json!(r)),
            Function::Subscriber => self.subscriber.handle(payload, end).await.map(|r| json!(r)),
            Function::Outbox => self.outbox.handle(payload, end).await.map(|r| json!(r)),
            Function::Setup => self.setup.handle(payload, end).await,
            Function::Backfill => self.backfill.handle(payload, end).await,
            Function::Api => self.api.handle(payload, end).await,
        };
        response.doing(&format!("run {}", function.name()))
    }
}
