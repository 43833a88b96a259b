//! Versions and their windows, and other people's programs.

use foldstream_projection::{Adoption, EffectWindow, ErrorKind, Projection, Risk, VersionState};

use super::builds::*;
use super::*;
use crate::world::{deliver, key};

const ALL: EffectWindow = EffectWindow::ALL;

/// Version 1 has caused one effect, an hour ago.
async fn running() -> (World, Engine) {
    let world = World::memory();
    let first = deployed(&world, world.with([balances(1, ALL)])).await;
    deliver(&first, &world.deposit(100).await).await;
    world.wait(HOUR);
    (world, first)
}

/// Both versions, with a cut-over in an hour; and version 2 alone.
fn cut_over(world: &World) -> [Application; 2] {
    let time = world.now() + HOUR;
    let second = || balances(2, EffectWindow::since(time));
    [
        world.with([balances(1, EffectWindow::until(time)), second()]),
        world.with([second()]),
    ]
}

#[tokio::test]
async fn a_new_version_that_keeps_the_window_is_refused_with_the_lines_to_write() {
    let (world, _) = running().await;
    let why = refusal(&world, world.with([balances(2, ALL)])).await;
    let lines = r#"keep balances@1 with `EffectWindow::until("2030-01-01T03:00:00Z".parse().unwrap())`, and give balances@2 `EffectWindow::since("2030-01-01T03:00:00Z""#;
    assert!(why.contains(lines), "{why}");

    // Without `setup`, it parks what it would repeat, and the right deploy heals that.
    let wrong = world.build(world.with([balances(2, ALL)]));
    assert_ne!(deliver(&wrong, &world.deposit(5).await).await.parked, []);
    let [both, _] = cut_over(&world);
    let both = deployed(&world, both).await;
    assert_eq!(sweep(&world, &both).await, []);
    deliver(&both, &world.deposit(1).await).await;
    assert_eq!(causes(&world), ["a:1 v1", "a:2 v1", "a:3 v2"]);
    assert_eq!(
        [
            &world.balance(1).await["cents"],
            &world.balance(2).await["cents"]
        ],
        [106, 106]
    );
}

#[tokio::test]
async fn history_goes_again_if_the_application_asks_for_that() {
    let (world, _) = running().await;
    let again = world
        .with([balances(2, ALL)])
        .accept("balances@2", Risk::RepeatedEffects);
    backfill(&deployed(&world, again).await, "balances").await;
    assert_eq!(causes(&world), ["a:1 v1", "a:1 v2"]);
}

#[tokio::test]
async fn a_version_stays_until_its_time_is_over() {
    let (world, _) = running().await;
    let [both, second] = cut_over(&world);
    let both = deployed(&world, both).await;
    backfill(&both, "balances@2").await;
    let why = refusal(&world, second.clone()).await;
    assert!(
        why.starts_with("balances@1: it is taken out, and nothing would cause its effects"),
        "{why}"
    );

    let early = world.build(second.clone());
    deliver(&early, &world.deposit(5).await).await;
    let parked = sweep(&world, &early).await;
    assert!(
        parked.iter().any(|it| it.consumer == version(1)),
        "{parked:?}"
    );
    assert_eq!(sweep(&world, &both).await, []);

    deliver(&deployed(&world, second).await, &world.deposit(1).await).await;
    assert_eq!(causes(&world), ["a:1 v1", "a:2 v1", "a:3 v2"]);
    assert_eq!(world.balance(2).await["cents"], 106);
}

#[tokio::test]
async fn a_narrowed_window_parks_what_it_leaves_out() {
    let (world, first) = running().await;
    let narrow = world.with([balances(1, EffectWindow::until(world.now()))]);
    assert!(
        refusal(&world, narrow.clone())
            .await
            .contains("its window is narrowed")
    );
    assert_eq!(
        deliver(&world.build(narrow), &world.deposit(5).await)
            .await
            .parked
            .len(),
        1
    );
    assert_eq!(sweep(&world, &first).await, []);
    assert_eq!(causes(&world), ["a:1 v1", "a:2 v1"]);
}

#[tokio::test]
async fn an_old_instance_causes_no_effect_after_the_cut_over() {
    let (world, old) = running().await;
    let [both, _] = cut_over(&world);
    let both = deployed(&world, both).await;
    world.wait(HOUR);
    deliver(&old, &world.deposit(5).await).await;
    assert_eq!(sweep(&world, &both).await, []);
    assert_eq!(causes(&world), ["a:1 v1", "a:2 v2"]);
}

#[tokio::test]
async fn a_dropped_version_that_comes_back_does_not_send_its_history_again() {
    let (world, _) = running().await;
    let [both, second] = cut_over(&world);
    backfill(&deployed(&world, both.clone()).await, "balances@2").await;
    world.wait(HOUR * 2);
    let second = deployed(&world, second).await;
    assert_eq!(
        second
            .drop_version(&version(1), &|_| ())
            .await
            .unwrap()
            .rows,
        1
    );
    assert_eq!(
        second.versions().await.unwrap()[0].state,
        VersionState::Dropped
    );
    assert!(
        refusal(&world, both.clone())
            .await
            .contains("before it was dropped")
    );

    for (why, cents) in [(None, 5), (Some(Deploy::Rollback), 1)] {
        let back = world.build(both.clone());
        if let Some(why) = why {
            back.deploy(why).await.unwrap();
        }
        deliver(&back, &world.deposit(cents).await).await;
        sweep(&world, &back).await;
    }
    assert_eq!(notes(&second).await, []);
    assert_eq!(causes(&world), ["a:1 v1", "a:2 v2", "a:3 v2"]);
    assert_eq!(
        [
            &world.balance(1).await["cents"],
            &world.balance(2).await["cents"]
        ],
        [106, 106]
    );
}

#[tokio::test]
async fn adopted_rows_count_nothing_twice_when_their_dropped_version_comes_back() {
    let world = World::memory();
    let place = |row: &str| key(&format!("ACCOUNT#{row}"), "BALANCE");
    let time = world.now() + HOUR;
    let first = balances(1, EffectWindow::until(time))
        .placement(foldstream_projection::Placement::PerStream)
        .adopt(Adoption::new(place));
    let second = balances(2, EffectWindow::since(time));
    let both = world.with([first, second.clone()]);
    let engine = deployed(&world, both.clone()).await;
    deliver(&engine, &world.deposit(100).await).await;
    world.wait(HOUR * 2);
    let alone = deployed(&world, world.with([second])).await;
    alone.drop_version(&version(1), &|_| ()).await.unwrap();

    let back = world.build(both);
    back.deploy(Deploy::Rollback).await.unwrap();
    deliver(&back, &world.deposit(5).await).await;
    assert_eq!(sweep(&world, &back).await, []);
    assert_eq!(world.stored(place("a")).await["cents"], 105);
}

#[tokio::test]
async fn a_version_whose_drop_was_interrupted_cannot_come_back_before_it_has_ended() {
    let world = World::dynamo().await;
    let [both, second] = cut_over(&world);
    let first = deployed(&world, both.clone()).await;
    deliver(&first, &world.deposit(100).await).await;
    world.wait(HOUR * 2);
    let alone = deployed(&world, second.clone()).await;
    world.services.inject(
        foldstream_local::When::operation("BatchWriteItem").always(),
        foldstream_local::Fault::Error("AccessDeniedException"),
    );
    alone.drop_version(&version(1), &|_| ()).await.unwrap_err();
    world.services.heal();
    let refused = refusal(&world, both.clone()).await;
    assert!(refused.contains("`drop` has not ended"), "{refused}");

    let back = world.build(both);
    back.deploy(Deploy::Rollback).await.unwrap();
    let parked = deliver(&back, &world.deposit(5).await).await.parked;
    assert!(parked[0].reason.contains("`drop` has not ended"));
    assert_eq!(world.balance(2).await["cents"], 105);

    let alone = deployed(&world, second).await;
    alone.discard(&notes(&alone).await[0]).await.unwrap();
    alone.drop_version(&version(1), &|_| ()).await.unwrap();
    assert!(world.balance(1).await.is_null());
}

#[tokio::test]
async fn two_versions_cannot_share_adopted_rows() {
    let world = World::memory();
    let adopting = |it: Projection<Balance>| {
        it.adopt(Adoption::new(|row| {
            key(&format!("ACCOUNT#{row}"), "BALANCE")
        }))
    };
    let first = deployed(&world, world.with([adopting(balances(1, ALL))])).await;
    deliver(&first, &world.deposit(100).await).await;
    let time = world.now() + HOUR;
    let (old, new) = (
        adopting(balances(1, EffectWindow::until(time))),
        balances(2, EffectWindow::since(time)),
    );
    let shared = world.with([old.clone(), adopting(new.clone())]);
    assert!(
        refusal(&world, shared.clone())
            .await
            .contains("it adopts the rows that balances@1 keeps")
    );

    deliver(&world.build(shared), &world.deposit(5).await).await;
    let apart = deployed(&world, world.with([old, new])).await;
    assert_eq!(sweep(&world, &apart).await, []);
    deliver(&apart, &world.deposit(1).await).await;
    assert_eq!(
        world.stored(key("ACCOUNT#a", "BALANCE")).await["cents"],
        106
    );
    assert_eq!(world.balance(2).await["cents"], 106);
    assert_eq!(causes(&world), ["a:1 v1", "a:2 v1", "a:3 v2"]);
}

#[tokio::test]
async fn another_applications_program_changes_nothing() {
    let world = World::memory();
    let broken = foldstream_projection::Source::new(|_, _: &Card, _| Err("a bug".into()));
    let bank = deployed(&world, world.with([balances(1, ALL).source(broken)])).await;
    deliver(
        &bank,
        &[
            world.deposit(100).await,
            world.happen("c", Card::Swiped { cents: 1 }).await,
        ]
        .concat(),
    )
    .await;
    let shop = world.build(foldstream_shop::application().destination(
        "effects",
        world.answering(|_| foldstream_projection::Answer::Done),
    ));
    let note = notes(&bank).await.remove(0);
    let errors = [
        shop.check_build().await,
        shop.discard(&note).await,
        shop.drop_version(&version(1), &|_| ()).await.map(drop),
    ];
    assert_eq!(
        errors.map(|it| it.unwrap_err().kind()),
        [ErrorKind::WrongBuild; 3]
    );
    assert!(
        refusal(&world, shop.application().clone())
            .await
            .contains("share_views_table")
    );
    assert_eq!(notes(&bank).await, [note]);
    assert_eq!(world.balance(1).await["cents"], 100);

    // Beside the bank it may run, and still not touch what is the bank's.
    let shop = deployed(
        &world,
        shop.application().clone().share_views_table("other"),
    )
    .await;
    assert_eq!(
        shop.check_drop(&version(1)).await.unwrap_err().kind(),
        ErrorKind::WrongBuild
    );
    assert!(bank.plan().await.unwrap().is_deployed);
}

#[tokio::test]
async fn an_earlier_build_is_out_of_date_and_the_deployed_one_is_never_refused() {
    let (world, first) = running().await;
    let [both, _] = cut_over(&world);
    let both = deployed(&world, both).await;
    assert_eq!(
        first.check_build().await.unwrap_err().kind(),
        ErrorKind::WrongBuild
    );
    for _ in 0..3 {
        deliver(&both, &world.deposit(1).await).await;
        world.wait(HOUR);
        both.check_build().await.unwrap();
        assert_eq!(
            both.deploy(Deploy::Forward)
                .await
                .unwrap()
                .refusals()
                .count(),
            0
        );
    }
}

#[tokio::test]
async fn replacing_the_only_projection_by_another_name_is_a_removal() {
    for shared in [None, Some("bank")] {
        let world = World::memory();
        let named = |it: Application| shared.into_iter().fold(it, Application::share_views_table);
        let first = deployed(&world, named(world.with([balances(1, ALL)]))).await;
        deliver(&first, &world.deposit(100).await).await;
        let other = named(world.with([Projection::new("cards", 1).source(cards())]));
        assert!(
            refusal(&world, other.clone())
                .await
                .starts_with("balances@1")
        );
        deliver(&world.build(other), &world.deposit(5).await).await;
        assert_eq!(sweep(&world, &first).await, []);
        assert_eq!(causes(&world), ["a:1 v1", "a:2 v1"]);
    }
}

#[tokio::test]
async fn two_projections_may_adopt_one_table_with_keys_of_one_form() {
    let world = World::memory();
    let adopting = |name, source| {
        Projection::new(name, 1)
            .source(source)
            .effects("out", ALL)
            .adopt(Adoption::new(|row| key(row, "item")))
    };
    deployed(
        &world,
        world.with([adopting("accounts", deposits()), adopting("cards", cards())]),
    )
    .await;
}

#[tokio::test]
async fn a_function_with_only_its_own_feed_leaves_the_deployed_build_in_place() {
    let world = World::memory();
    let own = || world.with([balances(1, ALL)]);
    let whole = deployed(
        &world,
        own().subscriber(Projection::new("cards", 1).source(cards())),
    )
    .await;
    deliver(&world.build(own()), &world.deposit(100).await).await;
    assert!(whole.plan().await.unwrap().is_deployed);
    assert_eq!(causes(&world), ["a:1 v1"]);
}

#[tokio::test]
async fn a_command_from_a_build_that_is_ahead_would_make_the_functions_park_and_is_refused() {
    let (world, _) = running().await;
    let ahead = world.build(world.with([balances(1, ALL).source(cards())]));
    assert_eq!(
        ahead.check_build().await.unwrap_err().kind(),
        ErrorKind::WrongBuild
    );
}
