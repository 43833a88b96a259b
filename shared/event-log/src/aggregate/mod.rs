//! Entities that decide which events a command leads to.

mod erasure;
pub(crate) mod repository;
mod state;

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{DomainEvent, EntityId, Error, Fence, Position, Sequence, SnapshotSize};

/// The state of one entity, and its rules. Both methods are synchronous and pure.
///
/// `Default` is the state before the first event, and the serde form is the snapshot.
///
/// ```
/// use std::sync::Arc;
///
/// use foldstream_log::{Aggregate, CommandError, DomainEvent, MemoryLog, Repository};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize)]
/// enum ShowEvent {
///     #[serde(rename = "show:booked")]
///     Booked { seats: u32 },
/// }
///
/// impl DomainEvent for ShowEvent {
///     const ENTITY_TYPE: &'static str = "show";
/// }
///
/// #[derive(Default, Serialize, Deserialize)]
/// struct Show {
///     booked: u32,
/// }
///
/// impl Aggregate for Show {
///     type Event = ShowEvent;
///     type Command = u32;
///     type Rejection = &'static str;
///
///     fn decide(&self, &seats: &u32) -> Result<Vec<ShowEvent>, &'static str> {
///         if seats > 100 - self.booked {
///             return Err("sold out");
///         }
///         Ok(vec![ShowEvent::Booked { seats }])
///     }
///
///     fn evolve(&mut self, ShowEvent::Booked { seats }: &ShowEvent) {
///         self.booked += seats;
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let shows = Repository::<Show>::new(Arc::new(MemoryLog::new()));
/// assert_eq!(shows.execute("hamlet", &70).await.unwrap().state.booked, 70);
/// assert!(matches!(shows.execute("hamlet", &70).await, Err(CommandError::Rejected("sold out"))));
/// # }
/// ```
pub trait Aggregate: Default + Serialize + DeserializeOwned + Send + Sync {
    /// What can happen to the entity.
    type Event: DomainEvent;
    /// What can be asked of it.
    type Command: Sync;
    /// Why it may say no.
    type Rejection: Send;

    /// Raise this when stored snapshots no longer give the state that their events would, as after
    /// a change in `evolve`. They are then ignored. A change in the state's fields needs no raise,
    /// unless it leaves the JSON as it was. Only foldstream reads a snapshot of a version above 1.
    const SNAPSHOT_VERSION: u32 = 1;

    /// The events that a command leads to; none if there is nothing to do. It runs again, on the
    /// newer state, if another writer gets in first.
    ///
    /// # Errors
    ///
    /// The reason why the command is not allowed in this state.
    fn decide(&self, command: &Self::Command) -> Result<Vec<Self::Event>, Self::Rejection>;

    /// Applies an event. It has happened, so it cannot be refused.
    fn evolve(&mut self, event: &Self::Event);

    /// Whether to go on without this event, which cannot be upcast or decoded or is of an unknown
    /// type. It is asked about no other. The type is `None` if the stored item itself is malformed.
    ///
    /// Name the event or its type as narrowly as you can: a type that a newer build writes is
    /// unknown too. If the event is made readable later, raise [`SNAPSHOT_VERSION`](Self::SNAPSHOT_VERSION).
    fn passes_over(_position: &Position, _event_type: Option<&str>) -> bool {
        false
    }

    /// The state without its personal data. An erasure asks only for a compacted stream, whose
    /// state it cannot get from the redacted events, and refuses such a stream on `None`.
    fn redacted(self) -> Option<Self> {
        None
    }

    /// Whether the entity's life is over. The commit that makes it so
    /// [seals](crate::Commit::seal) the stream.
    fn is_closed(&self) -> bool {
        false
    }
}

/// An entity as it was read from the log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded<A> {
    /// The stream.
    pub entity_id: EntityId,
    /// The state after the last event.
    pub state: A,
    /// That event's sequence; zero if there is none.
    pub head: Sequence,
    /// The size of a snapshot that was due in the last commit prepared, and did not fit it.
    pub snapshot_left_out: Option<SnapshotSize>,
    /// How many events this load has [passed over](Aggregate::passes_over).
    pub passed_over: u64,
    /// The stored snapshot's counter; 0 if there is none.
    pub(crate) snapshots: i64,
    pub(crate) replacement: Replacement,
}

/// When the stored snapshot is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Replacement {
    WhenDue,
    /// It was ignored, and every load replays the stream until it is replaced.
    AtOnce,
    /// A later build wrote it, and may not be able to do without it.
    Never,
}

impl<A: Aggregate> Loaded<A> {
    fn empty(entity_id: EntityId) -> Self {
        Self {
            entity_id,
            state: A::default(),
            head: Sequence::ZERO,
            snapshot_left_out: None,
            passed_over: 0,
            snapshots: 0,
            replacement: Replacement::WhenDue,
        }
    }

    fn pass_over(&mut self, sequence: Sequence) {
        (self.head, self.passed_over) = (sequence, self.passed_over + 1);
    }

    /// Makes a transaction that relied on this state fail if the entity has changed since.
    pub fn fence(&self) -> Fence {
        Fence::new(&self.entity_id, A::Event::ENTITY_TYPE, self.head)
    }
}

/// What a command did.
#[non_exhaustive]
pub struct Executed<A: Aggregate> {
    /// The state afterwards.
    pub state: A,
    /// The events that were stored.
    pub events: Vec<A::Event>,
    /// The stream's head afterwards.
    pub position: Position,
    /// The size of a snapshot that was due and left out: it, or the commit with it, was too large.
    pub snapshot_left_out: Option<SnapshotSize>,
}

impl<A: Aggregate<Event: fmt::Debug> + fmt::Debug> fmt::Debug for Executed<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executed")
            .field("state", &self.state)
            .field("events", &self.events)
            .field("position", &self.position)
            .field("snapshot_left_out", &self.snapshot_left_out)
            .finish()
    }
}

/// Why a command had no result: the entity said no, or the log failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CommandError<R> {
    /// The entity's own reason. Nothing was written.
    #[error("{0}")]
    Rejected(R),
    /// The log's.
    #[error(transparent)]
    Log(#[from] Error),
}

/// When a commit also stores a snapshot. The default is every 5 events, as in evt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SnapshotPolicy {
    /// Never. Snapshots that are there are still used.
    Never,
    /// Whenever the head reaches or passes a multiple of this; never for 0.
    Every(u32),
}

impl Default for SnapshotPolicy {
    fn default() -> Self {
        Self::Every(5)
    }
}

impl SnapshotPolicy {
    /// Whether a commit of `events` events after `head` takes a snapshot.
    pub fn is_due(self, head: Sequence, events: usize) -> bool {
        match self {
            Self::Never | Self::Every(0) => false,
            Self::Every(interval) => {
                let left = i64::from(interval) - head.get().rem_euclid(interval.into());
                events as u64 >= left.unsigned_abs()
            }
        }
    }
}
