use std::sync::Arc;
use std::time::Duration;

use foldstream_lambda::{
    Api, Backfill, Mirror, Outbox, Projector, Publisher, Relay, Relayed, Setup, Wiring,
};
use foldstream_projection::{Application, Feed};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Databases;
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
    /// Publishes a log in PostgreSQL. It needs [`Hosting::database`](crate::Hosting::database).
    Relay,
    /// Copies rows to PostgreSQL. It needs [`Hosting::mirror`](crate::Hosting::mirror).
    Mirror,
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
        Self::Relay,
        Self::Mirror,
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
            Self::Relay => "relay",
            Self::Mirror => "mirror",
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
    relay: Option<Relay>,
    mirror: Option<Mirror>,
}

impl Handlers {
    pub async fn new(
        application: &Application,
        wiring: &Wiring,
        databases: &Databases,
    ) -> Result<Self, foldstream_lambda::Error> {
        Ok(Self {
            publisher: Publisher::new(application.clone(), wiring).await?,
            projector: Projector::new(application.clone(), Feed::Projector, wiring).await?,
            subscriber: Projector::new(application.clone(), Feed::Subscriber, wiring).await?,
            outbox: Outbox::new(application.clone(), wiring).await?,
            setup: Setup::new(application.clone(), wiring),
            backfill: Backfill::new(application.clone(), wiring).await?,
            api: Arc::new(Api::new(application.clone(), wiring).await?),
            relay: match databases.log {
                Some(_) => Some(Relay::new(application.clone(), wiring).await?),
                None => None,
            },
            mirror: match databases.mirror {
                Some(_) => Some(Mirror::new(application.clone(), wiring).await?),
                None => None,
            },
        })
    }

    pub async fn call(&self, function: Function, payload: &str) -> Result<Value, Error> {
        let (end, step) = (
            Instant::now() + TIMEOUT,
            &format!("run {}", function.name()),
        );
        let unhosted = || Error::new(step, "the stack was given no database for it");
        let response = match function {
            Function::Publisher => self.publisher.handle(payload, end).await.map(|r| json!(r)),
            Function::Projector => self.projector.handle(payload, end).await.map(|r| json!(r)),
            Function::Subscriber => self.subscriber.handle(payload, end).await.map(|r| json!(r)),
            Function::Outbox => self.outbox.handle(payload, end).await.map(|r| json!(r)),
            Function::Setup => self.setup.handle(payload, end).await,
            Function::Backfill => self.backfill.handle(payload, end).await,
            Function::Api => self.api.handle(payload, end).await,
            Function::Relay => {
                relay_what_is_due(self.relay.as_ref().ok_or_else(unhosted)?, payload, end).await
            }
            Function::Mirror => {
                let mirror = self.mirror.as_ref().ok_or_else(unhosted)?;
                mirror.handle(payload, end).await.map(|r| json!(r))
            }
        };
        response.doing(step)
    }
}

/// A deployed relay waits for more until its time is up, which would hold up the other functions.
async fn relay_what_is_due(
    relay: &Relay,
    payload: &str,
    end: Instant,
) -> Result<Value, foldstream_lambda::Error> {
    // With no time left, this only checks the payload.
    let mut all: Relayed = relay.handle(payload, Instant::now()).await?;
    loop {
        let done = relay.relay_once(end).await?;
        all.finished += done.finished;
        all.postponed += done.postponed;
        if done.finished == 0 {
            return Ok(json!(all));
        }
    }
}
