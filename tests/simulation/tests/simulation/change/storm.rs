//! Deploys, rollbacks, commands and a restore, under traffic and faults.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldstream_projection::{Consumer, Deploy, RowId, Verdict};
use futures::future::join_all;
use futures::join;
use tokio::time::sleep;

use super::builds::{self, Build, Spec};
use super::site::{Instance, ROWS, Site, ledger};
use crate::jobs;
use crate::world::{millis, one_in};

impl Site {
    pub async fn storm(&self) {
        let first = self.instance(&vec![Spec::first()]).unwrap();
        if !one_in(3) {
            self.invoke(async |_| first.command.deploy(Deploy::Forward).await)
                .await;
        }
        self.start(first);
        self.traffic().await;
        // Until some build has been heard of, there is nothing that a change could be told from.
        self.settle().await;
        for _ in 0..fastrand::usize(2..=9) {
            let restores = one_in(14) && !self.state.borrow().is_restored;
            if restores {
                self.restore().await;
            }
            join!(self.traffic(), self.operate());
            // Lost events mingle with the first new ones. One that comes much later is a stated limit.
            if restores {
                self.settle().await;
            }
            sleep(millis(if one_in(2) { 300_000 } else { 20_000 })).await;
            if one_in(2) {
                self.end_old_instances();
            }
        }
    }

    pub fn start(&self, instance: Rc<Instance>) {
        self.tell(format_args!("running {:?}", instance.build));
        let mut state = self.state.borrow_mut();
        state.builds.push(instance.build.clone());
        state.specs.extend(instance.build.clone());
        state.running.push(instance);
    }

    fn end_old_instances(&self) {
        let running = &mut self.state.borrow_mut().running;
        running.drain(..running.len() - 1);
    }

    async fn traffic(&self) {
        let pace = fastrand::choice([50, 1_000, 40_000]).unwrap();
        let write = async {
            for _ in 0..fastrand::usize(1..=4) {
                self.append();
                sleep(millis(pace)).await;
            }
        };
        let polls = (0..2).map(|_| async {
            for _ in 0..2 {
                sleep(millis(pace)).await;
                self.poll(&self.any_instance()).await;
            }
        });
        let sweep = async {
            sleep(millis(pace * 2)).await;
            if one_in(3) {
                self.sweep(&self.any_instance()).await;
            }
        };
        join!(write, join_all(polls), sweep);
    }

    /// Delivers all that is waiting, without faults.
    pub async fn settle(&self) {
        let was_calm = self.world.is_calm();
        self.world.set_calm(true);
        for _ in 0..200 {
            if !self.state.borrow().waiting.is_empty() {
                self.poll(&self.newest_instance()).await;
            }
        }
        let left = self.state.borrow().waiting.len();
        self.world.demand(left == 0, "no wedge", || {
            format!("{left} events are never acknowledged")
        });
        self.world.set_calm(was_calm);
    }

    async fn operate(&self) {
        sleep(millis(1_000)).await;
        let builds = self.state.borrow().builds.clone();
        let unused = self
            .state
            .borrow()
            .specs
            .iter()
            .map(|it| it.version + 1)
            .max()
            .unwrap();
        match fastrand::u8(..12) {
            0 | 1 => {
                self.deploy(fastrand::choice(&builds).unwrap(), Deploy::Rollback)
                    .await
            }
            2 | 3 => self.command().await,
            4 => self.drop_version(fastrand::u32(1..unused)).await,
            _ => {
                self.deploy(
                    &builds::change(builds.last().unwrap(), unused, self.world.now()),
                    Deploy::Forward,
                )
                .await
            }
        }
    }

    async fn deploy(&self, build: &Build, why: Deploy) {
        let Some(instance) = self.instance(build) else {
            return;
        };
        self.state.borrow_mut().specs.extend(build.clone());
        let has_setup = !one_in(if why == Deploy::Rollback { 2 } else { 4 });
        let plan = self.invoke(async |_| match has_setup {
            true => instance.command.deploy(why).await,
            false => instance.command.plan().await,
        });
        let plan = plan.await.and_then(Result::ok);
        let refusals = plan
            .as_ref()
            .map(|it| Vec::from_iter(it.refusals().map(|it| it.detail.clone())));
        self.tell(format_args!(
            "{why:?}, with setup: {has_setup}, refusals: {refusals:?}"
        ));
        if has_setup && why == Deploy::Forward && refusals.as_ref().is_none_or(|it| !it.is_empty())
        {
            self.tell(format_args!("not running {build:?}"));
            return self.world.mark_if(plan.is_some(), "deploy refused");
        }
        self.world.mark_if(
            refusals.is_some_and(|it| !it.is_empty()),
            "refused build ran",
        );
        self.world.mark_if(why == Deploy::Rollback, "rolled back");
        self.start(Rc::clone(&instance));
        if has_setup && fastrand::bool() {
            let differences = plan.iter().flat_map(|it| &it.differences);
            for difference in differences.filter(|it| it.verdict == Verdict::NeedsBackfill) {
                self.backfill(&instance, &difference.projection).await;
            }
        }
    }

    /// As `plan` says: when the deploy has ended.
    async fn backfill(&self, instance: &Instance, version: &Consumer) {
        self.end_old_instances();
        self.tell(format_args!("backfill {version}"));
        jobs::backfill(&self.world, &instance.backfill, version).await;
    }

    /// A backfill, a rebuild or a rewind, with the program of any build that is still about.
    async fn command(&self) {
        let instance = self.any_instance();
        let (engine, version) = (
            &instance.command,
            fastrand::choice(&instance.build).unwrap().version,
        );
        if !matches!(
            self.invoke(async |_| engine.check_build().await).await,
            Some(Ok(()))
        ) {
            return;
        }
        let command = fastrand::u8(..4);
        self.tell(format_args!(
            "command {command} on version {version} of {:?}",
            instance.build
        ));
        match command {
            0 => {
                let row = RowId::new("ledger", version, fastrand::choice(ROWS).unwrap());
                self.invoke(async |deadline| engine.rebuild(&row, deadline).await)
                    .await;
            }
            1 => drop(
                self.invoke(async |deadline| engine.rewind(&[], deadline).await)
                    .await,
            ),
            _ => self.backfill(&instance, &ledger(version)).await,
        }
    }

    /// As the manual says: once the deploy has ended, and no delivery from before it is left.
    async fn drop_version(&self, version: u32) {
        let instance = self.newest_instance();
        self.end_old_instances();
        self.state.borrow_mut().dropped.push(version);
        sleep(Duration::from_secs(300)).await;
        self.settle().await;
        let dropped = self
            .invoke(async |_| {
                instance
                    .command
                    .drop_version(&ledger(version), &|_| ())
                    .await
            })
            .await;
        self.tell(format_args!("drop {version}: {dropped:?}"));
        self.world
            .mark_if(matches!(dropped, Some(Ok(_))), "dropped");
    }

    /// The writers have stopped. At times lost events are still delivered, as from a queue.
    async fn restore(&self) {
        if fastrand::bool() {
            self.settle().await;
        }
        self.has_strays
            .store(!self.state.borrow().waiting.is_empty(), Relaxed);
        sleep(Duration::from_secs(120)).await;
        let mut state = self.state.borrow_mut();
        let kept = fastrand::usize(..=state.events.len());
        state.events.truncate(kept);
        self.log.restore(&state.events);
        state.is_restored = true;
        drop(state);
        self.tell(format_args!("restored to token {kept}"));
    }
}
