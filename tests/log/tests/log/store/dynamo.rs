//! An events table on the embedded stack.

use std::collections::HashMap;

use aws_sdk_dynamodb::types::AttributeValue;
use foldstream_local::Services;
use foldstream_log::{DynamoLog, EventLog};
use serde_json::{Value, json};

pub const TABLE: &str = "evt-compat";

type Item = HashMap<String, AttributeValue>;

pub struct Dynamo {
    pub services: Services,
    client: aws_sdk_dynamodb::Client,
}

/// An item from plain JSON strings and numbers.
fn item(pk: &str, sk: i64, mut attributes: Value) -> Item {
    (attributes["pk"], attributes["sk"]) = (json!(pk), json!(sk));
    let attribute = |value: &Value| match value {
        Value::String(text) => AttributeValue::S(text.clone()),
        number => AttributeValue::N(number.to_string()),
    };
    let attributes = attributes.as_object().unwrap().iter();
    attributes
        .map(|(name, value)| (name.clone(), attribute(value)))
        .collect()
}

/// An item as DynamoDB's JSON.
pub fn item_json(item: Item) -> Value {
    let attribute = |value| match value {
        AttributeValue::S(text) => json!({"S": text}),
        AttributeValue::N(number) => json!({"N": number}),
        other => panic!("the log stores no {other:?}"),
    };
    item.into_iter()
        .map(|(name, value)| (name, attribute(value)))
        .collect()
}

impl Dynamo {
    pub async fn empty() -> Self {
        let services = Services::start().unwrap();
        let dynamo = Self {
            client: services.dynamodb(),
            services,
        };
        assert!(dynamo.open().create_table().await.unwrap());
        dynamo
    }

    pub async fn initialized() -> (Self, DynamoLog) {
        let dynamo = Self::empty().await;
        let log = dynamo.open();
        assert!(log.initialize().await.unwrap());
        (dynamo, log)
    }

    pub fn open(&self) -> DynamoLog {
        DynamoLog::new(self.client.clone(), TABLE)
    }

    pub async fn put(&self, pk: &str, sk: i64, attributes: Value) {
        let request = self.client.put_item().table_name(TABLE);
        request
            .set_item(Some(item(pk, sk, attributes)))
            .send()
            .await
            .unwrap();
    }

    pub async fn delete(&self, pk: &str, sk: i64) {
        let request = self.client.delete_item().table_name(TABLE);
        request
            .set_key(Some(item(pk, sk, json!({}))))
            .send()
            .await
            .unwrap();
    }

    pub async fn get(&self, pk: &str, sk: i64) -> Option<Item> {
        let request = self.client.get_item().table_name(TABLE);
        request
            .set_key(Some(item(pk, sk, json!({}))))
            .send()
            .await
            .unwrap()
            .item
    }

    pub async fn ttl(&self, pk: &str, sk: i64) -> Option<i64> {
        let item = self.get(pk, sk).await.unwrap();
        item.get("ttl")
            .map(|ttl| ttl.as_n().unwrap().parse().unwrap())
    }

    pub async fn set_features(&self, version: i64, features: &str) {
        self.put(
            "SYSTEM#FEATURES",
            0,
            json!({"version": version, "features": features}),
        )
        .await;
    }

    /// The transactions since recording began.
    pub fn transactions(&self) -> Vec<Value> {
        let requests = self.services.recorded().into_iter();
        requests
            .filter(|request| request.operation == "TransactWriteItems")
            .map(|r| r.body)
            .collect()
    }
}
