//! The caller's own writes in a commit.

use foldstream_log::ErrorKind::{ConditionFailed, Conflict, InvalidArgument};
use foldstream_log::{Details, Extra, Transaction};

use crate::sample::*;
use crate::store::Store;

on_every_back_end!(
    extra_writes_are_stored_with_the_commit_or_not_at_all,
    a_conflict_outranks_a_failed_condition,
    extra_writes_count_in_the_budget,
    another_back_ends_write_is_refused,
);

async fn extra_writes_are_stored_with_the_commit_or_not_at_all(store: &Store) {
    let log = store.open().await;
    log.append(append("a", 1).extra(store.take_name("ada").await))
        .await
        .unwrap();
    assert!(store.has_name("ada").await);

    let both = write("b", 1..=1)
        .fence(fence("a", 1))
        .extra(store.take_name("bea").await)
        .extra(store.take_name("ada").await);
    let error = refused(log.commit(&both).await, ConditionFailed);
    assert!(
        matches!(error.details(), Some(Details::Extra { index: 1, .. })),
        "{error:?}"
    );
    assert!(!error.is_retryable() && !store.has_name("bea").await);
    assert!(stored(&*log, "b").await.is_empty());

    log.commit(&Transaction::new().extra(store.take_name("bea").await))
        .await
        .unwrap();
    assert!(store.has_name("bea").await);
}

async fn a_conflict_outranks_a_failed_condition(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=1).extra(store.take_name("ada").await))
        .await
        .unwrap();
    for name in ["ada", "bea"] {
        let stale = write("a", 1..=1).extra(store.take_name(name).await);
        refused(log.commit(&stale).await, Conflict);
    }
    assert!(!store.has_name("bea").await);
}

async fn extra_writes_count_in_the_budget(store: &Store) {
    let log = store.open().await;
    let name = store.take_name("ada").await;
    assert_eq!(
        budget(log.commit(&write("a", 1..=97).extra(name.clone())).await).0,
        101
    );
    log.commit(&write("a", 1..=96).extra(name)).await.unwrap();

    let large = Extra::memory("key", None, Some(&"x".repeat(380_000)));
    let error = write("b", 1..=1).extra(large).validate().unwrap_err();
    assert!(
        error.to_string().ends_with("which is extra write 0"),
        "{error}"
    );
}

async fn another_back_ends_write_is_refused(store: &Store) {
    let foreign = match store {
        Store::Memory(_) => Extra::sql("SELECT 1", Vec::new()),
        _ => Extra::memory("key", None, None),
    };
    let (log, append) = (store.open().await, append("a", 1).extra(foreign));
    refused(append.to_commit(at(0), &log.stamp()), InvalidArgument);
    refused(log.append(append).await, InvalidArgument);
    assert!(stored(&*log, "a").await.is_empty());
}
