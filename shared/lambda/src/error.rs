use std::{error::Error as StdError, fmt};

#[cfg(feature = "handlers")]
pub(crate) use foldstream_log::failure::describe;

/// Any error, as application code returns it.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// Why a function could not start, or why a whole invocation failed.
///
/// The message names the cause and never quotes a payload or a password.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<BoxError>,
}

/// The kinds of [`Error`]. Lambda shows the name of the kind as `errorType`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A variable is missing or wrong, or the application contradicts itself.
    Configuration,
    /// The payload is not one that this function takes, or it passes a limit.
    RefusedPayload,
    /// The table's stream carries no new images, so its records hold no events.
    MissingNewImage,
    /// Work is left, and the trigger has no way to take back only part of it.
    Unfinished,
    /// The log could not be prepared.
    Setup,
    /// A service that the function depends on failed.
    Service,
    /// The handler panicked.
    Panic,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            source: None,
        }
    }

    pub(crate) fn configuration(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Configuration, message)
    }

    pub(crate) fn refused(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::RefusedPayload, message)
    }

    /// Says what was being done, then why it failed.
    #[cfg(feature = "handlers")]
    pub(crate) fn caused(kind: ErrorKind, doing: &str, cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        Self {
            kind,
            message: format!("{doing}: {}", describe(&*cause)),
            source: Some(cause),
        }
    }

    #[cfg(feature = "runtime")]
    pub(crate) fn panicked() -> Self {
        Self::new(
            ErrorKind::Panic,
            "the function panicked; its log says where",
        )
    }

    #[cfg(feature = "runtime")]
    pub(crate) fn application(cause: foldstream_projection::Error) -> Self {
        Self::caused(
            ErrorKind::Configuration,
            "the application is not valid",
            cause,
        )
    }

    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
