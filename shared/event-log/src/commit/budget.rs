//! What fits one transaction.

use crate::commit::action::{Action, CONTROL_ACTIONS};
use crate::commit::writes::SnapshotWrite;
use crate::{Details, Error, ErrorKind, Extra, Snapshot};

/// The most actions in one transaction: DynamoDB's limit. Two are checks of control items; each
/// event, snapshot, fence, written stream, marker and extra write takes one more.
pub const MAX_ACTIONS: usize = 100;

/// The most bytes in one transaction: a margin below DynamoDB's 4 MB.
pub const MAX_COMMIT_BYTES: usize = 3_800_000;

/// The most bytes in one event or snapshot, with its key and metadata: a margin below DynamoDB's
/// 400 KB.
pub const MAX_ACTION_BYTES: usize = 380_000;

/// The most events in a commit to one stream. A snapshot takes the place of one.
pub const MAX_EVENTS_PER_COMMIT: usize = MAX_ACTIONS - CONTROL_ACTIONS - 1;

/// Room for the `ttl` attribute that a back end may add to a snapshot: its name and any int64.
const TTL_BYTES: usize = 22;

/// A snapshot, measured against the limit for one item of a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotSize {
    /// Its bytes, with its key and room for an expiry time.
    pub bytes: usize,
    /// The most that a commit takes.
    pub limit: usize,
}

impl SnapshotSize {
    /// Whether it is within the limit.
    pub fn fits(self) -> bool {
        self.bytes <= self.limit
    }
}

impl Snapshot {
    /// Measures the snapshot as it would be stored. No back end is asked.
    pub fn size(&self) -> SnapshotSize {
        let empty = SnapshotWrite {
            id: &self.entity_id,
            entity_type: &self.entity_type,
            counter: self.counter,
            event_sequence: self.event_sequence,
            payload: "",
        };
        SnapshotSize {
            bytes: Action::snapshot_put(&empty, None).size() + self.payload.len() + TTL_BYTES,
            limit: MAX_ACTION_BYTES,
        }
    }
}

pub(crate) fn check(ours: &[Action<'_>], extras: &[Extra]) -> Result<(), Error> {
    let actions = ours.len() + extras.len();
    let sizes = || (ours.iter().map(Action::size)).chain(extras.iter().map(|extra| extra.bytes));
    let (bytes, largest_action) = (sizes().sum(), sizes().max().unwrap_or(0));
    if actions <= MAX_ACTIONS && bytes <= MAX_COMMIT_BYTES && largest_action <= MAX_ACTION_BYTES {
        return Ok(());
    }
    let mut message = format!(
        "the commit is too large: {actions} actions (limit {MAX_ACTIONS}), {bytes} bytes (limit \
         {MAX_COMMIT_BYTES}), {largest_action} bytes in its largest item (limit {MAX_ACTION_BYTES})"
    );
    let oversized = sizes().position(|size| size == largest_action && size > MAX_ACTION_BYTES);
    if let Some(at) = oversized {
        message += &match ours.get(at) {
            Some(action) => format!(", which is {}", action.name()),
            None => format!(", which is extra write {}", at - ours.len()),
        };
    }
    let error = Error::new(ErrorKind::CommitTooLarge, message).with_details(Details::Budget {
        actions,
        bytes,
        largest_action,
    });
    Err(match oversized.and_then(|at| ours.get(at)?.stream) {
        Some(id) => error.in_stream(id),
        None => error,
    })
}
