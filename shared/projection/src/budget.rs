//! The memory that one invocation's work may hold.
//!
//! Work reserves the most that a read could bring, and corrects that to what came. So many small
//! things run side by side, and large ones take turns. The figures are estimates of what is held
//! decoded, not of what is stored.

use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::mutex::lock;
use crate::store::{AttributeValue, Item};

/// Half of the template's 256 MB. The rest is for the program, the delivered batch, and the copies
/// that exist only while one item is decoded or encoded.
pub(crate) const DEFAULT_BYTES: usize = 128 << 20;
/// What an element of a list or a map takes in memory beside its text, in a row and in its draft.
const ELEMENT_BYTES: usize = 96;

/// A pool for each kind of thing that is held. Work that waits for one pool holds only leases from
/// those above it, so none can wait for ever.
pub(crate) struct Budget {
    /// Events that were read for a round.
    pub(crate) rounds: Pool,
    /// Rows that keep their own checkpoints.
    pub(crate) rows: Pool,
    /// Events that were read because a checkpoint lies before them.
    pub(crate) gaps: Pool,
    /// Writes, with the rows of a per-stream step.
    pub(crate) steps: Pool,
    /// Pages of the effects that were just stored.
    pub(crate) effects: Pool,
    /// What each history may keep.
    pub(crate) history: usize,
}

impl Budget {
    pub(crate) fn new(bytes: usize) -> Self {
        let sixteenth = bytes / 16;
        let [rounds, rows, gaps, steps, effects] =
            [3, 3, 3, 2, 2].map(|it| Pool::new(it * sixteenth));
        Self {
            rounds,
            rows,
            gaps,
            steps,
            effects,
            history: sixteenth,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Pool(Arc<PoolState>);

struct PoolState {
    size: usize,
    used: Mutex<usize>,
    freed: Notify,
    /// Held while waiting, so that those who wait are served in turn.
    turn: tokio::sync::Mutex<()>,
}

/// Bytes of a pool, given back on drop.
pub(crate) struct Lease {
    pool: Pool,
    bytes: usize,
}

impl Pool {
    pub(crate) fn new(size: usize) -> Self {
        let (used, freed, turn) = Default::default();
        Self(Arc::new(PoolState {
            size,
            used,
            freed,
            turn,
        }))
    }

    /// Waits for room. More than the pool holds is granted once it is empty.
    pub(crate) async fn reserve(&self, bytes: usize) -> Lease {
        let _turn = self.0.turn.lock().await;
        loop {
            let freed = self.0.freed.notified();
            match self.take(bytes) {
                Some(lease) => return lease,
                None => freed.await,
            }
        }
    }

    /// For work that holds a lease from this pool already, and so must not wait.
    pub(crate) fn try_reserve(&self, bytes: usize) -> Option<Lease> {
        let _turn = self.0.turn.try_lock().ok()?;
        self.take(bytes)
    }

    fn take(&self, bytes: usize) -> Option<Lease> {
        let mut used = lock(&self.0.used);
        (*used == 0 || *used + bytes <= self.0.size).then(|| {
            *used += bytes;
            Lease {
                pool: self.clone(),
                bytes,
            }
        })
    }
}

impl Lease {
    /// Corrects the lease to what is really held. If that overdraws the pool, others wait.
    pub(crate) fn resize(&mut self, bytes: usize) {
        let mut used = lock(&self.pool.0.used);
        *used = *used - std::mem::replace(&mut self.bytes, bytes) + bytes;
        self.pool.0.freed.notify_waiters();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// What a read of `count` events or effects may bring: a page of DynamoDB's 1 MB, as a reply and decoded.
pub(crate) fn page_weight(count: usize) -> usize {
    count.min(4) * (512 << 10)
}

/// What an event's payload takes, as bytes and decoded. A list of short values takes many times its text.
pub(crate) fn payload_weight(json: &[u8]) -> usize {
    let elements = json.iter().filter(|byte| **byte == b',').count();
    2 * json.len() + elements * ELEMENT_BYTES / 2
}

/// What an item takes, as it was read and as it is written.
pub(crate) fn item_weight(item: &Item) -> usize {
    item.iter()
        .map(|(name, value)| 2 * name.len() + ELEMENT_BYTES + value_weight(value))
        .sum()
}

fn value_weight(value: &AttributeValue) -> usize {
    let text = |bytes: usize| ELEMENT_BYTES + 2 * bytes;
    match value {
        AttributeValue::S(it) | AttributeValue::N(it) => text(it.len()),
        AttributeValue::B(it) => text(it.len()),
        AttributeValue::Bool(_) | AttributeValue::Null(_) => ELEMENT_BYTES,
        AttributeValue::Ss(set) | AttributeValue::Ns(set) => {
            set.iter().map(|it| text(it.len())).sum()
        }
        AttributeValue::Bs(set) => set.iter().map(|it| text(it.len())).sum(),
        AttributeValue::L(list) => ELEMENT_BYTES + list.iter().map(value_weight).sum::<usize>(),
        AttributeValue::M(map) => ELEMENT_BYTES + item_weight(map),
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_overdrawn_pool_makes_others_wait_in_turn_and_an_empty_one_grants_anything() {
        let pool = Pool::new(10);
        let mut first = pool.reserve(4).await;
        first.resize(25);
        assert!(pool.try_reserve(1).is_none());
        let mut large = Box::pin(pool.reserve(99));
        assert!((&mut large).now_or_never().is_none());
        first.resize(1);
        assert!((&mut large).now_or_never().is_none());
        assert!(pool.try_reserve(1).is_none(), "it overtook one that waits");
        drop(first);
        drop(large.await);
        assert!(pool.try_reserve(10).is_some());
    }
}
