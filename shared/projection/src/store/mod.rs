//! Where rows, checkpoints, effects and notes are kept.
//!
//! [`ViewStore`] is the small part of DynamoDB that the engine needs, with conditions as values
//! rather than expression text. All decisions are made above it, so the in-memory store runs the
//! same engine as the real one. Applications only pick an implementation; the rest of this module
//! is for writing one, or a wrapper that counts or injects faults.

#[cfg(feature = "dynamodb")]
mod dynamo;
#[cfg(feature = "dynamodb")]
mod expression;
pub(crate) mod limits;
mod memory;
pub(crate) mod reads;
#[cfg(feature = "dynamodb")]
mod reply_limit;
mod request;
#[cfg(feature = "dynamodb")]
mod schema;

use async_trait::async_trait;
use foldstream_log::Segment;

#[cfg(feature = "dynamodb")]
pub use dynamo::DynamoViews;
pub use memory::MemoryViews;
pub use request::{
    Action, Condition, Edit, Item, Key, KeyValue, Name, Page, Query, Range, Scan, Write, Written,
};
pub use serde_dynamo::AttributeValue;

use crate::Error;

/// A table of items with conditional writes and transactions.
///
/// Every method fails with [`Contended`](crate::ErrorKind::Contended) when nothing happened and
/// another try may pass, and with [`Unavailable`](crate::ErrorKind::Unavailable) when the store
/// could not be used. Writes fail with [`Unstorable`](crate::ErrorKind::Unstorable) when they can
/// never pass.
#[async_trait]
pub trait ViewStore: Send + Sync {
    /// Reads up to 100 distinct keys, strongly consistently, and answers in their order. The
    /// answer may show a part of a transaction.
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error>;

    /// As [`get`](Self::get), or `None` if the items have more than about `max_bytes`, which must be
    /// found out without holding them. The engine then asks for fewer. A store that wraps another
    /// should forward this: the default sets no limit.
    async fn get_within(
        &self,
        keys: &[Key],
        _max_bytes: usize,
    ) -> Result<Option<Vec<Option<Item>>>, Error> {
        self.get(keys).await.map(Some)
    }

    /// As [`get`](Self::get), but shows every transaction whole or not at all.
    async fn get_together(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error>;

    /// Makes one write, if its condition holds.
    async fn write(&self, write: Write) -> Result<Written, Error>;

    /// Makes up to 100 writes on distinct items, all or none.
    async fn transact(&self, writes: Vec<Write>) -> Result<Written, Error>;

    /// Deletes up to 25 distinct items, unconditionally and not atomically.
    async fn delete(&self, keys: &[Key]) -> Result<(), Error>;

    /// Reads a page of one partition: strongly consistently from a table, with any lag from an index.
    async fn query(&self, query: Query) -> Result<Page, Error>;

    /// Reads a page of a whole table, strongly consistently and in no stated order.
    async fn scan(&self, scan: Scan) -> Result<Page, Error>;

    /// As [`scan`](Self::scan), for one of several parts that can be read at once. By default the
    /// first part is the whole table, so a store that wraps another should forward this.
    async fn scan_segment(&self, scan: Scan, segment: Segment) -> Result<Page, Error> {
        match segment.index() {
            0 => self.scan(scan).await,
            _ => Ok(Page::default()),
        }
    }
}
