//! Work that must not be done one request after another, nor again and again.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldstream_log::{Event, Sequence};
use foldstream_messaging::Outcome;
use foldstream_projection::Placement::{InRow, PerStream};
use foldstream_projection::store::{Action, AttributeValue, ViewStore, Write};
use foldstream_projection::{
    Application, Engine, Feed, Job, Note, Placement, Report, Republish, Start,
};
use futures::TryStreamExt;
use tokio::time::Instant;

use super::metered::{Topic, invocation, round_trips, world};
use crate::till::{FAILS, PLACEMENTS, rang};
use crate::world::{HOUR, World, acknowledged, deliver, event, key, note, range};

/// Who is given events, and what makes it fail.
#[derive(Clone, Copy, Debug)]
enum Trouble {
    Undecodable(Placement),
    Bug(Placement),
    Refused,
}

const TROUBLES: [Trouble; 5] = [
    Trouble::Undecodable(InRow),
    Trouble::Undecodable(PerStream),
    Trouble::Bug(InRow),
    Trouble::Bug(PerStream),
    Trouble::Refused,
];

impl Trouble {
    fn engine(self, world: &World) -> Engine {
        match self {
            Self::Undecodable(placement) | Self::Bug(placement) => {
                world.engine(world.bug.quiet(placement))
            }
            Self::Refused => {
                let topic = Topic::new("events", Some(Outcome::Never("too large".into())));
                world
                    .builder(Application::new())
                    .ordered(topic, "shop")
                    .build()
                    .unwrap()
            }
        }
    }

    /// The stream's first event.
    fn event(self, stream: &str) -> Event {
        let mut event = event(stream, 1, &rang(stream, FAILS));
        if let Self::Undecodable(_) = self {
            event.payload = "{}".into();
        }
        event
    }

    /// In an order that is neither that of their ids nor that of their rows.
    fn thousand_streams(self, world: &World) -> Vec<Event> {
        world.stock((0..1_000).rev().map(|n| self.event(&format!("t{n}"))))
    }

    async fn deliver(self, engine: &Engine, events: &[Event], deadline: Instant) -> Report {
        match self {
            Self::Refused => engine.publish(events.to_vec(), deadline).await,
            _ => {
                engine
                    .project(Feed::Projector, events.to_vec(), deadline)
                    .await
            }
        }
    }
}

async fn notes(engine: &Engine) -> Vec<Note> {
    engine.notes().try_collect().await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_thousand_failing_streams_are_parked_in_one_delivery_under_throttling() {
    for trouble in TROUBLES {
        let (world, metered) = world(15);
        let (engine, events) = (trouble.engine(&world), trouble.thousand_streams(&world));
        let (report, in_a_row) = round_trips(trouble.deliver(&engine, &events, invocation())).await;
        assert_eq!(
            (acknowledged(report).parked.len(), metered.notes()),
            (1_000, 1_000)
        );
        let requests = metered.requests.load(Relaxed);
        assert!(
            in_a_row < 400 && requests < 1_300,
            "{trouble:?}: {in_a_row} of {requests}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn with_a_short_deadline_each_delivery_moves_the_shard_on() {
    for trouble in TROUBLES {
        let (world, metered) = world(0);
        let (engine, mut events) = (trouble.engine(&world), trouble.thousand_streams(&world));
        let mut deliveries = 0;
        while !events.is_empty() {
            let report = trouble
                .deliver(
                    &engine,
                    &events,
                    Instant::now() + Duration::from_millis(200),
                )
                .await;
            let done = report.unfinished.first().copied().unwrap_or(events.len());
            assert!(
                done > 0,
                "{trouble:?} stands still with {} left",
                events.len()
            );
            events.drain(..done);
            deliveries += 1;
        }
        assert!(deliveries > 1, "{trouble:?} never met its deadline");
        assert_eq!(metered.notes(), 1_000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_compacted_streams_start_on_fifo_side_by_side() {
    let ((world, _), topic) = (world(0), Topic::new("events", Some(Outcome::Sent)));
    let engine = world
        .builder(Application::new())
        .ordered(topic.clone(), "shop")
        .build()
        .unwrap();
    let events = world.stock((0..1_000).map(|n| event(&format!("t{n}"), 2, &rang("r", 1))));
    for it in &events {
        let covered = it.sequence.previous();
        let snapshot =
            foldstream_log::Snapshot::new(it.entity_id.clone(), "till", 1, covered, "{}");
        foldstream_log::EventLog::write_snapshot(&world.memory_log, &snapshot)
            .await
            .unwrap();
    }
    acknowledged(engine.publish(events, invocation()).await);
    assert_eq!(topic.accepted.lock().unwrap().len(), 1_000);
}

#[tokio::test(start_paused = true)]
async fn with_a_hole_in_every_stream_each_short_delivery_still_stores_something() {
    for trouble in [Trouble::Refused, Trouble::Bug(PerStream)] {
        let (world, metered) = world(0);
        let engine = trouble.engine(&world);
        let mut events =
            world.stock((0..100).map(|n| event(&format!("t{n:02}"), 2, &rang("r", 1))));
        while !events.is_empty() {
            let (before, deadline) = (
                metered.views.items(),
                Instant::now() + Duration::from_millis(1_200),
            );
            let report = trouble.deliver(&engine, &events, deadline).await;
            let done = report.unfinished.first().copied().unwrap_or(events.len());
            assert!(done > 0 || metered.views.items() != before, "{trouble:?}");
            events.drain(..done);
        }
        assert_eq!(metered.notes(), 100);
    }
}

#[tokio::test(start_paused = true)]
async fn retrying_or_skipping_many_notes_is_as_fast_as_the_sweep() {
    for placement in PLACEMENTS {
        let (mut in_a_row, trouble) = (Vec::new(), Trouble::Bug(placement));
        for remedy in ["sweep", "retry", "skip"] {
            let (world, metered) = world(0);
            let engine = trouble.engine(&world);
            deliver(&engine, &trouble.thousand_streams(&world)).await;
            let notes = notes(&engine).await;
            world.wait(HOUR);
            if remedy != "skip" {
                world.bug.fix();
            }
            let mend = async {
                match remedy {
                    "sweep" => drop(engine.sweep(invocation()).await),
                    "retry" => drop(engine.retry_each(&notes, invocation()).await),
                    _ => drop(engine.skip_each(&notes, invocation()).await),
                }
            };
            in_a_row.push(round_trips(mend).await.1);
            assert_eq!(metered.notes(), 0);
            let total = world.total(placement, "t7").await;
            assert_eq!(total, (remedy != "skip").then_some(FAILS));
        }
        assert!(
            in_a_row[1] <= in_a_row[0] && in_a_row.iter().all(|it| *it < 500),
            "{in_a_row:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_further_event_on_a_parked_stream_reads_one_from_the_log() {
    for trouble in TROUBLES {
        let (world, metered) = world(0);
        let engine = trouble.engine(&world);
        let later = (2..=1_001).map(|n| event("t", n, &rang("t", 1)));
        for event in world.stock([trouble.event("t")].into_iter().chain(later)) {
            acknowledged(trouble.deliver(&engine, &[event], invocation()).await);
        }
        assert_eq!(metered.events_read.load(Relaxed), 1_000, "{trouble:?}");
        assert_eq!(range(&notes(&engine).await[0]), (1, 1_001));
    }
}

#[tokio::test(start_paused = true)]
async fn each_further_event_behind_a_hole_reads_a_few() {
    let (world, metered) = world(0);
    let engine = world.engine(world.bug.quiet(InRow));
    let events = world.stock((1..=200).map(|n| event("t", n, &rang("t", 1))));
    world.memory_log.remove_event(&"t".into(), Sequence::new(2));
    for event in &events[2..] {
        deliver(&engine, std::slice::from_ref(event)).await;
    }
    assert!(metered.events_read.load(Relaxed) <= 4 * 198);
    assert_eq!(range(&note(&engine, "t").await.unwrap()), (2, 200));
}

#[tokio::test(start_paused = true)]
async fn a_delivery_after_a_fix_soon_reads_at_full_speed_again() {
    let (world, _) = world(0);
    let engine = world.engine(world.bug.quiet(InRow));
    let events = world.stock((1..=3_000).map(|n| event("t", n, &rang("t", FAILS))));
    deliver(&engine, &events[..1]).await;
    world.bug.fix();
    let (report, in_a_row) = round_trips(deliver(&engine, &events[2_999..])).await;
    assert!(report.counts.folded == 3_000 && in_a_row < 25, "{in_a_row}");
}

#[tokio::test(start_paused = true)]
async fn a_note_whose_retry_kills_the_sweep_backs_off() {
    let (world, metered) = world(0);
    let engine = world.engine(world.bug.quiet(InRow));
    deliver(&engine, &world.stock([event("t", 1, &rang("t", FAILS))])).await;
    for retries in 1..=3 {
        world.wait(HOUR);
        // A busy stream's note changes between the sweep's listing and its retry.
        let widen = async {
            tokio::time::sleep(Duration::from_millis(20)).await;
            let mut item = metered
                .views
                .items()
                .remove(&key("stream#takings#1#t", "note"))
                .unwrap();
            item.insert("_revision".into(), AttributeValue::S(retries.to_string()));
            let write = Write::new(key("stream#takings#1#t", "note"), Action::Put(item));
            metered.views.write(write).await.unwrap();
        };
        let read = async {
            widen.await;
            while metered.events_read.swap(0, Relaxed) == 0 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::select! { _ = engine.sweep(invocation()) => panic!("it never read the event"), () = read => {} }
        let left = note(&engine, "t").await.unwrap();
        assert!(left.retries == retries && left.due().unwrap() > world.now());
    }
}

#[tokio::test(start_paused = true)]
async fn a_republish_in_order_gets_further_in_each_call_that_is_too_short_for_a_stream() {
    let (world, _) = world(0);
    let events = world.stock((1..=300).map(|sequence| event("t", sequence, &rang("t", 1))));
    let topic = Topic::new("archive", Some(Outcome::Sent));
    let engine = world.build(Application::new());
    let job = Job::from(Republish::new(topic.clone(), "shop"));
    engine.start_job(&job, 1, Start::Resume).await.unwrap();
    let mut is_done = false;
    for _ in 0..10 {
        let deadline = Instant::now() + Duration::from_secs(1);
        let state = engine.run_segment(&job, 0, None, deadline).await;
        is_done = state.unwrap().done;
    }
    let accepted = topic.accepted.lock().unwrap();
    assert!(is_done && events.iter().all(|it| accepted.contains(&it.id)));
}
