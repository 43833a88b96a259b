//! Finding the rows whose timers are due, and counting those that wait.

use futures::future::{join_all, try_join_all};
use futures::{FutureExt, Stream, StreamExt, stream};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::Sweep;
use crate::catalog::Times;
use crate::definition::Definition;
use crate::follower::Follower;
use crate::format::catalog::{Catalog, Entry, TimerUse, VersionState};
use crate::format::timers::{TimerShard, Timers};
use crate::format::{Fields, keys, sweep};
use crate::mutex::lock;
use crate::outbox::Drainer;
use crate::store::limits::MAX_ACTIONS;
use crate::store::{Item, Key, Query};
use crate::{Consumer, EffectWindow, Engine, Error, RowId};

/// The rows that may wait in memory for their effects to be sent.
const MAX_UNSENT: usize = 4_096;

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

    /// The effects are sent beside the firing, so that a slow destination delays no timer.
    async fn fire_version(&self, follower: &Follower<'_>, definition: &Definition) {
        let (fired, mut rows) = mpsc::channel(MAX_UNSENT);
        let pool = follower.pass(definition.consumer()).budget.effects.clone();
        let send = async {
            let (drainer, at_once) = (
                Drainer::new(self.engine, &self.tally, pool),
                self.engine.settings().concurrency,
            );
            let rows = stream::poll_fn(move |context| rows.poll_recv(context));
            let drain = drainer.drain_in_turns(rows, at_once, self.stop);
            if timeout_at(self.deadline, drain).await != Ok(true) {
                self.run_out_of_time();
            }
        };
        futures::join!(
            self.fire_due(follower, definition, fired).boxed(),
            send.boxed()
        );
    }

    async fn fire_due(
        &self,
        follower: &Follower<'_>,
        definition: &Definition,
        fired: mpsc::Sender<RowId>,
    ) {
        let (version, now) = (definition.consumer(), self.engine.now().as_millisecond());
        let waiting = TimerShard::waiting()
            .map(|it| it.query(&version, 0, now))
            .collect();
        // From either end, in case there are more than a sweep gets through.
        let held = Query {
            descending: fastrand::bool(),
            ..TimerShard::Held.query(&version, 0, now)
        };
        let mut pages = self.in_time(
            self.engine
                .index_pages(waiting)
                .chain(self.engine.index_pages(vec![held])),
        );
        while let Some(page) = pages.next().await {
            let mut locations: Vec<_> = page.iter().filter_map(location).collect();
            // The index lags, and can show a row twice.
            locations.sort();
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
                for key in lock(&following.pass.undrained).iter() {
                    // What finds no room is in the index, for the next sweep.
                    let _ = fired.try_send(definition.row_id(key));
                }
            }
        }
    }
}

impl Engine {
    /// Entries of the sweep index. Each page holds a page of every query.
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
