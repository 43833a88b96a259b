//! Events, commits and an aggregate to test with.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use foldstream_log::{
    Aggregate, Append, Commit, Details, DomainEvent, Error, ErrorKind, Event, EventLog, Fence,
    Metadata, NewEvent, Read, Retry, Sequence, Snapshot, Transaction,
};
use serde::{Deserialize, Serialize};

pub const ACCOUNT: &str = "account";

/// Enough for every writer of a race to win in the end.
pub const PERSISTENT: Retry =
    Retry::attempts(1000).with_pauses(Duration::from_millis(5), Duration::from_millis(400));

pub fn at(sequence: i64) -> Sequence {
    Sequence::new(sequence)
}

pub fn deposit(cents: i64) -> NewEvent {
    NewEvent::new("account:deposited", format!(r#"{{"cents":{cents}}}"#))
}

/// One deposit at the end of the stream.
pub fn append(id: &str, cents: i64) -> Append {
    Append::new(id, ACCOUNT).event(deposit(cents))
}

/// Deposits of as many cents as their sequence, under a new commit id.
pub fn events(id: &str, sequences: RangeInclusive<i64>) -> Vec<Event> {
    let stamp = Metadata::stamped(
        jiff::Timestamp::UNIX_EPOCH,
        ulid::Ulid::generate().to_string(),
    );
    let event = |sequence| {
        let mut event = deposit(sequence).at(id, at(sequence), ACCOUNT);
        event.metadata = stamp.clone();
        event
    };
    sequences.map(event).collect()
}

pub fn commit(id: &str, sequences: RangeInclusive<i64>) -> Commit {
    Commit::new(id, events(id, sequences))
}

pub fn write(id: &str, sequences: RangeInclusive<i64>) -> Transaction {
    commit(id, sequences).into()
}

/// A commit of one new event, after `edit` has had its way with it.
pub fn write_edited(id: &str, edit: impl FnOnce(&mut Event)) -> Transaction {
    let mut events = events(id, 1..=1);
    edit(&mut events[0]);
    Commit::new(id, events).into()
}

pub fn fence(id: &str, head: i64) -> Fence {
    Fence::new(id, ACCOUNT, at(head))
}

pub fn snapshot(id: &str, counter: i64, event_sequence: i64) -> Snapshot {
    Snapshot::new(id, ACCOUNT, counter, at(event_sequence), "{}")
}

pub fn numbers(events: &[Event]) -> Vec<i64> {
    events.iter().map(|event| event.sequence.get()).collect()
}

/// The sequences that a stream holds.
pub async fn stored(log: &dyn EventLog, id: &str) -> Vec<i64> {
    numbers(&log.read_all(Read::new(id)).await.unwrap())
}

#[track_caller]
pub fn refused<T: Debug>(result: Result<T, Error>, kind: ErrorKind) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// The stored and the derived head of a drift error.
#[track_caller]
pub fn drift<T: Debug>(result: Result<T, Error>) -> (Option<i64>, i64) {
    let error = refused(result, ErrorKind::StreamHeadDrift);
    assert!(!error.is_retryable());
    let Some(&Details::Drift {
        stored, derived, ..
    }) = error.details()
    else {
        panic!("{error:?}")
    };
    (stored.map(Sequence::get), derived.get())
}

/// The actions, the bytes and the largest action's bytes of a commit that is too large.
#[track_caller]
pub fn budget<T: Debug>(result: Result<T, Error>) -> (usize, usize, usize) {
    let error = refused(result, ErrorKind::CommitTooLarge);
    let Some(&Details::Budget {
        actions,
        bytes,
        largest_action,
        ..
    }) = error.details()
    else {
        panic!("{error:?}")
    };
    (actions, bytes, largest_action)
}

/// The sequences on either side of the hole of a gap error.
#[track_caller]
pub fn gap<T: Debug>(result: Result<T, Error>) -> (i64, i64) {
    let error = refused(result, ErrorKind::SequenceGap);
    assert!(error.is_retryable() && error.is_conflict());
    let Some(&Details::Gap { after, found, .. }) = error.details() else {
        panic!("{error:?}")
    };
    (after.get(), found.get())
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum AccountEvent {
    #[serde(rename = "account:deposited")]
    Deposited { cents: i64 },
    #[serde(rename = "account:noted")]
    Noted { note: String },
}

impl DomainEvent for AccountEvent {
    const ENTITY_TYPE: &'static str = ACCOUNT;
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub cents: i64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub notes: String,
}

pub enum Command {
    /// One event for each amount.
    Deposit(Vec<i64>),
    Note(String),
}

impl Aggregate for Account {
    type Event = AccountEvent;
    type Command = Command;
    type Rejection = &'static str;

    fn decide(&self, command: &Command) -> Result<Vec<AccountEvent>, &'static str> {
        match command {
            Command::Deposit(all) if self.cents + all.iter().sum::<i64>() < 0 => Err("overdrawn"),
            Command::Deposit(all) => Ok(all
                .iter()
                .map(|&cents| AccountEvent::Deposited { cents })
                .collect()),
            Command::Note(note) => Ok(vec![AccountEvent::Noted { note: note.clone() }]),
        }
    }

    fn evolve(&mut self, event: &AccountEvent) {
        match event {
            AccountEvent::Deposited { cents } => self.cents += cents,
            AccountEvent::Noted { note } => self.notes += note,
        }
    }

    fn is_closed(&self) -> bool {
        self.notes == "closed"
    }
}
