//! Read models, side effects and ordered messages from an event log, kept right when events arrive
//! late, twice or out of order.
//!
//! Deliveries are unreliable, and the log is the truth. Each consumer keeps a checkpoint per
//! stream, uses a delivered event when it is the next one, and reads what it lacks from the log.
//!
//! Most applications need only [`declare`], [`read`] and [`testing`]. The functions and the command
//! line use [`operate`] and [`store`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use foldstream_log::{Append, DomainEvent, EventLog, MemoryLog, Read};
//! use foldstream_projection::declare::{Application, Change, Feed, Projection, Source};
//! use foldstream_projection::{operate::Engine, read::Rows, store::MemoryViews};
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize)]
//! enum AccountEvent {
//!     #[serde(rename = "account:deposited")]
//!     Deposited { cents: i64 },
//! }
//!
//! impl DomainEvent for AccountEvent {
//!     const ENTITY_TYPE: &'static str = "account";
//! }
//!
//! #[derive(Clone, Default, Serialize, Deserialize)]
//! struct Balance {
//!     cents: i64,
//! }
//!
//! fn balances() -> Projection<Balance> {
//!     Projection::new("balances", 1).source(Source::new(|row: Option<Balance>, event, _| {
//!         let AccountEvent::Deposited { cents } = event;
//!         Ok(Change::put(Balance { cents: row.unwrap_or_default().cents + cents }))
//!     }))
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (log, views) = (Arc::new(MemoryLog::new()), Arc::new(MemoryViews::new()));
//! let application = Application::new().projector(balances());
//! let engine = Engine::builder(application, log.clone(), views.clone()).build()?;
//! log.append(Append::of("a-1", &[5, 7].map(|cents| AccountEvent::Deposited { cents }))?).await?;
//!
//! // Only the second event is delivered, and that twice.
//! let second = log.read_all(Read::new("a-1")).await?.remove(1);
//! let deadline = tokio::time::Instant::now() + std::time::Duration::from_secs(5);
//! let report = engine.project(Feed::Projector, vec![second.clone(), second], deadline).await;
//!
//! assert!(report.unfinished.is_empty());
//! assert_eq!(Rows::new(balances(), views).get("a-1").await?.unwrap().row.cents, 12);
//! # Ok(())
//! # }
//! ```
//!
//! The cargo feature `dynamodb` adds the real view store, `store::DynamoViews`.

mod application;
mod budget;
mod catalog;
mod deadline;
mod definition;
mod engine;
mod erase;
mod error;
mod explain;
mod fold;
mod follower;
mod format;
mod known;
#[doc(hidden)]
pub mod mirror;
mod mutex;
mod names;
pub mod operate;
mod outbox;
mod pass;
mod publish;
mod react;
mod reason;
mod report;
mod retry;
mod rows;
mod settings;
pub mod store;
mod stream_index;
mod sweep;
pub mod testing;
mod user_code;
mod validate;

/// Declaring an application: its projections, their sources, effects and timers, and its processes.
pub mod declare {
    pub use crate::application::{Application, Feed};
    pub use crate::catalog::Risk;
    pub use crate::definition::{
        Adoption, Change, CheckpointAttribute, EffectWindow, IndexKey, MAX_TIMERS_PER_ROW,
        Placement, Projection, SecondStream, Slot, Source, Timer,
    };
    pub use crate::format::row::MAX_STREAMS_PER_ROW;
    pub use crate::outbox::{Address, Answer, Destination, Effect};
    pub use crate::react::{MAX_PROCESS_DEPTH, Surroundings};
    pub use crate::{retry::RetryPolicy, settings::Settings, stream_index::StreamIndex};
    pub use jiff::{SignedDuration, Timestamp};
}

/// Reading rows, by key or through an index.
pub mod read {
    pub use crate::rows::{IndexQuery, RowPage, Rows, Stored};
    pub use crate::stream_index::{Found, IndexReader, Lookup, Pointer};
}

pub use error::{BoxError, Error, ErrorKind};
#[doc(hidden)]
pub use known::KnownEvents;
#[doc(hidden)]
pub use react::serve;
// Programs also name these at the crate's root.
#[doc(no_inline)]
pub use {declare::*, operate::FindingKind as Fault, operate::*, read::*};
