//! The shop's projections, tested as a user of the test kit would.

use foldstream_log::NewEvent;
use foldstream_projection::testing::{Events, Given, Scenario};
use foldstream_projection::{Change, EffectWindow, Projection, Source};
use foldstream_shop::*;
use serde::{Deserialize, Serialize};

fn placed() -> OrderEvent {
    OrderEvent::Placed {
        customer_id: "c-1".into(),
    }
}

fn item(sku: &str, quantity: i64, unit_cents: i64) -> OrderEvent {
    OrderEvent::ItemAdded {
        sku: sku.into(),
        quantity,
        unit_cents,
    }
}

fn shipped() -> OrderEvent {
    OrderEvent::Shipped {
        carrier: "post".into(),
    }
}

fn payment(stream: &str, order: &str, amount_cents: i64) -> Events {
    Events::of(
        stream,
        &[PaymentEvent::Captured {
            order_id: order.into(),
            amount_cents,
        }],
    )
}

fn scans(places: &[&str]) -> Events {
    Events::of(
        "parcel-1",
        &places
            .iter()
            .map(|place| ParcelEvent::Scanned {
                place: (*place).into(),
            })
            .collect::<Vec<_>>(),
    )
}

fn open_order() -> Scenario<OpenOrder> {
    Scenario::new(open_orders()).given(Events::of("o-1", &[placed(), item("tea", 2, 300)]))
}

#[test]
fn an_item_is_added_to_its_order_and_reserved() {
    let row = OpenOrder {
        order_id: "o-1".into(),
        customer_id: "c-1".into(),
        skus: vec!["tea".into(), "mug".into()],
        total_cents: 1_500,
    };
    let reserve = OrderEffect::ReserveStock {
        order_id: "o-1".into(),
        sku: "mug".into(),
        quantity: 1,
    };
    open_order()
        .when(Events::of("o-1", &[item("mug", 1, 900)]))
        .then_row("o-1", &row)
        .then_effects(&[reserve]);
}

#[test]
fn shipping_removes_the_order_and_notifies_and_cancelling_only_removes_it() {
    let notify = OrderEffect::NotifyShipped {
        order_id: "o-1".into(),
    };
    open_order()
        .when(Events::of("o-1", &[shipped()]))
        .then_no_row("o-1")
        .then_effects(&[notify]);
    open_order()
        .when(Events::of("o-1", &[OrderEvent::Cancelled]))
        .then_no_row("o-1")
        .then_no_effects();
}

#[test]
fn placing_an_open_order_and_anything_else_on_an_absent_one_is_rejected() {
    open_order()
        .when(Events::of("o-1", &[placed()]))
        .then_rejected("o-1");
    open_order()
        .when(Events::of("o-2", &[item("tea", 1, 1), shipped()]))
        .then_rejected("o-2")
        .then_no_row("o-2")
        .then_no_effects();
}

#[test]
fn a_total_that_overflows_or_a_broken_payload_parks_the_order() {
    open_order()
        .when(Events::of("o-1", &[item("gold", i64::MAX, 2)]))
        .then_fails("does not fit");
    open_order()
        .when(Events::raw(
            "o-1",
            "order",
            NewEvent::new("order:item-added", "{}"),
        ))
        .then_fails("order:item-added");
}

#[test]
fn a_payment_may_come_before_its_order_and_cancelling_clears_what_is_due() {
    let balance = |due_cents| OrderBalance {
        order_id: "o-1".into(),
        due_cents,
        paid_cents: 250,
    };
    let paid = Scenario::new(order_balance()).given(payment("pay-1", "o-1", 250));
    paid.when(Events::of("o-1", &[placed(), item("tea", 2, 300)]))
        .then_row("o-1", &balance(600));
    paid.when(Events::of(
        "o-1",
        &[placed(), item("tea", 2, 300), OrderEvent::Cancelled],
    ))
    .then_row("o-1", &balance(0));
}

#[test]
fn a_parcel_is_where_it_was_last_scanned() {
    let position = ParcelPosition {
        parcel_id: "parcel-1".into(),
        place: "door".into(),
    };
    Scenario::new(parcel_position())
        .when(scans(&["depot", "van", "door"]))
        .then_row("parcel-1", &position);
}

#[test]
fn sales_add_up_across_orders() {
    let scenario =
        Scenario::new(product_sales()).given(Events::of("o-1", &[placed(), item("tea", 2, 300)]));
    scenario
        .when(Events::of("o-2", &[placed(), item("tea", 3, 300)]))
        .then_row(
            "tea",
            &ProductSales {
                sku: "tea".into(),
                units_sold: 5,
            },
        );
}

fn day() -> Events {
    Events::of(
        "o-1",
        &[
            placed(),
            item("tea", 2, 300),
            item("mug", 1, 900),
            shipped(),
            placed(),
        ],
    )
    .and(Events::of(
        "o-2",
        &[
            placed(),
            item("tea", 1, 300),
            OrderEvent::Cancelled,
            item("tea", 4, 300),
        ],
    ))
    .and(payment("pay-1", "o-1", 1_000))
    .and(payment("pay-2", "o-1", 500))
    .and(scans(&["depot", "van", "door"]))
}

#[test]
fn no_projection_depends_on_delivery() {
    Scenario::new(open_orders())
        .given(day())
        .check_delivery()
        .unwrap();
    Scenario::new(order_balance())
        .given(day())
        .check_delivery()
        .unwrap();
    Scenario::new(parcel_position())
        .given(day())
        .check_delivery()
        .unwrap();
    Scenario::new(product_sales())
        .given(day())
        .check_delivery()
        .unwrap();
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Total {
    cents: i64,
    #[serde(skip)]
    payments: i64,
}

fn divergence(evolve: fn(Total, i64) -> Change<Total>) -> String {
    let source = Source::keyed(
        |_: &PaymentEvent, _| ["all".to_owned()],
        move |_, row: Option<Total>, event, _| match event {
            PaymentEvent::Captured { amount_cents, .. } => {
                Ok(evolve(row.unwrap_or_default(), *amount_cents))
            }
            _ => Err("unknown".into()),
        },
    );
    let projection = Projection::new("totals", 1)
        .source(source)
        .effects(EFFECTS, EffectWindow::ALL);
    Scenario::new(projection)
        .given(day())
        .check_delivery()
        .unwrap_err()
        .to_string()
}

#[test]
fn the_kit_reports_a_row_that_depends_on_the_order_of_streams() {
    let report = divergence(|total, cents| Change::put(Total { cents, ..total }));
    assert!(
        report.contains("in order: Total { cents: 500")
            && report.contains("now:      Total { cents: 1000"),
        "{report}"
    );
}

#[test]
fn the_kit_reports_a_field_that_does_not_survive_being_stored() {
    let report = divergence(|total, _| {
        Change::put(Total {
            cents: total.payments + 1,
            payments: total.payments + 1,
        })
    });
    assert!(
        report.starts_with("Row \"all\" depends on delivery"),
        "{report}"
    );
}

#[test]
fn the_kit_reports_an_effect_that_depends_on_the_order_of_streams() {
    let report = divergence(|total, cents| {
        Change::put(Total {
            cents: total.cents + cents,
            ..total
        })
        .effect(&total.cents)
    });
    assert!(report.starts_with("An effect of event pay-"), "{report}");
}

#[test]
#[should_panic(expected = "is the left, not the right")]
fn the_kit_fails_a_wrong_expectation() {
    open_order()
        .when(Events::default())
        .then_row("o-1", &OpenOrder::default());
}

#[test]
fn an_open_order_can_be_cancelled_and_a_shipped_one_cannot() {
    let open = [placed(), item("tea", 2, 300)];
    Given::<Order>::events(&open)
        .when(&OrderCommand::Cancel)
        .then(&[OrderEvent::Cancelled]);
    Given::<Order>::events(&[&open[..], &[shipped()]].concat())
        .when(&OrderCommand::Cancel)
        .then_rejected(&OrderRejection::NotOpen);
}

#[test]
#[should_panic(expected = "the aggregate decided the left")]
fn the_kit_fails_a_wrong_decision() {
    Given::<Order>::events(&[])
        .when(&OrderCommand::Cancel)
        .then(&[OrderEvent::Cancelled]);
}

#[test]
fn a_customer_is_listed_until_erased_and_the_redaction_leaves_nothing() {
    let (name, email) = ("Ada Lovelace".to_owned(), "ada@example.com".to_owned());
    let registered = || {
        Events::of(
            "c-1",
            &[CustomerEvent::Registered {
                name: name.clone(),
                email: email.clone(),
            }],
        )
    };
    let row = Customer {
        customer_id: "c-1".into(),
        name: name.clone(),
        email: email.clone(),
    };
    Scenario::new(customers())
        .when(registered())
        .then_row("c-1", &row);
    Scenario::new(customers())
        .given(registered())
        .when(Events::of("c-1", &[CustomerEvent::Erased]))
        .then_no_row("c-1");
    for text in [&name, &email] {
        foldstream_projection::testing::check_erasure(&application(), registered(), text).unwrap();
    }
}
