//! The crate's one error type.

use std::fmt;
use std::sync::Arc;

use crate::{EntityId, Sequence};

/// Any error, as the cause of an [`Error`].
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong. A write that fails with any kind but `Backend` wrote nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The stream's head or snapshot counter has moved since it was read.
    Conflict,
    /// A commit starts beyond the head, or a load met a hole.
    SequenceGap,
    /// A fenced stream has moved.
    FenceConflict,
    /// The manifest changed under the write, and is still supported.
    FeatureManifestChanged,
    /// Throttling, a deadlock or lasting contention.
    Transient,
    /// An evt view rebuild holds the store's lock.
    RebuildInProgress,
    /// A stream's head record disagrees with its events. Only an offline repair helps.
    StreamHeadDrift,
    /// The store has not been initialized.
    StoreNotInitialized,
    /// The store holds events from before evt kept head records.
    StreamHeadsNotMigrated,
    /// The manifest declares a feature that this writer cannot maintain.
    UnsupportedFeature,
    /// A type that expires cannot be fenced or declared history-dependent.
    RetentionConflict,
    /// The entity type is declared history-dependent, so it cannot be compacted.
    HistoryDependentProjection,
    /// No snapshot covers the events to be compacted.
    CompactionUncovered,
    /// The events of a commit do not form a run in one stream.
    InvalidCommit,
    /// An argument or setting is not acceptable.
    InvalidArgument,
    /// The entity id belongs to the log's own items.
    ReservedEntityId,
    /// The commit does not fit one transaction.
    CommitTooLarge,
    /// Received JSON is malformed.
    InvalidJson,
    /// A stored item or row is malformed.
    InvalidRecord,
    /// An event could not be upcast or decoded.
    Replay,
    /// A snapshot could not be encoded or decoded.
    Snapshot,
    /// The stream has carried out this command already.
    Duplicate,
    /// The stream is closed for good.
    Sealed,
    /// The condition of one of the caller's extra writes does not hold.
    ConditionFailed,
    /// The database or the way to it failed. A write may or may not have happened.
    Backend,
    /// The command's id has been used for a request with another fingerprint.
    CommandMismatch,
}

/// The step at which an event could not be replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplayPhase {
    /// An upcaster failed.
    Upcast,
    /// The payload did not become a value of the application's type.
    Decode,
}

/// Where a fence's head came from, which decides whether a retry makes sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Provenance {
    /// It was read from the log, and can be read again.
    Engine,
    /// It came from outside, such as a client's expected version.
    Caller,
}

/// The measured values behind an [`Error`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Details {
    /// For `SequenceGap`.
    #[non_exhaustive]
    Gap {
        /// The last sequence before the hole.
        after: Sequence,
        /// The sequence that came next.
        found: Sequence,
    },
    /// For `FenceConflict`.
    #[non_exhaustive]
    Fence {
        /// The head at which the stream was fenced.
        head: Sequence,
        /// Where that head came from.
        provenance: Provenance,
    },
    /// For `StreamHeadDrift`.
    #[non_exhaustive]
    Drift {
        /// The head record's value, if there is a record.
        stored: Option<Sequence>,
        /// The head that the events and the snapshot imply.
        derived: Sequence,
    },
    /// For `UnsupportedFeature`: each offending name and version, by name.
    Features(Vec<(String, i64)>),
    /// For `RetentionConflict` and `HistoryDependentProjection`.
    EntityType(String),
    /// For `CompactionUncovered`.
    #[non_exhaustive]
    Uncovered {
        /// The last event to be deleted.
        through: Sequence,
        /// The last event that the snapshot includes, if there is a snapshot.
        covered: Option<Sequence>,
    },
    /// For `CommitTooLarge`.
    #[non_exhaustive]
    Budget {
        /// The actions in the transaction.
        actions: usize,
        /// Their bytes together.
        bytes: usize,
        /// The bytes of the largest.
        largest_action: usize,
    },
    /// For an `InvalidArgument` that is too long or empty.
    #[non_exhaustive]
    Length {
        /// Its length.
        bytes: usize,
        /// The most allowed.
        limit: usize,
    },
    /// For an `InvalidRecord` that is an event.
    #[non_exhaustive]
    Record {
        /// The event's place in its stream.
        sequence: Sequence,
    },
    /// For `Duplicate`.
    #[non_exhaustive]
    Duplicate {
        /// The command.
        command_id: String,
        /// The stream's head just after the command was first carried out.
        head: Sequence,
    },
    /// For `ConditionFailed`, and for an extra write that is refused.
    #[non_exhaustive]
    Extra {
        /// Its place among the transaction's extra writes, from 0.
        index: usize,
    },
    /// For `Replay`.
    #[non_exhaustive]
    Replay {
        /// The event's place in its stream.
        sequence: Sequence,
        /// Its type.
        event_type: String,
        /// Its version when the step failed.
        version: i64,
        /// The step.
        phase: ReplayPhase,
    },
}

/// A failure of the log: a [kind](Error::kind) to match on, the stream, and the cause.
///
/// Its text never quotes a payload and has control characters escaped, so it is safe to log.
#[derive(Clone, Debug)]
pub struct Error(Box<Inner>);

#[derive(Clone, Debug)]
struct Inner {
    kind: ErrorKind,
    message: String,
    entity_id: Option<EntityId>,
    details: Option<Details>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of any kind, for test doubles and other back ends.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Inner {
            kind,
            message: message.into(),
            entity_id: None,
            details: None,
            source: None,
        }))
    }

    /// A `Backend` error with this cause.
    pub fn backend(source: impl Into<BoxError>) -> Self {
        Self::new(ErrorKind::Backend, "the event log's back end failed").caused_by(source)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The stream concerned, if there is one.
    pub fn entity_id(&self) -> Option<&EntityId> {
        self.0.entity_id.as_ref()
    }

    /// The measured values, for the kinds that have any.
    pub fn details(&self) -> Option<&Details> {
        self.0.details.as_ref()
    }

    /// Whether another writer got there first: `Conflict`, `SequenceGap` or `FenceConflict`.
    pub fn is_conflict(&self) -> bool {
        use ErrorKind::{Conflict, FenceConflict, SequenceGap};
        matches!(self.kind(), Conflict | SequenceGap | FenceConflict)
    }

    /// Whether nothing was written, and loading, deciding and committing again may succeed.
    ///
    /// `Backend` is not retryable in this sense, since the write may have happened. A *read*
    /// that failed with it can always be repeated.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::{FeatureManifestChanged, RebuildInProgress, Transient};
        if let Some(Details::Fence { provenance, .. }) = self.details() {
            return *provenance == Provenance::Engine;
        }
        self.is_conflict()
            || matches!(
                self.kind(),
                FeatureManifestChanged | Transient | RebuildInProgress
            )
    }

    pub(crate) fn in_stream(mut self, entity_id: &EntityId) -> Self {
        self.0.entity_id = Some(entity_id.clone());
        self
    }

    pub(crate) fn with_details(mut self, details: Details) -> Self {
        self.0.details = Some(details);
        self
    }

    pub(crate) fn caused_by(mut self, source: impl Into<BoxError>) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    pub(crate) fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn json(what: &str, why: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidJson, format!("malformed {what}: {why}"))
    }

    pub(crate) fn record(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidRecord, message)
    }

    pub(crate) fn broken_event(id: &EntityId, sequence: Sequence, why: impl fmt::Display) -> Self {
        Self::record(format!("stored event {sequence} is malformed: {why}"))
            .in_stream(id)
            .with_details(Details::Record { sequence })
    }

    pub(crate) fn conflict(id: &EntityId) -> Self {
        let message = "the stream has changed since it was read; load it and try again";
        Self::new(ErrorKind::Conflict, message).in_stream(id)
    }

    /// A conflict that the same commit may get past: a collision with another transaction, which
    /// names no stream, or a refusal by a head that is where it was expected.
    pub(crate) fn is_passing_conflict(&self) -> bool {
        let is_unmoved = std::error::Error::source(self).is_some_and(|it| it.is::<Unmoved>());
        self.is_conflict() && (self.entity_id().is_none() || is_unmoved)
    }

    pub(crate) fn gap(id: &EntityId, after: Sequence, found: Sequence) -> Self {
        let message = format!("sequence {found} does not follow {after}");
        Self::new(ErrorKind::SequenceGap, message)
            .in_stream(id)
            .with_details(Details::Gap { after, found })
    }

    pub(crate) fn drift(id: &EntityId, stored: Option<Sequence>, derived: Sequence) -> Self {
        let shown = stored.map_or_else(|| "absent".to_owned(), |head| head.to_string());
        let message = format!(
            "the stored head is {shown}, but the events and snapshot imply {derived}; \
             the stream needs an offline repair"
        );
        Self::new(ErrorKind::StreamHeadDrift, message)
            .in_stream(id)
            .with_details(Details::Drift { stored, derived })
    }
}

/// What only a database can cause.
#[cfg(any(feature = "dynamodb", feature = "postgres"))]
impl Error {
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn noting(mut self, note: &str) -> Self {
        self.0.message = format!("{}; {note}", self.0.message);
        self
    }

    /// For a commit that may have been stored, when the log could not be asked or may yet change.
    pub(crate) fn unsettled(self) -> Self {
        self.with_kind(ErrorKind::Backend)
            .noting("the commit may or may not be stored")
    }

    pub(crate) fn rebuilding() -> Self {
        let message =
            "an evt view rebuild has locked the store; commits resume once it is finished";
        Self::new(ErrorKind::RebuildInProgress, message)
    }
}

/// The cause of a conflict although the head is where the commit expects it. Either the head's
/// expiry time changed, or the head reached that value only after the commit was refused.
#[derive(Debug, thiserror::Error)]
#[error("its head is now where the commit expects it")]
pub(crate) struct Unmoved;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(id) = self.entity_id() {
            write!(f, "stream {:?}: ", id.as_str())?;
        }
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
