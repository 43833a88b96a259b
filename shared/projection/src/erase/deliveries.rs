//! Keeping a late delivery from bringing erased data back.

use foldstream_log::{ErrorKind as LogErrorKind, Event};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use crate::deadline::by;
use crate::format::marks::Mark;
use crate::{Engine, Error};

impl Engine {
    /// The batch, with each event that holds personal data as the log has it now. No other event
    /// costs a request.
    pub(crate) async fn without_erased_data(
        &self,
        batch: Vec<Event>,
        deadline: Instant,
    ) -> Vec<Result<Event, Error>> {
        let mut batch: Vec<_> = batch.into_iter().map(Ok).collect();
        // The rest of the time is for handling what was read.
        let stop = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
        let mut reads = Vec::new();
        for place in &mut batch {
            if place
                .as_ref()
                .is_ok_and(|it| self.application().may_be_erased(it))
            {
                reads.push(async move {
                    if let Ok(event) = place
                        && let Err(error) = by(stop, self.refresh(event)).await
                    {
                        *place = Err(error);
                    }
                });
            }
        }
        stream::iter(reads)
            .buffer_unordered(self.settings().concurrency)
            .count()
            .await;
        batch
    }

    /// An event that the log lacks, or has another in place of, stays as delivered: what that means
    /// is for the follower to find out.
    async fn refresh(&self, delivered: &mut Event) -> Result<(), Error> {
        let (stream, sequence) = (&delivered.entity_id, delivered.sequence);
        let stored = match self
            .log()
            .read_page(stream, sequence.previous(), Some(sequence), 1)
            .await
        {
            Ok(mut page) => page.events.pop(),
            Err(error)
                if matches!(
                    error.kind(),
                    LogErrorKind::InvalidRecord | LogErrorKind::InvalidArgument
                ) =>
            {
                None
            }
            Err(error) => return Err(error.into()),
        };
        if let Some(stored) = stored.filter(|it| Mark::of(it).is(&Mark::of(delivered))) {
            *delivered = stored;
        }
        Ok(())
    }
}
