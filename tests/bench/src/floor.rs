//! The least that a publisher on the SDK can cost. It is given its messages ready-made at start,
//! and each invocation only hands them to the SDK: no batch is received, parsed or encoded.

use std::{collections::BTreeMap, env, fs};

use aws_sdk_sns::Client;
use aws_sdk_sns::types::{MessageAttributeValue, PublishBatchRequestEntry};
use futures::{TryStreamExt, stream};
use lambda_runtime::{Error, LambdaEvent, service_fn};
use serde::Deserialize;
use serde_json::{Value, json};

const ENTRIES_PER_CALL: usize = 10;
/// As many as the publisher has.
const CALLS_IN_FLIGHT: usize = 32;

#[derive(Deserialize)]
struct Message {
    body: String,
    attributes: BTreeMap<String, String>,
}

async fn publish(client: &Client, topic: &str, messages: &[Message]) -> Result<(), Error> {
    let mut call = client.publish_batch().topic_arn(topic);
    for (id, message) in messages.iter().enumerate() {
        let entry = PublishBatchRequestEntry::builder().id(id.to_string());
        let mut entry = entry.message(&message.body);
        for (name, value) in &message.attributes {
            let text = MessageAttributeValue::builder().data_type("String");
            entry = entry.message_attributes(name, text.string_value(value).build()?);
        }
        call = call.publish_batch_request_entries(entry.build()?);
    }
    match call.send().await?.failed() {
        [] => Ok(()),
        _ => Err("the topic refused a message".into()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let messages: Vec<Message> = serde_json::from_slice(&fs::read(env::var("MESSAGES_FILE")?)?)?;
    let topic = env::var("EVENTS_TOPIC_ARN")?;
    let client = Client::new(&foldstream_lambda::sdk_loader().load().await);
    lambda_runtime::run(service_fn(async |_: LambdaEvent<Value>| {
        stream::iter(messages.chunks(ENTRIES_PER_CALL).map(Ok))
            .try_for_each_concurrent(CALLS_IN_FLIGHT, |call| publish(&client, &topic, call))
            .await?;
        Ok::<_, Error>(json!({"batchItemFailures": []}))
    }))
    .await
}
