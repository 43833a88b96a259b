//! What DynamoDB's errors mean, and how much of them is safe to repeat.

use aws_sdk_dynamodb::error::{ProvideErrorMetadata, SdkError};

use crate::BoxError;

/// What DynamoDB says of a call, or of one action of a cancelled transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// It names no fault.
    None,
    /// A condition does not hold.
    Failed,
    /// A transaction was in the way.
    Collided,
    /// There were too many requests.
    Throttled,
    /// It will never be accepted as it is.
    Invalid,
    /// The caller may not do this, or the table does not exist.
    Denied,
    /// Anything else.
    Other,
}

impl Code {
    /// Classifies the code of an error or of a cancellation reason.
    pub fn of(code: Option<&str>) -> Self {
        match code.map(|code| code.trim_end_matches("Exception").trim_end_matches("Error")) {
            None | Some("None") => Self::None,
            Some("ConditionalCheckFailed") => Self::Failed,
            Some("TransactionConflict" | "TransactionCanceled") => Self::Collided,
            Some("Throttling" | "ProvisionedThroughputExceeded" | "RequestLimitExceeded") => {
                Self::Throttled
            }
            Some("Validation" | "ItemCollectionSizeLimitExceeded") => Self::Invalid,
            Some("AccessDenied" | "ResourceNotFound") => Self::Denied,
            Some(_) => Self::Other,
        }
    }
}

const MISSING_TABLE: &str = "the table does not exist";

/// Whether an error of the log's was a [`FailedCall`] to a table that does not exist.
pub(crate) fn is_missing_table(error: &crate::Error) -> bool {
    error.to_string().ends_with(MISSING_TABLE)
}

/// A call that failed. No part of it quotes the request, so all of it is safe to log and to store.
pub struct FailedCall {
    /// The kind of failure.
    pub code: Code,
    /// The reason in words.
    pub why: String,
    /// For the `source` of an error.
    pub cause: BoxError,
}

impl<E> From<SdkError<E>> for FailedCall
where
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
{
    fn from(error: SdkError<E>) -> Self {
        let code = Code::of(error.code());
        let why = match (error.code(), error.message()) {
            (Some("ResourceNotFoundException"), _) => MISSING_TABLE.to_owned(),
            // A validation message can quote the request, and so a payload.
            (Some(name), Some(text)) if code != Code::Invalid => {
                format!("{name}: {}", text.escape_debug())
            }
            (Some(name), _) => name.to_owned(),
            _ if matches!(error, SdkError::DispatchFailure(_)) => "DynamoDB did not answer".into(),
            _ => error.to_string(),
        };
        let cause = match code {
            Code::Invalid => why.clone().into(),
            _ => error.into(),
        };
        Self { code, why, cause }
    }
}
