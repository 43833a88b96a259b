//! Retrying parked streams, and skipping the events that they fail at.

use foldstream_log::{EntityId, ErrorKind as LogErrorKind, Sequence};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::{Follower, Following};
use crate::deadline::{by, wind_down};
use crate::format::note::Skips;
use crate::format::sweep::due_after_failures;
use crate::pass::Lane;
use crate::store::Written;
use crate::{Consumer, Engine, Error, Failure, Note};

/// Where a parked stream stands after a retry.
pub(crate) enum Retried {
    Healed,
    /// It fails again, as this note says.
    Failed(Note),
    /// The retry was stopped, or more was parked behind it meanwhile. This is left.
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

impl Following<'_> {
    /// Catches up over the notes, which are this consumer's and for distinct streams, and stores
    /// what is left of each. Nothing else clears a note that is in use.
    pub(crate) async fn retry(
        &self,
        notes: Vec<Note>,
        deadline: Instant,
    ) -> Vec<Result<Retried, Error>> {
        let stop = wind_down(deadline);
        let lane = |note: &Note| Lane::new(note.stream.clone(), note.from.previous(), note.through);
        let mut lanes: Vec<_> = notes.iter().map(lane).collect();
        if self
            .pass
            .tally
            .check(self.start(&mut lanes, stop).await)
            .is_none()
        {
            lanes.iter_mut().for_each(Lane::stall);
        }
        while !lanes.iter().all(Lane::is_over) {
            self.round(&mut lanes, usize::MAX, stop).await;
        }
        let saves = notes.into_iter().zip(&lanes);
        let saves: Vec<_> = saves
            .map(|(note, lane)| by(deadline, self.save_note(note, lane)))
            .collect();
        stream::iter(saves)
            .buffered(self.pass.engine.settings().concurrency)
            .collect()
            .await
    }

    /// Takes what `lane` has handled off its note.
    async fn save_note(&self, mut note: Note, lane: &Lane) -> Result<Retried, Error> {
        let (engine, start, retries) =
            (self.pass.engine, note.from, note.retries.saturating_add(1));
        // A failure counts only if all before it is done.
        let failure = self
            .pass
            .failure(&lane.stream)
            .filter(|_| !lane.is_stalled());
        let mut backoff = engine.settings().conflicts.start();
        loop {
            let mut retried = remainder(note.clone(), start, lane.at, failure.clone());
            let write = match &mut retried {
                Retried::Healed => note.clear(),
                Retried::Failed(left) => {
                    let policy = engine.settings().notes;
                    left.retries = retries;
                    left.due = due_after_failures(policy, retries.saturating_add(1), engine.now());
                    left.put()
                }
                Retried::Unfinished(left) if *left == note => return Ok(retried),
                Retried::Unfinished(left) => left.put(),
            };
            if engine.write(write).await? != Written::Refused {
                if let Retried::Healed = retried {
                    tracing::info!(consumer = %note.consumer, stream = note.stream.as_str(), "stream healed");
                    self.pass.tally.count(|counts| counts.healed += 1);
                }
                return Ok(retried);
            }
            backoff.lost("the note").await?;
            match engine.note(&note.consumer, &note.stream).await? {
                Some(current) => note = current,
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
        let mut backoff = self.settings().conflicts.start();
        while let Some(note) = by(deadline, self.note(&note.consumer, &note.stream)).await? {
            let following = Follower::new(self).follow(&note.consumer)?;
            match following.retry(vec![note], deadline).await.remove(0)? {
                Retried::Healed => break,
                Retried::Failed(note) => return Ok(Some(note)),
                Retried::Unfinished(_) => match following.pass.tally.take().errors.pop() {
                    Some(error) => return Err(error),
                    None => by(deadline, backoff.lost("the note")).await?,
                },
            }
        }
        Ok(None)
    }

    /// Passes over the event at `note.from` for good, or over the whole hole that starts there, and
    /// retries the rest. The skip is recorded, and rebuilds of this version honour it.
    ///
    /// It retries first, and skips nothing unless the stream still fails at `note.from`.
    ///
    /// # Errors
    ///
    /// As [`retry`](Self::retry).
    pub async fn skip(&self, note: &Note, deadline: Instant) -> Result<Option<Note>, Error> {
        match self.retry(note, deadline).await? {
            Some(current) if current.from == note.from => {
                by(deadline, self.record_skip(&current)).await?;
                self.retry(&current, deadline).await
            }
            moved => Ok(moved),
        }
    }

    async fn record_skip(&self, note: &Note) -> Result<(), Error> {
        let head = self.log().head(&note.stream).await?;
        if note.from > head {
            // The log never had what was delivered. A skip would swallow the real events to come.
            return self.write(note.clear()).await.map(drop);
        }
        let through = match self
            .log()
            .read_page(&note.stream, note.from.previous(), Some(head), 1)
            .await
        {
            Ok(page) => page
                .events
                .first()
                .map_or(head, |next| next.sequence.previous().max(note.from)),
            Err(error) if error.kind() == LogErrorKind::InvalidRecord => note.from,
            Err(error) => return Err(error.into()),
        };
        let mut backoff = self.settings().conflicts.start();
        loop {
            let skips = Skips::decode(
                self.get_one(Skips::key(&note.consumer, &note.stream))
                    .await?
                    .as_ref(),
            )?;
            if skips.covering(note.from).is_some() {
                tracing::warn!(consumer = %note.consumer, stream = note.stream.as_str(), from = note.from.get(), through = through.get(), "events skipped");
                return Ok(());
            }
            if self.write(skips.add(note, through, self.now())).await? == Written::Refused {
                backoff.lost("the record of skips").await?;
            }
        }
    }
}
