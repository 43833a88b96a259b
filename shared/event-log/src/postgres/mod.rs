//! The log in a PostgreSQL database.

mod commit;
mod database;
mod erasure;
mod extra;
mod login;
mod manifest;
mod markers;
mod options;
mod owner;
mod read;
mod relay;
mod schema;
mod session;
mod snapshot;
mod tls;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use self::database::Database;
pub use self::login::Login;
pub use self::options::PostgresOptions;
use self::schema::Tables;
use crate::{
    EntityId, Erasure, Error, Event, EventLog, Manifest, ManifestChange, Page, Receipt, Segment,
    Sequence, Snapshot, StreamPage, Transaction,
};

/// What the relay and the mirror need of PostgreSQL. It is public for the other foldstream crates,
/// and is not part of the stable API.
pub mod sql {
    pub use tokio_postgres::{Row, types::Type};

    pub use super::database::{Database, Listener};
    pub use super::owner::Duty;
    pub use super::relay::{Backlog, Claim, Entry, RelayQueue, Removal};
    pub use super::session::{Params, Session, column, or_empty};
}

/// An [`EventLog`] in PostgreSQL tables, behind a pool of connections that clones share.
///
/// The first write creates the tables and initializes them, unless that has been done. Dropping
/// the future of a write rolls it back, unless its `COMMIT` has been sent.
///
/// ```no_run
/// use foldstream_log::{EventLog, PostgresLog, Read};
///
/// # async fn run() -> Result<(), foldstream_log::Error> {
/// let log = PostgresLog::connect("postgres://shop@localhost/shop?sslmode=verify-full").await?;
/// let events = log.read_all(Read::new("order-1")).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct PostgresLog {
    database: Database,
    tables: Arc<Tables>,
    /// Set once the store is known to have been initialized.
    ready: Arc<OnceCell<bool>>,
    /// Set once the table of markers is known to exist.
    has_markers: Arc<OnceCell<()>>,
    /// Set once that table is known to have a column for fingerprints.
    has_fingerprints: Arc<OnceCell<()>>,
    /// The last page had one, so the next is likely to.
    has_large_events: Arc<AtomicBool>,
}

impl PostgresLog {
    /// Connects with the default [options](PostgresOptions), which also describe the URL.
    ///
    /// # Errors
    ///
    /// As [`PostgresOptions::connect`].
    pub async fn connect(url: impl Into<String>) -> Result<Self, Error> {
        PostgresOptions::new(url).connect().await
    }
}

impl fmt::Debug for PostgresLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresLog")
            .field("table", &self.tables.events)
            .finish_non_exhaustive()
    }
}

/// Refuses the one character that neither `text` nor `jsonb` can hold.
fn check_text(what: &str, text: &str) -> Result<(), Error> {
    match text.find('\0') {
        Some(at) => Err(Error::argument(format!(
            "PostgreSQL cannot store U+0000, and {what} has one at byte {at}"
        ))),
        None => Ok(()),
    }
}

fn check_id(id: &EntityId) -> Result<(), Error> {
    id.check_length()?;
    check_text("the entity id", id.as_str()).map_err(|error| error.in_stream(id))
}

#[async_trait]
impl EventLog for PostgresLog {
    async fn initialize(&self) -> Result<bool, Error> {
        self.declare().await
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
        check_id(entity_id)?;
        match crate::stream::read::page_bounds(entity_id, after, through, limit)? {
            Some((first, last)) => self.page(entity_id, first, last, limit).await,
            None => Ok(Page::default()),
        }
    }

    async fn read_latest(&self, entity_id: &EntityId, count: usize) -> Result<Vec<Event>, Error> {
        crate::stream::read::check_count(count)?;
        check_id(entity_id)?;
        self.latest(entity_id, count).await
    }

    async fn head(&self, entity_id: &EntityId) -> Result<Sequence, Error> {
        check_id(entity_id)?;
        self.stored_head(entity_id).await
    }

    async fn list_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        crate::stream::read::check_count(limit)?;
        check_text("the cursor", cursor.unwrap_or_default())?;
        self.list(segment, cursor.unwrap_or_default(), limit).await
    }

    async fn survey_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        let page = self.list_streams(segment, cursor, limit).await?;
        self.add_types(page).await
    }

    async fn read_snapshot(&self, entity_id: &EntityId) -> Result<Option<Snapshot>, Error> {
        check_id(entity_id)?;
        self.snapshot(entity_id).await
    }

    async fn read_snapshot_and_head(
        &self,
        entity_id: &EntityId,
    ) -> Result<(Option<Snapshot>, Sequence), Error> {
        check_id(entity_id)?;
        self.snapshot_and_head(entity_id).await
    }

    async fn write_snapshot(&self, snapshot: &Snapshot) -> Result<bool, Error> {
        self.put_snapshot(snapshot).await
    }

    async fn compact(&self, entity_id: &EntityId, through: Sequence) -> Result<u64, Error> {
        entity_id.validate()?;
        check_id(entity_id)?;
        if through <= Sequence::ZERO {
            return Ok(0);
        }
        self.delete_through(entity_id, through).await
    }

    async fn find_command(
        &self,
        entity_id: &EntityId,
        command_id: &str,
    ) -> Result<Option<Sequence>, Error> {
        Ok(self.marker(entity_id, command_id).await?.map(|it| it.head))
    }

    async fn check_command(&self, entity_id: &EntityId, once: &crate::Once) -> Result<(), Error> {
        once.check(entity_id, self.marker(entity_id, &once.command_id).await?)
    }

    async fn rewrite_event(&self, old: &Event, new: &Event) -> Result<bool, Error> {
        self.put_redacted(old, new).await
    }

    async fn replace_snapshot(
        &self,
        entity_id: &EntityId,
        counter: i64,
        new: Option<&Snapshot>,
    ) -> Result<bool, Error> {
        self.swap_snapshot(entity_id, counter, new).await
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

    async fn manifest(&self) -> Result<Manifest, Error> {
        self.read_manifest().await
    }

    async fn change_manifest(&self, change: &ManifestChange) -> Result<Manifest, Error> {
        self.apply_change(change).await
    }
}
