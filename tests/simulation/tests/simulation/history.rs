//! The events of a run, and what they must come to: a plain refold that shares no code with the engine.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldstream_log::{Event, Metadata, Sequence};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::application::{FAILS, PANICS, TRAILS};
use crate::sinks::TOO_LARGE;
use crate::world::{World, one_in};

pub struct History {
    /// In the order of writing.
    pub commits: Vec<Vec<Event>>,
    pub live_from: Option<Timestamp>,
    /// Whether the last commit is what a bad deploy leaves: many streams with an event that does not decode.
    pub has_flood: bool,
    /// Whether all streams of an entity type share a FIFO group.
    pub groups_by_type: bool,
}

/// A projection's name and a row's key.
pub type RowName = (&'static str, String);

#[derive(Default)]
pub struct Refold {
    pub rows: BTreeMap<RowName, Value>,
    /// For each row and stream: each effect's cause and body, in order.
    pub effects: BTreeMap<(RowName, String), Vec<(String, Value)>>,
}

fn next_event(orders: usize, is_first: bool) -> (&'static str, Value) {
    let item = |cents: i64| {
        // Now and then enough effects that two such events do not fit one transaction.
        let quantity = if one_in(60) { 25 } else { fastrand::i64(1..=2) };
        (
            "order:item-added",
            json!({"sku": format!("sku-{}", fastrand::usize(..=orders)), "quantity": quantity, "unitCents": cents}),
        )
    };
    match fastrand::u8(..40) {
        0..=35 if is_first => ("order:placed", json!({"customerId": "c#1"})),
        0..=3 => ("order:placed", json!({"customerId": "c#2"})),
        4..=6 => ("order:shipped", json!({"carrier": "post"})),
        7..=8 => ("order:cancelled", json!({})),
        9..=10 => ("order:noted", json!({})),
        11 => ("order:item-added", json!({"sku": 7})),
        12..=14 => item(FAILS),
        15 => item(PANICS),
        16 => item(TOO_LARGE),
        _ => item(fastrand::i64(100..200)),
    }
}

impl History {
    pub fn generate() -> Self {
        let orders = fastrand::usize(1..=3);
        let mut heads = BTreeMap::<String, i64>::new();
        let mut commits = Vec::new();
        for commit in 0..fastrand::u64(3..=14) {
            let (entity_type, stream) = match fastrand::u8(..10) {
                0 => ("payment", format!("payment-{}", fastrand::u8(..2))),
                1 => ("parcel", "parcel-0".to_owned()),
                _ => ("order", format!("order#{}", fastrand::usize(..orders))),
            };
            // Writers' clocks differ, so timestamps need not rise with the sequence.
            let time = World::EPOCH + Duration::from_secs(commit + fastrand::u64(..3));
            let events = (0..fastrand::u8(1..=3)).map(|_| {
                let head = heads.entry(stream.clone()).or_default();
                let (event_type, payload) = match entity_type {
                    "payment" => ("payment:captured", json!({"orderId": format!("order#{}", fastrand::usize(..orders)), "amountCents": fastrand::i64(1..999)})),
                    "parcel" => ("parcel:scanned", json!({"place": format!("place-{head}")})),
                    _ => next_event(orders, *head == 0),
                };
                *head += 1;
                let mut event = Event::new(stream.as_str(), Sequence::new(*head), entity_type, event_type, payload.to_string());
                event.metadata = Metadata::stamped(time, format!("commit-{commit}"));
                event
            });
            commits.push(events.collect());
        }
        let live_from = one_in(4).then(|| World::EPOCH + Duration::from_secs(fastrand::u64(..8)));
        let has_flood = one_in(100);
        if has_flood {
            let event = |n| {
                Event::new(
                    format!("flood-{n}"),
                    Sequence::new(1),
                    "order",
                    "order:item-added",
                    r#"{"sku":7}"#,
                )
            };
            commits.push((0..150).map(event).collect());
        }
        Self {
            commits,
            live_from,
            has_flood,
            groups_by_type: one_in(3),
        }
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.commits.iter().flatten()
    }

    pub fn streams(&self) -> BTreeSet<&str> {
        self.events()
            .map(|event| event.entity_id.as_str())
            .collect()
    }

    /// The events of a stream that a FIFO destination must get, in order.
    pub fn published(&self, stream: &str) -> Vec<&Event> {
        self.events()
            .filter(|event| event.entity_id.as_str() == stream)
            .skip_while(|event| event.time() < self.live_from)
            .collect()
    }

    /// Folds the events that `wanted` picks. One that does not decode is taken as skipped.
    pub fn refold(&self, wanted: impl Fn(&Event) -> bool) -> Refold {
        let mut refold = Refold::default();
        for event in self
            .events()
            .filter(|event| wanted(event) && !is_undecodable(event))
        {
            refold.apply(event, event.time() >= self.live_from);
        }
        refold
    }
}

fn payload(event: &Event) -> Value {
    serde_json::from_slice(&event.payload).unwrap()
}

pub fn is_undecodable(event: &Event) -> bool {
    payload(event)["sku"].is_number()
}

/// Whether any consumer may be held up by it.
pub fn is_poison(event: &Event) -> bool {
    is_undecodable(event)
        || [FAILS, PANICS, TOO_LARGE]
            .map(Value::from)
            .contains(&payload(event)["unitCents"])
}

fn add(field: &mut Value, amount: i64) {
    *field = (field.as_i64().unwrap_or(0) + amount).into();
}

impl Refold {
    fn apply(&mut self, event: &Event, live: bool) {
        let (stream, data) = (event.entity_id.to_string(), payload(event));
        let number = |name: &str| data[name].as_i64().unwrap();
        let text = |name: &str| data[name].as_str().unwrap().to_owned();
        let mut effect = |row: &RowName, body: Value| {
            if live {
                self.effects
                    .entry((row.clone(), stream.clone()))
                    .or_default()
                    .push((event.id.clone(), body));
            }
        };
        let open = ("open-orders", stream.clone());
        let rows = &mut self.rows;
        let new_balance = |order: &str| json!({"orderId": order, "dueCents": 0, "paidCents": 0});
        let balance = ("order-balance", stream.clone());
        if event.entity_type == "order" && event.event_type != "order:noted" {
            rows.entry(balance.clone()).or_insert(new_balance(&stream));
        }
        match event.event_type.as_str() {
            "order:placed" => {
                rows.entry(open).or_insert(json!({"orderId": stream, "customerId": data["customerId"], "skus": [], "totalCents": 0}));
            }
            "order:item-added" => {
                let (sku, quantity) = (text("sku"), number("quantity"));
                if let Some(order) = rows.get_mut(&open) {
                    order["skus"]
                        .as_array_mut()
                        .unwrap()
                        .push(data["sku"].clone());
                    add(&mut order["totalCents"], quantity * number("unitCents"));
                    effect(
                        &open,
                        json!({"kind": "reserve-stock", "orderId": stream, "sku": sku, "quantity": quantity}),
                    );
                }
                add(
                    &mut rows.get_mut(&balance).unwrap()["dueCents"],
                    quantity * number("unitCents"),
                );
                add(
                    &mut rows
                        .entry(("product-sales", sku.clone()))
                        .or_insert(json!({"sku": sku}))["unitsSold"],
                    quantity,
                );
                for row in TRAILS
                    .into_iter()
                    .flat_map(|name| [(name, sku.clone()), (name, "all".to_owned())])
                {
                    let seen = &mut rows.entry(row.clone()).or_insert(json!({"seen": {}}))["seen"]
                        [&stream];
                    *seen = seen
                        .as_array()
                        .into_iter()
                        .flatten()
                        .cloned()
                        .chain([event.sequence.get().into()])
                        .collect();
                    (0..quantity).for_each(|unit| effect(&row, json!(unit)));
                }
            }
            "order:shipped" if rows.remove(&open).is_some() => {
                effect(&open, json!({"kind": "notify-shipped", "orderId": stream}))
            }
            "order:cancelled" => {
                rows.remove(&open);
                rows.get_mut(&balance).unwrap()["dueCents"] = 0.into();
            }
            "payment:captured" => {
                let order = text("orderId");
                add(
                    &mut rows
                        .entry(("order-balance", order.clone()))
                        .or_insert(new_balance(&order))["paidCents"],
                    number("amountCents"),
                );
            }
            "parcel:scanned" => drop(rows.insert(
                ("parcel-position", stream.clone()),
                json!({"parcelId": stream, "place": data["place"]}),
            )),
            _ => {}
        }
    }
}
