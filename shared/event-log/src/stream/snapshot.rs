//! A stream's saved state.

use serde::Deserialize;

use crate::json::{self, Bytes, Object};
use crate::{Details, EntityId, Error, ErrorKind, Sequence};

/// The state of an entity after some event. A stream has at most one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The stream.
    pub entity_id: EntityId,
    /// The kind of entity.
    pub entity_type: String,
    /// Which of the stream's snapshots this is: 1, 2, and so on.
    pub counter: i64,
    /// The last event that it includes.
    pub event_sequence: Sequence,
    /// The state, in the application's own encoding. It must be UTF-8.
    pub payload: Vec<u8>,
}

impl Snapshot {
    /// The stream's snapshot number `counter`, which includes the events to `event_sequence`.
    pub fn new(
        entity_id: impl Into<EntityId>,
        entity_type: impl Into<String>,
        counter: i64,
        event_sequence: Sequence,
        payload: impl Into<Vec<u8>>,
    ) -> Self {
        Self {
            entity_id: entity_id.into(),
            entity_type: entity_type.into(),
            counter,
            event_sequence,
            payload: payload.into(),
        }
    }

    /// The snapshot as evt's JSON, with the payload in base64.
    pub fn to_json(&self) -> String {
        let mut out = String::from(r#"{"entityType":"#);
        json::push_string(&mut out, &self.entity_type);
        out.push_str(r#","entityID":"#);
        json::push_string(&mut out, self.entity_id.as_str());
        out.push_str(r#","sequence":"#);
        json::push_integer(&mut out, self.counter);
        out.push_str(r#","eventSequence":"#);
        json::push_integer(&mut out, self.event_sequence.get());
        out.push_str(r#","payload":"#);
        json::push_bytes(&mut out, &self.payload);
        out.push('}');
        out
    }

    /// Reads snapshot JSON. Missing keys and `null` give the defaults.
    ///
    /// # Errors
    ///
    /// `InvalidJson` for malformed text, a value of the wrong type or a repeated key.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        let fields: Option<Object<Fields>> =
            json::parse(text).map_err(|why| Error::json("snapshot", why))?;
        let fields = fields.unwrap_or_default().0;
        Ok(Self::new(
            fields.entity_id.unwrap_or_default(),
            fields.entity_type.unwrap_or_default(),
            fields.sequence.unwrap_or_default(),
            fields.event_sequence.unwrap_or_default(),
            fields.payload.unwrap_or_default().0,
        ))
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    entity_type: Option<String>,
    #[serde(rename = "entityID")]
    entity_id: Option<EntityId>,
    sequence: Option<i64>,
    event_sequence: Option<Sequence>,
    payload: Option<Bytes>,
}

/// Refuses to compact events that the snapshot cannot replace.
pub(crate) fn check_covered(
    id: &EntityId,
    snapshot: Option<&Snapshot>,
    through: Sequence,
) -> Result<(), Error> {
    let covered = snapshot.map(|snapshot| snapshot.event_sequence);
    let message = match covered {
        Some(covered) if covered >= through => return Ok(()),
        Some(covered) => {
            format!("cannot compact through {through}: the snapshot ends at {covered}")
        }
        None => format!("cannot compact through {through}: the stream has no snapshot"),
    };
    Err(Error::new(ErrorKind::CompactionUncovered, message)
        .in_stream(id)
        .with_details(Details::Uncovered { through, covered }))
}
