//! The promise *safe change*: each seed draws a series of builds, and deploys them under traffic and
//! faults, with and without `setup`, beside the instances of the last one. It also rolls back,
//! drops versions and restores the log. At the end the operator does only what the plan and the
//! notes say, and then rows and effects must be exact.

mod builds;
mod heal;
mod site;
mod snapshots;
mod storm;

use foldstream_projection::store::{AttributeValue, Item};
use foldstream_projection::{Application, Risk};

use self::builds::REFUNDED;
use self::site::Site;
use crate::world::{Marks, Sabotage, simulate};

pub const MARKS: &[&str] = &[
    "backfill called for",
    "cut-over moved",
    "deploy refused",
    "dropped",
    "parked for a field",
    "parked for a restore",
    "parked for a type",
    "parked for a window",
    "parked for an absent version",
    "parked for an index",
    "parked for shared rows",
    "refused build ran",
    "rolled back",
    "snapshot could not be replaced",
    "snapshot ignored",
];

/// What keeps a change safe.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    AnotherBuildsTypeParks,
    APassedOverTypeIsRefused,
    UnknownAttributesStay,
    UnknownIndexKeysStay,
    CausedTimeIsRefused,
    UncoveredTimeIsRefused,
    SharedRowsAreRefused,
    AdditionsNeedABackfill,
    CheckpointsHaveMarks,
    SnapshotsMustRoundTrip,
    SnapshotsHaveVersions,
}

impl Rule {
    pub const ALL: [Self; 11] = [
        Self::AnotherBuildsTypeParks,
        Self::APassedOverTypeIsRefused,
        Self::UnknownAttributesStay,
        Self::UnknownIndexKeysStay,
        Self::CausedTimeIsRefused,
        Self::UncoveredTimeIsRefused,
        Self::SharedRowsAreRefused,
        Self::AdditionsNeedABackfill,
        Self::CheckpointsHaveMarks,
        Self::SnapshotsMustRoundTrip,
        Self::SnapshotsHaveVersions,
    ];

    /// Turns the rule off for a version, if accepting its risk does that.
    fn waive(self, application: Application, version: u32) -> Application {
        let risk = match self {
            Self::AnotherBuildsTypeParks => Risk::IgnoredEvents(REFUNDED),
            Self::APassedOverTypeIsRefused => Risk::MissedEvents(REFUNDED),
            Self::UnknownAttributesStay => Risk::LostAttributes,
            Self::CausedTimeIsRefused => Risk::RepeatedEffects,
            Self::UncoveredTimeIsRefused => Risk::Removal,
            Self::SharedRowsAreRefused => Risk::ReusedRows,
            _ => return application,
        };
        application.accept(format!("ledger@{version}"), risk)
    }

    /// Turns the rule off, if the store can do that by losing what the rule goes by.
    pub fn strip(self, item: &mut Item) {
        let name = match self {
            Self::UnknownIndexKeysStay => "indexes",
            Self::AdditionsNeedABackfill => "unfilled",
            Self::CheckpointsHaveMarks => "_marks",
            _ => return,
        };
        item.remove(name);
        for value in item.values_mut() {
            let AttributeValue::L(members) = value else {
                continue;
            };
            for member in members {
                if let AttributeValue::M(inner) = member {
                    self.strip(inner);
                }
            }
        }
    }
}

pub fn run(seed: u64, sabotage: Option<Sabotage>) -> Result<Marks, String> {
    simulate(seed, async {
        let site = Site::new(sabotage);
        site.storm().await;
        site.heal().await;
        snapshots::run(&site.world).await;
        site.world
            .verdict()
            .map_err(|violation| format!("{violation}\n{}", site.story()))
    })
}
