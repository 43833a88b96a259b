//! Comparing a build with the catalog. Pure.

use std::collections::BTreeSet;
use std::fmt;

use jiff::Timestamp;

use super::build::{Acceptance, Build, Declared};
use super::record::handover;
use super::{Risk, Times};
use crate::Consumer;
use crate::format::catalog::{Catalog, Entry, Lineage, VersionState};
use crate::reason::Brief;

/// What a difference means for a deploy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Verdict {
    /// Nothing is lost or repeated.
    Safe,
    /// The rows are whole only after a backfill.
    NeedsBackfill,
    /// Something would be lost or repeated. `setup` fails, and the engine parks what it concerns.
    Refused,
}

/// One way in which a build differs from what is deployed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The version that it concerns.
    pub projection: Consumer,
    /// What it means.
    pub verdict: Verdict,
    /// What differs, and what comes of it.
    pub detail: String,
    /// What to do: alternatives, each with the code to write or the command to run.
    pub remedies: Vec<String>,
    /// An engine can keep every promise in spite of this refusal, if the build is deployed anyway.
    pub(crate) is_bearable: bool,
}

/// How a build differs from what is deployed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// Whether the build is the deployed one. It is then never refused.
    pub is_deployed: bool,
    /// Whether it was deployed earlier, and another has been since.
    pub is_rollback: bool,
    /// The gravest first.
    pub differences: Vec<Difference>,
}

impl Plan {
    /// The differences that stand in the way of a deploy.
    pub fn refusals(&self) -> impl Iterator<Item = &Difference> {
        self.differences
            .iter()
            .filter(|it| it.verdict == Verdict::Refused)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Safe => "safe",
            Self::NeedsBackfill => "needs a backfill",
            Self::Refused => "refused",
        })
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.projection, self.detail)?;
        match self.remedies.is_empty() {
            true => Ok(()),
            false => write!(f, "; {}", self.remedies.join("; or ")),
        }
    }
}

impl Difference {
    fn remedy(&mut self, text: impl Into<String>) -> &mut Self {
        self.remedies.push(text.into());
        self
    }

    fn or_accept(&mut self, purpose: &str, risk: impl fmt::Debug) -> &mut Self {
        let line = Acceptance(&self.projection, risk);
        self.remedy(format!("{purpose}, add `{line}` to the application"))
    }
}

/// `others` is the catalog without `lineage`, which is the build's own.
pub(crate) fn compare(others: &Catalog, lineage: &Lineage, build: &Build, now: Timestamp) -> Plan {
    let mut comparison = Comparison {
        lineage,
        build,
        now,
        differences: Vec::new(),
    };
    comparison.stranger(others);
    let mut disputed = Vec::new();
    for (place, declared) in build.versions.iter().enumerate() {
        comparison.rows(declared, &build.versions[..place]);
        if let Some(entry) = lineage
            .get(&declared.consumer)
            .filter(|it| it.layout.is_some())
        {
            comparison.types(declared, entry);
            comparison.shape(declared, entry);
        }
        comparison.timers(declared);
        comparison.filling(declared);
        if comparison.window(declared) {
            disputed.push(declared);
        }
    }
    for entry in &lineage.versions {
        comparison.removal(entry, &disputed);
    }
    let (is_deployed, mut differences) = (lineage.is_current(build), comparison.differences);
    for difference in differences
        .iter_mut()
        .filter(|it| is_deployed && it.verdict == Verdict::Refused)
    {
        difference.verdict = Verdict::Safe;
    }
    differences.sort_by_key(|it| std::cmp::Reverse(it.verdict));
    Plan {
        is_deployed,
        is_rollback: !is_deployed && lineage.has_seen(build),
        differences,
    }
}

/// A version of another application, if the build seems to have come to the wrong table.
pub(crate) fn stranger<'a>(
    others: &'a Catalog,
    lineage: &Lineage,
    build: &Build,
) -> Option<&'a Entry> {
    let is_stranger =
        lineage.versions.is_empty() && build.shared_as.is_none() && !build.accepts_all;
    let entries = others.applications.iter().flat_map(|it| &it.versions);
    let live = entries.filter(|it| is_stranger && it.state == VersionState::Live);
    live.max_by_key(|it| !it.holds.is_empty())
}

struct Comparison<'a> {
    lineage: &'a Lineage,
    build: &'a Build,
    now: Timestamp,
    differences: Vec<Difference>,
}

impl Comparison<'_> {
    fn say(
        &mut self,
        projection: &Consumer,
        verdict: Verdict,
        detail: impl Into<String>,
    ) -> &mut Difference {
        let (projection, detail) = (projection.clone(), detail.into());
        self.differences.push(Difference {
            projection,
            verdict,
            detail,
            remedies: Vec::new(),
            is_bearable: false,
        });
        let last = self.differences.len() - 1;
        &mut self.differences[last]
    }

    /// For what only parks streams. Going back to an earlier build must stay possible in an emergency.
    fn unless_rollback(&self) -> Verdict {
        match self.lineage.has_seen(self.build) {
            true => Verdict::Safe,
            false => Verdict::Refused,
        }
    }

    /// A time for a cut-over that leaves room to build and deploy: a full hour, at least one ahead.
    fn cut_over(&self) -> Timestamp {
        Timestamp::from_second((self.now.as_second() / 3_600 + 2) * 3_600).unwrap_or(self.now)
    }

    fn stranger(&mut self, others: &Catalog) {
        if let Some(entry) = stranger(others, self.lineage, self.build) {
            let is_bearable = entry.holds.is_empty();
            let detail =
                "it is deployed here, and this build has none of that application's projections";
            self.say(&entry.consumer(), Verdict::Refused, detail)
                .remedy("check that this is the right program and the right stack")
                .or_accept("to replace that application", Risk::Removal)
                .remedy("to run beside it, add `.share_views_table(\"NAME\")`")
                .is_bearable = is_bearable;
        }
    }

    fn rows(&mut self, declared: &Declared, earlier: &[Declared]) {
        let (consumer, lineage) = (&declared.consumer, self.lineage);
        if lineage.is_half_dropped(consumer) {
            let detail = "its `drop` has not ended, so only a part of what it stored is left";
            self.say(consumer, Verdict::Refused, detail.to_owned())
                .remedy(
                    "deploy a build without it, discard its parked streams, and run `drop` again",
                );
            return;
        }
        let layout = lineage.get(consumer).and_then(|it| it.layout.as_ref());
        let twin = earlier
            .iter()
            .filter(|it| it.name == declared.name)
            .find(|it| it.layout.adopted.is_some() && it.layout.adopted == declared.layout.adopted);
        let twin = twin
            .filter(|_| layout.is_none())
            .map(|it| it.consumer.clone());
        let (detail, remedy) = match lineage.rival_for_rows(declared, self.build).map(Entry::consumer).or(twin) {
            Some(rival) => (
                format!("it adopts the rows that {rival} keeps, so each would take the other's work for its own"),
                "give it rows of its own: other keys, another table, or no `.adopt(..)`",
            ),
            None if layout.is_some_and(|it| *it != declared.layout) => (
                "its placement or its adopted rows have changed, so it would not find its checkpoints".to_owned(),
                "make the change in a new version",
            ),
            None => return,
        };
        match self.build.accepts(consumer, Risk::ReusedRows) {
            true => drop(self.say(consumer, Verdict::Safe, format!("{detail} (accepted)"))),
            false => drop(
                self.say(consumer, Verdict::Refused, detail)
                    .remedy(remedy)
                    .or_accept("if the rows are right for it", Risk::ReusedRows),
            ),
        }
    }

    fn types(&mut self, declared: &Declared, entry: &Entry) {
        let (consumer, build) = (&declared.consumer, self.build);
        for (entity_type, event_type) in declared.types() {
            let Some(facts) = entry.sources.get(entity_type) else {
                continue;
            };
            let name = Brief(event_type);
            let rebuild = format!("`rebuild` the rows that `verify {consumer}` names");
            if facts.has_passed_over(event_type) {
                let detail = format!(
                    "it now folds {name:?}, and its rows lack the ones that it has passed over"
                );
                match build.accepts_missing(consumer, event_type) {
                    true => self
                        .say(consumer, Verdict::Safe, format!("{detail} (accepted)"))
                        .remedy(format!("after the deploy, {rebuild}")),
                    false => self
                        .say(consumer, Verdict::Refused, detail)
                        .remedy("fold them in a new version")
                        .or_accept(
                            &format!("to go on without their effects, and then {rebuild}"),
                            format_args!("MissedEvents({event_type:?})"),
                        ),
                };
            } else if !facts.folded.is_empty() && !facts.folded.contains(event_type) {
                self.say(consumer, Verdict::Safe, format!("it now folds {name:?}"));
            }
        }
        for (entity_type, facts) in &entry.sources {
            let is_lacking = |it: &&String| !declared.folds(entity_type, it);
            let mut lacking: Vec<_> = facts.folded.iter().filter(is_lacking).collect();
            let is_accepted = lacking
                .iter()
                .all(|it| build.accepts_ignoring(consumer, entity_type, it));
            if !lacking.is_empty() && !declared.sources.contains_key(entity_type) {
                lacking = vec![entity_type];
            }
            for name in lacking {
                let detail = format!("it no longer folds {:?}", Brief(name));
                if is_accepted || build.accepts_ignoring(consumer, entity_type, name) {
                    self.say(consumer, Verdict::Safe, format!("{detail} (accepted)"));
                    continue;
                }
                self.say(
                    consumer,
                    self.unless_rollback(),
                    format!("{detail}, so such events park their streams"),
                )
                .remedy("deploy a build that folds them")
                .or_accept(
                    "to pass over them for good",
                    format_args!("IgnoredEvents({name:?})"),
                );
            }
        }
    }

    fn shape(&mut self, declared: &Declared, entry: &Entry) {
        let consumer = &declared.consumer;
        let added: Vec<_> = declared.fields.difference(&entry.fields).collect();
        if !added.is_empty() && !entry.fields.is_empty() {
            let detail = format!(
                "its row gains {added:?}, which stored rows lack; each needs a #[serde(default)]"
            );
            self.say(consumer, Verdict::Safe, detail)
                .remedy("if earlier events should have filled them, use a new version");
        }
        // A row type that does not tell its fields may have them all.
        let removed: Vec<_> = entry.fields.difference(&declared.fields).collect();
        if !removed.is_empty() && !declared.fields.is_empty() {
            let detail = format!("its row loses {removed:?}");
            match self.build.accepts(consumer, Risk::LostAttributes) {
                true => self.say(consumer, Verdict::Safe, format!("{detail} (accepted)")),
                false => self
                    .say(
                        consumer,
                        self.unless_rollback(),
                        format!("{detail}, so the rows that hold them park their streams"),
                    )
                    .remedy("keep the fields, or use a new version")
                    .or_accept("to erase them", Risk::LostAttributes),
            };
        }
        for name in entry
            .indexes
            .keys()
            .filter(|it| !declared.indexes.contains_key(*it))
        {
            self.say(
                consumer,
                Verdict::Safe,
                format!("it loses the index {name:?}"),
            );
        }
    }

    /// Looks for timers that rows wait for in the version's time, and that it lacks.
    fn timers(&mut self, declared: &Declared) {
        let (consumer, ahead) = (
            &declared.consumer,
            declared.window.and(&Times::since(self.now)),
        );
        let earlier = self.lineage.named(&declared.name);
        let earlier = earlier.filter(|it| it.is(consumer) || !it.holds.and(&ahead).is_empty());
        let names = earlier.flat_map(Entry::deployed_timers);
        for name in BTreeSet::from_iter(names.filter(|it| !declared.timers.contains(*it))) {
            let detail =
                format!("it lacks the timer {name:?}, so those that rows wait for would not fire");
            match self.build.accepts_losing(consumer, name) {
                true => self.say(consumer, Verdict::Safe, format!("{detail} (accepted)")),
                false => self
                    .say(consumer, self.unless_rollback(), detail)
                    .remedy("keep the timer under that name")
                    .or_accept("to give them up", format_args!("LostTimers({name:?})")),
            };
        }
    }

    /// Goes by what deploying the build would leave unfilled.
    fn filling(&mut self, declared: &Declared) {
        let consumer = &declared.consumer;
        let mut after = self.lineage.clone();
        after.deploy(self.build, true, self.now);
        let Some(entry) = after.get(consumer) else {
            return;
        };
        let details = match self.lineage.get(consumer) {
            None => vec!["it is new, and lacks any events that the log has already".to_owned()],
            Some(_) => entry.describe_fillable(),
        };
        for detail in details {
            self.say(consumer, Verdict::NeedsBackfill, detail)
                .remedy(format!(
                    "when the deploy has ended, run `backfill {consumer}`"
                ));
        }
    }

    /// Says whether the version asks for time in which effects were caused.
    fn window(&mut self, declared: &Declared) -> bool {
        let (consumer, lineage, build) = (&declared.consumer, self.lineage, self.build);
        let known = lineage
            .get(consumer)
            .map(|it| it.declared.clone())
            .unwrap_or_default();
        let (new, mut is_disputed) = (declared.window.without(&known), false);
        for other in lineage.named(&declared.name) {
            let holds = Some(other)
                .filter(|it| it.used && !it.is(consumer))
                .map(|it| it.holds.clone())
                .unwrap_or_default();
            let (caused, holder) = (
                holds.and(&Times::until(self.now)).or(&other.spent),
                other.consumer(),
            );
            let repeated = new.and(&caused);
            if repeated.is_empty() {
                let moved = declared.window.and(&holds).and(&Times::since(self.now));
                let start = moved.windows().first().and_then(|it| it.start());
                if let Some(start) = start.filter(|_| !lineage.is_current(build)) {
                    let start = start.max(handover(self.now));
                    self.say(
                        consumer,
                        Verdict::Safe,
                        format!("it takes over the effects from {holder} at {start}"),
                    );
                }
                continue;
            }
            is_disputed = true;
            let dropped = if other.spent.is_empty() {
                ""
            } else {
                ", before it was dropped"
            };
            let detail = format!(
                "its window covers {repeated}, whose effects {holder} has caused{dropped}; they would go again"
            );
            if build.accepts(consumer, Risk::RepeatedEffects) {
                self.say(consumer, Verdict::Safe, format!("{detail} (accepted)"));
                continue;
            }
            let remedy = match holds.or(&other.spent).end().filter(|end| *end <= self.now) {
                _ if other.is(consumer) => {
                    format!("leave {consumer} out, and give the code a version that has never run")
                }
                Some(end) => format!("give it `EffectWindow::since(\"{end}\".parse().unwrap())`"),
                None => format!(
                    "keep {holder} with `EffectWindow::until(\"{0}\".parse().unwrap())`, and give {consumer} `EffectWindow::since(\"{0}\".parse().unwrap())`",
                    self.cut_over()
                ),
            };
            // A holder that is still there simply goes on until the time can change hands.
            let is_bearable =
                other.spent.is_empty() && build.get(other).is_some_and(|it| it.has_effects);
            self.say(consumer, Verdict::Refused, detail)
                .remedy(remedy)
                .or_accept("to send them again", Risk::RepeatedEffects)
                .is_bearable = is_bearable;
        }
        is_disputed
    }

    fn removal(&mut self, entry: &Entry, disputed: &[&Declared]) {
        let (consumer, declared) = (entry.consumer(), self.build.get(entry));
        let mut covered = self.build.windows(&entry.name);
        // Without its code, nothing can cause its effects until the time has changed hands.
        if entry.used && !declared.is_some_and(|it| it.has_effects) {
            covered = covered.and(&Times::since(handover(self.now)));
        }
        let claimed = disputed
            .iter()
            .filter(|it| it.name == entry.name)
            .map(|it| it.window.clone());
        let owed = entry
            .holds
            .and(&Times::since(self.now))
            .without(&covered)
            .without(&claimed.collect());
        let change = if declared.is_some() {
            "its window is narrowed"
        } else {
            "it is taken out"
        };
        if owed.is_empty() || entry.waived {
            if declared.is_none() && entry.state == VersionState::Live {
                let detail = format!("{change}; its rows are no longer kept up");
                self.say(&consumer, Verdict::Safe, detail)
                    .remedy(format!("when nothing reads them, run `drop {consumer}`"));
            }
            return;
        }
        let detail = format!("{change}, and nothing would cause its effects for {owed}");
        if self.build.accepts(&consumer, Risk::Removal) {
            self.say(&consumer, Verdict::Safe, format!("{detail} (accepted)"));
            return;
        }
        let has_successor = !covered.and(&Times::since(self.now)).is_empty();
        let remedy = match owed.end().filter(|_| has_successor) {
            Some(end) => format!(
                "keep it with `EffectWindow::until(\"{end}\".parse().unwrap())`, and take it out after that time"
            ),
            None => {
                "keep it as it was until a new version of the same name has taken over".to_owned()
            }
        };
        self.say(&consumer, Verdict::Refused, detail)
            .remedy(remedy)
            .or_accept("to give those effects up", Risk::Removal);
    }
}
