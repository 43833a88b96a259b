//! Finding unfinished work through the sweep index.

use futures::future::try_join_all;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use crate::format::keys;
use crate::format::outbox::Head;
use crate::format::sweep::Work;
use crate::store::{Item, Query};
use crate::{Engine, Error, Note, Pending, RowId};

pub(super) fn head_of(item: &Item) -> Result<(RowId, Head), Error> {
    Ok((Head::owner(item)?, Head::decode(Some(item))?))
}

impl Engine {
    /// The work that is due by then, or else all. Each page holds a page of every shard, so that
    /// none waits for another.
    pub(super) fn listing(
        &self,
        work: Work,
        due_by: Option<Timestamp>,
    ) -> impl Stream<Item = Result<Vec<Item>, Error>> + Send + '_ {
        let table = self
            .outbox_table
            .clone()
            .filter(|_| matches!(work, Work::Effects));
        stream::try_unfold(work.queries(table, due_by), move |shards| async move {
            if shards.is_empty() {
                return Ok(None);
            }
            let pages: Vec<_> = shards
                .into_iter()
                .map(|query| self.listed_page(query))
                .collect();
            let (items, rest): (Vec<_>, Vec<_>) = try_join_all(pages).await?.into_iter().unzip();
            let items = items.into_iter().flatten().collect();
            Ok(Some((items, rest.into_iter().flatten().collect())))
        })
    }

    /// The items as the table has them: the index lags, so it only says where to look.
    async fn listed_page(&self, query: Query) -> Result<(Vec<Item>, Option<Query>), Error> {
        let page = self.query(&query).await?;
        let shape = keys::key(String::new(), "").in_table(query.table.clone());
        let keys: Vec<_> = page
            .items
            .iter()
            .filter_map(|it| shape.of_sibling(it))
            .collect();
        let items = self.get(&keys).await?.into_iter().flatten().collect();
        let cursor = page.cursor;
        Ok((items, cursor.is_some().then_some(Query { cursor, ..query })))
    }

    /// Every parked stream, in no stated order. One that was parked a moment ago may be missing.
    pub fn notes(&self) -> impl Stream<Item = Result<Note, Error>> + Send + '_ {
        let decode = |items| stream::iter(items).map(|item| Note::decode(&item));
        self.listing(Work::Notes, None).map_ok(decode).try_flatten()
    }

    /// Every row with effects to send, parked or not, in no stated order. Effects that were stored
    /// a moment ago may be missing.
    pub fn outboxes(&self) -> impl Stream<Item = Result<Pending, Error>> + Send + '_ {
        let describe = move |items: Vec<Item>| {
            // A damaged head is an error of its own, and hides none of its neighbours.
            let (mut heads, mut damaged) = (Vec::new(), Vec::new());
            for item in &items {
                match head_of(item) {
                    Ok(head) => heads.push(head),
                    Err(error) => damaged.push(Err(error)),
                }
            }
            let pages = self
                .describe(heads)
                .map_ok(|page| stream::iter(page).map(Ok));
            pages.try_flatten().chain(stream::iter(damaged))
        };
        self.listing(Work::Effects, None)
            .map_ok(describe)
            .try_flatten()
    }
}
