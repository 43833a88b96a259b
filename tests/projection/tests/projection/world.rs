//! What every test starts from: stores, a clock that it moves, and a destination that it can read.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_local::Services;
use foldstream_log::{
    Append, DomainEvent, DynamoLog, Event, EventLog, MemoryLog, NewEvent, Read, Sequence,
};
use foldstream_messaging::SqsSink;
use foldstream_projection::store::{Action, DynamoViews, Item, Key, MemoryViews, ViewStore, Write};
use foldstream_projection::{
    Answer, Application, Counts, Destination, Effect, Engine, EngineBuilder, Failure, Feed, Note,
    Placement, Projection, Report, RowId, RowOutcome, Rows, Settings,
};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;

use crate::till::{Bug, rang, takings};

pub const EVENTS: &str = "events";
pub const VIEWS: &str = "views";
pub const QUEUE: &str = "effects.fifo";
pub const HOUR: Duration = Duration::from_secs(3_600);

/// A deadline that only a hang reaches.
pub fn ample() -> Instant {
    Instant::now() + Duration::from_secs(240)
}

/// The defaults, with time limits that a busy machine does not reach.
pub fn patient() -> Settings {
    let mut settings = Settings::default();
    settings.drain_time = HOUR;
    settings.send_timeout = HOUR / 4;
    settings.lease = HOUR / 2;
    settings
}

/// Leaves every effect to an explicit drain or sweep.
pub fn undrained() -> Settings {
    let mut settings = patient();
    settings.drain_time = Duration::ZERO;
    settings
}

pub fn at(time: &str) -> Timestamp {
    time.parse().unwrap()
}

pub fn key(partition: &str, sort: &str) -> Key {
    Key::new("pk", partition).sort("sk", sort)
}

pub fn item(plain: Value) -> Item {
    serde_dynamo::to_item(plain).unwrap()
}

/// An event as the log would deliver it, for tests in which the log is never asked.
pub fn event<E: DomainEvent>(stream: &str, sequence: i64, event: &E) -> Event {
    NewEvent::encode(event)
        .unwrap()
        .at(stream, Sequence::new(sequence), E::ENTITY_TYPE)
}

/// What is left to look at in a report once its whole batch is known to be acknowledged.
pub struct Acknowledged {
    pub rows: BTreeMap<RowId, RowOutcome>,
    pub parked: Vec<Failure>,
    pub counts: Counts,
}

pub fn acknowledged(report: Report) -> Acknowledged {
    assert!(
        report.unfinished.is_empty() && report.errors.is_empty(),
        "{:?}",
        report.errors
    );
    Acknowledged {
        rows: report.rows,
        parked: report.parked,
        counts: report.counts,
    }
}

/// Delivers a batch, all of which must be acknowledged.
pub async fn deliver(engine: &Engine, events: &[Event]) -> Acknowledged {
    acknowledged(
        engine
            .project(Feed::Projector, events.to_vec(), ample())
            .await,
    )
}

pub async fn note(engine: &Engine, stream: &str) -> Option<Note> {
    engine.note(&takings(), &stream.into()).await.unwrap()
}

pub fn range(note: &Note) -> (i64, i64) {
    (note.from.get(), note.through.get())
}

pub struct World {
    pub services: Services,
    pub log: Arc<dyn EventLog>,
    /// The same log, in a world made by [`World::memory`].
    pub memory_log: MemoryLog,
    pub views: Arc<dyn ViewStore>,
    pub bug: Bug,
    pub is_dynamo: bool,
    now: Arc<Mutex<Timestamp>>,
    sent: Arc<Mutex<Vec<Effect>>>,
}

impl World {
    pub fn memory() -> Self {
        let (memory_log, now) = (MemoryLog::new(), at("2030-01-01T00:00:00Z"));
        memory_log.set_time(now);
        Self {
            services: Services::start().unwrap(),
            log: Arc::new(memory_log.clone()),
            memory_log,
            views: Arc::new(MemoryViews::new()),
            bug: Bug::default(),
            is_dynamo: false,
            now: Arc::new(Mutex::new(now)),
            sent: Arc::default(),
        }
    }

    pub async fn dynamo() -> Self {
        let mut world = Self::memory();
        let log = DynamoLog::new(world.services.dynamodb(), EVENTS);
        log.create_table().await.unwrap();
        log.initialize().await.unwrap();
        (world.log, world.is_dynamo) = (Arc::new(log), true);
        world.views = Arc::new(world.create_table(VIEWS).await);
        world
    }

    pub async fn create_table(&self, name: &str) -> DynamoViews {
        let views = DynamoViews::new(self.services.dynamodb(), name);
        views.create_table().await.unwrap();
        views
    }

    pub fn now(&self) -> Timestamp {
        *self.now.lock().unwrap()
    }

    pub fn wait(&self, time: Duration) {
        *self.now.lock().unwrap() += time;
        self.memory_log.set_time(self.now());
    }

    /// An application whose destination `out` takes everything, into [`World::sent`].
    pub fn application(&self) -> Application {
        Application::new()
            .with_settings(patient())
            .destination("out", self.answering(|_| Answer::Done))
    }

    /// A destination that keeps the effects for which `answer` is `Done`.
    pub fn answering(
        &self,
        answer: impl Fn(&Effect) -> Answer + Send + Sync + 'static,
    ) -> Destination {
        let sent = Arc::clone(&self.sent);
        Destination::handler(8, move |effect| {
            let answer = answer(&effect);
            if answer == Answer::Done {
                sent.lock().unwrap().push(effect);
            }
            std::future::ready(answer)
        })
    }

    pub fn sent(&self) -> Vec<Effect> {
        self.sent.lock().unwrap().clone()
    }

    pub fn positions(&self) -> Vec<i64> {
        self.sent().iter().map(|effect| effect.position).collect()
    }

    pub fn builder(&self, application: Application) -> EngineBuilder {
        let now = Arc::clone(&self.now);
        Engine::builder(application, self.log.clone(), self.views.clone())
            .clock(move || *now.lock().unwrap())
    }

    pub fn build(&self, application: Application) -> Engine {
        self.builder(application).build().unwrap()
    }

    pub fn engine<R>(&self, projection: Projection<R>) -> Engine {
        self.build(self.application().projector(projection))
    }

    /// An engine in its steady state: the catalog has its build, and it has read that.
    pub async fn warm<R>(&self, projection: Projection<R>) -> Engine {
        let engine = self.engine(projection);
        deliver(&engine, &[event("warm", 1, &rang("warm", 0))]).await;
        engine
    }

    /// An engine whose `destination` is the FIFO queue [`QUEUE`].
    pub fn with_queue(&self, application: Application, destination: &str) -> Engine {
        let url = self.services.create_queue(QUEUE, &[]).unwrap();
        self.builder(application.destination(destination, Destination::queue("URL")))
            .sink(
                destination,
                Arc::new(SqsSink::new(self.services.sqs(), url)),
            )
            .build()
            .unwrap()
    }

    /// The positions of the effects that [`QUEUE`] took.
    pub fn queued(&self) -> Vec<i64> {
        let messages = self.services.accepted(QUEUE);
        messages
            .iter()
            .map(|message| message.attributes["position"].parse().unwrap())
            .collect()
    }

    /// Appends events, and gives the whole stream.
    pub async fn append<E: DomainEvent>(&self, stream: &str, events: &[E]) -> Vec<Event> {
        for commit in events.chunks(90) {
            self.log
                .append(Append::of(stream, commit).unwrap())
                .await
                .unwrap();
        }
        self.log.read_all(Read::new(stream)).await.unwrap()
    }

    /// Appends an event that `Till` cannot write.
    pub async fn append_raw(&self, stream: &str, event_type: &str, version: i64, payload: &str) {
        let event = NewEvent::new(event_type, payload).with_version(version);
        self.log
            .append(Append::new(stream, "till").event(event))
            .await
            .unwrap();
    }

    pub async fn total(&self, placement: Placement, key: &str) -> Option<i64> {
        let rows = Rows::new(self.bug.quiet(placement), self.views.clone());
        rows.get(key).await.unwrap().map(|stored| stored.row.total)
    }

    /// A stored item as plain JSON, or null.
    pub async fn stored(&self, key: Key) -> Value {
        let item = self.views.get(&[key]).await.unwrap().remove(0);
        item.map_or(Value::Null, |item| serde_dynamo::from_item(item).unwrap())
    }

    pub async fn stored_row(&self, row: &str) -> Value {
        self.stored(key(&format!("row#takings#1#{row}"), "row"))
            .await
    }

    pub async fn store(&self, key: Key, plain: Value) {
        self.views
            .write(Write::new(key, Action::Put(item(plain))))
            .await
            .unwrap();
    }

    /// Overwrites one attribute behind the engine's back.
    pub async fn tamper(&self, key: Key, name: &str, value: Value) {
        let mut plain = self.stored(key.clone()).await;
        plain[name] = value;
        self.store(key, plain).await;
    }
}
