//! How a build changes the catalog. Pure: a catalog, a build and the time in, a catalog out.

use jiff::{SignedDuration, Timestamp};

use super::build::{Build, Declared};
use super::{Risk, Times};
use crate::format::catalog::{Catalog, Entry, Found, Lineage, TimerUse, VersionState};
use crate::{Consumer, EffectWindow};

/// After this long no engine acts on an earlier reading of the catalog any more, even one whose
/// clock is half a minute off. So time that is this far ahead can change hands safely.
const NOTICE: SignedDuration = SignedDuration::from_secs(120);
/// A build that is older than this many counts as new again.
const MAX_BUILDS: usize = 100;

/// The keys of [`Entry::unfilled`].
pub(crate) const ROWS: &str = "rows";
pub(crate) const INDEX: &str = "index ";
const SOURCE: &str = "source ";
/// Stands for the time of a source that the deployed build lacks.
const PUT_ASIDE: Timestamp = Timestamp::MAX;

/// What must be in the catalog before an engine may act on it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fact {
    /// The version passes over this entity type's event type.
    PassedOver(Consumer, String, String),
    /// An effect is caused, or left out, because this version holds the event's time.
    Used(Consumer),
    /// A build without this version has acknowledged events that it folds.
    Missed(Consumer),
}

/// The earliest time at which effects can pass from one version to another.
pub(crate) fn handover(now: Timestamp) -> Timestamp {
    Timestamp::from_second(now.as_second() + NOTICE.as_secs() + 1).unwrap_or(Timestamp::MAX)
}

impl Catalog {
    /// Takes out the build's own application: all that it has a name of, and what was found of its names.
    pub(crate) fn take_lineage(&mut self, build: &Build, now: Timestamp) -> Lineage {
        let is_own = |it: &mut Lineage| build.is_of(it);
        let mut parts: Vec<_> = self.applications.extract_if(.., is_own).collect();
        // Another that it only names in an acceptance is the one that it replaces.
        parts.sort_by_key(|it| it.versions.iter().any(|entry| build.get(entry).is_some()));
        let mut lineage = parts.pop().unwrap_or_default();
        lineage
            .versions
            .extend(parts.into_iter().flat_map(|it| it.versions));
        lineage.name = build.shared_as.clone().or(lineage.name);
        let is_named = |it: &mut Found| build.versions.iter().any(|own| own.name == it.name);
        let found: Vec<_> = self.found.extract_if(.., is_named).collect();
        lineage
            .versions
            .extend(found.iter().map(|it| inherited(it, &found, build, now)));
        lineage
    }

    pub(crate) fn put_lineage(&mut self, mut lineage: Lineage) {
        lineage.versions.sort_by_key(Entry::consumer);
        self.applications
            .extend((!lineage.versions.is_empty()).then_some(lineage));
        self.applications
            .sort_by_key(|it| it.versions.first().map(Entry::consumer));
    }
}

/// The entry of a version that ran before the table had a catalog. If one of the build's own
/// versions has run too, the build is taken to be the deployed one, which must not be refused.
fn inherited(found: &Found, all: &[Found], build: &Build, now: Timestamp) -> Entry {
    let mut entry = Entry {
        name: found.name.clone(),
        version: found.version,
        used: true,
        ..Entry::default()
    };
    let own: Vec<_> = build
        .versions
        .iter()
        .filter(|it| it.name == found.name)
        .collect();
    if let Some(declared) = build.get(&entry) {
        let is_unfilled = |_: &&String| found.lacks_keys;
        let indexes = declared.indexes.keys().filter(is_unfilled);
        entry
            .unfilled
            .extend(indexes.map(|name| (format!("{INDEX}{name}"), Timestamp::UNIX_EPOCH)));
        return entry;
    }
    let has_run = |it: &&Declared| {
        all.iter()
            .any(|found| found.name == it.name && found.version == it.version)
    };
    let is_deployed = own.iter().any(has_run);
    let successor = own.iter().find(|it| it.version > found.version);
    if let Some(successor) = successor {
        for (entity_type, event_type) in successor.types() {
            entry
                .sources
                .entry(entity_type.clone())
                .or_default()
                .folded
                .insert(event_type.clone());
        }
        entry.from_queue = successor.from_queue;
        // Checkpoints or effects here, and rows elsewhere: it had adopted them.
        if !is_deployed
            && !found.has_rows
            && found.has_checkpoints == successor.layout.per_stream
            && successor.layout.adopted.is_some()
        {
            entry.layout = Some(successor.layout.clone());
        }
    }
    let windows = build.windows(&found.name);
    // Of several, the last is the one whose time the build's own versions follow.
    let is_absent = |it: &&Found| own.iter().all(|own| own.version != it.version);
    let with_effects = all
        .iter()
        .filter(|it| it.name == found.name && it.has_effects)
        .filter(is_absent);
    if with_effects.map(|it| it.version).max() == Some(found.version) {
        let start = windows.windows().first().and_then(|it| it.start());
        let seen = (found
            .newest
            .or(Some(Timestamp::UNIX_EPOCH))
            .filter(|_| !is_deployed))
        .and_then(|it| it.checked_add(SignedDuration::from_secs(1)).ok());
        entry.holds = match (start, is_deployed) {
            // Nothing says that its window had an end.
            (None, false) => Some(EffectWindow::ALL).into(),
            _ => start.max(seen).map(Times::until).unwrap_or_default(),
        };
    }
    match is_deployed && !entry.holds.contains(Some(now)) {
        true => entry.retired = Some(now),
        false => entry.state = VersionState::Live,
    }
    entry
}

impl Lineage {
    pub(crate) fn is_current(&self, build: &Build) -> bool {
        self.builds.last() == Some(&build.fingerprint)
    }

    /// Whether the build is one function's share of the application that `setup` has recorded.
    pub(crate) fn has_as_part(&self, build: &Build) -> bool {
        let live = self
            .versions
            .iter()
            .filter(|it| it.state == VersionState::Live);
        let (own, others): (Vec<_>, Vec<_>) = live.partition(|it| build.get(it).is_some());
        let has_other_feed =
            |other: &&Entry| own.iter().all(|it| it.from_queue != other.from_queue);
        self.by_setup
            && own.len() == build.versions.len()
            && !others.is_empty()
            && others.iter().all(has_other_feed)
    }

    /// Whether the deployed functions would park events once this build's facts were added.
    pub(crate) fn would_be_overtaken(&self, build: &Build) -> bool {
        let mut after = self.clone();
        after.add(build);
        after
            .versions
            .iter()
            .any(|new| match self.get(&new.consumer()) {
                Some(old) if old.state == VersionState::Live => {
                    (&old.sources, &old.fields, &old.holds)
                        != (&new.sources, &new.fields, &new.holds)
                }
                Some(old) => old.holds != new.holds,
                None => !new.holds.is_empty(),
            })
    }

    pub(crate) fn has_seen(&self, build: &Build) -> bool {
        self.builds.contains(&build.fingerprint)
    }

    pub(crate) fn get(&self, consumer: &Consumer) -> Option<&Entry> {
        self.versions.iter().find(|it| it.is(consumer))
    }

    pub(crate) fn get_mut(&mut self, consumer: &Consumer) -> Option<&mut Entry> {
        self.versions.iter_mut().find(|it| it.is(consumer))
    }

    pub(crate) fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Entry> {
        self.versions.iter().filter(move |it| it.name == name)
    }

    fn entry(&mut self, declared: &Declared) -> &mut Entry {
        let place = self
            .versions
            .iter()
            .position(|it| it.is(&declared.consumer));
        let place = place.unwrap_or_else(|| {
            let (name, version) = (declared.name.clone(), declared.version);
            self.versions.push(Entry {
                name,
                version,
                ..Entry::default()
            });
            self.versions.len() - 1
        });
        &mut self.versions[place]
    }

    /// The version that has been keeping the adopted rows which `declared` wants.
    pub(crate) fn rival_for_rows(&self, declared: &Declared, build: &Build) -> Option<&Entry> {
        let place = declared.layout.adopted.as_ref()?;
        let has_them = |it: &&Entry| {
            it.layout
                .as_ref()
                .is_some_and(|layout| layout.adopted.as_ref() == Some(place))
        };
        let mut keepers = self.versions.iter().filter(has_them);
        match keepers.clone().any(|it| it.is(&declared.consumer)) {
            true => None,
            // Two projections of one build may well make their keys alike, from other ids.
            false => keepers.rfind(|it| it.name == declared.name || build.get(it).is_none()),
        }
    }

    pub(crate) fn is_half_dropped(&self, consumer: &Consumer) -> bool {
        self.get(consumer).is_some_and(Entry::is_half_dropped)
    }

    /// Adds what any build may, deployed or not. It takes nothing from another build, so two that
    /// run side by side cannot undo each other's writes.
    pub(crate) fn add(&mut self, build: &Build) {
        let has_history = !self.builds.is_empty();
        for declared in &build.versions {
            let consumer = &declared.consumer;
            let has_rival = self.rival_for_rows(declared, build).is_some()
                && !build.accepts(consumer, Risk::ReusedRows);
            if has_rival || self.is_half_dropped(consumer) {
                continue;
            }
            let taken: Times = self
                .named(&declared.name)
                .map(|it| it.holds.or(&it.spent))
                .collect();
            let is_known = self.has_seen(build);
            let entry = self.entry(declared);
            if entry.layout.is_none() {
                entry.layout = Some(declared.layout.clone());
                (entry.from_queue, entry.indexes) = (declared.from_queue, declared.indexes.clone());
                // A version that has run without a catalog has rows that know of no timer.
                let state = if entry.used {
                    TimerUse::Absent
                } else {
                    TimerUse::Deployed
                };
                entry
                    .timers
                    .extend(declared.timers.iter().map(|it| (it.clone(), state)));
            }
            if entry.state == VersionState::Dropped {
                entry.state = VersionState::Retired;
            }
            let is_new = entry.sources.is_empty();
            for (entity_type, event_type) in declared.types() {
                let facts = entry.sources.entry(entity_type.clone()).or_default();
                if facts.folded.is_empty() && !is_new && has_history {
                    entry
                        .unfilled
                        .insert(format!("{SOURCE}{entity_type}"), PUT_ASIDE);
                }
                if !facts.has_passed_over(event_type) || build.accepts_missing(consumer, event_type)
                {
                    facts.folded.insert(event_type.clone());
                }
            }
            entry.fields.extend(declared.fields.iter().cloned());
            // What an earlier build wanted may have been given up since.
            if !is_known {
                entry.holds = entry.holds.or(&declared.window.without(&taken));
            }
        }
    }

    /// Makes the build the deployed one. Whether it may be is for [`compare`](super::compare) to say.
    pub(crate) fn deploy(&mut self, build: &Build, by_setup: bool, now: Timestamp) {
        if self.is_current(build) {
            self.by_setup |= by_setup;
            return self.add(build);
        }
        let has_history = !self.builds.is_empty();
        self.add(build);
        for declared in &build.versions {
            if !self.is_half_dropped(&declared.consumer) {
                self.take_window(build, declared, now);
            }
        }
        for entry in &mut self.versions {
            let wanted = build.windows(&entry.name);
            let unwanted = entry.holds.and(&Times::since(now)).without(&wanted);
            entry.holds = entry
                .holds
                .without(&unwanted.and(&Times::since(handover(now))));
            let declared = build.get(entry).filter(|_| !entry.is_half_dropped());
            if build.accepts(&entry.consumer(), Risk::Removal) {
                entry.waived = true;
            }
            match declared {
                Some(declared) => entry.redeclare(build, declared, has_history, now),
                None if entry.state == VersionState::Live => {
                    (entry.state, entry.retired) = (VersionState::Retired, Some(now))
                }
                None => drop(entry.retired.get_or_insert(now)),
            }
        }
        self.builds.retain(|it| *it != build.fingerprint);
        self.builds.push(build.fingerprint.clone());
        self.builds
            .drain(..self.builds.len().saturating_sub(MAX_BUILDS));
        self.by_setup = by_setup;
    }

    /// Gives a version as much of its window as can change hands.
    fn take_window(&mut self, build: &Build, declared: &Declared, now: Timestamp) {
        let repeats = build.accepts(&declared.consumer, Risk::RepeatedEffects);
        // An acceptance is for the time that it was written for, and not for every later deploy.
        let known = self
            .get(&declared.consumer)
            .map(|it| it.declared.clone())
            .unwrap_or_default();
        let forced = if repeats {
            declared.window.without(&known)
        } else {
            Times::default()
        };
        let ahead = declared
            .window
            .and(&Times::since(handover(now)))
            .or(&forced);
        let mut taken = Times::default();
        for other in self
            .versions
            .iter_mut()
            .filter(|it| it.name == declared.name)
        {
            other.spent = other.spent.without(&forced);
            if !other.is(&declared.consumer) {
                other.holds =
                    other
                        .holds
                        .without(if other.used { &ahead } else { &declared.window });
            }
            taken = taken.or(&other.holds).or(&other.spent);
        }
        let entry = self.entry(declared);
        entry.holds = entry.holds.or(&declared.window.without(&taken));
        entry.declared = entry.declared.or(&declared.window);
    }

    pub(crate) fn learn(&mut self, fact: &Fact, now: Timestamp) {
        let (Fact::PassedOver(consumer, ..) | Fact::Used(consumer) | Fact::Missed(consumer)) = fact;
        let Some(entry) = self.get_mut(consumer) else {
            return;
        };
        match fact {
            Fact::PassedOver(_, entity_type, event_type) => {
                entry
                    .sources
                    .entry(entity_type.clone())
                    .or_default()
                    .pass_over(event_type);
            }
            Fact::Used(_) => entry.used = true,
            Fact::Missed(_) => drop(entry.unfilled.insert(ROWS.to_owned(), now)),
        }
    }
}

impl Entry {
    fn redeclare(&mut self, build: &Build, declared: &Declared, has_history: bool, now: Timestamp) {
        let consumer = &declared.consumer;
        let was_fed = self.state == VersionState::Live && self.from_queue == declared.from_queue;
        if has_history && !was_fed {
            self.unfilled.insert(ROWS.to_owned(), now);
        }
        for (name, slot) in &declared.indexes {
            if self.indexes.get(name) != Some(slot) {
                self.unfilled.insert(format!("{INDEX}{name}"), now);
            }
        }
        self.redeclare_timers(build, declared, now);
        for (entity_type, facts) in &mut self.sources {
            facts.folded.retain(|it| {
                declared.folds(entity_type, it)
                    || !build.accepts_ignoring(consumer, entity_type, it)
            });
            for event_type in declared.sources.get(entity_type).into_iter().flatten() {
                if build.accepts_missing(consumer, event_type) {
                    facts.forget_passing_over(event_type);
                }
            }
        }
        self.unfilled.retain(|what, _| {
            what.strip_prefix(INDEX)
                .is_none_or(|it| declared.indexes.contains_key(it))
        });
        for since in self.unfilled.values_mut().filter(|it| **it == PUT_ASIDE) {
            *since = now;
        }
        self.put_aside(declared);
        if build.accepts(consumer, Risk::LostAttributes) {
            self.erased
                .extend(self.fields.difference(&declared.fields).cloned());
            self.fields.clone_from(&declared.fields);
        }
        if build.accepts(consumer, Risk::ReusedRows) {
            self.layout = Some(declared.layout.clone());
        }
        if !declared.window.and(&Times::since(now)).is_empty()
            && !build.accepts(consumer, Risk::Removal)
        {
            self.waived = false;
        }
        (self.state, self.retired) = (VersionState::Live, None);
        (self.from_queue, self.indexes) = (declared.from_queue, declared.indexes.clone());
    }

    /// What waits for a backfill with the deployed build, and since when.
    pub(super) fn fillable(&self) -> impl Iterator<Item = (&String, Timestamp)> {
        let unfilled = self.unfilled.iter().map(|(what, since)| (what, *since));
        unfilled.filter(|(_, since)| *since != PUT_ASIDE)
    }

    pub(super) fn describe_fillable(&self) -> Vec<String> {
        let describe = |(what, _): (&String, _)| match what.split_once(' ') {
            Some((kind, name)) => format!("the {kind} {name:?} is not yet full"),
            None => "it may lack events from before it was deployed".to_owned(),
        };
        self.fillable().map(describe).collect()
    }

    /// A backfill with `declared`, which began at `started`, has been through every stream.
    pub(super) fn mark_filled(&mut self, declared: &Declared, started: Timestamp) {
        self.put_aside(declared);
        self.unfilled.retain(|_, since| *since > started);
    }

    /// No backfill with `declared` fills a source that it lacks, so that one waits for its return.
    fn put_aside(&mut self, declared: &Declared) {
        for (entity_type, facts) in &self.sources {
            let what = format!("{SOURCE}{entity_type}");
            let is_unfilled = self.unfilled.contains_key(ROWS) || self.unfilled.contains_key(&what);
            if facts.folded.is_empty() {
                self.unfilled.remove(&what);
            } else if is_unfilled && !declared.sources.contains_key(entity_type) {
                self.unfilled.insert(what, PUT_ASIDE);
            }
        }
    }

    /// Whether a `drop` has not ended, so that it may have checkpoints without their rows.
    fn is_half_dropped(&self) -> bool {
        self.is_emptying && self.layout.is_none()
    }

    /// Its rows are about to be deleted, and with them all that kept it from causing its effects again.
    pub(crate) fn mark_dropped(&mut self, now: Timestamp) {
        let holds = std::mem::take(&mut self.holds);
        if self.used {
            self.spent = self.spent.or(&holds);
        }
        (self.state, self.declared, self.used) = (VersionState::Dropped, Times::default(), false);
        self.retired.get_or_insert(now);
        self.unfilled.clear();
        self.timers.clear();
        // Adopted rows stay, and so must what is known of them.
        if self.layout.as_ref().is_none_or(|it| it.adopted.is_none()) {
            (self.layout, self.sources, self.fields, self.indexes) = Default::default();
        }
    }
}
