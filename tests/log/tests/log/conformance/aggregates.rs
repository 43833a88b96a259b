//! Loading, deciding and committing.

use foldstream_log::ErrorKind::{FenceConflict, InvalidArgument, Replay, Snapshot};
use foldstream_log::{
    Append, CommandError, Details, Metadata, NewEvent, Position, ReplayPhase, Repository,
    SnapshotPolicy, Transaction, Upcasters,
};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::sample::{Command::Deposit, *};
use crate::store::Store;

on_every_back_end!(
    a_command_is_decided_on_the_stored_state,
    a_load_starts_from_the_snapshot,
    racing_commands_are_decided_again,
    a_snapshot_that_does_not_fit_is_left_out,
    a_broken_snapshot_can_be_replaced,
    a_load_never_passes_over_an_event,
    old_events_are_upcast_on_loading,
    aggregates_join_in_one_transaction,
);

async fn a_command_is_decided_on_the_stored_state(store: &Store) {
    let log = store.open().await;
    let accounts = Repository::<Account>::new(log.clone());
    let mut metadata = Metadata::default();
    metadata.principal_id = Some("teller".into());

    let done = accounts
        .execute_with("a", &Deposit(vec![5, 7]), &metadata)
        .await
        .unwrap();
    assert_eq!((done.state.cents, done.events.len()), (12, 2));
    assert_eq!(done.position, Position::new("a", at(2)));
    let rejected = accounts.execute("a", &Deposit(vec![-13])).await;
    assert!(matches!(rejected, Err(CommandError::Rejected("overdrawn"))));
    assert_eq!(
        accounts
            .execute("a", &Deposit(vec![]))
            .await
            .unwrap()
            .position
            .sequence,
        at(2)
    );

    let last = log.read_latest(&"a".into(), 1).await.unwrap().remove(0);
    assert!(last.sequence == at(2) && last.time().is_some() && !last.metadata.commit_id.is_empty());
    assert_eq!(last.metadata.principal_id, metadata.principal_id);
}

async fn a_load_starts_from_the_snapshot(store: &Store) {
    let log = store.open().await;
    let accounts = Repository::<Account>::new(log.clone());
    for _ in 0..4 {
        accounts
            .execute("a", &Deposit(vec![1, 1, 1]))
            .await
            .unwrap();
    }
    let never = accounts.clone().with_snapshots(SnapshotPolicy::Never);
    never.execute("a", &Deposit(vec![1; 5])).await.unwrap();

    let snapshot = log.read_snapshot(&"a".into()).await.unwrap().unwrap();
    assert_eq!((snapshot.counter, snapshot.event_sequence), (2, at(12)));
    assert_eq!(snapshot.payload, br#"{"cents":12}"#);
    log.compact(&"a".into(), at(12)).await.unwrap();
    let loaded = accounts.load("a").await.unwrap();
    assert_eq!((loaded.state.cents, loaded.head), (17, at(17)));
    assert_eq!(gap(accounts.replay("a").await), (0, 13));
}

async fn racing_commands_are_decided_again(store: &Store) {
    let accounts = Repository::<Account>::new(store.open().await).with_retry(PERSISTENT);
    accounts.execute("a", &Deposit(vec![6])).await.unwrap();

    let withdrawal = Deposit(vec![-1]);
    let results = join_all((0..10).map(|_| accounts.execute("a", &withdrawal))).await;

    let rejected = results
        .iter()
        .filter(|result| matches!(result, Err(CommandError::Rejected(_))));
    assert_eq!((results.iter().flatten().count(), rejected.count()), (6, 4));
    assert_eq!(accounts.load("a").await.unwrap().state.cents, 0);
}

async fn a_snapshot_that_does_not_fit_is_left_out(store: &Store) {
    let log = store.open().await;
    let accounts = Repository::<Account>::new(log.clone()).with_snapshots(SnapshotPolicy::Every(1));
    accounts
        .execute("many", &Deposit(vec![1; 97]))
        .await
        .unwrap();
    assert_eq!(log.read_snapshot(&"many".into()).await.unwrap(), None);

    for _ in 0..2 {
        accounts
            .execute("large", &Command::Note("x".repeat(200_000)))
            .await
            .unwrap();
    }
    assert_eq!(
        log.read_snapshot(&"large".into())
            .await
            .unwrap()
            .unwrap()
            .event_sequence,
        at(1)
    );
    assert_eq!(
        accounts.load("large").await.unwrap().state.notes.len(),
        400_000
    );
}

async fn a_broken_snapshot_can_be_replaced(store: &Store) {
    let log = store.open().await;
    let accounts = Repository::<Account>::new(log.clone());
    log.commit(
        &commit("a", 1..=3)
            .with_snapshot(1, r#"{"cents":"secret"}"#)
            .into(),
    )
    .await
    .unwrap();
    assert_eq!(accounts.load("a").await.unwrap().state.cents, 6);
    log.commit(
        &commit("compacted", 1..=3)
            .with_snapshot(1, r#"{"cents":"secret"}"#)
            .into(),
    )
    .await
    .unwrap();
    log.compact(&"compacted".into(), at(1)).await.unwrap();
    assert!(
        !refused(accounts.load("compacted").await, Snapshot)
            .to_string()
            .contains("secret")
    );

    assert!(
        accounts
            .save_snapshot(&mut accounts.replay("a").await.unwrap())
            .await
            .unwrap()
    );

    assert_eq!(
        accounts
            .execute("a", &Deposit(vec![1, 1]))
            .await
            .unwrap()
            .state
            .cents,
        8
    );
    log.compact(&"a".into(), at(5)).await.unwrap();
    // With no event left, a replay must not pass for a new account.
    assert_eq!(gap(accounts.replay("a").await), (0, 6));
}

async fn a_load_never_passes_over_an_event(store: &Store) {
    let log = store.open().await;
    let accounts = Repository::<Account>::new(log.clone());
    log.commit(&write("holed", 1..=3)).await.unwrap();
    store.remove_event("holed", 2).await;
    assert_eq!(gap(accounts.load("holed").await), (1, 3));

    log.append(append("newer", 1).event(NewEvent::new("account:frozen", "{}")))
        .await
        .unwrap();
    let error = refused(accounts.load("newer").await, Replay);
    assert!(
        error
            .to_string()
            .contains(r#"decode event 2 ("account:frozen", version 1)"#),
        "{error}"
    );

    log.append(Append::new("other", "parcel").event(deposit(1)))
        .await
        .unwrap();
    refused(accounts.load("other").await, InvalidArgument);
}

async fn old_events_are_upcast_on_loading(store: &Store) {
    let log = store.open().await;
    let old = write_edited("a", |event| {
        (event.version, event.payload) = (0, br#"{"pounds":2}"#.into())
    });
    log.commit(&old).await.unwrap();
    let accounts = Repository::<Account>::new(log);
    let phase = |error: foldstream_log::Error| match error.details() {
        Some(&Details::Replay {
            phase, version: 0, ..
        }) => phase,
        _ => panic!("{error:?}"),
    };
    assert_eq!(
        phase(accounts.load("a").await.unwrap_err()),
        ReplayPhase::Decode
    );

    let wrong = Upcasters::new().with(ACCOUNT, "account:deposited", 0, |cents: i64| cents);
    let failed = accounts
        .clone()
        .with_upcasters(wrong.clone())
        .load("a")
        .await;
    assert_eq!(phase(failed.unwrap_err()), ReplayPhase::Upcast);

    let mended = wrong.with(
        ACCOUNT,
        "account:deposited",
        0,
        |old: Value| json!({"cents": old["pounds"].as_i64().map(|pounds| pounds * 100)}),
    );
    assert_eq!(
        accounts
            .with_upcasters(mended)
            .load("a")
            .await
            .unwrap()
            .state
            .cents,
        200
    );
}

async fn aggregates_join_in_one_transaction(store: &Store) {
    let log = store.open().await;
    let accounts = Repository::<Account>::new(log.clone());
    let transfer = async || {
        let (mut transaction, stamp) = (Transaction::new(), log.stamp());
        for (id, cents) in [("from", -3), ("to", 3)] {
            let mut loaded = accounts.load(id).await.unwrap();
            let commit =
                accounts.prepare(&mut loaded, &[AccountEvent::Deposited { cents }], &stamp);
            transaction = transaction.commit(commit.unwrap());
        }
        transaction.fence(accounts.load("guarantor").await.unwrap().fence())
    };
    let stale = transfer().await;
    accounts
        .execute("guarantor", &Deposit(vec![1]))
        .await
        .unwrap();
    refused(log.commit(&stale).await, FenceConflict);

    log.commit(&transfer().await).await.unwrap();
    assert_eq!(accounts.load("to").await.unwrap().state.cents, 3);
}
