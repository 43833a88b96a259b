//! The view store on DynamoDB.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::error::BuildError;
use aws_sdk_dynamodb::operation::transact_write_items::TransactWriteItemsError;
use aws_sdk_dynamodb::types::{
    AttributeValue as SdkValue, Delete, DeleteRequest, Get, KeysAndAttributes, Put, ReturnValue,
    TransactGetItem, TransactWriteItem, Update, WriteRequest,
};
use foldstream_log::Segment;
use foldstream_log::failure::dynamodb::{Code, FailedCall};

use super::expression::Placeholders;
use super::reply_limit::ReplyLimit;
use super::{Action, Item, Key, Page, Query, Scan, ViewStore, Write, Written};
use crate::{Error, ErrorKind, RetryPolicy};

type SdkItem = HashMap<String, SdkValue>;

/// For the keys that a batch call hands back unprocessed, which the SDK does not retry.
const UNPROCESSED: RetryPolicy =
    RetryPolicy::new(8, Duration::from_millis(20), Duration::from_secs(1));

/// The views table on DynamoDB, and the tables of adopted read models beside it.
#[derive(Clone, Debug)]
pub struct DynamoViews {
    pub(super) client: Client,
    pub(super) table: String,
}

impl DynamoViews {
    /// A store on an existing table.
    pub fn new(client: Client, table: impl Into<String>) -> Self {
        Self {
            client,
            table: table.into(),
        }
    }

    fn table<'a>(&'a self, table: &'a Option<String>) -> &'a str {
        table.as_deref().unwrap_or(&self.table)
    }

    fn tables<'a>(&'a self, keys: impl Iterator<Item = &'a Key>) -> String {
        let tables: std::collections::BTreeSet<_> =
            keys.map(|key| self.table(&key.table)).collect();
        tables.into_iter().collect::<Vec<_>>().join(", ")
    }

    async fn get_one(&self, key: &Key) -> Result<Option<Item>, Error> {
        let table = self.table(&key.table);
        let request = self
            .client
            .get_item()
            .table_name(table)
            .set_key(Some(sdk_key(key)));
        let request = request.consistent_read(true);
        let reply = request.send().await.map_err(reading(table))?;
        Ok(reply.item.map(from_sdk))
    }

    async fn get_batch(
        &self,
        keys: &[Key],
        limit: &ReplyLimit,
    ) -> Result<Vec<Option<Item>>, Error> {
        let tables = self.tables(keys.iter());
        let mut by_table: BTreeMap<&str, Vec<&Key>> = BTreeMap::new();
        keys.iter().for_each(|key| {
            by_table
                .entry(self.table(&key.table))
                .or_default()
                .push(key)
        });
        let mut unread = HashMap::new();
        for (table, keys) in &by_table {
            let keys = KeysAndAttributes::builder()
                .set_keys(Some(keys.iter().map(|key| sdk_key(key)).collect()));
            unread.insert(
                (*table).to_owned(),
                keys.consistent_read(true).build().map_err(unbuildable)?,
            );
        }
        // Replies are matched by table name and key alone, whichever way the key named its table.
        let mut found: HashMap<(String, Key), Item> = HashMap::new();
        let (mut backoff, mut unanswered) = (UNPROCESSED.start(), keys.len());
        loop {
            let request = self.client.batch_get_item().set_request_items(Some(unread));
            let request = request.customize().interceptor(limit.clone());
            let reply = request.send().await.map_err(reading(&tables))?;
            let before = found.len();
            for (table, items) in reply.responses.unwrap_or_default() {
                let shape = by_table.get(table.as_str()).and_then(|keys| keys.first());
                for item in items.into_iter().map(from_sdk) {
                    // Dropping an item here would pass it off as missing.
                    let key = shape
                        .and_then(|shape| shape.of_sibling(&item))
                        .ok_or_else(|| {
                            Error::new(
                                ErrorKind::Unavailable,
                                format!("table {table} answered with an item nobody asked for"),
                            )
                        })?;
                    found.insert((table.clone(), key.in_table(None)), item);
                }
            }
            unread = reply.unprocessed_keys.unwrap_or_default();
            if unread.is_empty() {
                let take = |key: &Key| {
                    found.remove(&(
                        self.table(&key.table).to_owned(),
                        key.clone().in_table(None),
                    ))
                };
                return Ok(keys.iter().map(take).collect());
            }
            // Large items come 1 MB a partition at a time: that is paging, not throttling.
            let left = unread.values().map(|it| it.keys.len()).sum();
            if left < std::mem::replace(&mut unanswered, left) {
                // Keys that have no item count as answered too.
                backoff.reset();
            }
            if found.len() == before && !backoff.wait().await {
                return Err(throttled(&tables));
            }
        }
    }

    fn transact_item(&self, write: Write) -> Result<TransactWriteItem, BuildError> {
        let table = self.table(&write.key.table);
        let mut places = Placeholders::default();
        let condition = write.condition.map(|condition| places.condition(condition));
        let item = TransactWriteItem::builder();
        Ok(match write.action {
            Action::Put(body) => item.put(
                guarded!(Put::builder(), table, condition, places)
                    .set_item(Some(sdk_item(&write.key, body)))
                    .build()?,
            ),
            Action::Update(edits) => {
                let update = Update::builder().update_expression(places.update(edits));
                item.update(
                    guarded!(update, table, condition, places)
                        .set_key(Some(sdk_key(&write.key)))
                        .build()?,
                )
            }
            Action::Delete => item.delete(
                guarded!(Delete::builder(), table, condition, places)
                    .set_key(Some(sdk_key(&write.key)))
                    .build()?,
            ),
        }
        .build())
    }
}

/// The SDK's six write builders have these setters in common, but no trait.
macro_rules! guarded {
    ($builder:expr, $table:expr, $condition:expr, $places:expr) => {
        $builder
            .table_name($table)
            .set_condition_expression($condition)
            .set_expression_attribute_names($places.take_names())
            .set_expression_attribute_values($places.take_values())
    };
}
use guarded;

#[async_trait]
impl ViewStore for DynamoViews {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        match keys {
            [] => Ok(Vec::new()),
            [key] => Ok(vec![self.get_one(key).await?]),
            _ => self.get_batch(keys, &ReplyLimit::new(usize::MAX)).await,
        }
    }

    async fn get_within(
        &self,
        keys: &[Key],
        max_bytes: usize,
    ) -> Result<Option<Vec<Option<Item>>>, Error> {
        if keys.len() < 2 {
            return self.get(keys).await.map(Some);
        }
        let limit = ReplyLimit::new(max_bytes);
        match self.get_batch(keys, &limit).await {
            Err(_) if limit.is_exceeded() => Ok(None),
            items => items.map(Some),
        }
    }

    async fn get_together(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        let mut request = self.client.transact_get_items();
        for key in keys {
            let get = Get::builder()
                .table_name(self.table(&key.table))
                .set_key(Some(sdk_key(key)));
            request = request.transact_items(
                TransactGetItem::builder()
                    .get(get.build().map_err(unbuildable)?)
                    .build(),
            );
        }
        let tables = self.tables(keys.iter());
        let reply = request.send().await.map_err(reading(&tables))?;
        let items = reply.responses.unwrap_or_default().into_iter();
        Ok(items
            .map(|response| response.item.filter(|item| !item.is_empty()).map(from_sdk))
            .collect())
    }

    async fn write(&self, write: Write) -> Result<Written, Error> {
        let table = self.table(&write.key.table);
        let mut places = Placeholders::default();
        let condition = write.condition.map(|condition| places.condition(condition));
        let reply = match write.action {
            Action::Put(body) => {
                let request = guarded!(self.client.put_item(), table, condition, places);
                let request = request.set_item(Some(sdk_item(&write.key, body)));
                request.send().await.map(|_| None).map_err(Into::into)
            }
            Action::Update(edits) => {
                let request = self.client.update_item().return_values(ReturnValue::AllNew);
                let request = request.update_expression(places.update(edits));
                let request = guarded!(request, table, condition, places);
                let reply = request.set_key(Some(sdk_key(&write.key))).send().await;
                reply.map(|reply| reply.attributes).map_err(Into::into)
            }
            Action::Delete => {
                let request = guarded!(self.client.delete_item(), table, condition, places);
                let request = request.set_key(Some(sdk_key(&write.key)));
                request.send().await.map(|_| None).map_err(Into::into)
            }
        };
        written(table, reply)
    }

    async fn transact(&self, writes: Vec<Write>) -> Result<Written, Error> {
        let tables = self.tables(writes.iter().map(|write| &write.key));
        let items = writes
            .into_iter()
            .map(|write| self.transact_item(write))
            .collect::<Result<_, _>>();
        let reply = self
            .client
            .transact_write_items()
            .set_transact_items(Some(items.map_err(unbuildable)?))
            .send()
            .await;
        if let Err(error) = &reply
            && let Some(TransactWriteItemsError::TransactionCanceledException(cancelled)) =
                error.as_service_error()
        {
            let codes: Vec<_> = cancelled
                .cancellation_reasons()
                .iter()
                .filter_map(|reason| reason.code())
                .collect();
            return match cancellation_verdict(&codes) {
                None => Ok(Written::Refused),
                Some(kind) => Err(Error::new(
                    kind,
                    format!("table {tables} cancelled a transaction: {}", summary(codes)),
                )),
            };
        }
        written(&tables, reply.map(|_| None).map_err(Into::into))
    }

    async fn delete(&self, keys: &[Key]) -> Result<(), Error> {
        let tables = self.tables(keys.iter());
        let mut left: HashMap<String, Vec<WriteRequest>> = HashMap::new();
        for key in keys {
            let delete = DeleteRequest::builder()
                .set_key(Some(sdk_key(key)))
                .build()
                .map_err(unbuildable)?;
            let requests = left.entry(self.table(&key.table).to_owned()).or_default();
            requests.push(WriteRequest::builder().delete_request(delete).build());
        }
        let mut backoff = UNPROCESSED.start();
        while !left.is_empty() {
            let reply = self
                .client
                .batch_write_item()
                .set_request_items(Some(left))
                .send()
                .await;
            left = reply
                .map_err(|error| failed("deleting from", &tables, error))?
                .unprocessed_items
                .unwrap_or_default();
            if !left.is_empty() && !backoff.wait().await {
                return Err(throttled(&tables));
            }
        }
        Ok(())
    }

    async fn query(&self, query: Query) -> Result<Page, Error> {
        let table = self.table(&query.table);
        let mut places = Placeholders::default();
        let request = self
            .client
            .query()
            .table_name(table)
            .key_condition_expression(places.key_condition(&query));
        let request = request
            .set_expression_attribute_names(places.take_names())
            .set_expression_attribute_values(places.take_values())
            .consistent_read(query.index.is_none())
            .set_index_name(query.index.as_deref().map(str::to_owned))
            .scan_index_forward(!query.descending)
            .limit(i32::try_from(query.limit).unwrap_or(i32::MAX))
            .set_exclusive_start_key(query.cursor.map(to_sdk));
        let reply = request.send().await.map_err(reading(table))?;
        Ok(page(reply.items, reply.last_evaluated_key))
    }

    async fn scan(&self, scan: Scan) -> Result<Page, Error> {
        self.scan_segment(scan, Segment::ALL).await
    }

    async fn scan_segment(&self, scan: Scan, segment: Segment) -> Result<Page, Error> {
        let table = self.table(&scan.table);
        let mut request = self.client.scan().table_name(table).consistent_read(true);
        if segment != Segment::ALL {
            let (index, total) = (segment.index().cast_signed(), segment.total().cast_signed());
            request = request.segment(index).total_segments(total);
        }
        let request = request
            .limit(i32::try_from(scan.limit).unwrap_or(i32::MAX))
            .set_exclusive_start_key(scan.cursor.map(to_sdk));
        let reply = request.send().await.map_err(reading(table))?;
        Ok(page(reply.items, reply.last_evaluated_key))
    }
}

/// What a cancelled transaction's codes mean; `None` is a refusal by a guard. A guard outranks the
/// rest, since the other faults may be gone once the decision is made on current items.
fn cancellation_verdict(codes: &[&str]) -> Option<ErrorKind> {
    let any = |wanted| codes.iter().any(|code| Code::of(Some(code)) == wanted);
    if any(Code::Failed) {
        None
    } else if any(Code::Invalid) {
        Some(ErrorKind::Unstorable)
    } else {
        Some(ErrorKind::Contended)
    }
}

fn summary(mut codes: Vec<&str>) -> String {
    codes.retain(|code| *code != "None");
    codes.sort_unstable();
    codes.dedup();
    codes.join(", ")
}

fn written(table: &str, reply: Result<Option<SdkItem>, FailedCall>) -> Result<Written, Error> {
    match reply {
        Ok(item) => Ok(Written::Done(item.map(from_sdk))),
        Err(call) if call.code == Code::Failed => Ok(Written::Refused),
        Err(call) if call.code == Code::Invalid => {
            let message = format!("table {table} refused the write: {}", call.why);
            Err(Error::new(ErrorKind::Unstorable, message).caused_by(call.cause))
        }
        Err(call) => Err(failed("writing to", table, call)),
    }
}

pub(super) fn failed(doing: &str, table: &str, error: impl Into<FailedCall>) -> Error {
    let FailedCall { code, why, cause } = error.into();
    let kind = match code {
        Code::Collided | Code::Throttled => ErrorKind::Contended,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("{doing} table {table}: {why}"))
        .caused_by(cause)
        .denied(code == Code::Denied)
}

fn reading<E: Into<FailedCall>>(table: &str) -> impl FnOnce(E) -> Error {
    move |error| failed("reading", table, error)
}

fn throttled(tables: &str) -> Error {
    Error::new(
        ErrorKind::Contended,
        format!("table {tables} kept leaving a batch unprocessed"),
    )
}

pub(super) fn unbuildable(error: BuildError) -> Error {
    Error::invalid(format!("building a DynamoDB request: {error}")).caused_by(error)
}

fn page(items: Option<Vec<SdkItem>>, cursor: Option<SdkItem>) -> Page {
    Page {
        items: items
            .unwrap_or_default()
            .into_iter()
            .map(from_sdk)
            .collect(),
        cursor: cursor.filter(|key| !key.is_empty()).map(from_sdk),
    }
}

fn sdk_key(key: &Key) -> SdkItem {
    to_sdk(key.to_item())
}

fn sdk_item(key: &Key, mut body: Item) -> SdkItem {
    body.extend(key.to_item());
    to_sdk(body)
}

fn to_sdk(item: Item) -> SdkItem {
    serde_dynamo::Item::from(item).into()
}

fn from_sdk(item: SdkItem) -> Item {
    serde_dynamo::Item::from(item).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guard_outranks_a_bad_item_which_outranks_contention() {
        assert_eq!(
            cancellation_verdict(&["ValidationError", "ConditionalCheckFailed"]),
            None
        );
        assert_eq!(
            cancellation_verdict(&["ThrottlingError", "ValidationError"]),
            Some(ErrorKind::Unstorable)
        );
        for code in [
            "TransactionConflict",
            "ThrottlingError",
            "ProvisionedThroughputExceeded",
        ] {
            assert_eq!(
                cancellation_verdict(&["None", code]),
                Some(ErrorKind::Contended)
            );
        }
    }
}
