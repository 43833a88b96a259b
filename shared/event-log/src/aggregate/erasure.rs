//! The snapshot of a stream that is being erased.

use crate::{Aggregate, EntityId, Error, ErrorKind, Repository, Snapshot, SnapshotPolicy};

impl<A: Aggregate> Repository<A> {
    /// The next snapshot, made without trusting the stored one: from the events, or else
    /// [redacted](Aggregate::redacted). Not part of the stable API.
    ///
    /// A stream without a snapshot gets one too, unless it is to have none. Otherwise a command that
    /// read the events before they were redacted could still store the first.
    ///
    /// # Errors
    ///
    /// As [`load`](Self::load). `Snapshot` if the events cannot be replayed and the aggregate cannot redact its state.
    #[doc(hidden)]
    pub async fn clean_snapshot(&self, id: &EntityId) -> Result<Option<Snapshot>, Error> {
        let has_one = self.log.read_snapshot(id).await?.is_some();
        if !has_one
            && matches!(
                self.snapshots,
                SnapshotPolicy::Never | SnapshotPolicy::Every(0)
            )
        {
            return Ok(None);
        }
        let loaded = match self.replay(id).await {
            // With a hole and no snapshot, no command can load it.
            Err(error) if error.kind() == ErrorKind::SequenceGap && !has_one => return Ok(None),
            // The snapshot stands for the events that are gone or unreadable, so it cannot just go.
            Err(error)
                if has_one
                    && matches!(error.kind(), ErrorKind::SequenceGap | ErrorKind::Replay) =>
            {
                let mut loaded = self.load(id).await?;
                loaded.state = loaded.state.redacted().ok_or_else(|| {
                    let message = "it is compacted or has an unreadable event, so its snapshot cannot be made again from redacted events; implement `Aggregate::redacted`";
                    Error::new(ErrorKind::Snapshot, message).in_stream(id)
                })?;
                loaded
            }
            replayed => replayed?,
        };
        self.next_snapshot(&loaded).map(Some)
    }

    /// Makes the snapshot afresh if an erasure has begun, since one was just stored without a guard.
    pub(super) async fn clean_if_erased(&self, id: &EntityId) -> Result<(), Error> {
        if self.log.erasure(id).await?.is_none() {
            return Ok(());
        }
        // Each turn that is lost is another writer's progress.
        while let Some(new) = self.clean_snapshot(id).await? {
            if self
                .log
                .replace_snapshot(id, new.counter - 1, Some(&new))
                .await?
            {
                break;
            }
        }
        Ok(())
    }
}
