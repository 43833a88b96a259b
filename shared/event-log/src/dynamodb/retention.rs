//! When the items of short-lived entity types expire.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;

use super::lock;
use super::wire::{Item, ttl_of};
use crate::Sequence;
use crate::commit::plan::Expiry;
use crate::commit::writes::StreamWrite;

/// Bounds memory. Forgetting a stream costs at most one retried commit.
const MAX_REMEMBERED_STREAMS: usize = 10_000;

#[derive(Clone, Default)]
pub(super) struct Retention {
    durations: HashMap<String, Duration>,
    /// The highest `ttl` seen in each stream. A head must outlive the rest, so its own never falls.
    highest: Arc<Mutex<HashMap<String, i64>>>,
}

impl Retention {
    pub(super) fn set(&mut self, entity_type: String, duration: Duration) {
        if duration.is_zero() {
            self.durations.remove(&entity_type);
        } else {
            self.durations.insert(entity_type, duration);
        }
    }

    pub(super) fn applies_to(&self, entity_type: &str) -> bool {
        self.durations.contains_key(entity_type)
    }

    pub(super) fn ttl(&self, entity_type: &str, now: Timestamp) -> Option<i64> {
        let millis = i64::try_from(self.durations.get(entity_type)?.as_millis());
        let until = now
            .as_millisecond()
            .saturating_add(millis.unwrap_or(i64::MAX));
        Some(until.div_euclid(1000)).filter(|ttl| *ttl > 0)
    }

    pub(super) fn expiry(&self, stream: &StreamWrite<'_>, now: Timestamp) -> Expiry {
        let items = self.ttl(stream.entity_type, now);
        let head = items.map(|ttl| match stream.first.previous() {
            Sequence::ZERO => ttl,
            _ => lock(&self.highest)
                .get(stream.id.as_str())
                .map_or(ttl, |seen| ttl.max(*seen)),
        });
        Expiry { items, head }
    }

    pub(super) fn observe<'a>(&self, id: &str, items: impl IntoIterator<Item = &'a Item>) {
        if self.durations.is_empty() {
            return;
        }
        let Some(ttl) = items.into_iter().filter_map(ttl_of).max() else {
            return;
        };
        let mut highest = lock(&self.highest);
        if highest.len() >= MAX_REMEMBERED_STREAMS && !highest.contains_key(id) {
            highest.clear();
        }
        let seen = highest.entry(id.to_owned()).or_default();
        *seen = ttl.max(*seen);
    }
}
