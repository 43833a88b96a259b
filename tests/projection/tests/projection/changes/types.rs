//! Event types that come and go.

use foldstream_projection::{Deploy, Placement::InRow, Risk, RowId};

use super::builds::*;
use super::*;
use crate::till::PLACEMENTS;
use crate::world::deliver;

#[tokio::test]
async fn an_old_instance_parks_a_type_that_the_new_build_folds() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let old = deployed(&world, world.with([folding(deposits(), placement)])).await;
        deliver(&old, &world.deposit(100).await).await;
        let new = deployed(
            &world,
            world.with([folding(deposits_and_charges(), placement)]),
        )
        .await;

        // Its reading of the catalog is from before the deploy.
        let report = deliver(&old, &world.charge(30).await).await;
        assert!(
            report.parked[0]
                .reason
                .contains(r#"another build of this version folds event type "account:charged""#)
        );
        deliver(&old, &world.deposit(5).await).await;
        assert_eq!(sweep(&world, &old).await.len(), 1);
        assert_eq!(world.balance(1).await["cents"], 100);

        assert_eq!(sweep(&world, &new).await, []);
        assert_eq!(world.balance(1).await["cents"], 75);
        assert_eq!(causes(&world), ["a:1 v1", "a:2 v1", "a:3 v1"]);
    }
}

#[tokio::test]
async fn a_rollback_keeps_the_note_of_a_type_that_only_the_new_build_knows() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let old = deployed(&world, world.with([folding(deposits(), placement)])).await;
        deliver(&old, &world.deposit(100).await).await;
        let broken = foldstream_projection::Source::new(|_, _: &Account, _| Err("a bug".into()));
        let broken = deployed(&world, world.with([folding(broken, placement)])).await;
        assert_eq!(
            deliver(&broken, &world.charge(30).await).await.parked.len(),
            1
        );

        assert_eq!(
            old.deploy(Deploy::Forward)
                .await
                .unwrap()
                .refusals()
                .count(),
            0
        );
        deliver(&old, &world.deposit(5).await).await;
        assert_eq!(sweep(&world, &old).await.len(), 1);

        let fixed = deployed(
            &world,
            world.with([folding(deposits_and_charges(), placement)]),
        )
        .await;
        assert_eq!(sweep(&world, &fixed).await, []);
        assert_eq!(world.balance(1).await["cents"], 75);
        assert_eq!(causes(&world), ["a:1 v1", "a:2 v1", "a:3 v1"]);
    }
}

#[tokio::test]
async fn a_type_that_was_passed_over_is_refused_until_the_application_accepts_a_rebuild() {
    let world = World::memory();
    let old = deployed(&world, world.with([folding(deposits(), InRow)])).await;
    deliver(
        &old,
        &[
            world.deposit(100).await,
            world.charge(30).await,
            world.deposit(5).await,
        ]
        .concat(),
    )
    .await;
    let new = || world.with([folding(deposits_and_charges(), InRow)]);
    let why = refusal(&world, new()).await;
    assert!(
        why.contains(r#".accept("balances@1", Risk::MissedEvents("account:charged"))"#),
        "{why}"
    );

    // Without `setup`, it parks.
    assert_eq!(
        deliver(&world.build(new()), &world.charge(1).await)
            .await
            .parked
            .len(),
        1
    );

    let new = deployed(
        &world,
        new().accept("balances@1", Risk::MissedEvents("account:charged")),
    )
    .await;
    assert_eq!(sweep(&world, &new).await, []);
    assert_eq!(findings(&new, &version(1)).await.len(), 1);
    assert!(
        new.rebuild(&RowId::new("balances", 1, "a"), ample())
            .await
            .unwrap()
    );
    assert_eq!(world.balance(1).await["cents"], 74);
    assert_eq!(causes(&world), ["a:1 v1", "a:3 v1", "a:4 v1"]);
}

#[tokio::test]
async fn a_type_is_given_up_only_on_purpose() {
    let world = World::memory();
    let old = deployed(&world, world.with([folding(deposits_and_charges(), InRow)])).await;
    deliver(&old, &world.deposit(100).await).await;
    let new = || world.with([folding(deposits(), InRow)]);
    assert!(
        refusal(&world, new())
            .await
            .contains(r#"Risk::IgnoredEvents("account:charged")"#)
    );

    let new = deployed(
        &world,
        new().accept("balances@1", Risk::IgnoredEvents("account:charged")),
    )
    .await;
    assert_eq!(
        deliver(
            &new,
            &[world.charge(30).await, world.deposit(5).await].concat()
        )
        .await
        .parked,
        []
    );
    assert_eq!(world.balance(1).await["cents"], 105);
}
