//! The queue from which the relay learns of every committed event.
//!
//! The events table has no order across streams, and a cursor on a time or a serial number would
//! miss a transaction that commits late. An entry in a queue shows exactly when its event does.
#![allow(clippy::missing_errors_doc, reason = "not part of the stable API")]

mod claim;
mod install;

use std::time::Duration;

pub use self::claim::{Claim, Entry};
pub use self::install::Removal;
use super::PostgresLog;
use super::database::Listener;
use super::session::column;
use crate::Error;

/// The relay's queue of one log.
#[derive(Clone, Debug)]
pub struct RelayQueue(PostgresLog);

/// What waits in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backlog {
    /// Entries, those that a relay has claimed included.
    pub depth: u64,
    /// Of the oldest, by the server's clock.
    pub age: Duration,
    /// False if a trigger has been disabled or dropped, so that events pass the queue by.
    pub is_fed: bool,
}

impl RelayQueue {
    /// Makes no request.
    pub fn of(log: PostgresLog) -> Self {
        Self(log)
    }

    /// `None` if the queue is not installed.
    pub async fn backlog(&self) -> Result<Option<Backlog>, Error> {
        let Some(is_fed) = self.is_fed().await? else {
            return Ok(None);
        };
        let sql = format!(
            "SELECT count(*), greatest(0, extract(epoch FROM clock_timestamp() - min(queued_at)))::bigint FROM {}",
            self.0.tables.relay
        );
        let rows = self.0.query(&sql, &[]).await?;
        let number = |index| rows.first().map_or(Ok(0), |row| column(row, index));
        Ok(Some(Backlog {
            depth: i64::unsigned_abs(number(0)?),
            age: Duration::from_secs(number(1)?.unsigned_abs()),
            is_fed,
        }))
    }

    /// Hears of most commits. Of those that overlap, only one notifies.
    pub async fn listen(&self) -> Result<Listener, Error> {
        self.0.database.listen(&self.0.tables.relay).await
    }
}
