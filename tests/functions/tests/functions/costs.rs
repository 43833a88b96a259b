//! The capacity units in `docs/costs.md`, as the embedded DynamoDB reports them for our requests.

use std::sync::{Arc, Mutex};

use aws_smithy_http_client::Connector;
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn},
    orchestrator::HttpRequest,
};
use aws_smithy_types::{body::SdkBody, byte_stream::ByteStream};
use foldstream_lambda::{Backfill, Config, Outbox, Projector, Publisher, Wiring};
use foldstream_log::{Commit, Event};
use foldstream_projection::{Application, Destination, Feed};
use foldstream_shop as shop;
use serde_json::{Value, json};

use crate::{payloads::*, world::*};

/// The streams of a batch, and the events of each: the table's three columns.
const SHAPES: [(usize, i64); 3] = [(1, 1), (10, 1), (1, 10)];

/// Asks for the consumed capacity of every DynamoDB call, and adds up the reads and the writes.
#[derive(Clone, Debug)]
struct Till {
    connector: Arc<Connector>,
    units: Arc<Mutex<[f64; 2]>>,
}

impl HttpConnector for Till {
    fn call(&self, mut request: HttpRequest) -> HttpConnectorFuture {
        let target = request.headers().get("x-amz-target").unwrap_or_default();
        let Some(operation) = target.strip_prefix("DynamoDB_20120810.") else {
            return self.connector.call(request);
        };
        let writes = !["GetItem", "BatchGetItem", "Query", "Scan"].contains(&operation);
        let mut body: Value = serde_json::from_slice(request.body().bytes().unwrap()).unwrap();
        body["ReturnConsumedCapacity"] = "TOTAL".into();
        let body = body.to_string();
        request
            .headers_mut()
            .insert("content-length", body.len().to_string());
        *request.body_mut() = body.into();

        let (reply, units) = (self.connector.call(request), self.units.clone());
        HttpConnectorFuture::new(async move {
            let mut reply = reply.await?;
            let bytes = ByteStream::new(reply.take_body())
                .collect()
                .await
                .unwrap()
                .into_bytes();
            let body: Value = serde_json::from_slice(&bytes).unwrap();
            let tables = match &body["ConsumedCapacity"] {
                Value::Array(tables) => tables.as_slice(),
                table => std::slice::from_ref(table),
            };
            let used = tables.iter().map(|table| table["CapacityUnits"].as_f64());
            units.lock().unwrap()[usize::from(writes)] += used.sum::<Option<f64>>().expect("units");
            *reply.body_mut() = SdkBody::from(bytes);
            Ok(reply)
        })
    }
}

impl Till {
    fn on(world: &World) -> (Self, Wiring) {
        let till = Self {
            connector: Arc::new(Connector::builder().build_http()),
            units: Arc::default(),
        };
        let shared = SharedHttpConnector::new(till.clone());
        let sdk = world.services.sdk_config().into_builder();
        let sdk = sdk
            .http_client(http_client_fn(move |_, _| shared.clone()))
            .build();
        (
            till,
            Wiring::new(Config::from_pairs(world.variables.clone()), sdk),
        )
    }

    /// The read and write units since the last look, for each of `events`.
    fn take(&self, events: usize) -> String {
        let units = std::mem::take(&mut *self.units.lock().unwrap());
        let [read, written] = units.map(|units| (units / events as f64 * 100.0).round() / 100.0);
        format!("{read} / {written}")
    }
}

fn only(work: &str) -> (Application, Feed) {
    let nothing =
        Application::new().destination(shop::EFFECTS, Destination::queue("EFFECTS_QUEUE_URL"));
    match work {
        "open-orders" => (nothing.projector(shop::open_orders()), Feed::Projector),
        "product-sales" => (nothing.subscriber(shop::product_sales()), Feed::Subscriber),
        _ => (nothing.projector(shop::order_balance()), Feed::Projector),
    }
}

/// What it costs to add items, each of another product, to orders that are already placed.
async fn cost(work: &str, (streams, each): (usize, i64)) -> String {
    let topic = if work == "FIFO" { 1..2 } else { 0..1 };
    let mut world = World::publishing_to(&DESTINATIONS[topic]).await;
    world.set("EVENTS_EXCLUSIVE", (work == "exclusive").to_string());
    let (till, wiring) = Till::on(&world);
    let log = wiring.log().await.unwrap();
    let (application, feed) = only(work);
    let publisher = Publisher::new(application.clone(), &wiring).await.unwrap();
    let projector = Projector::new(application.clone(), feed, &wiring)
        .await
        .unwrap();

    let orders: Vec<_> = (0..streams)
        .map(|number| format!("order-{number}"))
        .collect();
    let items = |order: &String| {
        (2..2 + each)
            .map(|at| item(order, at, &format!("{order}-{at}")))
            .collect()
    };
    let mut first: Vec<Vec<Event>> = orders.iter().map(|order| vec![placed(order)]).collect();
    // A version's very first effect is also recorded in the catalog.
    first.extend(
        (work == "open-orders").then(|| vec![placed("earlier"), item("earlier", 2, "mug")]),
    );
    let mut cost = String::new();
    for commits in [first, orders.iter().map(items).collect()] {
        for events in &commits {
            let commit = Commit::new(&events[0].entity_id, events.clone());
            log.commit(&commit.into()).await.unwrap();
        }
        let events = commits.concat();
        cost = till.take(events.len());
        let payload = stream_batch(&events);
        let response = match work {
            "append" | "exclusive" | "backfill" => continue,
            "standard" | "FIFO" => publisher.handle(&payload, deadline()).await,
            _ => projector.handle(&payload, deadline()).await,
        };
        assert_eq!(failures(response), NONE);
        cost = till.take(events.len());
    }
    if work == "backfill" {
        let backfill = Backfill::new(application, &wiring).await.unwrap();
        let request = json!({"projection": "order-balance", "segment": 0}).to_string();
        let progress = backfill.handle(&request, deadline()).await.unwrap();
        cost = till.take(progress["events"].as_u64().unwrap() as usize);
    }
    cost
}

fn assert_documented(lines: &[String]) {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/costs.md");
    let page = std::fs::read_to_string(page).unwrap();
    let documented = lines.iter().all(|line| page.contains(line));
    assert!(
        documented,
        "docs/costs.md should say:\n{}",
        lines.join("\n")
    );
}

#[tokio::test]
async fn the_manual_gives_the_capacity_units_of_an_event() {
    let mut lines = Vec::new();
    for (work, label) in [
        ("append", "Appending, one commit for each stream"),
        ("exclusive", "The same, on an exclusive log"),
        ("standard", "Publishing to standard destinations"),
        ("FIFO", "Publishing to a FIFO destination"),
        ("order-balance", "`order-balance`: checkpoints in the row"),
        (
            "product-sales",
            "`product-sales`: checkpoints per stream, each event to another row",
        ),
        (
            "open-orders",
            "`open-orders`: in the row, an index, an effect for each event, sent",
        ),
    ] {
        let mut line = format!("| {label} |");
        for shape in SHAPES {
            line += &format!(" {} |", cost(work, shape).await);
        }
        lines.push(line);
    }
    let backfill = cost("backfill", (20, 9)).await;
    lines.push(format!(
        "| Backfilling `order-balance` from 20 streams of 10 events, for each event | {backfill} |"
    ));

    let world = World::new().await;
    let (till, wiring) = Till::on(&world);
    for (wiring, label) in [(wiring.clone(), "off"), (wiring.with_metrics(|_| {}), "on")] {
        let outbox = Outbox::new(shop::application(), &wiring).await.unwrap();
        outbox.handle("{}", deadline()).await.unwrap();
        lines.push(format!(
            "| A sweep that finds nothing, with metrics {label} | {} |",
            till.take(1)
        ));
    }
    assert_documented(&lines);
}
