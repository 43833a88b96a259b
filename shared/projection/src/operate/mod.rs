//! Running an application, and looking after it. [`Engine`] is the way in.

mod drop;
mod dry_run;
mod job;
mod lag;
mod republish;
mod rewind;
mod verify;
mod verify_streams;

pub use self::drop::Remains;
pub use self::job::{Job, JobState, MAX_SEGMENTS, SegmentState, Start, Totals};
pub use self::republish::Republish;
pub use self::rewind::Rewound;
pub(crate) use self::verify::difference;
pub use self::verify::{Finding, FindingKind, Notice, Verification, Verified};
pub use crate::catalog::{Deploy, Difference, Plan, Verdict, Version};
pub use crate::engine::{Engine, EngineBuilder};
pub use crate::erase::{Erase, Erased, SnapshotChange};
pub use crate::explain::{Agreement, Caused, Explained, Explanation, Fate, Inquiry, Telling};
pub use crate::follower::{Progress, Span};
pub use crate::format::catalog::VersionState;
pub use crate::names::{Consumer, RowId};
pub use crate::report::{Counts, Failure, Report, RowOutcome};
pub use crate::{format::note::Note, outbox::Pending, sweep::WaitingTimers};
