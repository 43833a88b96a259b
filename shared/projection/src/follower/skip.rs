//! Giving up the events that parked streams fail at.

use foldstream_log::ErrorKind as LogErrorKind;
use futures::{StreamExt, stream};
use tokio::time::Instant;

use crate::deadline::by;
use crate::format::checkpoint::Checkpoint;
use crate::format::marks::{Mark, Restores};
use crate::format::skips::Skips;
use crate::store::Written;
use crate::{Engine, Error, Note};

impl Engine {
    /// Passes over the event at `note.from` for good, or over the whole hole that starts there, and
    /// retries the rest. The skip is recorded, and rebuilds of this version honour it.
    ///
    /// It retries first, and skips nothing unless the stream still fails at `note.from`.
    ///
    /// # Errors
    ///
    /// As [`retry`](Self::retry).
    pub async fn skip(&self, note: &Note, deadline: Instant) -> Result<Option<Note>, Error> {
        self.skip_each(std::slice::from_ref(note), deadline)
            .await
            .remove(0)
    }

    /// As [`skip`](Self::skip) for each note, and as fast as [`retry_each`](Self::retry_each).
    pub async fn skip_each(
        &self,
        notes: &[Note],
        deadline: Instant,
    ) -> Vec<Result<Option<Note>, Error>> {
        let mut results = self.retry_each(notes, deadline).await;
        let mut records = Vec::new();
        for (place, (note, result)) in notes.iter().zip(&results).enumerate() {
            if let Ok(Some(current)) = result
                && current.from == note.from
            {
                let current = current.clone();
                records.push(async move {
                    (
                        place,
                        by(deadline, self.record_skip(&current))
                            .await
                            .map(|()| current),
                    )
                });
            }
        }
        let records: Vec<_> = stream::iter(records)
            .buffered(self.settings().concurrency)
            .collect()
            .await;
        let skipped: Vec<_> = records.iter().flat_map(|(_, note)| note.clone()).collect();
        let mut retried = self.retry_each(&skipped, deadline).await.into_iter();
        for (place, record) in records {
            results[place] = record.and_then(|_| retried.next().unwrap_or(Ok(None)));
        }
        results
    }

    async fn record_skip(&self, note: &Note) -> Result<(), Error> {
        let keys = [Skips::key, Checkpoint::key].map(|key| key(&note.consumer, &note.stream));
        let is_rewound =
            |item: &Option<_>| Restores::decode(item.as_ref()).is_ok_and(|it| it.rewound.is_some());
        if self.get(&keys).await?.iter().any(is_rewound) {
            return Err(Error::invalid(
                "the log has gone back, and no event is at fault; run `rewind`",
            ));
        }
        let head = self.log().head(&note.stream).await?;
        if note.from > head {
            // The log never had what was delivered. A skip would swallow the real events to come.
            return self.write(note.clear()).await.map(drop);
        }
        let (through, mark) = match self
            .log()
            .read_page(&note.stream, note.from.previous(), Some(head), 1)
            .await
        {
            Ok(page) => match page.events.first() {
                Some(event) if event.sequence == note.from => (note.from, Some(Mark::of(event))),
                next => (next.map_or(head, |next| next.sequence.previous()), None),
            },
            Err(error) if error.kind() == LogErrorKind::InvalidRecord => (note.from, None),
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
            if self
                .write(skips.add(note, through, mark.clone(), self.now()))
                .await?
                == Written::Refused
            {
                backoff.lost("the record of skips").await?;
            }
        }
    }
}
