//! The caller's own writes in a commit's transaction.

use std::fmt;

use crate::{Details, Error, ErrorKind};

/// A write of the caller's that is stored with a commit, or not at all.
///
/// It is in the terms of one back end: `Extra::dynamodb`, `Extra::sql` or [`Extra::memory`]. If its
/// condition fails, so does the commit, with [`ConditionFailed`](ErrorKind::ConditionFailed).
///
/// ```
/// use foldstream_log::{Append, ErrorKind, EventLog, Extra, MemoryLog, NewEvent};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let log = MemoryLog::new();
/// let join = |id| {
///     let name = Extra::memory("name#ada", None, Some(id));
///     Append::new(id, "user").event(NewEvent::new("user:joined", "{}")).extra(name)
/// };
/// log.append(join("user-1")).await.unwrap();
/// assert_eq!(log.append(join("user-2")).await.unwrap_err().kind(), ErrorKind::ConditionFailed);
/// # }
/// ```
#[derive(Clone)]
pub struct Extra {
    pub(crate) write: Write,
    /// What it counts for in the budget.
    pub(crate) bytes: usize,
}

#[derive(Clone)]
pub(crate) enum Write {
    Memory(Swap),
    #[cfg(feature = "dynamodb")]
    Dynamo(Box<aws_sdk_dynamodb::types::TransactWriteItem>),
    #[cfg(feature = "postgres")]
    Sql(Statement),
}

#[cfg(feature = "postgres")]
#[derive(Clone)]
pub(crate) struct Statement {
    pub(crate) sql: String,
    pub(crate) params: std::sync::Arc<[Box<dyn tokio_postgres::types::ToSql + Send + Sync>]>,
}

#[derive(Clone)]
pub(crate) struct Swap {
    pub(crate) key: String,
    pub(crate) expected: Option<String>,
    pub(crate) new: Option<String>,
}

impl Extra {
    /// For a [`MemoryLog`](crate::MemoryLog): sets the [value](crate::MemoryLog::value) under `key`
    /// to `new`, if it is `expected`. `None` stands for no value.
    pub fn memory(key: &str, expected: Option<&str>, new: Option<&str>) -> Self {
        Self {
            bytes: key.len() + new.map_or(0, str::len),
            write: Write::Memory(Swap {
                key: key.to_owned(),
                expected: expected.map(str::to_owned),
                new: new.map(str::to_owned),
            }),
        }
    }
}

impl fmt::Debug for Extra {
    /// Leaves out the content, as for a payload.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extra")
            .field("bytes", &self.bytes)
            .finish_non_exhaustive()
    }
}

/// The writes that `pick` recognizes, which must be all of them.
pub(crate) fn all_for<'a, T>(
    back_end: &str,
    extras: &'a [Extra],
    pick: impl Fn(&'a Write) -> Option<T>,
) -> Result<Vec<T>, Error> {
    let picked = extras.iter().enumerate().map(|(index, extra)| {
        pick(&extra.write).ok_or_else(|| refused(index, &format!("it is not for {back_end}")))
    });
    picked.collect()
}

pub(crate) fn refused(index: usize, why: &str) -> Error {
    Error::argument(format!("extra write {index} is refused: {why}"))
        .with_details(Details::Extra { index })
}

pub(crate) fn failed(index: usize) -> Error {
    let message = format!("the condition of extra write {index} does not hold");
    Error::new(ErrorKind::ConditionFailed, message).with_details(Details::Extra { index })
}
