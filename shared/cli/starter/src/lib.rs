//! The application: accounts, a read model of their balances, and a fee on a timer.

pub mod account;
pub mod balances;
pub mod fees;

use foldstream::prelude::*;

/// The name of the destination that takes the effects.
pub const EFFECTS: &str = "effects";

/// All that runs. The functions, the command line and the tests take this one value.
pub fn application() -> Application {
    Application::new()
        .projector(balances::balances())
        .projector(fees::activity())
        .destination(EFFECTS, Destination::queue("EFFECTS_QUEUE_URL"))
        .destination(fees::CHARGE_FEE, fees::charge_fee())
        .serve_commands::<account::Account>()
        .serve_rows("balances")
}
