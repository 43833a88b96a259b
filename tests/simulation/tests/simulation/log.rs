//! The in-memory log behind an unreliable connection, whose reads can see half a commit.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldstream_log::{
    EntityId, Error, ErrorKind, Event, EventLog, Manifest, ManifestChange, MemoryLog, Metadata,
    Page, Receipt, Segment, Sequence, Snapshot, StreamPage, Transaction,
};
use futures::FutureExt;
use tokio::time::{Instant, sleep};

use crate::world::{LEDGER, World, hinder, millis, spawn};

pub struct Log {
    world: Arc<World>,
    truth: Mutex<MemoryLog>,
    /// Events that reads miss, and until when.
    hidden: Mutex<BTreeMap<String, Instant>>,
    /// Heads to show in place of the true ones, as a sabotage.
    pub stale_heads: Mutex<BTreeMap<EntityId, Sequence>>,
}

impl Log {
    pub fn new(world: &Arc<World>) -> Self {
        Self {
            world: Arc::clone(world),
            truth: Mutex::new(MemoryLog::new()),
            hidden: Mutex::default(),
            stale_heads: Mutex::default(),
        }
    }

    pub fn write(&self, commit: &[Event]) {
        let half_visible = self.world.strikes(self.world.rates.half_visible);
        for event in commit {
            self.truth().put_event(event.clone());
            if half_visible && fastrand::bool() {
                // It may stay away long enough to be parked as a hole.
                self.hidden
                    .lock()
                    .unwrap()
                    .insert(event.id.clone(), Instant::now() + millis(1_500));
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

    /// What is stored, at no cost and with no fault.
    pub fn truth(&self) -> MemoryLog {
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
        match self.stale_heads.lock().unwrap().get(id) {
            Some(head) => Ok(*head),
            None => self.truth().head(id).now_or_never().unwrap(),
        }
    }

    async fn initialize(&self) -> Result<bool, Error> {
        self.truth().initialize().await
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Receipt, Error> {
        let (world, truth, transaction) =
            (Arc::clone(&self.world), self.truth(), transaction.clone());
        let is_lost = world.strikes(world.rates.lost_reply * 2.0);
        self.connect().await?;
        let request = spawn(async move {
            if is_lost {
                sleep(millis(3_000)).await;
            }
            let receipt = truth.commit(&transaction).await;
            let is_repeat = receipt
                .as_ref()
                .is_err_and(|it| it.kind() == ErrorKind::Duplicate);
            world.mark_if(is_repeat, "repeat met its marker");
            world.travel().await;
            receipt
        });
        match is_lost {
            true => Err(Error::backend("timed out")),
            false => request.await.unwrap(),
        }
    }

    async fn find_command(&self, id: &EntityId, command: &str) -> Result<Option<Sequence>, Error> {
        self.connect().await?;
        self.truth().find_command(id, command).await
    }

    fn stamp(&self) -> Metadata {
        Metadata::stamped(self.world.now(), format!("{:016x}", fastrand::u64(..)))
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
