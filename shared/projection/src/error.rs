//! The crate's error.

use std::fmt;
use std::sync::Arc;

/// Any error of user code.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, for matching on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The application's projections or destinations contradict each other.
    InvalidApplication,
    /// The caller named something that does not exist, or asked for what cannot be done.
    InvalidArgument,
    /// A stored item is not what this code writes.
    InvalidItem,
    /// The store will never take this write: it is too large or holds an illegal value.
    Unstorable,
    /// Throttled, or in the way of a transaction. Nothing was written; try again.
    Contended,
    /// A store could not be reached or refused access. A write may have happened.
    Unavailable,
    /// An event cannot be folded, so what was asked for cannot be reached.
    Unfoldable,
    /// The deadline came first. What was finished stays finished.
    OutOfTime,
    /// The catalog shows that this build is not the one that may do this.
    WrongBuild,
    /// A stream's personal data cannot be erased, or not all of it.
    Unerasable,
}

/// An error, with its cause kept.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    is_denied: bool,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error with no further cause. For implementations of [`ViewStore`](crate::store::ViewStore).
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            is_denied: false,
            source: None,
        }
    }

    pub(crate) fn caused_by(mut self, source: impl Into<BoxError>) -> Self {
        self.source = Some(source.into().into());
        self
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn out_of_time() -> Self {
        Self::new(ErrorKind::OutOfTime, "stopped before the deadline")
    }

    /// Marks a request that no further attempt can get through.
    #[cfg(feature = "dynamodb")]
    pub(crate) fn denied(self, is_denied: bool) -> Self {
        Self { is_denied, ..self }
    }

    /// Whether an [`Unavailable`](ErrorKind::Unavailable) table does not exist, or may not be used so.
    pub fn is_denied(&self) -> bool {
        self.is_denied
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

impl From<foldstream_log::Error> for Error {
    fn from(error: foldstream_log::Error) -> Self {
        Self::new(
            ErrorKind::Unavailable,
            format!("reading the event log: {error}"),
        )
        .caused_by(error)
    }
}
