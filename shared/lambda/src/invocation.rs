//! What every function that takes records does before and after its own work.

use std::{
    collections::{BTreeMap, HashSet},
    num::NonZeroU64,
    sync::atomic::{AtomicUsize, Ordering},
};

use foldstream_log::Event;
use foldstream_projection::{Counts, Report};
use tokio::time::Instant;

use crate::{
    BatchResponse, Error, ErrorKind,
    budget::Budget,
    dead_letters::{DeadLetters, Letter},
    error::describe,
    metrics::{Meter, Readings},
    tenancy::Tenancy,
    trigger::{Batch, Content, Record, Skip},
};

/// The ledger of one batch. Each event counts as unfinished until the function says otherwise,
/// so that no mistake or timeout can acknowledge what was not done.
///
/// Methods take an event's index in the list that [`open`](Self::open) returned.
pub(crate) struct Invocation<'a> {
    batch: Batch<'a>,
    dead_letters: &'a DeadLetters,
    meter: &'a Meter,
    pub budget: Budget,
    pub readings: Readings,
    dead_lettered: AtomicUsize,
    /// By record.
    finished: Vec<bool>,
    /// For each event, its record.
    positions: Vec<usize>,
    first_fault: Option<String>,
}

impl<'a> Invocation<'a> {
    /// Parses the payload, settles the records that hold no event, and gives the events to work on.
    pub(crate) async fn open(
        payload: &'a str,
        tenancy: &Tenancy,
        dead_letters: &'a DeadLetters,
        meter: &'a Meter,
        deadline: Instant,
    ) -> Result<(Self, Vec<Event>), Error> {
        let batch = Batch::parse(payload)?;
        Ok(Self::of(batch, tenancy, dead_letters, meter, deadline).await)
    }

    /// The same, for records that are at hand.
    pub(crate) async fn of(
        mut batch: Batch<'a>,
        tenancy: &Tenancy,
        dead_letters: &'a DeadLetters,
        meter: &'a Meter,
        deadline: Instant,
    ) -> (Self, Vec<Event>) {
        let budget = Budget::until(deadline);
        let mut contents = batch.take_contents();
        let strangers = tenancy.strangers(batch.records(), budget.work).await;
        for position in strangers.keys() {
            contents[*position] = Content::Skipped(Skip::OtherKeySpace);
        }
        let mut finished = vec![false; contents.len()];

        let mut skips = BTreeMap::new();
        let (mut broken, mut letters) = (Vec::new(), Vec::new());
        for (position, (record, content)) in batch.records().iter().zip(&contents).enumerate() {
            match content {
                Content::Event(_) => {}
                // It may yet be ours, so it stays unfinished.
                _ if matches!(strangers.get(&position), Some(Err(_))) => {}
                Content::Skipped(skip) => {
                    *skips.entry(*skip).or_insert(0_usize) += 1;
                    finished[position] = true;
                }
                Content::Broken(reason) => {
                    broken.push(position);
                    letters.push(Letter {
                        record,
                        event_id: None,
                        reason: reason.clone(),
                    });
                }
            }
        }
        log_skips(&skips);
        let mut first_fault = strangers.into_values().find_map(Result::err);
        let stored = dead_letters.store(&letters, budget.triage).await;
        let dead_lettered = AtomicUsize::new(stored.iter().filter(|stored| **stored).count());
        for ((position, letter), stored) in broken.into_iter().zip(letters).zip(stored) {
            finished[position] = stored;
            first_fault = first_fault.or((!stored).then_some(letter.reason));
        }

        // What follows a message that goes back to a FIFO queue goes back too, untried.
        let mut held_groups = HashSet::new();
        let mut positions = Vec::with_capacity(contents.len());
        let events = contents
            .into_iter()
            .enumerate()
            .filter_map(|(position, content)| {
                let group = batch.records()[position].group();
                match content {
                    Content::Event(_) if group.is_some_and(|group| held_groups.contains(group)) => {
                        None
                    }
                    Content::Event(event) => {
                        positions.push(position);
                        Some(event)
                    }
                    _ => {
                        held_groups.extend(group.filter(|_| !finished[position]));
                        None
                    }
                }
            });
        let events: Vec<_> = events.collect();
        let mut readings = Readings::default();
        readings.count(
            "OtherKeySpace",
            skips.get(&Skip::OtherKeySpace).map_or(0, |it| *it as u64),
        );
        if meter.is_on() {
            readings.oldest_event = events.iter().filter_map(Event::time).min();
        }
        (
            Self {
                batch,
                dead_letters,
                meter,
                budget,
                readings,
                dead_lettered,
                finished,
                positions,
                first_fault,
            },
            events,
        )
    }

    pub(crate) fn record(&self, event: usize) -> &Record<'a> {
        &self.batch.records()[self.positions[event]]
    }

    /// Lets the event's record be acknowledged.
    pub(crate) fn finish(&mut self, event: usize) {
        self.finished[self.positions[event]] = true;
    }

    /// Stores the records of events that can never be handled, each given with its id and the
    /// reason. Says of each whether it may be [finished](Self::finish).
    pub(crate) async fn dead_letter(&self, events: &[(usize, &str, String)]) -> Vec<bool> {
        let letters = events.iter().map(|(event, id, reason)| Letter {
            record: self.record(*event),
            event_id: Some(id),
            reason: reason.clone(),
        });
        let letters: Vec<_> = letters.collect();
        let stored = self.dead_letters.store(&letters, self.budget.last).await;
        let count = stored.iter().filter(|stored| **stored).count();
        self.dead_lettered.fetch_add(count, Ordering::Relaxed);
        stored
    }

    /// Keeps the first cause of unfinished work, for the log and for an invocation error.
    pub(crate) fn fault(&mut self, cause: impl FnOnce() -> String) {
        self.first_fault.get_or_insert_with(cause);
    }

    /// Logs and counts what the engine did.
    pub(crate) fn take_in(&mut self, report: &Report) {
        self.readings.add(&report.counts);
        if let Some(cause) = log_report(report) {
            self.fault(|| cause);
        }
    }

    pub(crate) fn close(mut self) -> Result<BatchResponse, Error> {
        let (records, events) = (self.finished.len(), self.positions.len());
        let unfinished = self.finished.iter().filter(|finished| !**finished).count();
        let cause = self.first_fault.as_deref().unwrap_or("time ran out");
        if unfinished == 0 {
            tracing::info!(records, events, "finished the batch");
        } else {
            tracing::warn!(
                records,
                events,
                unfinished,
                cause,
                "handed back part of the batch"
            );
        }
        let dead_lettered = self.dead_lettered.into_inner();
        self.readings.count("DeadLettered", dead_lettered as u64);
        self.readings.count("HandedBack", unfinished as u64);
        self.meter.write(&self.readings);
        let response = self.batch.respond(|position| !self.finished[position]);
        response.map_err(|error| Error::new(ErrorKind::Unfinished, format!("{error}: {cause}")))
    }
}

fn log_skips(skips: &BTreeMap<Skip, usize>) {
    for (reason, records) in skips {
        // The log's own items are expected. Another table's suggest a mapping to the wrong stream.
        if *reason == Skip::ForeignItem {
            tracing::warn!(records, %reason, "skipped records");
        } else {
            tracing::info!(records, %reason, "skipped records");
        }
    }
}

/// Logs what the engine did, and gives the first cause of work left undone.
pub(crate) fn log_report(report: &Report) -> Option<String> {
    let counts = &report.counts;
    if *counts != Counts::default() {
        // A count of zero is left out of the line.
        let some = NonZeroU64::new;
        tracing::info!(
            folded = some(counts.folded),
            rejected = some(counts.rejected),
            passed_over = some(counts.passed_over),
            gap_filled = some(counts.gap_filled),
            conflicts = some(counts.conflicts),
            parked = some(counts.parked),
            healed = some(counts.healed),
            published = some(counts.published),
            effects_stored = some(counts.effects_stored),
            effects_muted = some(counts.effects_muted),
            effects_sent = some(counts.effects_sent),
            effects_failed = some(counts.effects_failed),
            effects_parked = some(counts.effects_parked),
            timers_fired = some(counts.timers_fired),
            commands_rejected = some(counts.commands_rejected),
            "work done"
        );
    }
    for error in &report.errors {
        tracing::warn!(cause = describe(error), "work left undone");
    }
    report.errors.first().map(|error| describe(error))
}
