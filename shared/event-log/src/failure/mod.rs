//! What every foldstream crate does about a failure: it waits and tries again, or it says what
//! went wrong. This module is public for those crates, and is not part of the stable API.

#[cfg(feature = "dynamodb")]
pub mod dynamodb;
mod printable;
pub(crate) mod retry;

pub use printable::{PrintableLines, printable, shortened};
pub use retry::{Backoff, pause};

/// Ends the walk along a chain of causes that leads back to itself.
const MAX_CAUSES: usize = 16;

/// An error and its causes on one line, leaving out those that the text already includes. The
/// SDK's errors say little without their causes.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).take(MAX_CAUSES) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

/// Why JSON did not decode, without any of its values.
pub fn describe_json(error: &serde_json::Error) -> String {
    crate::json::describe(error)
}

/// Reads JSON. The error names the field, and none of the values.
///
/// # Errors
///
/// If the text is not a `T`.
pub fn parse_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    crate::json::parse_naming_field(text.as_bytes())
}

/// Puts before `why` the field of `T` that `path` leads to, leaving out the keys of maps.
pub fn in_field<T: serde::de::DeserializeOwned>(
    path: &serde_path_to_error::Path,
    why: String,
) -> String {
    crate::field::at::<T>(None, path, why)
}
