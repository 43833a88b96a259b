//! What users declare, and the same with its types erased, which is what the engine runs.

mod adoption;
mod change;
mod fields;
mod index;
mod projection;
mod source;
mod timer;
mod vocabulary;
mod window;

use std::any::{Any, TypeId};
use std::sync::Arc;
use std::time::Duration;

use foldstream_log::Event;

pub use adoption::{Adoption, CheckpointAttribute, SecondStream};
pub use change::Change;
pub(crate) use change::{NewEffect, Verdict};
pub use index::{IndexKey, Slot};
pub use projection::{Placement, Projection};
pub use source::Source;
pub(crate) use timer::{Asked, TimerDefinition, TimerKey};
pub use timer::{MAX_TIMERS_PER_ROW, Timer};
pub(crate) use vocabulary::{Vocabulary, upcaster_fault};
pub use window::EffectWindow;
pub(crate) use window::check_time;

use crate::store::Item;
use crate::{Consumer, RowId};

/// A row or a decoded event, whose type only the closures of its definition know.
pub(crate) type Value = Arc<dyn Any + Send + Sync>;

type AddressRows = dyn Fn(&Value, &Event) -> Vec<String> + Send + Sync;
type Evolve =
    dyn Fn(&str, Option<Value>, &Value, &Event) -> Result<Change<Value>, String> + Send + Sync;
type Keyed = dyn Fn(&Value) -> Option<IndexKey> + Send + Sync;
type Shape = dyn Fn(&Value, &mut Item) + Send + Sync;

#[derive(Clone)]
pub(crate) struct Definition {
    pub(crate) name: String,
    pub(crate) version: u32,
    pub(crate) placement: Placement,
    pub(crate) sources: Vec<SourceDefinition>,
    pub(crate) indexes: Vec<IndexDefinition>,
    /// Where effects go unless they say otherwise, and which events may cause them.
    pub(crate) effects: Option<(String, EffectWindow)>,
    pub(crate) timers: Vec<TimerDefinition>,
    pub(crate) expiry: Option<Duration>,
    pub(crate) adoption: Option<Adoption>,
    pub(crate) shape: Option<Arc<Shape>>,
    /// The names that the row's type reads. None if it does not tell, as with a flattened field.
    pub(crate) fields: &'static [&'static str],
    pub(crate) encode: fn(&Value) -> Result<Item, String>,
    pub(crate) decode: fn(Item) -> Result<Value, String>,
    pub(crate) to_json: fn(&Value) -> serde_json::Result<String>,
}

#[derive(Clone)]
pub(crate) struct SourceDefinition {
    pub(crate) entity_type: &'static str,
    /// Sources with one event type share a decoded event.
    pub(crate) event_type: TypeId,
    /// `None` if it takes any.
    pub(crate) event_types: Option<&'static [&'static str]>,
    pub(crate) vocabulary: Vocabulary,
    /// A row's key is its stream's id.
    pub(crate) is_keyed_by_stream: bool,
    pub(crate) latest: bool,
    pub(crate) strict: bool,
    pub(crate) checkpoint: Option<CheckpointAttribute>,
    pub(crate) decode: fn(&Event) -> Result<Option<Value>, String>,
    pub(crate) address: Arc<AddressRows>,
    pub(crate) evolve: Arc<Evolve>,
}

#[derive(Clone)]
pub(crate) struct IndexDefinition {
    pub(crate) name: String,
    pub(crate) slot: Slot,
    pub(crate) key: Arc<Keyed>,
}

impl Definition {
    pub(crate) fn consumer(&self) -> Consumer {
        Consumer::Projection {
            name: self.name.clone(),
            version: self.version,
        }
    }

    pub(crate) fn row_id(&self, key: &str) -> RowId {
        RowId::new(&self.name, self.version, key)
    }

    /// Whether the stream may have events for one of the sources.
    pub(crate) fn may_fold(&self, stream: &foldstream_log::StreamInfo) -> bool {
        stream.may_hold(|it| self.source_of(it).is_some())
    }

    /// The place among the sources of the one that takes this entity type.
    pub(crate) fn source_of(&self, entity_type: &str) -> Option<usize> {
        self.sources
            .iter()
            .position(|source| source.entity_type == entity_type)
    }
}

/// Gives a value its type back. A definition's closures only ever meet values that its own
/// closures made, so this cannot fail; and they run guarded like the user code that they wrap.
pub(crate) fn typed<T: 'static>(value: &Value) -> &T {
    value
        .downcast_ref()
        .expect("a value of the type that the definition was built with")
}

/// As [`typed`], with a copy only if the value is shared.
pub(crate) fn into_typed<T: Clone + Send + Sync + 'static>(value: Value) -> T {
    let value = value.downcast();
    Arc::unwrap_or_clone(value.expect("a value of the type that the definition was built with"))
}
