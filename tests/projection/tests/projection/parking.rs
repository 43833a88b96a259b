//! Events that cannot be folded: parking, retrying and skipping.

use std::time::Duration;

use foldstream_local::{Fault, When};
use foldstream_log::Sequence;
use foldstream_projection::Placement::{InRow, PerStream};
use foldstream_projection::store::AttributeValue;
use foldstream_projection::{MAX_STREAMS_PER_ROW, Projection, RetryPolicy};
use futures::TryStreamExt;

use crate::till::{Bug, FAILS, PANICS, PLACEMENTS, Till, rang, ringing, row_id};
use crate::world::{HOUR, World, ample, deliver, event, note, patient, range};

#[tokio::test]
async fn a_panic_parks_one_stream_and_the_rest_go_on_until_a_fix_heals_it() {
    for placement in PLACEMENTS {
        let world = World::dynamo().await;
        let engine = world.engine(world.bug.loud(placement));
        let bad = world
            .append("bad", &[1, PANICS, 2, 4].map(|n| ringing("r", n, 1)))
            .await;
        let good = world
            .append("good", &[rang("r", 10), rang("other", 20)])
            .await;
        deliver(&engine, &[&bad[..3], &good].concat()).await;
        deliver(&engine, &bad[3..]).await;
        assert_eq!(
            (
                world.total(placement, "r").await,
                world.total(placement, "other").await
            ),
            (Some(11), Some(20))
        );
        let notes: Vec<_> = engine.notes().try_collect().await.unwrap();
        assert_eq!(Vec::from_iter(notes.iter().map(range)), [(2, 4)]);
        assert!(notes[0].reason.contains("panicked: the till caught fire"));

        world.bug.fix();
        assert_eq!(engine.sweep(ample()).await.counts.healed, 0);
        world.wait(Duration::from_secs(5));
        assert_eq!(engine.sweep(ample()).await.counts.healed, 1);
        assert_eq!(world.total(placement, "r").await, Some(17 + PANICS));
        assert_eq!(
            (note(&engine, "bad").await, world.positions()),
            (None, vec![1, 2, 3, 4])
        );
    }
}

#[tokio::test]
async fn a_later_success_does_not_clear_a_note() {
    let world = World::memory();
    let engine = world.engine(world.bug.quiet(InRow));
    let events = world.append("t", &[rang("a", FAILS), rang("b", 1)]).await;
    deliver(&engine, &events).await;
    let parked = note(&engine, "t").await.unwrap();
    assert_eq!(world.total(InRow, "b").await, Some(1));
    assert_eq!(
        engine
            .retry(&parked, ample())
            .await
            .unwrap()
            .unwrap()
            .retries,
        1
    );
    world.bug.fix();
    assert_eq!(engine.retry(&parked, ample()).await.unwrap(), None);
    assert_eq!(world.total(InRow, "a").await, Some(FAILS));
}

#[tokio::test]
async fn what_is_parked_during_a_retry_is_not_cleared_with_it() {
    let world = World::dynamo().await;
    let old = world.engine(world.bug.quiet(InRow));
    let events = world
        .append("t", &[rang("a", FAILS), rang("b", FAILS)])
        .await;
    deliver(&old, &events[..1]).await;
    let fixed = crate::till::Bug::default();
    fixed.fix();
    let (new, parked) = (
        world.engine(fixed.quiet(InRow)),
        note(&old, "t").await.unwrap(),
    );
    let clearing = world.services.hold(When::operation("DeleteItem"));
    let (left, ()) = tokio::join!(new.retry(&parked, ample()), async {
        clearing.reached(1).await;
        deliver(&old, &events[1..]).await;
        clearing.release();
    });
    assert_eq!(
        (left.unwrap(), world.total(InRow, "b").await),
        (None, Some(FAILS))
    );
}

#[tokio::test]
async fn retries_of_a_note_back_off_and_end_with_the_policy() {
    let world = World::memory();
    let mut settings = patient();
    settings.notes = RetryPolicy::new(3, HOUR, HOUR * 8);
    let engine = world.build(
        world
            .application()
            .with_settings(settings)
            .projector(world.bug.quiet(InRow)),
    );
    deliver(&engine, &world.append("t", &[rang("r", FAILS)]).await).await;
    for wait in [HOUR, HOUR * 2] {
        let due = note(&engine, "t").await.unwrap().due().unwrap();
        assert!((world.now() + wait / 2..=world.now() + wait).contains(&due));
        world.wait(wait);
        assert!(engine.sweep(ample()).await.errors.is_empty());
    }
    let left = note(&engine, "t").await.unwrap();
    assert_eq!((left.retries, left.due()), (2, None));
}

#[tokio::test]
async fn a_skip_passes_over_one_event_and_folds_what_waited() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let engine = world.engine(world.bug.quiet(placement));
        let events = world
            .append("t", &[1, FAILS, FAILS, 2].map(|n| rang("r", n)))
            .await;
        deliver(&engine, &events).await;
        let next = engine
            .skip(&note(&engine, "t").await.unwrap(), ample())
            .await
            .unwrap()
            .unwrap();
        assert_eq!(range(&next), (3, 4));
        assert_eq!(engine.skip(&next, ample()).await.unwrap(), None);
        assert!(deliver(&engine, &events).await.parked.is_empty());
        assert_eq!(world.total(placement, "r").await, Some(3));
    }
}

#[tokio::test]
async fn a_skip_gives_up_nothing_that_folds_by_now() {
    let world = World::memory();
    let engine = world.engine(world.bug.quiet(InRow));
    deliver(&engine, &world.append("t", &[rang("r", FAILS)]).await).await;
    world.bug.fix();
    assert_eq!(
        engine
            .skip(&note(&engine, "t").await.unwrap(), ample())
            .await
            .unwrap(),
        None
    );
    assert_eq!(world.total(InRow, "r").await, Some(FAILS));
}

#[tokio::test(start_paused = true)]
async fn a_hole_or_a_broken_item_in_the_log_parks_until_it_is_skipped() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let engine = world.engine(world.bug.quiet(placement));
        let events = world
            .append("t", &[1, 2, 4, 8, 16, 32].map(|n| rang("r", n)))
            .await;
        for missing in [2, 3] {
            world
                .memory_log
                .remove_event(&"t".into(), Sequence::new(missing));
        }
        world
            .memory_log
            .corrupt_event(&"t".into(), Sequence::new(5));
        let report = deliver(&engine, &events[5..]).await;
        assert!(report.parked[0].reason.contains("event 2 is missing"));
        assert_eq!(world.total(placement, "r").await, Some(1));
        let broken = engine
            .skip(&note(&engine, "t").await.unwrap(), ample())
            .await
            .unwrap()
            .unwrap();
        assert_eq!(range(&broken), (5, 6));
        assert_eq!(engine.skip(&broken, ample()).await.unwrap(), None);
        assert_eq!(world.total(placement, "r").await, Some(41));
    }
}

#[tokio::test(start_paused = true)]
async fn skipping_a_hole_that_ends_at_a_broken_item_gives_up_no_sound_event() {
    let world = World::memory();
    let engine = world.engine(world.bug.quiet(InRow));
    let events = world.append("t", &[1, 2, 4, 8].map(|n| rang("r", n))).await;
    world.memory_log.remove_event(&"t".into(), Sequence::new(2));
    world
        .memory_log
        .corrupt_event(&"t".into(), Sequence::new(3));
    deliver(&engine, &events[3..]).await;
    let next = engine
        .skip(&note(&engine, "t").await.unwrap(), ample())
        .await
        .unwrap()
        .unwrap();
    assert_eq!(engine.skip(&next, ample()).await.unwrap(), None);
    assert_eq!(world.total(InRow, "r").await, Some(9));
}

#[tokio::test(start_paused = true)]
async fn skipping_an_event_that_the_log_never_had_spares_the_real_one() {
    let world = World::memory();
    let engine = world.engine(world.bug.quiet(InRow));
    deliver(&engine, &[event("t", 1, &rang("r", FAILS))]).await;
    assert_eq!(
        engine
            .skip(&note(&engine, "t").await.unwrap(), ample())
            .await
            .unwrap(),
        None
    );
    deliver(
        &engine,
        &world.append("t", &[rang("r", 1), rang("r", 2)]).await[1..],
    )
    .await;
    assert_eq!(world.total(InRow, "r").await, Some(3));
}

#[tokio::test]
async fn an_undecodable_payload_or_version_parks_without_quoting_the_payload() {
    for (placement, version) in [(InRow, 1), (InRow, 7), (PerStream, 1), (PerStream, 7)] {
        let world = World::memory();
        let engine = world.engine(world.bug.quiet(placement));
        world
            .append_raw("t", "till:rang", version, r#"{"amount":"secret"}"#)
            .await;
        let events = world.append("t", &[rang("r", 1)]).await;
        deliver(&engine, &events).await;
        let parked = note(&engine, "t").await.unwrap();
        assert!(
            parked.reason.starts_with("decoding") && !parked.reason.contains("secret"),
            "{parked:?}"
        );
        assert_eq!(
            (range(&parked), world.total(placement, "r").await),
            ((1, 2), None)
        );
        assert_eq!(engine.skip(&parked, ample()).await.unwrap(), None);
        assert!(deliver(&engine, &events).await.parked.is_empty());
        assert_eq!(world.total(placement, "r").await, Some(1));
    }
}

#[tokio::test]
async fn a_result_past_a_limit_parks_after_the_events_before_it_are_stored() {
    let wide = Till::Rang {
        rows: (0..100).map(|n| n.to_string()).collect(),
        amount: 1,
        effects: 0,
    };
    let cases = [
        (InRow, rang("r", 500), "the limit is 400000"),
        (PerStream, rang("r", 500), "the limit is 400000"),
        (InRow, ringing("r", 1, 99), "a transaction holds 100"),
        (PerStream, ringing("r", 1, 98), "a transaction holds 100"),
        (PerStream, wide, "a transaction holds 100"),
        (PerStream, rang("", 1), "must have 1 to 2048"),
    ];
    for (placement, excessive, reason) in cases {
        let world = World::memory();
        let growing = world.bug.loud(placement).shape(|row, item| {
            item.insert(
                "bulk".into(),
                AttributeValue::S("x".repeat(row.total as usize * 1_000)),
            );
        });
        let events = world
            .append("t", &[rang("r", 1), rang("r", 2), excessive, rang("r", 4)])
            .await;
        let failure = deliver(&world.engine(growing), &events)
            .await
            .parked
            .remove(0);
        assert!(failure.reason.contains(reason), "{failure:?}");
        assert_eq!(
            (failure.sequence.get(), world.total(placement, "r").await),
            (3, Some(3))
        );
    }
}

#[tokio::test]
async fn a_stream_too_many_for_a_row_is_told_of_the_other_placement() {
    let world = World::memory();
    let events: Vec<_> = (0..=MAX_STREAMS_PER_ROW)
        .map(|n| event(&format!("t{n}"), 1, &rang("r", 1)))
        .collect();
    let report = deliver(&world.engine(world.bug.quiet(InRow)), &events).await;
    assert_eq!((report.counts.folded, report.parked.len()), (64, 1));
    assert!(report.parked[0].reason.contains("Placement::PerStream"));
}

#[tokio::test]
async fn a_latest_source_that_a_row_has_no_room_for_can_be_skipped_event_by_event() {
    let world = World::memory();
    let engine = world.engine(Projection::new("takings", 1).source(world.bug.source().latest()));
    let others: Vec<_> = (0..MAX_STREAMS_PER_ROW)
        .map(|n| event(&format!("t{n}"), 1, &rang("r", 1)))
        .collect();
    deliver(&engine, &others).await;
    deliver(
        &engine,
        &world.append("t", &[rang("r", 1), rang("r", 2)]).await,
    )
    .await;
    let next = engine
        .skip(&note(&engine, "t").await.unwrap(), ample())
        .await
        .unwrap()
        .unwrap();
    assert_eq!(range(&next), (2, 2));
    let events = world.append::<Till>("t", &[]).await;
    assert_eq!(deliver(&engine, &events).await.parked[0].sequence.get(), 2);
}

#[tokio::test]
async fn an_effect_that_the_projection_may_not_cause_parks_its_event() {
    let world = World::memory();
    let latest = Projection::new("takings", 1).source(world.bug.source().latest());
    for (projection, reason) in [
        (world.bug.quiet(InRow), "does not declare `effects`"),
        (latest, "cannot cause effects"),
    ] {
        let report = deliver(
            &world.engine(projection),
            &[event("t", 1, &ringing("r", 1, 1))],
        )
        .await;
        assert!(report.parked[0].reason.contains(reason));
        assert_eq!(
            report.rows[&row_id("r")],
            foldstream_projection::RowOutcome::Failed
        );
    }
}

#[tokio::test]
async fn an_interrupted_retry_keeps_its_gains_and_the_rest_of_its_note() {
    let mut world = World::dynamo().await;
    world.log = std::sync::Arc::new(world.memory_log.clone());
    let engine = world.engine(world.bug.quiet(PerStream));
    let history = [vec![rang("r", FAILS)], vec![rang("r", 1); 1_500]].concat();
    deliver(&engine, &world.append("t", &history).await).await;
    world.bug.fix();
    let outage = When::operation("TransactWriteItems").after(1).always();
    world.services.inject(outage, Fault::Unavailable);
    let parked = note(&engine, "t").await.unwrap();
    assert!(engine.retry(&parked, ample()).await.is_err());
    assert_eq!(range(&note(&engine, "t").await.unwrap()), (1_001, 1_501));
    world.services.heal();
    assert_eq!(engine.retry(&parked, ample()).await.unwrap(), None);
    assert_eq!(world.total(PerStream, "r").await, Some(FAILS + 1_500));
}

#[tokio::test]
async fn a_skipped_event_stays_skipped_when_it_is_redelivered_after_a_fix() {
    let plain = |bug: &Bug| PLACEMENTS.map(|placement| bug.loud(placement));
    let latest = |bug: &Bug| Projection::new("takings", 1).source(bug.source().latest());
    let bug = Bug::default();
    // As a stream's first event, and as the one that comes next after a row's checkpoint.
    for before in [0, 1] {
        for (projection, effects) in plain(&bug)
            .map(|it| (it, 1))
            .into_iter()
            .chain([(latest(&bug), 0)])
        {
            let world = World::memory();
            world.append("t", &vec![rang("r", 1); before]).await;
            let payload = format!(r#"{{"rows":["r"],"amount":50,"effects":{effects}}}"#);
            world.append_raw("t", "till:rang", 7, &payload).await;
            let mut events = world.append::<Till>("t", &[]).await;
            let engine = world.engine(projection);
            deliver(&engine, &events).await;
            let parked = note(&engine, "t").await.unwrap();
            assert_eq!(engine.skip(&parked, ample()).await.unwrap(), None);

            // What an upcaster would make of it.
            events[before].version = 1;
            let report = deliver(&engine, &events[before..]).await;
            assert_eq!((report.counts.folded, world.sent().len()), (0, 0));
        }
    }
}

#[tokio::test]
async fn a_long_key_or_id_leaves_room_for_the_cause() {
    let long = |letter: &str| letter.repeat(2_000);
    let stream = long("s");
    for placement in PLACEMENTS {
        let world = World::memory();
        let engine = world.engine(world.bug.quiet(placement));
        let failing = deliver(&engine, &[event(&stream, 1, &rang(&long("k"), FAILS))]).await;
        assert!(failing.parked[0].reason.ends_with("the till jammed"));

        let broken = long("b");
        let events = world.append(&broken, &[rang("r", 1), rang("r", 1)]).await;
        world
            .memory_log
            .corrupt_event(&broken.as_str().into(), Sequence::new(1));
        let cause = world
            .log
            .read_page(&broken.as_str().into(), Sequence::ZERO, None, 1)
            .await
            .unwrap_err()
            .to_string();
        let reason = deliver(&engine, &events[1..]).await.parked.remove(0).reason;
        assert!(reason.len() <= 1_003 && cause.len() > 2_000);
        let cause = cause.replace(&broken, "\n");
        assert!(cause.lines().all(|part| reason.contains(part)), "{reason}");
    }
}
