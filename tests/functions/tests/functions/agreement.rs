//! Our parser against that of `aws_lambda_events`, on the sample events and on awkward ones.

use aws_lambda_events::{dynamodb, sqs, streams};
use foldstream_lambda::trigger::{Batch, Content};
use foldstream_log::{Attribute, Event};
use serde_dynamo::AttributeValue;
use serde_json::{Value, json};

use crate::payloads::*;

/// Each record's identifier and event, as the crate's types give them.
fn theirs(payload: &str) -> Vec<(String, Option<Event>)> {
    if let Ok(stream) = serde_json::from_str::<dynamodb::Event>(payload) {
        let read = |record: dynamodb::EventRecord| {
            let event = Event::from_item(|name| match record.change.new_image.get(name)? {
                AttributeValue::S(text) => Some(Attribute::S(text)),
                AttributeValue::N(digits) => Some(Attribute::N(digits)),
                _ => Some(Attribute::Other),
            });
            (
                record.change.sequence_number.clone().unwrap(),
                event.ok().filter(|_| record.event_name == "INSERT"),
            )
        };
        return stream.records.into_iter().map(read).collect();
    }
    let read = |message: sqs::SqsMessage| {
        let body = message.body.unwrap();
        let wrapper = body.parse::<Value>().unwrap_or_default();
        (
            message.message_id.unwrap(),
            Event::from_envelope(wrapper["Message"].as_str().unwrap_or(&body)).ok(),
        )
    };
    let queue: sqs::SqsEvent = serde_json::from_str(payload).unwrap();
    queue.records.into_iter().map(read).collect()
}

#[test]
fn both_find_the_same_events_under_the_same_identifiers() {
    let samples = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../events");
    let files =
        ["publisher", "projector", "subscriber"].map(|it| samples.join(it).read_dir().unwrap());
    let mut payloads = Vec::from_iter(
        files
            .into_iter()
            .flatten()
            .map(|it| std::fs::read_to_string(it.unwrap().path()).unwrap()),
    );
    assert!(payloads.len() >= 10);
    let odd = scan("é \"\\ \u{2028}😀", i64::MAX, "<\u{9b}\n>");
    payloads.push(batch([
        insert(1, &odd),
        change(2, "MODIFY", image(&odd)),
        broken_insert(3, &odd),
    ]));
    payloads.push(batch([queued(&odd), message("m", "{")]));

    for payload in &payloads {
        let batch = Batch::parse(payload).unwrap();
        let ours = batch
            .records()
            .iter()
            .zip(batch.contents())
            .map(|(record, content)| {
                let event = if let Content::Event(it) = content {
                    Some(it.clone())
                } else {
                    None
                };
                (record.id().unwrap().to_owned(), event)
            });
        let ours = Vec::from_iter(ours);
        assert_eq!(ours, theirs(payload));

        let response = json!(batch.respond(|place| place == 0).unwrap());
        let for_stream: streams::DynamoDbEventResponse =
            serde_json::from_value(response.clone()).unwrap();
        let for_queue: sqs::SqsBatchResponse = serde_json::from_value(response).unwrap();
        assert_eq!(
            for_stream.batch_item_failures[0].item_identifier.as_ref(),
            Some(&ours[0].0)
        );
        assert_eq!(for_queue.batch_item_failures[0].item_identifier, ours[0].0);
    }
}
