//! The sparse index of unfinished work: outbox heads and notes, sorted by when they are due.

use jiff::Timestamp;

use super::keys;
use crate::RetryPolicy;
use crate::store::{Query, Range};

pub(crate) const INDEX: &str = "sweep";
pub(crate) const SHARD: &str = "_sweep";
/// Unix milliseconds.
pub(crate) const DUE: &str = "_due";
/// The due time of work that waits for an operator: still listed, never swept.
pub(crate) const NEVER: i64 = i64::MAX;
/// An index partition takes 1,000 writes a second, and throttles the table beyond that. Every
/// sweep asks each shard, so more shards cost more while idle.
const SHARDS: u8 = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    Effects,
    Notes,
}

impl Work {
    fn name(self, shard: u8) -> String {
        match self {
            Self::Effects => format!("effects#{shard}"),
            Self::Notes => format!("notes#{shard}"),
        }
    }

    /// The shard of the item in this partition.
    pub(crate) fn shard(self, partition: &str) -> String {
        self.name(keys::digest(&[partition])[0] % SHARDS)
    }

    /// A query for each shard, of the work that is due by then, or else of all.
    pub(crate) fn queries(self, table: Option<String>, due_by: Option<Timestamp>) -> Vec<Query> {
        let range = due_by.map_or(Range::All, |now| {
            Range::Between(0.into(), now.as_millisecond().max(0).into())
        });
        let query = |shard| Query {
            table: table.clone(),
            index: Some(INDEX.into()),
            range: range.clone(),
            ..Query::new(SHARD, self.name(shard), DUE)
        };
        (0..SHARDS).map(query).collect()
    }
}

/// The due time that lies `wait` after `now`.
pub(crate) fn due_after(now: Timestamp, wait: std::time::Duration) -> i64 {
    now.as_millisecond()
        .saturating_add(i64::try_from(wait.as_millis()).unwrap_or(NEVER))
}

/// When work that has failed this often is next due under `policy`.
pub(crate) fn due_after_failures(policy: RetryPolicy, failures: u32, now: Timestamp) -> i64 {
    let wait = policy.wait(failures, fastrand::f64());
    wait.map_or(NEVER, |wait| due_after(now, wait))
}
