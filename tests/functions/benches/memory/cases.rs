//! The shop's worst days. Each case fails unless the function also did its work.

use foldstream_local::{Fault, When};
use foldstream_log::Event;
use foldstream_projection::store::{Action, DynamoViews, Key, ViewStore, Write};
use serde_json::{Value, json};

use crate::Function;
use crate::payloads::*;
use crate::world::{DESTINATIONS, EFFECTS, FIFO_TOPIC, World};

const LARGE: usize = 380_000;

fn is_acknowledged(response: &Value) -> bool {
    response["batchItemFailures"] == json!([])
}

fn is_swept(response: &Value) -> bool {
    response["outOfTime"] == false
}

fn is_backfilled(response: &Value) -> bool {
    response["done"] == true && response["failed"] == 0
}

fn key(partition: String, sort: &str) -> Key {
    Key::new("pk", partition).sort("sk", sort)
}

fn views(world: &World) -> DynamoViews {
    DynamoViews::new(world.services.dynamodb(), "views")
}

async fn put(world: &World, key: Key, item: Value) {
    let write = Write::new(key, Action::Put(serde_dynamo::to_item(item).unwrap()));
    views(world).write(write).await.unwrap();
}

async fn row(world: &World, projection: &str, row: &str) -> Value {
    let keys = [key(format!("row#{projection}#1#{row}"), "row")];
    let item = views(world).get(&keys).await.unwrap().remove(0);
    serde_dynamo::from_item(item.expect("the row exists")).unwrap()
}

/// An item that costs 300 cents, in a payload of about this size.
fn padded(order: &str, sequence: i64, bytes: usize) -> Event {
    let payload = json!({"sku": "mug", "quantity": 2, "unitCents": 150, "note": "x".repeat(bytes)});
    event(order, sequence, "order:item-added", payload)
}

/// The embedded database takes longer to put 16 MB of short strings together than a function waits.
/// So batch reads of these rows are answered in parts, as DynamoDB may, of `rows` each.
fn answer_in_parts(world: &World, rows: usize) {
    for count in rows + 1..=100 {
        let reads = When::operation("BatchGetItem")
            .always()
            .matching(move |request| {
                let keys = &request.body["RequestItems"]["views"]["Keys"];
                let first = keys[0]["pk"]["S"].as_str().unwrap_or_default();
                first.starts_with("row#open-orders#")
                    && keys[0]["sk"]["S"] == "row"
                    && keys.as_array().is_some_and(|it| it.len() == count)
            });
        world
            .services
            .inject(reads, Fault::Unprocessed(count - rows));
    }
}

/// The shorter a row's strings, the more it takes decoded.
pub async fn large_rows(count: usize, sku: &str) {
    let world = World::new().await;
    // Each string is `{"S":""},` longer in a reply. A part has about 6 MB, which is still turned down.
    answer_in_parts(
        &world,
        6_000_000 / (LARGE / (sku.len() + 1) * (sku.len() + 9)),
    );
    let orders: Vec<_> = (0..count).map(|n| format!("order-{n}")).collect();
    for order in &orders {
        world
            .store(&[placed(order), item(order, 2, sku), item(order, 3, sku)])
            .await;
        let stored = json!({
            "_key": order, "_revision": 1, "_checkpoints": {order: 1},
            "orderId": order, "customerId": "c-1", "totalCents": 0, "skus": vec![sku; LARGE / (sku.len() + 1)],
        });
        put(
            &world,
            key(format!("row#open-orders#1#{order}"), "row"),
            stored,
        )
        .await;
    }
    let case = format!(
        "one event for each of {count} rows of 380 KB of {}-byte strings",
        sku.len()
    );
    let events: Vec<_> = orders.iter().map(|order| item(order, 2, sku)).collect();
    let mut projector = Function::start("projector", &world).await;
    projector
        .invoke_until(&stream_batch(&events), is_acknowledged)
        .await;
    assert_eq!(
        row(&world, "open-orders", &orders[count - 1]).await["totalCents"],
        300
    );
    projector.report(&case);

    let mut backfill = Function::start("backfill", &world).await;
    backfill
        .invoke_until(r#"{"projection":"open-orders","segment":0}"#, is_backfilled)
        .await;
    assert_eq!(
        row(&world, "open-orders", &orders[count - 1]).await["totalCents"],
        600
    );
    backfill.report(&case);
}

pub async fn long_backlogs() {
    let world = World::new().await;
    for order in (0..32).map(|n| format!("order-{n}")) {
        for commit in Vec::from_iter((1..=6_000).map(|n| item(&order, n, "mug"))).chunks(96) {
            world.store(commit).await;
        }
        let note = json!({
            "_projection": "order-balance", "_version": 1, "_stream": order, "_from": 1, "_through": 6_000,
            "_reason": "a bug", "_retries": 0, "_revision": "r", "_sweep": "notes#0", "_due": 0,
        });
        put(
            &world,
            key(format!("stream#order-balance#1#{order}"), "note"),
            note,
        )
        .await;
    }
    let mut outbox = Function::start("outbox", &world).await;
    outbox.invoke_until("{}", is_swept).await;
    assert!(world.items_with("_from").await.is_empty());
    assert_eq!(
        row(&world, "order-balance", "order-31").await["dueCents"],
        1_800_000
    );
    outbox.report("32 parked streams heal, with 6,000 small events behind each");
}

pub async fn large_effects() {
    let world = World::new().await;
    for order in (0..100).map(|n| format!("order-{n}")) {
        let key = |sort: &str| key(format!("row#open-orders#1#{order}"), sort);
        for position in 1..=3 {
            let effect = json!({
                "_id": format!("{order}-{position}"), "_position": position, "_event": "e",
                "_destination": foldstream_shop::EFFECTS, "_body": json!("x".repeat(LARGE)).to_string(),
            });
            put(&world, key(&format!("effect#{position:019}")), effect).await;
        }
        let head = json!({
            "_projection": "open-orders", "_version": 1, "_key": order, "_last": 3, "_sent": 0,
            "_sweep": "effects#0", "_due": 0,
        });
        put(&world, key("outbox"), head).await;
    }
    let mut outbox = Function::start("outbox", &world).await;
    outbox.invoke_until("{}", is_swept).await;
    assert_eq!(world.services.accepted(EFFECTS).len(), 300);
    outbox.report("100 rows, with three effects of 380 KB each");
}

pub async fn large_gaps() {
    let world = World::publishing_to(&DESTINATIONS[..2]).await;
    let mut newest = Vec::new();
    for order in (0..130).map(|n| format!("order-{n}")) {
        let mut events: Vec<_> = (1..=5).map(|n| padded(&order, n, 180_000)).collect();
        events.push(padded(&order, 6, 33_000));
        world.store(&events).await;
        newest.extend(events.pop());
    }
    let case = "a batch of 130 streams and 4 to 6 MB, each behind a gap of 900 KB";
    let (from_stream, from_queue) = (stream_batch(&newest), batch(newest.iter().map(queued)));
    let mut functions = Vec::new();
    for (name, payload) in [
        ("publisher", &from_stream),
        ("projector", &from_stream),
        ("subscriber", &from_queue),
    ] {
        let mut function = Function::start(name, &world).await;
        function.invoke_until(payload, is_acknowledged).await;
        functions.push(function);
    }
    assert_eq!(world.services.accepted(FIFO_TOPIC).len(), 780);
    assert_eq!(
        row(&world, "order-balance", "order-129").await["dueCents"],
        1_800
    );
    assert_eq!(
        row(&world, "product-sales", "mug").await["unitsSold"],
        1_560
    );
    functions
        .into_iter()
        .for_each(|function| function.report(case));

    let mut backfill = Function::start("backfill", &world).await;
    let has_read_all = |response: &Value| is_backfilled(response) && response["events"] == 780;
    backfill
        .invoke_until(
            r#"{"projection":"order-balance","segment":0}"#,
            has_read_all,
        )
        .await;
    backfill.report("130 streams of 900 KB");
}

pub async fn first_setup() {
    let world = World::uninitialized().await;
    let mut setup = Function::start("setup", &world).await;
    setup
        .api
        .enqueue(setup.api.resource_request("Create").to_string());
    assert_eq!(setup.api.expect("/answer").await["Status"], "SUCCESS");
    setup.report("a new stack");
}
