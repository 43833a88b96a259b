//! Runs the function that its handler setting names, so that tests can start each one as a process.

// Users' crates have 128, and how much of it a build needs varies with the compiler and the profile.
#![recursion_limit = "96"]

use std::process::ExitCode;

use foldstream_lambda::{Handler, run};
use foldstream_log::Event;
use foldstream_shop::{OrderEvent, application};

fn main() -> ExitCode {
    match std::env::var("_HANDLER").ok().as_deref() {
        Some("panicking-setup") => run::setup(|| panic!("no application")),
        Some("panicking-handler") => {
            run::handler(Handler::new().on(|_: OrderEvent, event: Event| async move {
                panic!("cannot handle {}", String::from_utf8_lossy(&event.payload))
            }))
        }
        _ => run::any(application),
    }
}
