//! The catalog's item: what has been deployed to this table.
//!
//! Every part keeps the attributes that it does not know, so that an older release can write the
//! catalog without losing what a later one put there.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{keys, number, unchanged};
use crate::catalog::Times;
use crate::store::{Action, Item, Key, Write, limits};
use crate::{Consumer, Error, ErrorKind};

type Later = BTreeMap<String, serde_json::Value>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Catalog {
    /// 0 while it is not stored.
    #[serde(rename = "_revision")]
    pub(crate) revision: i64,
    /// Usually one.
    pub(crate) applications: Vec<Lineage>,
    /// Versions that ran before the table had a catalog, and whose name no build has brought since.
    pub(crate) found: Vec<Found>,
    /// Nobody who was allowed to has looked for such versions yet.
    #[serde(default)]
    pub(crate) unscanned: bool,
    #[serde(flatten)]
    later: Later,
}

/// All the builds of one application.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Lineage {
    /// The name under which it shares the table, if it does.
    pub(crate) name: Option<String>,
    /// The fingerprints of those that were deployed. The last is the current one.
    pub(crate) builds: Vec<String>,
    /// `setup` recorded the current one. Otherwise a function did, on a delivery.
    pub(crate) by_setup: bool,
    pub(crate) versions: Vec<Entry>,
    #[serde(flatten)]
    later: Later,
}

/// Whether a version is deployed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum VersionState {
    /// The deployed build has it.
    Live,
    /// It has run, and the deployed build lacks it.
    #[default]
    Retired,
    /// Its rows were deleted.
    Dropped,
}

/// One version of a projection.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) version: u32,
    pub(crate) state: VersionState,
    /// When a deploy took it out.
    pub(crate) retired: Option<Timestamp>,
    /// `None` for one that was only [found](Found).
    pub(crate) layout: Option<Layout>,
    /// Whether the `subscriber` function feeds it.
    pub(crate) from_queue: bool,
    /// By entity type.
    pub(crate) sources: BTreeMap<String, SourceFacts>,
    /// The row's fields, as far as its type tells them.
    pub(crate) fields: BTreeSet<String>,
    /// Fields that were given up, and that rows may still hold.
    pub(crate) erased: BTreeSet<String>,
    /// The deployed build's, by name, each with its slot.
    pub(crate) indexes: BTreeMap<String, String>,
    /// Every timer that it has had, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) timers: BTreeMap<String, TimerUse>,
    /// What only a backfill that starts after the given time makes whole.
    pub(crate) unfilled: BTreeMap<String, Timestamp>,
    /// The event times whose effects are this version's to cause. No two versions of a name share one.
    pub(crate) holds: Times,
    /// What it held when it was dropped. Those effects are never caused again.
    pub(crate) spent: Times,
    /// All the windows that it was deployed with.
    pub(crate) declared: Times,
    /// An effect has been caused, or left to it, on the strength of `holds`.
    pub(crate) used: bool,
    /// The application has given up the effects that it still owes.
    pub(crate) waived: bool,
    /// A drop has begun to delete its rows, and has not got to the end.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_emptying: bool,
    #[serde(flatten)]
    pub(crate) later: Later,
}

/// Whether the deployed build has a timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum TimerUse {
    Deployed,
    /// It lacks it, and rows may still wait for it.
    Absent,
    /// The application has given it up.
    Cancelled,
}

/// Where a version keeps its rows and checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Layout {
    pub(crate) per_stream: bool,
    /// The adopted table, and the key that one fixed row would have there.
    pub(crate) adopted: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SourceFacts {
    /// The event types that some build folds. Empty once the source is given up.
    pub(crate) folded: BTreeSet<String>,
    pub(crate) passed_over: BTreeSet<String>,
    /// More types were passed over than are listed.
    pub(crate) overflowed: bool,
    #[serde(flatten)]
    later: Later,
}

/// What the items of a table without a catalog show of one version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Found {
    pub(crate) name: String,
    pub(crate) version: u32,
    pub(crate) has_rows: bool,
    pub(crate) has_checkpoints: bool,
    pub(crate) has_effects: bool,
    /// Some row lacks the index keys that the build which looked gives it.
    pub(crate) lacks_keys: bool,
    /// The time of the newest event in its rows.
    pub(crate) newest: Option<Timestamp>,
}

/// Event types come from the log, so their number and length must not decide the item's size.
const MAX_PASSED_OVER: usize = 200;
const MAX_TYPE_BYTES: usize = 100;

/// Stands in [`SourceFacts::folded`] for a source that takes events of any type.
pub(crate) const ANY_TYPE: &str = "*";

fn listed(event_type: &str) -> std::borrow::Cow<'_, str> {
    match event_type.len() <= MAX_TYPE_BYTES {
        true => event_type.into(),
        false => keys::hex(&keys::digest(&[event_type])).into(),
    }
}

impl SourceFacts {
    pub(crate) fn has_passed_over(&self, event_type: &str) -> bool {
        self.passed_over.contains(&*listed(event_type))
            || (self.overflowed && !self.folded.contains(event_type))
    }

    pub(crate) fn pass_over(&mut self, event_type: &str) {
        if self.passed_over.len() < MAX_PASSED_OVER || self.folded.contains(event_type) {
            self.passed_over.insert(listed(event_type).into_owned());
        } else if !self.has_passed_over(event_type) {
            self.overflowed = true;
        }
    }

    pub(crate) fn forget_passing_over(&mut self, event_type: &str) {
        self.passed_over.remove(&*listed(event_type));
    }
}

impl Entry {
    pub(crate) fn consumer(&self) -> Consumer {
        Consumer::Projection {
            name: self.name.clone(),
            version: self.version,
        }
    }

    pub(crate) fn is(&self, consumer: &Consumer) -> bool {
        matches!(consumer, Consumer::Projection { name, version } if *name == self.name && *version == self.version)
    }
}

impl Found {
    pub(crate) fn consumer(&self) -> Consumer {
        Consumer::Projection {
            name: self.name.clone(),
            version: self.version,
        }
    }
}

impl Catalog {
    pub(crate) fn key() -> Key {
        keys::key("catalog".to_owned(), "catalog")
    }

    pub(crate) fn decode(mut item: Item) -> Result<Self, Error> {
        item.retain(|name, _| name != keys::PARTITION && name != keys::SORT);
        serde_dynamo::from_item(item).map_err(|error| {
            let message = format!("the views table's item \"catalog\" is damaged: {error}");
            Error::new(ErrorKind::InvalidItem, message)
        })
    }

    /// Raises the revision, and stores the catalog in place of the one that it was made from.
    pub(crate) fn put(&mut self) -> Result<Write, Error> {
        let guard = unchanged(
            "_revision",
            (self.revision > 0).then(|| number(self.revision)),
        );
        self.revision = self.revision.saturating_add(1);
        let unstorable = |why| {
            Error::new(
                ErrorKind::Unstorable,
                format!("the catalog cannot be stored: {why}"),
            )
        };
        let item = serde_dynamo::to_item(&*self).map_err(|error| unstorable(error.to_string()))?;
        let write = Write::new(Self::key(), Action::Put(item)).only_if(guard);
        limits::check_writes(std::slice::from_ref(&write)).map_err(unstorable)?;
        Ok(write)
    }
}
