//! An event log on DynamoDB and PostgreSQL, byte-compatible with photon-grove/evt.
//!
//! A *stream* holds the events of one entity, numbered from 1 with no holes. [`EventLog`] appends
//! to streams and reads them. It has three back ends: `DynamoLog` (feature `dynamodb`),
//! `PostgresLog` (feature `postgres`) and [`MemoryLog`].
//!
//! ```
//! use foldstream_log::{Append, EventLog, MemoryLog, NewEvent, Read};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), foldstream_log::Error> {
//! let log = MemoryLog::new();
//! let placed = NewEvent::new("order:placed", r#"{"customerId":"c-7"}"#);
//! let position = log.append(Append::new("order-1", "order").event(placed)).await?;
//! assert_eq!(position.sequence.get(), 1);
//!
//! let events = log.read_all(Read::new("order-1")).await?;
//! assert_eq!(events[0].id, "order-1:1");
//! # Ok(())
//! # }
//! ```

mod action;
mod aggregate;
mod append;
#[cfg(feature = "attributes")]
#[doc(hidden)]
pub mod attributes;
mod budget;
mod domain;
#[cfg(feature = "dynamodb")]
mod dynamodb;
mod envelope;
mod error;
mod event;
mod extra;
#[doc(hidden)]
pub mod failure;
mod id;
mod item;
mod json;
mod log;
mod manifest;
mod memory;
mod metadata;
mod naming;
mod once;
mod packing;
mod plan;
#[cfg(feature = "postgres")]
mod postgres;
mod read;
mod repository;
mod seal;
mod snapshot;
mod transaction;
mod upcast;
mod writes;

pub use aggregate::{Aggregate, CommandError, Executed, Loaded, SnapshotPolicy};
pub use append::Append;
pub use budget::{
    MAX_ACTION_BYTES, MAX_ACTIONS, MAX_COMMIT_BYTES, MAX_EVENTS_PER_COMMIT, SnapshotSize,
};
pub use domain::{DomainEvent, event_types};
#[cfg(feature = "dynamodb")]
pub use dynamodb::{Capacity, CapacityMeter, DynamoLog, KeySpace, rekey};
pub use error::{BoxError, Details, Error, ErrorKind, Provenance, ReplayPhase};
pub use event::{Event, NewEvent};
pub use extra::Extra;
#[doc(inline)]
pub use failure::retry::Retry;
pub use id::{EntityId, Position, Sequence};
pub use item::{Attribute, is_copy, is_event_key};
pub use log::EventLog;
pub use manifest::{Manifest, ManifestChange};
pub use memory::MemoryLog;
pub use metadata::{Metadata, Origin};
pub use naming::MAX_ENTITY_ID_BYTES;
pub use once::{MAX_COMMAND_ID_BYTES, Once};
pub use packing::MAX_UNPACKED_BYTES;
#[cfg(feature = "postgres")]
pub use postgres::{PostgresLog, PostgresOptions};
pub use read::{EventStream, Page, Read, Segment, StreamInfo, StreamPage};
pub use repository::Repository;
pub use snapshot::Snapshot;
pub use transaction::{Commit, Fence, Receipt, Transaction};
pub use upcast::Upcasters;
