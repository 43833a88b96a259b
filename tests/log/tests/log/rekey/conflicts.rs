//! Dry runs, conflicts, and writes that land just before a flip or a delete.

use foldstream_local::{Fault, When};
use foldstream_log::ErrorKind::Duplicate;
use foldstream_log::rekey::Conflict;
use foldstream_log::{Append, Once};

use super::*;
use crate::sample::*;

fn writes_to_source() -> When {
    When::operation("TransactWriteItems").on(TABLE)
}

async fn with_stream() -> Tables {
    let tables = Tables::new().await;
    tables
        .log
        .commit(&commit("a", 1..=3).with_snapshot(1, "{}").into())
        .await
        .unwrap();
    tables
}

/// Checks that a step reports `expected`, dry or not, and changes neither table.
async fn assert_untouched(
    tables: &Tables,
    expected: Outcome,
    step: impl AsyncFn(Rekey) -> Outcome,
) {
    tables.rekey().prepare().await.unwrap();
    let before = tables.both().await;
    assert_eq!(step(tables.rekey().dry_run()).await, expected);
    assert_eq!(step(tables.rekey()).await, expected);
    assert_eq!(tables.both().await, before);
}

async fn moving(rekey: Rekey) -> Outcome {
    rekey.move_stream(&"a".into()).await.unwrap()
}

async fn deleting(rekey: Rekey) -> Outcome {
    rekey.delete_source(&"a".into()).await.unwrap()
}

#[tokio::test]
async fn a_dry_run_counts_and_writes_nothing_and_a_repeat_does_nothing() {
    let tables = with_stream().await;
    let before = tables.both().await;
    assert_eq!(rows(moving(tables.rekey().dry_run()).await), 4);
    assert_eq!(tables.both().await, before);
    assert_untouched(&tables, Outcome::Conflict(Conflict::NotMoved), deleting).await;

    tables.moved("a").await;
    assert_untouched(&tables, Outcome::AlreadyDone, moving).await;
    assert_eq!(rows(deleting(tables.rekey().dry_run()).await), 4);
    assert_eq!(tables.deleted("a").await, 4);
    assert_untouched(&tables, Outcome::AlreadyDone, deleting).await;
    assert_untouched(&Tables::new().await, Outcome::Absent, moving).await;
}

#[tokio::test]
async fn a_stream_in_the_target_is_not_overwritten() {
    let tables = with_stream().await;
    tables
        .target()
        .with_lazy_initialization()
        .append(append("a", 9))
        .await
        .unwrap();
    assert_untouched(&tables, Outcome::Conflict(Conflict::TargetTaken), moving).await;
}

#[tokio::test]
async fn a_stream_cannot_move_back_or_move_twice_from_one_place() {
    let tables = with_stream().await;
    tables.moved("a").await;
    let back = Rekey::new(&tables.target(), KeySpace::new(TABLE)).unwrap();
    assert_eq!(moving(back).await, Outcome::Conflict(Conflict::TargetTaken));
    let other = Rekey::new(&tables.log, KeySpace::new(TARGET).with_prefix("p").unwrap()).unwrap();
    assert_eq!(
        moving(other.clone()).await,
        Outcome::Conflict(Conflict::MovedElsewhere)
    );
    assert_eq!(
        deleting(other).await,
        Outcome::Conflict(Conflict::MovedElsewhere)
    );
}

#[tokio::test]
async fn rows_that_differ_stop_a_move_and_a_delete() {
    for sk in [0, 2, 7] {
        let tables = with_stream().await;
        tables.rekey().prepare().await.unwrap();
        tables.tamper("a", sk).await;
        assert_untouched(&tables, Outcome::Conflict(Conflict::RowsDiffer), moving).await;
    }
    let tables = with_stream().await;
    tables.moved("a").await;
    tables.tamper("a", 3).await;
    assert_untouched(&tables, Outcome::Conflict(Conflict::RowsDiffer), deleting).await;
}

#[tokio::test]
async fn a_stream_that_never_stands_still_is_contended_and_goes_on_working() {
    let tables = with_stream().await;
    let before = tables.items(TABLE).await;
    tables
        .dynamo
        .services
        .inject(writes_to_source().always(), Fault::Conflict);
    assert_eq!(
        moving(tables.rekey()).await,
        Outcome::Conflict(Conflict::Contended)
    );
    tables.dynamo.services.heal();
    assert_eq!(tables.items(TABLE).await, before);

    tables.log.append(append("a", 4)).await.unwrap();
    assert_eq!(tables.moved("a").await, 5);
}

#[tokio::test]
async fn a_stream_with_events_above_its_head_is_not_called_contended() {
    let tables = with_stream().await;
    tables.dynamo.put("a", -1, json!({"head": 2})).await;
    assert_untouched(&tables, Outcome::Conflict(Conflict::HeadDrift), moving).await;
}

#[tokio::test]
async fn a_table_is_the_same_by_its_name_and_by_its_arn() {
    let tables = with_stream().await;
    tables.moved("a").await;
    let arn = format!("arn:aws:dynamodb:us-east-1:000000000000:table/{TARGET}");
    let pointer = "SYSTEM#POINTER#ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb";
    tables.dynamo.put(pointer, 0, json!({"table": arn})).await;
    assert_eq!(moving(tables.rekey()).await, Outcome::AlreadyDone);
}

/// Moves the stream, with `write` landing between the copy and the first flip.
async fn overtaken(write: impl AsyncFnOnce(&DynamoLog)) -> Tables {
    let tables = with_stream().await;
    let flip = tables.dynamo.services.hold(writes_to_source());
    let overtake = async {
        flip.reached(1).await;
        write(&tables.log).await;
        flip.release();
    };
    tokio::join!(tables.moved("a"), overtake);
    tables.deleted("a").await;
    tables
}

#[tokio::test]
async fn a_flip_misses_no_event_snapshot_or_marker() {
    let tables = overtaken(async |log| drop(log.append(append("a", 4)).await.unwrap())).await;
    assert_eq!(stored(&tables.target(), "a").await, [1, 2, 3, 4]);

    let mut mended = snapshot("a", 1, 3);
    mended.payload = br#"{"cents":6}"#.into();
    let tables = overtaken(async |log| assert!(log.write_snapshot(&mended).await.unwrap())).await;
    assert_eq!(
        tables.target().read_snapshot(&"a".into()).await.unwrap(),
        Some(mended)
    );

    let idle = Append::new("a", ACCOUNT).once(Once::new("c1"));
    let tables = overtaken(async |log| drop(log.append(idle.clone()).await.unwrap())).await;
    refused(tables.target().append(idle).await, Duplicate);
}

#[tokio::test]
async fn a_query_that_sees_half_a_commit_loses_nothing() {
    // The queries of events and of markers, and which item each fails to see.
    for (lowest, unseen) in [("1", 0), ("1", 1), ("1", 2), ("-9223372036854775808", 0)] {
        let tables = Tables::new().await;
        tables
            .log
            .commit(&commit("a", 1..=3).once(Once::new("c1")).into())
            .await
            .unwrap();
        let query = When::operation("Query").on(TABLE);
        let query =
            query.matching(move |it| it.body["ExpressionAttributeValues"][":lo"]["N"] == lowest);
        let hide = Fault::rewrite(move |_, reply| {
            drop(reply["Items"].as_array_mut().unwrap().remove(unseen))
        });
        let hidden = tables.dynamo.services.inject(query, hide);
        tables.moved("a").await;

        assert_eq!(hidden.hits(), 1);
        assert_eq!(stored(&tables.target(), "a").await, [1, 2, 3]);
        assert!(
            tables
                .target()
                .find_command(&"a".into(), "c1")
                .await
                .unwrap()
                .is_some()
        );
    }
}

#[tokio::test]
async fn a_row_that_changes_after_it_was_read_is_not_deleted() {
    let tables = with_stream().await;
    tables.moved("a").await;
    let delete = tables.dynamo.services.hold(writes_to_source());
    let change = async {
        delete.reached(1).await;
        tables
            .dynamo
            .put("a", 2, json!({"payload": "edited"}))
            .await;
        delete.release();
    };
    let (outcome, ()) = tokio::join!(deleting(tables.rekey()), change);
    assert_eq!(outcome, Outcome::Conflict(Conflict::Contended));
    assert!(tables.dynamo.get("a", 2).await.is_some());
}

#[tokio::test]
async fn a_long_stream_resumes_where_the_last_run_died() {
    let tables = Tables::new().await;
    let mut poller = tables.poller(TARGET);
    tables.log.commit(&write("a", 1..=90)).await.unwrap();
    tables.rekey().prepare().await.unwrap();
    let mut last_run = None;
    for requests in 1..40 {
        last_run = tables
            .crashing(requests, async |it| it.move_stream(&"a".into()).await)
            .await;
        if last_run.is_some() {
            break;
        }
    }
    assert!(
        matches!(last_run, Some(Ok(Outcome::AlreadyDone))),
        "{last_run:?}"
    );
    let records = poller.take_records().unwrap();
    let copies = records
        .iter()
        .filter(|it| it["dynamodb"]["NewImage"]["copiedFrom"].is_object());
    assert_eq!(copies.count(), 90);

    for requests in 1..40 {
        let done = tables
            .crashing(requests, async |it| it.delete_source(&"a".into()).await)
            .await;
        assert_eq!(stored(&tables.source(), "a").await, Vec::from_iter(1..=90));
        if done.is_some() {
            break;
        }
    }
    assert!(tables.dynamo.get("a", 90).await.is_none());
}
