//! An invoice's rules.

use foldstream_log::Aggregate;
use foldstream_projection::declare::Timestamp;
use serde::{Deserialize, Serialize};

use crate::InvoiceEvent;

/// Where an invoice stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Invoice {
    /// There is none with this id.
    #[default]
    NotIssued,
    /// It waits to be paid.
    Open,
    /// It still does, past its time.
    Overdue,
    /// It is settled.
    Paid,
}

/// What can be asked of an invoice. Over HTTP: `{"issue":{"customerId":…,"cents":…,"dueAt":…}}` or `"pay"`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(
    rename_all = "kebab-case",
    rename_all_fields = "camelCase",
    deny_unknown_fields
)]
#[non_exhaustive]
pub enum InvoiceCommand {
    /// Send it.
    Issue {
        /// To whom.
        customer_id: String,
        /// For how much.
        cents: i64,
        /// By when it must be paid.
        due_at: Timestamp,
    },
    /// Settle it.
    Pay,
    /// Only the timer asks for this.
    #[serde(skip)]
    MarkOverdue,
}

/// Why an invoice says no.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvoiceRejection {
    /// It exists already.
    #[error("the invoice has been issued already")]
    AlreadyIssued,
    /// Its amount is zero or less.
    #[error("an invoice must be for more than 0 cents")]
    NothingOwed,
    /// It does not exist, or is paid.
    #[error("the invoice is not open")]
    NotOpen,
}

impl Aggregate for Invoice {
    type Event = InvoiceEvent;
    type Command = InvoiceCommand;
    type Rejection = InvoiceRejection;

    fn decide(&self, command: &InvoiceCommand) -> Result<Vec<InvoiceEvent>, InvoiceRejection> {
        use InvoiceCommand::{Issue, MarkOverdue, Pay};
        Ok(match (self, command.clone()) {
            (_, Issue { cents: ..=0, .. }) => return Err(InvoiceRejection::NothingOwed),
            (
                Self::NotIssued,
                Issue {
                    customer_id,
                    cents,
                    due_at,
                },
            ) => {
                vec![InvoiceEvent::Issued {
                    customer_id,
                    cents,
                    due_at,
                }]
            }
            (_, Issue { .. }) => return Err(InvoiceRejection::AlreadyIssued),
            (Self::NotIssued | Self::Paid, _) => return Err(InvoiceRejection::NotOpen),
            (_, Pay) => vec![InvoiceEvent::Paid],
            (Self::Open, MarkOverdue) => vec![InvoiceEvent::Overdue],
            (Self::Overdue, MarkOverdue) => Vec::new(),
        })
    }

    fn evolve(&mut self, event: &InvoiceEvent) {
        *self = match (*self, event) {
            (Self::NotIssued | Self::Paid, InvoiceEvent::Issued { .. }) => Self::Open,
            (Self::Open | Self::Overdue, InvoiceEvent::Paid) => Self::Paid,
            (Self::Open, InvoiceEvent::Overdue) => Self::Overdue,
            (state, _) => state,
        };
    }
}
