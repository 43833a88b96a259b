//! The orders that are placed and neither shipped nor cancelled.

use foldstream_log::Event;
use foldstream_projection::{
    BoxError,
    declare::{Change, EffectWindow, IndexKey, Projection, Slot, Source},
};
use serde::{Deserialize, Serialize};

use crate::events::add;
use crate::{EFFECTS, OrderEvent};

/// A row of `open-orders`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OpenOrder {
    /// The order's entity id.
    pub order_id: String,
    /// Who placed it.
    pub customer_id: String,
    /// One for each item, in the order added.
    pub skus: Vec<String>,
    /// What the items cost.
    pub total_cents: i64,
}

/// What an order makes happen elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    tag = "kind",
    rename_all = "kebab-case",
    rename_all_fields = "camelCase"
)]
#[non_exhaustive]
pub enum OrderEffect {
    /// Set stock aside for an item.
    ReserveStock {
        /// For which order.
        order_id: String,
        /// Which product.
        sku: String,
        /// How many.
        quantity: i64,
    },
    /// Tell the customer that the order is on its way.
    NotifyShipped {
        /// Which order.
        order_id: String,
    },
}

/// One row for each open order, also found by customer in the index `by-customer`.
pub fn open_orders() -> Projection<OpenOrder> {
    Projection::new("open-orders", 1)
        .source(Source::new(evolve))
        .index("by-customer", Slot::First, |order| {
            Some(IndexKey::new(&order.customer_id, &order.order_id))
        })
        .effects(EFFECTS, EffectWindow::ALL)
}

fn evolve(
    order: Option<OpenOrder>,
    event: &OrderEvent,
    cause: &Event,
) -> Result<Change<OpenOrder>, BoxError> {
    let order_id = cause.entity_id.to_string();
    Ok(match (order, event) {
        (None, OrderEvent::Placed { customer_id }) => Change::put(OpenOrder {
            order_id,
            customer_id: customer_id.clone(),
            ..OpenOrder::default()
        }),
        (None, _) => Change::reject("the order is not open"),
        (Some(_), OrderEvent::Placed { .. }) => Change::reject("the order is already open"),
        (
            Some(mut order),
            OrderEvent::ItemAdded {
                sku,
                quantity,
                unit_cents,
            },
        ) => {
            order.skus.push(sku.clone());
            order.total_cents = add(order.total_cents, *quantity, *unit_cents)?;
            Change::put(order).effect(&OrderEffect::ReserveStock {
                order_id,
                sku: sku.clone(),
                quantity: *quantity,
            })
        }
        (Some(_), OrderEvent::Shipped { .. }) => {
            Change::remove().effect(&OrderEffect::NotifyShipped { order_id })
        }
        (Some(_), OrderEvent::Cancelled) => Change::remove(),
    })
}
