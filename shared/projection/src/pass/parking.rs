//! Storing the notes that let failed streams be acknowledged.

use foldstream_log::{EntityId, Sequence};
use futures::{StreamExt, stream};

use super::Pass;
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

    /// Parks the failed streams that have no work open. One that an outage keeps from being parked
    /// stays unacknowledged.
    pub(crate) async fn park_failures(&self) {
        let failures: Vec<_> = lock(&self.streams)
            .values()
            .filter(|state| state.open.is_empty() && !state.is_parked)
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
            if *sequence <= note.from {
                (note.from, note.reason) = (*sequence, reason.clone());
            }
            note.through = note.through.max(through).max(*sequence);
            if engine.write(note.put_over(read.as_ref())).await? != Written::Refused {
                break;
            }
            backoff.lost("a note").await?;
            read = engine.get_one(Note::key(consumer, stream)).await?;
        }
        tracing::warn!(%consumer, stream = stream.as_str(), sequence = sequence.get(), reason, "stream parked");
        self.with(stream, |state| state.is_parked = true);
        self.tally.count(|counts| counts.parked += 1);
        self.tally
            .with(|report| report.parked.push(failure.clone()));
        Ok(())
    }
}
