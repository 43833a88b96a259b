//! Several streams at once, and fences.

use foldstream_log::ErrorKind::{Conflict, FenceConflict, InvalidCommit, RetentionConflict};
use foldstream_log::{Commit, Details, ManifestChange, Position, Provenance, Read, Transaction};
use futures::future::join_all;

use crate::sample::*;
use crate::store::Store;

on_every_back_end!(
    a_transaction_is_all_or_nothing,
    a_fence_holds_while_the_head_stands,
    a_malformed_transaction_is_refused,
    failures_are_ranked,
    a_type_that_expires_cannot_be_fenced,
    opposed_transactions_do_not_deadlock,
    opposed_fences_let_only_one_through,
);

async fn a_transaction_is_all_or_nothing(store: &Store) {
    let log = store.open().await;
    let both = write("b", 1..=2)
        .commit(commit("a", 1..=1))
        .commit(Commit::new("idle", []));
    let positions = log.commit(&both).await.unwrap().positions;
    assert_eq!(
        positions,
        [Position::new("a", at(1)), Position::new("b", at(2))]
    );

    refused(
        log.commit(&write("a", 2..=2).commit(commit("b", 2..=2)))
            .await,
        Conflict,
    );
    let stale_snapshot = commit("b", 3..=3).with_snapshot(2, "{}");
    refused(
        log.commit(&write("a", 2..=2).commit(stale_snapshot)).await,
        Conflict,
    );
    assert_eq!(
        (stored(&*log, "a").await, stored(&*log, "b").await),
        (vec![1], vec![1, 2])
    );
    assert_eq!(log.head(&"a".into()).await.unwrap(), at(1));
}

async fn a_fence_holds_while_the_head_stands(store: &Store) {
    let log = store.open().await;
    log.commit(&write("read", 1..=2)).await.unwrap();
    log.commit(
        &write("a", 1..=1)
            .fence(fence("read", 2))
            .fence(fence("absent", 0)),
    )
    .await
    .unwrap();
    // The head update stands in for a fence on a written stream, whatever that says.
    log.commit(&write("a", 2..=2).fence(fence("a", 77)))
        .await
        .unwrap();
    log.commit(&Transaction::new().fence(fence("read", 2)))
        .await
        .unwrap();

    for (id, head) in [("read", 1), ("read", 0), ("read", 3), ("absent", 1)] {
        let error = refused(
            log.commit(&write("a", 3..=3).fence(fence(id, head))).await,
            FenceConflict,
        );
        assert!(error.is_retryable() && error.is_conflict());
        assert_eq!(error.entity_id(), Some(&id.into()));
        assert!(matches!(error.details(), Some(Details::Fence { head: h, .. }) if *h == at(head)));
    }
    let callers = Transaction::new().fence(fence("read", 1).with_provenance(Provenance::Caller));
    assert!(!refused(log.commit(&callers).await, FenceConflict).is_retryable());
    assert_eq!(stored(&*log, "a").await, [1, 2]);
}

async fn a_malformed_transaction_is_refused(store: &Store) {
    let log = store.open().await;
    for transaction in [
        write("a", 1..=1).commit(commit("a", 2..=2)),
        write("a", 1..=1).fence(fence("b", 0)).fence(fence("b", 0)),
        write("a", 1..=1).fence(fence("b", -1)),
        write("a", 1..=1).fence(fence("b", i64::MAX)),
        write("a", 1..=1).commit(Commit::new("b", []).with_snapshot(1, "{}")),
    ] {
        refused(transaction.validate(), InvalidCommit);
        refused(log.commit(&transaction).await, InvalidCommit);
    }
}

async fn failures_are_ranked(store: &Store) {
    let log = store.open().await;
    let seed = write("a", 1..=1)
        .commit(commit("b", 1..=1))
        .commit(commit("c", 1..=1));
    log.commit(&seed).await.unwrap();

    assert_eq!(
        gap(log
            .commit(&write("a", 1..=1).commit(commit("b", 4..=4)))
            .await),
        (1, 4)
    );
    let conflicts = write("c", 1..=1)
        .commit(commit("b", 1..=1))
        .fence(fence("a", 0));
    assert_eq!(
        refused(log.commit(&conflicts).await, Conflict).entity_id(),
        Some(&"b".into())
    );
    let fences = Transaction::new().fence(fence("c", 0)).fence(fence("b", 0));
    assert_eq!(
        refused(log.commit(&fences).await, FenceConflict).entity_id(),
        Some(&"b".into())
    );
}

async fn a_type_that_expires_cannot_be_fenced(store: &Store) {
    let (log, operator) = (store.open().await, store.open().await);
    let types = || vec![ACCOUNT.to_owned()];
    operator.initialize().await.unwrap();
    operator
        .change_manifest(&ManifestChange::AddRetention(types()))
        .await
        .unwrap();

    let fenced = write("a", 1..=1).fence(fence("b", 0));
    let error = refused(log.commit(&fenced).await, RetentionConflict);
    assert_eq!(error.details(), Some(&Details::EntityType(ACCOUNT.into())));
    let both = operator
        .change_manifest(&ManifestChange::AddHistoryDependent(types()))
        .await;
    refused(both, RetentionConflict);

    operator
        .change_manifest(&ManifestChange::RemoveRetention(types()))
        .await
        .unwrap();
    log.commit(&fenced).await.unwrap();
}

/// Nothing but conflicts is retried here, so a deadlock, which is `Transient`, fails the test.
async fn opposed_transactions_do_not_deadlock(store: &Store) {
    let log = store.open().await;
    let transfers = (0..12).map(async |transfer| {
        let ids = if transfer % 2 == 0 {
            ["a", "b"]
        } else {
            ["b", "a"]
        };
        loop {
            let (mut transaction, stamp) = (Transaction::new(), log.stamp());
            for id in ids {
                let head = log.head(&id.into()).await.unwrap();
                transaction =
                    transaction.commit(append(id, transfer).to_commit(head, &stamp).unwrap());
            }
            match log.commit(&transaction).await {
                Ok(_) => break,
                Err(error) => assert!(error.is_conflict(), "{error}"),
            }
        }
    });
    join_all(transfers).await;

    let commits = async |id| {
        let events = log.read_all(Read::new(id)).await.unwrap();
        events
            .into_iter()
            .map(|event| event.metadata.commit_id)
            .collect::<Vec<_>>()
    };
    assert_eq!(commits("a").await.len(), 12);
    assert_eq!(commits("a").await, commits("b").await);
}

async fn opposed_fences_let_only_one_through(store: &Store) {
    let log = store.open().await;
    for round in 0..8 {
        let (a, b) = (format!("a{round}"), format!("b{round}"));
        let first = write(&a, 1..=1).fence(fence(&b, 0));
        let second = write(&b, 1..=1).fence(fence(&a, 0));
        let results = join_all([log.commit(&first), log.commit(&second)]).await;
        let errors: Vec<_> = results
            .iter()
            .filter_map(|r| Some(r.as_ref().err()?.kind()))
            .collect();
        assert_eq!(errors, [FenceConflict]);
    }
}
