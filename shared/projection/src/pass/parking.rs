//! Storing the notes that let failed streams be acknowledged.

use foldstream_log::{EntityId, Sequence};
use futures::{StreamExt, stream};

use super::{Parking, Pass};
use crate::mutex::lock;
use crate::store::limits::MAX_ACTIONS;
use crate::store::{Item, Written};
use crate::{Error, Failure, Note};

impl Pass<'_> {
    /// Has the stream parked if it fails, with a note that covers its events through this one.
    pub(crate) fn park_on_failure(&self, stream: &EntityId, through: Sequence) {
        self.with(stream, |state| {
            state.park_through = state.park_through.max(Some(through))
        });
    }

    /// Leaves a stream whose work is still open to the sweep, from `sequence` on: it counts as
    /// failed, and is acknowledged if it turns out to be parked already. Only for a consumer that
    /// goes on from its own checkpoint, since earlier events may not be done either.
    pub(crate) fn defer(&self, stream: &EntityId, sequence: Sequence, reason: &str) {
        if self.is_open(stream) {
            self.fail(stream, sequence, reason.to_owned());
            self.with(stream, |state| {
                state.open.clear();
                state.parking = Parking::Deferred;
            });
        }
    }

    /// Parks the failed streams that have no work open. One that an outage keeps from being parked
    /// stays unacknowledged. Long work calls this as it goes, so that a deadline cannot undo it all.
    pub(crate) async fn park_failures(&self) {
        let _parking = self.parking.lock().await;
        let failures: Vec<_> = lock(&self.streams)
            .values()
            .filter(|state| {
                state.open.is_empty()
                    && matches!(state.parking, Parking::NotStored | Parking::Deferred)
            })
            .filter_map(|state| state.failure.clone().zip(state.park_through))
            .collect();
        for failures in failures.chunks(MAX_ACTIONS) {
            let key = |(failure, _): &(Failure, _)| Note::key(&self.consumer, &failure.stream);
            let keys: Vec<_> = failures.iter().map(key).collect();
            let Some(items) = self.tally.check(self.engine.get(&keys).await) else {
                return;
            };
            let parks = failures.iter().zip(items);
            let parks: Vec<_> = parks
                .map(|((failure, through), read)| self.park(failure, *through, read))
                .collect();
            let parks = stream::iter(parks).buffer_unordered(self.engine.settings().concurrency);
            parks.map(|result| self.tally.check(result)).count().await;
        }
    }

    /// Widens the note that was `read`, or makes one, to cover the failure and all through `through`.
    async fn park(
        &self,
        failure: &Failure,
        through: Sequence,
        mut read: Option<Item>,
    ) -> Result<(), Error> {
        let (
            engine,
            Failure {
                consumer,
                stream,
                sequence,
                reason,
            },
        ) = (self.engine, failure);
        let mut backoff = engine.settings().conflicts.start();
        loop {
            let fresh = || Note::new(failure, engine.settings().notes, engine.now());
            let mut note = match read.as_ref().map(Note::decode) {
                None => fresh(),
                Some(Ok(known)) => known,
                // What a damaged note covered is not known, so its successor covers the whole stream.
                Some(Err(_)) => Note {
                    from: Sequence::ZERO.next(),
                    through: engine.log().head(stream).await?,
                    ..fresh()
                },
            };
            let known = note.clone();
            if *sequence <= note.from {
                (note.from, note.reason) = (*sequence, reason.clone());
            }
            note.through = note.through.max(through).max(*sequence);
            // A retry clears a note only after all that it covers, so one that covers this is enough.
            let is_stored = !note.revision.is_empty() && note == known;
            if is_stored || engine.write(note.put_over(read.as_ref())).await? != Written::Refused {
                break;
            }
            backoff.lost("a note").await?;
            read = engine.get_one(Note::key(consumer, stream)).await?;
        }
        tracing::warn!(%consumer, stream = stream.as_str(), sequence = sequence.get(), reason, "stream parked");
        self.with(stream, |state| {
            let is_first_outage = state.parking == Parking::Deferred && read.is_none();
            state.parking = if is_first_outage {
                Parking::HandedBack
            } else {
                Parking::Stored
            };
        });
        self.tally.count(|counts| counts.parked += 1);
        self.tally
            .with(|report| report.parked.push(failure.clone()));
        Ok(())
    }
}
