//! The engine: an application joined to its log, its view store and its sinks.

use std::sync::{Arc, Mutex};

use foldstream_log::EventLog;
use foldstream_messaging::Sink;
use jiff::Timestamp;
use tokio::time::Instant;

use crate::budget;
use crate::catalog::{Build, CatalogCache};
use crate::format::outbox::Outbox;
use crate::react::SettingSource;
use crate::store::reads::Reader;
use crate::store::{Item, Key, Page, Query, ViewStore, Write, Written};
use crate::{Application, Consumer, Destination, Error, ErrorKind, RowId, Settings};

/// An application joined to its log, its view store and its sinks.
///
/// Any number of engines may work on the same tables at once, and any call may be dropped at any
/// point: every write is guarded by what was read. Calls that take a deadline return by then.
///
/// | To | Call |
/// | --- | --- |
/// | make one | [`builder`](Self::builder); [`dry_run`](Self::dry_run) for a copy that changes nothing |
/// | change the application | [`plan`](Self::plan), [`deploy`](Self::deploy), [`versions`](Self::versions); [`check_build`](Self::check_build) before a command; [`rehearsal`](Self::rehearsal) to count what a change would do |
/// | handle a delivery | [`project`](Self::project), [`publish`](Self::publish), [`publish_beside`](Self::publish_beside) |
/// | finish what was left | [`sweep`](Self::sweep), on a schedule; [`timers`](Self::timers) for those that wait |
/// | mend a parked stream | [`notes`](Self::notes) or [`note`](Self::note), then [`retry`](Self::retry), [`skip`](Self::skip) or [`discard`](Self::discard); [`retry_each`](Self::retry_each) and [`skip_each`](Self::skip_each) for many |
/// | mend a row's effects | [`outboxes`](Self::outboxes) or [`pending`](Self::pending), then [`retry_effect`](Self::retry_effect), [`skip_effect`](Self::skip_effect) or [`skip_effects`](Self::skip_effects), then [`drain`](Self::drain) or [`drain_all`](Self::drain_all) |
/// | repair one stream or row | [`catch_up`](Self::catch_up), [`rebuild`](Self::rebuild) |
/// | backfill or republish | [`start_job`](Self::start_job), then [`run_segment`](Self::run_segment) for each segment; [`job_state`](Self::job_state) |
/// | check rows against the log | [`verify`](Self::verify), [`lag`](Self::lag) |
/// | see how a row came to be | [`explain`](Self::explain), [`streams_of`](Self::streams_of) |
/// | erase personal data | [`check_erase`](Self::check_erase), [`erase`](Self::erase), [`erasures`](Self::erasures) |
/// | go on after the log was restored | [`rewound`](Self::rewound), [`rewind`](Self::rewind) |
/// | remove an old version | [`check_drop`](Self::check_drop), [`drop_version`](Self::drop_version) |
pub struct Engine {
    pub(crate) application: Application,
    log: Arc<dyn EventLog>,
    views: Arc<dyn ViewStore>,
    pub(crate) clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    pub(crate) ordered: Vec<OrderedSink>,
    pub(crate) live_from: Option<Timestamp>,
    pub(crate) outbox_table: Option<String>,
    pub(crate) memory: usize,
    pub(crate) named_settings: Arc<SettingSource>,
    pub(crate) is_dry: bool,
    pub(crate) catalog: CatalogCache,
}

/// A FIFO destination, with the `source` of its envelopes.
#[derive(Clone)]
pub(crate) struct OrderedSink {
    pub(crate) sink: Arc<dyn Sink>,
    pub(crate) source: String,
    /// When it last took nothing within the whole send timeout, unless it has taken something since.
    pub(crate) hung_at: Arc<Mutex<Option<Instant>>>,
}

impl OrderedSink {
    pub(crate) fn consumer(&self) -> Consumer {
        let destination = self.sink.profile().name().to_owned();
        Consumer::Publisher { destination }
    }
}

/// Builds an [`Engine`].
#[must_use]
pub struct EngineBuilder {
    pub(crate) engine: Engine,
    fault: Option<String>,
}

impl EngineBuilder {
    /// Connects one of the application's AWS destinations. Effects for one that is not connected
    /// are stored and left for an engine where it is.
    pub fn sink(mut self, destination: &str, sink: Arc<dyn Sink>) -> Self {
        if !self
            .engine
            .application
            .destinations
            .get_mut(destination)
            .is_some_and(|known| known.connect(sink))
        {
            self.fault = Some(format!(
                "the application has no AWS destination {destination:?}"
            ));
        }
        self
    }

    /// Adds a FIFO destination for [`Engine::publish`], with the envelopes' `source`. Its
    /// checkpoints are kept under the sink's name, so a renamed destination starts from the beginning.
    pub fn ordered(mut self, sink: Arc<dyn Sink>, source: impl Into<String>) -> Self {
        let (source, hung_at) = (source.into(), Arc::default());
        self.engine.ordered.push(OrderedSink {
            sink,
            source,
            hung_at,
        });
        self
    }

    /// Events before this time cause no effects, and a stream's ordered publishing starts at its
    /// first event from this time on. All engines on the same tables need the same value.
    pub fn live_from(mut self, time: Option<Timestamp>) -> Self {
        self.engine.live_from = time;
        self
    }

    /// Keeps outboxes in this table, which needs the views table's keys and its `sweep` index.
    pub fn outbox_table(mut self, table: Option<String>) -> Self {
        self.engine.outbox_table = table;
        self
    }

    /// About how many bytes of events, rows and effects one call may hold, beside its batch. Less
    /// makes large ones take turns. The default is 128 MiB, and the functions take half of their memory.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.engine.memory = bytes;
        self
    }

    /// Gives handlers their [settings](crate::Surroundings::setting). Without this they have none.
    pub fn named_settings(
        mut self,
        lookup: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.engine.named_settings = Arc::new(lookup);
        self
    }

    /// Does not run the handlers and processes that `which` picks. Their effects are stored and left
    /// for an engine that does.
    pub fn without_handlers(mut self, which: impl Fn(&Destination) -> bool) -> Self {
        let destinations = self.engine.application.destinations.values_mut();
        destinations
            .filter(|it| which(it))
            .for_each(Destination::withhold);
        self
    }

    /// Takes the time of day from `clock`, for tests.
    pub fn clock(mut self, clock: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        self.engine.clock = Arc::new(clock);
        self
    }

    /// Makes the engine, without any request.
    ///
    /// # Errors
    ///
    /// If the application [cannot run](Application::check_runnable), or a sink has no destination.
    pub fn build(self) -> Result<Engine, Error> {
        self.engine.application.check_runnable()?;
        match self.fault {
            Some(fault) => Err(Error::new(ErrorKind::InvalidApplication, fault)),
            None => Ok(self.engine),
        }
    }
}

impl Engine {
    /// Starts building an engine.
    pub fn builder(
        application: Application,
        log: Arc<dyn EventLog>,
        views: Arc<dyn ViewStore>,
    ) -> EngineBuilder {
        let clock = Arc::new(Timestamp::now);
        let engine = Self {
            catalog: CatalogCache::new(Build::new(&application)),
            application,
            log,
            views,
            clock,
            ordered: Vec::new(),
            live_from: None,
            outbox_table: None,
            memory: budget::DEFAULT_BYTES,
            named_settings: Arc::new(|_| None),
            is_dry: false,
        };
        EngineBuilder {
            engine,
            fault: None,
        }
    }

    /// The application.
    pub fn application(&self) -> &Application {
        &self.application
    }

    /// The event log.
    pub fn log(&self) -> &Arc<dyn EventLog> {
        &self.log
    }

    /// The view store.
    pub fn views(&self) -> &Arc<dyn ViewStore> {
        &self.views
    }

    /// Whether this engine has the projection or the FIFO destination.
    pub fn runs(&self, consumer: &Consumer) -> bool {
        self.application.definition(consumer).is_ok() || self.ordered_sink(consumer).is_some()
    }

    pub(crate) fn ordered_sink(&self, consumer: &Consumer) -> Option<&OrderedSink> {
        self.ordered.iter().find(|it| it.consumer() == *consumer)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.application.settings
    }

    /// The time of day, by its clock.
    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }

    pub(crate) fn outbox_of(&self, row: RowId) -> Outbox {
        Outbox::new(row, self.outbox_table.clone())
    }

    pub(crate) fn reader(&self) -> Reader<'_> {
        Reader(&*self.views, self.settings().conflicts)
    }

    pub(crate) async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        self.reader().all(keys).await
    }

    pub(crate) async fn get_one(&self, key: Key) -> Result<Option<Item>, Error> {
        Ok(self.get(&[key]).await?.pop().flatten())
    }

    /// Makes a write whose guard stays right however late it arrives. Like the requests below, it
    /// waits out contention.
    pub(crate) async fn write(&self, write: Write) -> Result<Written, Error> {
        let request = || self.views.write(write.clone());
        self.settings().conflicts.persist(request).await
    }

    pub(crate) async fn transact(&self, writes: Vec<Write>) -> Result<Written, Error> {
        let request = || self.views.transact(writes.clone());
        self.settings().conflicts.persist(request).await
    }

    pub(crate) async fn delete(&self, keys: &[Key]) -> Result<(), Error> {
        let request = || self.views.delete(keys);
        self.settings().conflicts.persist(request).await
    }

    pub(crate) async fn query(&self, query: &Query) -> Result<Page, Error> {
        let request = || self.views.query(query.clone());
        self.settings().conflicts.persist(request).await
    }
}
