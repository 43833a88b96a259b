//! Names for streams and for places in them.

use std::borrow::Borrow;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The name of a stream. Ids are ordered by their UTF-8 bytes.
///
/// Any text makes an id; writes refuse those that fail [`EntityId::validate`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EntityId(String);

impl EntityId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for EntityId {
    fn from(id: &str) -> Self {
        Self(id.to_owned())
    }
}

impl From<String> for EntityId {
    fn from(id: String) -> Self {
        Self(id)
    }
}

impl From<&EntityId> for EntityId {
    fn from(id: &EntityId) -> Self {
        id.clone()
    }
}

impl From<EntityId> for String {
    fn from(id: EntityId) -> Self {
        id.0
    }
}

impl AsRef<str> for EntityId {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for EntityId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for EntityId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// An event's number in its stream. The first event is 1.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Sequence(i64);

impl Sequence {
    /// The place before the first event: the head of an empty stream.
    pub const ZERO: Self = Self(0);

    /// The sequence with this number.
    pub const fn new(number: i64) -> Self {
        Self(number)
    }

    /// The number.
    pub const fn get(self) -> i64 {
        self.0
    }

    /// The sequence after this one. Saturates at `i64::MAX`.
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// The sequence before this one. Saturates at `i64::MIN`.
    #[must_use]
    pub const fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

impl fmt::Display for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A place in a stream. An append returns the position of the last event that it wrote.
///
/// It displays as that event's id, `{entityId}:{sequence}`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    /// The stream.
    pub entity_id: EntityId,
    /// The place in it.
    pub sequence: Sequence,
}

impl Position {
    /// The position of `sequence` in the stream `entity_id`.
    pub fn new(entity_id: impl Into<EntityId>, sequence: Sequence) -> Self {
        let entity_id = entity_id.into();
        Self {
            entity_id,
            sequence,
        }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&event_id(&self.entity_id, self.sequence))
    }
}

pub(crate) fn event_id(entity_id: &EntityId, sequence: Sequence) -> String {
    // A colon and the longest int64.
    let mut id = String::with_capacity(entity_id.0.len() + 21);
    id.push_str(&entity_id.0);
    id.push(':');
    crate::json::push_integer(&mut id, sequence.0);
    id
}
