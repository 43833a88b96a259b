//! The invoices that are issued and not paid, with a timer and two processes.

use foldstream_log::Event;
use foldstream_projection::{
    BoxError,
    declare::{Change, Destination, EffectWindow, Projection, Source, Timer, Timestamp},
};
use serde::{Deserialize, Serialize};

use crate::{Invoice, InvoiceCommand, InvoiceEvent, LoyaltyEvent};

/// The names of the two processes, as destinations.
pub(crate) const MARK_OVERDUE: &str = "mark-overdue";
pub(crate) const EARN_POINTS: &str = "earn-points";
const CENTS_PER_POINT: i64 = 100;

/// A row of `open-invoices`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OpenInvoice {
    /// The invoice's entity id.
    pub invoice_id: String,
    /// Who owes it.
    pub customer_id: String,
    /// How much.
    pub owed_cents: i64,
    /// By when.
    pub due_at: Timestamp,
    /// Whether it has been marked as overdue.
    pub overdue: bool,
}

/// One row for each open invoice. The effect of its timer, and of its payment, is the row itself.
pub fn open_invoices() -> Projection<OpenInvoice> {
    Projection::new("open-invoices", 1)
        .source(Source::new(evolve))
        .effects(EARN_POINTS, EffectWindow::ALL)
        .timer("overdue", MARK_OVERDUE, |invoice: &OpenInvoice| {
            (!invoice.overdue).then(|| Timer::new(invoice.due_at, invoice))
        })
}

/// A payment can come between the timer and its command, so the invoice has the last word.
pub(crate) fn mark_overdue() -> Destination {
    Destination::command::<Invoice, _>(|due: OpenInvoice| {
        (due.invoice_id, InvoiceCommand::MarkOverdue)
    })
}

pub(crate) fn earn_points() -> Destination {
    Destination::events(|paid: OpenInvoice| {
        let (invoice_id, points) = (paid.invoice_id, paid.owed_cents / CENTS_PER_POINT);
        (
            format!("loyalty-{}", paid.customer_id),
            [LoyaltyEvent::Earned { invoice_id, points }],
        )
    })
}

fn evolve(
    invoice: Option<OpenInvoice>,
    event: &InvoiceEvent,
    cause: &Event,
) -> Result<Change<OpenInvoice>, BoxError> {
    Ok(match (invoice, event) {
        (
            None,
            InvoiceEvent::Issued {
                customer_id,
                cents,
                due_at,
            },
        ) => Change::put(OpenInvoice {
            invoice_id: cause.entity_id.to_string(),
            customer_id: customer_id.clone(),
            owed_cents: *cents,
            due_at: *due_at,
            overdue: false,
        }),
        (None, _) => Change::reject("the invoice is not open"),
        (Some(_), InvoiceEvent::Issued { .. }) => Change::reject("the invoice is already open"),
        (Some(invoice), InvoiceEvent::Overdue) => Change::put(OpenInvoice {
            overdue: true,
            ..invoice
        }),
        (Some(invoice), InvoiceEvent::Paid) => Change::remove().effect(&invoice),
    })
}
