//! All of foldstream, as an application's one dependency. An application from `foldstream new` calls
//! it `foldstream`.
//!
//! ```
//! # use foldstream_app as foldstream;
//! use foldstream::prelude::*;
//! use foldstream::testing::{Events, Scenario};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! enum DoorEvent {
//!     #[serde(rename = "door:opened")]
//!     Opened,
//! }
//!
//! impl DomainEvent for DoorEvent {
//!     const ENTITY_TYPE: &'static str = "door";
//! }
//!
//! #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
//! struct LastUse {
//!     at: Option<Timestamp>,
//! }
//!
//! let source = Source::new(|_, _: &DoorEvent, cause: &Event| Ok(Change::put(LastUse { at: cause.time() })));
//! Scenario::new(Projection::new("last-use", 1).source(source))
//!     .when(Events::of("front", &[DoorEvent::Opened]).at(Timestamp::UNIX_EPOCH))
//!     .then_row("front", &LastUse { at: Some(Timestamp::UNIX_EPOCH) });
//! ```
//!
//! An aggregate, an upcaster, a timer and a process, in one application:
//!
//! ```
//! # use foldstream_app as foldstream;
//! use foldstream::prelude::*;
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize)]
//! enum LoanEvent {
//!     #[serde(rename = "loan:made")]
//!     Made { due: Timestamp },
//!     #[serde(rename = "loan:lapsed")]
//!     Lapsed,
//! }
//!
//! impl DomainEvent for LoanEvent {
//!     const ENTITY_TYPE: &'static str = "loan";
//!
//!     fn version(event_type: &str) -> i64 {
//!         if event_type == "loan:made" { 2 } else { 1 }
//!     }
//! }
//!
//! #[derive(Default, Serialize, Deserialize)]
//! struct Loan {}
//!
//! impl Aggregate for Loan {
//!     type Event = LoanEvent;
//!     type Command = Option<Timestamp>;
//!     type Rejection = std::convert::Infallible;
//!
//!     fn decide(&self, due: &Option<Timestamp>) -> Result<Vec<LoanEvent>, Self::Rejection> {
//!         Ok(vec![due.map_or(LoanEvent::Lapsed, |due| LoanEvent::Made { due })])
//!     }
//!
//!     fn evolve(&mut self, _: &LoanEvent) {}
//! }
//!
//! #[derive(Clone, Serialize, Deserialize)]
//! struct Open {
//!     id: String,
//!     due: Timestamp,
//! }
//!
//! let source = Source::new(|_, event: &LoanEvent, cause: &Event| match *event {
//!     LoanEvent::Made { due } => Ok(Change::put(Open { id: cause.entity_id.to_string(), due })),
//!     LoanEvent::Lapsed => Ok(Change::remove()),
//! });
//! let open_loans = Projection::new("open-loans", 1)
//!     .source(source)
//!     .effects("lapse", EffectWindow::ALL)
//!     .timer("due", "lapse", |row: &Open| [Timer::new(row.due, &row.id)]);
//! // Version 1 of the event held only the time.
//! let upcasters = Upcasters::new().with("loan", "loan:made", 1, |due: Timestamp| {
//!     std::collections::BTreeMap::from([("due", due)])
//! });
//!
//! Application::new()
//!     .with_upcasters(upcasters)
//!     .projector(open_loans)
//!     .destination("lapse", Destination::command::<Loan, _>(|id: String| (id, None)))
//!     .serve_commands::<Loan>()
//!     .validate()?;
//! # Ok::<(), BoxError>(())
//! ```
//!
//! | Feature | Adds |
//! | --- | --- |
//! | none | the [`prelude`] and [`testing`], without the AWS SDK |
//! | `functions` | `run` and `lambda`, with DynamoDB, SNS, SQS and EventBridge |
//! | `postgres` | `functions`, a log in PostgreSQL, the relay and the mirror |
//! | `cli` | `functions`, `Cli` and the embedded stack, `local` |

/// What declaring an application takes: events, aggregates, projections, effects and timers.
pub mod prelude {
    pub use foldstream_log::{
        Aggregate, Append, DomainEvent, EntityId, Event, EventLog, Metadata, Once, Position,
        Repository, Sequence, SnapshotPolicy, Upcasters,
    };
    pub use foldstream_messaging::EventFilter;
    pub use foldstream_projection::{
        BoxError,
        declare::*,
        read::{IndexQuery, Rows, Stored},
    };
}

#[cfg(feature = "cli")]
pub use foldstream::Cli;
#[cfg(feature = "functions")]
pub use foldstream_lambda::{self as lambda, run};
#[cfg(feature = "cli")]
pub use foldstream_local as local;
pub use foldstream_log as log;
pub use foldstream_messaging as messaging;
pub use foldstream_projection::{self as projection, testing};
