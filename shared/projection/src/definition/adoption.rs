//! Taking over a read model that something else has been keeping.

use std::fmt;
use std::sync::Arc;

use crate::store::{AttributeValue, Item, Key};

/// Where an existing read model keeps its rows. Its outbox and notes stay in the views table.
///
/// ```
/// use foldstream_projection::{store::Key, declare::Adoption};
///
/// let adoption = Adoption::new(|order| Key::new("PK", format!("ORDER#{order}")).sort("SK", "SUMMARY"))
///     .table("legacy-orders")
///     .revision("version");
/// ```
#[derive(Clone)]
pub struct Adoption {
    key: Arc<dyn Fn(&str) -> Key + Send + Sync>,
    pub(crate) table: Option<String>,
    pub(crate) revision: Option<String>,
    /// The attribute of the checkpoint map, and the offset of its numbers.
    pub(crate) map: Option<(String, i64)>,
    pub(crate) tombstone: Option<(String, AttributeValue)>,
}

impl Adoption {
    /// Rows are stored under `key`, which must give different rows different items.
    pub fn new(key: impl Fn(&str) -> Key + Send + Sync + 'static) -> Self {
        Self {
            key: Arc::new(key),
            table: None,
            revision: None,
            map: None,
            tombstone: None,
        }
    }

    /// Rows are in this table instead of the views table.
    #[must_use]
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.table = Some(name.into());
        self
    }

    /// This number attribute guards writes, instead of `_revision`.
    #[must_use]
    pub fn revision(mut self, attribute: impl Into<String>) -> Self {
        self.revision = Some(attribute.into());
        self
    }

    /// This map attribute holds the checkpoints, instead of `_checkpoints`: for each stream's id, its
    /// sequence plus `offset`.
    #[must_use]
    pub fn checkpoint_map(mut self, attribute: impl Into<String>, offset: i64) -> Self {
        self.map = Some((attribute.into(), offset));
        self
    }

    /// An item is a removed row if this attribute is there and is neither null nor `false`. The
    /// engine's own tombstones get it too, with `value`, for the old model's readers.
    #[must_use]
    pub fn tombstone(mut self, attribute: impl Into<String>, value: AttributeValue) -> Self {
        self.tombstone = Some((attribute.into(), value));
        self
    }

    pub(crate) fn is_tombstone(&self, item: &Item) -> bool {
        let value = self.tombstone.as_ref().and_then(|(name, _)| item.get(name));
        value.is_some_and(|it| !matches!(it, AttributeValue::Null(_) | AttributeValue::Bool(false)))
    }

    pub(crate) fn key(&self, row: &str) -> Key {
        let key = (self.key)(row);
        let table = self.table.clone().or_else(|| key.table.clone());
        key.in_table(table)
    }
}

impl fmt::Debug for Adoption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adoption")
            .field("table", &self.table)
            .field("revision", &self.revision)
            .finish_non_exhaustive()
    }
}

/// Keeps a source's checkpoint in named attributes of the row, as the existing read model does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckpointAttribute {
    pub(crate) sequence: String,
    pub(crate) stream: String,
    pub(crate) offset: i64,
    pub(crate) second: SecondStream,
}

/// What happens when a second stream of a source addresses a row whose named attributes are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SecondStream {
    /// Its checkpoint goes into the engine's own map.
    Overflow,
    /// It is parked, with a reason that names both streams.
    Refuse,
}

impl CheckpointAttribute {
    /// The number attribute `sequence` holds the checkpoint of the stream that the string attribute
    /// `stream` names. Where an existing row lacks `stream`, it is the stream with the row's key if
    /// the log has one, and else the first of the source to arrive.
    pub fn new(sequence: impl Into<String>, stream: impl Into<String>) -> Self {
        Self {
            sequence: sequence.into(),
            stream: stream.into(),
            offset: 0,
            second: SecondStream::Overflow,
        }
    }

    /// The attribute holds the sequence plus this: -1 for a model that counts events from 0.
    #[must_use]
    pub fn offset(mut self, offset: i64) -> Self {
        self.offset = offset;
        self
    }

    /// What to do with a second stream. The default is to overflow.
    #[must_use]
    pub fn second_stream(mut self, second: SecondStream) -> Self {
        self.second = second;
        self
    }
}
