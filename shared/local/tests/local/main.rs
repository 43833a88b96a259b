//! The embedded services, through real SDK clients.

mod broker;
mod faults;
mod pollers;
#[cfg(feature = "stack")]
mod privacy;
mod sinks;
#[cfg(feature = "stack")]
mod stack;
