//! Finding the rows whose timers are due, and counting those that wait.

use futures::future::{join_all, try_join_all};
use futures::{FutureExt, Stream, StreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;

use super::Sweep;
use crate::catalog::Times;
use crate::definition::Definition;
use crate::follower::Follower;
use crate::format::catalog::{Catalog, Entry, TimerUse, VersionState};
use crate::format::timers::{TimerShard, Timers};
use crate::format::{Fields, keys, sweep};
use crate::store::limits::MAX_ACTIONS;
use crate::store::{Item, Key, Query};
use crate::{Consumer, EffectWindow, Engine, Error};

/// The timers of one version that have yet to fire.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WaitingTimers {
    /// The version.
    pub projection: Consumer,
    /// How many rows have one, due or not.
    pub rows: u64,
    /// How many of those have one that is due, and that a sweep could not fire.
    pub held: u64,
    /// Whether the counting stopped at its limit, so that there may be more.
    pub is_capped: bool,
    /// When the first is, or was, due.
    pub first_due: Option<Timestamp>,
    /// Why the oldest of the held rows is held.
    pub reason: Option<String>,
}

fn location(listed: &Item) -> Option<Key> {
    keys::key(String::new(), "").of_sibling(listed)
}

fn due(listed: &Item) -> Option<i64> {
    Fields(listed).number(sweep::DUE).ok()?
}

impl Sweep<'_> {
    pub(super) async fn fire_timers(&self, follower: &Follower<'_>) {
        let definitions = self
            .engine
            .application()
            .projections
            .iter()
            .map(|(_, it)| it);
        let with_timers = definitions.filter(|it| !it.timers.is_empty());
        let firings: Vec<_> = with_timers
            .map(|it| self.fire_version(follower, it))
            .collect();
        join_all(firings).await;
    }

    async fn fire_version(&self, follower: &Follower<'_>, definition: &Definition) {
        let (version, now) = (definition.consumer(), self.engine.now().as_millisecond());
        let due = |shards: Vec<TimerShard>| {
            let queries = shards.into_iter().map(|it| it.query(&version, 0, now));
            self.engine.index_pages(queries.collect())
        };
        let pages = due(TimerShard::waiting().collect()).chain(due(vec![TimerShard::Held]));
        let mut pages = self.in_time(pages);
        while let Some(page) = pages.next().await {
            let mut locations: Vec<_> = page.iter().filter_map(location).collect();
            // The index lags, and can show a row twice.
            locations.dedup();
            for locations in locations.chunks(MAX_ACTIONS) {
                if Instant::now() >= self.stop {
                    return self.run_out_of_time();
                }
                let Some(following) = self.tally.check(follower.follow(&version)) else {
                    return;
                };
                self.tally.check(
                    following
                        .fire(definition, locations, self.deadline)
                        .boxed()
                        .await,
                );
                self.tally
                    .with(|report| report.merge(following.pass.tally.take()));
            }
        }
    }
}

impl Engine {
    /// Entries of the sweep index. Each page holds a page of every query, the oldest entry first.
    fn index_pages(
        &self,
        queries: Vec<Query>,
    ) -> impl Stream<Item = Result<Vec<Item>, Error>> + Send + '_ {
        stream::try_unfold(queries, move |queries| async move {
            if queries.is_empty() {
                return Ok(None);
            }
            let pages: Vec<_> = queries.iter().map(|it| self.query(it)).collect();
            let (mut items, mut rest) = (Vec::new(), Vec::new());
            for (page, query) in try_join_all(pages).await?.into_iter().zip(queries) {
                items.extend(page.items);
                let cursor = page.cursor;
                rest.extend(cursor.is_some().then_some(Query { cursor, ..query }));
            }
            items.sort_by_cached_key(|it| (due(it), location(it)));
            Ok(Some((items, rest)))
        })
    }

    /// The waiting timers of each version of this application that has any, or has had
    /// some and not given them up. Of a version that
    /// is no longer deployed, only those count that were its to fire.
    ///
    /// It reads the index for about `most` rows of each version, and at least for the first timer.
    ///
    /// # Errors
    ///
    /// If the view store cannot be read.
    pub async fn timers(&self, most: usize) -> Result<Vec<WaitingTimers>, Error> {
        let catalog = self
            .get_one(Catalog::key())
            .await?
            .map(Catalog::decode)
            .transpose()?;
        let lineage = catalog
            .unwrap_or_default()
            .take_lineage(&self.catalog.build, self.now());
        let mut counts = Vec::new();
        let has_timers =
            |entry: &&Entry| entry.timers.values().any(|it| *it != TimerUse::Cancelled);
        for entry in lineage.versions.iter().filter(has_timers) {
            let times = match entry.state {
                VersionState::Live => Some(EffectWindow::ALL).into(),
                _ if entry.waived => Times::default(),
                _ => entry.holds.clone(),
            };
            counts.push(
                self.count_timers(entry.consumer(), &times, most)
                    .boxed()
                    .await?,
            );
        }
        Ok(counts)
    }

    async fn count_timers(
        &self,
        version: Consumer,
        times: &Times,
        most: usize,
    ) -> Result<WaitingTimers, Error> {
        let millis = |time: Option<Timestamp>| time.map(|it| it.as_millisecond());
        let list = async |shards: Vec<TimerShard>| {
            let limit = most.div_ceil(shards.len()).clamp(1, 1_000);
            let mut queries = Vec::new();
            for (window, shard) in times
                .windows()
                .iter()
                .flat_map(|it| shards.iter().map(move |shard| (it, shard)))
            {
                let (first, end) = (
                    millis(window.start()).unwrap_or(0),
                    millis(window.end()).unwrap_or(i64::MAX),
                );
                queries.push(Query {
                    limit,
                    ..shard.query(&version, first, end - 1)
                });
            }
            let (mut pages, mut listed) = (self.index_pages(queries).boxed(), Listed::default());
            while listed.rows < most.max(1)
                && let Some(page) = pages.next().await
            {
                listed.add(page?);
            }
            Ok::<_, Error>(listed)
        };
        let (waiting, held) = futures::try_join!(
            list(TimerShard::waiting().collect()),
            list(vec![TimerShard::Held])
        )?;
        let reason = match held.first.as_ref().and_then(location) {
            Some(row) => self.get_one(row).await?.as_ref().and_then(Timers::held_in),
            None => None,
        };
        let first_due = [&waiting, &held]
            .into_iter()
            .filter_map(|it| due(it.first.as_ref()?))
            .min();
        Ok(WaitingTimers {
            projection: version.clone(),
            rows: (waiting.rows + held.rows) as u64,
            held: held.rows as u64,
            is_capped: waiting.rows.max(held.rows) >= most.max(1),
            first_due: first_due.and_then(|it| Timestamp::from_millisecond(it).ok()),
            reason,
        })
    }
}

/// How many entries were listed, and the oldest.
#[derive(Default)]
struct Listed {
    rows: usize,
    first: Option<Item>,
}

impl Listed {
    fn add(&mut self, page: Vec<Item>) {
        self.rows += page.len();
        self.first = self.first.take().into_iter().chain(page).min_by_key(due);
    }
}
