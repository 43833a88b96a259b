//! What a writer asks the log to store, all or nothing.

use crate::stream::seal;
use crate::{
    Details, EntityId, Error, ErrorKind, Event, Extra, Once, Position, Provenance, Sequence,
};

/// A run of events for one stream, and perhaps a snapshot of the state after them.
///
/// The events carry their sequences, so the commit succeeds only while the stream's head is just
/// below the first. Their metadata is stored as given. [`Append`](crate::Append) builds commits
/// with the numbering and the metadata done.
#[derive(Clone, Debug)]
pub struct Commit {
    pub(crate) entity_id: EntityId,
    pub(crate) events: Vec<Event>,
    pub(crate) snapshot: Option<(i64, Vec<u8>)>,
    pub(crate) once: Option<Once>,
    pub(crate) seals: bool,
    /// For a commit without events: a fence at the head that the decision to write none was based on.
    pub(crate) standstill: Option<Fence>,
}

impl Commit {
    /// A commit of these events to the stream `entity_id`.
    pub fn new(entity_id: impl Into<EntityId>, events: impl IntoIterator<Item = Event>) -> Self {
        Self {
            entity_id: entity_id.into(),
            events: events.into_iter().collect(),
            snapshot: None,
            once: None,
            seals: false,
            standstill: None,
        }
    }

    /// Also stores the state after the last event. `counter` is the stored snapshot's plus one,
    /// or 1 for the stream's first.
    #[must_use]
    pub fn with_snapshot(mut self, counter: i64, payload: impl Into<Vec<u8>>) -> Self {
        self.snapshot = Some((counter, payload.into()));
        self
    }

    /// Leaves a marker, and fails if the stream has one for this command. The command's id becomes
    /// the events' `command_id`. A commit without events must come from an
    /// [`Append`](crate::Append), which knows the head.
    #[must_use]
    pub fn once(mut self, once: Once) -> Self {
        for event in &mut self.events {
            event.metadata.command_id = Some(once.command_id.clone());
        }
        self.once = Some(once);
        self
    }

    /// Closes the stream for good after the last event, which [says so](Event::seals_stream).
    /// Later commits to the stream fail with `Sealed`.
    #[must_use]
    pub fn seal(mut self) -> Self {
        if let Some(last) = self.events.last_mut() {
            last.metadata
                .extensions
                .insert(seal::EXTENSION.into(), "true".into());
        }
        self.seals = true;
        self
    }

    /// The events.
    pub fn events(&self) -> &[Event] {
        &self.events
    }
}

/// A stream that was read but is not written: the transaction holds only while its head stands.
#[derive(Clone, Debug)]
pub struct Fence {
    pub(crate) entity_id: EntityId,
    pub(crate) entity_type: String,
    pub(crate) head: Sequence,
    pub(crate) provenance: Provenance,
    /// Whether it stands in for the head update of a commit without events.
    pub(crate) is_standstill: bool,
}

impl Fence {
    /// A fence at a head that was read from the log. Zero means that the stream must not exist.
    pub fn new(
        entity_id: impl Into<EntityId>,
        entity_type: impl Into<String>,
        head: Sequence,
    ) -> Self {
        let (entity_id, entity_type) = (entity_id.into(), entity_type.into());
        Self {
            entity_id,
            entity_type,
            head,
            provenance: Provenance::Engine,
            is_standstill: false,
        }
    }

    /// Says where the head came from.
    #[must_use]
    pub fn with_provenance(mut self, provenance: Provenance) -> Self {
        self.provenance = provenance;
        self
    }

    pub(crate) fn conflict(&self) -> Error {
        if self.is_standstill {
            return Error::conflict(&self.entity_id);
        }
        let (head, provenance) = (self.head, self.provenance);
        Error::new(
            ErrorKind::FenceConflict,
            format!("the head is no longer {head}, as fenced"),
        )
        .in_stream(&self.entity_id)
        .with_details(Details::Fence { head, provenance })
    }
}

/// Commits to any number of streams, and fences on others: all or nothing.
///
/// ```
/// use foldstream_log::{Append, EventLog, Fence, MemoryLog, NewEvent, Sequence, Transaction};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), foldstream_log::Error> {
/// let log = MemoryLog::new();
/// let stamp = log.stamp();
/// let open = |id| Append::new(id, "account").event(NewEvent::new("account:opened", "{}"));
/// let transaction = Transaction::new()
///     .commit(open("a").to_commit(Sequence::ZERO, &stamp)?)
///     .commit(open("b").to_commit(Sequence::ZERO, &stamp)?)
///     .fence(Fence::new("freeze", "notice", Sequence::ZERO));
/// assert_eq!(log.commit(&transaction).await?.positions.len(), 2);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Transaction {
    pub(crate) commits: Vec<Commit>,
    pub(crate) fences: Vec<Fence>,
    pub(crate) extras: Vec<Extra>,
}

impl Transaction {
    /// An empty transaction.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one stream's commit.
    #[must_use]
    pub fn commit(mut self, commit: Commit) -> Self {
        self.commits.push(commit);
        self
    }

    /// Adds a fence. One on a stream that the transaction also writes is dropped.
    #[must_use]
    pub fn fence(mut self, fence: Fence) -> Self {
        self.fences.push(fence);
        self
    }

    /// Adds a write of the caller's own. Errors count these from 0, in the order added.
    #[must_use]
    pub fn extra(mut self, extra: Extra) -> Self {
        self.extras.push(extra);
        self
    }
}

impl From<Commit> for Transaction {
    /// A transaction of one commit. Without events its snapshot is ignored.
    fn from(mut commit: Commit) -> Self {
        if commit.events.is_empty() {
            commit.snapshot = None;
        }
        Self::new().commit(commit)
    }
}

/// What a transaction wrote.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The new head of each written stream, in order of id.
    pub positions: Vec<Position>,
}
