//! The checks that come before any write, and the order in which a transaction is stored.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::commit::action::Action;
use crate::commit::budget;
use crate::commit::once::{self, Marker};
use crate::commit::writes::{StreamWrite, invalid};
use crate::{
    Commit, EntityId, Error, ErrorKind, Extra, Fence, Position, Receipt, Sequence, Transaction,
};

/// A checked transaction: streams and fences in byte order, without the commits that write
/// nothing and the fences that a write makes needless.
pub(crate) struct Plan<'a> {
    pub(crate) streams: Vec<StreamWrite<'a>>,
    pub(crate) fences: Vec<&'a Fence>,
    pub(crate) markers: Vec<Marker<'a>>,
    pub(crate) extras: &'a [Extra],
}

/// When the items of one stream's commit expire, in Unix seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Expiry {
    pub(crate) items: Option<i64>,
    pub(crate) head: Option<i64>,
}

impl Transaction {
    /// Runs the checks that every back end makes before it sends anything.
    ///
    /// # Errors
    ///
    /// `InvalidCommit`, `InvalidArgument`, `ReservedEntityId` or `CommitTooLarge`.
    pub fn validate(&self) -> Result<(), Error> {
        Plan::within_budget(self).map(drop)
    }
}

impl<'a> Plan<'a> {
    pub(crate) fn new(transaction: &'a Transaction) -> Result<Self, Error> {
        let (mut streams, mut markers) = (Vec::new(), Vec::new());
        for commit in &transaction.commits {
            streams.extend(StreamWrite::new(commit)?);
            check_seal(commit)?;
            markers.extend(marker(commit)?);
        }
        for fence in &transaction.fences {
            fence.entity_id.validate()?;
        }
        check_members(transaction)?;
        streams.sort_by_key(|stream| stream.id);
        let is_written = |id| {
            streams
                .binary_search_by_key(&id, |stream| stream.id)
                .is_ok()
                || markers.iter().any(|marker| marker.id == id)
        };
        let mut fences: Vec<_> = transaction
            .fences
            .iter()
            .filter(|fence| !is_written(&fence.entity_id))
            .collect();
        // A command without events was also decided on some head, so it must fail if that moves.
        let commands = transaction
            .commits
            .iter()
            .filter(|commit| commit.once.is_some());
        fences.extend(commands.filter_map(|commit| commit.standstill.as_ref()));
        fences.sort_by_key(|fence| &fence.entity_id);
        let extras = &transaction.extras;
        Ok(Self {
            streams,
            fences,
            markers,
            extras,
        })
    }

    /// A plan for a back end on which no event expires, with its budget checked.
    pub(crate) fn within_budget(transaction: &'a Transaction) -> Result<Self, Error> {
        let plan = Self::new(transaction)?;
        let mut actions = vec![Action::manifest_check(0), Action::rebuild_check()];
        actions.extend(plan.actions(Timestamp::UNIX_EPOCH, |_| Expiry::default(), |_| false));
        budget::check(&actions, plan.extras)?;
        Ok(plan)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.streams.is_empty() && self.fences.is_empty() && self.extras.is_empty()
    }

    /// The DynamoDB form, between the control actions and the extra writes. Failures are classified
    /// by position, so the order is part of the format.
    pub(crate) fn actions(
        &self,
        now: Timestamp,
        expiry: impl Fn(&StreamWrite<'_>) -> Expiry,
        is_sealed: impl Fn(&EntityId) -> bool,
    ) -> Vec<Action<'a>> {
        let mut actions = Vec::new();
        for stream in &self.streams {
            let Expiry { items, head } = expiry(stream);
            let events = stream.events.iter();
            let writes = std::iter::once(Action::head_update(stream, head))
                .chain(events.map(|(event, payload)| Action::event_put(event, payload, items)))
                .chain(
                    stream
                        .snapshot
                        .iter()
                        .map(|state| Action::snapshot_put(state, items)),
                );
            actions.extend(writes.map(|action| action.of(stream.id)));
        }
        for fence in &self.fences {
            let id = &fence.entity_id;
            actions.push(Action::fence_check(fence, is_sealed(id)).of(id));
        }
        actions.extend(self.markers.iter().flat_map(|marker| marker.actions(now)));
        actions
    }

    /// The streams that are written or fenced.
    #[cfg(any(feature = "dynamodb", feature = "postgres"))]
    pub(crate) fn ids(&self) -> impl Iterator<Item = &'a EntityId> {
        let fenced = self.fences.iter().map(|fence| &fence.entity_id);
        self.streams.iter().map(|stream| stream.id).chain(fenced)
    }

    /// Whether anything is stored, and not just checked.
    #[cfg(any(feature = "dynamodb", feature = "postgres"))]
    pub(crate) fn writes(&self) -> bool {
        !(self.streams.is_empty() && self.markers.is_empty() && self.extras.is_empty())
    }

    pub(crate) fn receipt(&self) -> Receipt {
        let positions = self
            .streams
            .iter()
            .map(|stream| Position::new(stream.id, stream.last));
        Receipt {
            positions: positions.collect(),
        }
    }
}

/// Checks the commits and fences against each other, and those that write no event.
fn check_members(transaction: &Transaction) -> Result<(), Error> {
    let (mut listed, mut fenced) = (BTreeSet::new(), BTreeSet::new());
    for commit in &transaction.commits {
        let id = &commit.entity_id;
        if !listed.insert(id) {
            return Err(invalid(id, "the transaction lists the stream twice"));
        }
        if commit.events.is_empty() && commit.snapshot.is_some() {
            let why = "a snapshot in a transaction needs events with it";
            return Err(invalid(id, why));
        }
    }
    for fence in &transaction.fences {
        let (id, head) = (&fence.entity_id, fence.head);
        if !fenced.insert(id) {
            return Err(invalid(id, "the transaction fences the stream twice"));
        }
        if !(0..i64::MAX).contains(&head.get()) {
            return Err(invalid(id, format!("a fence cannot stand at {head}")));
        }
    }
    Ok(())
}

/// The marker that a commit leaves, if any.
fn marker(commit: &Commit) -> Result<Option<Marker<'_>>, Error> {
    let (id, Some(once)) = (&commit.entity_id, &commit.once) else {
        return Ok(None);
    };
    id.validate()?;
    once::check_command_id(id, &once.command_id)?;
    let head = match (commit.events.last(), &commit.standstill) {
        (Some(last), _) => last.sequence,
        (None, Some(fence)) if fence.head >= Sequence::ZERO => fence.head,
        (None, _) => {
            let why = "a command without events needs the stream's head: use `Append::to_commit`";
            return Err(invalid(id, why));
        }
    };
    let is_idle = commit.events.is_empty();
    Ok(Some(Marker {
        id,
        once,
        head,
        is_idle,
    }))
}

/// Only a seal may say that it is one, and it needs an event to say so.
fn check_seal(commit: &Commit) -> Result<(), Error> {
    let marked = commit.events.iter().filter(|event| event.seals_stream());
    let why = match (commit.seals, commit.events.last()) {
        (true, None) => "a seal needs an event to carry it",
        (true, Some(last)) if last.sequence.get() == i64::MAX => "it is too long to be sealed",
        _ if marked.count() > usize::from(commit.seals) => {
            "an event has the metadata of a seal, which only `Commit::seal` may give it"
        }
        _ => return Ok(()),
    };
    Err(invalid(&commit.entity_id, why))
}

/// The failure to report for a transaction, given those of its streams and fences in order:
/// drift, then a seal, a gap and a conflict, and the earliest among equals.
pub(crate) fn worst(failures: impl IntoIterator<Item = Error>) -> Option<Error> {
    failures.into_iter().min_by_key(|error| match error.kind() {
        ErrorKind::StreamHeadDrift => 0,
        ErrorKind::Sealed => 1,
        ErrorKind::SequenceGap => 2,
        _ => 3,
    })
}
