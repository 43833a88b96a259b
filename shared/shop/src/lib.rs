//! The example application: a shop's orders, payments, parcels, invoices and customers, and six read models of them.
//!
//! | Projection | Shows |
//! | --- | --- |
//! | [`open_orders`] | tombstones, an index, effects |
//! | [`order_balance`] | two sources for one row |
//! | [`parcel_position`] | a `latest` source |
//! | [`open_invoices`] | a timer, processes, commands over HTTP |
//! | [`customers`] | personal data, and its erasure |
//! | [`product_sales`] | many streams to one row, fed from a queue |
//!
//! ```
//! use foldstream_projection::testing::{Events, Scenario};
//! use foldstream_shop::{OrderEvent, open_orders};
//!
//! let placed = OrderEvent::Placed { customer_id: "c-7".into() };
//! Scenario::new(open_orders())
//!     .given(Events::of("order-1", &[placed]))
//!     .when(Events::of("order-1", &[OrderEvent::Cancelled]))
//!     .then_no_row("order-1");
//! ```

mod customers;
mod events;
mod invoice;
mod open_invoices;
mod open_orders;
mod order;
mod order_balance;
mod parcel_position;
mod product_sales;

use foldstream_projection::declare::{Application, Destination};

pub use customers::{Customer, customers};
pub use events::{
    CustomerEvent, InvoiceEvent, LoyaltyEvent, OrderEvent, ParcelEvent, PaymentEvent,
};
pub use invoice::{Invoice, InvoiceCommand, InvoiceRejection};
pub use open_invoices::{OpenInvoice, open_invoices};
pub use open_orders::{OpenOrder, OrderEffect, open_orders};
pub use order::{Order, OrderCommand, OrderRejection};
pub use order_balance::{OrderBalance, order_balance};
pub use parcel_position::{ParcelPosition, parcel_position};
pub use product_sales::{ProductSales, product_sales};

/// The name of the destination that takes the shop's effects.
pub const EFFECTS: &str = "effects";

/// All that the shop runs. The functions, the command line and the local stack take this one value.
pub fn application() -> Application {
    Application::new()
        .projector(open_orders())
        .projector(order_balance())
        .projector(parcel_position())
        .projector(open_invoices())
        .projector(customers())
        .subscriber(product_sales())
        .redact(customers::redact)
        .destination(EFFECTS, Destination::queue("EFFECTS_QUEUE_URL"))
        .destination(open_invoices::MARK_OVERDUE, open_invoices::mark_overdue())
        .destination(open_invoices::EARN_POINTS, open_invoices::earn_points())
        .serve_commands::<Invoice>()
        .serve_rows("open-invoices")
        .mirror("open-orders")
        .mirror("order-balance")
        .mirror("parcel-position")
        .mirror("open-invoices")
        .mirror("customers")
        .mirror("product-sales")
}
