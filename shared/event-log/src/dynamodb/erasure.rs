//! Rewriting a stream's items for an erasure, and the records of erasures.

use aws_sdk_dynamodb::types::TransactWriteItem;

use super::DynamoLog;
use super::read::{Front, Range};
use super::rekey::rows::Condition;
use super::snapshot::decode;
use super::space::{Head, KeySpace, MAX_HOPS, pointer_partition};
use super::wire::{self, Item, reader, ttl_of};
use crate::commit::action::SNAPSHOT_SK;
use crate::commit::once::marker_sort_key;
use crate::failure::dynamodb::is_missing_table;
use crate::stream::erasure::{check_rewrite, check_snapshot, may_replace};
use crate::{EntityId, Erasure, Error, Event, Sequence, Snapshot};

/// The records share a partition, so that one query lists them.
const ERASURES: &str = "SYSTEM#ERASURES";
const RECORDS_PER_PAGE: usize = 1_000;

fn record_in(item: &Item) -> Result<Erasure, Error> {
    let text = reader(item).text("erasure").ok().flatten();
    Erasure::from_json(text.unwrap_or_default())
}

impl DynamoLog {
    async fn guarded(&self, doing: &str, action: TransactWriteItem) -> Result<bool, Error> {
        self.writable_manifest().await?;
        Ok(self.race(doing, vec![action]).await?.is_none())
    }

    /// Attributes that are not the event's own, such as its expiry, stay as they are.
    pub(super) async fn put_redacted(&self, old: &Event, new: &Event) -> Result<bool, Error> {
        let (id, payload) = (&old.entity_id, check_rewrite(old, new)?);
        self.confirm_here(id).await?;
        let read = self.get("read an event", id.as_str(), old.sequence.get());
        let Some(read) = read.await? else {
            return Ok(false);
        };
        if Event::from_item(reader(&read).0)? != *old {
            return Ok(false);
        }
        let mut item = read.clone();
        item.insert("payload".into(), wire::text(payload));
        item.insert("version".into(), wire::number(new.version));
        if new.metadata != old.metadata {
            item.insert("metadata".into(), wire::text(new.metadata.to_json()));
        }
        let put = self.put_action(item, Some(Condition::as_read(Some(&read))))?;
        self.guarded("rewrite an event", put).await
    }

    pub(super) async fn swap_snapshot(
        &self,
        id: &EntityId,
        counter: i64,
        new: Option<&Snapshot>,
    ) -> Result<bool, Error> {
        let Front { head, snapshot } = self.front(id, true).await?;
        let head = head.map(|head| self.head_in(id, &head)).transpose()?;
        let last = head.as_ref().map_or(Sequence::ZERO, |head| head.sequence);
        let write = check_snapshot(id, new, last)?;
        let stored = snapshot.as_ref().map(|item| decode(id, item)).transpose()?;
        if !may_replace(stored.as_ref(), counter, new) {
            return Ok(false);
        }
        let action = match (write, &snapshot) {
            (None, None) => return Ok(true),
            (None, Some(read)) => self.delete_action(read)?,
            (Some(new), read) => {
                let mut item = self.key(id.as_str(), SNAPSHOT_SK);
                item.extend([
                    ("seq".into(), wire::number(new.counter)),
                    ("eventSeq".into(), wire::number(new.event_sequence.get())),
                    ("entityType".into(), wire::text(new.entity_type)),
                    ("payload".into(), wire::text(new.payload)),
                ]);
                let ttl = read.as_ref().map_or(head.and_then(|it| it.ttl), ttl_of);
                item.extend(ttl.map(|ttl| ("ttl".into(), wire::number(ttl))));
                self.put_action(item, Some(Condition::as_read(read.as_ref())))?
            }
        };
        let is_swapped = self.guarded("replace a snapshot", action).await?;
        // After a flip, the snapshot that counts is the copy.
        self.confirm_here(id).await.map(|()| is_swapped)
    }

    pub(super) fn erasure_key(&self, id: &EntityId) -> Item {
        self.key(ERASURES, marker_sort_key(id.as_str()))
    }

    pub(super) async fn erasure_item(&self, id: &EntityId) -> Result<Option<Item>, Error> {
        self.get_by_key("read the record of an erasure", self.erasure_key(id))
            .await
    }

    /// The record is kept both here, where it is listed, and where the stream is, for a rekey.
    pub(super) async fn put_erasure(&self, erasure: &Erasure) -> Result<(), Error> {
        let id = &erasure.entity_id;
        id.validate()?;
        let place = self.locate(id).await?;
        let elsewhere = Some(&place).filter(|it| !it.space.is_same(&self.space));
        for log in [Some(self), elsewhere].into_iter().flatten() {
            let mut item = log.erasure_key(id);
            item.insert("erasure".into(), wire::text(erasure.to_json()));
            // A rekey must notice every write, since events may have been rewritten between two.
            let revision = ulid::Ulid::generate().to_string();
            item.insert("revision".into(), wire::text(revision));
            let sent = log.send("record an erasure", vec![log.put_action(item, None)?], 1);
            sent.await.map_err(|it| it.into_error())?;
        }
        Ok(())
    }

    pub(super) async fn find_erasure(&self, id: &EntityId) -> Result<Option<Erasure>, Error> {
        let mut item = self.erasure_item(id).await?;
        let place = self.place_of(id);
        if item.is_none() && !place.space.is_same(&self.space) {
            item = place.erasure_item(id).await?;
        }
        let record = item.as_ref().map(record_in).transpose()?;
        Ok(record.filter(|it| it.entity_id == *id))
    }

    pub(super) async fn list_erasures(&self) -> Result<Vec<Erasure>, Error> {
        let (name, mut records, mut start) = (EntityId::from(ERASURES), Vec::new(), None);
        let range = Range::events(&name).between(i64::MIN, 0);
        loop {
            let (items, next) = self.query(&range, start, RECORDS_PER_PAGE).await?;
            for item in &items {
                records.push(record_in(item)?);
            }
            if next.is_none() {
                return Ok(records);
            }
            start = next;
        }
    }

    /// Follows the stream from here to where it is, and then the pointer that its claim left there.
    pub(super) async fn places_left(&self, id: &EntityId) -> Result<Vec<String>, Error> {
        let (mut place, mut former) = (self.clone(), Vec::new());
        for _ in 0..MAX_HOPS {
            let head = place.front(id, true).await?.head;
            match head.map(|head| Head::of(id, &head)).transpose()? {
                Some(Head::Moved | Head::Arriving) => former.push(place.space.clone()),
                _ => break,
            }
            place = self.at(place.pointer(id).await?);
        }
        let back = place
            .get("read a pointer", &pointer_partition(id), 0)
            .await?;
        let back = back.and_then(|item| KeySpace::from_pointer(&item).ok());
        let back = back.filter(|back| !former.iter().any(|it| it.is_same(back)));
        let range = Range::events(id)
            .between(SNAPSHOT_SK, i64::MAX)
            .only(&["sk"]);
        let mut places = Vec::new();
        for space in former.into_iter().chain(back) {
            match self.at(space.clone()).query(&range, None, 1).await {
                Ok((items, _)) => places.extend(items.first().map(|_| space.to_string())),
                Err(error) if is_missing_table(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(places)
    }
}
