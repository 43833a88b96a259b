//! Batches as Lambda delivers them. A record's identifier is its place in the batch.

use foldstream_log::Event;
use serde_json::{Value, json};

use crate::sinks::SOURCE;

fn records(batch: &[Event], record: impl Fn(String, &Event) -> Value) -> String {
    let records = batch
        .iter()
        .enumerate()
        .map(|(place, event)| record(place.to_string(), event));
    json!({"Records": Vec::from_iter(records)}).to_string()
}

pub fn from_stream(batch: &[Event]) -> String {
    records(batch, |id, event| {
        let (pk, sk) = (
            json!({"S": event.entity_id}),
            json!({"N": event.sequence.to_string()}),
        );
        let image = json!({
            "pk": pk, "sk": sk, "type": {"S": event.event_type}, "version": {"N": event.version.to_string()},
            "entityType": {"S": event.entity_type}, "payload": {"S": String::from_utf8_lossy(&event.payload)},
            "metadata": {"S": event.metadata.to_json()},
        });
        json!({
            "eventName": "INSERT", "eventSource": "aws:dynamodb",
            "dynamodb": {"Keys": {"pk": pk, "sk": sk}, "NewImage": image, "SequenceNumber": id, "StreamViewType": "NEW_IMAGE"},
        })
    })
}

pub fn from_queue(batch: &[Event]) -> String {
    records(
        batch,
        |id, event| json!({"messageId": id, "eventSource": "aws:sqs", "body": event.to_envelope(SOURCE)}),
    )
}
