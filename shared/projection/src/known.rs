//! What the command line asks of an application: the events that it knows, and its index slots.

use std::collections::BTreeSet;

use foldstream_log::{Event, Upcasters};

use crate::definition::Vocabulary;
use crate::outbox::HandlerKind;
use crate::{Application, Destination, user_code};

/// What an application's projections, aggregates, processes and redactions read. It is for the
/// command line, and not part of the stable API.
#[doc(hidden)]
pub struct KnownEvents<'a> {
    vocabularies: Vec<Vocabulary>,
    upcasters: &'a Upcasters,
}

impl Application {
    /// How many of the views table's index slots it needs, from the first. Not part of the stable API.
    #[doc(hidden)]
    pub fn index_slots(&self) -> usize {
        let indexes = self.projections.iter().flat_map(|(_, it)| &it.indexes);
        indexes.map(|it| it.slot as usize + 1).max().unwrap_or(0)
    }

    pub(crate) fn vocabularies(&self) -> Vec<Vocabulary> {
        let sources = self.projections.iter().flat_map(|(_, it)| &it.sources);
        let mut known: Vec<_> = sources.map(|it| it.vocabulary).collect();
        known.extend(self.aggregates.vocabularies());
        known.extend(
            self.served
                .commands
                .values()
                .map(|(vocabulary, _)| *vocabulary),
        );
        for kind in self
            .destinations
            .values()
            .filter_map(Destination::handler_kind)
        {
            if let HandlerKind::Process(vocabulary) = kind {
                known.push(vocabulary);
            }
        }
        known.extend(self.redactions.values().map(|it| it.vocabulary));
        known
    }
}

impl<'a> KnownEvents<'a> {
    /// Those of this application.
    pub fn of(application: &'a Application) -> Self {
        let mut vocabularies = application.vocabularies();
        let mut seen = BTreeSet::new();
        vocabularies.retain(|it| seen.insert(it.enum_id));
        Self {
            vocabularies,
            upcasters: application.upcasters(),
        }
    }

    /// Each entity type with each of its event types.
    pub fn types(&self) -> BTreeSet<(&'static str, &'static str)> {
        let pairs = |it: &Vocabulary| {
            let entity_type = it.entity_type;
            it.event_types.iter().map(move |name| (entity_type, *name))
        };
        self.vocabularies.iter().flat_map(pairs).collect()
    }

    /// Whether the event is of a known type.
    ///
    /// # Errors
    ///
    /// If it is, and cannot be upcast or decoded. The text names the field, and no value.
    pub fn check(&self, event: &Event) -> Result<bool, String> {
        let mut readers = self
            .vocabularies
            .iter()
            .filter(|it| {
                it.entity_type == event.entity_type && it.event_types.contains(&&*event.event_type)
            })
            .peekable();
        if readers.peek().is_none() {
            return Ok(false);
        }
        user_code::run("decoding", || {
            let event = self
                .upcasters
                .apply(event.clone())
                .map_err(|it| it.to_string())?;
            readers.try_for_each(|it| (it.check)(&event)).map(|()| true)
        })
    }
}
