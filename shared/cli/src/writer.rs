//! Appends a file's events in the file's order, so that what is written is always its beginning.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::pin::pin;
use std::str::FromStr;
use std::time::Duration;

use foldstream_log::{
    Error as LogError, ErrorKind, Event, EventLog, MAX_ACTIONS, MAX_COMMIT_BYTES, Metadata, Retry,
    Sequence, Transaction,
};
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::{Error, Result};
use crate::input::events::InputEvent;
use crate::input::{EventFile, LineError, commit};
use crate::output::count;

/// A ULID.
const COMMIT_ID_BYTES: usize = 26;
const READS_IN_FLIGHT: usize = 16;
/// The log takes two actions of each transaction for its own checks.
const ACTIONS: usize = MAX_ACTIONS - 2;
/// More than an action's metadata, attribute names and expressions come to.
const ACTION_OVERHEAD_BYTES: usize = 2048;
/// Other writers and throttling pass within seconds, or the user should know.
const RETRY: Retry = Retry::attempts(8).with_pauses(Duration::from_millis(25), Duration::MAX);

pub(crate) struct Writer<'a> {
    log: &'a dyn EventLog,
    file: &'a EventFile<'a>,
    /// By the number of the stream.
    heads: Vec<Sequence>,
    /// The index of the event that it began with.
    start: usize,
    /// How many streams the events from there on have.
    pub streams: usize,
    /// The index of the first event that is not known to be written.
    pub next: usize,
}

/// A transaction that failed.
pub(crate) struct Stopped {
    pub error: Error,
    /// Set if it may have been written all the same.
    pub doubt: Option<Doubt>,
}

/// How to recognise a transaction in the log: the sequence of its first event, and its commit id.
#[derive(Clone)]
pub(crate) struct Doubt {
    sequence: Sequence,
    commit_id: String,
}

impl Doubt {
    /// The index of the first event that is left to write, given that the transaction began at `start`.
    pub async fn settle(
        &self,
        log: &dyn EventLog,
        file: &EventFile<'_>,
        start: usize,
    ) -> Result<usize> {
        let batch = fitting(file, start);
        let Some(first) = batch.first() else {
            return Ok(start);
        };
        let page = log.read_page(
            &first.entity_id,
            self.sequence.previous(),
            Some(self.sequence),
            1,
        );
        let ours = first.at(
            self.sequence,
            &Metadata::stamped(Default::default(), &self.commit_id),
        );
        // A commit id that the file gives may be that of other events too.
        let is_ours = |event: &Event| {
            event.metadata.commit_id == ours.metadata.commit_id && event.payload == ours.payload
        };
        let written = page.await?.events.iter().any(is_ours);
        Ok(start + if written { batch.len() } else { 0 })
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.sequence, self.commit_id)
    }
}

impl FromStr for Doubt {
    type Err = &'static str;

    /// Strict, since a mark that was cut short would match nothing, and so cause repeats.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (sequence, id) = text.split_once(':').unwrap_or_default();
        match sequence.parse() {
            Ok(sequence @ 1..) if id.len() == COMMIT_ID_BYTES => Ok(Self {
                sequence: Sequence::new(sequence),
                commit_id: id.into(),
            }),
            _ => Err("copy it whole from the message of the run that failed"),
        }
    }
}

impl<'a> Writer<'a> {
    /// Checks the events from index `start` on against the streams that they extend. Writes nothing.
    pub async fn prepare(
        log: &'a dyn EventLog,
        file: &'a EventFile<'a>,
        start: usize,
    ) -> Result<Self> {
        let found = stream::iter(file.firsts_from(start)).map(|entry| async move {
            let head = log.head(&entry.entity_id).await?;
            if head > Sequence::ZERO {
                let last = log.read_page(&entry.entity_id, head.previous(), Some(head), 1);
                for event in last.await?.events {
                    let checked = entry.check_type(&event.entity_type, "in the log");
                    checked.map_err(|fault| fault.in_file(file.name()))?;
                }
            }
            Ok::<_, Error>((entry.stream, head))
        });
        let mut found = pin!(found.buffered(READS_IN_FLIGHT));
        let (mut heads, mut streams) = (vec![Sequence::ZERO; file.streams], 0);
        while let Some((stream, head)) = found.try_next().await? {
            (heads[stream], streams) = (head, streams + 1);
        }
        check_sequences(file.from(start), heads.clone())
            .map_err(|fault| fault.in_file(file.name()))?;
        Ok(Self {
            log,
            file,
            heads,
            start,
            streams,
            next: start,
        })
    }

    pub fn left(&self) -> usize {
        self.file.len() - self.next
    }

    pub fn summary(&self) -> String {
        let events = count(self.next - self.start, "event");
        format!("Appended {events} to {}.", count(self.streams, "stream"))
    }

    /// Writes every event to a log in which a failure loses nothing, and returns the summary.
    pub async fn write_all(log: &'a dyn EventLog, file: &'a EventFile<'a>) -> Result<String> {
        let mut writer = Self::prepare(log, file, 0).await?;
        while writer.left() > 0 {
            writer.step().await.map_err(|stopped| stopped.error)?;
        }
        Ok(writer.summary())
    }

    /// Writes as many of the remaining events as fit one transaction.
    pub async fn step(&mut self) -> Result<(), Stopped> {
        let batch = &fitting(self.file, self.next);
        let pinned = batch.iter().any(|entry| entry.sequence.is_some());
        let mut backoff = RETRY.start();
        loop {
            let stamp = self.log.stamp();
            let Err(error) = self.commit(batch, &stamp).await else {
                break;
            };
            let stop = |error: LogError, doubt| {
                let error = error.into();
                Stopped { error, doubt }
            };
            if error.kind() == ErrorKind::Backend {
                let doubt = batch.first().map(|first| Doubt {
                    sequence: self.heads[first.stream].next(),
                    commit_id: stamp.commit_id,
                });
                return Err(stop(error, doubt));
            }
            if !error.is_retryable() || (pinned && error.is_conflict()) || !backoff.wait().await {
                return Err(stop(error, None));
            }
            if error.is_conflict() {
                self.refresh(batch)
                    .await
                    .map_err(|error| stop(error, None))?;
            }
        }
        self.next += batch.len();
        Ok(())
    }

    async fn commit(&mut self, batch: &[InputEvent], stamp: &Metadata) -> Result<(), LogError> {
        let mut by_stream = BTreeMap::<_, Vec<_>>::new();
        for entry in batch {
            let events = by_stream.entry(&entry.entity_id).or_default();
            let last = events
                .last()
                .map_or(self.heads[entry.stream], |it: &Event| it.sequence);
            events.push(entry.at(last.next(), stamp));
        }
        let mut transaction = Transaction::new();
        for (id, events) in by_stream {
            transaction = transaction.commit(commit(id, events));
        }
        self.log.commit(&transaction).await?;
        for entry in batch {
            self.heads[entry.stream] = self.heads[entry.stream].next();
        }
        Ok(())
    }

    async fn refresh(&mut self, batch: &[InputEvent]) -> Result<(), LogError> {
        let (log, ids) = (
            self.log,
            BTreeMap::from_iter(batch.iter().map(|it| (it.stream, &it.entity_id))),
        );
        let heads = stream::iter(ids)
            .map(|(stream, id)| async move { log.head(id).await.map(|head| (stream, head)) });
        let heads: Vec<_> = heads.buffered(READS_IN_FLIGHT).try_collect().await?;
        heads
            .into_iter()
            .for_each(|(stream, head)| self.heads[stream] = head);
        Ok(())
    }
}

fn check_sequences(
    entries: impl Iterator<Item = InputEvent>,
    mut heads: Vec<Sequence>,
) -> Result<(), LineError> {
    for entry in entries {
        let head = &mut heads[entry.stream];
        *head = head.next();
        if let Some(given) = entry.sequence.filter(|given| given != head) {
            let id = entry.entity_id.as_str();
            let cause = format!(
                "`sequence` is {given}, but this would be event {head} of {id:?}; \
                 leave it out to append at the end"
            );
            return Err(LineError::new(entry.line, cause));
        }
    }
    Ok(())
}

/// As many events, from index `start`, as fit one transaction.
fn fitting(file: &EventFile<'_>, start: usize) -> Vec<InputEvent> {
    let (mut streams, mut bytes) = (BTreeSet::new(), 0);
    let fit = file.from(start).enumerate().take_while(|(before, entry)| {
        streams.insert(entry.stream);
        // Room for the event, and for its stream's head.
        let named = entry.entity_id.as_str().len() + entry.entity_type.len();
        bytes += 2 * (named + ACTION_OVERHEAD_BYTES);
        bytes += entry.event.event_type.len() + entry.event.payload.len();
        bytes += entry.metadata.as_ref().map_or(0, |it| it.bytes());
        before + 1 + streams.len() <= ACTIONS && bytes <= MAX_COMMIT_BYTES
    });
    fit.map(|(_, entry)| entry).collect()
}
