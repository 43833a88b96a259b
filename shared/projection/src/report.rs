//! What the engine did.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Mutex;

use foldstream_log::{EntityId, Sequence};

use crate::mutex::lock;
use crate::{Consumer, Error, ErrorKind, RowId};

/// What became of a row's events. Where they differ, the later variant stands for the row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum RowOutcome {
    /// The row had them already.
    AlreadyApplied,
    /// A `latest` source has taken a newer event.
    Superseded,
    /// The projection rejected them.
    Rejected,
    /// They changed the row.
    Applied,
    /// One could not be folded and its stream is parked, or an outage or the deadline stopped the work.
    Failed,
}

/// An event that a consumer cannot handle, however often it is delivered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// Who failed.
    pub consumer: Consumer,
    /// The event's stream.
    pub stream: EntityId,
    /// The event's sequence.
    pub sequence: Sequence,
    /// Why.
    pub reason: String,
}

/// Counts of what happened, for metrics. An event counts once for each row that it addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Events that changed a row.
    pub folded: u64,
    /// Events that a projection rejected.
    pub rejected: u64,
    /// Events of a type that the source does not know, and skipped ones.
    pub passed_over: u64,
    /// Events read from the log because they were not delivered.
    pub gap_filled: u64,
    /// Writes that lost a race or were throttled.
    pub conflicts: u64,
    /// Streams that were parked, or parked further.
    pub parked: u64,
    /// Parked streams that a retry healed.
    pub healed: u64,
    /// Events sent to a FIFO destination.
    pub published: u64,
    /// Effects put in an outbox.
    pub effects_stored: u64,
    /// Effects left out because their event lies outside the effect window.
    pub effects_muted: u64,
    /// Effects that their destination took.
    pub effects_sent: u64,
    /// Attempts at an effect that failed.
    pub effects_failed: u64,
    /// Effects that were parked.
    pub effects_parked: u64,
    /// Timers whose effect was put in an outbox.
    pub timers_fired: u64,
    /// Timers that were set when their time had passed, which the next sweep fires.
    pub timers_due: u64,
    /// Commands of processes that their aggregate rejected. Their effects count as sent.
    pub commands_rejected: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.folded += other.folded;
        self.rejected += other.rejected;
        self.passed_over += other.passed_over;
        self.gap_filled += other.gap_filled;
        self.conflicts += other.conflicts;
        self.parked += other.parked;
        self.healed += other.healed;
        self.published += other.published;
        self.effects_stored += other.effects_stored;
        self.effects_muted += other.effects_muted;
        self.effects_sent += other.effects_sent;
        self.effects_failed += other.effects_failed;
        self.effects_parked += other.effects_parked;
        self.timers_fired += other.timers_fired;
        self.timers_due += other.timers_due;
        self.commands_rejected += other.commands_rejected;
    }
}

/// The result of handling a batch of delivered events, or of a sweep.
#[derive(Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct Report {
    /// The places in the batch, ascending, of the events that must be delivered again. Every other
    /// event is done, or a stored note says that it is not.
    pub unfinished: Vec<usize>,
    /// Each row that the batch addressed.
    pub rows: BTreeMap<RowId, RowOutcome>,
    /// The streams that were parked, each at its lowest failure.
    pub parked: Vec<Failure>,
    /// The outages and deadlines that left work undone: the first few.
    pub errors: Vec<Error>,
    /// What happened.
    pub counts: Counts,
}

/// In an outage every row fails alike, so a few errors say it all.
const MAX_ERRORS: usize = 10;

impl Report {
    /// Whether the event at this place in the batch may be acknowledged.
    pub fn is_done(&self, place: usize) -> bool {
        self.unfinished.binary_search(&place).is_err()
    }

    pub(crate) fn error(&mut self, error: Error) {
        let text = error.to_string();
        let has_room = self.errors.len() < MAX_ERRORS || error.kind() == ErrorKind::OutOfTime;
        if has_room && self.errors.iter().all(|known| known.to_string() != text) {
            self.errors.push(error);
        }
    }

    pub(crate) fn row(&mut self, row: RowId, outcome: RowOutcome) {
        let known = self.rows.entry(row).or_insert(outcome);
        *known = outcome.max(*known);
    }

    /// Adds all but `unfinished`, which only the whole delivery can tell.
    pub(crate) fn merge(&mut self, other: Self) {
        other
            .rows
            .into_iter()
            .for_each(|(row, outcome)| self.row(row, outcome));
        self.parked.extend(other.parked);
        other.errors.into_iter().for_each(|error| self.error(error));
        self.counts += other.counts;
    }
}

/// A report that concurrent work adds to as it goes, so that it holds when the deadline cuts in.
#[derive(Default)]
pub(crate) struct Tally(Mutex<Report>);

impl Tally {
    pub(crate) fn with<T>(&self, change: impl FnOnce(&mut Report) -> T) -> T {
        change(&mut lock(&self.0))
    }

    pub(crate) fn count(&self, change: impl FnOnce(&mut Counts)) {
        self.with(|report| change(&mut report.counts));
    }

    /// Keeps the error, if there is one.
    pub(crate) fn check<T>(&self, result: Result<T, Error>) -> Option<T> {
        result
            .map_err(|error| self.with(|report| report.error(error)))
            .ok()
    }

    /// Why work was left open.
    pub(crate) fn first_error(&self) -> Error {
        self.with(|report| report.errors.first().cloned())
            .unwrap_or_else(Error::out_of_time)
    }

    pub(crate) fn take(&self) -> Report {
        self.with(std::mem::take)
    }
}
