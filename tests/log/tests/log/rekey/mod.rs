//! Moving streams between key spaces.

mod compaction;
mod conflicts;
mod erasure;
mod following;
mod seeded;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use aws_sdk_dynamodb::config::interceptors::BeforeDeserializationInterceptorContextRef;
use aws_sdk_dynamodb::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_dynamodb::error::BoxError;
use aws_sdk_dynamodb::types::AttributeValue;
use foldstream_lambda::trigger::{Batch, Content};
use foldstream_local::StreamPoller;
use foldstream_log::rekey::{Outcome, Rekey};
use foldstream_log::{DynamoLog, Event, EventLog, KeySpace, Segment, StreamInfo};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::store::{Dynamo, TABLE, item_json};

const TARGET: &str = "events-2";

/// An initialized source table, and an empty target.
struct Tables {
    dynamo: Dynamo,
    /// A writer that was there before any move.
    log: DynamoLog,
    to: KeySpace,
}

impl Tables {
    async fn new() -> Self {
        Self::moving_to(KeySpace::new(TARGET)).await
    }

    async fn moving_to(to: KeySpace) -> Self {
        let (dynamo, log) = Dynamo::initialized().await;
        let tables = Self { dynamo, log, to };
        tables.target().create_table().await.unwrap();
        tables
    }

    /// A log on the source that has heard of no move.
    fn source(&self) -> DynamoLog {
        self.dynamo.open()
    }

    fn target(&self) -> DynamoLog {
        DynamoLog::in_space(self.dynamo.services.dynamodb(), self.to.clone())
    }

    fn rekey(&self) -> Rekey {
        Rekey::new(&self.source(), self.to.clone()).unwrap()
    }

    async fn moved(&self, id: &str) -> u64 {
        rows(self.rekey().move_stream(&id.into()).await.unwrap())
    }

    async fn deleted(&self, id: &str) -> u64 {
        rows(self.rekey().delete_source(&id.into()).await.unwrap())
    }

    /// Runs `work` in a process that dies just after its request number `requests` has been
    /// applied. `None` if it got that far.
    async fn crashing<T>(&self, requests: usize, work: impl AsyncFnOnce(Rekey) -> T) -> Option<T> {
        let died = Arc::new(Notify::new());
        let fuse = Fuse(AtomicUsize::new(requests), Arc::clone(&died));
        let config = self.dynamo.services.dynamodb().config().to_builder();
        let client = aws_sdk_dynamodb::Client::from_conf(config.interceptor(fuse).build());
        let rekey = Rekey::new(&DynamoLog::new(client, TABLE), self.to.clone()).unwrap();
        let work = async {
            let result = work(rekey).await;
            // The reply to the fatal request is an error, which the dead cannot return.
            tokio::task::yield_now().await;
            result
        };
        tokio::select! {
            biased;
            () = died.notified() => None,
            result = work => Some(result),
        }
    }

    /// Every item of a table, in order of key.
    async fn items(&self, table: &str) -> Vec<Value> {
        let scan = self.dynamo.services.dynamodb().scan().table_name(table);
        let items = scan.into_paginator().items().send().try_collect().await;
        let mut items: Vec<_> = items.unwrap().into_iter().map(item_json).collect();
        items.sort_by_key(|item| (item["pk"].to_string(), item["sk"].to_string()));
        items
    }

    async fn both(&self) -> [Vec<Value>; 2] {
        [self.items(TABLE).await, self.items(TARGET).await]
    }

    /// Changes a row of the target behind the log's back.
    async fn tamper(&self, id: &str, sk: i64) {
        (self
            .dynamo
            .services
            .dynamodb()
            .update_item()
            .table_name(TARGET))
        .key("pk", AttributeValue::S(id.into()))
        .key("sk", AttributeValue::N(sk.to_string()))
        .update_expression("SET payload = :other")
        .expression_attribute_values(":other", AttributeValue::S("other".into()))
        .send()
        .await
        .unwrap();
    }

    fn poller(&self, table: &str) -> StreamPoller {
        StreamPoller::new(&self.dynamo.services, table).unwrap()
    }
}

#[derive(Debug)]
struct Fuse(AtomicUsize, Arc<Notify>);

impl Intercept for Fuse {
    fn name(&self) -> &'static str {
        "fuse"
    }

    fn read_after_transmit(
        &self,
        _: &BeforeDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        if self.0.fetch_sub(1, SeqCst) > 1 {
            return Ok(());
        }
        self.1.notify_one();
        Err("the process has died".into())
    }
}

#[track_caller]
fn rows(outcome: Outcome) -> u64 {
    match outcome {
        Outcome::Done { rows, .. } => rows,
        other => panic!("{other:?}"),
    }
}

/// The events that a function on the table's stream gets, with no filter in front of it.
fn triggered(poller: &mut StreamPoller) -> Vec<Event> {
    let records = poller.take_records().unwrap();
    if records.is_empty() {
        return Vec::new();
    }
    let payload = json!({"Records": records}).to_string();
    let batch = Batch::parse(&payload).unwrap();
    let events = batch.contents().iter().filter_map(|content| match content {
        Content::Event(event) => Some(event.clone()),
        Content::Skipped(_) => None,
        other => panic!("{other:?}"),
    });
    events.collect()
}

async fn listed(log: &DynamoLog) -> Vec<StreamInfo> {
    let (mut streams, mut cursor) = (Vec::new(), None);
    loop {
        let page = log
            .list_streams(Segment::ALL, cursor.as_deref(), 2)
            .await
            .unwrap();
        streams.extend(page.streams);
        cursor = page.cursor;
        if cursor.is_none() {
            streams.sort_by(|a, b| a.entity_id.cmp(&b.entity_id));
            return streams;
        }
    }
}
