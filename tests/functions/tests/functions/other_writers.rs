//! What other writers put in a table: the rule is that an event is handled, or someone is told why not.

use std::sync::{Arc, Mutex};

use foldstream_lambda::{Projector, prepare};
use foldstream_local::{Fault, When};
use foldstream_log::rekey::Rekey;
use foldstream_log::{DynamoLog, Event, EventLog, KeySpace};
use foldstream_projection::{Feed, Job, Republish, Start, Verification};
use foldstream_shop::application;
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::{payloads::*, world::*};

fn under(prefix: &str, mut record: Value) -> Value {
    for part in ["Keys", "NewImage"] {
        let pk = &mut record["dynamodb"][part]["pk"]["S"];
        *pk = format!("SYSTEM#SPACE#{prefix}#{}", pk.as_str().unwrap()).into();
    }
    record
}

/// Stores an item as it is, with its stream's head.
async fn put(world: &World, image: &Value) {
    let head = json!({"pk": image["pk"], "sk": {"N": "-1"}, "head": image["sk"]});
    for item in [image.clone(), head] {
        let item: serde_dynamo::Item = serde_json::from_value(item).unwrap();
        let request = world.services.dynamodb().put_item().table_name("events");
        request.set_item(Some(item.into())).send().await.unwrap();
    }
}

async fn parked(world: &World) -> Vec<String> {
    let engine = world.wiring().engine(application()).await.unwrap();
    let notes = engine
        .notes()
        .map_ok(|it| format!("{} at {}: {}", it.consumer, it.from, it.reason));
    let mut notes: Vec<_> = notes.try_collect().await.unwrap();
    notes.sort();
    notes
}

#[tokio::test]
async fn each_key_space_of_a_table_gets_only_its_own_events() {
    let mut records = Vec::new();
    for (tenant, number) in [("b", 1), ("", 3), ("a", 5)] {
        let own = [
            insert(number, &placed("o")),
            insert(number + 1, &item("o", 2, &format!("of-{tenant}"))),
        ];
        records.extend(own.map(|it| {
            if tenant.is_empty() {
                it
            } else {
                under(tenant, it)
            }
        }));
    }
    records.push(under("b", broken_insert(7, &placed("p"))));
    let payload = batch(records);
    for tenant in ["a", ""] {
        let (mut world, lines) = (
            World::new().await,
            Arc::new(Mutex::new(Vec::<Value>::new())),
        );
        world.set("EVENTS_KEY_PREFIX", tenant);
        let written = lines.clone();
        let wiring = world
            .wiring()
            .with_metrics(move |it| written.lock().unwrap().push(it.parse().unwrap()));
        let projector = Projector::new(application(), Feed::Projector, &wiring)
            .await
            .unwrap();
        assert_eq!(failures(projector.handle(&payload, deadline()).await), NONE);
        assert_eq!(world.publish(&payload).await, NONE);

        assert_eq!(lines.lock().unwrap()[0]["OtherKeySpace"], 5);
        assert_eq!(
            world.items_with("skus").await[0]["skus"],
            json!([format!("of-{tenant}")])
        );
        let sent =
            [EFFECTS, TOPIC, FIFO_TOPIC, DEAD_LETTERS].map(|it| world.services.accepted(it).len());
        assert_eq!(sent, [1, 2, 2, 0]);
    }

    let mut world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    world.set("EVENTS_TABLE", "");
    world.set("EVENTS_KEY_PREFIX", "a");
    assert_eq!(world.publish(&payload).await, NONE);
    assert_eq!(world.event_ids(TOPIC), ["o:1", "o:2"]);
}

#[tokio::test]
async fn a_stream_that_has_moved_to_another_prefix_is_still_ours_and_doubt_hands_it_back() {
    let world = World::publishing_to(&["EVENTS_TOPIC_ARN"]).await;
    world.store(&[placed("o")]).await;
    let log = DynamoLog::new(world.services.dynamodb(), "events");
    let rekey = Rekey::new(&log, KeySpace::new("events").with_prefix("new").unwrap()).unwrap();
    rekey.prepare().await.unwrap();
    rekey.move_stream(&"o".into()).await.unwrap();
    let payload = batch([
        under("new", insert(1, &item("o", 2, "tea"))),
        under("other", insert(2, &placed("o"))),
    ]);

    world.services.inject(
        When::operation("GetItem").always(),
        Fault::Error("AccessDeniedException"),
    );
    assert_eq!(world.publish(&payload).await, ["1"]);
    world.services.heal();
    assert_eq!(world.publish(&payload).await, NONE);
    assert_eq!(world.event_ids(TOPIC), ["o:2"]);

    // The functions are switched to the target while records from before the move are on their way.
    let mut world = world;
    world.set("EVENTS_KEY_PREFIX", "new");
    assert_eq!(
        world
            .publish(&stream_batch(&[placed("o"), placed("stays")]))
            .await,
        NONE
    );
    assert_eq!(world.event_ids(TOPIC), ["o:2", "o:1"]);
}

fn without_zone() -> [Event; 2] {
    let mut events = [placed("o"), item("o", 2, "tea")];
    events
        .iter_mut()
        .for_each(|it| it.metadata.timestamp = "2030-01-31T09:00:00.123456".into());
    events
}

#[tokio::test]
async fn a_time_that_cannot_be_read_parks_its_stream_only_where_it_decides_something() {
    for (live_from, expected, sent) in [("2030-01-01T00:00:00Z", 2, [0, 0]), ("", 0, [1, 2])] {
        let (mut world, events) = (World::new().await, without_zone());
        world.set("LIVE_FROM", live_from);
        world.store(&events).await;
        assert_eq!(
            world.project(Feed::Projector, &stream_batch(&events)).await,
            NONE
        );
        assert_eq!(world.publish(&stream_batch(&events)).await, NONE);
        let parked = parked(&world).await;
        assert!(
            parked.len() == expected && parked.iter().all(|it| it.contains("`metadata.timestamp`")),
            "{parked:?}"
        );
        assert_eq!(
            [EFFECTS, FIFO_TOPIC].map(|it| world.services.accepted(it).len()),
            sent
        );
    }
}

#[tokio::test]
async fn it_parks_under_a_window_too_and_fails_a_republish_by_time() {
    use foldstream_projection::{
        Application, Change, Destination, EffectWindow, Projection, Source,
    };
    let (world, since) = (World::new().await, "2030-01-01T00:00:00Z".parse().unwrap());
    world.store(&without_zone()).await;
    let source =
        Source::new(|_, _: &foldstream_shop::OrderEvent, _| Ok(Change::put(json!({})).effect(&1)));
    let windowed = Projection::new("windowed", 1)
        .source(source)
        .effects("out", EffectWindow::since(since));
    let windowed = Application::new()
        .projector(windowed)
        .destination("out", Destination::queue("EFFECTS_QUEUE_URL"));
    let engine = world.wiring().engine(windowed).await.unwrap();
    let report = engine
        .project(Feed::Projector, without_zone().into(), deadline())
        .await;
    assert!(report.parked[0].reason.contains("`metadata.timestamp`"));

    let topic = world.wiring().config().topic("EVENTS_TOPIC_ARN").unwrap();
    let republish = Republish::new(world.wiring().sink("topic", &topic).await.unwrap(), SOURCE);
    let job = Job::from(republish.between(Some(since), None));
    engine.start_job(&job, 1, Start::Afresh).await.unwrap();
    assert_eq!(
        engine
            .run_segment(&job, 0, None, deadline())
            .await
            .unwrap()
            .totals
            .failed,
        2
    );
}

#[tokio::test]
async fn an_event_without_a_type_is_dead_lettered_and_parks_what_follows_it() {
    for name in ["type", "entityType"] {
        let world = World::new().await;
        let mut images =
            [placed("o"), item("o", 2, "tea"), item("o", 3, "jam")].map(|it| image(&it));
        images[1].as_object_mut().unwrap().remove(name);
        for image in &images {
            put(&world, image).await;
        }
        let payload = batch(
            (1..)
                .zip(images)
                .map(|(number, it)| change(number, "INSERT", it)),
        );
        assert_eq!(world.project(Feed::Projector, &payload).await, NONE);
        let (why, parked) = (
            format!("`{name}` is missing or empty"),
            parked(&world).await,
        );
        assert!(world.services.accepted(DEAD_LETTERS)[0].attributes["reason"].contains(&why));
        assert!(
            parked[0].starts_with("open-orders@1 at 2") && parked[0].contains(&why),
            "{parked:?}"
        );
    }
}

#[tokio::test]
async fn a_second_event_that_is_stored_before_the_first_does_not_overtake_it() {
    let (world, events) = (World::new().await, [placed("o"), item("o", 2, "tea")]);
    put(&world, &image(&events[1])).await;
    assert_eq!(world.publish(&stream_batch([&events[1]])).await, NONE);
    for event in &events {
        put(&world, &image(event)).await;
    }
    assert_eq!(world.publish(&stream_batch([&events[0]])).await, NONE);
    world
        .sweep_until(|| world.event_ids(FIFO_TOPIC).len() == 2)
        .await;
    assert_eq!(world.event_ids(FIFO_TOPIC), ["o:1", "o:2"]);
}

#[tokio::test]
async fn a_stream_of_two_entity_types_gets_from_a_backfill_what_delivery_gives_it() {
    let events = [
        placed("1001"),
        item("1001", 2, "tea"),
        scan("1001", 3, "York"),
    ];
    let (live, quiet) = (World::new().await, World::new().await);
    for event in &events {
        put(&live, &image(event)).await;
        put(&quiet, &image(event)).await;
    }
    for feed in [Feed::Projector, Feed::Subscriber] {
        assert_eq!(live.project(feed, &stream_batch(&events)).await, NONE);
    }
    let engine = quiet.wiring().engine(application()).await.unwrap();
    let mut at_once = Verification::default();
    at_once.grace = std::time::Duration::ZERO;
    for (projection, field) in [("parcel-position", "place"), ("open-orders", "skus")] {
        let consumer = application().find(projection).unwrap();
        let findings = async || {
            engine
                .verify(&consumer, at_once, &|_| {})
                .await
                .unwrap()
                .findings
        };
        assert_eq!(findings().await, 1);
        let job = Job::Backfill(consumer.clone());
        engine.start_job(&job, 1, Start::Afresh).await.unwrap();
        assert!(
            engine
                .run_segment(&job, 0, None, deadline())
                .await
                .unwrap()
                .done
        );
        assert_eq!(
            quiet.items_with(field).await[0][field],
            live.items_with(field).await[0][field]
        );
        assert_eq!(findings().await, 0);
    }
}

#[tokio::test]
async fn a_table_with_evts_journal_is_adopted_for_reading() {
    let world = World::uninitialized().await;
    let manifest = json!({"pk": "SYSTEM#FEATURES", "sk": 0, "version": 2, "features": r#"{"journal":1,"stream-heads":1}"#});
    let request = world.services.dynamodb().put_item().table_name("events");
    request
        .set_item(Some(serde_dynamo::to_item(manifest).unwrap()))
        .send()
        .await
        .unwrap();
    let prepared = prepare(&application(), &world.wiring())
        .await
        .unwrap()
        .to_string();
    assert!(
        prepared.contains("can be read but not written") && prepared.contains("journal"),
        "{prepared}"
    );
    let manifest = world.log.manifest().await.unwrap();
    assert!(
        manifest.features.contains_key("journal") && manifest.history_dependent.contains("order")
    );

    put(&world, &image(&placed("o"))).await;
    assert_eq!(
        world
            .project(Feed::Projector, &stream_batch([&item("o", 2, "tea")]))
            .await,
        NONE
    );
    assert_eq!(world.items_with("skus").await[0]["skus"], json!(["tea"]));
}
