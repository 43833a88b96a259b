//! Timers that wait while the application changes.

use foldstream_projection::{
    Application, Consumer, Deploy, Job, Risk, Start, Verdict, Verification,
};

use super::*;
use crate::world::deliver;

impl World {
    fn running(&self, projections: impl IntoIterator<Item = Projection<Row>>) -> Application {
        projections
            .into_iter()
            .fold(self.application(), Application::projector)
    }

    async fn deployed(&self, application: Application, why: Deploy) -> Engine {
        let engine = self.build(application);
        let plan = engine.deploy(why).await.unwrap();
        assert_eq!(plan.refusals().count(), 0, "{plan:?}");
        self.wait(HOUR / 60);
        engine
    }
}

fn version(version: u32) -> Consumer {
    Consumer::Projection {
        name: "loans".into(),
        version,
    }
}

/// Gives the number of effects that it says it causes.
async fn backfill(engine: &Engine, number: u32) -> u64 {
    let job = Job::Backfill(version(number));
    engine.start_job(&job, 1, Start::Resume).await.unwrap();
    let state = engine.run_segment(&job, 0, None, ample()).await.unwrap();
    assert!(state.done);
    state.totals.effects
}

async fn findings(engine: &Engine) -> u64 {
    let verified = engine
        .verify(&version(1), Verification::default(), &|_| ())
        .await;
    verified.unwrap().findings
}

async fn reason(engine: &Engine) -> String {
    let timers = engine.timers(9).await.unwrap();
    timers.into_iter().find_map(|it| it.reason).unwrap()
}

#[tokio::test]
async fn a_new_timer_needs_a_backfill_which_counts_those_that_fire_at_once() {
    for placement in crate::till::PLACEMENTS {
        let world = World::memory();
        let old = world
            .deployed(
                world.running([untimed(1, EffectWindow::ALL).placement(placement)]),
                Deploy::Forward,
            )
            .await;
        let times = [world.in_hours(-1), world.in_hours(1)];
        deliver(&old, &world.append("a", &[Loan::Due(times.into())]).await).await;

        let new = world.running([loans().placement(placement)]);
        let plan = world.build(new.clone()).plan().await.unwrap();
        assert_eq!(plan.differences[0].verdict, Verdict::NeedsBackfill);
        let new = world.deployed(new, Deploy::Forward).await;
        assert_eq!(
            (
                findings(&new).await,
                backfill(&new, 1).await,
                findings(&new).await
            ),
            (1, 1, 0)
        );
        world.sweep_after(&new, 1).await;
        assert_eq!(world.reminded(), times);

        let parked = deliver(&old, &world.append("b", &[Loan::Noted]).await)
            .await
            .parked;
        assert!(parked[0].reason.contains(r#"has the timer "remind""#));
    }
}

#[tokio::test]
async fn removing_a_timer_is_refused_unless_those_that_wait_are_given_up() {
    let world = World::memory();
    let old = world
        .deployed(world.running([loans()]), Deploy::Forward)
        .await;
    deliver(
        &old,
        &world
            .append("a", &[Loan::Due(vec![world.in_hours(1)])])
            .await,
    )
    .await;
    let (cut_over, without) = (
        world.in_hours(9),
        world.running([untimed(1, EffectWindow::ALL)]),
    );
    let replaced = [
        timed(untimed(1, EffectWindow::until(cut_over))),
        untimed(2, EffectWindow::since(cut_over)),
    ];
    for (application, line) in [
        (without.clone(), "loans@1"),
        (world.running(replaced), "loans@2"),
    ] {
        let plan = world.build(application).plan().await.unwrap();
        let refusal = plan.refusals().next().unwrap().to_string();
        assert!(
            refusal.contains(&format!(r#".accept("{line}", Risk::LostTimers("remind"))"#)),
            "{refusal}"
        );
    }
    let accepting = without
        .clone()
        .accept("loans@1", Risk::LostTimers("remind"));
    world.deployed(accepting, Deploy::Forward).await;
    let new = world.deployed(without, Deploy::Forward).await;
    world.wait(HOUR * 2);
    assert_eq!(
        (
            new.timers(9).await.unwrap(),
            world.sweep_after(&new, 0).await
        ),
        (vec![], 0)
    );
}

#[tokio::test]
async fn a_rollback_keeps_the_timers_and_shows_them_late_until_their_build_is_back() {
    let world = World::memory();
    let first = world.running([untimed(1, EffectWindow::ALL)]);
    world.deployed(first.clone(), Deploy::Forward).await;
    let (second, due) = (
        world
            .deployed(world.running([loans()]), Deploy::Forward)
            .await,
        world.in_hours(1),
    );
    deliver(
        &second,
        &world.append("before", &[Loan::Due(vec![due])]).await,
    )
    .await;

    let first = world.deployed(first, Deploy::Rollback).await;
    deliver(&first, &world.append("before", &[Loan::Noted]).await).await;
    deliver(
        &first,
        &world.append("during", &[Loan::Due(vec![due])]).await,
    )
    .await;
    assert_eq!(world.sweep_after(&first, 2).await, 0);
    assert_eq!(first.timers(9).await.unwrap()[0].first_due, Some(due));

    let second = world
        .deployed(world.running([loans()]), Deploy::Forward)
        .await;
    assert!(!second.versions().await.unwrap()[0].unfilled.is_empty());
    backfill(&second, 1).await;
    assert_eq!(world.sweep_after(&second, 0).await, 2);
}

#[tokio::test]
async fn at_a_cut_over_each_timer_is_fired_by_the_version_whose_window_has_its_time() {
    let world = World::memory();
    let old = world
        .deployed(world.running([loans()]), Deploy::Forward)
        .await;
    let (early, cut_over, late) = (world.in_hours(1), world.in_hours(2), world.in_hours(3));
    deliver(
        &old,
        &world.append("a", &[Loan::Due(vec![early, late])]).await,
    )
    .await;
    let second = || timed(untimed(2, EffectWindow::since(cut_over)));
    let both = world.running([timed(untimed(1, EffectWindow::until(cut_over))), second()]);
    let both = world.deployed(both, Deploy::Forward).await;

    assert_eq!(
        [
            world.sweep_after(&both, 1).await,
            world.sweep_after(&both, 3).await
        ],
        [1, 0]
    );
    assert!(reason(&both).await.contains("run `backfill loans@2`"));
    backfill(&both, 2).await;
    assert_eq!(world.sweep_after(&both, 0).await, 1);

    // The first version is gone when an event sets a timer in what was its time.
    let new = world
        .deployed(world.running([second()]), Deploy::Forward)
        .await;
    deliver(&new, &world.append("b", &[Loan::Due(vec![early])]).await).await;
    world.sweep_after(&new, 1).await;
    let versions = world.sent().into_iter().map(|it| it.row.version);
    assert_eq!(
        Vec::from_iter(versions.zip(world.reminded())),
        [(1, early), (2, late), (2, early)]
    );
    new.drop_version(&version(1), &|_| ()).await.unwrap();
}

#[tokio::test]
async fn a_version_that_left_before_it_fired_its_timers_shows_them_and_cannot_be_dropped() {
    let world = World::memory();
    let old = world
        .deployed(world.running([loans()]), Deploy::Forward)
        .await;
    let (early, cut_over, late) = (world.in_hours(1), world.in_hours(2), world.in_hours(3));
    for (stream, due) in [("its own", early), ("the next one's", late)] {
        deliver(&old, &world.append(stream, &[Loan::Due(vec![due])]).await).await;
    }
    let second = || timed(untimed(2, EffectWindow::since(cut_over)));
    let both = world.running([timed(untimed(1, EffectWindow::until(cut_over))), second()]);
    world.deployed(both, Deploy::Forward).await;
    world.wait(HOUR * 4);
    let new = world
        .deployed(world.running([second()]), Deploy::Forward)
        .await;

    let left = new.timers(9).await.unwrap().remove(0);
    assert_eq!(
        (left.projection, left.rows, left.first_due),
        (version(1), 1, Some(early))
    );
    let error = new.check_drop(&version(1)).await.unwrap_err().to_string();
    assert!(error.contains("timers that were its to fire"), "{error}");
}

#[tokio::test]
async fn a_row_that_other_streams_may_feed_waits_for_its_backfill() {
    let world = World::memory();
    let other =
        Projection::new("other", 1).source(Source::new(|row, it: &Loan, _| Ok(evolve(row, it))));
    world
        .deployed(world.running([other.clone()]), Deploy::Forward)
        .await;
    let due = world
        .append("a", &[Loan::Due(vec![world.in_hours(1)])])
        .await;
    world.append("b", &[Loan::Returned]).await;

    let source = Source::keyed(
        |_: &Loan, _| ["all".to_owned()],
        |_, row, it, _| Ok(evolve(row, it)),
    );
    let joined = timed(
        Projection::new("loans", 1)
            .source(source)
            .effects("out", EffectWindow::ALL),
    );
    let engine = world
        .deployed(world.running([other, joined]), Deploy::Forward)
        .await;
    deliver(&engine, &due).await;
    assert_eq!(world.sweep_after(&engine, 2).await, 0);
    assert!(reason(&engine).await.contains("run `backfill loans@1`"));
    backfill(&engine, 1).await;
    assert_eq!(
        (
            world.sweep_after(&engine, 0).await,
            engine.timers(9).await.unwrap()[0].rows
        ),
        (0, 0)
    );
}

#[tokio::test]
async fn moving_a_timer_in_the_code_moves_those_that_wait_and_repeats_none() {
    let world = World::memory();
    let old = world
        .deployed(world.running([loans()]), Deploy::Forward)
        .await;
    let [earlier, fired, waiting] = [1, 2, 9].map(|it| world.in_hours(it));
    for times in [vec![earlier], vec![fired, waiting]] {
        deliver(&old, &world.append("a", &[Loan::Due(times)]).await).await;
        assert_eq!(world.sweep_after(&old, 1).await, 1);
    }
    let sooner = untimed(1, EffectWindow::ALL).timer("remind", "out", |row: &Row| {
        Vec::from_iter(row.times.iter().map(|it| Timer::new(*it - HOUR / 2, it)))
    });
    let new = world
        .deployed(world.running([sooner]), Deploy::Forward)
        .await;
    assert_eq!((findings(&new).await, backfill(&new, 1).await), (1, 0));
    assert_eq!(
        new.timers(9).await.unwrap()[0].first_due,
        Some(waiting - HOUR / 2)
    );
    world.sweep_after(&new, 9).await;
    assert_eq!(world.reminded(), [earlier, fired, waiting]);
}

#[tokio::test]
async fn a_rebuild_that_shifts_a_fired_timer_does_not_fire_it_again() {
    let world = World::memory();
    let old = world.engine(loans());
    deliver(
        &old,
        &world
            .append("a", &[Loan::Due(vec![world.in_hours(1)])])
            .await,
    )
    .await;
    assert_eq!(world.sweep_after(&old, 9).await, 1);
    let mended = Source::new(|row, event: &Loan, _| match event {
        Loan::Due(times) => Ok(evolve(row, &Loan::Due(vec![times[0] + HOUR]))),
        other => Ok(evolve(row, other)),
    });
    let new = world.engine(timed(
        Projection::new("loans", 1)
            .source(mended)
            .effects("out", EffectWindow::ALL),
    ));
    new.rebuild(&foldstream_projection::RowId::new("loans", 1, "a"), ample())
        .await
        .unwrap();
    assert_eq!(
        (findings(&new).await, world.sweep_after(&new, 1).await),
        (0, 0)
    );
}

#[tokio::test]
async fn a_timer_that_the_next_version_has_sooner_does_not_fall_between_the_two() {
    let world = World::memory();
    let old = world
        .deployed(world.running([loans()]), Deploy::Forward)
        .await;
    // Five hours sooner: both before the cut-over, twice across it (once already past), and both after.
    let (times, cut_over) = (
        [2, 4, 7, 20].map(|it| world.in_hours(it)),
        world.in_hours(3),
    );
    for (stream, due) in times.iter().enumerate() {
        deliver(
            &old,
            &world
                .append(&stream.to_string(), &[Loan::Due(vec![*due])])
                .await,
        )
        .await;
    }
    let sooner = untimed(2, EffectWindow::since(cut_over)).timer("remind", "out", |row: &Row| {
        Vec::from_iter(row.times.iter().map(|it| Timer::new(*it - HOUR * 5, it)))
    });
    let both = world.running([timed(untimed(1, EffectWindow::until(cut_over))), sooner]);
    let both = world.deployed(both, Deploy::Forward).await;
    backfill(&both, 2).await;
    for _ in 0..24 {
        world.sweep_after(&both, 1).await;
    }
    let mut reminded = world.reminded();
    reminded.sort();
    assert_eq!(reminded, times);
}
