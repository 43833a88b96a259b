//! Retrying parked streams, many at a time.

use std::collections::BTreeMap;

use foldstream_log::{EntityId, Sequence};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::{Follower, Following};
use crate::deadline::{by, wind_down};
use crate::format::sweep::{NEVER, due_after_failures};
use crate::pass::Lane;
use crate::store::Written;
use crate::store::limits::MAX_ACTIONS;
use crate::{Consumer, Engine, Error, ErrorKind, Failure, Note};

/// A note is moved up once this many of its events are handled, so a retry that is killed keeps them.
const EVENTS_PER_SAVE: i64 = 500;

/// Where a parked stream stands after a retry.
pub(crate) enum Retried {
    Healed,
    /// It fails again, as this note says.
    Failed(Note),
    /// The retry was paused, or more was parked behind it meanwhile. This is left.
    Unfinished(Note),
}

/// What is left of `note` once the events from `start` through `reached` are handled, and the
/// stream has then failed or not. Others may have changed the note since the retry began.
fn remainder(
    mut note: Note,
    start: Sequence,
    reached: Sequence,
    failure: Option<Failure>,
) -> Retried {
    if (start..=reached).contains(&note.from) {
        note.from = reached.next();
        note.reason = "a retry stopped here, and the next one goes on".to_owned();
    }
    match failure.filter(|failure| failure.sequence <= note.from) {
        _ if note.from > note.through => Retried::Healed,
        Some(failure) => {
            (note.from, note.reason) = (failure.sequence, failure.reason);
            Retried::Failed(note)
        }
        None => Retried::Unfinished(note),
    }
}

/// A note that is being retried.
pub(crate) struct Retry {
    /// As it was before this retry.
    found: Note,
    /// As it was last read or written.
    stored: Note,
    /// When it is due if the stream fails again.
    next_due: i64,
    result: Option<Result<Retried, Error>>,
}

impl Retry {
    fn new(engine: &Engine, note: Note) -> Self {
        let failures = note.retries.saturating_add(2);
        let next_due = due_after_failures(engine.settings().notes, failures, engine.now());
        Self {
            found: note.clone(),
            stored: note,
            next_due,
            result: None,
        }
    }

    /// Counts the retry as failed before it starts, so that an event which kills the process backs
    /// off and does not kill every sweep. `None` if the note has been retried or cleared meanwhile.
    pub(crate) async fn counted(engine: &Engine, note: Note) -> Result<Option<Self>, Error> {
        let mut retry = Self::new(engine, note);
        let mut backoff = engine.settings().conflicts.start();
        loop {
            let mut counted = retry.stored.clone();
            retry.count_failure(&mut counted);
            let is_stored = engine.write(counted.put()).await? != Written::Refused;
            let current = match is_stored {
                true => Some(counted.clone()),
                false => engine.note(&counted.consumer, &counted.stream).await?,
            };
            // A delivery that has widened it leaves it due. A write is also refused by its own repeat.
            let is_ours = |it: &Note| it.due == retry.found.due || it.revision == counted.revision;
            let Some(current) = current.filter(is_ours) else {
                return Ok(None);
            };
            (retry.found.from, retry.found.through) = (current.from, current.through);
            retry.stored = current;
            if retry.stored.revision == counted.revision {
                return Ok(Some(retry));
            }
            backoff.lost("the note").await?;
        }
    }

    fn count_failure(&self, note: &mut Note) {
        (note.retries, note.due) = (self.found.retries.saturating_add(1), self.next_due);
    }
}

impl Following<'_> {
    /// Catches up over the notes, which are this consumer's and for distinct streams, and stores
    /// what is left of each. Nothing else clears a note that is in use. No round starts after `pause`.
    pub(crate) async fn retry(
        &self,
        mut retries: Vec<Retry>,
        pause: Instant,
        deadline: Instant,
    ) -> Vec<Result<Retried, Error>> {
        let (pass, stop) = (&self.pass, wind_down(deadline));
        let lane = |Retry { found, .. }: &Retry| {
            Lane::new(found.stream.clone(), found.from.previous(), found.through)
        };
        let mut lanes: Vec<_> = retries.iter().map(lane).collect();
        if pass
            .tally
            .check(self.start(&mut lanes, stop).await)
            .is_none()
        {
            lanes.iter_mut().for_each(Lane::stall);
        }
        while retries.iter().any(|retry| retry.result.is_none()) {
            self.round(&mut lanes, usize::MAX, stop).await;
            let is_paused = Instant::now() >= pause;
            let mut saves = Vec::new();
            for (retry, lane) in retries
                .iter_mut()
                .zip(&lanes)
                .filter(|(it, _)| it.result.is_none())
            {
                let is_last = is_paused || lane.is_over();
                if is_last || lane.at.get() - retry.stored.from.get() >= EVENTS_PER_SAVE {
                    saves.push(async move {
                        let saved = by(deadline, self.save_note(retry, lane, is_last)).await;
                        retry.result = match saved {
                            Ok(Retried::Unfinished(_)) if lane.is_stalled() => {
                                Some(Err(pass.tally.first_error()))
                            }
                            saved => is_last.then_some(saved),
                        };
                    });
                }
            }
            stream::iter(saves)
                .buffer_unordered(pass.engine.settings().concurrency)
                .count()
                .await;
        }
        retries
            .into_iter()
            .filter_map(|retry| retry.result)
            .collect()
    }

    /// Takes what `lane` has handled off its note.
    async fn save_note(
        &self,
        retry: &mut Retry,
        lane: &Lane,
        is_last: bool,
    ) -> Result<Retried, Error> {
        let engine = self.pass.engine;
        // A failure counts only if all before it is done.
        let failure = self
            .pass
            .failure(&lane.stream)
            .filter(|_| !lane.is_stalled());
        // An outage that let it get nowhere backs it off too, but never leaves it to an operator.
        let is_outage =
            lane.is_stalled() && self.pass.tally.first_error().kind() != ErrorKind::OutOfTime;
        let backs_off = is_outage && lane.at < retry.found.from && retry.next_due != NEVER;
        let mut backoff = engine.settings().conflicts.start();
        loop {
            let (found, stored) = (&retry.found, &retry.stored);
            let mut retried = remainder(stored.clone(), found.from, lane.at, failure.clone());
            match &mut retried {
                Retried::Failed(left) => retry.count_failure(left),
                // It has not failed after all. It goes behind the notes that are due already.
                Retried::Unfinished(left) if is_last && !backs_off => {
                    (left.retries, left.due) =
                        (found.retries, found.due.max(engine.now().as_millisecond()));
                }
                Retried::Unfinished(_) | Retried::Healed => {}
            }
            let write = match &mut retried {
                Retried::Healed => stored.clear(),
                Retried::Failed(left) | Retried::Unfinished(left) if left == stored => {
                    return Ok(retried);
                }
                Retried::Failed(left) | Retried::Unfinished(left) => left.put(),
            };
            if engine.write(write).await? != Written::Refused {
                match &retried {
                    Retried::Healed => {
                        tracing::info!(consumer = %found.consumer, stream = found.stream.as_str(), "stream healed");
                        self.pass.tally.count(|counts| counts.healed += 1);
                    }
                    Retried::Failed(left) | Retried::Unfinished(left) => {
                        retry.stored = left.clone()
                    }
                }
                return Ok(retried);
            }
            backoff.lost("the note").await?;
            match engine.note(&found.consumer, &found.stream).await? {
                Some(current) => retry.stored = current,
                None => return Ok(Retried::Healed),
            }
        }
    }
}

impl Engine {
    /// Reads a stream's note.
    ///
    /// # Errors
    ///
    /// If the view store cannot be read.
    pub async fn note(
        &self,
        consumer: &Consumer,
        stream: &EntityId,
    ) -> Result<Option<Note>, Error> {
        let item = self.get_one(Note::key(consumer, stream)).await?;
        item.as_ref().map(Note::decode).transpose()
    }

    /// Catches a parked stream up over all that its note covers, and then clears the note. Gives
    /// the note that is left, or `None` if the stream has healed.
    ///
    /// # Errors
    ///
    /// If an outage or the deadline stopped it, or this engine does not run the note's consumer.
    pub async fn retry(&self, note: &Note, deadline: Instant) -> Result<Option<Note>, Error> {
        self.retry_each(std::slice::from_ref(note), deadline)
            .await
            .remove(0)
    }

    /// As [`retry`](Self::retry) for each note, with the answers in their order. The streams share
    /// reads and writes, so this is many times faster.
    pub async fn retry_each(
        &self,
        notes: &[Note],
        deadline: Instant,
    ) -> Vec<Result<Option<Note>, Error>> {
        let name = |note: &Note| (note.consumer.clone(), note.stream.clone());
        let mut results: BTreeMap<_, _> = notes.iter().map(|note| (name(note), Ok(None))).collect();
        let (names, follower) = (Vec::from_iter(results.keys().cloned()), Follower::new(self));
        let by_consumer = names.chunk_by(|a, b| a.0 == b.0);
        for batch in Vec::from_iter(by_consumer.flat_map(|names| names.chunks(MAX_ACTIONS))) {
            let (mut left, mut backoff) = (batch.to_vec(), self.settings().conflicts.start());
            // More may be parked behind a note while it is retried; that needs a retry of its own.
            while !left.is_empty() {
                let retried = follower.retry_afresh(&left, deadline).await;
                let retried = retried.unwrap_or_else(|error| {
                    Vec::from_iter(left.iter().map(|_| Err(error.clone())))
                });
                for (name, retried) in std::mem::take(&mut left).into_iter().zip(retried) {
                    match retried {
                        Ok(Retried::Healed) => {}
                        Ok(Retried::Failed(note)) => drop(results.insert(name, Ok(Some(note)))),
                        Ok(Retried::Unfinished(_)) => left.push(name),
                        Err(error) => drop(results.insert(name, Err(error))),
                    }
                }
                if !left.is_empty()
                    && let Err(error) = by(deadline, backoff.lost("the note")).await
                {
                    results.extend(left.drain(..).map(|name| (name, Err(error.clone()))));
                }
            }
        }
        notes
            .iter()
            .map(|note| results[&name(note)].clone())
            .collect()
    }
}

impl Follower<'_> {
    /// Reads one consumer's notes on these streams, and retries those that are still there.
    async fn retry_afresh(
        &self,
        names: &[(Consumer, EntityId)],
        deadline: Instant,
    ) -> Result<Vec<Result<Retried, Error>>, Error> {
        let keys: Vec<_> = names
            .iter()
            .map(|(consumer, stream)| Note::key(consumer, stream))
            .collect();
        let items = by(deadline, self.engine.get(&keys)).await?;
        let notes: Vec<_> = items
            .iter()
            .map(|item| item.as_ref().map(Note::decode).transpose())
            .collect();
        let retries = notes
            .iter()
            .flatten()
            .flatten()
            .map(|note| Retry::new(self.engine, note.clone()));
        let retries: Vec<_> = retries.collect();
        let mut results = Vec::new().into_iter();
        if !retries.is_empty() {
            results = self
                .follow(&names[0].0)?
                .retry(retries, deadline, deadline)
                .await
                .into_iter();
        }
        let result = |note: Result<Option<Note>, Error>| {
            note?
                .and_then(|_| results.next())
                .unwrap_or(Ok(Retried::Healed))
        };
        Ok(notes.into_iter().map(result).collect())
    }
}
