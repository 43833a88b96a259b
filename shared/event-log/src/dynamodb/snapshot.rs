//! The snapshot item, outside a commit.

use jiff::Timestamp;

use super::DynamoLog;
use super::read::Front;
use super::wire::{Item, reader};
use crate::commit::action::{Action, HEAD_SK, Operation};
use crate::commit::writes::SnapshotWrite;
use crate::stream::seal;
use crate::{Details, EntityId, Error, ErrorKind, Sequence, Snapshot};

/// How often to send again when the head's expiry moves under the write.
const MAX_RESENDS: usize = 4;

/// DynamoDB's limit for an item. A snapshot on its own is not held to the commit budget.
const MAX_ITEM_BYTES: usize = 400 * 1024;

pub(super) fn decode(id: &EntityId, item: &Item) -> Result<Snapshot, Error> {
    let item = reader(item);
    let read = || {
        Ok(Snapshot::new(
            id,
            item.text("entityType")?.unwrap_or_default(),
            item.integer("seq")?.unwrap_or_default(),
            Sequence::new(item.integer("eventSeq")?.unwrap_or_default()),
            item.text("payload")?.unwrap_or_default(),
        ))
    };
    read().map_err(|why: String| {
        Error::record(format!("the snapshot is malformed: {why}")).in_stream(id)
    })
}

/// Checks that the head has reached the snapshot, and with `refresh` makes it live as long.
fn head_guard<'a>(
    snapshot: &SnapshotWrite<'a>,
    refresh: Option<i64>,
    sealed_at: Option<Sequence>,
) -> Action<'a> {
    let head = |operation, when| Action::new(operation, snapshot.id.as_str(), HEAD_SK, when);
    let renew = |when, ttl| head(Operation::Update("SET #ttl = :t"), when).bind(":t", ttl);
    if let Some(last) = sealed_at {
        let action = match refresh {
            None => head(Operation::Check, "head = :head"),
            Some(ttl) => renew(
                "head = :head AND (attribute_not_exists(#ttl) OR #ttl <= :t)",
                ttl,
            ),
        };
        return action.bind(":head", seal::stored_head(last));
    }
    let action = match (snapshot.event_sequence, refresh) {
        (Sequence::ZERO, _) => head(
            Operation::Check,
            "attribute_not_exists(head) OR head >= :new",
        ),
        (_, None) => head(Operation::Check, "head >= :new"),
        (_, Some(ttl)) => renew(
            "head >= :new AND (attribute_not_exists(#ttl) OR #ttl <= :t)",
            ttl,
        ),
    };
    action.bind(":new", snapshot.event_sequence.get())
}

impl DynamoLog {
    pub(super) async fn snapshot_and_head(
        &self,
        id: &EntityId,
        consistent: bool,
    ) -> Result<(Option<Snapshot>, Sequence), Error> {
        let Front { head, snapshot } = self.front(id, consistent).await?;
        self.check_here(id, head.as_ref())?;
        let snapshot = snapshot.map(|item| decode(id, &item));
        // A malformed head is no reason to withhold the snapshot. It counts as absent, and commits
        // to the stream fail on it.
        let head = head.and_then(|item| self.head_in(id, &item).ok());
        Ok((
            snapshot.transpose()?,
            head.map_or(Sequence::ZERO, |head| head.sequence),
        ))
    }

    fn snapshot_put<'a>(
        &self,
        snapshot: &SnapshotWrite<'a>,
        now: Timestamp,
    ) -> Result<Action<'a>, Error> {
        let ttl = self.retention.ttl(snapshot.entity_type, now);
        let when = "attribute_not_exists(eventSeq) OR eventSeq <= :new";
        let put = Action::snapshot_put_if(snapshot, ttl, when);
        let (bytes, limit) = (put.size() + self.space.pk("").len(), MAX_ITEM_BYTES);
        if bytes > limit {
            let message = format!("the snapshot takes {bytes} bytes, and an item holds {limit}");
            let error = Error::argument(message).with_details(Details::Length { bytes, limit });
            return Err(error.in_stream(snapshot.id));
        }
        Ok(put.bind(":new", snapshot.event_sequence.get()))
    }

    pub(super) async fn put_snapshot(&self, snapshot: &Snapshot) -> Result<bool, Error> {
        let snapshot = SnapshotWrite::new(snapshot)?;
        let (id, new, now) = (snapshot.id, snapshot.event_sequence, (self.clock)());
        let put = self.snapshot_put(&snapshot, now)?;
        let version = self.writable_manifest().await?.version;
        let mut refresh = self.retention.ttl(snapshot.entity_type, now);
        let mut sealed_at = self.known.sealed_at(id).filter(|last| *last >= new);
        for _ in 0..=MAX_RESENDS {
            let actions = [
                Action::manifest_check(version),
                head_guard(&snapshot, refresh, sealed_at),
                put.clone(),
            ];
            let items = actions.into_iter().map(|action| self.transact_item(action));
            let items = items.collect::<Result<_, _>>()?;
            let Err(unconfirmed) = self.send("write a snapshot", items, 1).await else {
                return Ok(true);
            };
            match unconfirmed.first_failed() {
                None => return Err(unconfirmed.into_error()),
                Some(0) => return Err(self.manifest_moved(version).await),
                Some(1) => {}
                Some(_) => return Ok(false),
            }
            match self.stored_head(id).await? {
                Some(head) if (refresh.is_some() || head.is_sealed) && head.sequence >= new => {
                    sealed_at = head.is_sealed.then_some(head.sequence);
                    refresh = refresh.filter(|ttl| head.ttl.unwrap_or_default() < *ttl);
                }
                head => {
                    let derived = self.derived_head(id).await?.max(new);
                    return Err(Error::drift(id, head.map(|head| head.sequence), derived));
                }
            }
        }
        let message = "the head kept changing while the snapshot was written";
        Err(Error::new(ErrorKind::Transient, message).in_stream(id))
    }
}
