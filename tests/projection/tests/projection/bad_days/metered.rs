//! In-memory stores and a FIFO topic that take 8 ms a call, throttle, and count what they are asked.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use foldstream_log::{
    EntityId, Event, EventLog, Manifest, ManifestChange, MemoryLog, Receipt, Segment, Sequence,
    Snapshot, StreamPage, Transaction,
};
use foldstream_messaging::{Message, Outcome, Profile, Sink};
use foldstream_projection::store::{
    AttributeValue, Item, Key, MemoryViews, Page, Query, Scan, ViewStore, Write, Written,
};
use foldstream_projection::{Error, ErrorKind};
use tokio::time::{Instant, sleep};

use crate::world::World;

pub const CALL: Duration = Duration::from_millis(8);
/// What the template's functions have for their work.
pub const INVOCATION: Duration = Duration::from_secs(58);

pub fn invocation() -> Instant {
    Instant::now() + INVOCATION
}

/// The work's result, and how many calls in a row would take as long.
pub async fn round_trips<T>(work: impl Future<Output = T>) -> (T, u128) {
    let began = Instant::now();
    (work.await, began.elapsed().as_millis() / CALL.as_millis())
}

pub struct Metered {
    pub views: MemoryViews,
    log: MemoryLog,
    /// Of a hundred calls to the views.
    throttled: u8,
    random: Mutex<fastrand::Rng>,
    pub requests: AtomicUsize,
    pub events_read: AtomicUsize,
    /// The most text in one answer to a batch read.
    pub largest_reply: AtomicUsize,
    /// A stream whose reads always fail.
    pub unreadable: Mutex<Option<EntityId>>,
}

pub fn world(throttled: u8) -> (World, Arc<Metered>) {
    fastrand::seed(1);
    let mut world = World::memory();
    let metered = Arc::new(Metered {
        views: MemoryViews::new(),
        log: world.memory_log.clone(),
        throttled,
        random: Mutex::new(fastrand::Rng::with_seed(1)),
        requests: 0.into(),
        events_read: 0.into(),
        largest_reply: 0.into(),
        unreadable: Mutex::default(),
    });
    (world.views, world.log) = (metered.clone(), metered.clone());
    (world, metered)
}

impl World {
    /// Puts events in the log at no cost, and gives them back.
    pub fn stock(&self, events: impl IntoIterator<Item = Event>) -> Vec<Event> {
        let events = Vec::from_iter(events);
        events
            .iter()
            .for_each(|it| self.memory_log.put_event(it.clone()));
        events
    }
}

impl Metered {
    async fn call(&self) -> Result<&MemoryViews, Error> {
        self.requests.fetch_add(1, Relaxed);
        sleep(CALL).await;
        match self.random.lock().unwrap().u8(..100) < self.throttled {
            true => Err(Error::new(ErrorKind::Contended, "throttled")),
            false => Ok(&self.views),
        }
    }

    fn measure(&self, items: Vec<Option<Item>>) -> Vec<Option<Item>> {
        let text = |value: &AttributeValue| {
            if let AttributeValue::S(text) = value {
                text.len()
            } else {
                0
            }
        };
        self.largest_reply.fetch_max(
            items
                .iter()
                .flatten()
                .flat_map(Item::values)
                .map(text)
                .sum(),
            Relaxed,
        );
        items
    }

    pub fn notes(&self) -> usize {
        self.views
            .items()
            .values()
            .filter(|item| item.contains_key("_from"))
            .count()
    }
}

#[async_trait]
impl ViewStore for Metered {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        Ok(self.measure(self.call().await?.get(keys).await?))
    }

    async fn get_within(
        &self,
        keys: &[Key],
        max_bytes: usize,
    ) -> Result<Option<Vec<Option<Item>>>, Error> {
        let items = self.call().await?.get_within(keys, max_bytes).await?;
        Ok(items.map(|items| self.measure(items)))
    }

    async fn get_together(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        self.call().await?.get_together(keys).await
    }

    async fn write(&self, write: Write) -> Result<Written, Error> {
        self.call().await?.write(write).await
    }

    async fn transact(&self, writes: Vec<Write>) -> Result<Written, Error> {
        self.call().await?.transact(writes).await
    }

    async fn delete(&self, keys: &[Key]) -> Result<(), Error> {
        self.call().await?.delete(keys).await
    }

    async fn query(&self, query: Query) -> Result<Page, Error> {
        self.call().await?.query(query).await
    }

    async fn scan(&self, scan: Scan) -> Result<Page, Error> {
        self.call().await?.scan(scan).await
    }
}

type LogResult<T> = Result<T, foldstream_log::Error>;

#[async_trait]
impl EventLog for Metered {
    async fn read_page(
        &self,
        id: &EntityId,
        after: Sequence,
        through: Option<Sequence>,
        limit: usize,
    ) -> LogResult<foldstream_log::Page> {
        sleep(CALL).await;
        if self.unreadable.lock().unwrap().as_ref() == Some(id) {
            return Err(foldstream_log::Error::backend("the partition is down"));
        }
        let page = self.log.read_page(id, after, through, limit).await?;
        self.events_read.fetch_add(page.events.len(), Relaxed);
        Ok(page)
    }

    async fn head(&self, id: &EntityId) -> LogResult<Sequence> {
        sleep(CALL).await;
        self.log.head(id).await
    }

    async fn initialize(&self) -> LogResult<bool> {
        self.log.initialize().await
    }

    async fn commit(&self, transaction: &Transaction) -> LogResult<Receipt> {
        self.log.commit(transaction).await
    }

    async fn list_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> LogResult<StreamPage> {
        self.log.list_streams(segment, cursor, limit).await
    }

    async fn read_snapshot(&self, id: &EntityId) -> LogResult<Option<Snapshot>> {
        self.log.read_snapshot(id).await
    }

    async fn write_snapshot(&self, snapshot: &Snapshot) -> LogResult<bool> {
        self.log.write_snapshot(snapshot).await
    }

    async fn compact(&self, id: &EntityId, through: Sequence) -> LogResult<u64> {
        self.log.compact(id, through).await
    }

    async fn manifest(&self) -> LogResult<Manifest> {
        self.log.manifest().await
    }

    async fn change_manifest(&self, change: &ManifestChange) -> LogResult<Manifest> {
        self.log.change_manifest(change).await
    }
}

/// A FIFO topic that gives every message one answer, or with `None` never answers.
pub struct Topic {
    profile: Profile,
    pub answer: Mutex<Option<Outcome>>,
    pub accepted: Mutex<Vec<String>>,
}

impl Topic {
    pub fn new(name: &str, answer: Option<Outcome>) -> Arc<Self> {
        Arc::new(Self {
            profile: Profile::sns(format!("arn:aws:sns:local:0:{name}.fifo")),
            answer: Mutex::new(answer),
            accepted: Mutex::default(),
        })
    }
}

#[async_trait]
impl Sink for Topic {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, batch: &[&Message]) -> Vec<Outcome> {
        sleep(CALL).await;
        let Some(answer) = self.answer.lock().unwrap().clone() else {
            return std::future::pending().await;
        };
        if answer == Outcome::Sent {
            let ids = batch
                .iter()
                .map(|it| Event::from_envelope(it.body()).unwrap().id);
            self.accepted.lock().unwrap().extend(ids);
        }
        vec![answer; batch.len()]
    }
}
