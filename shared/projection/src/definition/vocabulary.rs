//! The event types that an application reads, and whether its upcasters fit them.

use std::any::TypeId;

use foldstream_log::{DomainEvent, Event, Upcasters};

/// What one [`DomainEvent`] enum reads.
#[derive(Clone, Copy)]
pub(crate) struct Vocabulary {
    pub(crate) enum_id: TypeId,
    pub(crate) entity_type: &'static str,
    pub(crate) event_types: &'static [&'static str],
    version: fn(&str) -> i64,
    /// Says why an event of one of these types does not decode.
    pub(crate) check: fn(&Event) -> Result<(), String>,
}

impl Vocabulary {
    pub(crate) fn of<E: DomainEvent>() -> Self {
        Self {
            enum_id: TypeId::of::<E>(),
            entity_type: E::ENTITY_TYPE,
            event_types: foldstream_log::event_types::<E>().unwrap_or_default(),
            version: E::version,
            check: |event| event.decode::<E>().map(drop).map_err(|it| it.to_string()),
        }
    }

    /// For a source that decodes nothing.
    pub(crate) fn any(entity_type: &'static str) -> Self {
        Self {
            enum_id: TypeId::of::<()>(),
            entity_type,
            event_types: &[],
            version: |_| 1,
            check: |_| Ok(()),
        }
    }
}

/// The first step that can never be of use, or else the first that is missing.
pub(crate) fn upcaster_fault(upcasters: &Upcasters, known: &[Vocabulary]) -> Option<String> {
    let types = known.iter().flat_map(|it| {
        let current = |&name| (it.entity_type, name, (it.version)(name));
        it.event_types.iter().map(current)
    });
    let types: Vec<_> = types.collect();
    let useless = |(entity_type, event_type, from): (&str, &str, i64)| {
        let mut siblings: Vec<_> = types.iter().filter(|it| it.0 == entity_type).collect();
        siblings.sort();
        siblings.dedup();
        let why = match siblings.iter().rfind(|it| it.1 == event_type) {
            Some((.., current)) if (1..*current).contains(&from) => return None,
            Some((.., current)) => {
                format!("the application reads version {current}; see `DomainEvent::version`")
            }
            None if siblings.is_empty() => format!(
                "nothing reads the entity type {entity_type:?}; if only an aggregate does, list that with `.aggregate(..)`"
            ),
            None => format!(
                "the event types of {entity_type:?} are {:?}",
                Vec::from_iter(siblings.iter().map(|it| it.1))
            ),
        };
        Some(format!(
            "there is an upcaster for {event_type:?} from version {from}, but {why}"
        ))
    };
    let missing = |&(entity_type, event_type, current): &(&str, &str, i64)| {
        let has_step = |from| {
            upcasters
                .steps()
                .any(|it| it == (entity_type, event_type, from))
        };
        let from = (1..current).find(|from| !has_step(*from))?;
        Some(format!(
            "{event_type:?} is at version {current}, and there is no upcaster from version {from}"
        ))
    };
    upcasters
        .steps()
        .find_map(useless)
        .or_else(|| types.iter().find_map(missing))
}
