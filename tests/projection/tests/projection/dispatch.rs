//! The way of a fresh effect: claimed with its row, held in the head, and sent beside the fold.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use foldstream_local::{Fault, When};
use foldstream_log::Event;
use foldstream_messaging::{Message, Outcome, Profile, Sink};
use foldstream_projection::{Answer, Destination, Engine, Feed, Placement};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::bad_days::metered::{self, CALL, round_trips};
use crate::till::{PLACEMENTS, ringing, row_id};
use crate::world::{HOUR, World, ample, deliver, event, key};

/// A queue that takes one round trip, and keeps the time and size of each call.
struct Queue(Profile, Mutex<Vec<(Instant, usize)>>);

#[async_trait]
impl Sink for Queue {
    fn profile(&self) -> &Profile {
        &self.0
    }

    async fn send(&self, batch: &[&Message]) -> Vec<Outcome> {
        self.1.lock().unwrap().push((Instant::now(), batch.len()));
        sleep(CALL).await;
        vec![Outcome::Sent; batch.len()]
    }
}

fn one_each(rows: usize) -> Vec<Event> {
    let ids = (0..rows).map(|n| format!("t{n}"));
    ids.map(|id| event(&id, 1, &ringing(&id, 1, 1))).collect()
}

/// Round trips before the first send and until the end, and the size of each call.
async fn measure(placement: Placement, events: &[Event]) -> (u128, u128, Vec<usize>) {
    let (world, _) = metered::world(0);
    let queue = Arc::new(Queue(
        Profile::sqs("http://127.0.0.1/0/effects.fifo"),
        Mutex::default(),
    ));
    let application = world
        .application()
        .destination("out", Destination::queue("URL"))
        .projector(world.bug.loud(placement));
    let engine = world
        .builder(application)
        .sink("out", queue.clone())
        .build()
        .unwrap();
    deliver(&engine, &[event("earlier", 1, &ringing("earlier", 1, 1))]).await;
    queue.1.lock().unwrap().clear();
    let began = Instant::now();
    let (report, all) = round_trips(deliver(&engine, events)).await;
    let calls = queue.1.lock().unwrap().clone();
    assert_eq!(report.counts.effects_sent, report.counts.effects_stored);
    (
        (calls[0].0 - began).as_millis() / CALL.as_millis(),
        all,
        calls.iter().map(|it| it.1).collect(),
    )
}

#[tokio::test(start_paused = true)]
async fn one_effect_is_sent_after_two_round_trips_and_done_with_after_four() {
    assert_eq!(
        measure(Placement::InRow, &one_each(1)).await,
        (2, 4, vec![1])
    );
    // The stream's checkpoint is read before its rows are known.
    assert_eq!(
        measure(Placement::PerStream, &one_each(1)).await,
        (3, 5, vec![1])
    );
}

#[tokio::test(start_paused = true)]
async fn the_first_of_a_thousand_effects_does_not_wait_for_the_other_rows() {
    for (placement, most) in [(Placement::InRow, 2), (Placement::PerStream, 3)] {
        let (first, _, calls) = measure(placement, &one_each(1_000)).await;
        assert_eq!((first, calls.iter().sum::<usize>()), (most, 1_000));
    }
}

#[tokio::test(start_paused = true)]
async fn the_effects_of_a_hundred_rows_share_their_calls() {
    for placement in PLACEMENTS {
        let calls = measure(placement, &one_each(100)).await.2;
        assert!(
            calls.len() <= 13 && calls.iter().sum::<usize>() == 100,
            "{calls:?}"
        );
    }
}

async fn head(world: &World) -> serde_json::Value {
    world.stored(key("row#takings#1#r", "outbox")).await
}

#[tokio::test]
async fn a_held_effect_outlives_its_function_and_goes_before_later_ones() {
    let world = World::dynamo().await;
    let engine: Engine = world.warm(world.bug.loud(Placement::InRow)).await;
    world.services.inject(
        When::operation("TransactWriteItems").always(),
        Fault::LoseReply,
    );
    let events = world
        .append("t", &[ringing("r", 1, 2), ringing("r", 2, 1)])
        .await;
    assert!(
        !engine
            .project(Feed::Projector, events[..1].to_vec(), ample())
            .await
            .is_done(0)
    );
    world.services.heal();
    deliver(&engine, &events).await;
    assert_eq!(
        (
            head(&world).await["_held"]["2"]["_event"].clone(),
            world.sent().len()
        ),
        (json!("t:1"), 0)
    );
    assert_eq!(
        engine
            .pending(&row_id("r"))
            .await
            .unwrap()
            .unwrap()
            .next
            .unwrap()
            .position,
        1
    );

    world.wait(HOUR);
    assert_eq!(engine.sweep(ample()).await.counts.effects_sent, 3);
    assert_eq!(world.positions(), [1, 2, 3]);
    let left = world
        .stored(key("row#takings#1#r", "effect#0000000000000000003"))
        .await;
    assert_eq!(
        json!([
            head(&world).await["_held"],
            head(&world).await["_due"],
            left
        ]),
        json!([null, null, null])
    );
}

#[tokio::test]
async fn a_held_effect_is_parked_and_skipped_like_any_other() {
    let world = World::dynamo().await;
    let not_first = world.answering(|it| {
        if it.position == 1 {
            Answer::Never("no".into())
        } else {
            Answer::Done
        }
    });
    let engine = world.build(
        world
            .application()
            .destination("out", not_first)
            .projector(world.bug.loud(Placement::InRow)),
    );
    deliver(&engine, &[event("t", 1, &ringing("r", 1, 2))]).await;
    engine
        .skip_effect(&engine.pending(&row_id("r")).await.unwrap().unwrap())
        .await
        .unwrap();
    assert!(engine.drain(&row_id("r"), ample()).await.errors.is_empty());
    let skipped = world
        .stored(key("row#takings#1#r", "skipped#0000000000000000001"))
        .await;
    assert_eq!(
        (world.positions(), &skipped["_event"]),
        (vec![2], &json!("t:1"))
    );
    assert_eq!(engine.pending(&row_id("r")).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_hanging_destination_gets_a_bounded_number_of_claims_and_all_are_given_back() {
    let (world, metered) = metered::world(0);
    let application = world.application().with_settings(Default::default());
    let calls = Arc::new(Mutex::new(0));
    let counted = Arc::clone(&calls);
    let hanging = Destination::handler(4, move |_| {
        *counted.lock().unwrap() += 1;
        std::future::pending()
    });
    let engine = world.build(
        application
            .destination("out", hanging)
            .projector(world.bug.loud(Placement::InRow)),
    );
    let began = Instant::now();
    deliver(&engine, &one_each(1_000)).await;
    let items = metered.views.items();
    let with = |name| items.values().filter(|it| it.contains_key(name)).count();
    assert_eq!(
        (with("_due"), with("_claim"), with("_attempts")),
        (1_000, 0, 0)
    );
    assert!(
        with("_held") == 4
            && *calls.lock().unwrap() <= 8
            && began.elapsed() < Duration::from_secs(3),
        "{:?}",
        began.elapsed()
    );
}
