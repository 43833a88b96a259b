//! What is DynamoDB's own.

mod exclusive;
mod failures;
mod life_cycle;
mod requests;
mod retention;

use foldstream_local::{Fault, Injection, When};

use crate::store::Dynamo;

fn transactions() -> When {
    When::operation("TransactWriteItems")
}

/// Cancels the next transaction with these reasons, and `None` for its other actions.
fn cancel(dynamo: &Dynamo, reasons: &[&'static str]) -> Injection {
    dynamo
        .services
        .inject(transactions(), Fault::Cancel(reasons.to_vec()))
}

const NONE: &str = "None";
const FAILED: &str = "ConditionalCheckFailed";
const COLLIDED: &str = "TransactionConflict";
const THROTTLED: &str = "ThrottlingError";
