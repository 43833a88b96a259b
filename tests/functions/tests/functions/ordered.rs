//! The publisher, with FIFO destinations.

use std::time::Duration;

use foldstream_lambda::Publisher;
use foldstream_local::{Fault, When};
use foldstream_log::Event;
use foldstream_shop::application;

use crate::{payloads::*, world::*};

async fn world() -> World {
    World::publishing_to(&["EVENTS_FIFO_TOPIC_ARN"]).await
}

async fn stored(world: &World, parcel: &str) -> [Event; 3] {
    let events = [1, 2, 3].map(|sequence| scan(parcel, sequence, "Hull"));
    world.store(&events).await;
    events
}

#[tokio::test]
async fn a_stream_arrives_in_sequence_whatever_the_order_of_its_records() {
    let mut world = world().await;
    world.set(
        "EVENTS_QUEUE_URL",
        world.services.create_queue("copies.fifo", &[]).unwrap(),
    );
    let mut expected = Vec::new();
    for (number, order) in permutations(&[0, 1, 2]).into_iter().enumerate() {
        for batch_size in [1, 3] {
            let events = stored(&world, &format!("parcel-{number}-{batch_size}")).await;
            for places in order.chunks(batch_size) {
                assert_eq!(
                    world
                        .publish(&stream_batch(places.iter().map(|&place| &events[place])))
                        .await,
                    NONE
                );
            }
            expected.extend(events.map(|event| event.id));
        }
    }
    assert_eq!(world.event_ids(FIFO_TOPIC), expected);
    assert_eq!(world.event_ids("copies.fifo"), expected);
}

#[tokio::test]
async fn a_record_that_never_comes_is_read_from_the_log() {
    let world = world().await;
    let events = stored(&world, "p").await;
    assert_eq!(
        world.publish(&stream_batch([&events[0], &events[2]])).await,
        NONE
    );
    assert_eq!(world.event_ids(FIFO_TOPIC), ["p:1", "p:2", "p:3"]);
}

#[tokio::test]
async fn a_redelivery_after_the_deduplication_window_sends_nothing() {
    let world = world().await;
    let payload = stream_batch(&stored(&world, "p").await);
    assert_eq!(world.publish(&payload).await, NONE);
    world.services.advance(Duration::from_secs(600));
    assert_eq!(world.publish(&payload).await, NONE);
    assert_eq!(world.event_ids(FIFO_TOPIC), ["p:1", "p:2", "p:3"]);
}

#[tokio::test]
async fn a_failed_entry_holds_back_its_own_stream_only() {
    let world = world().await;
    let (a, b) = (stored(&world, "a").await, stored(&world, "b").await);
    let payload = stream_batch([&b[0], &a[0], &a[1], &b[1]]);

    world.services.inject(
        When::operation("PublishBatch").always(),
        Fault::entries("InternalError", |_, body| body.contains("\"a:1\"")),
    );
    assert_eq!(world.publish(&payload).await, ["2"]);
    assert_eq!(world.event_ids(FIFO_TOPIC), ["b:1", "b:2"]);

    world.services.heal();
    assert_eq!(world.publish(&payload).await, NONE);
    assert_eq!(world.event_ids(FIFO_TOPIC), ["b:1", "b:2", "a:1", "a:2"]);
}

#[tokio::test]
async fn the_group_is_the_stream_and_ids_that_aws_refuses_become_stable_hashes() {
    let world = world().await;
    for parcel in ["plain", "with a space", &"é".repeat(100)] {
        assert_eq!(
            world
                .publish(&stream_batch(&stored(&world, parcel).await[..2]))
                .await,
            NONE
        );
    }
    let accepted = world.services.accepted(FIFO_TOPIC);
    assert_eq!(
        (
            accepted[1].group.as_deref(),
            accepted[1].deduplication_id.as_deref()
        ),
        (Some("plain"), Some("plain:2"))
    );
    assert_eq!(accepted.len(), 6);
    for pair in accepted[2..].chunks(2) {
        assert!(pair[0].group.as_ref().unwrap().starts_with("sha256-"));
        assert_eq!(pair[0].group, pair[1].group);
    }
}

#[tokio::test]
async fn the_application_can_choose_the_group() {
    let world = world().await;
    let application = application().group_by(|event| event.entity_type.clone());
    let publisher = Publisher::new(application, &world.wiring()).await.unwrap();
    assert_eq!(
        failures(
            publisher
                .handle(&stream_batch(&stored(&world, "p").await), deadline())
                .await
        ),
        NONE
    );
    assert_eq!(
        world.services.accepted(FIFO_TOPIC)[0].group.as_deref(),
        Some("parcel")
    );
}

#[tokio::test]
async fn events_before_live_from_never_go() {
    let mut world = world().await;
    world.set("LIVE_FROM", "2026-03-01T13:00:00+01:00");
    let mut events = [1, 2, 3].map(|sequence| scan("p", sequence, "Hull"));
    events[0].metadata.timestamp = "2026-03-01T11:59:59Z".into();
    world.store(&events).await;

    assert_eq!(
        world.publish(&stream_batch([&events[2], &events[0]])).await,
        NONE
    );
    assert_eq!(world.event_ids(FIFO_TOPIC), ["p:2", "p:3"]);
}

#[tokio::test]
async fn a_refused_event_parks_its_stream_until_the_sweep_gets_it_through() {
    let world = world().await;
    let (a, b) = (stored(&world, "a").await, stored(&world, "b").await);
    let refusal = Fault::entries("ParameterValueInvalid", |_, body| body.contains("\"a:2\""));
    world
        .services
        .inject(When::operation("PublishBatch").always(), refusal);

    assert_eq!(world.publish(&stream_batch(a.iter().chain(&b))).await, NONE);
    assert_eq!(
        world.sorted_event_ids(FIFO_TOPIC),
        ["a:1", "b:1", "b:2", "b:3"]
    );
    assert!(world.services.accepted(DEAD_LETTERS).is_empty());

    world.services.heal();
    world
        .sweep_until(|| world.event_ids(FIFO_TOPIC).len() > 4)
        .await;
    assert_eq!(world.event_ids(FIFO_TOPIC)[4..], ["a:2", "a:3"]);
}

#[tokio::test]
async fn a_fifo_topic_that_stays_down_lets_the_standard_one_go_on_and_catches_up_afterwards() {
    let world = World::publishing_to(&DESTINATIONS[..2]).await;
    let down = When::operation("PublishBatch").on(FIFO_TOPIC).always();
    world.services.inject(down, Fault::Unavailable);
    let (mut stored, mut waiting) = (Vec::new(), Vec::new());
    for delivery in 0..10 {
        let event = scan(&format!("p{}", delivery % 4), delivery / 4 + 1, "Hull");
        world.store(std::slice::from_ref(&event)).await;
        stored.push(event.id.clone());
        waiting.push(event);
        let records = waiting
            .iter()
            .enumerate()
            .map(|(place, event)| insert(place, event));
        let handed_back = world.publish(&batch(records)).await;
        let done = handed_back
            .first()
            .map_or(waiting.len(), |id| id.parse().unwrap());
        waiting.drain(..done);
    }
    let copies = world.event_ids(TOPIC);
    for id in &stored {
        assert!(
            (1..=2).contains(&copies.iter().filter(|it| *it == id).count()),
            "{copies:?}"
        );
    }
    assert!(waiting.is_empty() && world.event_ids(FIFO_TOPIC).is_empty());

    world.services.heal();
    world
        .sweep_until(|| world.event_ids(FIFO_TOPIC).len() == 10)
        .await;
    let mut arrived = world.event_ids(FIFO_TOPIC);
    arrived.sort_by_key(|id| id[..2].to_owned());
    stored.sort();
    assert_eq!(arrived, stored);
}
