//! Snapshots that another build of the aggregate wrote.

use std::collections::HashSet;

use foldstream_log::ErrorKind::{Replay, Snapshot};
use foldstream_log::{Aggregate, CommandError, DomainEvent, Repository, SnapshotPolicy};
use serde::{Deserialize, Serialize};

use crate::sample::{Account, AccountEvent, Command::Deposit, at, commit, refused};
use crate::store::Store;

on_every_back_end!(
    a_new_field_is_filled_by_a_replay_and_the_snapshot_replaced,
    an_old_writer_neither_decides_without_a_new_field_nor_overwrites_it,
    a_raised_version_is_replayed_and_kept_from_older_builds,
    after_a_compaction_loading_fails_until_there_is_a_migration,
    the_order_of_a_set_does_not_make_a_snapshot_stale,
);

#[derive(Serialize, Deserialize)]
enum LaterEvent {
    #[serde(rename = "account:deposited")]
    Deposited { cents: i64 },
    #[serde(rename = "account:frozen")]
    Frozen,
}

impl DomainEvent for LaterEvent {
    const ENTITY_TYPE: &'static str = AccountEvent::ENTITY_TYPE;
}

/// A later [`Account`]. `None` freezes it.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Later<const VERSION: u32> {
    cents: i64,
    notes: String,
    #[serde(default)]
    amounts: HashSet<i64>,
    #[serde(default)]
    is_frozen: bool,
}

impl<const VERSION: u32> Aggregate for Later<VERSION> {
    type Event = LaterEvent;
    type Command = Option<i64>;
    type Rejection = &'static str;

    const SNAPSHOT_VERSION: u32 = VERSION;

    fn decide(&self, command: &Option<i64>) -> Result<Vec<LaterEvent>, &'static str> {
        Ok(vec![command.map_or(LaterEvent::Frozen, |cents| {
            LaterEvent::Deposited { cents }
        })])
    }

    fn evolve(&mut self, event: &LaterEvent) {
        match *event {
            LaterEvent::Deposited { cents } => {
                self.cents += cents * i64::from(VERSION);
                self.amounts.insert(cents);
            }
            LaterEvent::Frozen => self.is_frozen = true,
        }
    }
}

const OLD: &str = r#"{"cents":6,"notes":""}"#;

/// The stream `a`, with deposits of 1, 2 and 3 and the first build's snapshot.
async fn opened(store: &Store) -> std::sync::Arc<dyn foldstream_log::EventLog> {
    let log = store.open().await;
    log.commit(&commit("a", 1..=3).with_snapshot(1, OLD).into())
        .await
        .unwrap();
    log
}

async fn stored(log: &dyn foldstream_log::EventLog) -> (i64, String) {
    let snapshot = log.read_snapshot(&"a".into()).await.unwrap().unwrap();
    (
        snapshot.event_sequence.get(),
        String::from_utf8(snapshot.payload).unwrap(),
    )
}

async fn a_new_field_is_filled_by_a_replay_and_the_snapshot_replaced(store: &Store) {
    let log = opened(store).await;
    let state = Repository::<Later<1>>::new(log.clone())
        .execute("a", &Some(4))
        .await
        .unwrap()
        .state;
    assert_eq!((state.cents, state.amounts.len()), (10, 4));
    assert_eq!(stored(&*log).await.0, 4);
}

async fn an_old_writer_neither_decides_without_a_new_field_nor_overwrites_it(store: &Store) {
    let log = opened(store).await;
    Repository::<Later<1>>::new(log.clone())
        .execute("a", &None)
        .await
        .unwrap();
    let before = stored(&*log).await;
    let old = Repository::<Account>::new(log.clone())
        .execute("a", &Deposit(vec![1]))
        .await;
    assert!(matches!(old, Err(CommandError::Log(error)) if error.kind() == Replay));
    assert_eq!(stored(&*log).await, before);
}

async fn a_raised_version_is_replayed_and_kept_from_older_builds(store: &Store) {
    let log = store.open().await;
    let first = Repository::<Later<1>>::new(log.clone()).with_snapshots(SnapshotPolicy::Every(1));
    first.execute("a", &Some(5)).await.unwrap();
    let second = Repository::<Later<2>>::new(log.clone());
    assert_eq!(second.execute("a", &Some(5)).await.unwrap().state.cents, 20);
    let frozen_form =
        r#"foldstream-version:2:{"cents":20,"notes":"","amounts":[5],"is_frozen":false}"#;
    assert_eq!(stored(&*log).await, (2, frozen_form.to_owned()));

    assert_eq!(first.execute("a", &Some(5)).await.unwrap().state.cents, 15);
    assert!(
        !first
            .save_snapshot(&mut first.load("a").await.unwrap())
            .await
            .unwrap()
    );
    log.compact(&"a".into(), at(2)).await.unwrap();
    assert_eq!(second.load("a").await.unwrap().state.cents, 30);
}

async fn after_a_compaction_loading_fails_until_there_is_a_migration(store: &Store) {
    let log = opened(store).await;
    log.compact(&"a".into(), at(3)).await.unwrap();
    let later = Repository::<Later<1>>::new(log.clone());
    let error = refused(later.load("a").await, Snapshot).to_string();
    assert!(
        error.contains("its events through 3 are compacted"),
        "{error}"
    );

    let migrating = later
        .clone()
        .with_snapshot_migration(|_, json| serde_json::from_slice(json).ok());
    migrating.execute("a", &Some(4)).await.unwrap();
    assert_eq!(later.load("a").await.unwrap().state.cents, 10);
}

async fn the_order_of_a_set_does_not_make_a_snapshot_stale(store: &Store) {
    let log = store.open().await;
    let state = r#"{"is_frozen":false, "amounts":[9,1,8,2,7,3,6,4,5], "notes":"", "cents":45}"#;
    log.commit(&commit("a", 1..=9).with_snapshot(1, state).into())
        .await
        .unwrap();
    log.compact(&"a".into(), at(9)).await.unwrap();
    assert_eq!(
        Repository::<Later<1>>::new(log)
            .load("a")
            .await
            .unwrap()
            .state
            .cents,
        45
    );
}
