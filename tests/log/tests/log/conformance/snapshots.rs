//! Snapshots, compaction, and the part of the manifest that guards it.

use foldstream_log::ErrorKind::{
    CompactionUncovered, Conflict, HistoryDependentProjection, InvalidArgument,
    StreamHeadsNotMigrated,
};
use foldstream_log::{Details, ManifestChange};
use futures::future::join_all;

use crate::sample::*;
use crate::store::Store;

on_every_back_end!(
    the_snapshots_of_commits_form_a_chain,
    a_lone_snapshot_never_replaces_a_newer_one,
    compaction_deletes_only_what_the_snapshot_covers,
    a_history_dependent_type_is_not_compacted,
    compaction_never_initializes,
    racing_changes_to_the_manifest_all_count,
);

async fn the_snapshots_of_commits_form_a_chain(store: &Store) {
    let log = store.open().await;
    let with = |sequences, counter| commit("a", sequences).with_snapshot(counter, "{}").into();
    refused(log.commit(&with(1..=2, 2)).await, Conflict);
    log.commit(&with(1..=2, 1)).await.unwrap();
    for counter in [1, 3] {
        refused(log.commit(&with(3..=5, counter)).await, Conflict);
    }
    assert_eq!(stored(&*log, "a").await, [1, 2]);

    log.commit(&with(3..=5, 2)).await.unwrap();
    assert_eq!(
        log.read_snapshot(&"a".into()).await.unwrap(),
        Some(snapshot("a", 2, 5))
    );
}

async fn a_lone_snapshot_never_replaces_a_newer_one(store: &Store) {
    let log = store.open().await;
    assert!(log.write_snapshot(&snapshot("empty", 1, 0)).await.unwrap());
    log.commit(&write("a", 1..=5)).await.unwrap();

    for (counter, through, is_written) in [(7, 4, true), (8, 3, false), (2, 4, true)] {
        assert_eq!(
            log.write_snapshot(&snapshot("a", counter, through))
                .await
                .unwrap(),
            is_written
        );
    }
    assert_eq!(
        drift(log.write_snapshot(&snapshot("a", 3, 6)).await),
        (Some(5), 6)
    );
    assert_eq!(
        drift(log.write_snapshot(&snapshot("absent", 1, 1)).await),
        (None, 1)
    );
    refused(
        log.write_snapshot(&snapshot("a", 0, 5)).await,
        InvalidArgument,
    );
    refused(
        log.write_snapshot(&snapshot("a", 3, -1)).await,
        InvalidArgument,
    );
    assert_eq!(
        log.read_snapshot(&"a".into()).await.unwrap(),
        Some(snapshot("a", 2, 4))
    );
}

async fn compaction_deletes_only_what_the_snapshot_covers(store: &Store) {
    let (log, id) = (store.open().await, "a".into());
    log.commit(&write("a", 1..=60)).await.unwrap();
    let error = refused(log.compact(&id, at(1)).await, CompactionUncovered);
    assert!(matches!(
        error.details(),
        Some(Details::Uncovered { covered: None, .. })
    ));
    log.commit(&commit("a", 61..=120).with_snapshot(1, "{}").into())
        .await
        .unwrap();
    refused(log.compact(&id, at(121)).await, CompactionUncovered);

    for (through, deleted) in [(0, 0), (118, 118), (118, 0)] {
        assert_eq!(log.compact(&id, at(through)).await.unwrap(), deleted);
    }
    assert_eq!(stored(&*log, "a").await, [119, 120]);

    // With no event left, the head and the snapshot still hold the stream's place.
    assert_eq!(log.compact(&id, at(120)).await.unwrap(), 2);
    refused(log.commit(&write("a", 1..=1)).await, Conflict);
    assert_eq!(log.append(append("a", 1)).await.unwrap().sequence, at(121));
}

async fn a_history_dependent_type_is_not_compacted(store: &Store) {
    let (log, operator) = (store.open().await, store.open().await);
    log.commit(&commit("a", 1..=2).with_snapshot(1, "{}").into())
        .await
        .unwrap();
    let add = ManifestChange::AddHistoryDependent(vec![ACCOUNT.into()]);
    for _ in 0..2 {
        assert_eq!(operator.change_manifest(&add).await.unwrap().version, 2);
    }
    assert!(
        !refused(
            log.compact(&"a".into(), at(2)).await,
            HistoryDependentProjection
        )
        .is_retryable()
    );
    // A writer that cached the old manifest carries on.
    log.append(append("a", 1)).await.unwrap();

    let remove = ManifestChange::RemoveHistoryDependent(vec![ACCOUNT.into()]);
    assert_eq!(operator.change_manifest(&remove).await.unwrap().version, 3);
    assert_eq!(log.compact(&"a".into(), at(2)).await.unwrap(), 2);
}

async fn compaction_never_initializes(store: &Store) {
    let log = store.open().await;
    refused(
        log.compact(&"a".into(), at(1)).await,
        StreamHeadsNotMigrated,
    );
    assert_eq!(log.manifest().await.unwrap().version, 0);
}

async fn racing_changes_to_the_manifest_all_count(store: &Store) {
    let log = store.open().await;
    log.initialize().await.unwrap();
    let types = ["<a>", "b", "c", "é"].map(String::from);
    let changes = types
        .clone()
        .map(|name| ManifestChange::AddHistoryDependent(vec![name]));
    for changed in join_all(changes.iter().map(|change| log.change_manifest(change))).await {
        changed.unwrap();
    }
    let manifest = log.manifest().await.unwrap();
    assert!(manifest.is_initialized());
    assert_eq!(
        (manifest.version, manifest.history_dependent),
        (5, types.into())
    );
}
