//! One stream's events and snapshot, checked and ready for any back end to store.

use std::cmp::Ordering;

use crate::error::Unmoved;
use crate::{Commit, EntityId, Error, ErrorKind, Event, Sequence, Snapshot, id};

pub(crate) struct StreamWrite<'a> {
    pub(crate) id: &'a EntityId,
    #[cfg_attr(
        not(any(feature = "dynamodb", feature = "postgres")),
        expect(dead_code)
    )]
    pub(crate) entity_type: &'a str,
    pub(crate) first: Sequence,
    pub(crate) last: Sequence,
    pub(crate) seals: bool,
    /// Each event, and its payload as text.
    pub(crate) events: Vec<(&'a Event, &'a str)>,
    pub(crate) snapshot: Option<SnapshotWrite<'a>>,
}

pub(crate) struct SnapshotWrite<'a> {
    pub(crate) id: &'a EntityId,
    pub(crate) entity_type: &'a str,
    pub(crate) counter: i64,
    pub(crate) event_sequence: Sequence,
    pub(crate) payload: &'a str,
}

pub(crate) fn invalid(id: &EntityId, why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidCommit, why).in_stream(id)
}

fn payload_text<'a>(id: &EntityId, payload: &'a [u8]) -> Result<&'a str, Error> {
    str::from_utf8(payload).map_err(|error| {
        let (at, bytes) = (error.valid_up_to(), payload.len());
        Error::argument(format!(
            "a payload must be UTF-8, and byte {at} of {bytes} is not"
        ))
        .in_stream(id)
    })
}

impl<'a> StreamWrite<'a> {
    pub(crate) fn new(commit: &'a Commit) -> Result<Option<Self>, Error> {
        let id = &commit.entity_id;
        let (Some(first), Some(last)) = (commit.events.first(), commit.events.last()) else {
            return Ok(None);
        };
        id.check_length()?;
        check_run(id, first, &commit.events)?;
        if let Some((counter @ ..1, _)) = commit.snapshot {
            return Err(invalid(
                id,
                format!("snapshot counters start at 1, not at {counter}"),
            ));
        }
        id.validate()?;
        let (entity_type, first, last) = (&*first.entity_type, first.sequence, last.sequence);
        let events = commit
            .events
            .iter()
            .map(|e| Ok((e, payload_text(id, &e.payload)?)));
        let events = events.collect::<Result<_, Error>>()?;
        let snapshot = match &commit.snapshot {
            Some((counter, payload)) => Some(SnapshotWrite {
                id,
                entity_type,
                counter: *counter,
                event_sequence: last,
                payload: payload_text(id, payload)?,
            }),
            None => None,
        };
        Ok(Some(Self {
            id,
            entity_type,
            first,
            last,
            seals: commit.seals,
            events,
            snapshot,
        }))
    }

    /// The failure of this write on a healthy stream whose head is `head`.
    pub(crate) fn refusal(&self, head: Sequence) -> Error {
        match head.cmp(&self.first.previous()) {
            Ordering::Less => Error::gap(self.id, head, self.first),
            Ordering::Equal => Error::conflict(self.id).caused_by(Unmoved),
            Ordering::Greater => Error::conflict(self.id),
        }
    }
}

fn check_run(id: &EntityId, first: &Event, events: &[Event]) -> Result<(), Error> {
    if first.sequence.get() < 1 {
        return Err(invalid(
            id,
            format!("sequences start at 1, not at {}", first.sequence),
        ));
    }
    let mut previous = first.sequence.previous();
    for event in events {
        let sequence = event.sequence;
        let why = if event.entity_id != *id {
            "belongs to another stream"
        } else if event.entity_type != first.entity_type {
            "has another entity type than the first"
        } else if previous.get().checked_add(1) != Some(sequence.get()) {
            "does not follow the one before it"
        } else if event.id != id::event_id(id, sequence) {
            "has an id that is not `{entityId}:{sequence}`"
        } else {
            previous = sequence;
            continue;
        };
        return Err(invalid(id, format!("event {sequence} {why}")));
    }
    Ok(())
}

impl<'a> SnapshotWrite<'a> {
    /// Checks a snapshot that is written outside a commit.
    pub(crate) fn new(snapshot: &'a Snapshot) -> Result<Self, Error> {
        let id = &snapshot.entity_id;
        id.validate()?;
        let (counter, event_sequence) = (snapshot.counter, snapshot.event_sequence);
        if counter < 1 || event_sequence < Sequence::ZERO {
            let message = format!(
                "a snapshot's counter starts at 1 and its event sequence at 0, \
                 and this one has {counter} and {event_sequence}"
            );
            return Err(Error::argument(message).in_stream(id));
        }
        let (entity_type, payload) = (&*snapshot.entity_type, payload_text(id, &snapshot.payload)?);
        Ok(Self {
            id,
            entity_type,
            counter,
            event_sequence,
            payload,
        })
    }

    pub(crate) fn to_snapshot(&self) -> Snapshot {
        Snapshot::new(
            self.id,
            self.entity_type,
            self.counter,
            self.event_sequence,
            self.payload,
        )
    }
}
