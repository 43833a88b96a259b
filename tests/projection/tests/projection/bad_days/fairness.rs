//! One sick destination, row or stream beside sound ones.

use std::time::Duration;

use foldstream_log::Event;
use foldstream_messaging::Outcome;
use foldstream_projection::Placement::InRow;
use foldstream_projection::{
    Answer, Application, Change, Destination, EffectWindow, Engine, ErrorKind, Projection, Report,
    Settings, Source,
};
use tokio::time::{Instant, sleep};

use super::metered::{INVOCATION, Topic, invocation, round_trips, world};
use crate::till::{FAILS, PLACEMENTS, Takings, Till, rang, ringing, row_id};
use crate::world::{HOUR, World, acknowledged, deliver, event, note, undrained};

/// Each event sends `amount` effects to each of the destinations that it names as its rows.
fn router() -> Projection<Takings> {
    let source = Source::new(|_, event: &Till, _| {
        let Till::Rang { rows, amount, .. } = event else {
            unreachable!()
        };
        let effects = rows.iter().flat_map(|name| (0..*amount).map(move |_| name));
        Ok(
            effects.fold(Change::put(Takings::default()), |change, name| {
                change.effect_to(name, &0)
            }),
        )
    });
    Projection::new("takings", 1)
        .source(source)
        .effects("out", EffectWindow::ALL)
}

fn routed(stream: &str, sequence: i64, destinations: &[&str], amount: i64) -> Event {
    let rows = destinations.iter().map(|name| name.to_string()).collect();
    event(
        stream,
        sequence,
        &Till::Rang {
            rows,
            amount,
            effects: 0,
        },
    )
}

/// `out` answers at once, `slow` after a tenth of a second, and `hanging` never.
fn engine(world: &World) -> Engine {
    let mut settings = Settings::default();
    settings.drain_time = Duration::ZERO;
    let slow = Destination::handler(32, |_| async {
        sleep(Duration::from_millis(100)).await;
        Answer::Done
    });
    let application = world
        .application()
        .with_settings(settings)
        .projector(router());
    let hanging = Destination::handler(64, |_| std::future::pending());
    world.build(
        application
            .destination("slow", slow)
            .destination("hanging", hanging),
    )
}

/// Delivers each batch a moment after the one before it, so that its work is due later.
async fn deliver_in_turn(
    world: &World,
    engine: &Engine,
    batches: impl IntoIterator<Item = Vec<Event>>,
) {
    for batch in batches {
        deliver(engine, &batch).await;
        world.wait(Duration::from_secs(1));
    }
}

fn many(count: usize, prefix: &str, destinations: &[&str]) -> Vec<Event> {
    (0..count)
        .map(|n| routed(&format!("{prefix}{n}"), 1, destinations, 1))
        .collect()
}

fn ran_out_of_time(report: &Report) -> bool {
    matches!(&report.errors[..], [error] if error.kind() == ErrorKind::OutOfTime)
}

#[tokio::test(start_paused = true)]
async fn rows_that_wait_on_a_hanging_webhook_hold_up_no_other_destination() {
    // The second is more than a destination's queue in the sweep holds.
    for waiting in [1_000, 2_500] {
        let (world, _) = world(0);
        let engine = engine(&world);
        deliver_in_turn(
            &world,
            &engine,
            [many(waiting, "h", &["hanging"]), many(3, "t", &["out"])],
        )
        .await;
        assert!(ran_out_of_time(&engine.sweep(invocation()).await));
        assert_eq!(world.sent().len(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn nor_do_rows_whose_second_effect_is_for_it() {
    let (world, _) = world(0);
    let engine = engine(&world);
    deliver_in_turn(
        &world,
        &engine,
        [
            many(1_000, "h", &["out", "hanging"]),
            many(3, "t", &["out"]),
        ],
    )
    .await;
    assert!(ran_out_of_time(&engine.sweep(invocation()).await));
    assert_eq!(world.sent().len(), 1_003);
}

#[tokio::test(start_paused = true)]
async fn long_outboxes_hold_up_no_other_row_and_use_the_time_that_is_left() {
    for long in [1, 40] {
        let (world, _) = world(0);
        let engine = engine(&world);
        let batches = (1..=7).map(|n| {
            Vec::from_iter((0..long).map(|row| routed(&format!("l{row}"), n, &["slow"], 90)))
        });
        let short = if long == 1 { 2_000 } else { 10 };
        deliver_in_turn(
            &world,
            &engine,
            batches.chain([many(short, "t", &["slow"])]),
        )
        .await;
        let report = engine.sweep(invocation()).await;
        assert!(ran_out_of_time(&report));
        for row in 0..short {
            assert_eq!(
                engine.pending(&row_id(&format!("t{row}"))).await.unwrap(),
                None
            );
        }
        assert!(
            report.counts.effects_sent > (short + 400 * long.min(32)) as u64,
            "{:?}",
            report.counts
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_sweep_that_finishes_does_not_say_that_it_ran_out_of_time() {
    let (world, _) = world(0);
    let engine = engine(&world);
    deliver_in_turn(&world, &engine, [many(200, "t", &["slow"])]).await;
    assert!(ran_out_of_time(
        &engine
            .sweep(Instant::now() + Duration::from_millis(400))
            .await
    ));
    assert!(engine.sweep(invocation()).await.errors.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_long_range_holds_up_no_other_note_and_the_sweep_says_that_it_ran_out_of_time() {
    let (world, metered) = world(0);
    let engine = world.engine(world.bug.loud(InRow));
    // Each event is a transaction of its own.
    let long = world.stock((1..=2_000).map(|n| event("long", n, &ringing("long", FAILS, 50))));
    let short =
        world.stock((0..300).map(|n| event(&format!("t{n}"), 1, &rang(&format!("t{n}"), FAILS))));
    deliver_in_turn(
        &world,
        &engine,
        [vec![long[0].clone(), long[1_999].clone()], short],
    )
    .await;
    world.bug.fix();
    world.wait(HOUR);
    let idle = world.build(
        world
            .application()
            .with_settings(undrained())
            .projector(world.bug.loud(InRow)),
    );
    assert!(ran_out_of_time(
        &idle.sweep(Instant::now() + Duration::from_secs(15)).await
    ));
    assert_eq!(metered.notes(), 1);
    let left = note(&engine, "long").await.unwrap();
    assert!(left.from.get() > 100 && left.retries == 0, "{left:?}");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_cannot_be_read_holds_up_none_that_is_retried_with_it() {
    for placement in PLACEMENTS {
        let (world, metered) = world(0);
        let engine = world.engine(world.bug.quiet(placement));
        deliver(
            &engine,
            &world.stock(["a", "b", "c"].map(|id| event(id, 1, &rang(id, FAILS)))),
        )
        .await;
        *metered.unreadable.lock().unwrap() = Some("a".into());
        world.bug.fix();
        world.wait(HOUR);
        let report = engine.sweep(invocation()).await;
        assert_eq!(
            (report.counts.healed, report.errors[0].kind()),
            (2, ErrorKind::Unavailable)
        );
        assert!(note(&engine, "a").await.unwrap().due().unwrap() > world.now());
    }
}

#[tokio::test(start_paused = true)]
async fn a_hanging_fifo_topic_holds_up_neither_its_neighbour_nor_other_consumers_notes() {
    let (world, metered) = world(0);
    let (sick, sound) = (
        Topic::new("sick", None),
        Topic::new("sound", Some(Outcome::Sent)),
    );
    let builder = world.builder(Application::new().projector(world.bug.quiet(InRow)));
    let engine = builder
        .ordered(sick.clone(), "shop")
        .ordered(sound.clone(), "shop")
        .build()
        .unwrap();
    let events = world.stock((0..1_000).map(|n| event(&format!("t{n}"), 1, &rang("r", 1))));
    let (first, in_a_row) = round_trips(engine.publish(events.clone(), invocation())).await;
    assert!(
        first.unfinished.len() == 1_000 && in_a_row * 8 < INVOCATION.as_millis() / 4,
        "{in_a_row}"
    );
    let (second, in_a_row) = round_trips(engine.publish(events, invocation())).await;
    assert!(second.unfinished.is_empty() && in_a_row < 100, "{in_a_row}");
    assert_eq!(
        (sound.accepted.lock().unwrap().len(), metered.notes()),
        (1_000, 1_000)
    );

    world.wait(HOUR);
    deliver(
        &engine,
        &world.stock([event("bad", 1, &rang("bad", FAILS))]),
    )
    .await;
    world.bug.fix();
    world.wait(HOUR);
    assert_eq!(engine.sweep(invocation()).await.counts.healed, 1);

    *sick.answer.lock().unwrap() = Some(Outcome::Sent);
    world.wait(HOUR);
    assert_eq!(
        acknowledged(engine.sweep(invocation()).await).counts.healed,
        1_000
    );
    assert_eq!(sick.accepted.lock().unwrap().len(), 1_000);
}

#[tokio::test(start_paused = true)]
async fn with_no_sound_neighbour_an_outage_is_handed_back_and_not_parked() {
    let (world, metered) = world(0);
    let down = |name| Topic::new(name, Some(Outcome::Retry("down".into())));
    let builder = world
        .builder(Application::new())
        .ordered(down("one"), "shop");
    let engine = builder.ordered(down("other"), "shop").build().unwrap();
    let events = world.stock([event("t", 1, &rang("r", 1))]);
    for _ in 0..3 {
        assert_eq!(
            engine
                .publish(events.clone(), invocation())
                .await
                .unfinished,
            [0]
        );
    }
    assert_eq!(metered.notes(), 0);
}
