//! A stored event and its JSON form.

use serde::Deserialize;

use crate::json::{self, Bytes, Object};
use crate::stream::metadata;
use crate::{Details, EntityId, Error, ErrorKind, Metadata, Position, ReplayPhase, Sequence, id};

/// One fact in a stream.
///
/// ```
/// use foldstream_log::{Event, Sequence};
///
/// let event = Event::new("order-1", Sequence::new(2), "order", "order:cancelled", "{}");
/// assert_eq!(event.id, "order-1:2");
/// assert_eq!(Event::from_json(&event.to_json())?, event);
/// # Ok::<(), foldstream_log::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// `{entityId}:{sequence}`.
    pub id: String,
    /// The stream.
    pub entity_id: EntityId,
    /// The place in the stream, from 1.
    pub sequence: Sequence,
    /// The kind of entity, such as `order`.
    pub entity_type: String,
    /// The kind of event, such as `order:placed`.
    pub event_type: String,
    /// The version of the payload's schema, from 1.
    pub version: i64,
    /// The content, usually JSON. Its bytes are stored and returned untouched.
    pub payload: Vec<u8>,
    /// The circumstances of the commit.
    pub metadata: Metadata,
}

impl Event {
    /// An event at version 1 with default metadata.
    pub fn new(
        entity_id: impl Into<EntityId>,
        sequence: Sequence,
        entity_type: impl Into<String>,
        event_type: impl Into<String>,
        payload: impl Into<Vec<u8>>,
    ) -> Self {
        let entity_id = entity_id.into();
        Self {
            id: id::event_id(&entity_id, sequence),
            entity_id,
            sequence,
            entity_type: entity_type.into(),
            event_type: event_type.into(),
            version: 1,
            payload: payload.into(),
            metadata: Metadata::default(),
        }
    }

    /// The event's stream and sequence.
    pub fn position(&self) -> Position {
        Position::new(&self.entity_id, self.sequence)
    }

    /// When the event was committed, if its timestamp is there and is an RFC 3339 time.
    pub fn time(&self) -> Option<jiff::Timestamp> {
        self.metadata.timestamp.parse().ok()
    }

    /// Checks that it has an entity type and a type. Another writer's may not, and then no code
    /// can tell whether it is meant for it.
    ///
    /// # Errors
    ///
    /// `InvalidRecord`, naming the one that it lacks.
    pub fn check_types(&self) -> Result<(), Error> {
        let types = [
            ("entityType", &self.entity_type),
            ("type", &self.event_type),
        ];
        match types.iter().find(|(_, it)| it.is_empty()) {
            None => Ok(()),
            Some((name, _)) => {
                let why = format!("`{name}` is missing or empty");
                Err(Error::broken_event(&self.entity_id, self.sequence, why))
            }
        }
    }

    /// The event as JSON, with the payload in base64: the `detail` of its envelope.
    pub fn to_json(&self) -> String {
        let mut out = String::with_capacity(self.json_capacity());
        self.push_json(&mut out);
        out
    }

    /// Reads event JSON. Missing keys and `null` give the defaults; unknown keys are dropped.
    ///
    /// # Errors
    ///
    /// `InvalidJson` for malformed text, a value of the wrong type or a repeated key.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        let fields: Option<Object<Fields>> =
            json::parse(text).map_err(|why| Error::json("event", why))?;
        Ok(fields.unwrap_or_default().0.into())
    }

    pub(crate) fn json_capacity(&self) -> usize {
        const KEYS_AND_NUMBERS: usize = 128;
        let names = 2 * self.id.len() + self.event_type.len() + self.entity_type.len();
        KEYS_AND_NUMBERS + names + self.payload.len().div_ceil(3) * 4 + metadata::TYPICAL_BYTES
    }

    pub(crate) fn push_json(&self, out: &mut String) {
        out.push_str(r#"{"id":"#);
        json::push_string(out, &self.id);
        out.push_str(r#","sequence":"#);
        json::push_integer(out, self.sequence.get());
        out.push_str(r#","type":"#);
        json::push_string(out, &self.event_type);
        out.push_str(r#","version":"#);
        json::push_integer(out, self.version);
        out.push_str(r#","entityId":"#);
        json::push_string(out, self.entity_id.as_str());
        out.push_str(r#","entityType":"#);
        json::push_string(out, &self.entity_type);
        out.push_str(r#","payload":"#);
        json::push_bytes(out, &self.payload);
        out.push_str(r#","metadata":"#);
        self.metadata.push_json(out);
        out.push('}');
    }

    pub(crate) fn replay_error(&self, phase: ReplayPhase, why: impl std::fmt::Display) -> Error {
        let (sequence, version) = (self.sequence, self.version);
        let event_type = self.event_type.clone();
        let verb = match phase {
            ReplayPhase::Upcast => "upcast",
            ReplayPhase::Decode => "decode",
        };
        let message =
            format!("cannot {verb} event {sequence} ({event_type:?}, version {version}): {why}");
        Error::new(ErrorKind::Replay, message)
            .in_stream(&self.entity_id)
            .with_details(Details::Replay {
                sequence,
                event_type,
                version,
                phase,
            })
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Fields {
    id: Option<String>,
    sequence: Option<Sequence>,
    #[serde(rename = "type")]
    event_type: Option<String>,
    version: Option<i64>,
    entity_id: Option<EntityId>,
    entity_type: Option<String>,
    payload: Option<Bytes>,
    metadata: Option<Object<metadata::Fields>>,
}

impl From<Fields> for Event {
    fn from(fields: Fields) -> Self {
        Self {
            id: fields.id.unwrap_or_default(),
            entity_id: fields.entity_id.unwrap_or_default(),
            sequence: fields.sequence.unwrap_or_default(),
            entity_type: fields.entity_type.unwrap_or_default(),
            event_type: fields.event_type.unwrap_or_default(),
            version: fields.version.unwrap_or_default(),
            payload: fields.payload.unwrap_or_default().0,
            metadata: fields.metadata.unwrap_or_default().0.into(),
        }
    }
}

/// An event that has no place in a stream yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NewEvent {
    /// The kind of event.
    pub event_type: String,
    /// The version of the payload's schema, from 1.
    pub version: i64,
    /// The content. It must be UTF-8.
    pub payload: Vec<u8>,
}

impl NewEvent {
    /// An event at version 1.
    pub fn new(event_type: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self {
            event_type: event_type.into(),
            version: 1,
            payload: payload.into(),
        }
    }

    /// Sets the version.
    #[must_use]
    pub fn with_version(mut self, version: i64) -> Self {
        self.version = version;
        self
    }

    /// Gives the event a place, and default metadata.
    pub fn at(
        self,
        entity_id: impl Into<EntityId>,
        sequence: Sequence,
        entity_type: impl Into<String>,
    ) -> Event {
        let mut event = Event::new(
            entity_id,
            sequence,
            entity_type,
            self.event_type,
            self.payload,
        );
        event.version = self.version;
        event
    }
}
