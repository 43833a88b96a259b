//! All of foldstream, as an application's one dependency. An application from `foldstream new` calls
//! it `foldstream`.
//!
//! ```
//! # use foldstream_app as foldstream;
//! use foldstream::prelude::*;
//! use foldstream::testing::{Events, Scenario};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! enum DoorEvent {
//!     #[serde(rename = "door:opened")]
//!     Opened,
//! }
//!
//! impl DomainEvent for DoorEvent {
//!     const ENTITY_TYPE: &'static str = "door";
//! }
//!
//! #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
//! struct LastUse {
//!     at: Option<Timestamp>,
//! }
//!
//! let source = Source::new(|_, _: &DoorEvent, cause: &Event| Ok(Change::put(LastUse { at: cause.time() })));
//! Scenario::new(Projection::new("last-use", 1).source(source))
//!     .when(Events::of("front", &[DoorEvent::Opened]).at(Timestamp::UNIX_EPOCH))
//!     .then_row("front", &LastUse { at: Some(Timestamp::UNIX_EPOCH) });
//! ```
//!
//! | Feature | Adds |
//! | --- | --- |
//! | none | the [`prelude`] and [`testing`], without the AWS SDK |
//! | `functions` | `run` and `lambda`, with DynamoDB, SNS, SQS and EventBridge |
//! | `postgres` | `functions`, and a log in PostgreSQL |
//! | `cli` | `functions`, `Cli` and the embedded stack, `local` |

/// What declaring an application takes: events, aggregates, projections, effects and timers.
pub mod prelude {
    pub use foldstream_log::{
        Aggregate, Append, DomainEvent, EntityId, Event, EventLog, Metadata, Once, Position,
        Repository, Sequence, SnapshotPolicy, Upcasters,
    };
    pub use foldstream_messaging::EventFilter;
    pub use foldstream_projection::{BoxError, declare::*, read::Rows};
}

#[cfg(feature = "cli")]
pub use foldstream::Cli;
#[cfg(feature = "functions")]
pub use foldstream_lambda::{self as lambda, run};
#[cfg(feature = "cli")]
pub use foldstream_local as local;
pub use foldstream_log as log;
pub use foldstream_messaging as messaging;
pub use foldstream_projection::{self as projection, testing};
