//! Who the customers are, and how to forget one.

use foldstream_projection::declare::{Change, Projection, Source};
use serde::{Deserialize, Serialize};

use crate::CustomerEvent;

/// A row of `customers`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Customer {
    /// The customer's entity id, which cannot be erased and so says nothing about them.
    pub customer_id: String,
    /// Their name.
    pub name: String,
    /// Their email address.
    pub email: String,
}

/// One row for each customer, until they ask to be forgotten.
pub fn customers() -> Projection<Customer> {
    Projection::new("customers", 1).source(Source::new(|_, event: &CustomerEvent, cause| {
        Ok(match event.clone() {
            CustomerEvent::Registered { name, email } => Change::put(Customer {
                customer_id: cause.entity_id.to_string(),
                name,
                email,
            }),
            CustomerEvent::Erased => Change::remove(),
        })
    }))
}

/// What `erase` leaves of a customer's events.
pub(crate) fn redact(event: CustomerEvent) -> Option<CustomerEvent> {
    match event {
        CustomerEvent::Registered { .. } => Some(CustomerEvent::Registered {
            name: String::new(),
            email: String::new(),
        }),
        CustomerEvent::Erased => None,
    }
}
