//! Folding while DynamoDB misbehaves.

use foldstream_local::{Fault, When};
use foldstream_projection::Placement::{InRow, PerStream};
use foldstream_projection::{ErrorKind, Feed, RowOutcome};
use serde_json::json;

use crate::till::{FAILS, PLACEMENTS, rang, ringing, row_id};
use crate::world::{EVENTS, HOUR, VIEWS, World, ample, deliver, event, note};

const TRANSACT: &str = "TransactWriteItems";

#[tokio::test]
async fn a_write_whose_reply_is_lost_is_folded_once_with_one_effect() {
    // Once, the SDK's own retry meets the first attempt. Every time, the engine sees an outage.
    for (placement, losses) in [
        (InRow, 1),
        (InRow, usize::MAX),
        (PerStream, 1),
        (PerStream, usize::MAX),
    ] {
        let world = World::dynamo().await;
        let engine = world.with_queue(
            world.application().projector(world.bug.loud(placement)),
            "out",
        );
        let events = world.append("t", &[ringing("r", 5, 1)]).await;
        let lost = world
            .services
            .inject(When::operation(TRANSACT).times(losses), Fault::LoseReply);
        let first = engine
            .project(Feed::Projector, events.clone(), ample())
            .await;
        assert_eq!((lost.hits() > 0, first.is_done(0)), (true, losses == 1));
        world.services.heal();
        deliver(&engine, &events).await;
        // The transaction took a claim, which has to run out.
        world.wait(HOUR);
        assert!(engine.sweep(ample()).await.errors.is_empty());
        assert_eq!(world.total(placement, "r").await, Some(5));
        assert_eq!(world.queued(), [1]);
    }
}

#[tokio::test]
async fn a_put_that_fails_its_guard_against_its_own_first_attempt_is_folded_once() {
    let world = World::dynamo().await;
    let engine = world.warm(world.bug.quiet(InRow)).await;
    let lost = world
        .services
        .inject(When::operation("PutItem"), Fault::LoseReply);
    let report = deliver(&engine, &[event("t", 1, &rang("r", 5))]).await;
    assert_eq!((lost.hits(), report.counts.conflicts), (1, 1));
    assert_eq!(world.total(InRow, "r").await, Some(5));
}

#[tokio::test]
async fn a_transiently_cancelled_transaction_is_retried_and_never_taken_for_a_duplicate() {
    for placement in PLACEMENTS {
        let world = World::dynamo().await;
        let engine = world.engine(world.bug.loud(placement));
        for (code, n) in [
            "TransactionConflict",
            "ThrottlingError",
            "ProvisionedThroughputExceeded",
        ]
        .into_iter()
        .zip(1..)
        {
            let cancelled = world
                .services
                .inject(When::operation(TRANSACT), Fault::Cancel(vec!["None", code]));
            let report = deliver(&engine, &[event("t", n, &ringing("r", 1, 1))]).await;
            assert_eq!(
                (cancelled.hits(), report.rows[&row_id("r")]),
                (1, RowOutcome::Applied),
                "{code}"
            );
            assert_eq!(world.total(placement, "r").await, Some(n));
        }
        assert_eq!(world.positions(), [1, 2, 3]);
    }
}

#[tokio::test]
async fn a_put_that_is_throttled_or_meets_a_transaction_is_retried() {
    let world = World::dynamo().await;
    let engine = world.engine(world.bug.quiet(InRow));
    for (fault, n) in [Fault::Conflict, Fault::Throttle].into_iter().zip(1..) {
        let injected = world
            .services
            .inject(When::operation("PutItem").times(4), fault);
        deliver(&engine, &[event("t", n, &rang("r", 1))]).await;
        assert_eq!(
            (injected.hits(), world.total(InRow, "r").await),
            (4, Some(n))
        );
    }
}

#[tokio::test]
async fn unprocessed_keys_are_unread_and_not_missing() {
    let world = World::dynamo().await;
    let engine = world.engine(world.bug.quiet(InRow));
    let batch = |n| ["a", "b", "c"].map(|id| event(id, n, &rang(id, 1)));
    deliver(&engine, &batch(1)).await;
    let withheld = world.services.inject(
        When::operation("BatchGetItem").times(2),
        Fault::Unprocessed(2),
    );
    let counts = deliver(&engine, &batch(2)).await.counts;
    assert_eq!(
        (withheld.hits(), counts.folded, counts.conflicts),
        (2, 3, 0)
    );
}

#[tokio::test]
async fn absent_items_that_are_answered_one_at_a_time_are_no_outage() {
    let world = World::dynamo().await;
    for count in 2..=12 {
        let of_count = move |call: &foldstream_local::Request| {
            !call.body["RequestItems"]["views"]["Keys"][count - 1].is_null()
                && call.body["RequestItems"]["views"]["Keys"][count].is_null()
        };
        world.services.inject(
            When::operation("BatchGetItem").matching(of_count),
            Fault::Unprocessed(count - 1),
        );
    }
    let keys: Vec<_> = (0..12)
        .map(|n| crate::world::key(&format!("p{n}"), "s"))
        .collect();
    assert_eq!(world.views.get(&keys).await.unwrap(), vec![None; 12]);
    assert_eq!(world.services.counts().operation("BatchGetItem"), 12);
}

#[tokio::test]
async fn a_history_and_an_outbox_are_read_past_short_and_empty_pages() {
    let world = World::dynamo().await;
    let events = world.append("t", &vec![ringing("r", 1, 1); 8]).await;
    let empties = [EVENTS, VIEWS].map(|table| {
        let query = || When::operation("Query").on(table);
        world.services.inject(query(), Fault::ShortPage(3));
        world.services.inject(query().times(2), Fault::EmptyPage)
    });
    // A sweep's effects have items of their own, which it must query.
    let engine = world.build(
        world
            .application()
            .with_settings(crate::world::undrained())
            .projector(world.bug.loud(InRow)),
    );
    let report = deliver(&engine, &events[7..]).await;
    assert!(engine.drain(&row_id("r"), ample()).await.errors.is_empty());
    assert_eq!(empties.map(|empty| empty.hits()), [2, 2]);
    assert_eq!(
        (report.counts.folded, world.positions()),
        (8, Vec::from_iter(1..=8))
    );
}

#[tokio::test]
async fn a_query_that_sees_half_a_commit_is_asked_again() {
    let world = World::dynamo().await;
    let events = world.append("t", &[1, 2, 3, 4].map(|n| rang("r", n))).await;
    let hide_first =
        Fault::rewrite(|_, reply| drop(reply["Items"].as_array_mut().unwrap().remove(0)));
    let hidden = world
        .services
        .inject(When::operation("Query").on(EVENTS).times(2), hide_first);
    let report = deliver(&world.engine(world.bug.quiet(InRow)), &events[3..]).await;
    assert_eq!((hidden.hits(), report.parked.len()), (2, 0));
    assert_eq!(world.total(InRow, "r").await, Some(10));
}

#[tokio::test]
async fn an_outage_hands_back_its_own_events_and_parks_nothing() {
    let world = World::dynamo().await;
    let engine = world.engine(world.bug.quiet(InRow));
    let behind = world
        .append("b", &[rang("b", 1), rang("b", 2)])
        .await
        .remove(1);
    let batch = vec![event("a", 1, &rang("a", 1)), behind];
    world
        .services
        .inject(When::any().on(EVENTS).always(), Fault::Unavailable);
    let report = engine
        .project(Feed::Projector, batch.clone(), ample())
        .await;
    assert_eq!(
        (report.unfinished, report.errors[0].kind()),
        (vec![1], ErrorKind::Unavailable)
    );
    assert_eq!(
        (report.rows[&row_id("b")], note(&engine, "b").await),
        (RowOutcome::Failed, None)
    );
    world.services.heal();
    deliver(&engine, &batch).await;
    assert_eq!(
        (world.total(InRow, "a").await, world.total(InRow, "b").await),
        (Some(1), Some(3))
    );
}

#[tokio::test]
async fn a_failure_whose_note_cannot_be_stored_is_not_acknowledged() {
    let world = World::dynamo().await;
    world
        .services
        .inject(When::operation("PutItem").always(), Fault::Unavailable);
    let engine = world.engine(world.bug.quiet(InRow));
    let report = engine
        .project(
            Feed::Projector,
            vec![event("t", 1, &rang("r", FAILS))],
            ample(),
        )
        .await;
    assert_eq!((report.unfinished, report.parked), (vec![0], vec![]));
}

#[tokio::test]
async fn a_writer_that_lost_the_race_folds_again_on_the_winners_row() {
    for (placement, write) in [(InRow, "PutItem"), (PerStream, TRANSACT)] {
        let world = World::dynamo().await;
        let engine = world.warm(world.bug.quiet(placement)).await;
        let held = world.services.hold(When::operation(write));
        let slow = [event("a", 1, &rang("r", 1))];
        let (lost, ()) = tokio::join!(deliver(&engine, &slow), async {
            held.reached(1).await;
            deliver(&engine, &[event("b", 1, &rang("r", 10))]).await;
            held.release();
        });
        assert_eq!(
            (lost.counts.conflicts, world.total(placement, "r").await),
            (1, Some(11))
        );
    }
}

#[tokio::test]
async fn a_rebuild_sends_nothing_and_cannot_undo_a_live_write() {
    let world = World::dynamo().await;
    let engine = world.with_queue(world.application().projector(world.bug.loud(InRow)), "out");
    let events = world
        .append("t", &[1, 2, 4].map(|n| ringing("r", n, 1)))
        .await;
    deliver(&engine, &events[..2]).await;
    world
        .tamper(
            crate::world::key("row#takings#1#r", "row"),
            "total",
            json!(100),
        )
        .await;
    let (held, row) = (world.services.hold(When::operation("PutItem")), row_id("r"));
    let (rebuilt, ()) = tokio::join!(engine.rebuild(&row, ample()), async {
        held.reached(1).await;
        deliver(&engine, &events[2..]).await;
        held.release();
    });
    assert!(rebuilt.unwrap());
    let stored = world.stored_row("r").await;
    assert_eq!(
        (&stored["total"], &stored["_checkpoints"]),
        (&json!(7), &json!({"t": 3}))
    );
    assert_eq!(
        (world.queued(), engine.pending(&row).await.unwrap()),
        (vec![1, 2, 3], None)
    );
    assert_eq!(world.services.counts().operation("SendMessageBatch"), 3);
}
