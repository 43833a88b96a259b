//! A projection's sources.

use std::any::TypeId;
use std::marker::PhantomData;
use std::sync::Arc;

use foldstream_log::{DomainEvent, Event, failure::describe};

use super::{Change, CheckpointAttribute, SourceDefinition, Value, Vocabulary, into_typed, typed};
use crate::BoxError;

/// The events of one entity type, the rows that each addresses, and what it does to them.
///
/// Both functions must be pure: they may run more than once for an event. Streams have no order
/// among each other, so events of different streams must give the same row in any order;
/// [`Scenario::check_delivery`](crate::testing::Scenario::check_delivery) tries that.
#[must_use]
pub struct Source<R> {
    pub(super) definition: SourceDefinition,
    row: PhantomData<fn(R) -> R>,
}

impl<R: Clone + Send + Sync + 'static> Source<R> {
    /// A source with one row per stream, keyed by the entity id.
    ///
    /// `evolve` gets the row, or `None` if it is absent or removed, the decoded event, and the
    /// event as the log holds it. An error or a panic parks the event's stream.
    pub fn new<E: DomainEvent>(
        evolve: impl Fn(Option<R>, &E, &Event) -> Result<Change<R>, BoxError> + Send + Sync + 'static,
    ) -> Self {
        let mut source = Self::keyed(
            |_: &E, cause: &Event| [cause.entity_id.to_string()],
            move |_, row, event, cause| evolve(row, event, cause),
        );
        source.definition.is_keyed_by_stream = true;
        source
    }

    /// A source whose events say which rows they address: none, one or several.
    ///
    /// `evolve` is called for each with the row's key, and otherwise as in [`new`](Self::new).
    /// A key takes 1 to 2,048 bytes.
    pub fn keyed<E: DomainEvent, K: IntoIterator<Item = String>>(
        rows: impl Fn(&E, &Event) -> K + Send + Sync + 'static,
        evolve: impl Fn(&str, Option<R>, &E, &Event) -> Result<Change<R>, BoxError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        let definition = SourceDefinition {
            entity_type: E::ENTITY_TYPE,
            event_type: TypeId::of::<E>(),
            event_types: foldstream_log::event_types::<E>().ok(),
            vocabulary: Vocabulary::of::<E>(),
            is_keyed_by_stream: false,
            latest: false,
            strict: false,
            checkpoint: None,
            decode: |event| match event.decode::<E>() {
                Ok(decoded) => Ok(decoded.map(|event| Arc::new(event) as Value)),
                Err(error) => Err(error.to_string()),
            },
            address: Arc::new(move |event, cause| rows(typed(event), cause).into_iter().collect()),
            evolve: Arc::new(move |key, row, event, cause| {
                let change = evolve(key, row.map(into_typed), typed(event), cause);
                Ok(change
                    .map_err(|error| describe(&*error))?
                    .map(|row| Arc::new(row) as Value))
            }),
        };
        Self {
            definition,
            row: PhantomData,
        }
    }

    /// Takes only the stream's newest event that is not rejected, and never reads the log for the
    /// ones between. For events that overwrite their fields whole, such as a position. It needs
    /// checkpoints in the row, and cannot cause effects.
    pub fn latest(mut self) -> Self {
        self.definition.latest = true;
        self
    }

    /// Parks the stream at an event type that the enum lacks, instead of passing over it.
    pub fn strict(mut self) -> Self {
        self.definition.strict = true;
        self
    }

    /// Keeps the checkpoint where an adopted read model has it.
    pub fn checkpoint(mut self, attribute: CheckpointAttribute) -> Self {
        self.definition.checkpoint = Some(attribute);
        self
    }
}
