//! The stores as one process sees them: each request takes a random while, and the process can die
//! just after any of them.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldstream_log::{
    EntityId, Erasure, Error as LogError, Event, EventLog, Manifest, ManifestChange, Metadata,
    Page as Events, Receipt, Segment, Sequence, Snapshot, StreamPage, Transaction,
};
use foldstream_projection::Error;
use foldstream_projection::store::{Item, Key, Page, Query, Scan, ViewStore, Write, Written};
use tokio::sync::Notify;

use crate::world::World;

pub struct Mortal {
    log: Arc<dyn EventLog>,
    views: Arc<dyn ViewStore>,
    random: Mutex<fastrand::Rng>,
    requests_left: AtomicUsize,
    has_virtual_time: bool,
    pub died: Notify,
}

impl Mortal {
    pub fn new(world: &World, seed: u64, requests: usize) -> Arc<Self> {
        Arc::new(Self {
            log: world.log.clone(),
            views: world.views.clone(),
            random: Mutex::new(fastrand::Rng::with_seed(seed)),
            requests_left: requests.into(),
            has_virtual_time: !world.is_dynamo,
            died: Notify::new(),
        })
    }

    /// Now and then for long enough that a whole erasure passes.
    pub async fn dawdle(&self) {
        let turns = {
            let mut random = self.random.lock().unwrap();
            if random.u8(..25) == 0 {
                random.u32(..1_500)
            } else {
                random.u32(..4)
            }
        };
        // A paused clock moves only while every task sleeps, and a retry's pause must end.
        if self.has_virtual_time {
            return tokio::time::sleep(std::time::Duration::from_millis(turns.into())).await;
        }
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
    }

    async fn request<T>(&self, request: impl Future<Output = T>) -> T {
        self.dawdle().await;
        let reply = request.await;
        if self.requests_left.fetch_sub(1, SeqCst) == 1 {
            self.died.notify_one();
            std::future::pending::<()>().await;
        }
        self.dawdle().await;
        reply
    }
}

/// Implements each method as a request to the store in `$field`.
macro_rules! forward {
    ($trait:ident, $field:ident, $error:ty, { $($name:ident($($argument:ident: $type:ty),*) -> $reply:ty;)* } $($rest:tt)*) => {
        #[async_trait]
        impl $trait for Mortal {
            $(async fn $name(&self, $($argument: $type),*) -> Result<$reply, $error> {
                self.request(self.$field.$name($($argument),*)).await
            })*
            $($rest)*
        }
    };
}

forward!(ViewStore, views, Error, {
    get(keys: &[Key]) -> Vec<Option<Item>>;
    get_together(keys: &[Key]) -> Vec<Option<Item>>;
    write(write: Write) -> Written;
    transact(writes: Vec<Write>) -> Written;
    delete(keys: &[Key]) -> ();
    query(query: Query) -> Page;
    scan(scan: Scan) -> Page;
});

forward!(EventLog, log, LogError, {
    initialize() -> bool;
    commit(transaction: &Transaction) -> Receipt;
    read_page(id: &EntityId, after: Sequence, through: Option<Sequence>, limit: usize) -> Events;
    head(id: &EntityId) -> Sequence;
    list_streams(segment: Segment, cursor: Option<&str>, limit: usize) -> StreamPage;
    read_snapshot(id: &EntityId) -> Option<Snapshot>;
    write_snapshot(snapshot: &Snapshot) -> bool;
    compact(id: &EntityId, through: Sequence) -> u64;
    manifest() -> Manifest;
    change_manifest(change: &ManifestChange) -> Manifest;
    rewrite_event(old: &Event, new: &Event) -> bool;
    replace_snapshot(id: &EntityId, counter: i64, new: Option<&Snapshot>) -> bool;
    record_erasure(erasure: &Erasure) -> ();
    erasure(id: &EntityId) -> Option<Erasure>;
    erasures() -> Vec<Erasure>;
    former_places(id: &EntityId) -> Vec<String>;
}
    fn stamp(&self) -> Metadata {
        self.log.stamp()
    }
);
