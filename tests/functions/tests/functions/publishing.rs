//! The publisher, with standard destinations.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use foldstream_lambda::{ErrorKind, Publisher};
use foldstream_local::{Fault, Service, StreamPoller, When};
use foldstream_log::Event;
use foldstream_messaging::{EventFilter, Message, Profile};
use foldstream_shop::application;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{payloads::*, world::*};

#[tokio::test]
async fn every_destination_gets_what_the_log_wrote() {
    let world = World::new().await;
    let mut events = [placed("order-1"), item("order-1", 2, "tea")];
    events[0].metadata.command_id = Some("command-1".into());
    world.store(&events).await;

    let records = StreamPoller::new(&world.services, "events")
        .unwrap()
        .take_records()
        .unwrap();
    assert_eq!(world.publish(&batch(records)).await, NONE);

    for destination in [TOPIC, FIFO_TOPIC, QUEUE] {
        let accepted = world.services.accepted(destination);
        let bodies: Vec<_> = accepted
            .iter()
            .map(|message| message.body.clone())
            .collect();
        assert_eq!(
            bodies,
            events.each_ref().map(|event| event.to_envelope(SOURCE)),
            "{destination}"
        );
        let attributes = json!({"entityType": "order", "eventType": "order:placed", "commandId": "command-1", "correlationId": "command-1"});
        assert_eq!(json!(accepted[0].attributes), attributes, "{destination}");
    }
    let on_bus = world.services.accepted(BUS)[0].json();
    assert_eq!(
        [
            &on_bus["source"],
            &on_bus["detail-type"],
            &on_bus["detail"]["id"]
        ],
        [SOURCE, "order:placed", "order-1:1"]
    );
}

#[tokio::test]
async fn standard_destinations_need_no_table_and_take_ten_events_a_call() {
    let mut world = World::publishing_to(&STANDARD.map(|(_, variable, _)| variable)).await;
    world.set("EVENTS_TABLE", "");
    world.set("VIEWS_TABLE", "");
    world.services.reset_counts();

    let events: Vec<_> = (1..=25)
        .map(|sequence| scan("parcel-1", sequence, "Hull"))
        .collect();
    assert_eq!(world.publish(&stream_batch(&events)).await, NONE);

    assert_eq!(world.services.counts().service(Service::DynamoDb), 0);
    for (destination, _, operation) in STANDARD {
        assert_eq!(
            (
                world.event_ids(destination).len(),
                world.services.counts().operation(operation)
            ),
            (25, 3)
        );
    }
}

#[tokio::test]
async fn a_batch_is_sorted_and_its_repeats_are_sent_once() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    let events = [10, 9, 2, 9].map(|sequence| scan("p", sequence, "Hull"));
    assert_eq!(world.publish(&stream_batch(&events)).await, NONE);
    assert_eq!(world.event_ids(TOPIC), ["p:2", "p:9", "p:10"]);
}

#[tokio::test]
async fn events_of_a_reused_stream_id_are_no_repeats() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    assert_eq!(
        world
            .publish(&stream_batch(&[scan("p", 1, "Hull"), scan("p", 1, "York")]))
            .await,
        NONE
    );
    assert_eq!(world.event_ids(TOPIC), ["p:1", "p:1"]);
}

#[tokio::test]
async fn every_route_can_feed_the_publisher() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    let routes = routes(&placed("order-1"));
    for (route, payload, _) in &routes {
        assert_eq!(world.publish(payload).await, NONE, "{route}");
    }
    assert_eq!(world.event_ids(TOPIC), vec!["order-1:1"; routes.len()]);
}

#[tokio::test]
async fn the_filter_keeps_events_from_every_destination() {
    let world = World::new().await;
    let (order, parcel) = (
        [placed("order-1"), item("order-1", 2, "tea")],
        scan("parcel-1", 1, "Hull"),
    );
    world.store(&order).await;
    let application =
        application().publish_only(EventFilter::default().event_type_prefix("order:item-"));
    let publisher = Publisher::new(application, &world.wiring()).await.unwrap();

    let payload = stream_batch([&order[0], &parcel, &order[1]]);
    assert_eq!(failures(publisher.handle(&payload, deadline()).await), NONE);
    for destination in [TOPIC, FIFO_TOPIC, QUEUE, BUS] {
        assert_eq!(world.event_ids(destination), ["order-1:2"], "{destination}");
    }
}

#[tokio::test]
async fn a_delete_or_an_expiry_neither_stalls_nor_publishes() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    let removal = |number| change(number, "REMOVE", image(&placed("order-0")));
    let mut expiry = removal(3);
    expiry["userIdentity"] = json!({"type": "Service", "principalId": "dynamodb.amazonaws.com"});

    let payload = batch([
        insert(1, &placed("order-1")),
        removal(2),
        expiry,
        insert(4, &placed("order-2")),
    ]);
    assert_eq!(world.publish(&payload).await, NONE);
    assert_eq!(world.event_ids(TOPIC), ["order-1:1", "order-2:1"]);
    assert!(world.services.accepted(DEAD_LETTERS).is_empty());
}

#[tokio::test]
async fn of_mixed_items_only_events_are_published() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    let keys = [
        ("order-1", json!({"N": "0"})),
        ("order-1", json!({"N": "-1"})),
        ("command-outcome#c-1", json!({"N": "1"})),
        ("row#open-orders#1#order-1", json!({"S": "row"})),
        ("row#open-orders#1#order-1", json!({"S": "effect#1"})),
    ];
    // Each has all the attributes of an event, so only its key gives it away.
    let others = keys.into_iter().zip(2..).map(|((pk, sk), number)| {
        let mut item = image(&placed(pk));
        item["sk"] = sk;
        change(number, "INSERT", item)
    });
    assert_eq!(
        world
            .publish(&batch(
                [insert(1, &placed("order-1"))].into_iter().chain(others)
            ))
            .await,
        NONE
    );
    assert_eq!(world.event_ids(TOPIC), ["order-1:1"]);
}

#[tokio::test]
async fn long_numbers_and_awkward_characters_survive() {
    let world = World::new().await;
    let mut event = scan("p \u{ffff}é\0", 1, "");
    event.payload = format!(r#"{{"n":{},"d":0.{}}}"#, "9".repeat(38), "1".repeat(30)).into();
    event.metadata.region = "\u{fffe}".into();
    world.store(std::slice::from_ref(&event)).await;

    assert_eq!(world.publish(&stream_batch([&event])).await, NONE);
    for destination in [TOPIC, FIFO_TOPIC, QUEUE, BUS] {
        assert_eq!(
            Event::from_envelope(&world.services.accepted(destination)[0].body).unwrap(),
            event,
            "{destination}"
        );
    }
}

#[tokio::test]
async fn an_entry_that_fails_in_a_successful_call_is_retried_or_reported() {
    for (destination, variable, operation) in STANDARD {
        let world = World::publishing_to(&[variable]).await;
        let second = || Fault::entries("InternalFailure", |_, body| body.contains("order-2"));
        let payload = stream_batch(&["order-1", "order-2", "order-3"].map(placed));

        world.services.inject(When::operation(operation), second());
        assert_eq!(world.publish(&payload).await, NONE);
        assert_eq!(
            world.event_ids(destination),
            ["order-1:1", "order-3:1", "order-2:1"]
        );

        world
            .services
            .inject(When::operation(operation).always(), second());
        assert_eq!(world.publish(&payload).await, ["2"]);
        assert_eq!(
            world.event_ids(destination)[3..],
            ["order-1:1", "order-3:1"]
        );
    }
}

#[tokio::test]
async fn the_earliest_unfinished_record_is_reported_in_stream_order() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    world.services.inject(
        When::any().always(),
        Fault::entries("InternalError", |_, body| !body.contains("order-m")),
    );
    assert_eq!(
        world
            .publish(&stream_batch(
                &["order-m", "order-z", "order-a"].map(placed)
            ))
            .await,
        ["2"]
    );
}

#[tokio::test]
async fn records_behind_a_failing_one_repeat_only_with_the_same_ids() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN", "EVENTS_FIFO_TOPIC_ARN"]).await;
    for order in 0..10 {
        world.store(&[placed(&format!("order-{order}"))]).await;
    }
    let publisher = world.publisher().await;
    let invoke = async |payload: Value| {
        publisher
            .handle(&payload.to_string(), deadline())
            .await
            .map(|response| json!(response))
    };
    let pattern = EventFilter::default().pattern().unwrap();
    let mut poller = StreamPoller::new(&world.services, "events")
        .unwrap()
        .filter(&pattern)
        .unwrap();

    world.services.inject(
        When::any().on(TOPIC).always(),
        Fault::entries("InternalError", |_, body| body.contains("order-2")),
    );
    for _ in 0..3 {
        assert_eq!(
            poller
                .poll(&invoke)
                .await
                .unwrap()
                .unwrap()
                .unfinished
                .len(),
            8
        );
    }
    world.services.heal();
    poller.drain(&invoke).await.unwrap();

    let mut sends = BTreeMap::new();
    for message in world.services.accepted(TOPIC) {
        *sends.entry(message.body).or_insert(0) += 1;
    }
    assert_eq!(
        sends.into_values().collect::<Vec<_>>(),
        [1, 1, 1, 4, 4, 4, 4, 4, 4, 4]
    );
    assert_eq!(world.event_ids(FIFO_TOPIC).len(), 10);
}

#[tokio::test]
async fn one_destination_being_down_holds_no_other_up() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN", "EVENTS_QUEUE_URL"]).await;
    world.services.inject(
        When::service(Service::Sns).always(),
        Fault::Error("AuthorizationError"),
    );

    assert_eq!(
        world.publish(&stream_batch([&placed("order-1")])).await,
        ["1"]
    );
    assert_eq!(world.event_ids(QUEUE), ["order-1:1"]);
    assert!(world.services.accepted(DEAD_LETTERS).is_empty());
}

#[tokio::test]
async fn a_destination_that_never_answers_leaves_time_to_hand_the_batch_back() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    let _hold = world.services.hold(When::service(Service::Sns).always());
    let payload = stream_batch([&placed("order-1")]);
    let soon = Instant::now() + Duration::from_millis(300);
    assert_eq!(
        failures(world.publisher().await.handle(&payload, soon).await),
        ["1"]
    );
}

#[tokio::test]
async fn past_its_deadline_it_sends_nothing_and_acknowledges_nothing() {
    let world = World::new().await;
    let (publisher, past) = (world.publisher().await, Instant::now());
    world.services.reset_counts();
    assert_eq!(
        failures(
            publisher
                .handle(&stream_batch([&placed("order-1")]), past)
                .await
        ),
        ["1"]
    );
    assert_eq!(world.services.counts().service(Service::Sns), 0);
}

#[tokio::test]
async fn two_bodies_that_fill_a_call_before_their_attributes_take_two_calls() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    let half = Profile::sns("t").max_call_bytes() / 2;
    let events = ["p1", "p2"].map(|parcel| {
        let mut event = scan(parcel, 1, &"x".repeat(90_000));
        event.metadata.region = "r".repeat(half - event.to_envelope(SOURCE).len());
        assert_eq!(
            Message::for_event(&event, SOURCE, &Profile::sns("t"))
                .body()
                .len(),
            half
        );
        event
    });
    assert_eq!(world.publish(&stream_batch(&events)).await, NONE);
    assert_eq!(
        (
            world.event_ids(TOPIC).len(),
            world.services.counts().operation("PublishBatch")
        ),
        (2, 2)
    );
}

#[tokio::test]
async fn the_largest_events_go_to_a_topic_of_a_mebibyte() {
    let mut world = World::publishing_to(&[]).await;
    world.set(
        "EVENTS_TOPIC_ARN",
        world
            .services
            .create_topic("large", &[("MaximumMessageSize", "1048576")])
            .unwrap(),
    );
    let events: Vec<_> = (0..12)
        .map(|parcel| scan(&format!("p{parcel}"), 1, &"x".repeat(379_000)))
        .collect();

    assert_eq!(world.publish(&stream_batch(&events)).await, NONE);
    assert_eq!(BTreeSet::from_iter(world.event_ids("large")).len(), 12);

    world.set("EVENTS_TOPIC_MAX_BYTES", "1048576");
    world.services.reset_counts();
    assert_eq!(world.publish(&stream_batch(&events[..2])).await, NONE);
    assert_eq!(world.services.counts().total(), 1);
}

#[tokio::test]
async fn a_stream_without_new_images_fails_the_invocation_and_leaves_no_dead_letter() {
    let world = World::new().await;
    let mut record = insert(1, &placed("order-1"));
    record["dynamodb"]
        .as_object_mut()
        .unwrap()
        .remove("NewImage");

    let error = world
        .publisher()
        .await
        .handle(&batch([record]), deadline())
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::MissingNewImage);
    assert!(world.services.accepted(DEAD_LETTERS).is_empty());
}

#[tokio::test]
async fn a_destination_that_hangs_keeps_no_part_of_a_large_batch_from_the_others() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN", "EVENTS_QUEUE_URL"]).await;
    let events: Vec<_> = (1..=20)
        .map(|n| scan("p", n, &"x".repeat(150_000)))
        .collect();
    let hanging = world
        .services
        .hold(When::operation("PublishBatch").always());
    let rest = async {
        while world.services.accepted(QUEUE).len() < events.len() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        hanging.release();
    };
    let payload = stream_batch(&events);
    let (handed_back, rest) = tokio::join!(
        world.publish(&payload),
        tokio::time::timeout_at(deadline(), rest)
    );
    assert!(rest.is_ok() && handed_back.is_empty());
}
