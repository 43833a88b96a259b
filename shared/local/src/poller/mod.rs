//! Lambda's event source mappings: they read a source, call a handler, and act on its response.

mod queue;
pub(crate) mod records;
mod stream;

use serde_json::Value;

pub use queue::QueuePoller;
pub use stream::StreamPoller;

use crate::error::Error;
use crate::{Pattern, request::list};

/// The largest payload of a synchronous invocation.
const MAX_PAYLOAD_BYTES: usize = 6 * 1024 * 1024;
const MAX_FILTERS: usize = 5;
const MAX_FILTER_CHARS: usize = 4096;

/// One call of a handler by a poller.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Invocation {
    /// The identifiers of the records that it was given: sequence numbers or message ids.
    pub records: Vec<String>,
    /// Its response, or its error as text.
    pub response: Result<Value, String>,
    /// The records that Lambda does not count as done.
    pub unfinished: Vec<String>,
}

/// The positions of the records that a response reports, in order, or `None` if it fails the
/// whole batch.
fn reported(
    response: &Result<Value, String>,
    records: &[String],
    read: bool,
) -> Option<Vec<usize>> {
    let response = response.as_ref().ok()?;
    let failures = &response["batchItemFailures"];
    if !read || failures.is_null() {
        return Some(Vec::new());
    }
    let position = |failure: &Value| {
        records
            .iter()
            .position(|id| failure["itemIdentifier"] == *id)
    };
    let positions = failures
        .is_array()
        .then(|| list(failures).iter().map(position));
    let mut positions = positions?.collect::<Option<Vec<_>>>()?;
    positions.sort_unstable();
    positions.dedup();
    Some(positions)
}

/// A mapping's `FilterCriteria`.
#[derive(Debug, Default)]
struct Filters(Vec<Pattern>);

impl Filters {
    fn add(&mut self, pattern: &str) -> Result<(), Error> {
        if self.0.len() == MAX_FILTERS || pattern.chars().count() > MAX_FILTER_CHARS {
            let limit = "a mapping takes 5 patterns of 4,096 characters";
            return Err(Error::new("add the filter", limit));
        }
        self.0.push(Pattern::parse(pattern)?);
        Ok(())
    }

    fn pass(&self, record: &Value) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| pattern.matches(record))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn responses_are_read_as_lambda_reads_them() {
        let records = ["a", "b", "c"].map(String::from);
        let failing = |items| json!({"batchItemFailures": items});
        for (response, expected) in [
            (json!(null), Some(vec![])),
            (json!({}), Some(vec![])),
            (failing(json!([])), Some(vec![])),
            (
                failing(json!([{"itemIdentifier": "c"}, {"itemIdentifier": "b"}])),
                Some(vec![1, 2]),
            ),
            (failing(json!([{"itemIdentifier": ""}])), None),
            (failing(json!([{"itemIdentifier": null}])), None),
            (failing(json!([{"itemIdentifier": "z"}])), None),
            (failing(json!([{"itemId": "a"}])), None),
        ] {
            let response = Ok(response);
            assert_eq!(
                reported(&response, &records, true),
                expected,
                "{response:?}"
            );
            assert_eq!(reported(&response, &records, false), Some(vec![]));
        }
        assert_eq!(reported(&Err("failed".into()), &records, false), None);
    }
}
