//! Reading one stream's items.

use super::DynamoLog;
use super::space::is_elsewhere;
use super::wire::{self, Item, reader, ttl_of};
use crate::commit::action::{HEAD_SK, SNAPSHOT_SK};
use crate::stream::item::COPIED_FROM;
use crate::{EntityId, Error, ErrorKind, Event, Page, Sequence};

/// DynamoDB may answer with no items and a key to go on from. This many in a row is a fault.
const MAX_EMPTY_PAGES: usize = 100;

/// The events asked for at once when reading backwards.
const LATEST_PER_PAGE: usize = 100;

/// The attribute with which a flip marks the last event that it leaves behind.
pub(super) const MOVED_TO: &str = "movedTo";

/// The items that come before a stream's events.
#[derive(Default)]
pub(super) struct Front {
    pub(super) head: Option<Item>,
    pub(super) snapshot: Option<Item>,
}

pub(super) fn sort_key(item: &Item) -> Result<i64, Error> {
    let key = reader(item).key().map(|(_, sk)| sk);
    key.map_err(|why| Error::record(format!("an item is malformed: {why}")))
}

/// The items of one stream between two sort keys.
pub(super) struct Range<'a> {
    id: &'a EntityId,
    partition: &'a str,
    bounds: (i64, i64),
    ascending: bool,
    consistent: bool,
    attributes: &'static [&'static str],
}

impl<'a> Range<'a> {
    /// All the events, whole, in order, and strongly consistent.
    pub(super) fn events(id: &'a EntityId) -> Self {
        Self {
            id,
            partition: id.as_str(),
            bounds: (1, i64::MAX),
            ascending: true,
            consistent: true,
            attributes: &[],
        }
    }

    pub(super) fn between(self, first: i64, last: i64) -> Self {
        Self {
            bounds: (first, last),
            ..self
        }
    }

    /// One of the stream's side partitions instead.
    pub(super) fn in_partition(self, partition: &'a str) -> Self {
        Self { partition, ..self }
    }

    pub(super) fn descending(self) -> Self {
        Self {
            ascending: false,
            ..self
        }
    }

    pub(super) fn only(self, attributes: &'static [&'static str]) -> Self {
        Self { attributes, ..self }
    }
}

fn decode(item: &Item) -> Result<Event, Error> {
    Event::from_item(reader(item).0)
}

impl DynamoLog {
    /// An item of this space's partition `name`.
    pub(super) async fn get(
        &self,
        doing: &str,
        name: &str,
        sk: i64,
    ) -> Result<Option<Item>, Error> {
        let item = self
            .get_by_key(doing, wire::key(&self.space.pk(name), sk))
            .await?;
        self.retention.observe(name, &item);
        Ok(item)
    }

    pub(super) async fn get_by_key(&self, doing: &str, key: Item) -> Result<Option<Item>, Error> {
        let request = (self.client.get_item().table_name(self.table()))
            .consistent_read(true)
            .set_return_consumed_capacity(self.wants_capacity());
        let reply = request.set_key(Some(key)).send().await;
        let reply = reply.map_err(|error| self.failure(doing, error))?;
        self.count_read(reply.consumed_capacity());
        Ok(reply.item)
    }

    /// The head and the snapshot, which are neighbours and so cost one request.
    pub(super) async fn front(&self, id: &EntityId, consistent: bool) -> Result<Front, Error> {
        // More than there can be, so that DynamoDB knows that it has seen the last.
        const LIMIT: usize = 3;
        let range = Range {
            consistent,
            ..Range::events(id).between(HEAD_SK, SNAPSHOT_SK)
        };
        let (mut front, mut start) = (Front::default(), None);
        loop {
            let (items, next) = self.query(&range, start, LIMIT).await?;
            for item in items {
                match sort_key(&item)? {
                    HEAD_SK => front.head = Some(item),
                    _ => front.snapshot = Some(item),
                }
            }
            if next.is_none() {
                return Ok(front);
            }
            start = next;
        }
    }

    /// Fails if a head that came with a read says that the stream is elsewhere. A malformed one
    /// is no reason to withhold the events.
    pub(super) fn check_here(&self, id: &EntityId, head: Option<&Item>) -> Result<(), Error> {
        match head.map(|head| self.head_in(id, head)) {
            Some(Err(error)) if is_elsewhere(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// The same, at the cost of a request.
    pub(super) async fn confirm_here(&self, id: &EntityId) -> Result<(), Error> {
        let head = self.get("read a head", id.as_str(), HEAD_SK).await?;
        self.check_here(id, head.as_ref())
    }

    /// Whether the highest event in this space shows that it is the stream's last. It does not if
    /// a flip has marked it, if copying may have stopped at it, or if a marked one may have expired.
    fn is_surely_last(&self, event: &Item) -> bool {
        let is_expired = ttl_of(event).is_some_and(|ttl| ttl <= (self.clock)().as_second());
        !(event.contains_key(MOVED_TO) || event.contains_key(COPIED_FROM) || is_expired)
    }

    /// Up to `limit` items and the key to go on from. There is a key only if there are items.
    pub(super) async fn query(
        &self,
        range: &Range<'_>,
        mut start: Option<Item>,
        limit: usize,
    ) -> Result<(Vec<Item>, Option<Item>), Error> {
        let mut request = (self.client.query().table_name(self.table()))
            .key_condition_expression("pk = :pk AND sk BETWEEN :lo AND :hi")
            .expression_attribute_values(":pk", wire::text(self.space.pk(range.partition)))
            .expression_attribute_values(":lo", wire::number(range.bounds.0))
            .expression_attribute_values(":hi", wire::number(range.bounds.1))
            .set_return_consumed_capacity(self.wants_capacity())
            .scan_index_forward(range.ascending)
            .consistent_read(range.consistent)
            .limit(i32::try_from(limit).unwrap_or(i32::MAX));
        if !range.attributes.is_empty() {
            let names: Vec<_> = range
                .attributes
                .iter()
                .map(|name| format!("#{name}"))
                .collect();
            request = request.projection_expression(names.join(", "));
            for (placeholder, name) in names.into_iter().zip(range.attributes) {
                request = request.expression_attribute_names(placeholder, *name);
            }
        }
        for _ in 0..MAX_EMPTY_PAGES {
            let reply = request.clone().set_exclusive_start_key(start).send().await;
            let reply = reply.map_err(|e| self.failure("read events", e).in_stream(range.id))?;
            self.count_read(reply.consumed_capacity());
            let items = reply.items.unwrap_or_default();
            start = reply.last_evaluated_key.filter(|key| !key.is_empty());
            if !items.is_empty() || start.is_none() {
                self.retention.observe(range.partition, &items);
                return Ok((items, start));
            }
        }
        let message = format!("DynamoDB answered with {MAX_EMPTY_PAGES} empty pages in a row");
        Err(Error::new(ErrorKind::Transient, message).in_stream(range.id))
    }

    fn whole_events<'a>(&self, id: &'a EntityId) -> Range<'a> {
        Range {
            consistent: self.consistent,
            ..Range::events(id)
        }
    }

    pub(super) async fn page(
        &self,
        id: &EntityId,
        first: Sequence,
        last: Sequence,
        limit: usize,
    ) -> Result<Page, Error> {
        let (first, end) = (first.get(), last.get());
        // A read to the end may find no event, and must still learn whether the stream has moved.
        // So it starts early: at the head, or at the event before.
        let from = match (first, end) {
            (1, i64::MAX) => HEAD_SK,
            (_, i64::MAX) => first - 1,
            _ => first,
        };
        let range = self.whole_events(id).between(from, end);
        let wanted = limit.saturating_add(first.abs_diff(from) as usize);
        let (mut before, mut items, mut start) = (Vec::new(), Vec::new(), None);
        while items.is_empty() {
            (items, start) = self.query(&range, start, wanted).await?;
            let early = items
                .iter()
                .take_while(|it| sort_key(it).is_ok_and(|sk| sk < first));
            before.extend(items.drain(..early.count()));
            if start.is_none() {
                break;
            }
        }
        let more = start.is_some() || items.len() > limit;
        items.truncate(limit);

        if from == HEAD_SK {
            let head = before
                .first()
                .filter(|it| sort_key(it).is_ok_and(|sk| sk == HEAD_SK));
            self.check_here(id, head)?;
        } else {
            let reached = items.last().map_or(Ok(first - 1), sort_key).ok();
            let is_gapless = reached == Some(first - 1 + items.len() as i64);
            let highest = items.last().or(before.last());
            let is_whole =
                more || reached == Some(end) || highest.is_some_and(|it| self.is_surely_last(it));
            if !(is_gapless && is_whole) {
                self.confirm_here(id).await?;
            }
        }
        let mut page = Page::collect(items.iter().map(decode), more)?;
        page.more &= page
            .events
            .last()
            .is_some_and(|event| event.sequence < last);
        Ok(page)
    }

    pub(super) async fn latest(&self, id: &EntityId, count: usize) -> Result<Vec<Event>, Error> {
        // Down to the head, which says where the stream is if it has no events here.
        let range = self
            .whole_events(id)
            .between(HEAD_SK, i64::MAX)
            .descending();
        let (mut events, mut start) = (Vec::new(), None);
        loop {
            let limit = (count - events.len()).min(LATEST_PER_PAGE);
            let (items, mut next) = self.query(&range, start, limit).await?;
            for item in items.iter().take(limit) {
                match sort_key(item)? {
                    HEAD_SK => self.check_here(id, Some(item))?,
                    SNAPSHOT_SK if events.is_empty() => {}
                    SNAPSHOT_SK => next = None,
                    _ => {
                        if events.is_empty() && !self.is_surely_last(item) {
                            self.confirm_here(id).await?;
                        }
                        events.push(decode(item)?);
                    }
                }
            }
            if next.is_none() || events.len() == count {
                events.reverse();
                return Ok(events);
            }
            start = next;
        }
    }
}
