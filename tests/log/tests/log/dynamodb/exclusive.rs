//! Commits without evt's control items, and what those items do to commits that have them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_log::ErrorKind::{Conflict, FenceConflict, UnsupportedFeature};
use foldstream_log::EventLog;
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::json;

use crate::sample::*;
use crate::store::{Dynamo, item_json};

#[tokio::test]
async fn it_stores_the_same_items_with_two_actions_less() {
    let (mut seen, first) = (Vec::new(), commit("a", 1..=1).with_snapshot(1, "{}").into());
    for exclusive in [false, true] {
        let (dynamo, log) = Dynamo::initialized().await;
        let log = if exclusive {
            log.with_exclusive_table()
        } else {
            log
        };
        dynamo.services.record();
        log.commit(&first).await.unwrap();
        let sent = dynamo.services.recorded().pop().unwrap();
        let items = join_all([-1, 0, 1].map(|sk| dynamo.get("a", sk))).await;
        let items = Vec::from_iter(items.into_iter().flatten().map(item_json));
        seen.push((sent.body["TransactItems"].as_array().unwrap().len(), items));

        refused(log.commit(&write("a", 1..=1)).await, Conflict);
        refused(
            log.commit(&write("b", 1..=1).fence(fence("a", 0))).await,
            FenceConflict,
        );
    }
    assert_eq!((seen[0].0, seen[1].0, &seen[0].1), (5, 3, &seen[1].1));
}

#[tokio::test]
async fn it_reads_the_manifest_again_after_a_minute() {
    let (dynamo, log) = Dynamo::initialized().await;
    let now = Arc::new(Mutex::new(Timestamp::now()));
    let clock = Arc::clone(&now);
    let log = log
        .with_exclusive_table()
        .with_clock(move || *clock.lock().unwrap());
    log.commit(&write("a", 1..=1)).await.unwrap();
    dynamo
        .put(
            "SYSTEM#FEATURES",
            0,
            json!({"version": 2, "features": r#"{"stream-heads":1,"later":1}"#}),
        )
        .await;

    *now.lock().unwrap() += Duration::from_secs(59);
    dynamo.services.reset_counts();
    log.commit(&write("a", 2..=2)).await.unwrap();
    assert_eq!(dynamo.services.counts().operation("GetItem"), 0);
    *now.lock().unwrap() += Duration::from_secs(1);
    refused(log.commit(&write("a", 3..=3)).await, UnsupportedFeature);
}

#[tokio::test]
async fn two_writers_of_unrelated_streams_collide_only_on_a_shared_log() {
    for exclusive in [false, true] {
        let (dynamo, log) = Dynamo::initialized().await;
        let log = if exclusive {
            log.with_exclusive_table()
        } else {
            log
        };
        dynamo
            .services
            .hold_transaction_items(Duration::from_secs(2));
        let commits = ["a", "b"].map(|id| write(id, 1..=1));
        let results = join_all(commits.iter().map(|it| log.commit(it))).await;
        let (stored, sent) = (
            results.iter().flatten().count(),
            dynamo.services.counts().operation("TransactWriteItems"),
        );
        assert_eq!(
            (stored == 2 && sent == 2, stored > 0),
            (exclusive, true),
            "{stored} of {sent}"
        );
    }
}

#[tokio::test]
async fn the_embedded_database_refuses_a_plain_write_to_a_held_item() {
    let (dynamo, log) = Dynamo::initialized().await;
    dynamo
        .services
        .hold_transaction_items(Duration::from_secs(2));
    let touch = async {
        let key = |value: &str| aws_sdk_dynamodb::types::AttributeValue::S(value.into());
        let delete = dynamo
            .services
            .dynamodb()
            .delete_item()
            .table_name("evt-compat")
            .key("pk", key("SYSTEM#REBUILD"));
        let delete = delete.key("sk", aws_sdk_dynamodb::types::AttributeValue::N("0".into()));
        for _ in 0..200 {
            if let Err(error) = delete.clone().send().await {
                return error
                    .into_service_error()
                    .is_transaction_conflict_exception();
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        false
    };
    let transaction = write("a", 1..=1);
    assert!(tokio::join!(log.commit(&transaction), touch).1);
}
