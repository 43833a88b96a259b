//! Finding unfinished work through the sweep index, and doing what is due.

use futures::future::try_join_all;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;

use crate::deadline::{by, wind_down};
use crate::follower::Follower;
use crate::format::keys;
use crate::format::outbox::Head;
use crate::format::sweep::Work;
use crate::report::Tally;
use crate::store::{Item, Query};
use crate::{Engine, Error, Note, Pending, Report, RowId};

/// A walk over the index, a page of every shard at a time, so that none waits for another.
struct Listing<'a> {
    engine: &'a Engine,
    shards: Vec<Query>,
}

impl<'a> Listing<'a> {
    fn new(engine: &'a Engine, work: Work, due_by: Option<Timestamp>) -> Self {
        let table = matches!(work, Work::Effects)
            .then(|| engine.outbox_table.clone())
            .flatten();
        Self {
            engine,
            shards: work.queries(table, due_by),
        }
    }

    /// The next items, as the table has them: the index lags, so it only says where to look.
    async fn next(&mut self) -> Result<Option<Vec<Item>>, Error> {
        if self.shards.is_empty() {
            return Ok(None);
        }
        let pages: Vec<_> = self
            .shards
            .drain(..)
            .map(|query| Self::page(self.engine, query))
            .collect();
        let mut items = Vec::new();
        for (page, rest) in try_join_all(pages).await? {
            items.extend(page);
            self.shards.extend(rest);
        }
        Ok(Some(items))
    }

    async fn page(engine: &Engine, query: Query) -> Result<(Vec<Item>, Option<Query>), Error> {
        let page = engine.query(&query).await?;
        let shape = keys::key(String::new(), "").in_table(query.table.clone());
        let keys: Vec<_> = page
            .items
            .iter()
            .filter_map(|item| shape.of_sibling(item))
            .collect();
        let items = engine.get(&keys).await?.into_iter().flatten().collect();
        Ok((
            items,
            page.cursor.map(|cursor| Query {
                cursor: Some(cursor),
                ..query
            }),
        ))
    }

    fn pages(self) -> impl Stream<Item = Result<Vec<Item>, Error>> + Send + 'a {
        stream::try_unfold(self, |mut listing| async move {
            Ok(listing.next().await?.map(|items| (items, listing)))
        })
    }
}

fn head_of(item: &Item) -> Result<(RowId, Head), Error> {
    Ok((Head::owner(item)?, Head::decode(Some(item))?))
}

impl Engine {
    /// Sends the effects and retries the parked streams that are due. What belongs to a projection
    /// or a destination that this engine does not know is left alone.
    pub async fn sweep(&self, deadline: Instant) -> Report {
        let (mut report, notes) =
            futures::join!(self.drain_all(deadline), self.retry_all(deadline));
        report.merge(notes);
        report
    }

    /// Sends every row's effects that are due.
    pub async fn drain_all(&self, deadline: Instant) -> Report {
        let (tally, stop) = (Tally::default(), wind_down(deadline));
        let mut listing = Listing::new(self, Work::Effects, Some(self.now()));
        // By name alone: the effects of a version that is no longer deployed must still go out.
        let is_ours = |row: &RowId| {
            self.application()
                .projections
                .iter()
                .any(|(_, definition)| definition.name == row.projection)
        };
        while let Some(items) = tally.check(by(stop, listing.next()).await).flatten() {
            let mut heads: Vec<_> = items
                .iter()
                .filter_map(|item| tally.check(head_of(item)))
                .collect();
            heads.retain(|(row, head)| head.is_due(self.now()) && is_ours(row));
            heads.sort_by_key(|(_, head)| head.due);
            self.drain_rows(
                heads.into_iter().map(|(row, _)| row).collect(),
                stop,
                deadline,
                &tally,
            )
            .await;
        }
        tally.take()
    }

    async fn retry_all(&self, deadline: Instant) -> Report {
        let (tally, stop) = (&Tally::default(), wind_down(deadline));
        let mut listing = Listing::new(self, Work::Notes, Some(self.now()));
        while let Some(items) = tally.check(by(stop, listing.next()).await).flatten() {
            let mut notes: Vec<_> = items
                .iter()
                .filter_map(|item| tally.check(Note::decode(item)))
                .collect();
            notes.retain(|note| {
                note.due <= self.now().as_millisecond() && self.runs(&note.consumer)
            });
            notes.sort_by_key(|note| note.due);
            notes.sort_by(|a, b| a.consumer.cmp(&b.consumer));
            let follower = Follower::new(self);
            let sets = notes.chunk_by(|a, b| a.consumer == b.consumer);
            for notes in Vec::from_iter(sets.flat_map(|notes| notes.chunks(100))) {
                if let Some(following) = tally.check(follower.follow(&notes[0].consumer)) {
                    for result in following.retry(notes.to_vec(), deadline).boxed().await {
                        tally.check(result);
                    }
                    tally.with(|report| report.merge(following.pass.tally.take()));
                }
            }
            tally.count(|counts| counts.gap_filled += follower.events_read());
        }
        tally.take()
    }

    /// Every parked stream, in no stated order. One that was parked a moment ago may be missing.
    pub fn notes(&self) -> impl Stream<Item = Result<Note, Error>> + Send + '_ {
        let pages = Listing::new(self, Work::Notes, None).pages();
        pages
            .map_ok(|items| stream::iter(items).map(|item| Note::decode(&item)))
            .try_flatten()
    }

    /// Every row with effects to send, parked or not, in no stated order. Effects that were stored
    /// a moment ago may be missing.
    pub fn outboxes(&self) -> impl Stream<Item = Result<Pending, Error>> + Send + '_ {
        let describe = move |items: Vec<Item>| async move {
            // A damaged head is an error of its own, and hides none of its neighbours.
            let (mut heads, mut listed) = (Vec::new(), Vec::new());
            for item in &items {
                match head_of(item) {
                    Ok(head) => heads.push(head),
                    Err(error) => listed.push(Err(error)),
                }
            }
            listed.splice(..0, self.describe(heads).await?.into_iter().map(Ok));
            Ok(listed)
        };
        let pages = Listing::new(self, Work::Effects, None)
            .pages()
            .and_then(describe);
        pages.map_ok(stream::iter).try_flatten()
    }
}
