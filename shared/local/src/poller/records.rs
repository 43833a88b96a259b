//! The records of Lambda's events, made from the types of `aws_lambda_events`.

use aws_lambda_events::dynamodb::EventRecord;
use aws_lambda_events::sqs::{SqsMessage, SqsMessageAttribute};
use serde_json::Value;

use crate::broker::REGION;

/// A table change as Lambda delivers it. Not part of the stable API.
#[doc(hidden)]
pub fn stream_record(mut record: EventRecord, stream_arn: &str) -> Value {
    record.aws_region = REGION.into();
    record.event_source = Some("aws:dynamodb".into());
    record.event_source_arn = Some(stream_arn.into());
    record.event_version = Some("1.1".into());
    let mut record = serde_json::json!(record);
    leave_out_absent(&mut record["dynamodb"]);
    leave_out_absent(&mut record);
    record
}

/// A queue's message as Lambda delivers it. Not part of the stable API.
#[doc(hidden)]
pub fn queue_record(mut message: SqsMessage, queue_arn: &str) -> Value {
    message.md5_of_body = message
        .body
        .as_ref()
        .map(|it| format!("{:x}", md5::compute(it)));
    message.aws_region = Some(REGION.into());
    message.event_source = Some("aws:sqs".into());
    message.event_source_arn = Some(queue_arn.into());
    let mut record = serde_json::json!(message);
    let attributes = record["messageAttributes"].as_object_mut().into_iter();
    attributes
        .flat_map(|it| it.values_mut())
        .for_each(leave_out_absent);
    record
}

/// A message attribute whose value is `text`, or if its type is binary, is in `text` as base64.
/// Not part of the stable API.
#[doc(hidden)]
pub fn message_attribute(data_type: &str, text: &str) -> SqsMessageAttribute {
    let mut attribute = SqsMessageAttribute::default();
    attribute.data_type = Some(data_type.into());
    match data_type.starts_with("Binary") {
        true => attribute.binary_value = serde_json::from_value(text.into()).ok(),
        false => attribute.string_value = Some(text.into()),
    }
    attribute
}

/// The crate writes `null` or `{}` for what Lambda leaves out, and a filter can tell the difference.
fn leave_out_absent(object: &mut Value) {
    if let Some(members) = object.as_object_mut() {
        members.retain(|_, it| !it.is_null() && !it.as_object().is_some_and(|it| it.is_empty()));
    }
}
