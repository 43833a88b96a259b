//! Running the real engine without changing anything.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use foldstream_messaging::{Message, Outcome, Profile, Sink};
use tokio::sync::Mutex;

use crate::format::catalog::Catalog;
use crate::store::{Action, Item, Key, MemoryViews, Page, Query, Scan, ViewStore, Write, Written};
use crate::{Deploy, Destination, Engine, Error};

/// Past this many items, what was written is forgotten, so that memory stays flat.
const MAX_KEPT: usize = 100_000;

impl Engine {
    /// An engine that reads what this one does, keeps its writes in memory and sends nothing. A
    /// job that is run on it counts what the real one would do.
    ///
    /// It remembers 100,000 items at a time. Beyond that, a row that streams far apart both feed
    /// starts again from what is stored, so a count that depends on its state is an estimate.
    pub fn dry_run(&self) -> Self {
        let overlay = Overlay {
            real: Arc::clone(self.views()),
            kept: Mutex::default(),
        };
        let mut application = self.application.clone();
        application.settings.drain_time = Duration::ZERO;
        for destination in application.destinations.values_mut() {
            *destination = Destination::queue("UNCONNECTED");
        }
        let mut dry = Self::builder(application, Arc::clone(self.log()), Arc::new(overlay)).engine;
        dry.clock = Arc::clone(&self.clock);
        (dry.live_from, dry.outbox_table) = (self.live_from, self.outbox_table.clone());
        (dry.ordered, dry.is_dry) = (self.ordered.clone(), true);
        dry.memory = self.memory;
        dry
    }

    /// A [dry run](Self::dry_run) on which this build has been deployed, with every refusal accepted.
    ///
    /// # Errors
    ///
    /// If the view store cannot be read.
    pub async fn rehearsal(&self) -> Result<Self, Error> {
        let mut dry = self.dry_run();
        if dry
            .deploy(Deploy::Forward)
            .await?
            .refusals()
            .next()
            .is_some()
        {
            dry.catalog.build.accepts_all = true;
            dry.deploy(Deploy::Forward).await?;
        }
        Ok(dry)
    }

    /// `sink`, or on a dry run one with the same name and limits that sends nothing.
    pub(crate) fn unless_dry(&self, sink: &Arc<dyn Sink>) -> Arc<dyn Sink> {
        match self.is_dry {
            true => Arc::new(Mute(sink.profile().clone())),
            false => Arc::clone(sink),
        }
    }
}

struct Mute(Profile);

#[async_trait]
impl Sink for Mute {
    fn profile(&self) -> &Profile {
        &self.0
    }

    async fn send(&self, batch: &[&Message]) -> Vec<Outcome> {
        vec![Outcome::Sent; batch.len()]
    }
}

struct Overlay {
    real: Arc<dyn ViewStore>,
    kept: Mutex<Copies>,
}

#[derive(Default)]
struct Copies {
    /// The keys that `items` answers for, whether it has an item or not.
    known: BTreeSet<Key>,
    items: MemoryViews,
}

impl Copies {
    async fn forget(&mut self) -> Result<(), Error> {
        let jobs = std::mem::take(self)
            .items
            .items()
            .into_iter()
            .filter(|(key, _)| crate::format::job::is_key(key) || *key == Catalog::key());
        for (key, item) in jobs {
            self.learn(key, Some(item)).await?;
        }
        Ok(())
    }

    /// Those of `keys` that must be read from the real store.
    async fn unknown(&mut self, keys: &[Key]) -> Result<Vec<Key>, Error> {
        if self.known.len() > MAX_KEPT {
            self.forget().await?;
        }
        let unknown = keys.iter().filter(|key| !self.known.contains(key));
        Ok(unknown.cloned().collect())
    }

    async fn learn_all(&mut self, keys: Vec<Key>, items: Vec<Option<Item>>) -> Result<(), Error> {
        for (key, item) in keys.into_iter().zip(items) {
            self.learn(key, item).await?;
        }
        Ok(())
    }

    async fn learn(&mut self, key: Key, item: Option<Item>) -> Result<(), Error> {
        if self.known.insert(key.clone())
            && let Some(item) = item
        {
            self.items.write(Write::new(key, Action::Put(item))).await?;
        }
        Ok(())
    }
}

impl Overlay {
    /// Copies the items in, and holds them there.
    async fn load(&self, keys: &[Key]) -> Result<tokio::sync::MutexGuard<'_, Copies>, Error> {
        let mut kept = self.kept.lock().await;
        let unknown = kept.unknown(keys).await?;
        let items = self.real.get(&unknown).await?;
        kept.learn_all(unknown, items).await?;
        Ok(kept)
    }
}

#[async_trait]
impl ViewStore for Overlay {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        self.load(keys).await?.items.get(keys).await
    }

    async fn get_within(
        &self,
        keys: &[Key],
        max_bytes: usize,
    ) -> Result<Option<Vec<Option<Item>>>, Error> {
        let mut kept = self.kept.lock().await;
        let unknown = kept.unknown(keys).await?;
        let Some(items) = self.real.get_within(&unknown, max_bytes).await? else {
            return Ok(None);
        };
        kept.learn_all(unknown, items).await?;
        kept.items.get_within(keys, max_bytes).await
    }

    async fn get_together(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        self.get(keys).await
    }

    async fn write(&self, write: Write) -> Result<Written, Error> {
        self.load(std::slice::from_ref(&write.key))
            .await?
            .items
            .write(write)
            .await
    }

    async fn transact(&self, mut writes: Vec<Write>) -> Result<Written, Error> {
        // Nothing reads an effect here, and they can be most of what a backfill writes.
        writes.retain(|write| !crate::format::outbox::is_effect(&write.key));
        let keys: Vec<_> = writes.iter().map(|write| write.key.clone()).collect();
        self.load(&keys).await?.items.transact(writes).await
    }

    async fn delete(&self, keys: &[Key]) -> Result<(), Error> {
        self.load(keys).await?.items.delete(keys).await
    }

    async fn query(&self, query: Query) -> Result<Page, Error> {
        self.real.query(query).await
    }

    async fn scan(&self, scan: Scan) -> Result<Page, Error> {
        self.real.scan(scan).await
    }
}
