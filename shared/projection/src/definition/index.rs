//! Secondary indexes of rows.

/// One of the global indexes that the template gives the views table. All projections share them, since
/// an index key carries its projection's name and version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Slot {
    /// `index1`.
    First,
    /// `index2`.
    Second,
}

impl Slot {
    /// The names of the index, its partition key and its sort key.
    pub(crate) fn names(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::First => ("index1", "_index1pk", "_index1sk"),
            Self::Second => ("index2", "_index2pk", "_index2sk"),
        }
    }
}

/// Where a row stands in an index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexKey {
    pub(crate) partition: String,
    pub(crate) sort: String,
}

impl IndexKey {
    /// The row is found by `partition`, in the byte order of `sort`, which takes up to 1,023 bytes.
    /// Pad numbers with zeros to make them sort.
    pub fn new(partition: impl Into<String>, sort: impl Into<String>) -> Self {
        Self {
            partition: partition.into(),
            sort: sort.into(),
        }
    }
}
