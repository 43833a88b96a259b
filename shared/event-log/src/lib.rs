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

mod aggregate;
#[cfg(feature = "attributes")]
#[doc(hidden)]
pub mod attributes;
mod commit;
#[cfg(feature = "dynamodb")]
mod dynamodb;
mod error;
#[doc(hidden)]
pub mod failure;
mod field;
mod id;
mod json;
mod log;
mod manifest;
mod memory;
#[cfg(feature = "postgres")]
mod postgres;
mod stream;

pub use aggregate::repository::Repository;
pub use aggregate::{Aggregate, CommandError, Executed, Loaded, SnapshotPolicy};
pub use commit::append::Append;
pub use commit::budget::{
    MAX_ACTION_BYTES, MAX_ACTIONS, MAX_COMMIT_BYTES, MAX_EVENTS_PER_COMMIT, SnapshotSize,
};
pub use commit::extra::Extra;
pub use commit::once::{MAX_COMMAND_ID_BYTES, Once};
pub use commit::transaction::{Commit, Fence, Receipt, Transaction};
#[cfg(feature = "dynamodb")]
pub use dynamodb::{Capacity, CapacityMeter, DynamoLog, KeySpace, rekey};
pub use error::{BoxError, Details, Error, ErrorKind, Provenance, ReplayPhase};
#[doc(inline)]
pub use failure::retry::Retry;
pub use id::{EntityId, Position, Sequence};
pub use log::EventLog;
pub use manifest::{Manifest, ManifestChange};
pub use memory::MemoryLog;
#[cfg(feature = "postgres")]
#[doc(hidden)]
pub use postgres::sql;
#[cfg(feature = "postgres")]
pub use postgres::{Login, PostgresLog, PostgresOptions};
pub use stream::domain::{DomainEvent, event_types};
pub use stream::erasure::Erasure;
pub use stream::event::{Event, NewEvent};
pub use stream::item::{Attribute, is_copy, is_event_key};
pub use stream::metadata::{Metadata, Origin};
pub use stream::naming::MAX_ENTITY_ID_BYTES;
pub use stream::packing::MAX_UNPACKED_BYTES;
pub use stream::read::{EventStream, Page, Read, Segment, StreamInfo, StreamPage};
pub use stream::snapshot::Snapshot;
pub use stream::upcast::Upcasters;
