//! Clients of ministack, and the few things that the tests ask of them.

use std::fmt::Debug;
use std::time::Duration;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_dynamodb::config::{Credentials, SharedCredentialsProvider};
use aws_sdk_sqs::types::{Message, MessageSystemAttributeName, QueueAttributeName};
use serde_json::Value;

const REGION: &str = "us-east-1";
const KEY: &str = "local";
/// Together a minute: far more than an event needs, so that only a lost one runs it out.
const POLLS: u32 = 240;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Where ministack is. These tests create stacks, so they refuse any address but this machine's.
pub fn endpoint() -> String {
    let url = std::env::var("FOLDSTREAM_TEST_MINISTACK_URL")
        .expect("FOLDSTREAM_TEST_MINISTACK_URL is not set: run scripts/test build deploy");
    let port = url
        .strip_prefix("http://127.0.0.1:")
        .and_then(|port| port.parse::<u16>().ok());
    assert!(
        port.is_some(),
        "FOLDSTREAM_TEST_MINISTACK_URL must be http://127.0.0.1:PORT"
    );
    url
}

/// The environment that points a child process at ministack.
pub fn variables() -> [(&'static str, String); 7] {
    [
        ("AWS_ENDPOINT_URL", endpoint()),
        ("AWS_EC2_METADATA_DISABLED", "true".into()),
        ("AWS_ACCESS_KEY_ID", KEY.into()),
        ("AWS_SECRET_ACCESS_KEY", KEY.into()),
        ("AWS_REGION", REGION.into()),
        ("AWS_DEFAULT_REGION", REGION.into()),
        ("SAM_CLI_TELEMETRY", "0".into()),
    ]
}

pub struct Aws {
    pub cloudformation: aws_sdk_cloudformation::Client,
    pub dynamodb: aws_sdk_dynamodb::Client,
    pub lambda: aws_sdk_lambda::Client,
    pub secrets: aws_sdk_secretsmanager::Client,
    pub sfn: aws_sdk_sfn::Client,
    pub sns: aws_sdk_sns::Client,
    pub sqs: aws_sdk_sqs::Client,
}

impl Aws {
    pub fn connect() -> Self {
        let credentials = Credentials::new(KEY, KEY, None, None, "tests");
        let config = SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .endpoint_url(endpoint())
            .region(Region::new(REGION))
            .credentials_provider(SharedCredentialsProvider::new(credentials))
            .http_client(aws_smithy_http_client::Builder::new().build_http())
            .build();
        Self {
            cloudformation: aws_sdk_cloudformation::Client::new(&config),
            dynamodb: aws_sdk_dynamodb::Client::new(&config),
            lambda: aws_sdk_lambda::Client::new(&config),
            secrets: aws_sdk_secretsmanager::Client::new(&config),
            sfn: aws_sdk_sfn::Client::new(&config),
            sns: aws_sdk_sns::Client::new(&config),
            sqs: aws_sdk_sqs::Client::new(&config),
        }
    }

    /// Subscribes a new queue, without a filter, and gives its URL.
    pub async fn tap(&self, topic: &str, name: &str) -> String {
        let mut create = self.sqs.create_queue().queue_name(name);
        if topic.ends_with(".fifo") {
            create = create
                .queue_name(format!("{name}.fifo"))
                .attributes(QueueAttributeName::FifoQueue, "true");
        }
        let url = create.send().await.unwrap().queue_url.unwrap();
        let arn = QueueAttributeName::QueueArn;
        let attributes = self
            .sqs
            .get_queue_attributes()
            .queue_url(&url)
            .attribute_names(arn.clone());
        let attributes = attributes.send().await.unwrap().attributes.unwrap();
        let subscribe = self
            .sns
            .subscribe()
            .topic_arn(topic)
            .protocol("sqs")
            .endpoint(&attributes[&arn]);
        subscribe
            .attributes("RawMessageDelivery", "true")
            .send()
            .await
            .unwrap();
        url
    }

    /// Up to ten messages, which stay in the queue.
    pub async fn peek(&self, queue: &str) -> Vec<Message> {
        let receive = self
            .sqs
            .receive_message()
            .queue_url(queue)
            .max_number_of_messages(10);
        let receive = receive
            .visibility_timeout(0)
            .message_attribute_names("All")
            .message_system_attribute_names(MessageSystemAttributeName::All);
        receive.send().await.unwrap().messages.unwrap_or_default()
    }

    /// Empties a queue until `count` messages that mention `text` have come, in order of arrival.
    pub async fn take(&self, queue: &str, text: &str, count: usize) -> Vec<Message> {
        let mut taken = Vec::new();
        let arrived = async || {
            for message in self.peek(queue).await {
                let delete = self.sqs.delete_message().queue_url(queue);
                delete
                    .receipt_handle(message.receipt_handle().unwrap())
                    .send()
                    .await
                    .unwrap();
                if message.body().unwrap().contains(text) {
                    taken.push(message);
                }
            }
            taken.len()
        };
        eventually(
            &format!("the count of messages about {text} in {queue}"),
            count,
            arrived,
        )
        .await;
        taken
    }

    /// One attribute of each item whose `key` is `value`, as any reader of the table sees it.
    pub async fn column(&self, table: &str, (key, value): (&str, &str), name: &str) -> Vec<Value> {
        let items = self
            .dynamodb
            .scan()
            .table_name(table)
            .into_paginator()
            .items()
            .send();
        let items: Vec<Value> =
            serde_dynamo::from_items(items.try_collect().await.unwrap()).unwrap();
        let rows = items.iter().filter(|item| item[key] == value);
        rows.filter_map(|row| row.get(name).cloned()).collect()
    }

    /// What CloudFormation has named a resource.
    pub async fn physical_id(&self, stack: &str, resource: &str) -> String {
        let describe = self.cloudformation.describe_stack_resource();
        let described = describe
            .stack_name(stack)
            .logical_resource_id(resource)
            .send()
            .await;
        described
            .unwrap()
            .stack_resource_detail
            .unwrap()
            .physical_resource_id
            .unwrap()
    }

    /// Invokes a function, which must not fail, and gives its response.
    pub async fn invoke(&self, function: &str, event: &Value) -> Value {
        let invoke = self.lambda.invoke().function_name(function);
        let reply = invoke
            .payload(event.to_string().into_bytes().into())
            .send()
            .await
            .unwrap();
        let response = serde_json::from_slice(reply.payload().unwrap().as_ref()).unwrap();
        assert_eq!(
            reply.function_error(),
            None,
            "{function} answered {response}"
        );
        response
    }
}

/// Waits until `look` gives what is expected.
pub async fn eventually<T, E>(what: &str, expected: E, mut look: impl AsyncFnMut() -> T)
where
    T: PartialEq<E> + Debug,
    E: Debug,
{
    for _ in 0..POLLS {
        if look().await == expected {
            return;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    assert_eq!(look().await, expected, "{what}");
}

pub fn body(message: &Message) -> Value {
    serde_json::from_str(message.body().unwrap()).unwrap()
}

pub fn attribute<'a>(message: &'a Message, name: &str) -> &'a str {
    message.message_attributes().unwrap()[name]
        .string_value()
        .unwrap()
}

pub fn group(message: &Message) -> Option<&str> {
    message
        .attributes()?
        .get(&MessageSystemAttributeName::MessageGroupId)
        .map(String::as_str)
}
