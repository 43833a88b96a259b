//! Which requests the log makes, and how it reads their answers.

use std::sync::Arc;

use foldstream_local::{Fault, When};
use foldstream_log::ErrorKind::{Backend, StoreNotInitialized, Transient};
use foldstream_log::{DynamoLog, EventLog, Repository, Segment, StreamInfo};
use futures::future::join_all;
use serde_json::json;

use crate::sample::*;
use crate::store::{Dynamo, item_json};

#[tokio::test]
async fn a_writer_does_not_initialize_unless_told_to() {
    let dynamo = Dynamo::empty().await;
    let log = dynamo.open();
    assert!(!log.create_table().await.unwrap());
    refused(log.commit(&write("a", 1..=1)).await, StoreNotInitialized);
    refused(
        log.write_snapshot(&snapshot("a", 1, 0)).await,
        StoreNotInitialized,
    );
    refused(log.compact(&"a".into(), at(1)).await, StoreNotInitialized);
    assert_eq!(dynamo.services.counts().operation("Scan"), 0);

    assert!(log.initialize().await.unwrap() && !log.initialize().await.unwrap());
    let expected = json!({
        "pk": {"S": "SYSTEM#FEATURES"}, "sk": {"N": "0"},
        "version": {"N": "1"}, "features": {"S": r#"{"stream-heads":1}"#},
    });
    assert_eq!(
        item_json(dynamo.get("SYSTEM#FEATURES", 0).await.unwrap()),
        expected
    );
}

#[tokio::test]
async fn concurrent_commits_validate_the_manifest_once_and_then_cost_one_request_each() {
    let (dynamo, log) = Dynamo::initialized().await;
    dynamo.services.reset_counts();
    let commits = (0..8).map(async |n| log.commit(&write(&format!("a{n}"), 1..=3)).await.unwrap());
    join_all(commits).await;

    let counts = dynamo.services.counts();
    assert_eq!((counts.operation("GetItem"), counts.total()), (1, 9));
}

#[tokio::test]
async fn concurrent_lazy_commits_initialize_once() {
    let dynamo = Dynamo::empty().await;
    let log = dynamo.open().with_lazy_initialization();
    let commits = (0..8).map(async |n| log.commit(&write(&format!("a{n}"), 1..=1)).await.unwrap());
    join_all(commits).await;

    let counts = dynamo.services.counts();
    assert_eq!(
        (counts.operation("PutItem"), counts.operation("Scan")),
        (1, 2)
    );
}

#[tokio::test]
async fn a_load_takes_two_requests() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&write("a", 1..=3)).await.unwrap();
    let accounts = Repository::<Account>::new(Arc::new(log));
    for id in ["a", "new"] {
        dynamo.services.reset_counts();
        accounts.load(id).await.unwrap();
        assert_eq!(dynamo.services.counts().total(), 2);
    }
}

#[tokio::test]
async fn short_and_empty_pages_lose_nothing() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&write("a", 1..=5)).await.unwrap();
    let query = || When::operation("Query");
    let stumble = || {
        for fault in [
            Fault::EmptyPage,
            Fault::ShortPage(2),
            Fault::EmptyPage,
            Fault::ShortPage(1),
        ] {
            dynamo.services.inject(query(), fault);
        }
    };
    stumble();
    assert_eq!(stored(&log, "a").await, [1, 2, 3, 4, 5]);
    stumble();
    assert_eq!(
        numbers(&log.read_latest(&"a".into(), 4).await.unwrap()),
        [2, 3, 4, 5]
    );

    dynamo.services.inject(query().always(), Fault::EmptyPage);
    refused(log.read_page(&"a".into(), at(0), None, 1).await, Transient);
}

#[tokio::test]
async fn only_events_and_snapshots_are_ever_read_eventually_consistent() {
    let (dynamo, strong) = Dynamo::initialized().await;
    let (id, transaction) = ("a".into(), write("a", 1..=1));
    strong.commit(&transaction).await.unwrap();
    let eventual = dynamo.open().with_eventually_consistent_reads();
    for (log, expected) in [
        (strong, [true; 5]),
        (eventual, [false, false, true, true, true]),
    ] {
        dynamo.services.record();
        log.read_page(&id, at(0), None, 1).await.unwrap();
        log.read_snapshot(&id).await.unwrap();
        log.head(&id).await.unwrap();
        log.manifest().await.unwrap();
        log.is_written(&transaction).await.unwrap();
        let requests = dynamo.services.recorded();
        let last = requests[requests.len() - 5..].iter();
        assert_eq!(
            last.map(|r| r.body["ConsistentRead"] == true)
                .collect::<Vec<_>>(),
            expected
        );
    }
}

#[tokio::test]
async fn a_listing_skips_evts_items_and_completes_what_a_page_cut_off() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&write("a", 1..=2).commit(commit("headless", 1..=3)))
        .await
        .unwrap();
    dynamo.delete("headless", -1).await;
    dynamo
        .put("command-outcome#1", 1, json!({"status": "accepted"}))
        .await;
    dynamo
        .services
        .inject(When::operation("Scan").always(), Fault::ShortPage(1));

    let (mut streams, mut cursor) = (Vec::new(), None);
    loop {
        let page = log
            .list_streams(Segment::ALL, cursor.as_deref(), 10)
            .await
            .unwrap();
        streams.extend(page.streams);
        let Some(next) = page.cursor else { break };
        cursor = Some(next);
    }
    streams.sort_by_key(|stream| stream.head);
    let expected =
        [("a", 2), ("headless", 3)].map(|(id, head)| StreamInfo::new(id, ACCOUNT, at(head)));
    assert_eq!(streams, expected);
}

#[tokio::test]
async fn a_missing_table_is_named() {
    let dynamo = Dynamo::empty().await;
    let log = DynamoLog::new(dynamo.services.dynamodb(), "misspelt");
    let error = refused(log.append(append("a", 1)).await, Backend);
    assert_eq!(
        error.to_string(),
        r#"cannot read a head in table "misspelt": the table does not exist"#
    );
}
