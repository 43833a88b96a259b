use std::error::Error as StdError;
use std::{fmt, io};

/// Why a command stopped, in words for its user.
#[derive(Debug)]
pub(crate) enum Error {
    Failed(String),
    /// Whoever read the output has had enough, as `head` does.
    ClosedPipe,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self::Failed(message.into())
    }

    /// For work that loses nothing by stopping half-way.
    pub fn interrupted(cause: impl StdError) -> Self {
        Self::new(format!("{}. It is safe to run again.", Self::from(cause)))
    }

    pub fn from_output(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::new(format!("cannot write the output: {error}")),
        }
    }
}

/// Keeps the error's causes, except those that its own text already includes.
impl<E: StdError> From<E> for Error {
    fn from(error: E) -> Self {
        Self::Failed(foldstream_log::failure::describe(&error))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(message) => f.write_str(message),
            Self::ClosedPipe => f.write_str("the output was closed"),
        }
    }
}
