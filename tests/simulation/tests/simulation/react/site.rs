//! One deployment: its stores, its writers, and the instances that run.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use foldstream_lambda::{Backfill, Outbox};
use foldstream_log::{Event, EventLog, NewEvent, Read};
use foldstream_projection::{Engine, Feed, RowId};
use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, timeout_at};

use super::bills::{BILLS, BillEvent, Build, JOURNAL, Spec, application};
use super::check::{self, Deadline, Deadlines, SKEW};
use crate::log::Log;
use crate::views::Views;
use crate::workers::{invoke, some_time};
use crate::world::{Sabotage, World, gain, one_in};

/// The functions of one build, and its command line.
pub struct Instance {
    build: Build,
    projector: Engine,
    outbox: Outbox,
    pub backfill: [Backfill; 2],
    pub command: Engine,
}

pub struct Site {
    pub world: Arc<World>,
    pub views: Views,
    log: Arc<Log>,
    deadlines: Arc<Deadlines>,
    /// Whether effects are sent as soon as they are stored.
    drains: bool,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// The ids of the events that the stream has picked up, and those of them that wait.
    picked_up: Vec<String>,
    waiting: Vec<Event>,
    tokens: u32,
    /// Every build that has run, in order, and every version that was so much as tried.
    builds: Vec<Build>,
    specs: BTreeMap<u32, Spec>,
    running: Vec<Rc<Instance>>,
    story: Vec<String>,
}

impl Site {
    pub fn new(sabotage: Option<Sabotage>) -> Self {
        let (world, deadlines) = (Arc::new(World::new(sabotage)), Arc::<Deadlines>::default());
        let watched = (Arc::clone(&world), Arc::clone(&deadlines));
        Self {
            views: Views::new(
                &world,
                Box::new(move |key, _, after| check::write(&watched.0, &watched.1, key, after)),
            ),
            log: Arc::new(Log::new(&world)),
            world,
            deadlines,
            drains: !one_in(4),
            state: RefCell::default(),
        }
    }

    pub fn tell(&self, what: impl std::fmt::Display) {
        let line = format!("{:.3} {what}", self.world.now());
        self.state.borrow_mut().story.push(line);
    }

    pub fn story(&self) -> String {
        self.state.borrow().story.join("\n")
    }

    pub fn builds(&self) -> Vec<Build> {
        self.state.borrow().builds.clone()
    }

    pub fn specs(&self) -> Vec<Spec> {
        self.state.borrow().specs.values().cloned().collect()
    }

    pub fn instance(&self, build: &Build) -> Rc<Instance> {
        self.state
            .borrow_mut()
            .specs
            .extend(build.iter().map(|it| (it.version, it.clone())));
        let engine = || {
            let (clock, skew) = (
                Arc::clone(&self.world),
                SKEW * fastrand::i32(-100..=100) / 100,
            );
            let engine = Engine::builder(
                application(build, self.drains),
                self.log.clone(),
                Arc::new(self.views.clone()),
            );
            engine.clock(move || clock.now() + skew).build().unwrap()
        };
        Rc::new(Instance {
            build: build.clone(),
            projector: engine(),
            outbox: Outbox::from_parts(engine()),
            backfill: [engine(), engine()].map(Backfill::from_parts),
            command: engine(),
        })
    }

    pub fn start(&self, instance: Rc<Instance>) {
        self.tell(format_args!("running {:?}", instance.build));
        let mut state = self.state.borrow_mut();
        state.builds.push(instance.build.clone());
        state.running.push(instance);
    }

    pub fn end_old_instances(&self) {
        let running = &mut self.state.borrow_mut().running;
        running.drain(..running.len() - 1);
    }

    pub fn any_instance(&self) -> Rc<Instance> {
        Rc::clone(fastrand::choice(&self.state.borrow().running).unwrap())
    }

    fn stream(&self, id: &str) -> Vec<Event> {
        self.log
            .truth()
            .read_all(Read::new(id))
            .now_or_never()
            .unwrap()
            .unwrap()
    }

    fn events(&self) -> Vec<Event> {
        BILLS
            .into_iter()
            .chain([JOURNAL])
            .flat_map(|id| self.stream(id))
            .collect()
    }

    pub fn check_log(&self, is_over: bool) {
        check::log(&self.world, &self.deadlines, &self.events(), is_over);
    }

    /// Whether some timer waits for a time after this one.
    pub fn waits_beyond(&self, time: Timestamp) -> bool {
        self.deadlines
            .lock()
            .unwrap()
            .range(time..)
            .any(|(_, it)| it.cancelled.is_none())
    }

    /// Sets, moves or cancels a bill's time.
    pub fn append(&self) {
        let (bill, now) = (fastrand::choice(BILLS).unwrap(), self.world.now());
        self.state.borrow_mut().tokens += 1;
        let (token, mut deadlines) = (self.state.borrow().tokens, self.deadlines.lock().unwrap());
        for deadline in deadlines.values_mut().filter(|it| it.bill == bill) {
            deadline.cancelled.get_or_insert_with(Instant::now);
        }
        let mut event = BillEvent::Paid(token);
        if !one_in(3) {
            let ahead = fastrand::choice([-400_000..0, 0..1_000, 0..60_000, 0..600_000]).unwrap();
            let at = now
                + SignedDuration::from_millis(fastrand::i64(ahead))
                + SignedDuration::from_nanos(token.into());
            let (cancelled, firings, was_guessed) = Default::default();
            deadlines.insert(
                at,
                Deadline {
                    bill,

                    cancelled,
                    firings,
                    was_guessed,
                },
            );
            event = BillEvent::Set(at);
        }
        let head = self
            .stream(bill)
            .last()
            .map(|it| it.sequence)
            .unwrap_or_default();
        let mut stored = NewEvent::encode(&event)
            .unwrap()
            .at(bill, head.next(), "bill");
        stored.metadata = self.log.stamp();
        self.tell(format_args!("  {} is {event:?}", stored.id));
        if self.world.sabotage == Some(Sabotage::StaleHeads) {
            self.log
                .stale_heads
                .lock()
                .unwrap()
                .entry(bill.into())
                .or_insert(head);
        }
        self.log.write(&[stored]);
    }

    /// Any step may find its work done by another, so no progress is demanded here.
    pub async fn invoke<T>(&self, work: impl AsyncFnOnce(Instant) -> T) -> Option<T> {
        if self.world.sabotage == Some(Sabotage::Markers) {
            self.log.restore(&self.events());
        }
        let work = async |deadline| {
            gain();
            timeout_at(deadline, work(deadline)).await.ok()
        };
        invoke(&self.world, "an invocation", some_time(&self.world), work)
            .await
            .flatten()
    }

    /// Says how many events wait, those that reactions have appended among them.
    fn pick_up(&self) -> usize {
        let State {
            picked_up, waiting, ..
        } = &mut *self.state.borrow_mut();
        for event in self.events() {
            if !picked_up.contains(&event.id) {
                picked_up.push(event.id.clone());
                waiting.push(event);
            }
        }
        waiting.len()
    }

    pub async fn poll(&self, instance: &Instance) {
        let size = fastrand::usize(1..=6).min(self.pick_up());
        let batch: Vec<_> = {
            let waiting = &mut self.state.borrow_mut().waiting;
            fastrand::shuffle(waiting);
            waiting.drain(..size).collect()
        };
        if batch.is_empty() {
            return;
        }
        self.log.stale_heads.lock().unwrap().clear();
        let project = async |deadline| {
            instance
                .projector
                .project(Feed::Projector, batch.clone(), deadline)
                .await
        };
        let report = self.invoke(project).await;
        for (place, event) in batch.into_iter().enumerate() {
            if !report.as_ref().is_some_and(|it| it.is_done(place))
                || self.world.strikes(self.world.rates.repeat / 2.0)
            {
                self.state.borrow_mut().waiting.push(event);
            }
        }
    }

    pub async fn settle(&self, instance: &Instance) {
        for _ in 0..200 {
            if self.pick_up() == 0 {
                return;
            }
            self.poll(instance).await;
        }
        self.world
            .demand(false, "no wedge", || "events are never acknowledged".into());
    }

    pub async fn sweep(&self, instance: &Instance) {
        self.pick_up();
        let is_paid = |it: &Event| it.event_type == "Paid";
        let is_due = |bill: &Event| {
            let deadlines = self.deadlines.lock().unwrap();
            deadlines
                .range(..self.world.now())
                .any(|(_, it)| it.bill == bill.entity_id.as_str() && it.firings.is_empty())
        };
        let is_met = self
            .state
            .borrow()
            .waiting
            .iter()
            .any(|it| is_paid(it) && is_due(it));
        self.world
            .mark_if(is_met, "sweep met an undelivered cancellation");
        self.tell(format_args!(
            "sweep by {:?}",
            Vec::from_iter(instance.build.iter().map(|it| (it.version, it.timers)))
        ));
        self.invoke(async |deadline| drop(instance.outbox.handle("{}", deadline).await))
            .await;
    }

    pub async fn rebuild(&self) {
        let instance = self.any_instance();
        let version = fastrand::choice(&instance.build).unwrap().version;
        let row = RowId::new("bills", version, fastrand::choice(BILLS).unwrap());
        self.tell(format_args!("rebuild {row}"));
        let rebuild = async |deadline| {
            instance.command.check_build().await?;
            instance.command.rebuild(&row, deadline).await
        };
        self.invoke(rebuild).await;
    }
}
