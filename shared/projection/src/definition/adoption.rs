//! Taking over a read model that something else has been keeping.

use std::fmt;
use std::sync::Arc;

use crate::store::Key;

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
}

impl Adoption {
    /// Rows are stored under `key`, which must give different rows different items.
    pub fn new(key: impl Fn(&str) -> Key + Send + Sync + 'static) -> Self {
        Self {
            key: Arc::new(key),
            table: None,
            revision: None,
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
    /// `stream` names. Where an existing row lacks `stream`, the row's key is taken for it.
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
