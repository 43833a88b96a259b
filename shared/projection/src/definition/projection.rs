//! Declaring a projection.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use foldstream_log::failure::in_field;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{
    Adoption, Definition, EffectWindow, IndexDefinition, IndexKey, MAX_TIMERS_PER_ROW, Slot,
    Source, Timer, TimerDefinition, Value, typed,
};
use crate::store::Item;

/// Where a projection keeps its checkpoints. Changing it needs a new version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// In the row, so that a write is one conditional put. For one stream per row, or a join of up
    /// to [`MAX_STREAMS_PER_ROW`](crate::MAX_STREAMS_PER_ROW).
    #[default]
    InRow,
    /// In an item per stream, written in a transaction with the rows, at twice the write cost. For
    /// one stream that feeds many rows, or many streams that feed one.
    PerStream,
}

/// A read model: rows of type `R`, folded from the events of one or more sources.
///
/// A row's fields are stored as ordinary DynamoDB attributes. The names `pk` and `sk`, and names
/// that start with `_`, are the engine's. The [crate's front page](crate) has an example.
///
/// ```
/// # use foldstream_log::DomainEvent;
/// # use foldstream_projection::declare::*;
/// # #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// # enum AccountEvent { Deposited { cents: i64 } }
/// # impl DomainEvent for AccountEvent { const ENTITY_TYPE: &'static str = "account"; }
/// # #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
/// # struct Balance { cents: i64 }
/// use foldstream_projection::testing::{Events, Scenario};
///
/// let balances = Projection::new("balances", 1)
///     .source(Source::new(|row: Option<Balance>, event, _| {
///         let AccountEvent::Deposited { cents } = event;
///         Ok(Change::put(Balance { cents: row.unwrap_or_default().cents + cents }))
///     }))
///     .index("overdrawn", Slot::First, |row| (row.cents < 0).then(|| IndexKey::new("all", "")));
///
/// Scenario::new(balances)
///     .when(Events::of("a-1", &[5, 7].map(|cents| AccountEvent::Deposited { cents })))
///     .then_row("a-1", &Balance { cents: 12 });
/// ```
#[must_use]
pub struct Projection<R> {
    pub(crate) definition: Definition,
    row: PhantomData<fn(R) -> R>,
}

impl<R> Clone for Projection<R> {
    fn clone(&self) -> Self {
        Self {
            definition: self.definition.clone(),
            row: PhantomData,
        }
    }
}

impl<R: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Projection<R> {
    /// A projection with no source yet. Each version has its own rows, so raise it whenever the
    /// row's shape or meaning changes.
    pub fn new(name: impl Into<String>, version: u32) -> Self {
        let definition = Definition {
            name: name.into(),
            version,
            placement: Placement::InRow,
            sources: Vec::new(),
            indexes: Vec::new(),
            effects: None,
            timers: Vec::new(),
            expiry: None,
            adoption: None,
            shape: None,
            fields: super::fields::of::<R>(),
            encode: |row| serde_dynamo::to_item(typed::<R>(row)).map_err(|error| error.to_string()),
            decode: |item| {
                let row = serde_dynamo::AttributeValue::M(item);
                let row = serde_dynamo::Deserializer::from_attribute_value(row);
                match serde_path_to_error::deserialize::<_, R>(row) {
                    Ok(row) => Ok(Arc::new(row) as Value),
                    Err(error) => Err(in_field::<R>(error.path(), without_values(error.inner()))),
                }
            },
            to_json: |row| serde_json::to_string(typed::<R>(row)),
        };
        Self {
            definition,
            row: PhantomData,
        }
    }

    /// Adds a source. Each entity type has at most one.
    pub fn source(mut self, source: Source<R>) -> Self {
        self.definition.sources.push(source.definition);
        self
    }

    /// Chooses where checkpoints are kept.
    pub fn placement(mut self, placement: Placement) -> Self {
        self.definition.placement = placement;
        self
    }

    /// Lets the events in `window` cause effects, which go to the application's `destination`.
    pub fn effects(mut self, destination: impl Into<String>, window: EffectWindow) -> Self {
        self.definition.effects = Some((destination.into(), window));
        self
    }

    /// Adds a timer. `ask` says when the row wants an effect sent to `destination`, if at all, and may
    /// give several times. It must go by the row's stored fields alone.
    ///
    /// Each time fires once, at the first sweep after it, unless the row has stopped asking by then.
    /// The projection needs [`effects`](Self::effects), whose window says which version fires it.
    pub fn timer<T: IntoIterator<Item = Timer>>(
        mut self,
        name: impl Into<String>,
        destination: impl Into<String>,
        ask: impl Fn(&R) -> T + Send + Sync + 'static,
    ) -> Self {
        // One more than the limit is enough to refuse a row, even if `ask` never ends.
        let ask = move |row: &Value| {
            ask(typed(row))
                .into_iter()
                .take(MAX_TIMERS_PER_ROW + 1)
                .collect()
        };
        self.definition.timers.push(TimerDefinition {
            name: name.into(),
            destination: destination.into(),
            ask: Arc::new(ask),
        });
        self
    }

    /// Adds an index. A row for which `key` gives `None` is left out of it.
    pub fn index(
        mut self,
        name: impl Into<String>,
        slot: Slot,
        key: impl Fn(&R) -> Option<IndexKey> + Send + Sync + 'static,
    ) -> Self {
        let key = Arc::new(move |row: &Value| key(typed(row)));
        self.definition.indexes.push(IndexDefinition {
            name: name.into(),
            slot,
            key,
        });
        self
    }

    /// Lets DynamoDB delete a tombstone this long after its last write: at least an hour.
    ///
    /// With checkpoints in the row they go with it. The row's next event, new or redelivered, then
    /// has its own stream folded from the start and no other, so a row that several streams feed is
    /// miscounted. There it must be at least 14 days, and the projection cannot have effects.
    pub fn expire_tombstones(mut self, after: Duration) -> Self {
        self.definition.expiry = Some(after);
        self
    }

    /// Edits a row's item before it is stored: to add attributes for other readers, or the keys of
    /// an index of your own. The item must still decode as `R`. Tombstones do not pass through it.
    pub fn shape(mut self, hook: impl Fn(&R, &mut Item) + Send + Sync + 'static) -> Self {
        self.definition.shape = Some(Arc::new(move |row, item| hook(typed(row), item)));
        self
    }

    /// Keeps the rows where an existing read model has them. Attributes that `R` lacks are kept
    /// as they are, until the row is removed.
    pub fn adopt(mut self, adoption: Adoption) -> Self {
        self.definition.adoption = Some(adoption);
        self
    }
}

/// Why a stored row does not decode. The reason gets logged, and serde quotes the values that it
/// refuses, so only the messages that come from the type alone are kept.
fn without_values(error: &serde_dynamo::Error) -> String {
    let text = error.to_string();
    if text.starts_with("missing field `") || text.starts_with("Expected ") {
        text
    } else {
        "an attribute does not fit the row's type".to_owned()
    }
}
