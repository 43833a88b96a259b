//! The in-memory view store, with DynamoDB's faults and weak reads, watching every write.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use foldstream_projection::store::{
    Action, Item, Key, MemoryViews, Page, Query, Scan, ViewStore, Write, Written,
};
use foldstream_projection::{Error, ErrorKind};
use futures::FutureExt;
use tokio::time::{Instant, sleep, sleep_until};

use crate::check::{self, kind, number};
use crate::world::{Sabotage, World, hinder, millis, one_in, spawn};

#[derive(Clone)]
pub struct Views(Arc<Inner>);

/// An item of a transaction that is landing: what reads still see, until when, and when all has landed.
type Landing = (Option<Item>, Instant, Instant);

/// Sees each item that is written, before and after.
type Watch = Box<dyn Fn(&Key, Option<&Item>, Option<&Item>) + Send + Sync>;

struct Inner {
    world: Arc<World>,
    watch: Watch,
    truth: MemoryViews,

    landing: Mutex<BTreeMap<Key, Landing>>,
    /// The sweep index, and the changes on their way to it.
    index: MemoryViews,
    lagging: Mutex<VecDeque<(Instant, Write)>>,
}

/// The in-memory store never waits.
fn at_once<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    request.now_or_never().unwrap()
}

fn contended() -> Error {
    hinder();
    Error::new(
        ErrorKind::Contended,
        "throttled, or in the way of a transaction",
    )
}

fn unavailable() -> Error {
    Error::new(ErrorKind::Unavailable, "timed out")
}

impl Views {
    pub fn new(world: &Arc<World>, watch: Watch) -> Self {
        let (truth, landing, index, lagging) = Default::default();
        Self(Arc::new(Inner {
            world: Arc::clone(world),
            watch,
            truth,
            landing,
            index,
            lagging,
        }))
    }

    pub fn items(&self) -> BTreeMap<Key, Item> {
        self.0.truth.items()
    }

    /// On a task of its own: a request that is under way lands even if its sender has crashed.
    async fn submit(&self, writes: Vec<Write>, atomic: bool) -> Result<Written, Error> {
        let (inner, world) = (Arc::clone(&self.0), &self.0.world);
        let late = world.strikes(world.rates.lost_reply / 4.0);
        let request = spawn(async move {
            if late {
                sleep(millis(3_000)).await;
                inner.world.mark("request landed late");
            }
            let clears_note = kind(&writes[0].key) == "note" && writes[0].action == Action::Delete;
            // Clearing a note is rare and brief, so it is slowed down to meet a park now and then.
            if clears_note && !inner.world.is_calm() {
                hinder();
                sleep(millis(2_000)).await;
            }
            inner.connect().await?;
            let result = inner.apply(writes.clone(), atomic).await;
            inner.world.mark_if(
                matches!(result, Ok(Written::Refused)) && clears_note,
                "note changed under a retry",
            );
            if result.is_ok() && inner.world.strikes(inner.world.rates.lost_reply) {
                inner.world.mark("reply lost");
                if atomic || one_in(2) {
                    return Err(unavailable());
                }
                // The SDK sends a single write again, with no token to tell the store so.
                inner.connect().await?;
                let again = inner.apply(writes, atomic).await;
                inner.world.mark_if(
                    matches!(
                        (&result, &again),
                        (Ok(Written::Done(_)), Ok(Written::Refused))
                    ),
                    "write refused by its own retry",
                );
                return again;
            }
            sleep(millis(10)).await;
            result
        });
        if late {
            Err(unavailable())
        } else {
            request.await.unwrap()
        }
    }
}

impl Inner {
    async fn connect(&self) -> Result<(), Error> {
        self.world.travel().await;
        self.landing
            .lock()
            .unwrap()
            .retain(|_, (_, _, landed)| *landed > Instant::now());
        if self.world.strikes(self.world.rates.throttle) {
            return Err(contended());
        }
        if self.world.strikes(self.world.rates.outage) {
            Err(unavailable())
        } else {
            Ok(())
        }
    }

    fn meets_transaction(&self, keys: &[Key]) -> Result<(), Error> {
        let landing = self.landing.lock().unwrap();
        if keys.iter().any(|key| landing.contains_key(key)) {
            Err(contended())
        } else {
            Ok(())
        }
    }

    async fn apply(&self, mut writes: Vec<Write>, atomic: bool) -> Result<Written, Error> {
        let keys: Vec<_> = writes.iter().map(|write| write.key.clone()).collect();
        self.meets_transaction(&keys)?;
        writes.iter_mut().for_each(|write| self.sabotage(write));
        let before = at_once(self.truth.get(&keys))?;
        let written = at_once(if atomic {
            self.truth.transact(writes)
        } else {
            self.truth.write(writes.remove(0))
        })?;
        if written == Written::Refused {
            hinder();
            self.world.mark_if(kind(&keys[0]) == "row", "lost race");
            return Ok(written);
        }
        let half_visible = atomic && self.world.strikes(self.world.rates.half_visible);
        let landed = Instant::now() + millis(if half_visible { 300 } else { 0 });
        for ((key, before), after) in keys.iter().zip(before).zip(at_once(self.truth.get(&keys))?) {
            (self.watch)(key, before.as_ref(), after.as_ref());
            if [&before, &after]
                .iter()
                .any(|item| number(item.as_ref(), "_due").is_some())
            {
                let action = after
                    .filter(|item| item.contains_key("_due"))
                    .map_or(Action::Delete, Action::Put);
                let lag = millis(if self.world.is_calm() { 0 } else { 400 });
                self.lagging
                    .lock()
                    .unwrap()
                    .push_back((Instant::now() + lag, Write::new(key.clone(), action)));
            }
            if half_visible {
                let shows = if fastrand::bool() {
                    Instant::now()
                } else {
                    landed
                };
                self.landing
                    .lock()
                    .unwrap()
                    .insert(key.clone(), (before, shows, landed));
            }
        }
        sleep_until(landed).await;
        Ok(written)
    }

    fn sabotage(&self, write: &mut Write) {
        let unguarded = match self.world.sabotage {
            Some(Sabotage::RowGuard) => kind(&write.key) == "row",
            Some(Sabotage::CheckpointGuard) => {
                kind(&write.key) == "checkpoint"
                    && check::partition(&write.key).starts_with("stream#")
            }
            Some(Sabotage::NoteGuard) => {
                kind(&write.key) == "note" && write.action == Action::Delete
            }
            _ => false,
        };
        if let (Some(Sabotage::Without(rule)), Action::Put(item)) =
            (self.world.sabotage, &mut write.action)
        {
            rule.strip(item);
        }
        if unguarded {
            write.condition = None;
        }
    }

    /// What a read sees in place of the stored item, if that has not yet landed.
    fn stale(&self, key: &Key) -> Option<Option<Item>> {
        let landing = self.landing.lock().unwrap();
        let (before, _, _) = landing
            .get(key)
            .filter(|(_, shows, _)| *shows > Instant::now())?;
        self.world.mark("half-visible transaction read");
        hinder();
        Some(before.clone())
    }

    fn query(&self, query: Query) -> Result<Page, Error> {
        if query.index.is_some() {
            let mut lagging = self.lagging.lock().unwrap();
            while let Some((_, write)) = lagging.pop_front_if(|(due, _)| *due <= Instant::now()) {
                at_once(self.index.write(write))?;
            }
            self.world
                .mark_if(!lagging.is_empty(), "lagging index read");
            return at_once(self.index.query(query));
        }
        let mut page = at_once(self.truth.query(query))?;
        let mut missed = false;
        page.items.retain(|item| {
            let key = Key::new("pk", check::text(item, "pk")).sort("sk", check::text(item, "sk"));
            let hidden = self.stale(&key).is_some();
            self.world
                .mark_if(missed && !hidden, "effect behind a half-visible one");
            missed |= hidden;
            !hidden
        });
        Ok(page)
    }
}

#[async_trait]
impl ViewStore for Views {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        self.0.connect().await?;
        if self.0.world.sabotage == Some(Sabotage::SerialReads) && keys.len() > 30 {
            sleep(Duration::from_millis(10) * keys.len() as u32).await;
        }
        let items = at_once(self.0.truth.get(keys))?;
        let items = keys
            .iter()
            .zip(items)
            .map(|(key, item)| self.0.stale(key).unwrap_or(item))
            .collect();
        sleep(millis(10)).await;
        Ok(items)
    }

    async fn get_within(&self, keys: &[Key], _: usize) -> Result<Option<Vec<Option<Item>>>, Error> {
        let (items, world) = (self.get(keys).await?, &self.0.world);
        Ok(Some(items).filter(|_| !world.strikes(world.rates.short_page / 4.0)))
    }

    async fn get_together(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        self.0.connect().await?;
        self.0.meets_transaction(keys)?;
        self.0.truth.get(keys).await
    }

    async fn write(&self, write: Write) -> Result<Written, Error> {
        self.submit(vec![write], false).await
    }

    async fn transact(&self, writes: Vec<Write>) -> Result<Written, Error> {
        self.submit(writes, true).await
    }

    async fn delete(&self, keys: &[Key]) -> Result<(), Error> {
        self.0.connect().await?;
        self.0.meets_transaction(keys)?;
        // A batch is not atomic, and may end half done.
        let done = if self.0.world.strikes(self.0.world.rates.lost_reply) {
            fastrand::usize(..keys.len())
        } else {
            keys.len()
        };
        self.0.truth.delete(&keys[..done]).await?;
        if done < keys.len() {
            Err(unavailable())
        } else {
            Ok(())
        }
    }

    async fn query(&self, mut query: Query) -> Result<Page, Error> {
        let world = &self.0.world;
        // A slow read of an outbox gives the row's next transaction time to start landing.
        if query.index.is_none() && world.strikes(world.rates.half_visible) {
            sleep(millis(1_000)).await;
        }
        // A sweep asks 32 shards. Faults at the full rate would never let one get past its listing.
        if query.index.is_none() || one_in(16) {
            self.0.connect().await?;
        }
        if world.strikes(world.rates.short_page / 4.0) {
            return Ok(Page {
                items: Vec::new(),
                cursor: Some(query.cursor.unwrap_or_default()),
            });
        }
        if world.strikes(world.rates.short_page) {
            query.limit = fastrand::usize(1..=3);
        }
        query.cursor = query.cursor.filter(|cursor| !cursor.is_empty());
        self.0.query(query)
    }

    async fn scan(&self, scan: Scan) -> Result<Page, Error> {
        self.0.connect().await?;
        self.0.truth.scan(scan).await
    }
}
