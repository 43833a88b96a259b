//! What one reading of the catalog lets a build do with the events of one version. Pure.

use foldstream_log::Event;
use jiff::Timestamp;

use super::build::{Acceptance, Build, Declared};
use super::compare::stranger;
use super::record::{Fact, INDEX};
use super::{Reading, Risk, Times};
use crate::format::catalog::{ANY_TYPE, Entry, VersionState};
use crate::reason::Brief;
use crate::{Consumer, EffectWindow};

/// Why an event cannot simply be handled.
pub(crate) enum Objection {
    Park(String),
    /// It can, once the catalog says so.
    Record(Fact),
}

#[derive(Clone, Copy)]
pub(crate) struct Permit<'a> {
    pub(super) build: &'a Build,
    pub(super) reading: &'a Reading,
    pub(super) declared: &'a Declared,
    pub(super) entry: Option<&'a Entry>,
}

fn park<T>(reason: String) -> Result<T, Objection> {
    Err(Objection::Park(reason))
}

impl<'a> Permit<'a> {
    pub(crate) fn new(build: &'a Build, reading: &'a Reading, consumer: &Consumer) -> Option<Self> {
        let declared = build.versions.iter().find(|it| it.consumer == *consumer)?;
        Some(Self {
            build,
            reading,
            declared,
            entry: reading.lineage.get(consumer),
        })
    }

    fn consumer(&self) -> &'a Consumer {
        &self.declared.consumer
    }

    pub(crate) fn accepts(&self, risk: Risk) -> bool {
        self.build.accepts(self.consumer(), risk)
    }

    /// Why this build may not write the version's rows at all.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let Reading {
            others, lineage, ..
        } = self.reading;
        let Some(entry) = self.entry.filter(|it| it.layout.is_some()) else {
            let rival = lineage
                .rival_for_rows(self.declared, self.build)
                .map(|it| format!("it adopts the rows that {} keeps", it.consumer()));
            let other = || {
                stranger(others, lineage, self.build).map(|it| {
                    format!(
                        "the table belongs to the application with {}",
                        it.consumer()
                    )
                })
            };
            let is_half_dropped = lineage.is_half_dropped(self.consumer());
            let why = rival
                .or_else(|| is_half_dropped.then(|| "its `drop` has not ended".to_owned()))
                .or_else(other)
                .unwrap_or_else(|| "the catalog lacks it".to_owned());
            return Some(format!("{} is refused: {why}; run `plan`", self.consumer()));
        };
        if entry.layout.as_ref() != Some(&self.declared.layout) && !self.accepts(Risk::ReusedRows) {
            return Some("its rows were written with the other checkpoint placement, or in another place; raise the projection's version".to_owned());
        }
        if let Some(name) = entry
            .deployed_timers()
            .find(|it| !self.declared.timers.contains(*it))
        {
            return Some(format!(
                "the deployed build has the timer {name:?}, and this one would not set it; if this one is to stay, run `setup` with it"
            ));
        }
        let mut lacking = entry
            .indexes
            .iter()
            .filter(|(name, slot)| self.declared.indexes.get(*name) != Some(slot));
        let (name, _) = lacking.next()?;
        Some(format!(
            "the deployed build keeps the index {name:?}, and this one would not; if this one is to stay, run `setup` with it"
        ))
    }

    /// Whether the event's type may be folded, or passed over, as this build would.
    pub(crate) fn check_type(&self, event: &Event) -> Result<(), Objection> {
        let (entity_type, event_type, consumer) =
            (&event.entity_type, &event.event_type, self.consumer());
        let Some(facts) = self.entry.and_then(|it| it.sources.get(entity_type)) else {
            return Ok(());
        };
        let name = Brief(event_type);
        if self.declared.folds(entity_type, event_type) {
            return match facts.has_passed_over(event_type)
                && !self.build.accepts_missing(consumer, event_type)
            {
                true => park(format!(
                    "this version has passed over events of type {name:?}, which this build folds; run `plan`"
                )),
                false => Ok(()),
            };
        }
        let is_folded = facts.folded.contains(event_type) || facts.folded.contains(ANY_TYPE);
        if is_folded
            && !self
                .build
                .accepts_ignoring(consumer, entity_type, event_type)
        {
            return park(format!(
                "another build of this version folds event type {name:?}, and this one does not; deploy that build, or run `plan`"
            ));
        }
        // Without a source no checkpoint moves, so a backfill can still bring the event in.
        match self.declared.sources.contains_key(entity_type) && !facts.has_passed_over(event_type)
        {
            true => Err(Objection::Record(Fact::PassedOver(
                consumer.clone(),
                entity_type.clone(),
                event_type.clone(),
            ))),
            false => Ok(()),
        }
    }

    /// Says why a rebuild would lose what streams of this entity type have given a row.
    pub(crate) fn check_source(&self, entity_type: &str) -> Result<(), String> {
        let facts = self.entry.and_then(|it| it.sources.get(entity_type));
        let mut folded = facts.into_iter().flat_map(|it| &it.folded);
        match folded.all(|it| {
            self.build
                .accepts_ignoring(self.consumer(), entity_type, it)
        }) {
            true => Ok(()),
            false => Err(format!(
                "another build of this version folds {:?} events, and this one has no such source",
                Brief(entity_type)
            )),
        }
    }

    /// Whether another build has given the row a field that this one lacks.
    pub(crate) fn lacks_fields(&self) -> bool {
        let own = &self.declared.fields;
        !own.is_empty() && self.entry.is_some_and(|it| !it.fields.is_subset(own))
    }

    /// Whether some build of this version has a field of this name.
    pub(crate) fn knows_field(&self, name: &str) -> bool {
        self.entry.is_some_and(|it| it.fields.contains(name))
    }

    /// Whether the application has given this field up.
    pub(crate) fn has_erased(&self, name: &str) -> bool {
        self.entry
            .is_some_and(|it| it.erased.contains(name) && !it.fields.contains(name))
    }

    pub(super) fn is_waived(&self, entry: &Entry) -> bool {
        entry.waived || self.build.accepts(&entry.consumer(), Risk::Removal)
    }

    /// Says why a build without effects cannot take an event of this time, which may have some.
    pub(crate) fn check_quiet(&self, time: Option<Timestamp>) -> Result<(), Objection> {
        match self.entry.filter(|it| {
            !self.declared.has_effects && it.holds.contains(time) && !self.is_waived(it)
        }) {
            Some(_) => park(format!(
                "this version owes the effects of this event, and this build declares none; deploy one that does, or add `{}`",
                Acceptance(self.consumer(), Risk::Removal)
            )),
            None => Ok(()),
        }
    }

    /// Whether an event's time has a say in whether this version causes its effects.
    pub(crate) fn goes_by_time(&self) -> bool {
        let is_bounded = |times: &Times| times.windows().iter().any(|it| *it != EffectWindow::ALL);
        let mut versions = self.reading.lineage.named(&self.declared.name);
        is_bounded(&self.declared.window)
            || versions.any(|it| is_bounded(&it.holds) || is_bounded(&it.spent))
    }

    /// Whether the effects of an event of this time are caused, or else left out.
    pub(crate) fn causes(&self, time: Option<Timestamp>) -> Result<bool, Objection> {
        let is_declared = self.declared.window.contains(time);
        let mut versions = self.reading.lineage.named(&self.declared.name);
        let Some(holder) = versions.find(|it| it.holds.contains(time) || it.spent.contains(time))
        else {
            return match is_declared {
                true => park("the deployed build has given up the effects of this time, and this one has not; if this one is to stay, run `setup` with it".to_owned()),
                false => Ok(false),
            };
        };
        let (name, is_spent) = (holder.consumer(), holder.spent.contains(time));
        let decided = |causes| match holder.used || is_spent {
            true => Ok(causes),
            false => Err(Objection::Record(Fact::Used(holder.consumer()))),
        };
        if holder.is(self.consumer()) && !is_spent {
            // If another version asks for the time, the cut-over has only been put off.
            return match self.build.windows(&holder.name).contains(time) {
                true => decided(true),
                false if self.is_waived(holder) => Ok(false),
                false => park("the window leaves this event out, and no other version causes its effects; run `plan`".to_owned()),
            };
        }
        if !is_spent && self.build.get(holder).is_some_and(|it| it.has_effects) {
            return decided(false);
        }
        if is_declared && !self.entry.is_some_and(|it| it.declared.contains(time)) {
            return park(format!(
                "the effects of this event belong to {name}, and may have been caused already; run `plan`"
            ));
        }
        let has_left = holder.state != VersionState::Live
            && holder.retired.is_some_and(|left| time < Some(left));
        match is_spent || has_left || self.is_waived(holder) {
            true => decided(false),
            false => park(format!(
                "the effects of this event belong to {name}, which this build lacks; deploy a build with both, or run `plan`"
            )),
        }
    }

    /// Whether all the time that the version holds has passed. Only such a version can be dropped.
    pub(crate) fn has_ended(&self, now: Timestamp) -> bool {
        self.entry
            .is_some_and(|it| it.holds.and(&Times::since(now)).is_empty())
    }

    pub(crate) fn has_unfilled_index(&self) -> bool {
        self.entry
            .is_some_and(|it| it.unfilled.keys().any(|what| what.starts_with(INDEX)))
    }
}
