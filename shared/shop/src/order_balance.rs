//! What each order costs and what was paid for it.

use foldstream_log::Event;
use foldstream_projection::{
    BoxError,
    declare::{Change, Projection, Source},
};
use serde::{Deserialize, Serialize};

use crate::events::add;
use crate::{OrderEvent, PaymentEvent};

/// A row of `order-balance`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OrderBalance {
    /// The order's entity id.
    pub order_id: String,
    /// What its items cost; 0 once it is cancelled.
    pub due_cents: i64,
    /// What was captured for it.
    pub paid_cents: i64,
}

impl OrderBalance {
    fn new(order_id: &str) -> Self {
        Self {
            order_id: order_id.to_owned(),
            due_cents: 0,
            paid_cents: 0,
        }
    }
}

/// One row for each order. Each source has its own field and either creates the row, so a payment
/// that overtakes its order makes no difference.
pub fn order_balance() -> Projection<OrderBalance> {
    let order_of =
        |PaymentEvent::Captured { order_id, .. }: &PaymentEvent, _: &Event| [order_id.clone()];
    Projection::new("order-balance", 1)
        .source(Source::new(ordered))
        .source(Source::keyed(order_of, paid))
}

fn ordered(
    row: Option<OrderBalance>,
    event: &OrderEvent,
    cause: &Event,
) -> Result<Change<OrderBalance>, BoxError> {
    let mut balance = row.unwrap_or_else(|| OrderBalance::new(cause.entity_id.as_str()));
    match event {
        OrderEvent::ItemAdded {
            quantity,
            unit_cents,
            ..
        } => balance.due_cents = add(balance.due_cents, *quantity, *unit_cents)?,
        OrderEvent::Cancelled => balance.due_cents = 0,
        OrderEvent::Placed { .. } | OrderEvent::Shipped { .. } => {}
    }
    Ok(Change::put(balance))
}

fn paid(
    order_id: &str,
    row: Option<OrderBalance>,
    event: &PaymentEvent,
    _: &Event,
) -> Result<Change<OrderBalance>, BoxError> {
    let PaymentEvent::Captured { amount_cents, .. } = event;
    let mut balance = row.unwrap_or_else(|| OrderBalance::new(order_id));
    balance.paid_cents = add(balance.paid_cents, 1, *amount_cents)?;
    Ok(Change::put(balance))
}
