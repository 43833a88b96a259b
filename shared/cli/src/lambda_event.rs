//! Plain events, as Lambda delivers them.

use std::collections::HashMap;

use foldstream_local::Function;
use foldstream_log::{Event, EventLog, MemoryLog, Metadata, Sequence};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::input::events::InputEvent;

/// The functions that take events.
pub(crate) const FED: &[Function] = &[
    Function::Publisher,
    Function::Projector,
    Function::Subscriber,
];

/// The most that Lambda gives one invocation.
const MAX_BYTES: usize = 6 * 1024 * 1024;
const REGION: &str = "us-east-1";
const STREAM: &str =
    "arn:aws:dynamodb:us-east-1:000000000000:table/events/stream/2026-01-01T00:00:00.000";
const QUEUE: &str = "arn:aws:sqs:us-east-1:000000000000:subscriber";

/// One record for each entry, in their order. An entry without a sequence follows the highest that
/// its stream has had.
pub(crate) fn build(function: Function, entries: &[InputEvent], source: &str) -> Result<Value> {
    let stamp = Metadata::stamped(jiff::Timestamp::now(), MemoryLog::new().stamp().commit_id);
    let (mut heads, mut records, mut bytes) = (HashMap::new(), Vec::new(), 0);
    for (number, entry) in (1..).zip(entries) {
        let head = heads.entry(&entry.entity_id).or_insert(Sequence::ZERO);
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
    let keys =
        json!({"pk": {"S": event.entity_id.as_str()}, "sk": {"N": event.sequence.to_string()}});
    let image = json!({
        "pk": keys["pk"],
        "sk": keys["sk"],
        "type": {"S": event.event_type},
        "version": {"N": event.version.to_string()},
        "entityType": {"S": event.entity_type},
        "payload": {"S": String::from_utf8_lossy(&event.payload)},
        "metadata": {"S": event.metadata.to_json()},
    });
    json!({
        "eventID": format!("{number:032x}"),
        "eventName": "INSERT",
        "eventVersion": "1.1",
        "eventSource": "aws:dynamodb",
        "eventSourceARN": STREAM,
        "awsRegion": REGION,
        "dynamodb": {
            "ApproximateCreationDateTime": event.time().unwrap_or_default().as_second(),
            "Keys": keys,
            "SequenceNumber": format!("1{number:020}"),
            "SizeBytes": image.to_string().len(),
            "NewImage": image,
            "StreamViewType": "NEW_IMAGE",
        },
    })
}

fn message(number: u64, event: &Event, source: &str) -> Value {
    let body = event.to_envelope(source);
    let sent = event
        .time()
        .unwrap_or_default()
        .as_millisecond()
        .to_string();
    let attributes = event.message_attributes().map(|(name, value)| {
        let typed = json!({"dataType": "String", "stringValue": value, "stringListValues": [], "binaryListValues": []});
        (name, typed)
    });
    json!({
        "messageId": format!("00000000-0000-4000-8000-{number:012}"),
        "receiptHandle": format!("receipt-{number}"),
        "md5OfBody": format!("{:x}", md5::compute(&body)),
        "body": body,
        "attributes": {
            "ApproximateReceiveCount": "1",
            "ApproximateFirstReceiveTimestamp": sent,
            "SentTimestamp": sent,
            "SenderId": "000000000000",
        },
        "messageAttributes": attributes.collect::<Value>(),
        "eventSource": "aws:sqs",
        "eventSourceARN": QUEUE,
        "awsRegion": REGION,
    })
}
