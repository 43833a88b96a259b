//! Telling a lost race from a damaged stream, by comparing its head item with its other items.

use std::cmp::Ordering;

use super::DynamoLog;
use super::read::Range;
use super::space::{Head, elsewhere};
use super::wire::{Item, reader, ttl_of};
use crate::commit::action::{HEAD_SK, SNAPSHOT_SK};
use crate::{EntityId, Error, Sequence};

pub(super) enum Health {
    /// The two heads agree on this value.
    Healthy(Sequence),
    /// They differ for a passing reason: a commit in between the reads, or expiry.
    Unsettled,
    Sealed(Sequence),
    Drifted(Error),
}

pub(super) struct StoredHead {
    pub(super) sequence: Sequence,
    pub(super) is_sealed: bool,
    pub(super) ttl: Option<i64>,
}

/// A number from one of the stream's items, or zero if the item or the attribute is absent.
fn sequence_in(id: &EntityId, item: Option<&Item>, name: &str) -> Result<Sequence, Error> {
    let number = item.map_or(Ok(None), |item| reader(item).integer(name));
    let malformed = |why| Error::record(format!("an item is malformed: {why}")).in_stream(id);
    Ok(Sequence::new(
        number.map_err(malformed)?.unwrap_or_default(),
    ))
}

impl DynamoLog {
    /// Fails if the stream is [`elsewhere`].
    pub(super) async fn stored_head(&self, id: &EntityId) -> Result<Option<StoredHead>, Error> {
        let item = self.get("read a head", id.as_str(), HEAD_SK).await?;
        item.map(|item| self.head_in(id, &item)).transpose()
    }

    /// Fails if the stream is [`elsewhere`].
    pub(super) fn head_in(&self, id: &EntityId, item: &Item) -> Result<StoredHead, Error> {
        let (sequence, is_sealed) = match Head::of(id, item)? {
            Head::Open(sequence) => (sequence, false),
            Head::Sealed(sequence) => (sequence, true),
            Head::Arriving | Head::Moved => return Err(elsewhere(id)),
        };
        let ttl = ttl_of(item);
        // A seal that expires with its stream is not worth remembering.
        if is_sealed && ttl.is_none() {
            self.known.learn_seal(id, sequence);
        }
        Ok(StoredHead {
            sequence,
            is_sealed,
            ttl,
        })
    }

    pub(super) async fn derived_head(&self, id: &EntityId) -> Result<Sequence, Error> {
        let snapshot = self
            .get("read a snapshot", id.as_str(), SNAPSHOT_SK)
            .await?;
        let newest = Range::events(id).descending().only(&["sk"]);
        let (events, _) = self.query(&newest, None, 1).await?;
        let covered = sequence_in(id, snapshot.as_ref(), "eventSeq")?;
        Ok(covered.max(sequence_in(id, events.first(), "sk")?))
    }

    /// The stored and the derived head. The stored one is read last, so that a commit in between
    /// can only put it ahead.
    pub(super) async fn heads(
        &self,
        id: &EntityId,
    ) -> Result<(Option<StoredHead>, Sequence), Error> {
        let derived = self.derived_head(id).await?;
        Ok((self.stored_head(id).await?, derived))
    }

    pub(super) async fn probe(&self, id: &EntityId, is_retained: bool) -> Result<Health, Error> {
        let (stored, mut derived) = self.heads(id).await?;
        if let Some(head) = stored.as_ref().filter(|head| head.is_sealed) {
            return Ok(Health::Sealed(head.sequence));
        }
        let stored = stored.map(|head| head.sequence);
        let head = stored.unwrap_or_default();
        let is_passing = match head.cmp(&derived) {
            Ordering::Equal => return Ok(Health::Healthy(head)),
            Ordering::Less => is_retained && stored.is_none() && self.is_all_expired(id).await?,
            Ordering::Greater if is_retained => true,
            Ordering::Greater => {
                derived = self.derived_head(id).await?;
                if derived < head {
                    // The events also vanish when a rekey has moved the stream meanwhile.
                    self.stored_head(id).await?;
                }
                derived >= head
            }
        };
        Ok(if is_passing {
            Health::Unsettled
        } else {
            Health::Drifted(Error::drift(id, stored, derived))
        })
    }

    /// Whether the snapshot and every event that is left are only waiting to be removed.
    pub(super) async fn is_all_expired(&self, id: &EntityId) -> Result<bool, Error> {
        const ITEMS_PER_PAGE: usize = 1000;
        let now = (self.clock)().as_second();
        // Without `sk`, an item that has no `ttl` would come back empty.
        let range = Range::events(id)
            .between(SNAPSHOT_SK, i64::MAX)
            .only(&["sk", "ttl"]);
        let mut start = None;
        loop {
            let (items, next) = self.query(&range, start, ITEMS_PER_PAGE).await?;
            if !items
                .iter()
                .all(|item| ttl_of(item).is_some_and(|ttl| ttl <= now))
            {
                return Ok(false);
            }
            if next.is_none() {
                return Ok(true);
            }
            start = next;
        }
    }
}
