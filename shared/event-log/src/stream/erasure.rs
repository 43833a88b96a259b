//! The record of an erasure, and what a rewritten event must keep.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::commit::writes::SnapshotWrite;
use crate::{EntityId, Error, Event, Sequence, Snapshot};

/// Says that a stream's personal data was erased, and how. It holds none of that data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Erasure {
    /// The stream.
    pub entity_id: EntityId,
    /// When it was asked for.
    pub at: Timestamp,
    /// The last event that it covers.
    pub through: Sequence,
    /// The latest time among those events. A later event under one of their numbers came after a
    /// restore, and is not covered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub newest: Option<Timestamp>,
    /// Whether `principalId` and `address` went too.
    pub principal: bool,
    /// Whether events that the application cannot read lost their whole payload.
    pub unreadable: bool,
    /// False while it runs, and if it stopped or left something behind.
    pub finished: bool,
}

impl Erasure {
    /// An erasure of payloads alone that has not finished.
    pub fn new(entity_id: impl Into<EntityId>, at: Timestamp, through: Sequence) -> Self {
        Self {
            entity_id: entity_id.into(),
            at,
            through,
            newest: None,
            principal: false,
            unreadable: false,
            finished: false,
        }
    }

    /// Whether this event of the stream is one of those that it is about.
    pub fn covers(&self, event: &Event) -> bool {
        event.sequence <= self.through && self.newest.is_none_or(|it| event.time() <= Some(it))
    }

    /// The stored form.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Reads the stored form.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if it is malformed.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        crate::json::parse(text)
            .map_err(|why| Error::record(format!("the record of an erasure is malformed: {why}")))
    }
}

/// Refuses a rewrite that would make it another event, and gives the new payload as text.
/// Checkpoints, effect windows and seals go by the rest of the metadata.
pub(crate) fn check_rewrite<'a>(old: &Event, new: &'a Event) -> Result<&'a str, Error> {
    old.entity_id.validate()?;
    let mut allowed = old.clone();
    (allowed.version, allowed.payload) = (new.version, new.payload.clone());
    if new.metadata.principal_id.is_none() {
        allowed.metadata.principal_id = None;
    }
    if new.metadata.address.is_none() {
        allowed.metadata.address = None;
    }
    let payload = str::from_utf8(&new.payload).ok();
    payload.filter(|_| allowed == *new).ok_or_else(|| {
        let message = "a rewrite can only give an event another version and UTF-8 payload, and take away its principal and address";
        Error::argument(message).in_stream(&old.entity_id)
    })
}

/// Checks the replacement for the snapshot of a stream with this head.
pub(crate) fn check_snapshot<'a>(
    id: &EntityId,
    new: Option<&'a Snapshot>,
    head: Sequence,
) -> Result<Option<SnapshotWrite<'a>>, Error> {
    id.validate()?;
    match new.map(SnapshotWrite::new).transpose()? {
        Some(new) if new.id != id => {
            Err(Error::argument("the snapshot is another stream's").in_stream(id))
        }
        Some(new) if new.event_sequence > head => {
            Err(Error::drift(id, Some(head), new.event_sequence))
        }
        new => Ok(new),
    }
}

/// Whether `new` may take the place of `stored`, which was read with this counter. A compaction
/// may rely on all that the stored one includes.
pub(crate) fn may_replace(stored: Option<&Snapshot>, counter: i64, new: Option<&Snapshot>) -> bool {
    let includes_as_much =
        |(old, new): (&Snapshot, &Snapshot)| old.event_sequence <= new.event_sequence;
    stored.map_or(0, |it| it.counter) == counter && stored.zip(new).is_none_or(includes_as_much)
}
