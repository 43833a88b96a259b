//! A move neither undoes a compaction, nor lets one past the manifest.

use foldstream_local::When;
use foldstream_log::ErrorKind::HistoryDependentProjection;
use foldstream_log::ManifestChange;

use super::*;
use crate::sample::*;

async fn with_snapshot_at(head: i64) -> Tables {
    let tables = Tables::new().await;
    let events = commit("a", 1..=head).with_snapshot(1, "{}");
    tables.log.commit(&events.into()).await.unwrap();
    tables
}

#[tokio::test]
async fn events_that_are_compacted_after_they_were_copied_stay_deleted() {
    // A stream of 90 has most of its copies written before the flip, and one of 3 has none.
    for (head, through) in [(90, 40), (90, 85), (90, 90), (3, 1)] {
        let tables = with_snapshot_at(head).await;
        let flip = When::operation("TransactWriteItems").on(TABLE);
        let flip = flip.matching(|it| it.body.to_string().contains("movedTo"));
        let flip = tables.dynamo.services.hold(flip);
        let compact = async {
            flip.reached(1).await;
            tables.log.compact(&"a".into(), at(through)).await.unwrap();
            flip.release();
        };
        tokio::join!(tables.moved("a"), compact);
        assert_eq!(
            stored(&tables.target(), "a").await,
            Vec::from_iter(through + 1..=head)
        );
    }
}

#[tokio::test]
async fn a_slow_run_does_not_take_a_second_runs_copies_for_compacted() {
    let tables = with_snapshot_at(3).await;
    tables.log.compact(&"a".into(), at(3)).await.unwrap();
    let services = &tables.dynamo.services;
    let reading = |table| {
        let query = When::operation("Query").on(table);
        query.matching(|it| it.body["ExpressionAttributeValues"][":lo"]["N"] == "1")
    };
    // The slow run's second look at the target's events is for copies to take back.
    let slow = services.hold(reading(TARGET).after(1));
    let second = async {
        slow.reached(1).await;
        tables.log.commit(&write("a", 4..=93)).await.unwrap();
        let flip = services.hold(When::operation("TransactWriteItems").on(TABLE));
        let wake = async {
            flip.reached(1).await;
            let slow_flip = services.hold_reply(When::operation("TransactWriteItems").on(TABLE));
            slow.release();
            slow_flip.reached(1).await;
            flip.release();
            slow_flip
        };
        let (_, slow_flip) = tokio::join!(tables.moved("a"), wake);
        slow_flip.release();
    };
    let (first, id) = (tables.rekey(), "a".into());
    let (outcome, ()) = tokio::join!(first.move_stream(&id), second);
    assert_eq!(outcome.unwrap(), Outcome::AlreadyDone);
    assert_eq!(stored(&tables.target(), "a").await, Vec::from_iter(4..=93));
}

#[tokio::test]
async fn a_compaction_that_a_flip_overtakes_goes_on_in_the_target() {
    let tables = with_snapshot_at(3).await;
    let delete = When::operation("TransactWriteItems");
    let delete = delete.matching(|it| it.body["TransactItems"][1]["Delete"].is_object());
    let delete = tables.dynamo.services.hold(delete);
    let overtake = async {
        delete.reached(1).await;
        tables.moved("a").await;
        delete.release();
    };
    let id = "a".into();
    let (deleted, ()) = tokio::join!(tables.log.compact(&id, at(2)), overtake);
    assert_eq!(
        (deleted.unwrap(), stored(&tables.target(), "a").await),
        (2, vec![3])
    );
}

#[tokio::test]
async fn a_declaration_in_the_source_protects_the_streams_that_have_left_it() {
    let tables = with_snapshot_at(3).await;
    tables.moved("a").await;
    let declared = ManifestChange::AddHistoryDependent(vec![ACCOUNT.into()]);
    tables.log.change_manifest(&declared).await.unwrap();
    refused(
        tables.log.compact(&"a".into(), at(2)).await,
        HistoryDependentProjection,
    );
}
