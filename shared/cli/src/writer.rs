//! Appends a file's events in the file's order, so that what is written is always its beginning.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use foldstream_log::{
    Commit, EntityId, Error as LogError, ErrorKind, Event, EventLog, MAX_ACTIONS, MAX_COMMIT_BYTES,
    Metadata, Retry, Sequence, Transaction,
};
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::{Error, Result};
use crate::input::LineError;
use crate::input::events::InputEvent;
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
    heads: BTreeMap<&'a EntityId, Sequence>,
    total: usize,
    /// The events that are not known to be written.
    pub rest: &'a [InputEvent],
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
    /// The entries that are left to write, given that the transaction started at the first.
    pub async fn remainder<'a>(
        &self,
        log: &dyn EventLog,
        entries: &'a [InputEvent],
    ) -> Result<&'a [InputEvent]> {
        let Some(first) = entries.first() else {
            return Ok(entries);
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
        Ok(&entries[if written { fitting(entries) } else { 0 }..])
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
    /// Checks the events against the streams that they extend. Writes nothing.
    pub async fn prepare(
        log: &'a dyn EventLog,
        entries: &'a [InputEvent],
        file: &str,
    ) -> Result<Self> {
        let mut seen = BTreeSet::new();
        let firsts = entries.iter().filter(|entry| seen.insert(&entry.entity_id));
        let heads = stream::iter(firsts).map(|entry| async move {
            let head = log.head(&entry.entity_id).await?;
            if head > Sequence::ZERO {
                let last = log.read_page(&entry.entity_id, head.previous(), Some(head), 1);
                for event in last.await?.events {
                    let checked = entry.check_type(&event.entity_type, "in the log");
                    checked.map_err(|fault| fault.in_file(file))?;
                }
            }
            Ok::<_, Error>((&entry.entity_id, head))
        });
        let heads = heads.buffered(READS_IN_FLIGHT).try_collect().await?;
        check_sequences(entries, &heads).map_err(|fault| fault.in_file(file))?;
        Ok(Self {
            log,
            heads,
            total: entries.len(),
            rest: entries,
        })
    }

    pub fn streams(&self) -> usize {
        self.heads.len()
    }

    pub fn summary(&self) -> String {
        let events = count(self.total - self.rest.len(), "event");
        format!(
            "Appended {events} to {}.",
            count(self.heads.len(), "stream")
        )
    }

    /// Writes every event to a log in which a failure loses nothing, and returns the summary.
    pub async fn write_all(
        log: &'a dyn EventLog,
        entries: &'a [InputEvent],
        file: &str,
    ) -> Result<String> {
        let mut writer = Self::prepare(log, entries, file).await?;
        while !writer.rest.is_empty() {
            writer.step().await.map_err(|stopped| stopped.error)?;
        }
        Ok(writer.summary())
    }

    /// Writes as many of the remaining events as fit one transaction.
    pub async fn step(&mut self) -> Result<(), Stopped> {
        let (batch, rest) = self.rest.split_at(fitting(self.rest));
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
                    sequence: self.heads[&first.entity_id].next(),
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
        self.rest = rest;
        Ok(())
    }

    async fn commit(&mut self, batch: &'a [InputEvent], stamp: &Metadata) -> Result<(), LogError> {
        let mut by_stream = BTreeMap::<_, Vec<_>>::new();
        for entry in batch {
            let events = by_stream.entry(&entry.entity_id).or_default();
            let last = events
                .last()
                .map_or(self.heads[&entry.entity_id], |it: &Event| it.sequence);
            events.push(entry.at(last.next(), stamp));
        }
        let mut transaction = Transaction::new();
        for (id, events) in by_stream {
            let seals = events.last().is_some_and(Event::seals_stream);
            let commit = Commit::new(id, events);
            transaction = transaction.commit(if seals { commit.seal() } else { commit });
        }
        self.log.commit(&transaction).await?;
        for entry in batch {
            self.heads
                .entry(&entry.entity_id)
                .and_modify(|head| *head = head.next());
        }
        Ok(())
    }

    async fn refresh(&mut self, batch: &'a [InputEvent]) -> Result<(), LogError> {
        let (log, ids): (_, BTreeSet<_>) = (self.log, batch.iter().map(|e| &e.entity_id).collect());
        let heads =
            stream::iter(ids).map(|id| async move { log.head(id).await.map(|head| (id, head)) });
        let heads: Vec<_> = heads.buffered(READS_IN_FLIGHT).try_collect().await?;
        self.heads.extend(heads);
        Ok(())
    }
}

fn check_sequences(
    entries: &[InputEvent],
    heads: &BTreeMap<&EntityId, Sequence>,
) -> Result<(), LineError> {
    let mut heads = heads.clone();
    for entry in entries {
        let head = heads.entry(&entry.entity_id).or_insert(Sequence::ZERO);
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

/// How many events, from the first, fit one transaction.
fn fitting(entries: &[InputEvent]) -> usize {
    let (mut streams, mut bytes) = (BTreeSet::new(), 0);
    let fit = entries.iter().enumerate().take_while(|(before, entry)| {
        streams.insert(&entry.entity_id);
        // Room for the event, and for its stream's head.
        let named = entry.entity_id.as_str().len() + entry.entity_type.len();
        bytes += 2 * (named + ACTION_OVERHEAD_BYTES);
        bytes += entry.event.event_type.len() + entry.event.payload.len();
        bytes += entry.metadata.as_ref().map_or(0, |it| it.bytes());
        before + 1 + streams.len() <= ACTIONS && bytes <= MAX_COMMIT_BYTES
    });
    fit.count()
}
