//! The sinks on the AWS SDK, and what their errors mean.

#[cfg(feature = "eventbridge")]
pub(crate) mod event_bridge;
#[cfg(feature = "sns")]
pub(crate) mod sns;
#[cfg(feature = "sqs")]
pub(crate) mod sqs;

use std::error::Error;

use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::SdkError;
use aws_smithy_types::error::metadata::ProvideErrorMetadata;

use crate::Outcome;

/// A service's explanation may quote what it refused, and reasons end up in logs and notes.
const MAX_REASON_CHARS: usize = 300;
const PAYLOAD_TOO_LARGE: u16 = 413;

/// Judges an error code, of a call or of an entry.
///
/// Only what is known to concern the message is final. `SenderFault` is no guide: it is also set
/// for throttling and for a denied key, and calling those final would dead-letter good messages.
fn verdict(code: &str, explanation: &str) -> Outcome {
    let about_the_message = match code.trim_start_matches("AWS.SimpleQueueService.") {
        "BatchRequestTooLong"
        | "InvalidMessageContents"
        | "MalformedDetail"
        | "NotAuthorizedForDetailTypeException"
        | "ParameterValueInvalid" => true,
        // These are also the answers to a malformed ARN, URL, bus name or source.
        "InvalidArgument"
        | "InvalidParameter"
        | "InvalidParameterValue"
        | "ValidationException" => {
            let text = explanation.to_ascii_lowercase();
            let names = |words: &[&str]| words.iter().any(|word| text.contains(word));
            names(&["message", "detail", "size"])
                && !names(&["topicarn", "queueurl", "eventbusname"])
        }
        _ => false,
    };
    let reason = format!("{code}: {explanation}");
    let reason = reason.chars().take(MAX_REASON_CHARS).collect();
    match about_the_message {
        true => Outcome::Never(reason),
        false => Outcome::Retry(reason),
    }
}

/// The outcome of every entry of a call that failed.
fn failed_call<E>(error: &SdkError<E, HttpResponse>, entries: usize) -> Vec<Outcome>
where
    E: ProvideErrorMetadata + Error + 'static,
{
    let status = error.raw_response().map(|reply| reply.status().as_u16());
    let outcome = match error.code() {
        _ if status == Some(PAYLOAD_TOO_LARGE) => Outcome::Never("the request is too large".into()),
        Some(code) => verdict(code, error.message().unwrap_or_default()),
        None => Outcome::Retry(foldstream_log::failure::describe(error)),
    };
    vec![outcome; entries]
}

/// Puts results in order by the index that they name. Silence about an entry is not success.
fn by_index(
    entries: usize,
    results: impl Iterator<Item = (Option<usize>, Outcome)>,
) -> Vec<Outcome> {
    let mut outcomes = vec![None; entries];
    for (index, outcome) in results {
        if let Some(slot) = index.and_then(|index| outcomes.get_mut(index)) {
            *slot = Some(outcome);
        }
    }
    let unanswered = || Outcome::Retry("the reply does not mention this message".into());
    let outcomes = outcomes.into_iter();
    outcomes.map(|o| o.unwrap_or_else(unanswered)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_faults_of_the_message_are_final() {
        for (code, explanation, is_final) in [
            ("AWS.SimpleQueueService.BatchRequestTooLong", "", true),
            (
                "InvalidParameter",
                "Invalid parameter: Message too long",
                true,
            ),
            (
                "InvalidParameterValue",
                "Message must be shorter than 1024 bytes",
                true,
            ),
            (
                "ValidationException",
                "Total size of the entries is over the limit",
                true,
            ),
            (
                "InvalidParameter",
                "Invalid parameter: TopicArn Reason: messages",
                false,
            ),
            ("InvalidArgument", "Parameter Source is not valid", false),
            (
                "KMS.AccessDeniedException",
                "cannot encrypt the message",
                false,
            ),
            ("AWS.SimpleQueueService.NonExistentQueue", "", false),
            ("SomethingNew", "message", false),
        ] {
            let outcome = verdict(code, explanation);
            assert_eq!(
                matches!(outcome, Outcome::Never(_)),
                is_final,
                "{outcome:?}"
            );
        }
    }

    #[test]
    fn an_entry_that_the_reply_leaves_out_is_not_sent() {
        let results = [Some(1), Some(9), None].map(|index| (index, Outcome::Sent));
        let outcomes = by_index(2, results.into_iter());
        assert!(matches!(outcomes[..], [Outcome::Retry(_), Outcome::Sent]));
    }
}
