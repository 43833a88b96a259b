//! Listing streams, by scanning for the first items of each.

use super::DynamoLog;
use super::read::Range;
use super::space::Head;
use super::wire::{self, Item, reader};
use crate::commit::action::SNAPSHOT_SK;
use crate::stream::item::split_key;
use crate::stream::naming::is_reserved;
use crate::{EntityId, Error, Segment, Sequence, StreamInfo, StreamPage};

/// A guess at a stream's length, so that a small page does not pay for a megabyte of scanning.
const ITEMS_PER_STREAM: usize = 16;

/// How much of each stream a listing looks at.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    FirstItems,
    EveryEvent,
}

fn sequence_of(item: &Item) -> i64 {
    reader(item).integer("sk").ok().flatten().unwrap_or(0)
}

fn entity_type_of(item: &Item) -> Option<&str> {
    reader(item).text("entityType").ok().flatten()
}

impl DynamoLog {
    pub(super) async fn list(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
        depth: Depth,
    ) -> Result<StreamPage, Error> {
        let items = i32::try_from(limit.saturating_mul(ITEMS_PER_STREAM)).unwrap_or(i32::MAX);
        let mut request = (self.client.scan().table_name(self.table()))
            .consistent_read(self.consistent)
            .projection_expression("pk, sk, head, entityType")
            .set_return_consumed_capacity(self.wants_capacity())
            .limit(items)
            // Going on from the end of the last stream, a page never starts in the middle of one,
            // and the rest of a long stream is not paid for.
            .set_exclusive_start_key(cursor.map(|id| wire::key(id, i64::MAX)));
        if depth == Depth::FirstItems {
            request = request
                .filter_expression("sk <= :first")
                .expression_attribute_values(":first", wire::number(1));
        }
        if segment != Segment::ALL {
            let (index, total) = (segment.index().cast_signed(), segment.total().cast_signed());
            request = request.segment(index).total_segments(total);
        }
        let reply = request
            .send()
            .await
            .map_err(|error| self.failure("list streams", error))?;

        self.count_read(reply.consumed_capacity());

        let (mut page, mut done) = (StreamPage::default(), None);
        for items in reply.items().chunk_by(|a, b| a.get("pk") == b.get("pk")) {
            if page.streams.len() == limit {
                page.cursor = done;
                return Ok(page);
            }
            let pk = self.partition_of(&items[0])?;
            let (prefix, id) = split_key(pk);
            if prefix == self.space.prefix()
                && !is_reserved(id)
                && let Some(info) = self.entry(&id.into(), items).await?
            {
                page.streams.push(match depth {
                    Depth::FirstItems => info,
                    Depth::EveryEvent => self.add_types(info, items).await?,
                });
            }
            done = Some(pk.to_owned());
        }
        if let Some(key) = reply.last_evaluated_key().filter(|key| !key.is_empty()) {
            page.cursor = Some(self.partition_of(key)?.to_owned());
        }
        Ok(page)
    }

    /// Takes the entity types from `items`, and from the events that the scan has not brought.
    async fn add_types(&self, mut info: StreamInfo, items: &[Item]) -> Result<StreamInfo, Error> {
        let events = items.iter().filter(|it| sequence_of(it) >= 1);
        let run = events.zip(1..).take_while(|(it, n)| sequence_of(it) == *n);
        let mut items = Vec::from_iter(run.map(|(it, _)| it.clone()));
        let (id, mut seen) = (info.entity_id.clone(), 0);
        loop {
            info = info.with_types(
                items
                    .iter()
                    .map(|it| entity_type_of(it).unwrap_or_default()),
            );
            seen = items.last().map_or(seen, sequence_of);
            if seen >= info.head.get() {
                return Ok(info);
            }
            let range = Range::events(&id)
                .between(seen + 1, i64::MAX)
                .only(&["sk", "entityType"]);
            // Listing the stream has shown where it is now.
            (items, _) = self.place_of(&id).query(&range, None, usize::MAX).await?;
            if items.is_empty() {
                return Ok(info);
            }
        }
    }

    fn partition_of<'a>(&self, item: &'a Item) -> Result<&'a str, Error> {
        let pk = item.get("pk").and_then(|pk| pk.as_s().ok());
        pk.map(String::as_str)
            .ok_or_else(|| self.foreign_table("`pk` is not a string"))
    }

    /// A stream that has moved is still listed here, as it is now. One that is only being copied
    /// here is not yet.
    async fn entry(&self, id: &EntityId, items: &[Item]) -> Result<Option<StreamInfo>, Error> {
        let head = items.iter().find(|item| item.contains_key("head"));
        let head = match head.and_then(|item| Head::of(id, item).ok()) {
            Some(Head::Open(head) | Head::Sealed(head)) => head,
            Some(Head::Arriving) => return Ok(None),
            Some(Head::Moved) => {
                let describe = |log: Self| async move {
                    match log.stored_head(id).await? {
                        Some(head) => log
                            .describe(id.clone(), head.sequence, items)
                            .await
                            .map(Some),
                        None => Ok(None),
                    }
                };
                return self.following(id, describe).await;
            }
            // A log from before heads existed can still be read.
            None => self.derived_head(id).await?,
        };
        self.describe(id.clone(), head, items).await.map(Some)
    }

    /// Describes a stream from its first items, and reads what they do not say.
    async fn describe(
        &self,
        id: EntityId,
        head: Sequence,
        items: &[Item],
    ) -> Result<StreamInfo, Error> {
        if let Some(entity_type) = items.iter().find_map(entity_type_of) {
            return Ok(StreamInfo::new(id, entity_type, head));
        }
        let range = Range::events(&id)
            .between(SNAPSHOT_SK, i64::MAX)
            .only(&["sk", "entityType"]);
        let (first, _) = self.query(&range, None, 1).await?;
        Ok(StreamInfo::new(
            id,
            first.first().and_then(entity_type_of).unwrap_or_default(),
            head,
        ))
    }
}
