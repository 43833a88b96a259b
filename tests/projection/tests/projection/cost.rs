//! What in-order delivery costs, in DynamoDB requests.

use foldstream_local::Service;
use foldstream_projection::Placement::{InRow, PerStream};

use crate::till::{rang, ringing, row_id};
use crate::world::{EVENTS, World, ample, deliver, event, undrained};

/// The DynamoDB requests since the last look, none of which may have gone to the log.
fn requests(world: &World) -> usize {
    let counts = world.services.counts();
    world.services.reset_counts();
    assert_eq!(counts.resource(EVENTS), 0, "the log was asked");
    counts.service(Service::DynamoDb)
}

#[tokio::test]
async fn a_hundred_events_to_a_hundred_rows_take_a_read_of_rows_one_of_skips_and_a_put_each() {
    let world = World::dynamo().await;
    let engine = world.warm(world.bug.quiet(InRow)).await;
    world.services.reset_counts();
    for sequence in [1, 2] {
        let events: Vec<_> = (0..100)
            .map(|n| format!("t{n}"))
            .map(|id| event(&id, sequence, &rang(&id, 1)))
            .collect();
        assert_eq!(deliver(&engine, &events).await.counts.folded, 100);
        assert_eq!(requests(&world), 102);
    }
    assert_eq!(world.total(InRow, "t99").await, Some(2));
}

#[tokio::test]
async fn a_thousand_events_of_one_stream_to_a_thousand_rows_read_nothing_from_the_log() {
    let world = World::dynamo().await;
    let engine = world.warm(world.bug.quiet(PerStream)).await;
    let events: Vec<_> = (1..=1_000)
        .map(|n| event("t", n, &rang(&format!("r{n}"), 1)))
        .collect();
    world.services.reset_counts();
    for batch in events.chunks(100) {
        assert_eq!(deliver(&engine, batch).await.counts.folded, 100);
    }
    assert_eq!(requests(&world), 50);
    assert_eq!(world.total(PerStream, "r1000").await, Some(1));
}

#[tokio::test]
async fn if_only_the_last_of_them_is_delivered_the_rest_are_read_once() {
    let world = World::dynamo().await;
    let history: Vec<_> = (1..=1_000).map(|n| rang(&format!("r{n}"), 1)).collect();
    let events = world.append("t", &history).await;
    world.services.reset_counts();
    let report = deliver(&world.engine(world.bug.quiet(PerStream)), &events[999..]).await;
    assert_eq!(report.counts.folded, 1_000);
    assert_eq!(world.services.counts().items_read(EVENTS), 999);
}

#[tokio::test]
async fn a_hundred_streams_to_one_row_take_five_requests() {
    let world = World::dynamo().await;
    let events: Vec<_> = (0..100)
        .map(|n| event(&format!("t{n}"), 1, &rang("all", 1)))
        .collect();
    let engine = world.warm(world.bug.quiet(PerStream)).await;
    world.services.reset_counts();
    deliver(&engine, &events).await;
    assert_eq!(requests(&world), 5);
    assert_eq!(world.total(PerStream, "all").await, Some(100));
}

#[tokio::test]
async fn draining_fifty_effects_of_a_row_takes_six_requests() {
    let world = World::dynamo().await;
    let application = world.application().with_settings(undrained());
    let engine = world.with_queue(application.projector(world.bug.loud(InRow)), "out");
    deliver(&engine, &[event("t", 1, &ringing("r", 1, 50))]).await;
    world.services.reset_counts();
    assert_eq!(
        engine
            .drain(&row_id("r"), ample())
            .await
            .counts
            .effects_sent,
        50
    );
    assert_eq!(requests(&world), 6);
    assert_eq!(world.queued(), Vec::from_iter(1..=50));
}

#[tokio::test]
async fn a_redelivered_batch_takes_one_read_and_no_write() {
    let world = World::dynamo().await;
    let engine = world.engine(world.bug.loud(InRow));
    let events = [
        event("a", 1, &ringing("a", 1, 1)),
        event("b", 1, &rang("b", 1)),
    ];
    deliver(&engine, &events).await;
    world.services.reset_counts();
    deliver(&engine, &events).await;
    assert_eq!(requests(&world), 1);
}

#[tokio::test]
async fn projections_and_rows_share_one_gap_fill() {
    let world = World::dynamo().await;
    let events = world
        .append("t", &["a", "b", "c", "a", "b", "c"].map(|row| rang(row, 1)))
        .await;
    let second = foldstream_projection::Projection::new("second", 1).source(world.bug.source());
    let engine = world.build(
        world
            .application()
            .projector(world.bug.quiet(InRow))
            .projector(second),
    );
    world.services.reset_counts();
    assert_eq!(deliver(&engine, &events[3..]).await.counts.folded, 12);
    let counts = world.services.counts();
    assert_eq!((counts.resource(EVENTS), counts.items_read(EVENTS)), (1, 3));
}

#[tokio::test]
async fn the_catalog_is_read_with_the_rows_by_a_new_instance_and_every_minute() {
    for (placement, steady) in [(InRow, 2), (PerStream, 3)] {
        let world = World::dynamo().await;
        world.warm(world.bug.quiet(placement)).await;
        let engine = world.engine(world.bug.quiet(placement));
        let mut items = Vec::new();
        for (sequence, seconds) in (1..).zip([0, 1, 60, 1, 3_600]) {
            world.wait(std::time::Duration::from_secs(seconds));
            world.services.reset_counts();
            world.services.record();
            deliver(&engine, &[event("t", sequence, &rang("r", 1))]).await;
            items.push(format!("{:?}", world.services.recorded()).contains("catalog"));
            assert_eq!(requests(&world), steady);
        }
        assert_eq!(items, [true, false, true, false, true]);
    }
}
