//! An event, upcast and decoded at most once however many projections, rows and attempts need it.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use foldstream_log::{EntityId, Event, Sequence, Upcasters};

use crate::budget::payload_weight;
use crate::definition::{Definition, SourceDefinition, Value};
use crate::format::row;
use crate::mutex::lock;
use crate::reason::Brief;
use crate::store::Key;
use crate::user_code;

/// What an event costs to keep beside its payload: its metadata, its rows' keys, the maps it is in.
const OVERHEAD_BYTES: usize = 1_000;

pub(crate) struct SharedEvent {
    pub(crate) event: Event,
    weight: usize,
    /// Why the event could not be upcast.
    fault: Option<String>,
    decoded: Mutex<Decoded>,
}

#[derive(Default)]
struct Decoded {
    by_type: Vec<(TypeId, Result<Option<Value>, String>)>,
    /// By the address of the definition, which outlives every entry.
    readings: Vec<(usize, Arc<Reading>)>,
}

/// What an event means to one projection.
pub(crate) enum Reading {
    Addressed {
        source: usize,
        event: Value,
        rows: BTreeMap<String, Key>,
    },
    PassedOver,
    Failed(String),
}

impl Reading {
    pub(crate) fn rows(&self) -> impl Iterator<Item = (&String, &Key)> {
        let rows = match self {
            Self::Addressed { rows, .. } => Some(rows),
            Self::PassedOver | Self::Failed(_) => None,
        };
        rows.into_iter().flatten()
    }
}

impl SharedEvent {
    pub(crate) fn new(event: Event, upcasters: Option<&Upcasters>) -> Arc<Self> {
        let (event, fault) = match upcasters {
            None => (event, None),
            Some(upcasters) => {
                let mut shell = Event::new(
                    event.entity_id.clone(),
                    event.sequence,
                    &event.entity_type,
                    &event.event_type,
                    Vec::new(),
                );
                // Marks and effect windows go by these.
                shell
                    .metadata
                    .timestamp
                    .clone_from(&event.metadata.timestamp);
                shell
                    .metadata
                    .commit_id
                    .clone_from(&event.metadata.commit_id);
                match user_code::run("upcasting", || {
                    upcasters.apply(event).map_err(|error| error.to_string())
                }) {
                    Ok(event) => (event, None),
                    Err(reason) => (shell, Some(reason)),
                }
            }
        };
        Arc::new(Self {
            weight: OVERHEAD_BYTES + payload_weight(&event.payload) + 3 * event.id.len(),
            event,
            fault,
            decoded: Mutex::default(),
        })
    }

    pub(crate) fn stream(&self) -> &EntityId {
        &self.event.entity_id
    }

    pub(crate) fn sequence(&self) -> Sequence {
        self.event.sequence
    }

    pub(crate) fn weight(&self) -> usize {
        self.weight
    }

    pub(crate) fn read(&self, definition: &Definition) -> Arc<Reading> {
        let reader = std::ptr::from_ref(definition).addr();
        let mut known = lock(&self.decoded);
        if let Some((_, reading)) = known.readings.iter().find(|(known, _)| *known == reader) {
            return Arc::clone(reading);
        }
        let reading = Arc::new(
            self.interpret(definition, &mut known)
                .unwrap_or_else(Reading::Failed),
        );
        known.readings.push((reader, Arc::clone(&reading)));
        reading
    }

    fn interpret(&self, definition: &Definition, known: &mut Decoded) -> Result<Reading, String> {
        let Some(place) = definition.source_of(&self.event.entity_type) else {
            return Ok(Reading::PassedOver);
        };
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let source = &definition.sources[place];
        let Some(event) = self.decode(source, known)? else {
            return match source.strict {
                true => Err(format!(
                    "the source is strict, and does not know event type {:?}",
                    Brief(&self.event.event_type)
                )),
                false => Ok(Reading::PassedOver),
            };
        };
        let keys = user_code::run("finding the event's rows", || {
            Ok((source.address)(&event, &self.event))
        })?;
        let located = keys
            .into_iter()
            .map(|key| row::locate(definition, &key).map(|location| (key, location)));
        let rows: BTreeMap<_, _> = located.collect::<Result<_, _>>()?;
        Ok(Reading::Addressed {
            source: place,
            event,
            rows,
        })
    }

    fn decode(
        &self,
        source: &SourceDefinition,
        known: &mut Decoded,
    ) -> Result<Option<Value>, String> {
        if let Some((_, decoded)) = known
            .by_type
            .iter()
            .find(|(kind, _)| *kind == source.event_type)
        {
            return decoded.clone();
        }
        let decoded = user_code::run("decoding", || (source.decode)(&self.event));
        known.by_type.push((source.event_type, decoded.clone()));
        decoded
    }
}
