//! Plain events, as Lambda delivers them.

use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use aws_lambda_events::dynamodb::{EventRecord, StreamViewType};
use aws_lambda_events::sqs::SqsMessage;
use foldstream_local::{Function, message_attribute, queue_record, stream_record};
use foldstream_log::{Event, EventLog, MemoryLog, Metadata, Sequence};
use serde_dynamo::{AttributeValue, Item};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::input::EventFile;

/// The functions that take events.
pub(crate) const FED: &[Function] = &[
    Function::Publisher,
    Function::Projector,
    Function::Subscriber,
];

/// The most that Lambda gives one invocation.
const MAX_BYTES: usize = 6 * 1024 * 1024;
const STREAM: &str =
    "arn:aws:dynamodb:us-east-1:000000000000:table/events/stream/2026-01-01T00:00:00.000";
const QUEUE: &str = "arn:aws:sqs:us-east-1:000000000000:subscriber";

/// One record for each entry, in their order. An entry without a sequence follows the highest that
/// its stream has had.
pub(crate) fn build(function: Function, file: &EventFile<'_>, source: &str) -> Result<Value> {
    let stamp = Metadata::stamped(jiff::Timestamp::now(), MemoryLog::new().stamp().commit_id);
    let (mut heads, mut records, mut bytes) = (HashMap::new(), Vec::new(), 0);
    for (number, entry) in (1..).zip(file.from(0)) {
        let head = heads.entry(entry.stream).or_insert(Sequence::ZERO);
        let sequence = entry.sequence.unwrap_or(head.next());
        *head = sequence.max(*head);
        let event = entry.at(sequence, &stamp);
        let record = match function {
            Function::Subscriber => message(number, &event, source),
            _ => change(number, &event),
        };
        bytes += record.to_string().len() + 1;
        if bytes > MAX_BYTES {
            return Err(Error::new(format!(
                "a Lambda event holds 6 MiB, and the event on line {} no longer fits; split the file",
                entry.line
            )));
        }
        records.push(record);
    }
    Ok(json!({"Records": records}))
}

fn change(number: u64, event: &Event) -> Value {
    let text = |text: &str| AttributeValue::S(text.into());
    let keys = [
        ("pk", text(event.entity_id.as_str())),
        ("sk", AttributeValue::N(event.sequence.to_string())),
    ];
    let rest = [
        ("type", text(&event.event_type)),
        ("version", AttributeValue::N(event.version.to_string())),
        ("entityType", text(&event.entity_type)),
        ("payload", text(&String::from_utf8_lossy(&event.payload))),
        ("metadata", text(&event.metadata.to_json())),
    ];
    let item = |pairs: &[(&str, AttributeValue)]| {
        Item::from(HashMap::from_iter(
            pairs
                .iter()
                .map(|(name, value)| (name.to_string(), value.clone())),
        ))
    };
    let mut record = EventRecord::default();
    (record.event_id, record.event_name) = (format!("{number:032x}"), "INSERT".into());
    let change = &mut record.change;
    let seconds = event
        .time()
        .unwrap_or_default()
        .as_second()
        .max(0)
        .cast_unsigned();
    change.approximate_creation_date_time = (UNIX_EPOCH + Duration::from_secs(seconds)).into();
    (change.keys, change.new_image) = (item(&keys), item(&[&keys[..], &rest].concat()));
    change.sequence_number = Some(format!("1{number:020}"));
    change.size_bytes = json!(change.new_image).to_string().len() as i64;
    change.stream_view_type = Some(StreamViewType::NewImage);
    stream_record(record, STREAM)
}

fn message(number: u64, event: &Event, source: &str) -> Value {
    let sent = event
        .time()
        .unwrap_or_default()
        .as_millisecond()
        .to_string();
    let system = [
        ("ApproximateReceiveCount", "1"),
        ("ApproximateFirstReceiveTimestamp", &sent),
        ("SentTimestamp", &sent),
        ("SenderId", "000000000000"),
    ];
    let own = event.message_attributes();
    let mut message = SqsMessage::default();
    message.message_id = Some(format!("00000000-0000-4000-8000-{number:012}"));
    message.receipt_handle = Some(format!("receipt-{number}"));
    message.body = Some(event.to_envelope(source));
    message.attributes = system
        .map(|(name, value)| (name.into(), value.into()))
        .into();
    message.message_attributes = own
        .map(|(name, value)| (name.into(), message_attribute("String", value)))
        .collect();
    queue_record(message, QUEUE)
}
