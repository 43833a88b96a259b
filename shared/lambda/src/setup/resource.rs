//! The conversation with CloudFormation.

use std::{cmp::Ordering, time::Duration};

use aws_lambda_events::cloudformation::{
    CloudFormationCustomResourceResponse as Response,
    CloudFormationCustomResourceResponseStatus as Status,
};
use foldstream_log::Retry;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::{Error, ErrorKind, error::describe, sdk::Http, trigger};

/// The same for every request. A new id would make CloudFormation delete "the old" resource.
const PHYSICAL_ID: &str = "foldstream-setup";
/// A whole response may have 4,096 bytes, and JSON can spend six on one character.
const MAX_REASON_BYTES: usize = 512;
/// A lost answer leaves the stack waiting for an hour, so it is worth several tries.
const ANSWERS: Retry =
    Retry::attempts(5).with_pauses(Duration::from_millis(100), Duration::from_secs(1));

/// A custom resource request. Only the address of the answer is required, so that even a
/// malformed request is answered.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Request {
    pub request_type: String,
    #[serde(rename = "ResponseURL")]
    response_url: String,
    stack_id: String,
    request_id: String,
    logical_resource_id: String,
    physical_resource_id: Option<String>,
    resource_properties: Value,
    old_resource_properties: Value,
}

impl Request {
    pub(super) fn parse(payload: &str) -> Result<Self, Error> {
        let request: Self = trigger::whole(payload)?;
        if request.response_url.is_empty() {
            return Err(Error::refused(
                "the payload is no CloudFormation custom resource request: it has no ResponseURL",
            ));
        }
        Ok(request)
    }

    /// How an update's code compares with what it replaces. Nothing else in a request shows a
    /// rollback. `CodeVersion` is the ARN of a published version of the function, and Lambda numbers
    /// those upwards, even when earlier code is deployed again.
    pub(super) fn code_order(&self) -> Option<Ordering> {
        let version = |properties: &Value| {
            let (function, number) = properties["CodeVersion"].as_str()?.rsplit_once(':')?;
            Some((function.to_owned(), number.parse::<u64>().ok()?))
        };
        let versions =
            version(&self.resource_properties).zip(version(&self.old_resource_properties));
        versions
            .filter(|(new, old)| new.0 == old.0)
            .map(|(new, old)| new.1.cmp(&old.1))
    }

    /// The stack's ARN without its last part, so that it is the same when the stack is made again.
    #[cfg(feature = "postgres")]
    pub(super) fn stack(&self) -> &str {
        self.stack_id
            .rsplit_once('/')
            .map_or(&self.stack_id, |it| it.0)
    }

    /// Whether the mirror has not been following this views table into this database until now.
    #[cfg(feature = "postgres")]
    pub(super) fn starts_mirroring(&self) -> bool {
        let is_new = |name| self.resource_properties[name] != self.old_resource_properties[name];
        is_new("MirrorDatabaseUrl") || is_new("ViewsTable")
    }

    /// Tells CloudFormation the outcome: what was done, or why it failed.
    pub(super) async fn answer(
        self,
        outcome: Result<String, String>,
        deadline: Instant,
    ) -> Result<Value, Error> {
        let mut response = Response::default();
        let mut reason;
        (response.status, reason) = match outcome {
            Ok(done) => (Status::Success, done),
            Err(cause) => (Status::Failed, cause),
        };
        reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
        response.reason = Some(reason);
        response.physical_resource_id = self
            .physical_resource_id
            .unwrap_or_else(|| PHYSICAL_ID.into());
        response.stack_id = self.stack_id;
        response.request_id = self.request_id;
        response.logical_resource_id = self.logical_resource_id;

        let response = json!(response);
        let sent = put(&self.response_url, &response.to_string(), deadline).await;
        sent.map_err(|cause| Error::caused(ErrorKind::Service, "answering CloudFormation", cause))?;
        Ok(response)
    }
}

/// The URL is signed, so it stays out of errors, and the request may have no content type.
async fn put(url: &str, body: &str, deadline: Instant) -> Result<(), String> {
    let http = Http::default();
    let mut backoff = ANSWERS.start();
    loop {
        // Half of what is left, so that one request that hangs leaves time for another.
        let now = Instant::now();
        let limit = now + deadline.saturating_duration_since(now) / 2;
        let fault = match timeout_at(limit, http.send("PUT", url, body.to_owned())).await {
            Ok(Ok(200..300)) => return Ok(()),
            Ok(Ok(status)) => format!("HTTP status {status}"),
            Ok(Err(cause)) => describe(&*cause),
            Err(_) => "no reply in time".into(),
        };
        if !backoff.wait().await {
            return Err(fault);
        }
    }
}
