//! What happens in the shop.

use foldstream_log::DomainEvent;
use foldstream_projection::{BoxError, declare::Timestamp};
use serde::{Deserialize, Serialize};

/// What happens to an order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum OrderEvent {
    /// A customer opened it.
    #[serde(rename = "order:placed")]
    Placed {
        /// Who.
        customer_id: String,
    },
    /// A product was added to it.
    #[serde(rename = "order:item-added")]
    ItemAdded {
        /// Which product.
        sku: String,
        /// How many.
        quantity: i64,
        /// The price of one.
        unit_cents: i64,
    },
    /// It left the warehouse.
    #[serde(rename = "order:shipped")]
    Shipped {
        /// Who carries it.
        carrier: String,
    },
    /// It was called off.
    #[serde(rename = "order:cancelled")]
    Cancelled,
}

impl DomainEvent for OrderEvent {
    const ENTITY_TYPE: &'static str = "order";
}

/// What happens to a payment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum PaymentEvent {
    /// Money was taken.
    #[serde(rename = "payment:captured")]
    Captured {
        /// For which order.
        order_id: String,
        /// How much.
        amount_cents: i64,
    },
}

impl DomainEvent for PaymentEvent {
    const ENTITY_TYPE: &'static str = "payment";
}

/// What happens to a parcel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ParcelEvent {
    /// It was seen.
    #[serde(rename = "parcel:scanned")]
    Scanned {
        /// Where.
        place: String,
    },
}

impl DomainEvent for ParcelEvent {
    const ENTITY_TYPE: &'static str = "parcel";
}

/// What happens to an invoice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum InvoiceEvent {
    /// It was sent to a customer.
    #[serde(rename = "invoice:issued")]
    Issued {
        /// To whom.
        customer_id: String,
        /// For how much.
        cents: i64,
        /// By when it must be paid.
        due_at: Timestamp,
    },
    /// It was paid in full.
    #[serde(rename = "invoice:paid")]
    Paid,
    /// It was still open when it fell due.
    #[serde(rename = "invoice:overdue")]
    Overdue,
}

impl DomainEvent for InvoiceEvent {
    const ENTITY_TYPE: &'static str = "invoice";
}

/// What happens to a customer's loyalty points.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum LoyaltyEvent {
    /// Paying an invoice brought some.
    #[serde(rename = "loyalty:earned")]
    Earned {
        /// Which invoice.
        invoice_id: String,
        /// How many.
        points: i64,
    },
}

impl DomainEvent for LoyaltyEvent {
    const ENTITY_TYPE: &'static str = "loyalty";
}

/// What happens to a customer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CustomerEvent {
    /// They gave their details, or new ones.
    #[serde(rename = "customer:registered")]
    Registered {
        /// Personal.
        name: String,
        /// Personal.
        email: String,
    },
    /// They asked to be forgotten. This removes their row; `erase` takes their details out of the log.
    #[serde(rename = "customer:erased")]
    Erased,
}

impl DomainEvent for CustomerEvent {
    const ENTITY_TYPE: &'static str = "customer";
}

/// `total + count * each`. A release build would wrap around silently; this parks the stream instead.
pub(crate) fn add(total: i64, count: i64, each: i64) -> Result<i64, BoxError> {
    let sum = count
        .checked_mul(each)
        .and_then(|amount| total.checked_add(amount));
    sum.ok_or_else(|| "the total does not fit 64 bits".into())
}
