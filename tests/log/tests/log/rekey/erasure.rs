//! A rekey and an erasure, in either order and at once.

use foldstream_local::When;
use foldstream_log::{Erasure, Read};

use super::*;
use crate::sample::{at, snapshot, write};

const SECRET: &str = r#"{"cents":7}"#;

/// What an erasure does to the log, for event 7.
async fn erase(log: &DynamoLog) {
    let (id, record) = (
        "a".into(),
        Erasure::new("a", jiff::Timestamp::UNIX_EPOCH, at(7)),
    );
    log.record_erasure(&record).await.unwrap();
    let old = log
        .read_all(Read::new("a").through(at(7)))
        .await
        .unwrap()
        .pop()
        .unwrap();
    let mut new = old.clone();
    new.payload = b"{}".to_vec();
    assert!(log.rewrite_event(&old, &new).await.unwrap());
    log.record_erasure(&record).await.unwrap();
    if let Some(snapshot) = log.read_snapshot(&id).await.unwrap() {
        assert!(
            log.replace_snapshot(&id, snapshot.counter, None)
                .await
                .unwrap()
        );
    }
}

async fn holding(tables: &Tables) -> [usize; 2] {
    tables.both().await.map(|items| {
        items
            .iter()
            .filter(|it| it["payload"] == SECRET || it["payload"]["S"] == SECRET)
            .count()
    })
}

#[tokio::test]
async fn the_old_rows_of_an_erased_stream_are_named_and_can_be_deleted() {
    for knows_source in [true, false] {
        let tables = Tables::new().await;
        tables.log.commit(&write("a", 1..=8)).await.unwrap();
        tables
            .log
            .write_snapshot(&snapshot("a", 1, 8))
            .await
            .unwrap();
        tables.moved("a").await;
        let (log, mut poller) = (
            if knows_source {
                tables.source()
            } else {
                tables.target()
            },
            tables.poller(TARGET),
        );
        erase(&log).await;
        assert_eq!(
            (holding(&tables).await, triggered(&mut poller)),
            ([1, 0], vec![])
        );
        assert_eq!(
            log.former_places(&"a".into()).await.unwrap(),
            [format!("table {TABLE:?}")]
        );
        tables.deleted("a").await;
        assert_eq!(holding(&tables).await, [0, 0]);
        assert_eq!(log.former_places(&"a".into()).await.unwrap(), [""; 0]);
        tables
            .dynamo
            .services
            .dynamodb()
            .delete_table()
            .table_name(TABLE)
            .send()
            .await
            .unwrap();
        assert_eq!(
            tables.target().former_places(&"a".into()).await.unwrap(),
            [""; 0]
        );
    }
}

#[tokio::test]
async fn a_rekey_that_has_copied_the_old_events_copies_them_again() {
    let tables = Tables::new().await;
    tables.log.commit(&write("a", 1..=90)).await.unwrap();
    let is_flip =
        |request: &foldstream_local::Request| request.body.to_string().contains("movedTo");
    let flip = tables
        .dynamo
        .services
        .hold(When::operation("TransactWriteItems").matching(is_flip));
    let meanwhile = async {
        while holding(&tables).await != [1, 1] {
            tokio::task::yield_now().await;
        }
        erase(&tables.source()).await;
        flip.release();
    };
    tokio::join!(tables.moved("a"), meanwhile);
    assert_eq!(holding(&tables).await, [0, 0]);
    assert_eq!(
        tables
            .target()
            .read_all(Read::new("a"))
            .await
            .unwrap()
            .len(),
        90
    );
}
