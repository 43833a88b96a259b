//! The application: accounts, and a read model of their balances.

pub mod account;
pub mod balances;

use foldstream_projection::{Application, Destination};

/// The name of the destination that takes the effects.
pub const EFFECTS: &str = "effects";

/// All that runs. The functions, the command line and the tests take this one value.
pub fn application() -> Application {
    Application::new()
        .projector(balances::balances())
        .destination(EFFECTS, Destination::queue("EFFECTS_QUEUE_URL"))
}
