//! Events, and the payloads in which AWS would deliver them.

use base64::{Engine, prelude::BASE64_STANDARD};
use foldstream_log::{Event, Sequence};
use serde_json::{Value, json};

pub const SOURCE: &str = "shop";
const QUEUE_ARN: &str = "arn:aws:sqs:us-east-1:000000000000:inbox";

pub fn event(stream: &str, sequence: i64, event_type: &str, payload: Value) -> Event {
    let entity_type = event_type.split(':').next().unwrap();
    let mut event = Event::new(
        stream,
        Sequence::new(sequence),
        entity_type,
        event_type,
        payload.to_string(),
    );
    event.metadata.timestamp = "2026-03-01T12:00:00Z".into();
    event.metadata.commit_id = format!("commit-{sequence}");
    event
}

pub fn placed(order: &str) -> Event {
    event(order, 1, "order:placed", json!({"customerId": "c-1"}))
}

pub fn item(order: &str, sequence: i64, sku: &str) -> Event {
    event(
        order,
        sequence,
        "order:item-added",
        json!({"sku": sku, "quantity": 2, "unitCents": 150}),
    )
}

pub fn scan(parcel: &str, sequence: i64, place: &str) -> Event {
    event(parcel, sequence, "parcel:scanned", json!({"place": place}))
}

pub fn batch(records: impl IntoIterator<Item = Value>) -> String {
    json!({"Records": Value::from_iter(records)}).to_string()
}

/// A stream batch whose records are numbered from 1.
pub fn stream_batch<'a>(events: impl IntoIterator<Item = &'a Event>) -> String {
    batch(
        events
            .into_iter()
            .zip(1..)
            .map(|(event, number)| insert(number, event)),
    )
}

/// A DynamoDB Streams record with the sequence number `number`.
pub fn change(number: usize, name: &str, image: Value) -> Value {
    let mut change = json!({
        "ApproximateCreationDateTime": 1_772_366_400,
        "Keys": {"pk": image["pk"], "sk": image["sk"]},
        "SequenceNumber": number.to_string(),
        "SizeBytes": 100,
        "StreamViewType": "NEW_IMAGE",
    });
    if name != "REMOVE" {
        change["NewImage"] = image;
    }
    json!({
        "eventID": format!("id-{number}"),
        "eventName": name,
        "eventSource": "aws:dynamodb",
        "eventSourceARN": "arn:aws:dynamodb:us-east-1:000000000000:table/events/stream/2026-03-01T00:00:00.000",
        "awsRegion": "us-east-1",
        "dynamodb": change,
    })
}

pub fn image(event: &Event) -> Value {
    json!({
        "pk": {"S": event.entity_id},
        "sk": {"N": event.sequence.to_string()},
        "type": {"S": event.event_type},
        "version": {"N": event.version.to_string()},
        "entityType": {"S": event.entity_type},
        "payload": {"S": str::from_utf8(&event.payload).unwrap()},
        "metadata": {"S": event.metadata.to_json()},
    })
}

pub fn insert(number: usize, event: &Event) -> Value {
    change(number, "INSERT", image(event))
}

/// The insert of an event item whose metadata is blank.
pub fn broken_insert(number: usize, event: &Event) -> Value {
    let mut record = insert(number, event);
    record["dynamodb"]["NewImage"]["metadata"]["S"] = "".into();
    record
}

pub fn message(id: &str, body: &str) -> Value {
    json!({"messageId": id, "body": body, "attributes": {"ApproximateReceiveCount": "1"}, "eventSource": "aws:sqs", "eventSourceARN": QUEUE_ARN})
}

/// A message of a standard queue whose id is that of its event.
pub fn queued(event: &Event) -> Value {
    message(&event.id, &event.to_envelope(SOURCE))
}

pub fn in_group(group: &str, mut message: Value) -> Value {
    message["attributes"]["MessageGroupId"] = group.into();
    message["eventSourceARN"] = format!("{QUEUE_ARN}.fifo").into();
    message
}

pub fn notification(message: &str) -> Value {
    json!({"Type": "Notification", "MessageId": "n-1", "Message": message, "Timestamp": "2026-03-01T12:00:00.000Z"})
}

/// One event on every route: the route's name, the payload, and the identifier that hands it back.
pub fn routes(event: &Event) -> Vec<(&'static str, String, Option<&'static str>)> {
    let envelope = event.to_envelope(SOURCE);
    let wrapped = notification(&envelope).to_string();
    let bus = format!(
        r#"{{"version":"0","id":"outer","detail-type":"x","source":"shop","resources":[],"detail":{}}}"#,
        event.to_json()
    );
    let mut change = insert(7, event);
    change["dynamodb"]
        .as_object_mut()
        .unwrap()
        .remove("SequenceNumber");
    let change = change.to_string();
    let kinesis = |data: &str| json!({"sequenceNumber": "4950", "partitionKey": "p", "data": BASE64_STANDARD.encode(data)});
    let sharded = |data| json!({"eventID": "shard-0:4950", "eventSource": "aws:kinesis", "kinesis": kinesis(data)});
    let piped_to_bus = |record: &str| {
        format!(r#"{{"detail-type":"Event from a pipe","source":"Pipe p","detail":{record}}}"#)
    };
    let mut piped_kinesis = kinesis(&change);
    piped_kinesis["eventID"] = "shard-0:4950".into();
    vec![
        ("DynamoDB Streams", batch([insert(7, event)]), Some("7")),
        (
            "a change through Kinesis",
            batch([sharded(&change)]),
            Some("4950"),
        ),
        (
            "an envelope through Kinesis",
            batch([sharded(&envelope)]),
            Some("4950"),
        ),
        ("SQS, raw", batch([message("m-1", &envelope)]), Some("m-1")),
        (
            "SQS, wrapped by SNS",
            batch([message("m-1", &wrapped)]),
            Some("m-1"),
        ),
        (
            "SQS, from EventBridge",
            batch([message("m-1", &bus)]),
            Some("m-1"),
        ),
        (
            "SQS, from a pipe on the stream",
            batch([message("m-1", &change)]),
            Some("m-1"),
        ),
        (
            "SNS",
            batch([json!({"EventSource": "aws:sns", "Sns": notification(&envelope)})]),
            None,
        ),
        ("EventBridge", bus, None),
        (
            "a pipe from the stream to a bus",
            piped_to_bus(&change),
            None,
        ),
        (
            "a pipe from Kinesis to a bus",
            piped_to_bus(&piped_kinesis.to_string()),
            None,
        ),
        (
            "a pipe from SQS to a bus",
            piped_to_bus(&message("m-1", &envelope).to_string()),
            None,
        ),
        (
            "a pipe to a bus, then SNS and SQS",
            batch([message(
                "m-1",
                &notification(&piped_to_bus(&change)).to_string(),
            )]),
            Some("m-1"),
        ),
        (
            "Pipes, from DynamoDB",
            json!([insert(7, event)]).to_string(),
            Some("id-7"),
        ),
        (
            "Pipes, from Kinesis",
            json!([piped_kinesis]).to_string(),
            Some("shard-0:4950"),
        ),
        (
            "Pipes, from SQS",
            json!([message("m-1", &wrapped)]).to_string(),
            Some("m-1"),
        ),
    ]
}
