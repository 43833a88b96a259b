//! Sending stored effects.

mod claim;
mod destination;
mod drain;
mod pending;

pub use destination::{Address, Answer, Destination, Effect};
pub(crate) use drain::Drainer;
pub use pending::Pending;
