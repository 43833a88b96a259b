//! Where the streams of one commit are thought to be.

use std::collections::{BTreeMap, BTreeSet};

use super::DynamoLog;
use super::wire::table_name;
use crate::EntityId;
use crate::commit::plan::Plan;

/// What a commit believes about its streams. A refusal can correct it.
pub(super) struct Route<'a> {
    home: &'a DynamoLog,
    /// The streams that are not at home.
    pub(super) moved: BTreeMap<&'a EntityId, DynamoLog>,
    pub(super) sealed: BTreeSet<&'a EntityId>,
}

impl<'a> Route<'a> {
    pub(super) fn new(home: &'a DynamoLog, plan: &Plan<'a>) -> Self {
        let places = plan.ids().map(|id| (id, home.place_of(id)));
        Self {
            home,
            moved: places
                .filter(|(_, place)| !place.space.is_same(&home.space))
                .collect(),
            sealed: plan
                .ids()
                .filter(|id| home.known.sealed_at(id).is_some())
                .collect(),
        }
    }

    pub(super) fn place(&self, id: &EntityId) -> &DynamoLog {
        self.moved.get(id).unwrap_or(self.home)
    }

    /// One log for each table that the commit has a stream in. Each has its own control items.
    pub(super) fn tables(&self, plan: &Plan<'_>) -> Vec<&DynamoLog> {
        let mut tables: Vec<_> = plan.ids().map(|id| self.place(id)).collect();
        tables.sort_by_key(|log| table_name(log.table()));
        tables.dedup_by_key(|log| table_name(log.table()));
        if tables.is_empty() {
            tables.push(self.home);
        }
        tables
    }
}
