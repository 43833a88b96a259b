//! foldstream's Lambda functions: triggers in, batch responses out.
//!
//! A function's `main` is one call into `run`. Underneath, each function is a value that is built
//! from an application and a `Wiring`, and whose `handle` takes a JSON payload and a deadline, so
//! tests call it directly.
//!
//! | Function | Does |
//! | --- | --- |
//! | `Publisher` | sends events to SNS, SQS and EventBridge |
//! | `Projector` | folds events into rows; runs as `projector` and as `subscriber` |
//! | `Subscriber` | calls an application's own `Handler` |
//! | `Outbox` | sends left-over effects, fires timers and retries parked streams |
//! | `Api` | takes commands and serves rows over HTTP |
//! | `Backfill` | catches a projection up, for the state machine |
//! | `Relay` | publishes a PostgreSQL log |
//! | `Mirror` | copies rows to PostgreSQL |
//! | `Setup` | prepares the log, as a CloudFormation custom resource |
//!
//! | Feature | Adds |
//! | --- | --- |
//! | none | [`trigger`] and [`Config`], without the AWS SDK |
//! | `runtime` | the functions, with DynamoDB and SQS |
//! | `sns`, `eventbridge` | `runtime`, and those destinations |
//! | `postgres` | `runtime`, a log in PostgreSQL, the relay and the mirror |

mod config;
#[cfg(feature = "postgres")]
mod database;
mod error;
#[cfg(feature = "handlers")]
mod tenancy;
pub mod trigger;

#[cfg(feature = "runtime")]
mod api;
#[cfg(feature = "handlers")]
mod backfill;
#[cfg(feature = "handlers")]
mod budget;
#[cfg(feature = "handlers")]
mod dead_letters;
#[cfg(feature = "handlers")]
mod invocation;
#[cfg(feature = "runtime")]
mod logging;
#[cfg(feature = "handlers")]
mod metrics;
#[cfg(feature = "postgres")]
mod mirror;
#[cfg(feature = "handlers")]
mod outbox;
#[cfg(feature = "handlers")]
mod projector;
#[cfg(feature = "handlers")]
mod publisher;
#[cfg(feature = "postgres")]
mod relay;
#[cfg(feature = "runtime")]
pub mod run;
#[cfg(feature = "runtime")]
mod sdk;
#[cfg(feature = "runtime")]
mod setup;
#[cfg(feature = "runtime")]
mod subscriber;
#[cfg(feature = "handlers")]
mod survey;
#[cfg(feature = "runtime")]
mod wiring;

pub use config::{Config, LogLocation, Target};
pub use error::{BoxError, Error, ErrorKind};
pub use trigger::BatchResponse;

#[cfg(feature = "runtime")]
pub use self::{
    api::Api,
    sdk::sdk_loader,
    setup::{Prepared, Setup, prepare},
    subscriber::{Handler, Permanent, Subscriber},
    wiring::Wiring,
};
#[cfg(feature = "handlers")]
pub use self::{
    backfill::Backfill,
    outbox::{Outbox, Swept},
    projector::Projector,
    publisher::Publisher,
};
#[cfg(feature = "postgres")]
pub use self::{
    mirror::Mirror,
    relay::{Relay, Relayed},
};
// For the commands. Not part of the stable API.
#[cfg(feature = "postgres")]
#[doc(hidden)]
pub use self::mirror::{Compared, Loaded, MirrorCopy, MirroredView};
