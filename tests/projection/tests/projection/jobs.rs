//! Backfill, republish and drop.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use foldstream_local::{Fault, When};
use foldstream_log::{Event, Sequence};
use foldstream_messaging::{EventFilter, Sink, SqsSink};
use foldstream_projection::{
    Application, EffectWindow, Engine, ErrorKind, Job, Placement, Projection, Republish, Start,
    Totals,
};
use futures::future::join_all;
use serde_json::json;
use tokio::time::Instant;

use crate::till::{FAILS, PLACEMENTS, closed, rang, ringing, row_id, takings};
use crate::world::{EVENTS, HOUR, VIEWS, World, ample, deliver, key, note, range, undrained};

fn backfill() -> Job {
    Job::Backfill(takings())
}

async fn run(engine: &Engine, job: &Job, segments: u32) -> Totals {
    let state = engine
        .start_job(job, segments, Start::Resume)
        .await
        .unwrap();
    let work =
        (0..state.segments.len() as u32).map(|index| engine.run_segment(job, index, None, ample()));
    assert!(
        join_all(work)
            .await
            .into_iter()
            .all(|segment| segment.unwrap().done)
    );
    engine.job_state(job).await.unwrap().unwrap().totals()
}

/// `count` streams, each of which adds 1 and then 2 to one of ten rows, with an effect each time.
async fn tills(world: &World, count: usize) {
    for till in 0..count {
        let row = format!("r{}", till % 10);
        world
            .append(
                &format!("t{till:03}"),
                &[ringing(&row, 1, 1), ringing(&row, 2, 1)],
            )
            .await;
    }
}

#[tokio::test]
async fn a_backfill_folds_every_stream_once_and_a_second_one_sends_nothing() {
    for placement in PLACEMENTS {
        let world = World::dynamo().await;
        tills(&world, 30).await;
        let engine = world.engine(world.bug.loud(placement));
        let first = run(&engine, &backfill(), 3).await;
        assert_eq!((first.streams, first.folded, first.effects), (30, 60, 60));
        assert_eq!(
            (world.total(placement, "r7").await, world.sent().len()),
            (Some(9), 60)
        );
        let second = run(&engine, &backfill(), 2).await;
        assert_eq!(
            (second.streams, second.folded, world.sent().len()),
            (30, 0, 60)
        );
    }
}

#[tokio::test]
async fn a_dry_run_counts_the_effects_and_writes_nothing() {
    for placement in PLACEMENTS {
        let world = World::dynamo().await;
        tills(&world, 4).await;
        world.wait(HOUR);
        let engine = world.engine(world.bug.loud(placement));
        deliver(&engine, &world.append("live", &[ringing("r0", 5, 3)]).await).await;
        world.services.reset_counts();
        assert_eq!(run(&engine.dry_run(), &backfill(), 2).await.effects, 8);
        let counts = world.services.counts();
        let reads: usize = ["GetItem", "BatchGetItem", "Query", "Scan"]
            .map(|name| counts.operation(name))
            .iter()
            .sum();
        assert_eq!((reads, world.sent().len()), (counts.total(), 3));
        assert_eq!(run(&engine, &backfill(), 2).await.effects, 8);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backfill_keeps_to_its_rate_and_goes_on_where_its_deadline_stopped_it() {
    for placement in PLACEMENTS {
        let world = World::memory();
        tills(&world, 120).await;
        world.append("t050-long", &vec![rang("long", 1); 560]).await;
        let (engine, began) = (world.engine(world.bug.loud(placement)), Instant::now());
        engine
            .start_job(&backfill(), 1, Start::Afresh)
            .await
            .unwrap();
        let mut calls = 0;
        let state = loop {
            calls += 1;
            let state = engine
                .run_segment(
                    &backfill(),
                    0,
                    NonZeroU32::new(50),
                    Instant::now() + Duration::from_secs(3),
                )
                .await
                .unwrap();
            if state.done {
                break state;
            }
            assert_eq!(
                engine
                    .start_job(&backfill(), 9, Start::Resume)
                    .await
                    .unwrap()
                    .segments,
                [state]
            );
        };
        assert_eq!(
            (
                state.totals.streams,
                state.totals.events,
                state.totals.folded
            ),
            (121, 800, 800)
        );
        assert!(
            calls >= 5 && began.elapsed() >= Duration::from_secs(14),
            "{calls} calls in {:?}",
            began.elapsed()
        );
        assert_eq!(world.total(placement, "long").await, Some(560));
    }
}

#[tokio::test]
async fn a_backfill_parks_a_bad_stream_through_its_head_and_finishes_the_rest() {
    for placement in PLACEMENTS {
        let world = World::memory();
        world
            .append("bad", &[rang("a", 1), rang("a", FAILS), rang("a", 2)])
            .await;
        world
            .append("holed", &[rang("b", 1), rang("b", 2), rang("b", 4)])
            .await;
        world.append("good", &[rang("c", 1)]).await;
        world
            .memory_log
            .remove_event(&"holed".into(), Sequence::new(2));
        let engine = world.engine(world.bug.quiet(placement));
        assert_eq!(run(&engine, &backfill(), 1).await.failed, 2);
        for (stream, row) in [("bad", "a"), ("holed", "b")] {
            assert_eq!(
                (
                    range(&note(&engine, stream).await.unwrap()),
                    world.total(placement, row).await
                ),
                ((2, 3), Some(1))
            );
        }
        assert_eq!(world.total(placement, "c").await, Some(1));
    }
}

#[tokio::test]
async fn an_outage_stops_a_backfill_without_moving_its_place() {
    let world = World::dynamo().await;
    for row in ["r1", "r2", "r3", "r4", "r5"] {
        world.append(row, &[rang(row, 1), rang(row, 2)]).await;
    }
    let engine = world.engine(world.bug.quiet(Placement::InRow));
    engine
        .start_job(&backfill(), 1, Start::Afresh)
        .await
        .unwrap();
    let is_row =
        |request: &foldstream_local::Request| request.body["Item"]["pk"]["S"] == "row#takings#1#r3";
    world.services.inject(
        When::operation("PutItem")
            .on(VIEWS)
            .matching(is_row)
            .always(),
        Fault::Unavailable,
    );
    assert_eq!(
        engine
            .run_segment(&backfill(), 0, None, ample())
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Unavailable
    );
    world.services.heal();
    world.services.reset_counts();
    assert_eq!(run(&engine, &backfill(), 1).await.folded, 10);
    assert_eq!(
        (
            world.total(Placement::InRow, "r3").await,
            world.services.counts().operation("Query")
        ),
        (Some(3), 1)
    );
}

#[tokio::test]
async fn a_worker_of_an_abandoned_run_stops() {
    let world = World::dynamo().await;
    world.append("t", &[rang("r", 1)]).await;
    let (engine, job) = (world.engine(world.bug.quiet(Placement::InRow)), backfill());
    engine.start_job(&job, 1, Start::Afresh).await.unwrap();
    let hold = world.services.hold(When::operation("Scan").on(EVENTS));
    let restart = async {
        hold.reached(1).await;
        engine.start_job(&job, 2, Start::Afresh).await.unwrap();
        hold.release();
    };
    let (old, ()) = tokio::join!(engine.run_segment(&job, 0, None, ample()), restart);
    assert!(old.unwrap_err().to_string().contains("started afresh"));
    assert!(
        engine
            .job_state(&job)
            .await
            .unwrap()
            .unwrap()
            .segments
            .iter()
            .all(|segment| !segment.done)
    );
}

#[tokio::test]
async fn a_jobs_place_is_stored_in_a_frozen_form() {
    let world = World::memory();
    world.append("t1", &[rang("r", 1), rang("r", 2)]).await;
    world.append("t2", &[rang("r", 4)]).await;
    let (engine, place) = (
        world.engine(world.bug.quiet(Placement::InRow)),
        key("backfill#takings@1", "segment#00"),
    );
    let mut stored = json!({
        "pk": "backfill#takings@1", "sk": "segment#00", "_run": "R", "_segment": 0, "_segments": 1, "_done": 0,
        "_started": "2029-12-31T00:00:00Z", "_updated": "2029-12-31T00:00:01Z", "_reached": {"t1": 2},
        "_streams": 0, "_events": 2, "_folded": 2, "_effects": 0, "_muted": 0, "_published": 0, "_failed": 0,
    });
    world.store(place.clone(), stored.clone()).await;
    run(&engine, &backfill(), 4).await;
    assert_eq!(world.total(Placement::InRow, "r").await, Some(4));
    let changes = json!({"_done": 1, "_updated": "2030-01-01T00:00:00Z", "_reached": {}, "_streams": 2, "_events": 3, "_folded": 3});
    stored
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    assert_eq!(world.stored(place).await, stored);
}

fn queue(world: &World, name: &str) -> Arc<dyn Sink> {
    Arc::new(SqsSink::new(
        world.services.sqs(),
        world.services.create_queue(name, &[]).unwrap(),
    ))
}

fn arrived(world: &World, queue: &str) -> Vec<String> {
    world
        .services
        .accepted(queue)
        .iter()
        .map(|message| Event::from_envelope(&message.body).unwrap().id)
        .collect()
}

#[tokio::test]
async fn republishing_selects_by_time_type_and_stream_and_minds_no_hole() {
    let world = World::memory();
    world
        .append("a", &[rang("r", 1), rang("r", 1), closed("r")])
        .await;
    world.memory_log.remove_event(&"a".into(), Sequence::new(2));
    world.wait(HOUR);
    world.append("a", &[rang("r", 1)]).await;
    world.append("b", &[closed("r")]).await;
    let engine = world.build(Application::new());
    type Narrow<'a> = &'a dyn Fn(Republish) -> Republish;
    let cases: [(Narrow<'_>, &[&str]); 5] = [
        (&|all| all, &["a:1", "a:3", "a:4", "b:1"]),
        (&|all| all.between(Some(world.now()), None), &["a:4", "b:1"]),
        (&|all| all.between(None, Some(world.now())), &["a:1", "a:3"]),
        (
            &|all| all.filter(EventFilter::default().event_type("till:closed")),
            &["a:3", "b:1"],
        ),
        (&|all| all.streams(["b".into(), "none".into()]), &["b:1"]),
    ];
    for (place, (narrow, expected)) in cases.into_iter().enumerate() {
        let name = format!("queue-{place}");
        let job = narrow(Republish::new(queue(&world, &name), "shop")).into();
        assert_eq!(
            run(&engine.dry_run(), &job, 2).await.published,
            expected.len() as u64
        );
        run(&engine, &job, 2).await;
        let mut ids = arrived(&world, &name);
        ids.sort();
        assert_eq!(ids, expected);
    }
}

#[tokio::test]
async fn republishing_to_fifo_is_not_deduplicated_away_and_opens_no_hole() {
    let world = World::memory();
    let sink = queue(&world, "events.fifo");
    let engine = world
        .builder(Application::new())
        .ordered(Arc::clone(&sink), "shop")
        .build()
        .unwrap();
    assert!(
        engine
            .publish(world.append("a", &[closed("r")]).await, ample())
            .await
            .unfinished
            .is_empty()
    );
    world.append("a", &[rang("r", 1), closed("r")]).await;
    let job = Republish::new(sink, "shop")
        .filter(EventFilter::default().event_type("till:closed"))
        .into();
    run(&engine, &job, 1).await;
    assert_eq!(arrived(&world, "events.fifo"), ["a:1", "a:2", "a:3", "a:1"]);
    run(&engine, &job, 1).await;
    assert_eq!(arrived(&world, "events.fifo")[4..], ["a:1", "a:3"]);
}

#[tokio::test]
async fn republishing_to_fifo_sends_what_lies_before_live_from_first() {
    // How many of the events the publisher has seen before.
    for seen in [0, 1, 2] {
        let world = World::memory();
        let sink = queue(&world, "events.fifo");
        let history = world.append("a", &[rang("r", 1), rang("r", 2)]).await;
        world.wait(HOUR);
        world.append("a", &[rang("r", 3), rang("r", 4)]).await;
        let builder = world
            .builder(Application::new())
            .live_from(Some(world.now()));
        let engine = builder.ordered(Arc::clone(&sink), "shop").build().unwrap();
        let published = engine.publish(history[..seen].to_vec(), ample()).await;
        assert!(published.unfinished.is_empty());
        let totals = run(&engine, &Republish::new(sink, "shop").into(), 1).await;
        assert_eq!(arrived(&world, "events.fifo"), ["a:1", "a:2", "a:3", "a:4"]);
        assert_eq!(totals.published, 4);
    }
}

#[tokio::test]
async fn an_event_that_can_never_be_republished_is_counted_and_the_rest_go() {
    let world = World::memory();
    world
        .append(
            "a",
            &[rang("r", 1), rang(&"x".repeat(2_000), 1), rang("r", 1)],
        )
        .await;
    let url = world
        .services
        .create_queue("small.fifo", &[("MaximumMessageSize", "2000")])
        .unwrap();
    let job = Republish::new(Arc::new(SqsSink::new(world.services.sqs(), url)), "shop").into();
    let totals = run(&world.build(Application::new()), &job, 1).await;
    assert_eq!(
        (
            totals.published,
            totals.failed,
            arrived(&world, "small.fifo")
        ),
        (2, 1, vec!["a:1".to_owned(), "a:3".to_owned()])
    );
}

#[tokio::test]
async fn a_version_is_dropped_only_when_retired_and_settled_and_its_neighbours_stay() {
    let world = World::dynamo().await;
    let never = EffectWindow::between(world.now(), world.now());
    let eleventh = || {
        Projection::new("takings", 11)
            .source(world.bug.source())
            .effects("out", never)
    };
    let both = world.build(
        world
            .application()
            .with_settings(undrained())
            .projector(world.bug.loud(Placement::PerStream))
            .projector(eleventh()),
    );
    deliver(
        &both,
        &world
            .append("t", &[ringing("r", 1, 1), rang("r", FAILS)])
            .await,
    )
    .await;
    let after = world.build(
        world
            .application()
            .projector(eleventh())
            .accept("takings@1", foldstream_projection::Risk::Removal),
    );
    after
        .deploy(foldstream_projection::Deploy::Forward)
        .await
        .unwrap();
    world.wait(HOUR);
    let refusal = async |engine: &Engine| {
        engine
            .drop_version(&takings(), &|_| {})
            .await
            .unwrap_err()
            .to_string()
    };
    assert!(
        refusal(&both)
            .await
            .contains("the application still has it")
    );
    assert!(
        refusal(&after)
            .await
            .contains("1 parked streams and 1 rows with pending effects")
    );

    let parked = note(&after, "t").await.unwrap();
    assert_eq!(
        both.discard(&parked).await.unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    after.discard(&parked).await.unwrap();
    assert_eq!(
        after.drain(&row_id("r"), ample()).await.counts.effects_sent,
        1
    );
    let dropped = after.drop_version(&takings(), &|_| {}).await.unwrap();
    assert_eq!((dropped.rows, dropped.items), (1, 3));
    assert_eq!(after.check_drop(&takings()).await.unwrap().items, 0);
    assert_eq!(
        world.stored(key("row#takings#11#r", "row")).await["total"],
        1
    );
}
