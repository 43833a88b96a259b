//! Reading the markers of idempotent commands.

use super::DynamoLog;
use super::wire::{reader, ttl_of};
use crate::commit::once::{StoredMarker, check_command_id, marker_partition, marker_sort_key};
use crate::{EntityId, Error, Sequence};

impl DynamoLog {
    /// The command's marker, wherever the stream has moved to.
    pub(super) async fn find_marker(
        &self,
        id: &EntityId,
        command_id: &str,
    ) -> Result<Option<StoredMarker>, Error> {
        check_command_id(id, command_id)?;
        let find = |log: Self| async move { log.marker(id, command_id).await };
        self.following(id, find).await
    }

    async fn marker(&self, id: &EntityId, command_id: &str) -> Result<Option<StoredMarker>, Error> {
        let (pk, sk) = (marker_partition(id), marker_sort_key(command_id));
        let now = (self.clock)().as_second();
        let item = self.get("read a command's marker", &pk, sk).await?;
        let Some(item) = item.filter(|item| ttl_of(item).is_none_or(|ttl| ttl > now)) else {
            // The marker may be wherever the stream has moved to.
            return self.stored_head(id).await.map(|_| None);
        };
        let item = reader(&item);
        let malformed = |why| Error::record(format!("a marker is malformed: {why}")).in_stream(id);
        let stored = item
            .text("commandId")
            .map_err(malformed)?
            .unwrap_or_default();
        if stored != command_id {
            // Calling it a duplicate would lose the command.
            let message = format!(
                "the command ids {command_id:?} and {stored:?} have the same hash: use another id"
            );
            return Err(Error::argument(message).in_stream(id));
        }
        let head = item.integer("sequence").map_err(malformed)?;
        let fingerprint = item.text("fingerprint").map_err(malformed)?;
        Ok(Some(StoredMarker {
            head: Sequence::new(head.unwrap_or_default()),
            fingerprint: fingerprint.map(str::to_owned),
        }))
    }
}
