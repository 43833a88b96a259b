//! What only a database can hold: drift, other writers' features and locks, and large pages.

use foldstream_log::ErrorKind::{
    InvalidRecord, RebuildInProgress, StreamHeadsNotMigrated, UnsupportedFeature,
};
use foldstream_log::{Commit, Details, ManifestChange, Transaction};

use crate::sample::*;
use crate::store::Store;

on_databases!(
    a_head_that_disagrees_with_the_events_is_drift,
    drift_outranks_a_gap_and_a_conflict,
    unsupported_features_stop_writes_but_not_reads,
    a_log_without_heads_can_be_read_but_not_written,
    a_rebuild_stops_commits_even_after_its_lease,
    a_malformed_manifest_is_reported,
    large_events_come_in_bounded_pages,
);

async fn a_head_that_disagrees_with_the_events_is_drift(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=3)).await.unwrap();
    for (head, sequence) in [
        // The head update fails, with the head below, above or absent.
        (Some(2), 4),
        (Some(5), 4),
        (None, 4),
        // It passes, and the event is there already.
        (Some(1), 2),
        (None, 1),
    ] {
        store.set_head("a", head).await;
        assert_eq!(
            drift(log.commit(&write("a", sequence..=sequence)).await),
            (head, 3)
        );
        assert_eq!(
            drift(log.commit(&Transaction::new().fence(fence("a", 3))).await),
            (head, 3)
        );
        assert_eq!(log.head(&"a".into()).await.unwrap(), at(head.unwrap_or(0)));
    }
}

async fn drift_outranks_a_gap_and_a_conflict(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=1).commit(commit("z", 1..=2)))
        .await
        .unwrap();
    store.set_head("z", Some(1)).await;

    let others = || write("a", 1..=1).commit(commit("b", 5..=5));
    assert_eq!(
        drift(log.commit(&others().commit(commit("z", 3..=3))).await),
        (Some(1), 2)
    );
    assert_eq!(
        drift(log.commit(&others().fence(fence("z", 2))).await),
        (Some(1), 2)
    );
}

async fn unsupported_features_stop_writes_but_not_reads(store: &Store) {
    let warm = store.open().await;
    warm.commit(&commit("a", 1..=1).with_snapshot(1, "{}").into())
        .await
        .unwrap();
    store
        .set_features(2, r#"{"stream-heads":2,"journal":1}"#)
        .await;

    for log in [warm, store.open().await] {
        let error = refused(log.commit(&write("a", 2..=2)).await, UnsupportedFeature);
        let offending = vec![("journal".into(), 1), ("stream-heads".into(), 2)];
        assert_eq!(error.details(), Some(&Details::Features(offending)));
        assert!(!error.is_retryable());
        refused(
            log.write_snapshot(&snapshot("a", 2, 1)).await,
            UnsupportedFeature,
        );
        refused(log.compact(&"a".into(), at(1)).await, UnsupportedFeature);
        refused(log.initialize().await, UnsupportedFeature);
        assert_eq!(stored(&*log, "a").await, [1]);
    }
    let change = ManifestChange::AddHistoryDependent(vec![ACCOUNT.into()]);
    assert_eq!(
        store
            .open()
            .await
            .change_manifest(&change)
            .await
            .unwrap()
            .features
            .len(),
        2
    );
}

async fn a_log_without_heads_can_be_read_but_not_written(store: &Store) {
    let warm = store.open().await;
    warm.commit(&write("a", 1..=2)).await.unwrap();
    store.set_head("a", None).await;
    store.set_features(2, "{}").await;

    for log in [warm, store.open().await] {
        refused(log.commit(&write("b", 1..=1)).await, StreamHeadsNotMigrated);
        refused(log.initialize().await, StreamHeadsNotMigrated);
        assert_eq!(stored(&*log, "a").await, [1, 2]);
        assert_eq!(
            numbers(&log.read_latest(&"a".into(), 1).await.unwrap()),
            [2]
        );
        assert_eq!(log.manifest().await.unwrap().version, 2);
    }
}

async fn a_rebuild_stops_commits_even_after_its_lease(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=2)).await.unwrap();
    store.set_rebuilding(true).await;

    for transaction in [write("a", 3..=3), write("a", 1..=1), write("a", 9..=9)] {
        assert!(refused(log.commit(&transaction).await, RebuildInProgress).is_retryable());
    }
    assert!(log.write_snapshot(&snapshot("a", 1, 2)).await.unwrap());
    assert_eq!(log.compact(&"a".into(), at(1)).await.unwrap(), 1);

    store.set_rebuilding(false).await;
    log.commit(&write("a", 3..=3)).await.unwrap();
}

async fn a_malformed_manifest_is_reported(store: &Store) {
    store.open().await.initialize().await.unwrap();
    store.set_features(2, r#"{"stream-heads":"1"}"#).await;
    refused(
        store.open().await.commit(&write("a", 1..=1)).await,
        InvalidRecord,
    );
}

async fn large_events_come_in_bounded_pages(store: &Store) {
    let log = store.open().await;
    let mut large = events("a", 1..=6);
    large
        .iter_mut()
        .for_each(|event| event.payload = vec![b'x'; 300_000]);
    log.commit(&Commit::new("a", large).into()).await.unwrap();

    let page = log.read_page(&"a".into(), at(0), None, 100).await.unwrap();
    assert!(
        page.more && (1..=4).contains(&page.events.len()),
        "{}",
        page.events.len()
    );
    assert_eq!(stored(&*log, "a").await, [1, 2, 3, 4, 5, 6]);
}
