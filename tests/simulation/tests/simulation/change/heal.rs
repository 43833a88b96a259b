//! The operator's last deploy, the steps that the product names, and what must then be so.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Mutex;
use std::time::Duration;

use foldstream_log::Event;
use foldstream_projection::store::AttributeValue;
use foldstream_projection::{
    Deploy, Note, Notice, Placement, Verdict, Verification, Version, VersionState,
};
use futures::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep};

use super::builds::{Build, OPENED, Seen, Spec, entry};
use super::site::{Instance, ROWS, Site, ledger};
use crate::jobs;

/// Longer than any stalled request, lease, backoff or reading of the catalog.
const REST: Duration = Duration::from_secs(200);

impl Site {
    fn demand(&self, holds: bool, fault: impl FnOnce() -> String) {
        self.world.demand(holds, "safe change", fault);
    }

    pub async fn heal(&self) {
        self.world.set_calm(true);
        sleep(REST).await;
        self.check_deployed_indexes().await;
        let Some(instance) = self.last_build().await else {
            return self.demand(false, || "no build is accepted".into());
        };
        let plan = instance.command.deploy(Deploy::Forward).await.unwrap();
        self.start(Rc::clone(&instance));
        let unfilled = plan
            .differences
            .iter()
            .filter(|it| it.verdict == Verdict::NeedsBackfill);
        sleep(REST).await;
        self.settle().await;
        for difference in unfilled {
            self.world.mark("backfill called for");
            self.tell(difference);
            jobs::backfill(&self.world, &instance.backfill, &difference.projection).await;
        }
        self.check_nothing_is_missed(&instance).await;
        if self.state.borrow().is_restored {
            let rewound = instance
                .command
                .rewind(&["a0", "a1", "c0"].map(Into::into), Instant::now() + REST)
                .await;
            self.tell(format_args!("rewound: {rewound:?}"));
            // A backfill that met a stream which had gone back is not yet through.
            for version in instance
                .command
                .versions()
                .await
                .unwrap()
                .iter()
                .filter(|it| !it.unfilled.is_empty())
            {
                jobs::backfill(&self.world, &instance.backfill, &version.projection).await;
            }
        }
        for _ in 0..2 {
            sleep(REST).await;
            self.sweep(&instance).await;
        }
        // A version that was never let in, or is dropped, owes nothing.
        for note in notes(&instance).await {
            self.demand(!instance.command.runs(&note.consumer), || {
                format!("{note:?} does not heal")
            });
        }
        for spec in &instance.build {
            self.check_rows(spec, &flagged(&instance, spec).await);
            self.check_index(spec);
        }
        self.check_effects(&instance.build, &instance.command.versions().await.unwrap());
    }

    /// A build that `plan` accepts, with every version that is not dropped and all that any had.
    async fn last_build(&self) -> Option<Rc<Instance>> {
        let versions = self.newest_instance().command.versions().await.unwrap();
        let has_rows = |spec: &&Spec| {
            versions.iter().any(|it| {
                it.projection == ledger(spec.version) && it.state != VersionState::Dropped
            })
        };
        let specs = self.state.borrow().specs.clone();
        let mut widest = BTreeMap::<u32, Spec>::new();
        for spec in specs.iter().filter(has_rows) {
            let wide = widest.entry(spec.version).or_insert(spec.clone());
            (
                wide.has_refunds,
                wide.has_cards,
                wide.is_wide,
                wide.has_index,
            ) = (true, true, true, spec.has_index);
        }
        let far = |steps: usize| {
            Some(self.world.now() + SignedDuration::from_hours(24 * (steps as i64 + 1)))
        };
        // One version's window has to cover all time that is held. The others wait far ahead.
        let mut anchors: Vec<_> = specs
            .iter()
            .filter(has_rows)
            .map(|it| (it.since, it.version))
            .collect();
        anchors.sort();
        anchors.dedup();
        for (since, anchor) in anchors {
            let mut build = Build::from_iter(widest.values().cloned());
            build.sort_by_key(|it| it.version != anchor);
            let last = build.len() - 1;
            for (place, spec) in build.iter_mut().enumerate() {
                spec.since = place.checked_sub(1).map_or(since, far);
                spec.until = far(place).filter(|_| place < last);
            }
            for _ in 0..2 {
                let instance = self.instance(&build)?;
                let plan = instance.command.plan().await.unwrap();
                if plan.refusals().next().is_none() {
                    return Some(instance);
                }
                for refusal in plan.refusals() {
                    self.tell(refusal);
                    let spec = build
                        .iter_mut()
                        .find(|it| ledger(it.version) == refusal.projection);
                    spec.into_iter().for_each(|it| {
                        it.has_refunds &= !refusal.detail.contains("has passed over")
                    });
                }
            }
        }
        None
    }

    fn seen(&self, spec: &Spec, row: &str) -> Seen {
        let item = self.views.items().remove(&spec.row_key(row));
        let seen = item.and_then(|mut it| it.remove("seen"));
        seen.map(|it| serde_dynamo::from_attribute_value(it).unwrap())
            .unwrap_or_default()
    }

    fn events(&self) -> Vec<Event> {
        self.state.borrow().events.clone()
    }

    /// Before anyone looks for a restore: each event is folded, or its stream has a note.
    async fn check_nothing_is_missed(&self, instance: &Instance) {
        let notes = notes(instance).await;
        for spec in &instance.build {
            let rows = BTreeMap::from(ROWS.map(|row| (row, self.seen(spec, row))));
            for event in self.events().iter().filter(|it| spec.folds(it)) {
                let (stream, entry) = (&event.entity_id, entry(event));
                let is_folded = rows[entry.row.as_str()]
                    .get(stream.as_str())
                    .is_some_and(|it| it.contains(&entry.token));
                let is_noted = notes
                    .iter()
                    .any(|it| it.consumer == ledger(spec.version) && it.stream == *stream);
                self.demand(is_folded || is_noted, || {
                    format!(
                        "version {} missed token {} in silence",
                        spec.version, entry.token
                    )
                });
            }
        }
    }

    fn check_rows(&self, spec: &Spec, flagged: &[String]) {
        let events = self.events();
        for row in ROWS {
            let mut expected = Seen::new();
            for event in events
                .iter()
                .filter(|it| spec.folds(it) && entry(it).row == row)
            {
                expected
                    .entry(event.entity_id.to_string())
                    .or_default()
                    .push(entry(event).token);
            }
            let mut found = self.seen(spec, row);
            // A row may keep what a lost event gave it only if `rewind` or `verify` has said so.
            if spec.placement == Placement::PerStream || flagged.iter().any(|it| it == row) {
                found.values_mut().for_each(|it| {
                    it.retain(|token| events.iter().any(|it| entry(it).token == *token))
                });
                found.retain(|_, it| !it.is_empty());
            }
            // Nor can a rewind take out a new event that came before the restore was noticed.
            if spec.placement == Placement::PerStream && self.state.borrow().is_restored {
                for tokens in found.values_mut() {
                    tokens.sort();
                    tokens.dedup();
                }
            }
            self.demand(found == expected, || {
                format!(
                    "row {row} of version {} is {found:?}, not {expected:?}",
                    spec.version
                )
            });
        }
    }

    fn check_index(&self, spec: &Spec) {
        for row in ROWS.into_iter().filter(|_| spec.has_index) {
            let tokens: Vec<_> = self.seen(spec, row).into_values().flatten().collect();
            // A backfill finds rows through the log. One that holds only events which a restore has
            // lost waits for a rewind, and no reader misses it in the index.
            let is_stray = self
                .events()
                .iter()
                .all(|it| !tokens.contains(&entry(it).token));
            let count = tokens.len();
            let key = self
                .views
                .items()
                .remove(&spec.row_key(row))
                .and_then(|mut it| it.remove("_index1sk"));
            self.demand(
                count == 0
                    || (is_stray && key.is_none())
                    || key == Some(AttributeValue::S(format!("#{count}"))),
                || {
                    format!(
                        "the index of version {} has {row} at {key:?}, not {count}",
                        spec.version
                    )
                },
            );
        }
    }

    /// An index of the deployed build is right, unless the catalog says that it is not yet full.
    async fn check_deployed_indexes(&self) {
        let builds = self.state.borrow().builds.clone();
        for build in builds
            .iter()
            .filter(|it| it.iter().any(|spec| spec.has_index))
        {
            let plan = self.instance(build).unwrap().command.plan().await.unwrap();
            let is_full = |spec: &&Spec| {
                plan.differences
                    .iter()
                    .all(|it| it.projection != ledger(spec.version))
            };
            build
                .iter()
                .filter(|_| plan.is_deployed)
                .filter(is_full)
                .for_each(|spec| self.check_index(spec));
        }
    }

    /// That none came twice was checked as they arrived.
    fn check_effects(&self, build: &Build, versions: &[Version]) {
        let effects = self.effects.lock().unwrap();
        let declared = self.state.borrow().builds.concat();
        for event in self.events() {
            let (token, time) = (entry(&event).token, event.time().unwrap());
            let holder = build.iter().find(|spec| {
                versions
                    .iter()
                    .any(|it| it.projection == ledger(spec.version) && covers(it, time))
            });
            let is_owed = event.event_type == OPENED
                || holder.is_some_and(|it| {
                    it.folds(&event) && !self.state.borrow().dropped.contains(&it.version)
                });
            let cause = effects.get(&token).map(|(_, version)| *version);
            self.demand(cause.is_some() || !is_owed, || {
                format!("token {token} caused no effect; the catalog has {versions:?}")
            });
            let was_to_end = |it: &Spec| {
                Some(it.version) == cause && it.until.is_some_and(|until| until <= time)
            };
            self.world
                .mark_if(declared.iter().any(was_to_end), "cut-over moved");
        }
    }
}

fn covers(version: &Version, time: Timestamp) -> bool {
    version.windows.iter().any(|it| it.covers(time))
}

/// The rows that `verify` names.
async fn flagged(instance: &Instance, spec: &Spec) -> Vec<String> {
    let rows = Mutex::new(Vec::new());
    let keep = |notice| {
        if let Notice::Found(finding) = notice {
            rows.lock().unwrap().extend(finding.row);
        }
    };
    instance
        .command
        .verify(&ledger(spec.version), Verification::default(), &keep)
        .await
        .unwrap();
    rows.into_inner().unwrap()
}

async fn notes(instance: &Instance) -> Vec<Note> {
    instance.command.notes().try_collect().await.unwrap()
}
