//! Taking over a read model that something else has been keeping.

use foldstream_projection::store::{AttributeValue, Key};
use foldstream_projection::{
    Adoption, CheckpointAttribute, EffectWindow, Projection, Rows, SecondStream,
};
use serde_json::{Value, json};

use crate::till::{Takings, closed, rang, ringing, row_id};
use crate::world::{HOUR, World, ample, deliver, event, key};

fn legacy(row: &str) -> Key {
    key(&format!("TILL#{row}"), "SUMMARY").in_table(Some("legacy".into()))
}

/// The old model counts events from 0, so its 1 is sequence 2.
async fn adopted(second: SecondStream) -> (World, Projection<Takings>) {
    let world = World::dynamo().await;
    world.create_table("legacy").await;
    world
        .store(
            legacy("t"),
            json!({"total": 3, "last": 2, "version": 41, "seen": 1}),
        )
        .await;
    let checkpoint = CheckpointAttribute::new("seen", "owner")
        .offset(-1)
        .second_stream(second);
    let adoption = Adoption::new(|row| key(&format!("TILL#{row}"), "SUMMARY"))
        .table("legacy")
        .revision("version");
    let projection = Projection::new("takings", 1)
        .source(world.bug.source().checkpoint(checkpoint))
        .effects("out", EffectWindow::ALL)
        .adopt(adoption);
    (world, projection)
}

fn pick(item: &Value, names: &[&str]) -> Value {
    names.iter().map(|name| item[name].clone()).collect()
}

#[tokio::test]
async fn an_adopted_row_goes_on_from_its_own_checkpoint_and_revision() {
    let (world, projection) = adopted(SecondStream::Overflow).await;
    let engine = world.engine(projection.clone());
    deliver(
        &engine,
        &world
            .append("t", &[1, 2, 4].map(|n| ringing("t", n, 1)))
            .await,
    )
    .await;
    let names = [
        "total",
        "version",
        "seen",
        "owner",
        "_revision",
        "_checkpoints",
    ];
    assert_eq!(
        pick(&world.stored(legacy("t")).await, &names),
        json!([7, 42, 2, "t", null, {}])
    );
    assert_eq!(
        (world.positions(), world.stored_row("t").await),
        (vec![1], Value::Null)
    );

    assert!(engine.rebuild(&row_id("t"), ample()).await.unwrap());
    assert_eq!(
        pick(&world.stored(legacy("t")).await, &names),
        json!([7, 43, 2, "t", null, {}])
    );
    let stored = Rows::new(projection, world.views.clone())
        .get("t")
        .await
        .unwrap()
        .unwrap();
    assert_eq!((stored.row.total, stored.revision), (7, 43));
}

#[tokio::test]
async fn a_second_stream_overflows_into_the_map() {
    let (world, projection) = adopted(SecondStream::Overflow).await;
    let engine = world.engine(projection);
    world.append("t", &[rang("t", 1), rang("t", 2)]).await;
    for _ in 0..2 {
        deliver(&engine, &[event("second", 1, &rang("t", 10))]).await;
    }
    let item = world.stored(legacy("t")).await;
    assert_eq!(
        pick(&item, &["total", "seen", "owner", "_checkpoints"]),
        json!([13, 1, "t", {"second": 1}])
    );
}

#[tokio::test]
async fn or_it_is_refused_by_name() {
    let (world, projection) = adopted(SecondStream::Refuse).await;
    world.append("t", &[rang("t", 1), rang("t", 2)]).await;
    let report = deliver(
        &world.engine(projection),
        &[event("second", 1, &rang("t", 10))],
    )
    .await;
    let reason =
        r#"row "t" belongs to stream "t" (attribute "owner"), so stream "second" is refused"#;
    assert_eq!(report.parked[0].reason, reason);
    assert_eq!(world.stored(legacy("t")).await["total"], 3);
}

#[tokio::test]
async fn a_new_row_belongs_to_the_first_stream_that_addresses_it() {
    let (world, projection) = adopted(SecondStream::Refuse).await;
    deliver(
        &world.engine(projection),
        &[event("first", 1, &rang("new", 10))],
    )
    .await;
    assert_eq!(
        pick(
            &world.stored(legacy("new")).await,
            &["version", "seen", "owner"]
        ),
        json!([1, 0, "first"])
    );
}

#[tokio::test]
async fn an_adopted_key_can_have_any_name_and_no_sort_key() {
    let world = World::memory();
    let adoption = Adoption::new(|row| Key::new("id", row.len() as i64)).table("legacy");
    let projection = world
        .bug
        .quiet(foldstream_projection::Placement::PerStream)
        .adopt(adoption);
    deliver(
        &world.engine(projection),
        &[event("t", 1, &rang("four", 10))],
    )
    .await;
    let item = world
        .stored(Key::new("id", 4).in_table(Some("legacy".into())))
        .await;
    assert_eq!(
        pick(&item, &["id", "total", "_revision"]),
        json!([4, 10, 1])
    );
}

#[tokio::test]
async fn a_checkpoint_that_names_no_stream_goes_to_the_first_that_arrives() {
    let (world, projection) = adopted(SecondStream::Refuse).await;
    let events = world
        .append("till-7", &[1, 2, 4].map(|n| ringing("t", n, 1)))
        .await;
    deliver(&world.engine(projection), &events).await;
    let item = world.stored(legacy("t")).await;
    assert_eq!(
        pick(&item, &["total", "seen", "owner"]),
        json!([7, 2, "till-7"])
    );
    assert_eq!(world.positions(), [1]);
}

#[tokio::test]
async fn a_stream_that_is_too_short_for_it_parks_until_the_row_names_its_own() {
    let (world, projection) = adopted(SecondStream::Overflow).await;
    let engine = world.engine(projection);
    let report = deliver(&engine, &world.append("short", &[rang("t", 10)]).await).await;
    assert!(
        report.parked[0]
            .reason
            .contains("set the row's stream attribute")
    );
    world.tamper(legacy("t"), "owner", json!("till-7")).await;
    world.wait(HOUR);
    assert!(engine.sweep(ample()).await.errors.is_empty());
    assert_eq!(world.stored(legacy("t")).await["total"], 13);
}

#[tokio::test]
async fn a_declared_checkpoint_map_and_tombstone_are_not_taken_for_a_fresh_row() {
    let world = World::dynamo().await;
    world.create_table("legacy").await;
    world
        .store(
            legacy("kept"),
            json!({"total": 3, "last": 2, "positions": {"a": 1}}),
        )
        .await;
    world
        .store(
            legacy("gone"),
            json!({"deleted": true, "positions": {"b": 1}}),
        )
        .await;
    let adoption = Adoption::new(legacy)
        .checkpoint_map("positions", -1)
        .tombstone("deleted", AttributeValue::Bool(true));
    let projection = world
        .bug
        .loud(foldstream_projection::Placement::InRow)
        .adopt(adoption);
    let (engine, rows) = (
        world.engine(projection.clone()),
        Rows::new(projection, world.views.clone()),
    );
    deliver(
        &engine,
        &world
            .append("a", &[1, 2, 4].map(|n| ringing("kept", n, 1)))
            .await,
    )
    .await;
    deliver(
        &engine,
        &world
            .append("b", &[ringing("gone", 1, 1), closed("gone")])
            .await,
    )
    .await;
    let names = ["total", "positions", "deleted", "_checkpoints"];
    assert_eq!(
        pick(&world.stored(legacy("kept")).await, &names),
        json!([7, {"a": 2}, null, null])
    );
    assert_eq!(
        (rows.get("gone").await.unwrap(), world.positions()),
        (None, vec![1])
    );

    deliver(&engine, &world.append("a", &[closed("kept")]).await).await;
    assert_eq!(
        pick(&world.stored(legacy("kept")).await, &names),
        json!([null, {"a": 3}, true, null])
    );
}
