//! What the functions measure.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use foldstream_lambda::{Outbox, Projector, Publisher, Wiring};
use foldstream_local::{Fault, Service, When};
use foldstream_projection::{Feed, RetryPolicy, Settings};
use foldstream_shop::application;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{payloads::*, world::*};

#[derive(Default)]
struct Lines(Arc<Mutex<Vec<Value>>>);

impl Lines {
    fn wiring(&self, world: &World) -> Wiring {
        let lines = self.0.clone();
        (world.wiring()).with_metrics(move |line| lines.lock().unwrap().push(line.parse().unwrap()))
    }

    /// The values of the one line since the last look.
    fn take(&self) -> Value {
        let [mut line] =
            <[Value; 1]>::try_from(std::mem::take(&mut *self.0.lock().unwrap())).unwrap();
        let values = line.as_object_mut().unwrap();
        values.retain(|name, value| value.is_number() && name != "Lag");
        line
    }

    async fn sweep(&self, world: &World, deadline: Instant) -> Value {
        let outbox = Outbox::new(application(), &self.wiring(world))
            .await
            .unwrap();
        let _ = outbox.handle("{}", deadline).await;
        self.take()
    }
}

#[tokio::test]
async fn the_publisher_counts_what_each_destination_took_and_what_none_did() {
    let (world, lines) = (World::new().await, Lines::default());
    let events = [placed("o"), item("o", 2, "tea")];
    let payload = batch([
        insert(1, &events[0]),
        broken_insert(2, &events[0]),
        insert(3, &events[1]),
    ]);
    let publisher = Publisher::new(application(), &lines.wiring(&world))
        .await
        .unwrap();

    publisher.handle(&payload, deadline()).await.unwrap();
    assert_eq!(lines.take(), json!({"Published": 8, "DeadLettered": 1}));

    world.services.inject(
        When::any().on(BUS).always(),
        Fault::Error("AccessDeniedException"),
    );
    publisher
        .handle(&stream_batch(&events), deadline())
        .await
        .unwrap();
    assert_eq!(lines.take(), json!({"Published": 4, "HandedBack": 2}));
}

#[tokio::test]
async fn the_lag_is_that_of_the_oldest_event_that_has_a_time() {
    let (world, lines) = (World::new().await, Lines::default());
    let mut events = [placed("a"), placed("b"), placed("c")];
    events[0].metadata.timestamp = "soon".into();
    events[1].metadata.timestamp = "2000-01-01T00:00:00Z".into();
    let publisher = Publisher::new(application(), &lines.wiring(&world))
        .await
        .unwrap();
    publisher
        .handle(&stream_batch(&events), deadline())
        .await
        .unwrap();

    let line = lines.0.lock().unwrap().remove(0);
    let now = line["_aws"]["Timestamp"].as_u64().unwrap() / 1_000;
    assert_eq!(line["Lag"], now - 946_684_800);
}

#[tokio::test]
async fn the_sweep_reports_zeros_when_nothing_waits_and_then_what_does() {
    let (world, lines) = (World::new().await, Lines::default());
    assert_eq!(
        lines.sweep(&world, deadline()).await,
        json!({"ParkedStreams": 0, "ParkedEffects": 0, "PendingEffects": 0, "OldestEffectAge": 0, "Surveys": 1})
    );

    world.services.inject(
        When::service(Service::Sqs).always(),
        Fault::Error("KmsAccessDenied"),
    );
    let hour = Duration::from_secs(3_600);
    for (order, attempts) in [("parked", 1), ("waiting", 2)] {
        let mut settings = Settings::default();
        settings.effects = RetryPolicy::new(attempts, hour, hour);
        settings.notes = RetryPolicy::new(2, hour, hour);
        let shop = application().with_settings(settings);
        let projector = Projector::new(shop, Feed::Projector, &world.wiring())
            .await
            .unwrap();
        let undecodable = event(&format!("{order}-parcel"), 1, "parcel:scanned", json!([]));
        let events = [
            placed(order),
            item(order, 2, "tea"),
            item(order, 3, "jam"),
            undecodable,
        ];
        projector
            .handle(&stream_batch(&events), deadline())
            .await
            .unwrap();
    }
    tokio::time::sleep(Duration::from_secs(1)).await;

    let mut gauges = lines.sweep(&world, deadline()).await;
    assert!(gauges["OldestEffectAge"].take().as_u64() >= Some(1));
    assert_eq!(
        gauges,
        json!({"ParkedStreams": 2, "ParkedEffects": 1, "PendingEffects": 4, "OldestEffectAge": null, "TimerLateness": 0, "Surveys": 1})
    );
}

#[tokio::test]
async fn damaged_items_count_as_parked_and_hide_nothing() {
    let (world, lines) = (World::new().await, Lines::default());
    for shard in ["notes#0", "effects#0"] {
        let item = json!({"pk": shard, "sk": "damaged", "_sweep": shard, "_due": 0});
        let put = world.services.dynamodb().put_item().table_name("views");
        let item = serde_dynamo::to_item(item).unwrap();
        put.set_item(Some(item)).send().await.unwrap();
    }
    assert_eq!(
        lines.sweep(&world, deadline()).await,
        json!({"ParkedStreams": 1, "ParkedEffects": 1, "PendingEffects": 0, "OldestEffectAge": 0, "Surveys": 1})
    );
}

#[tokio::test]
async fn a_survey_that_fails_or_hangs_reports_no_all_clear() {
    let (world, lines) = (World::new().await, Lines::default());
    let outbox = Outbox::new(application(), &lines.wiring(&world))
        .await
        .unwrap();
    world
        .services
        .inject(When::any().always(), Fault::Error("AccessDeniedException"));
    outbox.handle("{}", deadline()).await.unwrap_err();

    world.services.heal();
    let _held = world.services.hold(When::any().always());
    let soon = Instant::now() + Duration::from_millis(500);
    assert!(outbox.handle("{}", soon).await.unwrap().out_of_time);
    assert_eq!(*lines.0.lock().unwrap(), [] as [Value; 0]);
}

#[tokio::test]
async fn with_metrics_off_nothing_is_written_and_nothing_is_surveyed() {
    let (mut world, lines) = (World::new().await, Lines::default());
    world.set("METRICS", "off");
    let outbox = Outbox::new(application(), &lines.wiring(&world))
        .await
        .unwrap();
    world.services.reset_counts();
    outbox.handle("{}", deadline()).await.unwrap();
    assert_eq!(
        (
            world.services.counts().total(),
            lines.0.lock().unwrap().len()
        ),
        (49, 0)
    );

    for (name, value) in [("METRICS_STACK", "bütik"), ("METRICS", "yes")] {
        world.set(name, value);
        let error = Outbox::new(application(), &lines.wiring(&world))
            .await
            .err()
            .unwrap();
        assert!(
            error.to_string().starts_with(&format!("{name} must")),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_timer_that_cannot_fire_shows_as_late() {
    let (world, lines) = (World::new().await, Lines::default());
    let issued = r#"{"customerId":"c","cents":1,"dueAt":"2020-01-01T00:00:00Z"}"#;
    let event = foldstream_log::NewEvent::new("invoice:issued", issued);
    // The log lacks it, as after a restore.
    let event = event.at("i", foldstream_log::Sequence::new(1), "invoice");
    assert_eq!(
        world
            .project(Feed::Projector, &stream_batch(&[event]))
            .await,
        NONE
    );
    let wiring = lines
        .wiring(&world)
        .with_clock(|| "2020-01-01T00:20:00Z".parse().unwrap());
    let outbox = Outbox::new(application(), &wiring).await.unwrap();
    outbox.handle("{}", deadline()).await.unwrap();
    assert_eq!(lines.take()["TimerLateness"], 1_200);
}
