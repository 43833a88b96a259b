//! The stack's clock, which can be moved forward, and the table through which other processes do that.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::types::AttributeValue;
use jiff::Timestamp;

use crate::error::{Doing, Error};

/// A thousand years, which keeps every time far from the end of the calendar.
const MAX_LEAD: Duration = Duration::from_secs(1_000 * 365 * 86_400);

/// The machine's time, plus a lead that only grows. Clones share it.
#[derive(Clone, Default)]
pub(super) struct Clock(Arc<AtomicU64>);

impl Clock {
    pub fn lead(&self) -> Duration {
        Duration::from_millis(self.0.load(Relaxed))
    }

    /// False if it was that far ahead already.
    pub fn lead_by(&self, lead: Duration) -> bool {
        let millis = lead.min(MAX_LEAD).as_millis() as u64;
        self.0.fetch_max(millis, Relaxed) < millis
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::now() + self.lead()
    }
}

/// How far a [`Live`](super::Live) stack's clock is ahead of the machine's, as any process can read
/// and move it. It is kept in a table, so that a stack on a file never goes back in time.
pub struct LiveClock(Client);

impl LiveClock {
    /// The variable that a live stack sets to `true`, and no deployed one.
    pub const VARIABLE: &str = "FOLDSTREAM_DEV";
    pub(super) const TABLE: &str = "clock";

    /// The clock of the stack that `client` talks to.
    pub fn new(client: Client) -> Self {
        Self(client)
    }

    /// How far it is ahead.
    ///
    /// # Errors
    ///
    /// If the stack cannot be reached.
    pub async fn lead(&self) -> Result<Duration, Error> {
        let get = self
            .0
            .get_item()
            .table_name(Self::TABLE)
            .key("pk", AttributeValue::S("lead".into()));
        let item = get
            .consistent_read(true)
            .send()
            .await
            .doing("read the clock")?
            .item;
        let millis = item.and_then(|it| it.get("millis")?.as_n().ok()?.parse().ok());
        Ok(Duration::from_millis(millis.unwrap_or(0)))
    }

    /// Moves it forward. The stack then sweeps, which fires the timers that are due.
    ///
    /// # Errors
    ///
    /// If the stack cannot be reached, or the clock would be over a thousand years ahead.
    pub async fn advance(&self, by: Duration) -> Result<(), Error> {
        let step = "move the clock";
        if self.lead().await?.saturating_add(by) > MAX_LEAD {
            return Err(Error::new(step, "it can be a thousand years ahead at most"));
        }
        let update = self
            .0
            .update_item()
            .table_name(Self::TABLE)
            .key("pk", AttributeValue::S("lead".into()));
        let by = AttributeValue::N(by.as_millis().to_string());
        let update = update
            .update_expression("ADD millis :by")
            .expression_attribute_values(":by", by);
        update.send().await.map(drop).doing(step)
    }
}
