//! Testing aggregates and projections, with no AWS, no async and no set-up.
//!
//! Projections run on the real engine over in-memory stores, so a row that would not survive
//! being stored, or an effect that is not declared, fails here too.
//!
//! ```
//! use foldstream_log::DomainEvent;
//! use foldstream_projection::testing::{Events, Scenario};
//! use foldstream_projection::declare::{Change, Projection, Source};
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize)]
//! enum Vote {
//!     #[serde(rename = "voter:voted")]
//!     Cast { poll: String },
//! }
//! # impl DomainEvent for Vote { const ENTITY_TYPE: &'static str = "voter"; }
//!
//! #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
//! struct Poll {
//!     last_voter: String,
//! }
//!
//! let polls = Projection::new("polls", 1).source(Source::keyed(
//!     |Vote::Cast { poll }: &Vote, _| [poll.clone()],
//!     |_, _, _, cause| Ok(Change::put(Poll { last_voter: cause.entity_id.to_string() })),
//! ));
//! let vote = |voter: &str| Events::of(voter, &[Vote::Cast { poll: "p".into() }]);
//!
//! let scenario = Scenario::new(polls).given(vote("v-1"));
//! scenario.when(vote("v-2")).then_row("p", &Poll { last_voter: "v-2".into() });
//!
//! // Streams have no order among each other, so "last" is not something that a row can know.
//! assert!(scenario.given(vote("v-2")).check_delivery().is_err());
//! ```

mod aggregate;
mod bench;
mod change;
mod delivery;
mod erasure;
mod events;
mod scenario;

pub use aggregate::{Decision, Given};
pub use change::{UnsafeChange, check_change};
pub use delivery::Divergence;
pub use erasure::{NotErased, check_erasure};
pub use events::Events;
#[doc(no_inline)]
pub use scenario::Folded as Outcome;
pub use scenario::{Folded, Scenario};
