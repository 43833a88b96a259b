//! Loads that a compaction overtakes, between the read of the snapshot and that of the events.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldstream_log::{
    EntityId, Error, ErrorKind, EventLog, Manifest, ManifestChange, Page, Receipt, Repository,
    Segment, Sequence, Snapshot, StreamPage, Transaction,
};

use crate::sample::{Command::Deposit, *};
use crate::store::Store;

on_every_back_end!(
    a_load_starts_again_from_the_newer_snapshot,
    a_command_is_not_decided_on_the_state_before_the_compacted_events,
    a_replay_does_not_take_a_compacted_stream_for_a_new_one,
    a_load_gives_up_when_compactions_keep_overtaking_it,
    the_head_comes_with_the_snapshot,
);

/// Before each page of events is read, takes the next step: a snapshot at that sequence and a
/// compaction through it. Pages hold two events, and `None` lets one pass.
struct Compacting {
    log: Arc<dyn EventLog>,
    steps: Mutex<VecDeque<Option<i64>>>,
}

/// An account with `head` deposits of one cent and no snapshot.
async fn account(store: &Store, id: &str, head: i64, steps: &[Option<i64>]) -> Repository<Account> {
    let log = store.open().await;
    let deposits = (1..head).map(|_| deposit(1));
    log.append(append(id, 1).events(deposits)).await.unwrap();
    let steps = Mutex::new(steps.iter().copied().collect());
    Repository::new(Arc::new(Compacting { log, steps }))
}

async fn a_load_starts_again_from_the_newer_snapshot(store: &Store) {
    for (id, steps) in [
        ("all", &[Some(6)][..]),
        ("some", &[Some(3)]),
        ("between-pages", &[None, Some(6)]),
        ("twice", &[Some(2), Some(6)]),
    ] {
        let loaded = account(store, id, 6, steps).await.load(id).await.unwrap();
        assert_eq!((loaded.state.cents, loaded.head), (6, at(6)), "{id}");
    }
}

async fn a_command_is_not_decided_on_the_state_before_the_compacted_events(store: &Store) {
    // Neither a command without events nor a rejected one meets the head's condition.
    let accounts = account(store, "idle", 6, &[Some(6)]).await;
    let done = accounts.execute("idle", &Deposit(vec![])).await.unwrap();
    assert_eq!((done.state.cents, done.position.sequence), (6, at(6)));

    let accounts = account(store, "rich", 6, &[Some(6)]).await;
    let done = accounts.execute("rich", &Deposit(vec![-5])).await.unwrap();
    assert_eq!(done.state.cents, 1);
}

async fn a_replay_does_not_take_a_compacted_stream_for_a_new_one(store: &Store) {
    let accounts = account(store, "a", 6, &[Some(6)]).await;
    assert_eq!(gap(accounts.replay("a").await), (0, 7));
}

async fn a_load_gives_up_when_compactions_keep_overtaking_it(store: &Store) {
    let steps: Vec<_> = (1..20).map(Some).collect();
    let accounts = account(store, "a", 20, &steps).await;
    refused(accounts.load("a").await, ErrorKind::Transient);
}

async fn the_head_comes_with_the_snapshot(store: &Store) {
    let (log, id) = (store.open().await, "a".into());
    let read = async || log.read_snapshot_and_head(&id).await.unwrap();
    assert_eq!(read().await, (None, at(0)));
    log.commit(&write("a", 1..=2)).await.unwrap();
    assert_eq!(read().await, (None, at(2)));
    log.write_snapshot(&snapshot("a", 1, 2)).await.unwrap();
    log.append(append("a", 1).seal()).await.unwrap();
    assert_eq!(read().await, (Some(snapshot("a", 1, 2)), at(3)));
}

#[async_trait]
impl EventLog for Compacting {
    async fn read_page(
        &self,
        id: &EntityId,
        after: Sequence,
        through: Option<Sequence>,
        _limit: usize,
    ) -> Result<Page, Error> {
        let step = self.steps.lock().unwrap().pop_front();
        if let Some(cents) = step.flatten() {
            let state = format!(r#"{{"cents":{cents}}}"#);
            self.write_snapshot(&Snapshot::new(id, ACCOUNT, cents, at(cents), state))
                .await?;
            self.compact(id, at(cents)).await?;
        }
        self.log.read_page(id, after, through, 2).await
    }

    async fn read_snapshot_and_head(
        &self,
        id: &EntityId,
    ) -> Result<(Option<Snapshot>, Sequence), Error> {
        self.log.read_snapshot_and_head(id).await
    }

    async fn read_snapshot(&self, id: &EntityId) -> Result<Option<Snapshot>, Error> {
        self.log.read_snapshot(id).await
    }

    async fn head(&self, id: &EntityId) -> Result<Sequence, Error> {
        self.log.head(id).await
    }

    async fn initialize(&self) -> Result<bool, Error> {
        self.log.initialize().await
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Receipt, Error> {
        self.log.commit(transaction).await
    }

    async fn list_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        self.log.list_streams(segment, cursor, limit).await
    }

    async fn write_snapshot(&self, snapshot: &Snapshot) -> Result<bool, Error> {
        self.log.write_snapshot(snapshot).await
    }

    async fn compact(&self, id: &EntityId, through: Sequence) -> Result<u64, Error> {
        self.log.compact(id, through).await
    }

    async fn manifest(&self) -> Result<Manifest, Error> {
        self.log.manifest().await
    }

    async fn change_manifest(&self, change: &ManifestChange) -> Result<Manifest, Error> {
        self.log.change_manifest(change).await
    }
}
