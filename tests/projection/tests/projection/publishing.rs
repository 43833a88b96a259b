//! Ordered publishing to a FIFO destination.

use std::sync::Arc;
use std::time::Duration;

use foldstream_local::{Fault, When};
use foldstream_log::{Event, Sequence};
use foldstream_messaging::{EventFilter, SqsSink};
use foldstream_projection::{Application, Engine, EngineBuilder};
use futures::TryStreamExt;

use crate::till::{closed, rang};
use crate::world::{Acknowledged, EVENTS, HOUR, World, acknowledged, ample, event, range};

const FIFO: &str = "events.fifo";

fn publisher(world: &World, application: Application) -> EngineBuilder {
    let url = world.services.create_queue(FIFO, &[]).unwrap();
    world
        .builder(application)
        .ordered(Arc::new(SqsSink::new(world.services.sqs(), url)), "shop")
}

async fn publish(engine: &Engine, events: &[Event]) -> Acknowledged {
    acknowledged(engine.publish(events.to_vec(), ample()).await)
}

fn arrived(world: &World, stream: &str) -> Vec<i64> {
    let messages = world.services.accepted(FIFO);
    let events = messages
        .iter()
        .map(|message| Event::from_envelope(&message.body).unwrap());
    events
        .filter(|event| event.entity_id.as_str() == stream)
        .map(|event| event.sequence.get())
        .collect()
}

async fn stream(world: &World, id: &str, length: usize) -> Vec<Event> {
    world.append(id, &vec![rang("r", 1); length]).await
}

fn remove(world: &World, id: &str, sequence: i64) {
    world
        .memory_log
        .remove_event(&id.into(), Sequence::new(sequence));
}

#[tokio::test]
async fn a_stream_arrives_in_order_and_once_however_it_is_delivered() {
    let world = World::dynamo().await;
    let engine = publisher(&world, Application::new()).build().unwrap();
    let events = stream(&world, "t", 5).await;
    for batch in [[2, 1], [0, 2], [4, 4]] {
        publish(&engine, &batch.map(|place| events[place].clone())).await;
        // Beyond the deduplication window, so that only the checkpoint stops a repeat.
        world.services.advance(HOUR);
    }
    assert_eq!(arrived(&world, "t"), [1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn in_order_delivery_reads_nothing_from_the_log() {
    let world = World::dynamo().await;
    let engine = publisher(&world, Application::new()).build().unwrap();
    let events = stream(&world, "t", 4).await;
    world.services.reset_counts();
    for batch in events.chunks(2) {
        assert_eq!(publish(&engine, batch).await.counts.published, 2);
    }
    assert_eq!(world.services.counts().resource(EVENTS), 0);
}

#[tokio::test]
async fn a_stream_starts_at_its_oldest_surviving_event_and_then_has_no_hole() {
    let world = World::memory();
    let engine = publisher(&world, Application::new()).build().unwrap();
    let events = stream(&world, "t", 6).await;
    [1, 2, 5]
        .into_iter()
        .for_each(|sequence| remove(&world, "t", sequence));
    world.wait(HOUR);
    assert_eq!(
        publish(&engine, &events[5..]).await.parked[0]
            .sequence
            .get(),
        5
    );
    assert_eq!(arrived(&world, "t"), [3, 4]);
    let notes: Vec<_> = engine.notes().try_collect().await.unwrap();
    assert_eq!(engine.skip(&notes[0], ample()).await.unwrap(), None);
    assert_eq!(arrived(&world, "t"), [3, 4, 6]);
}

#[tokio::test]
async fn a_stream_starts_at_live_from_whatever_its_history_lacks_or_its_clocks_say() {
    let world = World::memory();
    let engine = publisher(&world, Application::new())
        .live_from(Some(world.now() + HOUR))
        .build()
        .unwrap();
    let (start, history) = (world.now(), stream(&world, "t", 3).await);
    remove(&world, "t", 2);
    publish(&engine, &history[..1]).await;
    world.wait(HOUR);
    publish(&engine, &stream(&world, "t", 1).await.split_off(2)).await;
    world.memory_log.set_time(start);
    publish(&engine, &stream(&world, "t", 1).await.split_off(3)).await;
    assert_eq!(arrived(&world, "t"), [4, 5]);
}

#[tokio::test]
async fn filtered_events_leave_no_hole_and_the_application_chooses_the_group() {
    let world = World::memory();
    let application = Application::new()
        .publish_only(EventFilter::default().event_type("till:rang"))
        .group_by(|event| format!("all-{}s", event.entity_type));
    let events = world
        .append("t", &[rang("r", 1), closed("r"), rang("r", 1), closed("r")])
        .await;
    publish(
        &publisher(&world, application).build().unwrap(),
        &events[2..],
    )
    .await;
    assert_eq!(arrived(&world, "t"), [1, 3]);
    assert!(
        world
            .services
            .accepted(FIFO)
            .iter()
            .all(|message| message.group.as_deref() == Some("all-tills"))
    );
}

#[tokio::test]
async fn a_panic_in_the_group_function_parks_its_stream() {
    let world = World::memory();
    let engine = publisher(&world, Application::new().group_by(|_| panic!("no group")))
        .build()
        .unwrap();
    assert!(
        publish(&engine, &stream(&world, "t", 1).await).await.parked[0]
            .reason
            .contains("no group")
    );
}

#[tokio::test]
async fn a_failed_entry_is_not_overtaken_and_holds_up_no_other_stream() {
    for (code, parks) in [("InternalError", false), ("InvalidMessageContents", true)] {
        let world = World::memory();
        let engine = publisher(&world, Application::new()).build().unwrap();
        let batch = [stream(&world, "a", 3).await, stream(&world, "b", 3).await].concat();
        let second = Fault::entries(code, |_, body| {
            Event::from_envelope(body).unwrap().id == "a:2"
        });
        world
            .services
            .inject(When::operation("SendMessageBatch").always(), second);
        let report = engine.publish(batch.clone(), ample()).await;
        assert_eq!(
            (arrived(&world, "a"), arrived(&world, "b")),
            (vec![1], vec![1, 2, 3])
        );
        world.services.heal();
        if parks {
            let notes: Vec<_> = engine.notes().try_collect().await.unwrap();
            assert_eq!((report.unfinished, range(&notes[0])), (vec![], (2, 3)));
            world.wait(HOUR);
            assert_eq!(engine.sweep(ample()).await.counts.healed, 1);
        } else {
            assert_eq!(report.unfinished, [0, 1, 2]);
            publish(&engine, &batch).await;
        }
        assert_eq!(arrived(&world, "a"), [1, 2, 3]);
    }
}

#[tokio::test]
async fn a_fresh_hole_is_not_taken_for_history_before_live_from() {
    let world = World::memory();
    let start = world.now();
    let engine = publisher(&world, Application::new())
        .live_from(Some(start + HOUR / 3_600))
        .build()
        .unwrap();
    stream(&world, "t", 1).await;
    world.wait(HOUR / 3_600);
    let landing = stream(&world, "t", 1).await.remove(1);
    world.memory_log.set_time(start);
    let events = stream(&world, "t", 1).await;
    remove(&world, "t", 2);
    let parked = publish(&engine, &events[2..]).await.parked.remove(0);

    world.memory_log.put_event(landing);
    let note = engine
        .note(&parked.consumer, &parked.stream)
        .await
        .unwrap()
        .unwrap();
    assert_eq!(engine.retry(&note, ample()).await.unwrap(), None);
    assert_eq!(arrived(&world, "t"), [2, 3]);
}

#[tokio::test]
async fn a_slow_call_holds_up_only_its_own_streams() {
    let world = World::memory();
    let engine = publisher(&world, Application::new()).build().unwrap();
    let mut batch = Vec::new();
    for id in 'a'..='k' {
        batch.extend(stream(&world, &id.to_string(), 3).await);
    }
    let of_ten =
        When::operation("SendMessageBatch").matching(|call| !call.body["Entries"][9].is_null());
    let slow = world.services.hold(of_ten);
    let eleventh = async {
        while arrived(&world, "k") != [1, 2, 3] {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert!(arrived(&world, "a").is_empty());
        slow.release();
    };
    let eleventh = tokio::time::timeout_at(ample(), eleventh);
    let (_, overtook) = tokio::join!(publish(&engine, &batch), eleventh);
    overtook.unwrap();
    assert_eq!(arrived(&world, "a"), [1, 2, 3]);
}

#[tokio::test]
async fn a_refused_event_holds_up_no_other_stream_of_its_group() {
    let world = World::memory();
    let engine = publisher(&world, Application::new().group_by(|_| "all".to_owned()))
        .build()
        .unwrap();
    let batch = [stream(&world, "a", 3).await, stream(&world, "b", 3).await].concat();
    let second = Fault::entries("InvalidMessageContents", |_, body| {
        Event::from_envelope(body).unwrap().id == "a:2"
    });
    world
        .services
        .inject(When::operation("SendMessageBatch").always(), second);
    assert_eq!(publish(&engine, &batch).await.parked.len(), 1);
    assert_eq!(
        (arrived(&world, "a"), arrived(&world, "b")),
        (vec![1], vec![1, 2, 3])
    );
}

#[tokio::test]
async fn a_stream_that_the_log_does_not_have_is_not_taken_for_compacted() {
    let world = World::memory();
    let engine = publisher(&world, Application::new()).build().unwrap();
    let parked = publish(&engine, &[event("t", 2, &rang("r", 1))])
        .await
        .parked;
    assert!(parked[0].reason.contains("key prefix"), "{parked:?}");
    assert!(arrived(&world, "t").is_empty());
}

#[tokio::test]
async fn only_a_few_gaps_are_read_at_once() {
    let world = World::dynamo().await;
    let engine = publisher(&world, Application::new()).build().unwrap();
    let mut batch = Vec::new();
    for id in 'a'..='t' {
        batch.extend(stream(&world, &id.to_string(), 2).await.pop());
    }
    let reads = Fault::Delay(Duration::from_secs(3_600));
    let reads = world
        .services
        .inject(When::operation("Query").on(EVENTS).always(), reads);
    let deadline = tokio::time::Instant::now() + Duration::from_secs(2);
    assert_eq!(engine.publish(batch, deadline).await.unfinished.len(), 20);
    assert!((1..=4).contains(&reads.hits()), "{}", reads.hits());
}

#[tokio::test]
async fn a_thousand_delivered_events_of_a_hundred_streams_go_in_a_hundred_full_calls() {
    let world = World::memory();
    let engine = publisher(&world, Application::new()).build().unwrap();
    let padded = |n: i64| {
        event(
            &format!("t{}", n / 10),
            n % 10 + 1,
            &rang(&"x".repeat(500), 1),
        )
    };
    publish(&engine, &Vec::from_iter((0..1_000).map(padded))).await;
    // Calls can come out uneven, but a second wave of streams would need ten more.
    assert!(world.services.counts().operation("SendMessageBatch") < 110);
}

#[tokio::test]
async fn a_first_event_that_does_not_show_is_waited_for_unless_it_is_gone_for_good() {
    // Whether the type is kept whole, a snapshot covers the hole, and the hole is old.
    for (is_kept, is_covered, is_old, starts) in [
        (true, false, true, false),
        (true, true, false, false),
        (true, true, true, true),
        (false, false, false, false),
        (false, true, false, true),
        (false, false, true, true),
    ] {
        let world = World::memory();
        let engine = publisher(&world, Application::new()).build().unwrap();
        let events = stream(&world, "t", 2).await;
        if is_kept {
            let change = foldstream_log::ManifestChange::AddHistoryDependent(vec!["till".into()]);
            world.log.change_manifest(&change).await.unwrap();
        }
        if is_covered {
            let snapshot = foldstream_log::Snapshot::new("t", "till", 1, Sequence::new(1), "{}");
            world.log.write_snapshot(&snapshot).await.unwrap();
        }
        remove(&world, "t", 1);
        world.wait(HOUR * u32::from(is_old));
        assert_eq!(
            publish(&engine, &events[1..]).await.parked.is_empty(),
            starts
        );

        world.memory_log.put_event(events[0].clone());
        world.wait(HOUR);
        assert!(engine.sweep(ample()).await.errors.is_empty());
        assert_eq!(arrived(&world, "t"), [1, 2][usize::from(starts)..]);
    }
}
