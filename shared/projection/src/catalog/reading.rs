//! Reading the catalog, keeping the reading, and changing it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use jiff::{SignedDuration, Timestamp};

use super::compare::{compare, stranger};
use super::record::ROWS;
use super::{Build, Fact, Permit, inherit};
use crate::format::catalog::{Catalog, Lineage, VersionState};
use crate::mutex::lock;
use crate::store::{Item, Key, Written};
use crate::{Consumer, Engine, Error, ErrorKind};

/// A reading of this age is renewed with the next batch read.
const RENEW_AFTER: SignedDuration = SignedDuration::from_secs(60);
/// And one of this age before it is used, if no batch has gone out since.
const MAX_AGE: SignedDuration = SignedDuration::from_secs(90);

/// Each further decision means that somebody has recorded something, which is rare.
const MAX_DECISIONS: usize = 20;

/// The catalog as it was at one moment, seen from one build.
#[derive(Clone, PartialEq)]
pub(crate) struct Reading {
    /// The build's own application.
    pub(crate) lineage: Lineage,
    /// All the rest.
    pub(crate) others: Catalog,
    /// No later than the moment.
    pub(crate) at: Timestamp,
}

impl Reading {
    /// When the version last missed deliveries that no backfill has made up for.
    pub(crate) fn unfed_until(&self, consumer: &Consumer) -> Option<Timestamp> {
        let entry = self.lineage.get(consumer)?;
        let is_out = entry.state != VersionState::Live && !self.lineage.builds.is_empty();
        is_out
            .then_some(self.at)
            .or(entry.unfilled.get(ROWS).copied())
    }
}

/// An engine's build, and what it knows of the catalog.
pub(crate) struct CatalogCache {
    pub(crate) build: Build,
    /// Events have been delivered to this engine, which shows that its build is deployed.
    is_deployed: AtomicBool,
    /// A reading that has the build recorded.
    reading: Mutex<Option<Arc<Reading>>>,
    /// Held while the catalog is read or written. It keeps what a batch read has brought along.
    turn: tokio::sync::Mutex<Option<Fetched>>,
}

struct Fetched {
    item: Option<Item>,
    at: Timestamp,
}

/// The catalog's place in a batch read that goes out anyway.
pub(crate) struct Rider<'a> {
    turn: tokio::sync::MutexGuard<'a, Option<Fetched>>,
    at: Timestamp,
}

impl Rider<'_> {
    pub(crate) fn key(&self) -> Key {
        Catalog::key()
    }

    pub(crate) fn arrive(mut self, item: Option<Item>) {
        *self.turn = Some(Fetched { item, at: self.at });
    }
}

fn is_within(age: SignedDuration, at: Timestamp, now: Timestamp) -> bool {
    (SignedDuration::ZERO..age).contains(&now.duration_since(at))
}

impl CatalogCache {
    pub(crate) fn new(build: Build) -> Self {
        let (is_deployed, reading, turn) = Default::default();
        Self {
            build,
            is_deployed,
            reading,
            turn,
        }
    }

    pub(crate) fn take_as_deployed(&self) {
        if !self.is_deployed.swap(true, Relaxed) {
            *lock(&self.reading) = None;
        }
    }

    fn within(&self, age: SignedDuration, now: Timestamp) -> Option<Arc<Reading>> {
        lock(&self.reading)
            .clone()
            .filter(|it| is_within(age, it.at, now))
    }

    pub(crate) fn permit<'a>(
        &'a self,
        reading: &'a Reading,
        consumer: &Consumer,
    ) -> Option<Permit<'a>> {
        Permit::new(&self.build, reading, consumer)
    }

    /// Records what an engine must before it writes. Only a delivery makes a build the deployed
    /// one, and only the first time: an instance that a deploy has left running must not undo it.
    fn introduce(
        &self,
        Reading {
            lineage,
            others,
            at,
        }: &mut Reading,
    ) {
        let build = &self.build;
        let is_new = self.is_deployed.load(Relaxed)
            && !lineage.has_seen(build)
            && !lineage.has_as_part(build);
        let is_bearable = || {
            compare(others, lineage, build, *at)
                .refusals()
                .all(|it| it.is_bearable)
        };
        if is_new && is_bearable() {
            lineage.deploy(build, false, *at);
        } else if stranger(others, lineage, build).is_none() || is_bearable() {
            lineage.add(build);
        }
    }
}

impl Engine {
    /// The reading at hand, if it needs no renewal.
    pub(crate) fn recent_reading(&self) -> Option<Arc<Reading>> {
        self.catalog.within(RENEW_AFTER, self.now())
    }

    /// `Some` if the catalog is due to be read, and nobody is doing so.
    pub(crate) fn rider(&self) -> Option<Rider<'_>> {
        let at = self.now();
        let turn = self
            .recent_reading()
            .is_none()
            .then(|| self.catalog.turn.try_lock().ok())??;
        let has_arrived = turn
            .as_ref()
            .is_some_and(|it| is_within(RENEW_AFTER, it.at, at));
        (!has_arrived).then_some(Rider { turn, at })
    }

    /// A reading that may be acted on now.
    pub(crate) async fn reading(&self) -> Result<Arc<Reading>, Error> {
        if let Some(reading) = self.recent_reading() {
            return Ok(reading);
        }
        // Other work that is starting beside this may be about to take a rider along.
        tokio::task::yield_now().await;
        let mut turn = self.catalog.turn.lock().await;
        let fetched = turn
            .take()
            .filter(|it| is_within(RENEW_AFTER, it.at, self.now()));
        match (fetched, self.catalog.within(MAX_AGE, self.now())) {
            (None, Some(reading)) => Ok(reading),
            (fetched, _) => self.renew(fetched, |_| Ok(())).await,
        }
    }

    /// A reading from after this call began.
    pub(crate) async fn fresh_reading(&self) -> Result<Arc<Reading>, Error> {
        self.change_catalog(|_| Ok(())).await
    }

    /// Records facts that were decided on `basis`. If the catalog has changed since, nothing is
    /// recorded, and the caller finds out on the next reading whether they are still needed.
    pub(crate) async fn learn(
        &self,
        basis: &Reading,
        facts: &BTreeSet<Fact>,
    ) -> Result<Arc<Reading>, Error> {
        let mut turn = self.catalog.turn.lock().await;
        // Many rows come upon the same fact at once, and the first has recorded it for all.
        if let Some(newer) = self
            .recent_reading()
            .filter(|it| it.lineage != basis.lineage)
        {
            return Ok(newer);
        }
        *turn = None;
        self.renew(None, |reading| {
            if reading.lineage == basis.lineage {
                facts
                    .iter()
                    .for_each(|fact| reading.lineage.learn(fact, reading.at));
            }
            Ok(())
        })
        .await
    }

    /// Decides on a reading, and again on a newer one for as long as the decision rests on facts
    /// that the catalog lacks.
    pub(crate) async fn decide<T>(
        &self,
        mut decide: impl FnMut(&Arc<Reading>) -> (T, BTreeSet<Fact>),
    ) -> Result<(T, Arc<Reading>), Error> {
        let mut reading = self.reading().await?;
        for _ in 0..MAX_DECISIONS {
            let facts = match decide(&reading) {
                (decision, facts) if facts.is_empty() => return Ok((decision, reading)),
                (_, facts) => facts,
            };
            reading = self.learn(&reading, &facts).await?;
        }
        Err(Error::new(
            ErrorKind::Contended,
            "the catalog kept changing",
        ))
    }

    /// Changes the catalog, with this build recorded in it.
    pub(crate) async fn change_catalog(
        &self,
        change: impl Fn(&mut Reading) -> Result<(), Error>,
    ) -> Result<Arc<Reading>, Error> {
        let mut turn = self.catalog.turn.lock().await;
        *turn = None;
        self.renew(None, change).await
    }

    async fn renew(
        &self,
        fetched: Option<Fetched>,
        change: impl Fn(&mut Reading) -> Result<(), Error>,
    ) -> Result<Arc<Reading>, Error> {
        let introduced = |reading: &mut Reading| {
            self.catalog.introduce(reading);
            change(reading).map(|()| ((), !reading.lineage.versions.is_empty()))
        };
        let (reading, ()) = self
            .update(fetched, inherit::PAGES_FOR_AN_ENGINE, introduced)
            .await?;
        let reading = Arc::new(reading);
        *lock(&self.catalog.reading) = Some(Arc::clone(&reading));
        Ok(reading)
    }

    /// Changes the catalog as it is stored, whether this build is in it or not. `change` says
    /// whether to store the result, which for a table without a catalog also fixes what was found.
    pub(crate) async fn administer<T>(
        &self,
        change: impl Fn(&mut Reading) -> Result<(T, bool), Error>,
    ) -> Result<T, Error> {
        let mut turn = self.catalog.turn.lock().await;
        (*turn, *lock(&self.catalog.reading)) = (None, None);
        Ok(self
            .update(None, inherit::PAGES_FOR_A_COMMAND, change)
            .await?
            .1)
    }

    /// Reads the catalog, and records nothing.
    pub(crate) async fn look_at_catalog(&self) -> Result<Reading, Error> {
        Ok(self.load(None, inherit::PAGES_FOR_A_COMMAND).await?.1)
    }

    /// Gives the catalog as it is stored, and as this build sees it.
    async fn load(
        &self,
        fetched: Option<Fetched>,
        pages: usize,
    ) -> Result<(Catalog, Reading), Error> {
        let Fetched { item, at } = match fetched {
            Some(fetched) => fetched,
            None => Fetched {
                at: self.now(),
                item: self.get_one(Catalog::key()).await?,
            },
        };
        let stored = item.map(Catalog::decode).transpose()?.unwrap_or_default();
        let mut others = stored.clone();
        let is_known = stored
            .applications
            .iter()
            .any(|it| self.catalog.build.is_of(it));
        if stored.revision == 0
            || (stored.unscanned && (!is_known || pages == inherit::PAGES_FOR_A_COMMAND))
        {
            self.find_versions(&mut others, pages).await?;
        }
        let lineage = others.take_lineage(&self.catalog.build, at);
        Ok((
            stored,
            Reading {
                lineage,
                others,
                at,
            },
        ))
    }

    async fn update<T>(
        &self,
        mut fetched: Option<Fetched>,
        pages: usize,
        change: impl Fn(&mut Reading) -> Result<(T, bool), Error>,
    ) -> Result<(Reading, T), Error> {
        let mut backoff = self.settings().conflicts.start();
        loop {
            let (stored, mut reading) = self.load(fetched.take(), pages).await?;
            let (answer, is_wanted) = change(&mut reading)?;
            reading.lineage.versions.sort_by_key(|it| it.consumer());
            let mut changed = reading.others.clone();
            changed.put_lineage(reading.lineage.clone());
            if !is_wanted
                || changed == stored
                || self.write(changed.put()?).await? != Written::Refused
            {
                return Ok((reading, answer));
            }
            backoff.lost("the catalog").await?;
        }
    }
}
