//! The file in which Lambda keeps a stream batch that it has given up on.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Input;
use crate::error::{Error, Result};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    request_context: Context,
    #[serde(rename = "DDBStreamBatchInfo", alias = "KinesisBatchInfo")]
    _positions: IgnoredAny,
    payload: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Context {
    #[serde(default)]
    function_arn: String,
}

pub(crate) struct FailedBatch {
    /// The ARN of the function that failed.
    pub function: String,
    /// The Lambda event.
    pub payload: String,
}

impl FailedBatch {
    /// `None` if the file is something else.
    pub fn read(input: &Input) -> Result<Option<Self>> {
        let Ok(record) = serde_json::from_str::<Record>(input.text.trim_start_matches('\u{feff}'))
        else {
            return Ok(None);
        };
        let payload = record.payload.ok_or_else(|| {
            Error::new(format!(
                "{} names a failed batch but does not hold it, as is so when the mapping's destination is no bucket: use `backfill` and `republish`",
                input.name
            ))
        })?;
        Ok(Some(Self {
            function: record.request_context.function_arn,
            payload,
        }))
    }
}
