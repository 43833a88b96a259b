//! The in-memory log behind an unreliable connection, whose reads can see half a commit.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldstream_log::{
    EntityId, Error, Event, EventLog, Manifest, ManifestChange, MemoryLog, Page, Receipt, Segment,
    Sequence, Snapshot, StreamPage, Transaction,
};
use tokio::time::Instant;

use crate::world::{LEDGER, World, hinder, millis};

pub struct Log {
    world: Arc<World>,
    truth: Mutex<MemoryLog>,
    /// Events that reads miss, and until when.
    hidden: Mutex<BTreeMap<String, Instant>>,
}

impl Log {
    pub fn new(world: &Arc<World>) -> Self {
        Self {
            world: Arc::clone(world),
            truth: Mutex::new(MemoryLog::new()),
            hidden: Mutex::default(),
        }
    }

    pub fn write(&self, commit: &[Event]) {
        let half_visible = self.world.strikes(self.world.rates.half_visible);
        for event in commit {
            self.truth().put_event(event.clone());
            if half_visible && fastrand::bool() {
                // A stream's first event must show within the engine's looks, or it passes for
                // compacted: a stated limit. Any other may stay away long enough to be parked as a hole.
                let longest = if event.sequence.get() == 1 {
                    150
                } else {
                    1_500
                };
                self.hidden
                    .lock()
                    .unwrap()
                    .insert(event.id.clone(), Instant::now() + millis(longest));
            }
        }
    }

    /// Goes back to a backup that has these events.
    pub fn restore(&self, events: &[Event]) {
        *self.truth.lock().unwrap() = MemoryLog::new();
        events
            .iter()
            .for_each(|event| self.truth().put_event(event.clone()));
    }

    fn truth(&self) -> MemoryLog {
        self.truth.lock().unwrap().clone()
    }

    async fn connect(&self) -> Result<(), Error> {
        self.world.travel().await;
        if self.world.strikes(self.world.rates.outage) {
            Err(Error::backend("the log is down"))
        } else {
            Ok(())
        }
    }
}

#[async_trait]
impl EventLog for Log {
    async fn read_page(
        &self,
        id: &EntityId,
        after: Sequence,
        through: Option<Sequence>,
        limit: usize,
    ) -> Result<Page, Error> {
        self.connect().await?;
        let mut events = self
            .truth()
            .read_page(id, after, through, usize::MAX)
            .await?
            .events;
        let (stored, hidden) = (events.len(), self.hidden.lock().unwrap());
        events.retain(|event| {
            hidden
                .get(&event.id)
                .is_none_or(|until| *until <= Instant::now())
        });
        self.world
            .mark_if(events.len() < stored, "half-visible commit read");
        if events.len() < stored {
            hinder();
        }
        let _ = LEDGER.try_with(|ledger| ledger.has_read_log.store(true, Ordering::Relaxed));
        let limit = if self.world.strikes(self.world.rates.short_page) {
            1
        } else {
            limit
        };
        let more = events.len() > limit;
        events.truncate(limit);
        Ok(Page { events, more })
    }

    async fn head(&self, id: &EntityId) -> Result<Sequence, Error> {
        self.connect().await?;
        self.truth().head(id).await
    }

    async fn initialize(&self) -> Result<bool, Error> {
        self.truth().initialize().await
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Receipt, Error> {
        self.truth().commit(transaction).await
    }

    async fn list_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        self.connect().await?;
        self.truth().list_streams(segment, cursor, limit).await
    }

    async fn read_snapshot(&self, id: &EntityId) -> Result<Option<Snapshot>, Error> {
        self.truth().read_snapshot(id).await
    }

    async fn write_snapshot(&self, snapshot: &Snapshot) -> Result<bool, Error> {
        self.truth().write_snapshot(snapshot).await
    }

    async fn compact(&self, id: &EntityId, through: Sequence) -> Result<u64, Error> {
        self.truth().compact(id, through).await
    }

    async fn manifest(&self) -> Result<Manifest, Error> {
        self.truth().manifest().await
    }

    async fn change_manifest(&self, change: &ManifestChange) -> Result<Manifest, Error> {
        self.truth().change_manifest(change).await
    }
}
