use std::fmt::{self, Display};
use std::sync::Arc;

use aws_lambda_events::sqs::SqsMessage;
use serde_json::{Value, json};

use super::records::{message_attribute, queue_record};
use super::{Filters, Invocation, MAX_PAYLOAD_BYTES, reported};
use crate::broker::{Delivery, arn};
use crate::error::{Doing, Error};
use crate::gateway::Gateway;
use crate::request::short_name;
use crate::{Services, lock};

const DEFAULT_BATCH_SIZE: usize = 10;

/// Feeds a queue to a handler, by Lambda's rules.
///
/// Every message that the response does not report is deleted. The others come back after the
/// queue's visibility timeout, which [`Services::advance`] can bring forward.
#[must_use]
pub struct QueuePoller {
    gateway: Arc<Gateway>,
    queue: String,
    filters: Filters,
    batch_size: usize,
    reads_response: bool,
}

impl QueuePoller {
    /// A poller for the queue with this name, URL or ARN, with batches of 10. Its receives and
    /// deletes are not counted and meet no fault.
    pub fn new(services: &Services, queue: &str) -> Self {
        Self {
            gateway: Arc::clone(&services.gateway),
            queue: short_name(queue).to_owned(),
            filters: Filters::default(),
            batch_size: DEFAULT_BATCH_SIZE,
            reads_response: true,
        }
    }

    /// Adds a pattern to `FilterCriteria`. Messages that fit none are deleted.
    ///
    /// # Errors
    ///
    /// If Lambda would refuse the pattern.
    pub fn filter(mut self, pattern: &str) -> Result<Self, Error> {
        self.filters.add(pattern)?;
        Ok(self)
    }

    /// Sets `BatchSize`. A batch also stays within 6 MB.
    pub fn batch_size(mut self, messages: usize) -> Self {
        self.batch_size = messages.max(1);
        self
    }

    /// Leaves `ReportBatchItemFailures` off, so that reported failures count as success.
    pub fn ignore_response(mut self) -> Self {
        self.reads_response = false;
        self
    }

    /// Invokes the handler once, or returns `None` if no message is visible.
    ///
    /// # Errors
    ///
    /// If the queue does not exist. The handler's own error is in the [`Invocation`].
    pub async fn poll<E: Display>(
        &mut self,
        handler: impl AsyncFnOnce(Value) -> Result<Value, E>,
    ) -> Result<Option<Invocation>, Error> {
        let (deliveries, records): (Vec<_>, Vec<_>) = self.next_batch()?.into_iter().unzip();
        if deliveries.is_empty() {
            return Ok(None);
        }
        let response = handler(json!({"Records": records})).await;
        let response = response.map_err(|error| format!("{error:#}"));
        let records: Vec<String> = deliveries.iter().map(|d| d.message.id.clone()).collect();
        let failed = reported(&response, &records, self.reads_response);
        let mut unfinished = Vec::new();
        for (position, delivery) in deliveries.iter().enumerate() {
            if failed
                .as_ref()
                .is_none_or(|failed| failed.contains(&position))
            {
                unfinished.push(delivery.message.id.clone());
            } else {
                self.delete(delivery)?;
            }
        }
        Ok(Some(Invocation {
            records,
            response,
            unfinished,
        }))
    }

    /// Invokes the handler until no message is visible, or until messages that it failed come
    /// straight back because the visibility timeout is over.
    ///
    /// # Errors
    ///
    /// If the queue does not exist.
    pub async fn drain<E: Display>(
        &mut self,
        mut handler: impl AsyncFnMut(Value) -> Result<Value, E>,
    ) -> Result<Vec<Invocation>, Error> {
        let (mut invocations, mut failed) = (Vec::new(), std::collections::BTreeSet::new());
        while let Some(invocation) = self.poll(&mut handler).await? {
            let known = failed.len();
            failed.extend(invocation.unfinished.iter().cloned());
            let circling = invocation.unfinished == invocation.records && failed.len() == known;
            invocations.push(invocation);
            if circling {
                break;
            }
        }
        Ok(invocations)
    }

    fn next_batch(&self) -> Result<Vec<(Delivery, Value)>, Error> {
        loop {
            // Half the payload limit, since a JSON body can double when written as a string.
            let most = (self.batch_size, MAX_PAYLOAD_BYTES / 2);
            let received = lock(&self.gateway.broker).receive(&self.queue, most, None);
            let received = received.doing(&format!("poll the queue {:?}", self.queue))?;
            let (mut batch, empty) = (Vec::new(), received.is_empty());
            for delivery in received {
                let record = self.record(&delivery);
                if self.passes(&delivery, &record) {
                    batch.push((delivery, record));
                } else {
                    self.delete(&delivery)?;
                }
            }
            if empty || !batch.is_empty() {
                return Ok(batch);
            }
        }
    }

    /// Filters see a JSON body as JSON.
    fn passes(&self, delivery: &Delivery, record: &Value) -> bool {
        self.filters.0.is_empty() || {
            let (mut record, body) = (record.clone(), delivery.message.json());
            if body.is_object() {
                record["body"] = body;
            }
            self.filters.pass(&record)
        }
    }

    fn delete(&self, delivery: &Delivery) -> Result<(), Error> {
        let deleted = lock(&self.gateway.broker).delete(&self.queue, &delivery.receipt());
        deleted.doing(&format!("delete from the queue {:?}", self.queue))
    }

    fn record(&self, delivery: &Delivery) -> Value {
        let message = &delivery.message;
        let attributes = message.typed_attributes();
        let mut record = SqsMessage::default();
        record.message_id = Some(message.id.clone());
        record.receipt_handle = Some(delivery.receipt());
        record.body = Some(message.body.clone());
        record.attributes =
            serde_json::from_value(json!(delivery.system_attributes())).unwrap_or_default();
        record.message_attributes = attributes
            .map(|(name, kind, value)| (name.to_owned(), message_attribute(kind, value)))
            .collect();
        record.md5_of_message_attributes = message.attributes_md5();
        queue_record(record, &arn("sqs", &self.queue))
    }
}

impl fmt::Debug for QueuePoller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePoller").field(&self.queue).finish()
    }
}
