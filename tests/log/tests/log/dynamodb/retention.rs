//! Entity types that expire.

use std::time::Duration;

use foldstream_local::Fault;
use foldstream_log::ErrorKind::{Conflict, RetentionConflict, Transient};
use foldstream_log::{Append, DynamoLog, EventLog};
use jiff::Timestamp;
use serde_json::json;

use super::{FAILED, NONE, transactions};
use crate::sample::*;
use crate::store::Dynamo;

/// A writer whose clock stands half a second after `now`, and whose accounts live 100 seconds.
fn writer(dynamo: &Dynamo, now: i64) -> DynamoLog {
    let now = Timestamp::new(now, 500_000_000).unwrap();
    dynamo
        .open()
        .with_retention(ACCOUNT, Duration::from_secs(100))
        .with_clock(move || now)
}

#[tokio::test]
async fn a_commit_stamps_its_items_and_renews_only_the_head() {
    let (dynamo, _) = Dynamo::initialized().await;
    let first = commit("a", 1..=1).with_snapshot(1, "{}").into();
    writer(&dynamo, 1000).commit(&first).await.unwrap();
    let log = writer(&dynamo, 1050);
    log.commit(&write("a", 2..=2)).await.unwrap();
    log.append(Append::new("kept", "order").event(deposit(1)))
        .await
        .unwrap();
    log.with_retention(ACCOUNT, Duration::ZERO)
        .commit(&write("b", 1..=1))
        .await
        .unwrap();

    for (sk, ttl) in [(-1, 1150), (0, 1100), (1, 1100), (2, 1150)] {
        assert_eq!(dynamo.ttl("a", sk).await, Some(ttl), "sk {sk}");
    }
    for (id, sk) in [("kept", -1), ("kept", 1), ("b", -1), ("b", 1)] {
        assert_eq!(dynamo.ttl(id, sk).await, None);
    }
}

#[tokio::test]
async fn a_writer_with_a_slow_clock_never_lowers_the_heads_expiry() {
    let (dynamo, _) = Dynamo::initialized().await;
    writer(&dynamo, 1000)
        .commit(&write("a", 1..=1))
        .await
        .unwrap();
    let slow = writer(&dynamo, 900);

    refused(slow.commit(&write("a", 2..=2)).await, Conflict);
    slow.commit(&write("a", 2..=2)).await.unwrap();

    assert_eq!(
        (dynamo.ttl("a", -1).await, dynamo.ttl("a", 2).await),
        (Some(1100), Some(1000))
    );
}

#[tokio::test]
async fn a_slow_clock_is_no_final_conflict_for_an_append_at_the_right_head() {
    let (dynamo, _) = Dynamo::initialized().await;
    writer(&dynamo, 1000).append(append("a", 1)).await.unwrap();
    let appended = writer(&dynamo, 900)
        .append(append("a", 2).after(at(1)))
        .await;
    assert_eq!(appended.unwrap().sequence, at(2));
}

#[tokio::test]
async fn a_stream_that_is_being_removed_is_a_conflict_and_a_live_one_drift() {
    let (dynamo, _) = Dynamo::initialized().await;
    writer(&dynamo, 1000)
        .commit(&write("a", 1..=2))
        .await
        .unwrap();
    dynamo.delete("a", -1).await;

    for sequence in [1, 3] {
        let transaction = write("a", sequence..=sequence);
        assert_eq!(
            drift(writer(&dynamo, 1099).commit(&transaction).await),
            (None, 2)
        );
        refused(writer(&dynamo, 1100).commit(&transaction).await, Conflict);
    }
    // An item without an expiry has not expired.
    dynamo.put("a", 0, json!({"seq": 1, "eventSeq": 1})).await;
    assert_eq!(
        drift(writer(&dynamo, 1100).commit(&write("a", 1..=1)).await),
        (None, 2)
    );
}

#[tokio::test]
async fn a_head_that_outlived_its_events_is_not_drift_but_one_below_them_is() {
    let (dynamo, _) = Dynamo::initialized().await;
    let log = writer(&dynamo, 1000);
    log.commit(&write("a", 1..=2).commit(commit("b", 1..=2)))
        .await
        .unwrap();
    dynamo.delete("a", 2).await;
    refused(log.commit(&write("a", 2..=2)).await, Conflict);

    dynamo.put("b", -1, json!({"head": 1})).await;
    assert_eq!(
        drift(writer(&dynamo, 2000).commit(&write("b", 3..=3)).await),
        (Some(1), 2)
    );
}

#[tokio::test]
async fn a_lone_snapshot_makes_the_head_live_at_least_as_long() {
    let (dynamo, _) = Dynamo::initialized().await;
    writer(&dynamo, 1000)
        .commit(&write("a", 1..=2))
        .await
        .unwrap();
    for (now, head_ttl) in [(1050, 1150), (900, 1150)] {
        assert!(
            writer(&dynamo, now)
                .write_snapshot(&snapshot("a", 1, 2))
                .await
                .unwrap()
        );
        assert_eq!(dynamo.ttl("a", -1).await, Some(head_ttl));
        assert_eq!(dynamo.ttl("a", 0).await, Some(now + 100));
    }
    let log = writer(&dynamo, 2000);
    assert_eq!(
        drift(log.write_snapshot(&snapshot("a", 2, 3)).await),
        (Some(2), 3)
    );

    let moving = dynamo
        .services
        .inject(transactions().always(), Fault::Cancel(vec![NONE, FAILED]));
    refused(log.write_snapshot(&snapshot("a", 2, 2)).await, Transient);
    assert_eq!(moving.hits(), 5);
}

#[tokio::test]
async fn a_fence_on_a_retained_type_is_refused_before_any_request() {
    let dynamo = Dynamo::empty().await;
    dynamo.services.reset_counts();
    let fenced = write("a", 1..=1).fence(fence("b", 0));
    refused(
        writer(&dynamo, 1000).commit(&fenced).await,
        RetentionConflict,
    );
    assert_eq!(dynamo.services.counts().total(), 0);
}
