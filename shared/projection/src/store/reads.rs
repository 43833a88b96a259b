//! Reading more keys than one request takes, and items that may be large.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::future::try_join_all;

use super::limits::MAX_ACTIONS;
use super::{Item, Key, ViewStore};
use crate::budget::item_weight;
use crate::{Error, RetryPolicy};

/// Enough to read 100 rows, their outbox heads, their streams' skips and the catalog in one round trip.
const READS_AT_ONCE: usize = 4;
/// The largest reply to a read of several items. DynamoDB's own limit is 16 MB, which short
/// strings turn into several hundred once they are decoded.
const MAX_REPLY_BYTES: usize = 4 << 20;
/// The weight that a read of large items aims at. Their text then stays below the largest reply.
pub(crate) const READ_WEIGHT: usize = 7 << 20;

/// What is reserved for one row that has not been read yet. Few weigh as much.
pub(crate) const ROW_WEIGHT: usize = 2 << 20;

/// A view store, and how long to wait out contention on it.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub(crate) &'a dyn ViewStore, pub(crate) RetryPolicy);

/// How many items that may be large to ask for next, going by the last ones.
pub(crate) struct ReadSize(AtomicUsize);

/// The first few of some items that may be large, and the small ones that go with them.
pub(crate) struct FirstFew {
    pub(crate) large: Vec<Option<Item>>,
    pub(crate) small: Vec<Option<Item>>,
    pub(crate) weight: usize,
}

impl Default for ReadSize {
    fn default() -> Self {
        Self(MAX_ACTIONS.into())
    }
}

impl Reader<'_> {
    /// Reads any number of keys, which may repeat, and answers in their order.
    pub(crate) async fn all(self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        Ok(self.within(keys, None).await?.unwrap_or_default())
    }

    /// Reads the first of the items that `large` names, and as many as are safe to hold.
    /// `small` names what is to be read with that many.
    pub(crate) async fn first_few(
        self,
        ReadSize(size): &ReadSize,
        large: &[Key],
        mut small: impl FnMut(usize) -> Vec<Key>,
    ) -> Result<FirstFew, Error> {
        loop {
            let count = large.len().min(size.load(Relaxed));
            let keys = [large[..count].to_vec(), small(count)].concat();
            let Some(mut large) = self
                .within(&keys, (count > 1).then_some(MAX_REPLY_BYTES))
                .await?
            else {
                size.store(count.div_ceil(10), Relaxed);
                continue;
            };
            let small = large.split_off(count);
            let weight: usize = large.iter().flatten().map(item_weight).sum();
            let fitting = READ_WEIGHT * count.max(1) / weight.max(1);
            size.store(fitting.clamp(1, MAX_ACTIONS), Relaxed);
            return Ok(FirstFew {
                large,
                small,
                weight,
            });
        }
    }

    /// `None` if a reply would be larger than `max_bytes`.
    async fn within(
        self,
        keys: &[Key],
        max_bytes: Option<usize>,
    ) -> Result<Option<Vec<Option<Item>>>, Error> {
        let Self(views, policy) = self;
        // For each key, its place among the distinct ones and how often it is still to be answered.
        let (mut distinct, mut places) = (Vec::new(), BTreeMap::new());
        for key in keys {
            let (_, uses) = places.entry(key).or_insert_with(|| {
                distinct.push(key.clone());
                (distinct.len() - 1, 0)
            });
            *uses += 1;
        }
        let read = |keys| {
            policy.persist(move || async move {
                match max_bytes {
                    Some(max_bytes) => views.get_within(keys, max_bytes).await,
                    None => views.get(keys).await.map(Some),
                }
            })
        };
        let mut found = Vec::new();
        for keys in distinct.chunks(READS_AT_ONCE * MAX_ACTIONS) {
            for items in try_join_all(keys.chunks(MAX_ACTIONS).map(read)).await? {
                let Some(items) = items else { return Ok(None) };
                found.extend(items);
            }
        }
        let mut answer = |key| {
            let (place, uses) = places.get_mut(key)?;
            *uses -= 1;
            let item = found.get_mut(*place)?;
            if *uses == 0 {
                item.take()
            } else {
                item.clone()
            }
        };
        Ok(Some(keys.iter().map(&mut answer).collect()))
    }
}
