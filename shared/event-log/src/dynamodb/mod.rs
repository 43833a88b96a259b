//! The log in a DynamoDB table.

mod capacity;
mod commit;
mod compact;
mod erasure;
mod extra;
mod list;
mod manifest;
mod markers;
mod probe;
mod read;
pub mod rekey;
mod retention;
mod route;
mod send;
mod snapshot;
mod space;
mod table;
mod verdict;
mod wire;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::config::retry::RetryConfig;
use jiff::Timestamp;

pub use self::capacity::{Capacity, CapacityMeter};
use self::list::Depth;
use self::manifest::Validated;
use self::retention::Retention;
pub use self::space::KeySpace;
use self::space::Known;
use crate::{
    EntityId, Erasure, Error, Event, EventLog, Manifest, ManifestChange, Metadata, Page, Receipt,
    Retry, Segment, Sequence, Snapshot, StreamPage, Transaction,
};

/// Every writer checks the same control items, so collisions there are routine and brief.
const CONTENTION: Retry =
    Retry::attempts(9).with_pauses(Duration::from_millis(10), Duration::from_millis(200));

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An [`EventLog`] in a DynamoDB table with the key `pk` (string), `sk` (number).
///
/// Making one sends no request. Clones share their connections and what they have cached.
///
/// ```no_run
/// use foldstream_log::{Append, DynamoLog, EventLog, NewEvent};
///
/// # async fn run(client: aws_sdk_dynamodb::Client) -> Result<(), foldstream_log::Error> {
/// let log = DynamoLog::new(client, "events");
/// log.append(Append::new("order-1", "order").event(NewEvent::new("order:cancelled", "{}")))
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct DynamoLog {
    client: Client,
    /// For transactions. The SDK's own retries would hide an attempt that may have been applied
    /// behind the error of a later one.
    single_shot: Client,
    space: KeySpace,
    lazy: bool,
    consistent: bool,
    exclusive: bool,
    retention: Retention,
    clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    validated: Validated,
    known: Known,
    meter: Option<CapacityMeter>,
}

impl DynamoLog {
    /// The log in `table`, which is a name or an ARN.
    pub fn new(client: Client, table: impl Into<String>) -> Self {
        Self::in_space(client, KeySpace::new(table))
    }

    /// The log in a key space, which may have a prefix.
    pub fn in_space(client: Client, space: KeySpace) -> Self {
        let config = client
            .config()
            .to_builder()
            .retry_config(RetryConfig::disabled());
        Self {
            single_shot: Client::from_conf(config.build()),
            client,
            space,
            lazy: false,
            exclusive: false,
            consistent: true,
            retention: Retention::default(),
            clock: Arc::new(Timestamp::now),
            validated: Validated::default(),
            known: Known::default(),
            meter: None,
        }
    }

    /// Lets the first write [initialize](EventLog::initialize) the table, instead of failing with
    /// `StoreNotInitialized`. The writer then needs `dynamodb:Scan`.
    #[must_use]
    pub fn with_lazy_initialization(mut self) -> Self {
        self.lazy = true;
        self
    }

    /// Leaves evt's two control items out of every commit, which halves the cost of a small one
    /// and lets commits to different streams run at once. What is stored stays the same.
    ///
    /// Use it only on a table that evt does not rebuild views from or change the features of. The
    /// manifest is read again every minute instead, so a change to it takes that long to be heeded.
    #[must_use]
    pub fn with_exclusive_table(mut self) -> Self {
        self.exclusive = true;
        self
    }

    /// Reads events and snapshots at half the cost, but perhaps without the newest. A commit based
    /// on such a read fails with a conflict. Do not use it for projections.
    #[must_use]
    pub fn with_eventually_consistent_reads(mut self) -> Self {
        self.consistent = false;
        self
    }

    /// Makes what this writer stores for an entity type expire after `duration`; zero for never.
    ///
    /// DynamoDB removes expired items late and in any order, so this suits only short-lived
    /// streams that are never replayed. Tell other writers with [`ManifestChange::AddRetention`].
    #[must_use]
    pub fn with_retention(mut self, entity_type: impl Into<String>, duration: Duration) -> Self {
        self.retention.set(entity_type.into(), duration);
        self
    }

    /// Takes timestamps and expiry times from `clock` instead of the system's.
    #[must_use]
    pub fn with_clock(mut self, clock: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        self.clock = Arc::new(clock);
        self
    }

    /// The table's name.
    pub fn table(&self) -> &str {
        &self.space.table
    }
}

impl fmt::Debug for DynamoLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DynamoLog")
            .field("space", &self.space)
            .finish_non_exhaustive()
    }
}

#[async_trait]
impl EventLog for DynamoLog {
    async fn initialize(&self) -> Result<bool, Error> {
        let declared = self.declare().await?;
        if declared {
            *self.validated.of(self.table()).lock().await = None;
        }
        Ok(declared)
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Receipt, Error> {
        self.commit_transaction(transaction).await
    }

    async fn read_page(
        &self,
        entity_id: &EntityId,
        after: Sequence,
        through: Option<Sequence>,
        limit: usize,
    ) -> Result<Page, Error> {
        match crate::stream::read::page_bounds(entity_id, after, through, limit)? {
            Some((first, last)) => {
                let page = |log: Self| async move { log.page(entity_id, first, last, limit).await };
                self.following(entity_id, page).await
            }
            None => Ok(Page::default()),
        }
    }

    async fn read_latest(&self, entity_id: &EntityId, count: usize) -> Result<Vec<Event>, Error> {
        crate::stream::read::check_count(count)?;
        let latest = |log: Self| async move { log.latest(entity_id, count).await };
        self.following(entity_id, latest).await
    }

    async fn head(&self, entity_id: &EntityId) -> Result<Sequence, Error> {
        let head = |log: Self| async move { log.stored_head(entity_id).await };
        Ok(self
            .following(entity_id, head)
            .await?
            .map_or(Sequence::ZERO, |head| head.sequence))
    }

    async fn list_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        crate::stream::read::check_count(limit)?;
        self.list(segment, cursor, limit, Depth::FirstItems).await
    }

    async fn survey_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        crate::stream::read::check_count(limit)?;
        self.list(segment, cursor, limit, Depth::EveryEvent).await
    }

    async fn read_snapshot(&self, entity_id: &EntityId) -> Result<Option<Snapshot>, Error> {
        Ok(self.read_snapshot_and_head(entity_id).await?.0)
    }

    async fn read_snapshot_and_head(
        &self,
        entity_id: &EntityId,
    ) -> Result<(Option<Snapshot>, Sequence), Error> {
        let read =
            |log: Self| async move { log.snapshot_and_head(entity_id, log.consistent).await };
        self.following(entity_id, read).await
    }

    async fn write_snapshot(&self, snapshot: &Snapshot) -> Result<bool, Error> {
        let put = |log: Self| async move { log.put_snapshot(snapshot).await };
        self.following(&snapshot.entity_id, put).await
    }

    async fn compact(&self, entity_id: &EntityId, through: Sequence) -> Result<u64, Error> {
        entity_id.validate()?;
        if through <= Sequence::ZERO {
            return Ok(0);
        }
        let delete = |log: Self| async move { log.delete_through(self, entity_id, through).await };
        self.following(entity_id, delete).await
    }

    async fn find_command(
        &self,
        entity_id: &EntityId,
        command_id: &str,
    ) -> Result<Option<Sequence>, Error> {
        let marker = self.find_marker(entity_id, command_id).await?;
        Ok(marker.map(|it| it.head))
    }

    async fn check_command(&self, entity_id: &EntityId, once: &crate::Once) -> Result<(), Error> {
        once.check(
            entity_id,
            self.find_marker(entity_id, &once.command_id).await?,
        )
    }

    async fn rewrite_event(&self, old: &Event, new: &Event) -> Result<bool, Error> {
        let put = |log: Self| async move { log.put_redacted(old, new).await };
        self.following(&old.entity_id, put).await
    }

    async fn replace_snapshot(
        &self,
        entity_id: &EntityId,
        counter: i64,
        new: Option<&Snapshot>,
    ) -> Result<bool, Error> {
        let swap = |log: Self| async move { log.swap_snapshot(entity_id, counter, new).await };
        self.following(entity_id, swap).await
    }

    async fn record_erasure(&self, erasure: &Erasure) -> Result<(), Error> {
        self.put_erasure(erasure).await
    }

    async fn erasure(&self, entity_id: &EntityId) -> Result<Option<Erasure>, Error> {
        self.find_erasure(entity_id).await
    }

    async fn erasures(&self) -> Result<Vec<Erasure>, Error> {
        self.list_erasures().await
    }

    async fn former_places(&self, entity_id: &EntityId) -> Result<Vec<String>, Error> {
        entity_id.check_length()?;
        self.places_left(entity_id).await
    }

    async fn manifest(&self) -> Result<Manifest, Error> {
        self.read_manifest().await
    }

    async fn change_manifest(&self, change: &ManifestChange) -> Result<Manifest, Error> {
        let (manifest, _) = self
            .edit_manifest(|current| current.changed(change))
            .await?;
        *self.validated.of(self.table()).lock().await = None;
        Ok(manifest)
    }

    async fn is_written(&self, transaction: &Transaction) -> Result<bool, Error> {
        // A stale "no" would have the caller append the same events again.
        transaction
            .is_in(&Self {
                consistent: true,
                ..self.clone()
            })
            .await
    }

    fn stamp(&self) -> Metadata {
        Metadata::stamped((self.clock)(), ulid::Ulid::generate().to_string())
    }
}
