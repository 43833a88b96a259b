//! One deployment: its stores, its writers, the instances that run, and the effects that arrived.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_lambda::{Backfill, Outbox, Projector};
use foldstream_log::{Event, Metadata, NewEvent, Sequence};
use foldstream_messaging::{Message, Outcome, Profile, Sink};
use foldstream_projection::store::{Item, Key};
use foldstream_projection::{
    Answer, Application, Consumer, Destination, Effect, Engine, Feed, RetryPolicy, Settings,
};
use jiff::SignedDuration;
use tokio::time::Instant;

use super::builds::{Build, Entry, OPENED, REFUNDED, SWIPED, Spec};
use crate::check::{kind, number, partition, text};
use crate::log::Log;
use crate::payload;
use crate::views::Views;
use crate::workers::{invoke, some_time};
use crate::world::{Sabotage, World, gain, one_in};

pub const ROWS: [&str; 2] = ["r0", "r1"];

/// The functions of one build, and its command line.
pub struct Instance {
    pub build: Build,
    projector: Projector,
    outbox: Outbox,
    pub backfill: [Backfill; 2],
    pub command: Engine,
}

pub struct Site {
    pub world: Arc<World>,
    pub log: Arc<Log>,
    pub views: Views,
    /// By token: the id of its effect, and the version that caused it.
    pub effects: Arc<Mutex<BTreeMap<u32, (String, u32)>>>,
    /// Events that a restore lost were delivered after it. An effect may then come again with another id.
    pub has_strays: Arc<AtomicBool>,
    pub state: RefCell<State>,
}

#[derive(Default)]
pub struct State {
    /// What the log has now.
    pub events: Vec<Event>,
    pub waiting: Vec<Event>,
    pub tokens: u32,
    /// Every build that has run, in order. The last is the deployed one.
    pub builds: Vec<Build>,
    /// The versions of those builds, and of all that were only tried.
    pub specs: Vec<Spec>,
    pub running: Vec<Rc<Instance>>,
    pub is_restored: bool,
    /// The versions that may have been dropped.
    pub dropped: Vec<u32>,
    story: Vec<String>,
}

/// No event here is broken, so nothing may go there.
struct DeadLetters(Arc<World>, Profile);

#[async_trait::async_trait]
impl Sink for DeadLetters {
    fn profile(&self) -> &Profile {
        &self.1
    }

    async fn send(&self, batch: &[&Message]) -> Vec<Outcome> {
        self.0.demand(false, "safe change", || {
            "a sound event became a dead letter".into()
        });
        vec![Outcome::Sent; batch.len()]
    }
}

pub fn ledger(version: u32) -> Consumer {
    Consumer::Projection {
        name: "ledger".into(),
        version,
    }
}

fn watch(world: &World, key: &Key, before: Option<&Item>, after: Option<&Item>) {
    gain();
    let Some(item) = after else { return };
    if kind(key) == "note" {
        for (words, mark) in [
            ("does not know", "parked for a field"),
            ("gone back", "parked for a restore"),
            ("folds event type", "parked for a type"),
            ("belong to", "parked for a window"),
            ("owes the event's", "parked for an absent version"),
            ("keeps the index", "parked for an index"),
            ("adopts the rows", "parked for shared rows"),
        ] {
            world.mark_if(text(item, "_reason").contains(words), mark);
        }
    }
    let is_empty = !item.contains_key("seen");
    world.demand(
        number(before, "extra") != Some(1) || number(after, "extra") == Some(1) || is_empty,
        "safe change",
        || format!("{} lost a field", partition(key)),
    );
}

impl Site {
    pub fn new(sabotage: Option<Sabotage>) -> Self {
        let world = Arc::new(World::new(sabotage));
        let watcher = Arc::clone(&world);
        Self {
            log: Arc::new(Log::new(&world)),
            views: Views::new(
                &world,
                Box::new(move |key, before, after| watch(&watcher, key, before, after)),
            ),
            world,
            effects: Arc::default(),
            has_strays: Arc::default(),
            state: RefCell::default(),
        }
    }

    pub fn tell(&self, what: impl std::fmt::Display) {
        let line = format!("{:.0} {what}", self.world.now());
        self.state.borrow_mut().story.push(line);
    }

    pub fn story(&self) -> String {
        self.state.borrow().story.join("\n")
    }

    fn destination(&self) -> Destination {
        let (world, effects) = (Arc::clone(&self.world), Arc::clone(&self.effects));
        let has_strays = Arc::clone(&self.has_strays);
        Destination::handler(4, move |effect: Effect| {
            let (token, arrived) = (effect.decode().unwrap(), (effect.id, effect.row.version));
            let mut effects = effects.lock().unwrap();
            // A version cannot know the ids that another gave to events which a restore has lost.
            let twin = effects
                .iter()
                .find(|(it, other)| **it != token && **other == arrived);
            world.demand(twin.is_none(), "safe change", || {
                format!("token {token} has the id of {twin:?}")
            });
            let first = effects.entry(token).or_insert(arrived.clone());
            world.demand(
                *first == arrived || (first.1 == arrived.1 && has_strays.load(Relaxed)),
                "safe change",
                || format!("token {token} caused {first:?}, and then {arrived:?}"),
            );
            std::future::ready(Answer::Done)
        })
    }

    fn application(&self, build: &Build) -> Application {
        let mut settings = Settings::default();
        settings.notes =
            RetryPolicy::new(u32::MAX, Duration::from_secs(1), Duration::from_secs(30));
        settings.effects = settings.notes;
        let mut application = Application::new()
            .with_settings(settings)
            .destination("out", self.destination());
        if let Some(Sabotage::Without(rule)) = self.world.sabotage {
            application = (1..=12).fold(application, |it, version| rule.waive(it, version));
        }
        build.iter().fold(application, |it, spec| spec.add_to(it))
    }

    /// `None` if the build contradicts itself, and so cannot start.
    pub fn instance(&self, build: &Build) -> Option<Rc<Instance>> {
        let engine = || {
            let (clock, skew) = (
                Arc::clone(&self.world),
                SignedDuration::from_millis(fastrand::i64(-2_000..=2_000)),
            );
            let engine = Engine::builder(
                self.application(build),
                self.log.clone(),
                Arc::new(self.views.clone()),
            );
            engine.clock(move || clock.now() + skew).build().ok()
        };
        let dead_letters = DeadLetters(
            Arc::clone(&self.world),
            Profile::sqs("http://127.0.0.1/0/dead-letters"),
        );
        Some(Rc::new(Instance {
            build: build.clone(),
            projector: Projector::from_parts(engine()?, Feed::Projector, Arc::new(dead_letters)),
            outbox: Outbox::from_parts(engine()?),
            backfill: [engine()?, engine()?].map(Backfill::from_parts),
            command: engine()?,
        }))
    }

    pub fn any_instance(&self) -> Rc<Instance> {
        Rc::clone(fastrand::choice(&self.state.borrow().running).unwrap())
    }

    pub fn newest_instance(&self) -> Rc<Instance> {
        Rc::clone(self.state.borrow().running.last().unwrap())
    }

    /// Writers mostly wait with a new type until some build folds it.
    pub fn append(&self) {
        let mut state = self.state.borrow_mut();
        let has_refunds = state.builds.iter().flatten().any(|it| it.has_refunds) || one_in(10);
        let (stream, event_type) = match fastrand::u8(..5) {
            0 => ("c0", SWIPED),
            n if has_refunds && one_in(3) => (["a0", "a1"][usize::from(n % 2)], REFUNDED),
            n => (["a0", "a1"][usize::from(n % 2)], OPENED),
        };
        state.tokens += 1;
        let (row, token) = (fastrand::choice(ROWS).unwrap().to_owned(), state.tokens);
        let head = state
            .events
            .iter()
            .filter(|it| it.entity_id.as_str() == stream)
            .count();
        let payload = serde_json::to_string(&Entry {
            row: row.clone(),
            token,
        })
        .unwrap();
        let entity_type = event_type.split_once(':').unwrap().0;
        let mut event = NewEvent::new(event_type, payload).at(
            stream,
            Sequence::new(head as i64 + 1),
            entity_type,
        );
        event.metadata = Metadata::stamped(self.world.now(), format!("{token:06}"));
        self.log.write(std::slice::from_ref(&event));
        state.waiting.push(event.clone());
        state.events.push(event.clone());
        drop(state);
        self.tell(format_args!(
            "  token {token} is {} {event_type} for {row}",
            event.id
        ));
    }

    /// Any step may find its work done by another, so no progress is demanded here.
    pub async fn invoke<T>(&self, work: impl AsyncFnOnce(Instant) -> T) -> Option<T> {
        let work = async |deadline| {
            gain();
            tokio::time::timeout_at(deadline, work(deadline)).await.ok()
        };
        invoke(&self.world, "an invocation", some_time(&self.world), work)
            .await
            .flatten()
    }

    pub async fn poll(&self, instance: &Instance) {
        let batch: Vec<_> = {
            let waiting = &mut self.state.borrow_mut().waiting;
            if one_in(3) {
                fastrand::shuffle(waiting);
            }
            let size = fastrand::usize(1..=6).min(waiting.len());
            waiting.drain(..size).collect()
        };
        if batch.is_empty() {
            return;
        }
        let payload = payload::from_stream(&batch);
        let response = self
            .invoke(async |deadline| instance.projector.handle(&payload, deadline).await.unwrap())
            .await;
        let first_back = response.map_or(Some(0), |it| {
            it.failures().next().map(|id| id.parse().unwrap())
        });
        let is_back = |place: usize| {
            first_back.is_some_and(|first| first <= place)
                || self.world.strikes(self.world.rates.repeat / 2.0)
        };
        let back = batch
            .into_iter()
            .enumerate()
            .filter(|(place, _)| is_back(*place));
        self.state
            .borrow_mut()
            .waiting
            .splice(..0, back.map(|(_, event)| event));
    }

    pub async fn sweep(&self, instance: &Instance) {
        self.invoke(async |deadline| drop(instance.outbox.handle("{}", deadline).await))
            .await;
    }
}
