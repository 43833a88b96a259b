//! When a timer fires, and when it does not.

use foldstream_log::{Append, NewEvent};
use foldstream_projection::store::Key;
use foldstream_projection::{Adoption, MAX_TIMERS_PER_ROW, Placement, RowId};
use serde_json::json;

use super::*;
use crate::till::PLACEMENTS;
use crate::world::{VIEWS, at, deliver, key};

#[tokio::test]
async fn each_time_fires_once_and_not_before_it_has_come() {
    for placement in PLACEMENTS {
        let world = World::dynamo().await;
        let engine = world.engine(loans().placement(placement));
        let times = [
            world.in_hours(2),
            world.in_hours(4),
            world.in_hours(24 * 365 * 30),
        ];
        let events = world.append("a", &[Loan::Due(times.into())]).await;
        deliver(&engine, &events).await;
        for (hours, fired) in [
            (1, 0),
            (1, 1),
            (1, 0),
            (1, 1),
            (24 * 365 * 29, 0),
            (24 * 365, 1),
            (1, 0),
        ] {
            assert_eq!(world.sweep_after(&engine, hours).await, fired);
            deliver(&engine, &events).await;
        }
        assert_eq!(
            (world.reminded(), world.positions()),
            (times.into(), vec![1, 2, 3])
        );
        assert_eq!(engine.timers(100).await.unwrap()[0].rows, 0);
    }
}

#[tokio::test]
async fn a_cancellation_or_a_move_counts_even_if_it_was_never_delivered() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let engine = world.engine(loans().placement(placement));
        let (first, moved) = (world.in_hours(1), world.in_hours(5));
        for (stream, later) in [
            ("returned", Loan::Returned),
            ("moved", Loan::Due(vec![moved])),
        ] {
            deliver(
                &engine,
                &world.append(stream, &[Loan::Due(vec![first])]).await,
            )
            .await;
            world.append(stream, &[later]).await;
        }
        assert_eq!(world.sweep_after(&engine, 2).await, 0);
        world.sweep_after(&engine, 3).await;
        assert_eq!(world.reminded(), [moved]);
    }
}

#[tokio::test]
async fn asking_again_rebuilding_and_removing_do_not_fire_it_again() {
    let world = World::memory();
    let (engine, due) = (world.engine(loans()), Loan::Due(vec![world.in_hours(1)]));
    deliver(
        &engine,
        &world.append("a", std::slice::from_ref(&due)).await,
    )
    .await;
    assert_eq!(world.sweep_after(&engine, 1).await, 1);
    for event in [Loan::Due(Vec::new()), due.clone(), Loan::Returned, due] {
        deliver(&engine, &world.append("a", &[event]).await).await;
        assert!(
            engine
                .rebuild(&RowId::new("loans", 1, "a"), ample())
                .await
                .unwrap()
        );
        assert_eq!(world.sweep_after(&engine, 1).await, 0);
    }
}

#[tokio::test]
async fn a_parked_stream_holds_its_own_timer_in_plain_sight_until_it_heals() {
    let world = World::memory();
    let (engine, due) = (world.engine(loans()), world.in_hours(1));
    for stream in ["parked", "sound"] {
        deliver(
            &engine,
            &world.append(stream, &[Loan::Due(vec![due])]).await,
        )
        .await;
    }
    let broken = Append::new("parked", "loan").event(NewEvent::new("Due", "7"));
    world.log.append(broken).await.unwrap();

    assert_eq!(world.sweep_after(&engine, 2).await, 1);
    assert_eq!(world.sweep_after(&engine, 1).await, 0);
    let waiting = engine.timers(100).await.unwrap().remove(0);
    assert_eq!(
        (waiting.rows, waiting.held, waiting.first_due),
        (1, 1, Some(due))
    );
    assert!(waiting.reason.unwrap().contains(r#""parked" is parked"#));

    let note = engine
        .note(&waiting.projection, &"parked".into())
        .await
        .unwrap();
    engine.skip(&note.unwrap(), ample()).await.unwrap();
    assert_eq!(world.sweep_after(&engine, 0).await, 1);
}

#[tokio::test]
async fn a_row_that_has_events_which_the_log_has_lost_fires_nothing() {
    let world = World::memory();
    let engine = world.engine(loans());
    deliver(
        &engine,
        &[crate::world::event(
            "a",
            1,
            &Loan::Due(vec![world.in_hours(1)]),
        )],
    )
    .await;
    assert_eq!(world.sweep_after(&engine, 2).await, 0);
    let reason = engine.timers(1).await.unwrap().remove(0).reason;
    assert!(reason.unwrap().contains("gone back"));
}

#[tokio::test]
async fn timers_that_are_not_due_cost_a_sweep_nothing() {
    let world = World::dynamo().await;
    let engine = world.engine(loans());
    let cost = async || {
        world.services.reset_counts();
        world.sweep_after(&engine, 1).await;
        let counts = world.services.counts();
        (counts.total(), counts.items_read(VIEWS))
    };
    let idle = cost().await;
    let due = Loan::Due(vec![world.in_hours(100)]);
    let events: Vec<_> = (0..300)
        .map(|it| crate::world::event(&it.to_string(), 1, &due))
        .collect();
    deliver(&engine, &events).await;
    assert_eq!((idle, cost().await), ((49, 0), (49, 0)));

    let (all, some) = (
        engine.timers(1_000).await.unwrap(),
        engine.timers(1).await.unwrap(),
    );
    assert_eq!((all[0].rows, all[0].is_capped), (300, false));
    assert_eq!(
        (some[0].rows, some[0].is_capped, some[0].first_due),
        (16, true, all[0].first_due)
    );
}

#[tokio::test]
async fn one_sweep_fires_more_timers_than_a_page_holds() {
    let world = World::memory();
    let (engine, due) = (world.engine(loans()), [Loan::Due(vec![world.in_hours(1)])]);
    let mut events = Vec::new();
    for stream in 0..2_000 {
        events.extend(world.append(&stream.to_string(), &due).await);
    }
    deliver(&engine, &events).await;
    assert_eq!(
        (world.sweep_after(&engine, 1).await, world.sent().len()),
        (2_000, 2_000)
    );
}

#[tokio::test]
async fn history_is_quiet_but_its_timers_that_are_still_to_come_fire() {
    let world = World::memory();
    let (over, ahead) = (world.in_hours(1), world.in_hours(5));
    let old = world.append("old", &[Loan::Due(vec![over, ahead])]).await;
    world.wait(HOUR * 2);
    let engine = world
        .builder(world.application().projector(loans()))
        .live_from(Some(world.now()))
        .build()
        .unwrap();
    deliver(&engine, &old).await;
    assert_eq!(engine.timers(9).await.unwrap()[0].first_due, Some(ahead));
    // A live event's timer is live, whatever its time.
    deliver(
        &engine,
        &world.append("new", &[Loan::Due(vec![over])]).await,
    )
    .await;
    assert_eq!(
        [
            world.sweep_after(&engine, 0).await,
            world.sweep_after(&engine, 9).await
        ],
        [1, 1]
    );
    assert_eq!(world.reminded(), [over, ahead]);
}

#[tokio::test]
async fn a_timer_that_cannot_work_parks_its_event_and_says_why() {
    let world = World::memory();
    let many = Vec::from_iter((0..=MAX_TIMERS_PER_ROW as i32).map(|it| world.in_hours(it + 1)));
    let plain = || untimed(1, EffectWindow::ALL);
    let calls = std::sync::atomic::AtomicI64::new(0);
    let drifting = move |_: &Row| {
        let second = calls.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        [Timer::new(Timestamp::from_second(second).unwrap(), &())]
    };
    for (projection, times, reason) in [
        (loans(), many.clone(), "64 timers at most"),
        (loans(), vec![many[0]; 2], "twice at the same time"),
        (
            plain().timer("t", "out", |row: &Row| [Timer::new(row.times[9], &())]),
            Vec::new(),
            "panicked",
        ),
        (
            plain().timer("t", "out", drifting),
            Vec::new(),
            "not by the clock",
        ),
    ] {
        let world = World::memory();
        let report = deliver(
            &world.engine(projection),
            &world.append("a", &[Loan::Due(times)]).await,
        )
        .await;
        assert!(
            report.parked[0].reason.contains(reason),
            "{:?}",
            report.parked
        );
    }
    let engine = world.engine(loans());
    deliver(
        &engine,
        &world.append("a", &[Loan::Due(many[1..].into())]).await,
    )
    .await;
    assert_eq!(
        world.sweep_after(&engine, 99).await,
        MAX_TIMERS_PER_ROW as u64
    );
}

#[test]
fn declarations_that_could_not_fire_are_refused() {
    let source = || Source::new(|row, event: &Loan, _: &Event| Ok(evolve(row, event)));
    let never = |_: &Row| None;
    for (projection, fault) in [
        (
            timed(Projection::new("loans", 1).source(source())),
            "need `.effects(..)`",
        ),
        (timed(loans()), "share a name"),
        (
            loans().timer("other", "nowhere", never),
            r#"no destination "nowhere""#,
        ),
        (loans().timer("a b", "out", never), "a name is"),
        (
            loans().adopt(Adoption::new(|it| Key::new("id", it))),
            "adopted rows",
        ),
    ] {
        let error = World::memory()
            .application()
            .projector(projection)
            .validate()
            .unwrap_err();
        assert!(error.to_string().contains(fault), "{error}");
    }
}

#[tokio::test]
async fn the_stored_form_and_the_id_are_frozen() {
    let world = World::memory();
    let engine = world.engine(loans().placement(Placement::InRow));
    let times = ["2029-12-31T00:00:00Z", "2030-01-02T00:00:00Z"].map(at);
    deliver(
        &engine,
        &world.append("a", &[Loan::Due(times.into())]).await,
    )
    .await;
    let stored = async || {
        let row = world.stored(key("row#loans#1#a", "row")).await;
        json!([row["_timers"], row["_sweep"], row["_due"]])
    };
    let waiting = json!({"name": "remind", "at": "2030-01-02T00:00:00Z", "cause": "a:1"});
    let past = json!({"name": "remind", "at": "2029-12-31T00:00:00Z", "cause": "a:1", "since": "2030-01-01T00:00:00Z"});
    assert_eq!(
        stored().await,
        json!([[past, waiting], "timers#loans@1#11", 1_893_456_000_000_i64])
    );

    world.sweep_after(&engine, 0).await;
    let over = json!({"name": "remind", "at": "2029-12-31T00:00:00Z", "over": true});
    assert_eq!(
        stored().await,
        json!([[over, waiting], "timers#loans@1#11", 1_893_542_400_000_i64])
    );
    let effect = world.sent().remove(0);
    assert_eq!(
        (&*effect.id, &*effect.event_id, effect.timer.as_deref()),
        ("5be0004baee86b7b422b4c522d20c265", "a:1", Some("remind"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_destination_delays_no_timer() {
    let world = World::memory();
    let slow = foldstream_projection::Destination::handler(1, async |_| {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        foldstream_projection::Answer::Done
    });
    let engine = world.build(
        world
            .application()
            .projector(loans())
            .destination("out", slow),
    );
    let (due, mut events) = ([Loan::Due(vec![world.in_hours(1)])], Vec::new());
    for stream in 0..500 {
        events.extend(world.append(&stream.to_string(), &due).await);
    }
    deliver(&engine, &events).await;
    world.wait(HOUR);
    let counts = engine
        .sweep(tokio::time::Instant::now() + HOUR / 360)
        .await
        .counts;
    assert!(
        counts.timers_fired == 500 && counts.effects_sent > 0,
        "{counts:?}"
    );
}
