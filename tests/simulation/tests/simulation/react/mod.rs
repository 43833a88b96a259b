//! The promise *react once*: timers are set, moved and cancelled, and processes append, under every
//! fault and a series of builds. At the end the operator deploys the timers, backfills as the plan
//! says, and every reaction must be in the log exactly once.

mod bills;
mod check;
mod site;

use std::time::Duration;

use foldstream_projection::{Deploy, Verdict};
use futures::future::join_all;
use futures::join;
use jiff::SignedDuration;
use tokio::time::sleep;

use self::bills::{Build, Spec};
use self::site::Site;
use crate::jobs;
use crate::world::{Marks, Sabotage, millis, one_in, simulate};

pub const MARKS: &[&str] = &[
    "cancellation raced a firing",
    "command rejected",
    "crash",
    "cut-over with timers waiting",
    "deploy refused",
    "fired after a cut-over",
    "held for a backfill",
    "held for a build",
    "held for a parked stream",
    "repeat met its marker",
    "rolled back",
    "sweep met an undelivered cancellation",
];

/// Longer than any stalled request, lease, backoff or reading of the catalog.
const REST: Duration = Duration::from_secs(200);

pub fn run(seed: u64, sabotage: Option<Sabotage>) -> Result<Marks, String> {
    simulate(seed, async {
        let site = Site::new(sabotage);
        site.storm().await;
        site.check_log(false);
        site.heal().await;
        site.world
            .verdict()
            .map_err(|violation| format!("{violation}\n{}", site.story()))
    })
}

impl Site {
    async fn storm(&self) {
        let first = self.instance(&vec![Spec::new(
            1,
            fastrand::choice([0, 1, 1, 2, 2]).unwrap(),
            None,
        )]);
        while !matches!(
            self.invoke(async |_| first.command.deploy(Deploy::Forward).await)
                .await,
            Some(Ok(_))
        ) {}
        self.start(first);
        for _ in 0..fastrand::usize(2..=7) {
            join!(self.traffic(), self.operate());
            sleep(millis(if one_in(2) { 200_000 } else { 10_000 })).await;
            if one_in(2) {
                self.end_old_instances();
            }
        }
    }

    async fn traffic(&self) {
        let pace = fastrand::choice([60, 1_000, 40_000]).unwrap();
        let write = async {
            for _ in 0..fastrand::usize(1..=5) {
                self.append();
                sleep(millis(pace)).await;
            }
        };
        let polls = (0..fastrand::u8(..3)).map(|_| async {
            for _ in 0..2 {
                sleep(millis(pace)).await;
                self.poll(&self.any_instance()).await;
            }
        });
        let sweeps = (0..fastrand::u8(..3)).map(|_| async {
            sleep(millis(pace * 2)).await;
            self.sweep(&self.any_instance()).await;
        });
        join!(write, join_all(polls), join_all(sweeps));
    }

    async fn operate(&self) {
        sleep(millis(1_000)).await;
        let builds = self.builds();
        let unused = self.specs().last().unwrap().version + 1;
        match fastrand::u8(..8) {
            0 => {
                self.deploy(fastrand::choice(&builds).unwrap(), Deploy::Rollback)
                    .await
            }
            1 => self.rebuild().await,
            2 => {}
            // A timer is added, and that deploy is rolled back.
            3 => {
                let (last, mut more) = (builds.last().unwrap(), builds.last().unwrap().clone());
                more.iter_mut().for_each(|it| it.timers = 2);
                self.deploy(&more, Deploy::Forward).await;
                self.traffic().await;
                self.deploy(last, Deploy::Rollback).await;
            }
            _ => {
                self.deploy(
                    &bills::change(builds.last().unwrap(), unused, self.world.now()),
                    Deploy::Forward,
                )
                .await
            }
        }
    }

    async fn deploy(&self, build: &Build, why: Deploy) {
        let instance = self.instance(build);
        let has_setup = !one_in(4);
        let plan = self.invoke(async |_| match has_setup {
            true => instance.command.deploy(why).await,
            false => instance.command.plan().await,
        });
        let plan = plan.await.and_then(Result::ok);
        let is_refused = plan
            .as_ref()
            .is_none_or(|it| it.refusals().next().is_some());
        self.tell(format_args!(
            "{why:?} {build:?}, with setup: {has_setup}, refused: {is_refused}"
        ));
        if has_setup && why == Deploy::Forward && is_refused {
            return self.world.mark_if(plan.is_some(), "deploy refused");
        }
        self.world.mark_if(why == Deploy::Rollback, "rolled back");
        let cut_over = build
            .last()
            .unwrap()
            .since
            .filter(|it| *it > self.world.now());
        self.world.mark_if(
            cut_over.is_some_and(|it| self.waits_beyond(it)),
            "cut-over with timers waiting",
        );
        self.start(instance.clone());
        if has_setup && !one_in(3) {
            self.end_old_instances();
            let differences = plan.iter().flat_map(|it| &it.differences);
            for difference in differences.filter(|it| it.verdict == Verdict::NeedsBackfill) {
                self.tell(format_args!("backfill {}", difference.projection));
                jobs::backfill(&self.world, &instance.backfill, &difference.projection).await;
            }
        }
    }

    /// Every version that has run, with the timers. The first asks for all time up to far ahead, and
    /// so for what the others have held, which stays theirs.
    fn last_build(&self, has_run: impl Fn(&Spec) -> bool) -> Build {
        let far = |steps: usize| {
            Some(self.world.now() + SignedDuration::from_hours(24 * (steps as i64 + 1)))
        };
        let mut build: Build = self.specs().into_iter().filter(has_run).collect();
        let last = build.len() - 1;
        for (place, spec) in build.iter_mut().enumerate() {
            (spec.since, spec.until) = (
                place.checked_sub(1).and_then(far),
                far(place).filter(|_| place < last),
            );
            spec.timers = 2;
        }
        build
    }

    async fn heal(&self) {
        self.world.set_calm(true);
        sleep(REST).await;
        let versions = self.any_instance().command.versions().await.unwrap();
        let has_run = |spec: &Spec| {
            versions
                .iter()
                .any(|it| it.projection.to_string() == format!("bills@{}", spec.version))
        };
        let instance = self.instance(&self.last_build(has_run));
        let plan = instance.command.deploy(Deploy::Forward).await.unwrap();
        self.world
            .demand(plan.refusals().next().is_none(), "safe change", || {
                format!("the last build is refused: {plan:?}")
            });
        self.start(instance.clone());
        // Past every time that was set.
        sleep(REST * 4).await;
        self.settle(&instance).await;
        // A backfill that has met a parked stream does not count, and the catalog asks for another.
        for _ in 0..2 {
            let versions = instance.command.versions().await.unwrap();
            for version in versions.iter().filter(|it| !it.unfilled.is_empty()) {
                self.tell(format_args!(
                    "backfill {}: {:?}",
                    version.projection, version.unfilled
                ));
                jobs::backfill(&self.world, &instance.backfill, &version.projection).await;
            }
        }
        // One sweep heals the notes, one fires, and one sends if nothing is sent at once.
        for _ in 0..3 {
            sleep(REST).await;
            self.sweep(&instance).await;
            self.settle(&instance).await;
        }
        self.check_log(true);
        let left = self
            .views
            .items()
            .into_values()
            .find(|it| it.contains_key("_due"));
        self.world
            .demand(left.is_none(), "no wedge", || format!("{left:?} is left"));
    }
}
