//! Fields, sources and indexes that come and go.

use foldstream_projection::Placement::InRow;
use foldstream_projection::store::AttributeValue;
use foldstream_projection::{
    Change, EffectWindow, IndexKey, IndexQuery, Projection, Risk, RowId, Rows, Slot, Source,
    Verdict,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::builds::*;
use super::*;
use crate::till::PLACEMENTS;
use crate::world::{deliver, key};

#[derive(Clone, Default, Serialize, Deserialize)]
struct Counted {
    cents: i64,
    #[serde(default)]
    deposits: i64,
}

fn counted() -> Projection<Counted> {
    let count = |row: Option<Counted>, Early::Deposited { cents }: &Early, _: &_| {
        let row = row.unwrap_or_default();
        Ok(Change::put(Counted {
            cents: row.cents + cents,
            deposits: row.deposits + 1,
        })
        .effect(cents))
    };
    Projection::new("balances", 1)
        .source(Source::new(count))
        .effects("out", EffectWindow::ALL)
}

fn row() -> RowId {
    RowId::new("balances", 1, "a")
}

#[tokio::test]
async fn an_old_instance_neither_writes_nor_rebuilds_a_row_with_a_new_field() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let old = deployed(&world, world.with([folding(deposits(), placement)])).await;
        deliver(
            &old,
            &world.happen("other", Early::Deposited { cents: 1 }).await,
        )
        .await;
        let new = deployed(&world, world.with([counted().placement(placement)])).await;
        deliver(&new, &world.deposit(100).await).await;

        let report = deliver(&old, &world.deposit(5).await).await;
        assert!(
            report.parked[0]
                .reason
                .contains(r#"attribute "deposits" that this build does not know"#)
        );
        assert!(old.rebuild(&row(), ample()).await.is_err());
        assert_eq!(sweep(&world, &new).await, []);
        let stored = world.balance(1).await;
        assert_eq!([&stored["cents"], &stored["deposits"]], [105, 2]);
        assert_eq!(causes(&world), ["other:1 v1", "a:1 v1", "a:2 v1"]);
    }
}

#[tokio::test]
async fn a_field_is_erased_only_on_purpose() {
    let world = World::memory();
    deliver(
        &deployed(&world, world.with([counted()])).await,
        &world.deposit(100).await,
    )
    .await;
    let narrow = || world.with([folding(deposits(), InRow)]);
    assert!(
        refusal(&world, narrow())
            .await
            .contains(r#"its row loses ["deposits"]"#)
    );
    deployed(&world, narrow().accept("balances@1", Risk::LostAttributes)).await;
    let narrow = deployed(&world, narrow()).await;
    deliver(&narrow, &world.deposit(5).await).await;
    let stored = world.balance(1).await;
    assert_eq!(
        json!([stored["cents"], stored["deposits"]]),
        json!([105, null])
    );
}

#[tokio::test]
async fn a_new_source_needs_a_backfill_and_an_old_instance_keeps_what_it_gave() {
    let world = World::memory();
    let old = deployed(&world, world.with([folding(deposits(), InRow)])).await;
    deliver(
        &old,
        &[
            world.deposit(100).await,
            world.happen("c", Card::Swiped { cents: 30 }).await,
        ]
        .concat(),
    )
    .await;
    let new = deployed(
        &world,
        world.with([folding(deposits(), InRow).source(cards())]),
    )
    .await;
    assert_eq!(
        new.plan().await.unwrap().differences[0].verdict,
        Verdict::NeedsBackfill
    );
    backfill(&new, "balances").await;
    assert_eq!(new.plan().await.unwrap().differences, []);

    assert!(old.rebuild(&row(), ample()).await.is_err());
    deliver(
        &old,
        &[
            world.deposit(5).await,
            world.happen("c", Card::Swiped { cents: 1 }).await,
        ]
        .concat(),
    )
    .await;
    assert_eq!(sweep(&world, &new).await, []);
    assert_eq!(world.balance(1).await["cents"], 74);
    assert_eq!(causes(&world), ["a:1 v1", "c:1 v1", "a:2 v1", "c:2 v1"]);
}

#[tokio::test]
async fn a_backfill_fills_a_new_index_and_until_then_verify_and_the_catalog_say_so() {
    for placement in PLACEMENTS {
        let world = World::dynamo().await;
        let old = deployed(&world, world.with([folding(deposits(), placement)])).await;
        deliver(&old, &world.deposit(100).await).await;
        let indexed = folding(deposits(), placement).index("all", Slot::First, |row| {
            Some(IndexKey::new("all", row.cents.to_string()))
        });
        let (new, rows) = (
            deployed(&world, world.with([indexed.clone()])).await,
            Rows::new(indexed, world.views.clone()),
        );
        let listed = async || {
            Vec::from_iter(
                rows.query(IndexQuery::new("all", "all"))
                    .await
                    .unwrap()
                    .rows
                    .iter()
                    .map(|it| it.row.cents),
            )
        };
        assert_eq!(
            new.versions().await.unwrap()[0].unfilled,
            [r#"the index "all" is not yet full"#]
        );
        assert!(findings(&new, &version(1)).await[0].contains("_index1pk"));

        backfill(&new, "balances").await;
        assert_eq!(listed().await, [100]);
        assert_eq!(
            (
                findings(&new, &version(1)).await,
                new.versions().await.unwrap().remove(0).unfilled
            ),
            (vec![], vec![])
        );

        world.wait(HOUR);
        assert_eq!(deliver(&old, &world.deposit(5).await).await.parked.len(), 1);
        assert_eq!(sweep(&world, &new).await, []);
        assert_eq!((listed().await, world.sent().len()), (vec![105], 2));
    }
}

#[tokio::test]
async fn verify_compares_shaped_attributes_and_a_backfill_mends_them() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let shaped = folding(deposits(), placement).shape(|row, item| {
            item.insert(
                "label".into(),
                AttributeValue::S(format!("{} cents", row.cents)),
            );
        });
        let engine = deployed(&world, world.with([shaped])).await;
        deliver(&engine, &world.deposit(100).await).await;
        assert_eq!(findings(&engine, &version(1)).await.len(), 0);
        world
            .tamper(key("row#balances#1#a", "row"), "label", json!("stale"))
            .await;
        assert!(findings(&engine, &version(1)).await[0].contains("label"));
        backfill(&engine, "balances").await;
        assert_eq!(world.balance(1).await["label"], "100 cents");
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Odd {
    #[serde(flatten)]
    inner: Renamed,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    last: Option<i64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Renamed {
    #[serde(alias = "amount")]
    cents: i64,
}

#[tokio::test]
async fn an_alias_and_a_field_that_is_only_written_are_not_taken_for_another_builds() {
    let world = World::memory();
    let released =
        json!({"amount": 100, "remark": "kept", "_key": "a", "_revision": 1, "_checkpoints": {}});
    world.store(key("row#balances#1#a", "row"), released).await;
    let add = |row: Option<Odd>, Early::Deposited { cents }: &Early, _: &_| {
        let inner = Renamed {
            cents: row.unwrap_or_default().inner.cents + cents,
        };
        Ok(Change::put(Odd {
            inner,
            last: Some(*cents).filter(|it| *it > 1),
        }))
    };
    let engine = world.engine(Projection::new("balances", 1).source(Source::new(add)));
    for (cents, expected) in [
        (5, json!([105, 5])),
        (7, json!([112, 7])),
        (1, json!([113, null])),
    ] {
        assert_eq!(
            deliver(&engine, &world.deposit(cents).await).await.parked,
            []
        );
        let stored = world.balance(1).await;
        assert_eq!(
            (json!([stored["cents"], stored["last"]]), &stored["remark"]),
            (expected, &json!("kept"))
        );
    }
}
