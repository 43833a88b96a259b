//! Version 1 of the stored format. What a release stores must open in every later one, so the items
//! here may gain attributes but never lose or change one.

use std::sync::Arc;

use foldstream_log::Sequence;
use foldstream_messaging::SqsSink;
use foldstream_projection::Placement::{InRow, PerStream};
use foldstream_projection::store::Scan;
use foldstream_projection::{
    Answer, Engine, IndexKey, IndexQuery, Projection, RetryPolicy, Rows, Slot,
};
use serde_json::{Value, json};

use crate::till::{FAILS, Takings, closed, rang, ringing, row_id};
use crate::world::{HOUR, World, ample, deliver, key, note, patient, range};

const TIME: &str = "2030-01-01T00:00:00Z";
const FIFO: &str = "https://queue.example/1/events.fifo";

fn golden() -> Value {
    json!([
        {"pk": "row#sums#2#gone", "sk": "row", "_key": "gone", "_revision": 2, "_changed": TIME, "_removed": TIME, "_expires": 1_893_459_600},
        {"pk": "row#sums#2#r%23", "sk": "row", "_key": "r#", "_revision": 1, "_created": TIME, "_changed": TIME, "total": 5, "last": 5},
        {"pk": "row#takings#1#gone", "sk": "row", "_key": "gone", "_revision": 2, "_checkpoints": {"t": 3}, "_changed": TIME, "_removed": TIME},
        {"pk": "row#takings#1#r%23", "sk": "effect#0000000000000000002", "_id": "f20521429fbde37a88deaa061d04aef9", "_position": 2, "_event": "t:1",
            "_destination": "out", "_body": "{\"amount\":5}", "_stored": TIME, "_traceparent": "00-ab-cd-01"},
        {"pk": "row#takings#1#r%23", "sk": "outbox", "_projection": "takings", "_version": 1, "_key": "r#", "_last": 2, "_sent": 1, "_retired": 0,
            "_attempts": 1, "_reason": "no", "_sweep": "effects#15", "_due": i64::MAX},
        {"pk": "row#takings#1#r%23", "sk": "row", "_key": "r#", "_revision": 2, "_checkpoints": {"t": 4}, "_created": TIME, "_changed": TIME,
            "_index1pk": "takings#1#by-last#last%235", "_index1sk": "#a#b", "total": 5, "last": 5},
        {"pk": "stream#sums#2#t", "sk": "checkpoint", "_stream": "t", "_sequence": 3},
        {"pk": "stream#takings#1#t", "sk": "note", "_projection": "takings", "_version": 1, "_stream": "t", "_from": 5, "_through": 5,
            "_reason": "row \"r#\", event type \"till:rang\": evolving: the till jammed", "_retries": 2, "_since": TIME,
            "_revision": "any text", "_sweep": "notes#0", "_due": i64::MAX},
        {"pk": "stream#takings#1#t", "sk": "skips", "_stream": "t", "_revision": 1, "_skips": {"4": {"from": 4, "through": 4, "at": TIME}}},
    ])
}

/// The same items as this release writes them.
fn golden_with_additions() -> Value {
    let mark = |sequence: i64| json!([sequence, 1_893_456_000, "00000000000000000000000001"]);
    let mut items = golden();
    (items[1]["_kept"], items[5]["_kept"]) = (json!([]), json!([]));
    (items[2]["_marks"], items[5]["_marks"]) = (json!({"t": [mark(3)]}), json!({"t": [mark(4)]}));
    (items[6]["_marks"], items[8]["_skips"]["4"]["mark"]) = (json!([mark(3)]), mark(4));
    let mut second = items.as_array_mut().unwrap().remove(3);
    second
        .as_object_mut()
        .unwrap()
        .retain(|name, _| name.starts_with('_'));
    let mut first = second.clone();
    (first["_id"], first["_position"]) = (json!("f6839fa15786ca13044df4825621ee59"), json!(1));
    items[3]["_held"] = json!({"1": first, "2": second});
    items
}

fn golden_catalog() -> Value {
    let all = json!([{"since": null, "until": null}]);
    json!({
        "pk": "catalog", "sk": "catalog", "_revision": 2, "found": [], "unscanned": false,
        "applications": [{"name": null, "builds": ["334c83e0875f90c7"], "bySetup": false, "versions": [{
            "name": "takings", "version": 1, "state": "live", "retired": null, "fromQueue": false,
            "layout": {"adopted": null, "perStream": false}, "fields": ["last", "total"], "indexes": {"by-last": "index1"},
            "sources": {"till": {"folded": ["till:closed", "till:rang"], "passedOver": [], "overflowed": false}},
            "erased": [], "unfilled": {}, "declared": all, "holds": all, "spent": [], "used": true, "waived": false,
        }]}],
    })
}

fn indexed(world: &World) -> Projection<Takings> {
    world.bug.loud(InRow).index("by-last", Slot::First, |row| {
        Some(IndexKey::new(format!("last#{}", row.last), "a#b"))
    })
}

fn sums(world: &World) -> Projection<Takings> {
    let silent = foldstream_projection::EffectWindow::since(world.now() + HOUR);
    Projection::new("sums", 2)
        .placement(PerStream)
        .source(world.bug.source())
        .effects("out", silent)
        .expire_tombstones(HOUR)
}

async fn history(world: &World) -> Vec<foldstream_log::Event> {
    let history = [
        ringing("r#", 5, 2),
        rang("gone", 1),
        closed("gone"),
        rang("r#", FAILS),
        rang("r#", FAILS),
    ];
    let mut events = world.append("t", &history).await;
    events[0].metadata.trace = Some([("traceparent".into(), "00-ab-cd-01".into())].into());
    events
}

/// The table without its catalog, and with a note's random revision made constant.
async fn table(world: &World) -> Value {
    let items = world.views.scan(Scan::new(100)).await.unwrap().items;
    let mut items: Vec<Value> = serde_dynamo::from_items(items).unwrap();
    items.retain(|item| item["pk"] != "catalog");
    for note in items
        .iter_mut()
        .filter(|item| item["_revision"].is_string())
    {
        note["_revision"] = json!("any text");
    }
    items.into()
}

async fn load(world: &World, items: Value) {
    for item in items.as_array().unwrap() {
        world
            .store(
                key(item["pk"].as_str().unwrap(), item["sk"].as_str().unwrap()),
                item.clone(),
            )
            .await;
    }
}

fn without_retries() -> foldstream_projection::Settings {
    let mut settings = patient();
    settings.notes = RetryPolicy::new(1, HOUR, HOUR);
    settings
}

#[tokio::test]
async fn a_projections_items_are_written_in_the_frozen_form() {
    let world = World::memory();
    let events = history(&world).await;
    let only_first = world.answering(|effect| {
        if effect.position == 1 {
            Answer::Done
        } else {
            Answer::Never("no".into())
        }
    });
    let application = world
        .application()
        .with_settings(without_retries())
        .destination("out", only_first);
    let engine = world.build(application.projector(indexed(&world)));
    deliver(&engine, &events).await;
    engine
        .skip(&note(&engine, "t").await.unwrap(), ample())
        .await
        .unwrap();
    assert_eq!(
        world.stored(key("catalog", "catalog")).await,
        golden_catalog()
    );
    deliver(
        &world.build(
            world
                .application()
                .projector(sums(&world))
                .share_views_table("other"),
        ),
        &events[..3],
    )
    .await;
    assert_eq!(table(&world).await, golden_with_additions());
    assert_eq!(world.sent()[0].id, "f6839fa15786ca13044df4825621ee59");
}

#[tokio::test]
async fn a_projections_items_are_read_from_the_frozen_form() {
    let world = World::dynamo().await;
    let events = history(&world).await;
    load(&world, golden()).await;
    let rows = Rows::new(indexed(&world), world.views.clone());
    let found = rows
        .query(IndexQuery::new("by-last", "last#5").prefix("a#"))
        .await
        .unwrap()
        .rows;
    assert_eq!(
        (found[0].key.as_str(), found[0].row.total, found[0].created),
        ("r#", 5, Some(world.now()))
    );
    assert_eq!(rows.get("gone").await.unwrap(), None);

    let engine = world.build(
        world
            .application()
            .projector(indexed(&world))
            .projector(sums(&world)),
    );
    assert_eq!(deliver(&engine, &events[..3]).await.counts.folded, 0);
    engine
        .retry_effect(&engine.pending(&row_id("r#")).await.unwrap().unwrap())
        .await
        .unwrap();
    assert_eq!(engine.sweep(ample()).await.counts.effects_sent, 1);
    let effect = world.sent().remove(0);
    assert_eq!(
        (effect.id.as_str(), effect.traceparent.as_deref()),
        ("f20521429fbde37a88deaa061d04aef9", Some("00-ab-cd-01"))
    );

    let parked = note(&engine, "t").await.unwrap();
    assert_eq!((range(&parked), parked.due()), ((5, 5), None));
    world.bug.fix();
    assert_eq!(engine.retry(&parked, ample()).await.unwrap(), None);
    assert!(engine.rebuild(&row_id("r#"), ample()).await.unwrap());
    assert_eq!(
        world.total(InRow, "r#").await,
        Some(5 + FAILS),
        "the fourth event stays skipped"
    );
    assert_eq!(
        Rows::new(sums(&world), world.views.clone())
            .get("r#")
            .await
            .unwrap()
            .unwrap()
            .row
            .total,
        5
    );
}

/// A publisher for which all is history, so that it sends nothing and its queue need not exist.
fn publisher(world: &World) -> Engine {
    let sink = Arc::new(SqsSink::new(world.services.sqs(), FIFO));
    let application = world.application().with_settings(without_retries());
    world
        .builder(application)
        .ordered(sink, "shop")
        .live_from(Some(world.now() + HOUR))
        .build()
        .unwrap()
}

#[tokio::test]
async fn the_publishers_items_are_written_in_and_read_from_the_frozen_form() {
    let partition = format!("publish#{FIFO}#t");
    let world = World::memory();
    let events = history(&world).await;
    world
        .memory_log
        .corrupt_event(&"t".into(), Sequence::new(2));
    let reason = publisher(&world)
        .publish(events[2..3].to_vec(), ample())
        .await
        .parked
        .remove(0)
        .reason;
    let golden = json!([
        {"pk": partition, "sk": "checkpoint", "_stream": "t", "_sequence": 1, "_waiting": true},
        {"pk": partition, "sk": "note", "_destination": FIFO, "_stream": "t", "_from": 2, "_through": 3, "_reason": reason,
            "_retries": 0, "_since": TIME, "_revision": "any text", "_sweep": "notes#13", "_due": i64::MAX},
    ]);
    let marks = |sequence: i64| json!([[sequence, 1_893_456_000, "00000000000000000000000001"]]);
    let mut written = golden.clone();
    written[0]["_marks"] = marks(1);
    assert_eq!(table(&world).await, written);

    let world = World::memory();
    history(&world).await;
    load(&world, golden).await;
    let engine = publisher(&world);
    let notes: Vec<_> = futures::TryStreamExt::try_collect(engine.notes())
        .await
        .unwrap();
    assert_eq!(engine.retry(&notes[0], ample()).await.unwrap(), None);
    let checkpoint = json!({"pk": partition, "sk": "checkpoint", "_stream": "t", "_sequence": 3, "_waiting": true, "_marks": marks(3)});
    assert_eq!(table(&world).await, json!([checkpoint]));
}

#[tokio::test]
async fn the_catalog_is_read_from_the_frozen_form_and_keeps_what_a_later_release_adds() {
    let (world, mut catalog) = (World::dynamo().await, golden_catalog());
    catalog["later"] = json!(1);
    catalog["applications"][0]["versions"][0]["later"] = json!({"a": [true]});
    world
        .store(key("catalog", "catalog"), catalog.clone())
        .await;
    let plan = world
        .engine(indexed(&world))
        .deploy(foldstream_projection::Deploy::Forward)
        .await
        .unwrap();
    assert_eq!((plan.is_deployed, plan.differences), (true, vec![]));
    (catalog["_revision"], catalog["applications"][0]["bySetup"]) = (json!(3), json!(true));
    assert_eq!(world.stored(key("catalog", "catalog")).await, catalog);
}
