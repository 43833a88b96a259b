use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use dynoxide::actions::describe_table::DescribeTableRequest;
use dynoxide::actions::get_records::GetRecordsRequest;
use dynoxide::actions::get_shard_iterator::GetShardIteratorRequest;
use serde_json::{Value, json};

use super::records::stream_record;
use super::{Filters, Invocation, MAX_PAYLOAD_BYTES, reported};
use crate::broker::arn;
use crate::error::{Doing, Error};
use crate::gateway::Gateway;
use crate::{Services, lock};

const DEFAULT_BATCH_SIZE: usize = 100;
/// Lambda would go on for a day. [`StreamPoller::drain`] calls the shard blocked after this many.
const MAX_FRUITLESS_INVOCATIONS: usize = 25;

#[derive(Default)]
struct PendingRecords {
    records: Vec<Value>,
    retries: usize,
}

/// Feeds a table's stream to a handler from its oldest record, by Lambda's rules.
///
/// The defaults are Lambda's, except that reported failures are honoured: batches of 100, no
/// limit on retries or age, no bisecting. Retries follow at once. There is one shard, in order.
///
/// ```no_run
/// # use foldstream_local::{Services, StreamPoller};
/// # use serde_json::{Value, json};
/// # async fn example(services: Services) -> Result<(), foldstream_local::Error> {
/// let mut poller = StreamPoller::new(&services, "events")?
///     .filter(r#"{"eventName":["INSERT"]}"#)?
///     .max_retries(2);
/// poller.drain(async |event: Value| Ok::<_, String>(json!({"batchItemFailures": []}))).await?;
/// assert!(poller.dropped().is_empty());
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct StreamPoller {
    gateway: Arc<Gateway>,
    source_arn: String,
    iterator: String,
    filters: Filters,
    batch_size: usize,
    max_retries: usize,
    max_age: Option<Duration>,
    bisect: bool,
    reads_response: bool,
    unread: VecDeque<Value>,
    /// Failed batches, in stream order, which block everything after them.
    retrying: VecDeque<PendingRecords>,
    dropped: Vec<Value>,
}

impl StreamPoller {
    /// A poller for this table's stream. Its reads are not counted and meet no fault.
    ///
    /// # Errors
    ///
    /// If the table does not exist or has no stream.
    pub fn new(services: &Services, table: &str) -> Result<Self, Error> {
        Self::open(services, table, "TRIM_HORIZON")
    }

    /// `start` is a `ShardIteratorType` that takes no sequence number.
    pub(crate) fn open(services: &Services, table: &str, start: &str) -> Result<Self, Error> {
        let step = format!("open the stream of {table:?}");
        let database = &services.gateway.database;
        let table_name = table.to_owned();
        let described = database.describe_table(DescribeTableRequest { table_name });
        let stream_arn = described.doing(&step)?.table.latest_stream_arn;
        let stream_arn = stream_arn.ok_or("the table has none").doing(&step)?;
        let resource = stream_arn.splitn(6, ':').last().unwrap_or_default();
        let source_arn = arn("dynamodb", resource);
        let start = database.get_shard_iterator(GetShardIteratorRequest {
            stream_arn,
            shard_id: dynoxide::streams::shard_id(table),
            shard_iterator_type: start.into(),
            sequence_number: None,
        });
        Ok(Self {
            gateway: Arc::clone(&services.gateway),
            source_arn,
            iterator: start.doing(&step)?.shard_iterator.unwrap_or_default(),
            filters: Filters::default(),
            batch_size: DEFAULT_BATCH_SIZE,
            max_retries: usize::MAX,
            max_age: None,
            bisect: false,
            reads_response: true,
            unread: VecDeque::new(),
            retrying: VecDeque::new(),
            dropped: Vec::new(),
        })
    }

    /// How far it has read ahead. It stays valid as long as the database.
    #[cfg(feature = "stack")]
    pub(crate) fn position(&mut self) -> &mut String {
        &mut self.iterator
    }

    /// Adds a pattern to `FilterCriteria`. Records that fit none are skipped for good.
    ///
    /// # Errors
    ///
    /// If Lambda would refuse the pattern.
    pub fn filter(mut self, pattern: &str) -> Result<Self, Error> {
        self.filters.add(pattern)?;
        Ok(self)
    }

    /// Sets `BatchSize`. A batch also stays within 6 MB.
    pub fn batch_size(mut self, records: usize) -> Self {
        self.batch_size = records.max(1);
        self
    }

    /// Sets `MaximumRetryAttempts`, past which a batch is [dropped](Self::dropped).
    pub fn max_retries(mut self, retries: usize) -> Self {
        self.max_retries = retries;
        self
    }

    /// Sets `MaximumRecordAgeInSeconds`, measured on the clock of [`Services::advance`].
    pub fn max_age(mut self, age: Duration) -> Self {
        self.max_age = Some(age);
        self
    }

    /// Turns `BisectBatchOnFunctionError` on.
    pub fn bisect(mut self) -> Self {
        self.bisect = true;
        self
    }

    /// Leaves `ReportBatchItemFailures` off, so that reported failures count as success.
    pub fn ignore_response(mut self) -> Self {
        self.reads_response = false;
        self
    }

    /// The records that were given up on, which Lambda sends to the on-failure destination.
    pub fn dropped(&self) -> &[Value] {
        &self.dropped
    }

    /// Takes the records that no handler has been given, for a test to deliver in its own way.
    ///
    /// # Errors
    ///
    /// If the table is gone.
    pub fn take_records(&mut self) -> Result<Vec<Value>, Error> {
        self.read_ahead(usize::MAX)?;
        Ok(self.unread.drain(..).collect())
    }

    /// Invokes the handler once, or returns `None` if there is nothing to deliver.
    ///
    /// # Errors
    ///
    /// If the table is gone. The handler's own error is in the [`Invocation`].
    pub async fn poll<E: Display>(
        &mut self,
        handler: impl AsyncFnOnce(Value) -> Result<Value, E>,
    ) -> Result<Option<Invocation>, Error> {
        let Some(batch) = self.next_batch()? else {
            return Ok(None);
        };
        let number = |record: &Value| {
            record["dynamodb"]["SequenceNumber"]
                .as_str()
                .map(Into::into)
        };
        let records: Vec<String> = batch.records.iter().filter_map(number).collect();
        let event = json!({"Records": batch.records});
        // It stays at the front until there is an answer, in case this future is dropped.
        self.retrying.push_front(batch);
        let response = handler(event).await.map_err(|error| format!("{error:#}"));
        let batch = self.retrying.pop_front().unwrap_or_default();
        let reported = reported(&response, &records, self.reads_response);
        let done = match &reported {
            Some(positions) => positions.first().copied().unwrap_or(records.len()),
            None => 0,
        };
        self.requeue(batch, done, reported.is_none());
        Ok(Some(Invocation {
            unfinished: records[done..].to_vec(),
            records,
            response,
        }))
    }

    /// Invokes the handler until the stream has nothing more.
    ///
    /// # Errors
    ///
    /// If the table is gone, or 25 invocations in a row finish no record. The records stay, and a
    /// later call carries on.
    pub async fn drain<E: Display>(
        &mut self,
        mut handler: impl AsyncFnMut(Value) -> Result<Value, E>,
    ) -> Result<Vec<Invocation>, Error> {
        let (mut invocations, mut fruitless) = (Vec::new(), 0);
        let mut dropped = self.dropped.len();
        while let Some(invocation) = self.poll(&mut handler).await? {
            let moved = invocation.unfinished != invocation.records || self.dropped.len() > dropped;
            (fruitless, dropped) = (if moved { 0 } else { fruitless + 1 }, self.dropped.len());
            if fruitless == MAX_FRUITLESS_INVOCATIONS {
                let answer = invocation
                    .response
                    .map_or_else(|error| error, |r| r.to_string());
                let cause = format!("the shard is blocked; the handler keeps answering {answer}");
                return Err(Error::new("drain the stream", cause));
            }
            invocations.push(invocation);
        }
        Ok(invocations)
    }

    fn requeue(&mut self, mut batch: PendingRecords, done: usize, function_error: bool) {
        batch.records.drain(..done);
        if batch.records.is_empty() {
            return;
        }
        // A split, in half or at the reported record, uses up no retry.
        if self.bisect && function_error && batch.records.len() > 1 {
            let records = batch.records.split_off(batch.records.len() / 2);
            let retries = batch.retries;
            self.retrying
                .push_front(PendingRecords { records, retries });
        } else if !(self.bisect && done > 0) {
            if batch.retries == self.max_retries {
                return self.dropped.extend(batch.records);
            }
            batch.retries += 1;
        }
        self.retrying.push_front(batch);
    }

    fn next_batch(&mut self) -> Result<Option<PendingRecords>, Error> {
        let now = Duration::from_millis(lock(&self.gateway.broker).now());
        let oldest = self
            .max_age
            .map_or(0, |age| now.saturating_sub(age).as_secs());
        let expired = |record: &mut Value| {
            record["dynamodb"]["ApproximateCreationDateTime"].as_f64() < Some(oldest as f64)
        };
        loop {
            let mut batch = match self.retrying.pop_front() {
                Some(batch) => batch,
                None => self.fresh_batch()?,
            };
            if batch.records.is_empty() {
                return Ok(None);
            }
            self.dropped.extend(batch.records.extract_if(.., expired));
            if !batch.records.is_empty() {
                return Ok(Some(batch));
            }
        }
    }

    fn fresh_batch(&mut self) -> Result<PendingRecords, Error> {
        self.read_ahead(self.batch_size)?;
        let mut bytes = 0;
        let fitting = self
            .unread
            .iter()
            .take(self.batch_size)
            .take_while(|record| {
                let first = bytes == 0;
                bytes += record.to_string().len() + 1;
                first || bytes < MAX_PAYLOAD_BYTES
            });
        let records = self.unread.drain(..fitting.count()).collect();
        Ok(PendingRecords {
            records,
            retries: 0,
        })
    }

    fn read_ahead(&mut self, wanted: usize) -> Result<(), Error> {
        let step = "read the stream";
        while self.unread.len() < wanted {
            let page = self.gateway.database.get_records(GetRecordsRequest {
                shard_iterator: self.iterator.clone(),
                limit: Some(DEFAULT_BATCH_SIZE),
            });
            let page = page.doing(step)?;
            let (false, Some(next)) = (page.records.is_empty(), page.next_shard_iterator) else {
                break;
            };
            self.iterator = next;
            for record in page.records {
                let record = serde_json::to_value(record).and_then(serde_json::from_value);
                let record = stream_record(record.doing(step)?, &self.source_arn);
                self.unread
                    .extend(self.filters.pass(&record).then_some(record));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for StreamPoller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamPoller")
            .field(&self.source_arn)
            .finish()
    }
}
