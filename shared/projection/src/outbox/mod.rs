//! Sending stored effects.

mod claim;
mod destination;
mod drain;
mod fresh;
mod pending;
mod post;

pub use destination::{Address, Answer, Destination, Effect};
pub(crate) use destination::{HandlerKind, Reply};
pub(crate) use drain::Drainer;
pub(crate) use fresh::{Dispatch, Offer};
pub use pending::Pending;
