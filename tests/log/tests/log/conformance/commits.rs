//! Commits to one stream, and the checks before them.

use foldstream_log::ErrorKind::{Conflict, InvalidArgument, InvalidCommit, ReservedEntityId};
use foldstream_log::{
    Append, Commit, Details, Event, Metadata, NewEvent, Origin, Position, Read, Segment,
};
use futures::future::join_all;

use crate::sample::*;
use crate::store::Store;

on_every_back_end!(
    events_come_back_as_they_were_written,
    an_append_numbers_and_stamps_its_events,
    a_stale_commit_is_a_conflict_and_an_early_one_a_gap,
    a_malformed_commit_writes_nothing,
    ids_are_refused_by_prefix_and_length,
    the_budget_is_exact,
    a_commit_without_events_does_nothing,
    racing_writers_leave_no_hole_and_no_repeat,
    one_of_many_initializers_declares_the_store,
    a_transaction_is_recognized_by_its_commit_id,
);

async fn events_come_back_as_they_were_written(store: &Store) {
    let log = store.open().await;
    let id = "a:b '\"; -- #ttl \\ {,} é\u{2028}\n";
    let mut event = Event::new(
        id,
        at(1),
        "NULL",
        "<&>",
        " { \"n\" : 1.50, \"s\":\"<\0\" }\n",
    );
    event.version = i64::MAX;
    let metadata = &mut event.metadata;
    (metadata.command_id, metadata.causation_id) = (Some(String::new()), Some("c".into()));
    metadata.origin = Some(Origin::new("api", "POST /a"));
    metadata.trace = Some([("traceparent".into(), "\\u0000".into())].into());
    metadata.extensions = [("evt.journal".into(), "😀".into())].into();
    let written = [event, Event::new(id, at(2), "NULL", "", "")];

    let receipt = log
        .commit(&Commit::new(id, written.clone()).into())
        .await
        .unwrap();

    assert_eq!(receipt.positions, [Position::new(id, at(2))]);
    assert_eq!(log.read_all(Read::new(id)).await.unwrap(), written);
    assert_eq!(log.head(&id.into()).await.unwrap(), at(2));
}

async fn an_append_numbers_and_stamps_its_events(store: &Store) {
    let log = store.open().await;
    let mut metadata = Metadata::default();
    (metadata.command_id, metadata.address) = (Some("cmd-1".into()), Some(String::new()));
    log.append(append("a", 1).event(deposit(2)).metadata(metadata))
        .await
        .unwrap();
    assert_eq!(
        log.append(append("a", 3)).await.unwrap(),
        Position::new("a", at(3))
    );

    let events = log.read_all(Read::new("a")).await.unwrap();
    let [first, second, third] = &events[..] else {
        panic!("{events:?}")
    };
    assert_eq!(first.metadata, second.metadata);
    assert_eq!(first.metadata.causation_id.as_deref(), Some("cmd-1"));
    assert_eq!(first.metadata.address, None);
    assert_ne!(first.metadata.commit_id, third.metadata.commit_id);
    assert!(ulid::Ulid::from_string(&third.metadata.commit_id).is_ok());
    assert_eq!(third.metadata.timestamp.len(), "2026-01-02T03:04:05Z".len());
    assert!(third.time().is_some());

    refused(log.append(append("a", 4).after(at(2))).await, Conflict);
    assert_eq!(
        log.append(append("a", 4).after(at(3)))
            .await
            .unwrap()
            .sequence,
        at(4)
    );
}

async fn a_stale_commit_is_a_conflict_and_an_early_one_a_gap(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=3)).await.unwrap();

    for stale in [1..=1, 3..=5] {
        let error = refused(log.commit(&write("a", stale)).await, Conflict);
        assert!(error.is_retryable());
        assert_eq!(error.entity_id(), Some(&"a".into()));
    }
    assert_eq!(gap(log.commit(&write("a", 5..=6)).await), (3, 5));
    assert_eq!(gap(log.commit(&write("new", 2..=2)).await), (0, 2));
    assert_eq!(
        gap(log.commit(&write("a", i64::MAX..=i64::MAX)).await),
        (3, i64::MAX)
    );
    assert_eq!(stored(&*log, "a").await, [1, 2, 3]);
}

async fn a_malformed_commit_writes_nothing(store: &Store) {
    let log = store.open().await;
    let second = |edit: fn(&mut Event)| {
        let mut events = events("a", 1..=2);
        edit(&mut events[1]);
        Commit::new("a", events)
    };
    for commit in [
        commit("a", 0..=1),
        commit("a", 1..=1).with_snapshot(0, "{}"),
        Commit::new("b", events("a", 1..=1)),
        Commit::new("a", [events("a", 1..=1), events("a", 3..=3)].concat()),
        Commit::new("a", [events("a", 1..=1), events("a", 1..=1)].concat()),
        second(|event| event.entity_type = "other".into()),
        second(|event| event.id = "a:02".into()),
    ] {
        assert!(!refused(log.commit(&commit.into()).await, InvalidCommit).is_retryable());
    }
    for commit in [
        second(|event| event.payload = vec![b'a', 0xff]),
        commit("a", 1..=1).with_snapshot(1, [b'a', 0xff]),
    ] {
        let error = refused(log.commit(&commit.into()).await, InvalidArgument);
        assert!(
            error.to_string().contains("UTF-8, and byte 1 of 2"),
            "{error}"
        );
    }
    for append in [
        Append::new("a", "").event(deposit(1)),
        Append::new("a", ACCOUNT).event(NewEvent::new("", "{}")),
        Append::new("a", ACCOUNT).event(deposit(1).with_version(0)),
    ] {
        refused(log.append(append).await, InvalidArgument);
    }
    assert!(!log.manifest().await.unwrap().is_initialized());
    assert!(stored(&*log, "a").await.is_empty());
}

async fn ids_are_refused_by_prefix_and_length(store: &Store) {
    let log = store.open().await;
    for (id, kind) in [
        ("SYSTEM#FEATURES", ReservedEntityId),
        ("command-outcome#1", ReservedEntityId),
        ("", InvalidArgument),
        (&"é".repeat(1025), InvalidArgument),
    ] {
        refused(log.commit(&write(id, 1..=1)).await, kind);
        refused(
            log.commit(&write("a", 1..=1).fence(fence(id, 0))).await,
            kind,
        );
        refused(log.append(append(id, 1)).await, kind);
        refused(log.write_snapshot(&snapshot(id, 1, 0)).await, kind);
        refused(log.compact(&id.into(), at(1)).await, kind);
    }
    let error = refused(log.head(&"x".repeat(2049).into()).await, InvalidArgument);
    assert!(matches!(
        error.details(),
        Some(Details::Length {
            bytes: 2049,
            limit: 2048,
            ..
        })
    ));
    assert!(stored(&*log, "SYSTEM#OTHER").await.is_empty());

    // Random text, which PostgreSQL cannot compress to fit its index.
    let longest: String = (0..128)
        .map(|_| ulid::Ulid::generate().to_string().split_off(10))
        .collect();
    for id in ["system#lower-case", "SYSTEM", &longest] {
        log.append(append(id, 1)).await.unwrap();
    }
    assert_eq!(
        log.list_streams(Segment::ALL, None, 10)
            .await
            .unwrap()
            .streams
            .len(),
        3
    );
}

async fn the_budget_is_exact(store: &Store) {
    let log = store.open().await;
    let measured = async |transaction| budget(log.commit(&transaction).await);
    assert_eq!(measured(write("a", 1..=98)).await.0, 101);
    assert_eq!(
        measured(commit("a", 1..=97).with_snapshot(1, "{}").into())
            .await
            .0,
        101
    );
    log.commit(&write("a", 1..=97)).await.unwrap();

    let sized = |bytes| write_edited("b", |event| event.payload = vec![b'x'; bytes]);
    let overhead = measured(sized(380_000)).await.2 - 380_000;
    assert_eq!(measured(sized(380_001 - overhead)).await.2, 380_001);
    log.commit(&sized(380_000 - overhead)).await.unwrap();

    let mut many = events("c", 1..=11);
    many.iter_mut()
        .for_each(|event| event.payload = vec![b'x'; 350_000]);
    let (actions, bytes, largest) = measured(Commit::new("c", many).into()).await;
    assert!(actions == 14 && bytes > 3_850_000 && largest < 380_000);
}

async fn a_commit_without_events_does_nothing(store: &Store) {
    let log = store.open().await;
    let empty = Commit::new("a", []).with_snapshot(1, "{}");
    assert!(
        log.commit(&empty.into())
            .await
            .unwrap()
            .positions
            .is_empty()
    );
    assert_eq!(log.read_snapshot(&"a".into()).await.unwrap(), None);

    log.commit(&write("a", 1..=2)).await.unwrap();
    assert_eq!(
        log.append(Append::new("a", ACCOUNT)).await.unwrap(),
        Position::new("a", at(2))
    );
}

async fn racing_writers_leave_no_hole_and_no_repeat(store: &Store) {
    let logs = [store.open().await, store.open().await];
    let writers = (0..32).map(|writer: i64| {
        let pair = append("hot", writer)
            .event(deposit(writer))
            .retry(PERSISTENT);
        logs[writer as usize % 2].append(pair)
    });
    let positions = join_all(writers).await;

    let events = logs[0].read_all(Read::new("hot")).await.unwrap();
    assert_eq!(numbers(&events), (1..=64).collect::<Vec<_>>());
    for (writer, position) in (0..).zip(positions) {
        let last = position.unwrap().sequence.get() as usize;
        assert!(
            events[last - 2..last]
                .iter()
                .all(|event| event.payload == deposit(writer).payload)
        );
    }
}

async fn one_of_many_initializers_declares_the_store(store: &Store) {
    let initializers = (0..6).map(async |writer| {
        let log = store.open().await;
        let declared = log.initialize().await.unwrap();
        log.append(append(&format!("a{writer}"), 1)).await.unwrap();
        declared
    });
    assert_eq!(
        join_all(initializers)
            .await
            .iter()
            .filter(|declared| **declared)
            .count(),
        1
    );

    let manifest = store.open().await.manifest().await.unwrap();
    assert_eq!(
        (manifest.version, manifest.features),
        (1, [("stream-heads".into(), 1)].into())
    );
}

async fn a_transaction_is_recognized_by_its_commit_id(store: &Store) {
    let log = store.open().await;
    let (ours, theirs) = (write("a", 1..=2), write("a", 1..=2));
    assert!(!log.is_written(&ours).await.unwrap());
    log.commit(&ours).await.unwrap();
    assert!(log.is_written(&ours).await.unwrap());
    assert!(!log.is_written(&theirs).await.unwrap());

    let anonymous = write_edited("a", |event| event.metadata.commit_id.clear());
    refused(log.is_written(&anonymous).await, InvalidArgument);

    // "No" would have the caller append it again.
    log.write_snapshot(&snapshot("a", 1, 2)).await.unwrap();
    log.compact(&"a".into(), at(2)).await.unwrap();
    refused(
        log.is_written(&ours).await,
        foldstream_log::ErrorKind::Backend,
    );
}
