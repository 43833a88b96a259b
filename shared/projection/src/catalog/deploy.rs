//! What `plan`, `setup` and the other commands ask of the catalog.

use jiff::Timestamp;

use super::compare::{compare, stranger};
use super::{Acceptance, Build, Plan, Reading, Risk, Times};
use crate::format::catalog::{Entry, Found, VersionState};
use crate::{Consumer, EffectWindow, Engine, Error, ErrorKind};

/// Why a build is being deployed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deploy {
    /// Somebody wants it, and it may be refused.
    Forward,
    /// A deploy has failed and is being undone, which must go through. What a refusal would have
    /// concerned is parked. A build that was never deployed is not recorded.
    Rollback,
}

/// What the catalog says of one version of a projection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Version {
    /// Which one.
    pub projection: Consumer,
    /// Whether it is deployed.
    pub state: VersionState,
    /// The events whose effects it causes, or caused before it was dropped.
    pub windows: Vec<EffectWindow>,
    /// What waits for a backfill, in words.
    pub unfilled: Vec<String>,
}

impl From<&Entry> for Version {
    fn from(entry: &Entry) -> Self {
        Self {
            projection: entry.consumer(),
            state: entry.state,
            windows: entry.holds.or(&entry.spent).windows().to_vec(),
            unfilled: match entry.state {
                VersionState::Live => entry.describe_fillable(),
                _ => Vec::new(),
            },
        }
    }
}

fn wrong_build(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::WrongBuild, why.to_string())
}

impl Reading {
    fn plan(&self, build: &Build) -> Plan {
        compare(&self.others, &self.lineage, build, self.at)
    }

    fn check_build(&self, build: &Build) -> Result<(), Error> {
        const WAY_OUT: &str =
            "Use the build that is deployed; if that is this one, run `setup` with it first";
        let Self {
            lineage, others, ..
        } = self;
        if lineage.is_current(build) {
            return Ok(());
        }
        let is_unknown = lineage.versions.is_empty() && build.shared_as.is_none();
        let found = others
            .found
            .first()
            .filter(|_| is_unknown)
            .map(Found::consumer);
        if let Some(other) = stranger(others, lineage, build)
            .map(Entry::consumer)
            .or(found)
        {
            return Err(wrong_build(format_args!(
                "this program is another application's: the views table has {other}, and none of this program's projections"
            )));
        }
        if lineage.has_seen(build) {
            return Err(wrong_build(format_args!(
                "this program is out of date: another build has been deployed since. {WAY_OUT}"
            )));
        }
        if let Some(refusal) = self.plan(build).refusals().find(|it| !it.is_bearable) {
            let (projection, detail) = (&refusal.projection, &refusal.detail);
            return Err(wrong_build(format_args!(
                "this build is not deployed, and would be refused ({projection}: {detail}). See `plan`"
            )));
        }
        if lineage.by_setup && lineage.would_be_overtaken(build) {
            return Err(wrong_build(format_args!(
                "this build is not deployed, and the functions could not go on from its work. {WAY_OUT}"
            )));
        }
        // Without `setup`, the catalog hears of a deploy only with the next delivery.
        let is_behind = |entry: &&Entry| {
            let has_all = |it: &super::build::Declared| {
                entry
                    .indexes
                    .keys()
                    .all(|name| it.indexes.contains_key(name))
                    && entry.deployed_timers().all(|name| it.timers.contains(name))
            };
            lineage.by_setup
                && entry.state == VersionState::Live
                && !build.get(entry).is_some_and(has_all)
        };
        match lineage.versions.iter().find(is_behind) {
            Some(entry) => Err(wrong_build(format_args!(
                "this program is out of date, or not deployed yet: it lacks {} as it is deployed. {WAY_OUT}",
                entry.consumer()
            ))),
            None => Ok(()),
        }
    }

    /// Makes sure that a version which the build lacks is its own application's, and not deployed.
    fn check_gone(&self, build: &Build, consumer: &Consumer) -> Result<(), Error> {
        self.check_build(build)?;
        let Self {
            lineage, others, ..
        } = self;
        let is_listed = others
            .applications
            .iter()
            .any(|it| it.get(consumer).is_some());
        let is_found = others.found.iter().any(|it| it.consumer() == *consumer);
        match is_listed || (is_found && lineage.versions.is_empty()) {
            true => Err(wrong_build(format_args!(
                "{consumer} is another application's. If this one has replaced it, add `{}` and run `setup`",
                Acceptance(consumer, Risk::Removal)
            ))),
            false => Ok(()),
        }
    }

    pub(crate) fn check_drop(&self, build: &Build, consumer: &Consumer) -> Result<(), Error> {
        self.check_gone(build, consumer)?;
        let mut after = self.lineage.clone();
        after.deploy(build, false, self.at);
        let owed = after
            .get(consumer)
            .filter(|it| it.used)
            .map(|it| it.holds.and(&Times::since(self.at)));
        let is_unready = |it: &Entry| {
            it.used
                && !it.waived
                && !it.holds.is_empty()
                && it.timers.keys().any(|name| it.may_lack_timer(name))
        };
        if after.get(consumer).is_some_and(is_unready) {
            return Err(Error::invalid(format!(
                "{consumer} cannot be dropped: its rows may lack timers that were its to fire. Deploy it again and backfill it, or add `{}`",
                Acceptance(consumer, Risk::Removal)
            )));
        }
        match owed.filter(|it| !it.is_empty()) {
            Some(owed) => Err(Error::invalid(format!(
                "{consumer} cannot be dropped yet: an instance that still runs may cause its effects for {owed}"
            ))),
            None => Ok(()),
        }
    }
}

impl Engine {
    /// How this build differs from what is deployed. It only reads.
    ///
    /// # Errors
    ///
    /// If the view store cannot be read.
    pub async fn plan(&self) -> Result<Plan, Error> {
        Ok(self.look_at_catalog().await?.plan(&self.catalog.build))
    }

    /// Records this build as the deployed one, unless the plan that it gives has a
    /// [refusal](Plan::refusals). Call it before the build's functions run.
    ///
    /// # Errors
    ///
    /// If the view store cannot be used.
    pub async fn deploy(&self, why: Deploy) -> Result<Plan, Error> {
        let build = &self.catalog.build;
        self.administer(|reading| {
            let plan = reading.plan(build);
            let goes_ahead = match why {
                Deploy::Forward => plan.refusals().next().is_none(),
                Deploy::Rollback => reading.lineage.has_seen(build),
            };
            if goes_ahead {
                reading.lineage.deploy(build, true, reading.at);
            }
            Ok((plan, goes_ahead))
        })
        .await
    }

    /// Every version that has run in the views table, whichever application's it is.
    ///
    /// # Errors
    ///
    /// If the view store cannot be read.
    pub async fn versions(&self) -> Result<Vec<Version>, Error> {
        let Reading {
            lineage, others, ..
        } = self.look_at_catalog().await?;
        let entries = others
            .applications
            .iter()
            .chain([&lineage])
            .flat_map(|it| &it.versions);
        // Before there is a catalog, nothing is known but that they have rows.
        Ok(entries
            .filter(|_| others.revision > 0)
            .map(Version::from)
            .collect())
    }

    /// Makes sure that this build may change what is stored, as a command does before it starts.
    ///
    /// # Errors
    ///
    /// [`WrongBuild`](ErrorKind::WrongBuild) if the catalog shows it to be another application's,
    /// out of date, or one that would be refused. Also if the view store cannot be read.
    pub async fn check_build(&self) -> Result<(), Error> {
        self.look_at_catalog()
            .await?
            .check_build(&self.catalog.build)
    }

    pub(crate) async fn check_gone(&self, consumer: &Consumer) -> Result<(), Error> {
        self.look_at_catalog()
            .await?
            .check_gone(&self.catalog.build, consumer)
    }

    /// Whether the catalog knows a version to keep its rows in an adopted table.
    pub(crate) async fn has_adopted_rows(&self, consumer: &Consumer) -> Result<bool, Error> {
        let reading = self.look_at_catalog().await?;
        let entry = reading.lineage.get(consumer);
        let layout = entry.and_then(|it| it.layout.as_ref());
        Ok(layout.is_some_and(|it| it.adopted.is_some()))
    }

    /// Records that a version is dropped, which must come before its rows go.
    pub(crate) async fn record_drop(&self, consumer: &Consumer) -> Result<(), Error> {
        let build = &self.catalog.build;
        let change = |reading: &mut Reading| {
            reading.check_drop(build, consumer)?;
            if reading
                .lineage
                .get(consumer)
                .is_some_and(|it| it.state == VersionState::Live)
            {
                reading.lineage.deploy(build, false, reading.at);
            }
            reading
                .lineage
                .get_mut(consumer)
                .into_iter()
                .for_each(|it| {
                    it.mark_dropped(reading.at);
                    it.is_emptying = true;
                });
            reading.others.found.retain(|it| it.consumer() != *consumer);
            if reading.lineage.builds.is_empty() {
                reading.lineage.add(build);
            }
            Ok((
                (),
                reading.others.revision > 0 || !reading.lineage.versions.is_empty(),
            ))
        };
        self.administer(change).await
    }

    /// Records that a dropped version's rows are gone.
    pub(crate) async fn record_emptied(&self, consumer: &Consumer) -> Result<(), Error> {
        self.administer(|reading| {
            let entry = reading.lineage.get_mut(consumer);
            Ok((
                (),
                entry.is_some_and(|it| std::mem::take(&mut it.is_emptying)),
            ))
        })
        .await
    }

    /// When the newest need for a backfill of this version arose.
    pub(crate) async fn unfilled_since(
        &self,
        consumer: &Consumer,
    ) -> Result<Option<Timestamp>, Error> {
        let reading = self.fresh_reading().await?;
        Ok(reading
            .lineage
            .get(consumer)
            .and_then(|it| it.fillable().map(|(_, since)| since).max()))
    }

    /// Records that a backfill which began at `started` has been through every stream.
    pub(crate) async fn record_backfill(
        &self,
        consumer: &Consumer,
        started: Timestamp,
    ) -> Result<(), Error> {
        let build = &self.catalog.build;
        self.change_catalog(|reading| {
            // Another build's backfill may lack the very source or index that is missing.
            if reading.lineage.is_current(build)
                && let Some(entry) = reading.lineage.get_mut(consumer)
                && let Some(declared) = build.get(entry)
            {
                entry.mark_filled(declared, started);
            }
            Ok(())
        })
        .await
        .map(drop)
    }
}
