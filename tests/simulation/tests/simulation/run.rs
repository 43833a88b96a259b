//! One run: faults, then calm, then the fix, then a replay of all history.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldstream_lambda::{Backfill, Outbox, Projector, Publisher};
use foldstream_log::{EntityId, Position, attributes};
use foldstream_messaging::Sink;
use foldstream_projection::operate::{Agreement, Fate, Inquiry, Telling};
use foldstream_projection::{Consumer, Engine, Feed, Note, RowId, Rows, Span};
use futures::future::join_all;
use futures::{TryStreamExt, join};
use jiff::SignedDuration;
use tokio::time::{Instant, sleep};

use crate::application::application;
use crate::history::{History, is_undecodable};
use crate::log::Log;
use crate::sinks::{Arrivals, Destination, Kind, SOURCE};
use crate::views::Views;
use crate::workers::{AMPLE, Function, Mapping, TIGHT, Worker, invoke, some_time};
use crate::world::{Marks, Sabotage, World, gain, millis, one_in, simulate};
use crate::{check, jobs};

/// Longer than any stalled request, lease or backoff.
const REST: Duration = Duration::from_secs(120);
/// With no faults, this many rounds of sweeping must finish all that can be finished.
const ROUNDS: usize = 4;
/// Requests that a repeat of everything may cost for each event, over all consumers.
const REQUESTS_PER_EVENT: u64 = 10;

struct Run {
    world: Arc<World>,
    history: Arc<History>,
    log: Arc<Log>,
    views: Views,
    arrivals: Arc<Arrivals>,
    workers: Vec<Worker>,
    mappings: Vec<Mapping>,
    /// The operator's, and one whose only FIFO destination is the archive.
    engine: Engine,
    archiver: Engine,
    backfill: [Backfill; 2],
    /// The FIFO topic, the standard one, and the archive.
    topics: [Arc<dyn Sink>; 3],
    consumers: Vec<Consumer>,
}

pub fn run(seed: u64, sabotage: Option<Sabotage>) -> Result<Marks, String> {
    simulate(seed, async {
        let run = Run::new(sabotage);
        run.storm().await;
        run.calm().await;
        run.heal().await;
        run.republish().await;
        run.replay().await;
        run.explain().await;
        run.world.verdict()
    })
}

fn far() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

impl Run {
    fn new(sabotage: Option<Sabotage>) -> Self {
        let (world, history) = (
            Arc::new(World::new(sabotage)),
            Arc::new(History::generate()),
        );
        let watched = (Arc::clone(&world), Arc::clone(&history));
        let views = Views::new(
            &world,
            Box::new(move |key, before, after| {
                check::write(&watched.0, &watched.1, key, before, after)
            }),
        );
        let log = Arc::new(Log::new(&world));
        let arrivals = Arc::new(Arrivals::new(&world, &history));
        let application = application(&world, &history, &arrivals);
        let kinds = [
            Kind::Effects,
            Kind::Ordered,
            Kind::Standard,
            Kind::Archive,
            Kind::DeadLetters,
        ];
        let [effects, ordered, topic, archive, dead_letters] =
            kinds.map(|kind| Destination::new(kind, &arrivals) as Arc<dyn Sink>);
        let mut consumers: Vec<_> = application().projections().map(|(_, it)| it).collect();
        let destination = ordered.profile().name().to_owned();
        consumers.push(Consumer::Publisher { destination });
        // With little memory, work has to take turns, and the history forgets.
        let memory = if one_in(4) { 64 << 10 } else { 128 << 20 };
        let engine = |fifo: &Arc<dyn Sink>| {
            let clock = Arc::clone(&world);
            let skew = SignedDuration::from_millis(fastrand::i64(-100..=100));
            let engine = Engine::builder(application(), log.clone(), Arc::new(views.clone()))
                .sink(foldstream_shop::EFFECTS, effects.clone())
                .ordered(fifo.clone(), SOURCE)
                .live_from(history.live_from)
                .memory(memory)
                .clock(move || clock.now() + skew);
            engine.build().unwrap()
        };
        let publisher = |standard: bool, fifo: bool| {
            let (sinks, engine) = (
                Vec::from_iter(standard.then(|| topic.clone())),
                fifo.then(|| engine(&ordered)),
            );
            Publisher::from_parts(&application(), SOURCE, sinks, engine, dead_letters.clone())
        };
        let topics: &[_] = if one_in(2) {
            &[(true, true)]
        } else {
            &[(true, false), (false, true)]
        };
        let projector = |feed| Projector::from_parts(engine(&ordered), feed, dead_letters.clone());
        let worker = |_| Worker {
            world: Arc::clone(&world),
            projector: projector(Feed::Projector),
            subscriber: projector(Feed::Subscriber),
            publishers: topics
                .iter()
                .map(|&(standard, fifo)| publisher(standard, fifo))
                .collect(),
            outbox: Outbox::from_parts(engine(&ordered)),
        };
        let functions = [Function::Projector, Function::Subscriber].into_iter();
        let mappings = functions
            .chain((0..topics.len()).map(Function::Publisher))
            .map(|function| Mapping {
                function,
                waiting: Default::default(),
                paused_until: Default::default(),
            });
        Self {
            workers: (0..fastrand::u8(2..=3)).map(worker).collect(),
            mappings: mappings.collect(),
            engine: engine(&ordered),
            archiver: engine(&archive),
            backfill: [(); 2].map(|()| Backfill::from_parts(engine(&ordered))),
            topics: [ordered, topic, archive],
            world,
            history,
            log,
            views,
            arrivals,
            consumers,
        }
    }

    /// Writers, functions, sweeps, deploys and an operator, all at once and all under faults.
    async fn storm(&self) {
        let pace = fastrand::u64(20..=400);
        let steps = self.history.commits.len();
        let write = async {
            for commit in &self.history.commits {
                // The flood comes last, and is at times left for the calm, where no fault excuses a standstill.
                if commit.len() > 100 && !one_in(4) {
                    sleep(millis(pace) + REST * 4).await;
                }
                self.log.write(commit);
                self.mappings.iter().for_each(|mapping| {
                    mapping
                        .waiting
                        .lock()
                        .unwrap()
                        .extend(commit.iter().cloned())
                });
                sleep(millis(pace)).await;
            }
        };
        let polls = self
            .workers
            .iter()
            .flat_map(|worker| self.mappings.iter().map(move |mapping| (worker, mapping)));
        let poll = join_all(polls.map(|(worker, mapping)| async move {
            for _ in 0..steps {
                sleep(millis(pace)).await;
                worker.poll(mapping, some_time(&self.world)).await;
            }
        }));
        let sweep = join_all(self.workers.iter().map(|worker| async move {
            for _ in 0..steps / 3 {
                sleep(millis(pace * 3)).await;
                worker.sweep(some_time(&self.world)).await;
            }
        }));
        // Old and new code run side by side during a deploy, and deploys are rolled back.
        let deploy = async {
            for _ in 0..fastrand::usize(..=steps * 4) {
                sleep(millis(pace / 2)).await;
                self.world.set_fixed(fastrand::bool());
            }
        };
        // In most runs nobody catches up, since that would also heal what the engine had lost.
        let catches_up = one_in(4);
        let operate = async {
            for _ in 0..steps {
                sleep(millis(pace)).await;
                if catches_up && one_in(4) {
                    self.run_job().await;
                }
                // What an operator asks for may be done already, so no progress is demanded of it.
                let operate = async |deadline| {
                    gain();
                    self.operate(catches_up, deadline).await
                };
                invoke(&self.world, "a command", some_time(&self.world), operate).await;
            }
        };
        join!(write, poll, sweep, deploy, operate);
    }

    async fn run_job(&self) {
        match fastrand::choice(&self.consumers).unwrap() {
            Consumer::Publisher { .. } => {
                jobs::republish(
                    &self.world,
                    &self.engine,
                    self.topics[fastrand::usize(..2)].clone(),
                )
                .await
            }
            projection => jobs::backfill(&self.world, &self.backfill, projection).await,
        };
    }

    async fn operate(&self, catches_up: bool, deadline: Instant) {
        let engine = &self.engine;
        let stream = EntityId::from(fastrand::choice(self.history.streams()).unwrap());
        let consumer = fastrand::choice(&self.consumers).unwrap();
        match fastrand::u8(..4) {
            0 if catches_up => drop(
                engine
                    .catch_up(consumer, &stream, Span::ALL, deadline)
                    .await,
            ),
            1 => {
                let (projection, key) = [
                    ("open-orders", stream.as_str()),
                    ("order-balance", stream.as_str()),
                    ("trail-in-row", "all"),
                ][fastrand::usize(..3)];
                let rebuilt = engine
                    .rebuild(&RowId::new(projection, 1, key), deadline)
                    .await;
                self.world
                    .mark_if(matches!(rebuilt, Ok(true)), "row rebuilt");
            }
            2 => drop(tokio::time::timeout_at(deadline, self.read_own_write(stream)).await),
            _ => {
                if let Ok(Ok(Some(note))) =
                    tokio::time::timeout_at(deadline, engine.note(consumer, &stream)).await
                {
                    drop(engine.retry(&note, deadline).await);
                }
            }
        }
    }

    /// A read at a stream's head shows the fold up to that head or a later one.
    async fn read_own_write(&self, stream: EntityId) {
        let Ok(head) = self.engine.log().head(&stream).await else {
            return;
        };
        let rows = Rows::new(foldstream_shop::open_orders(), Arc::new(self.views.clone()));
        let Ok(found) = rows
            .get_at_least(
                stream.as_str(),
                &Position::new(stream.clone(), head),
                &self.engine,
            )
            .await
        else {
            return;
        };
        let found = found.map(|stored| serde_json::to_value(stored.row).unwrap());
        let at = |through| {
            self.history
                .refold(|event| event.sequence.get() <= through)
                .rows
                .remove(&("open-orders", stream.to_string()))
        };
        let last = self
            .history
            .events()
            .filter(|event| event.entity_id == stream)
            .count() as i64;
        self.world.demand(
            (head.get()..=last).any(|through| at(through) == found),
            "read your writes",
            || format!("{stream} at {head} read as {found:?}"),
        );
    }

    /// A few invocations of each function, and of the sweep.
    async fn deliver_some(&self, time: Duration) {
        for _ in 0..3 {
            for mapping in &self.mappings {
                self.workers[0].poll(mapping, time).await;
            }
            self.workers[0].sweep(time).await;
        }
    }

    /// Delivers what is waiting, each event once: without faults nothing may be handed back.
    async fn deliver_all(&self) {
        for mapping in &self.mappings {
            for _ in 0..=mapping.waiting.lock().map(|waiting| waiting.len()).unwrap() {
                self.workers[0].poll(mapping, AMPLE).await;
            }
            let left = mapping.waiting.lock().unwrap().len();
            self.world.demand(left == 0, "no wedge", || {
                format!("{:?} never acknowledges {left} events", mapping.function)
            });
        }
    }

    /// The faults stop, but the bugs stay.
    async fn calm(&self) {
        self.world.set_calm(true);
        self.world.set_fixed(false);
        sleep(REST).await;
        if self.history.has_flood || one_in(2) {
            self.deliver_some(TIGHT).await;
        }
        self.deliver_all().await;
        sleep(REST).await;
        self.workers[1].sweep(AMPLE).await;
        check::only_poisoned_streams_wait(
            &self.world,
            &self.history,
            &self.views.items(),
            &self.arrivals.record.lock().unwrap(),
        );
    }

    /// The fix is deployed. The operator only skips what no fix can decode, and retries parked effects.
    async fn heal(&self) {
        self.world.set_fixed(true);
        let engine = &self.engine;
        for _ in 0..ROUNDS {
            sleep(REST).await;
            self.workers[1].sweep(AMPLE).await;
            if self
                .views
                .items()
                .values()
                .all(|item| !item.contains_key("_due"))
            {
                break;
            }
            for note in engine.notes().try_collect::<Vec<_>>().await.unwrap() {
                let mut note = Some(note);
                while let Some(parked) = note.take().filter(|note| self.is_hopeless(note)) {
                    self.world.mark("skipped");
                    note = engine
                        .skip(&parked, far())
                        .await
                        .unwrap()
                        .filter(|left| left.from > parked.from);
                }
            }
            for pending in engine
                .outboxes()
                .try_collect::<Vec<_>>()
                .await
                .unwrap()
                .iter()
                .filter(|pending| pending.is_parked())
            {
                engine.retry_effect(pending).await.unwrap();
            }
        }
        self.check_all();
    }

    fn is_hopeless(&self, note: &Note) -> bool {
        self.history.events().any(|event| {
            event.entity_id == note.stream && event.sequence == note.from && is_undecodable(event)
        })
    }

    fn check_all(&self) {
        check::all_is_done(
            &self.world,
            &self.history,
            &self.views.items(),
            &self.arrivals.record.lock().unwrap(),
        );
    }

    /// The faults return for a republish to a new FIFO topic, which must get all history in order.
    async fn republish(&self) {
        if self.world.is_broken() || !one_in(3) {
            return;
        }
        let mut is_done = false;
        for attempt in 0..8 {
            self.world.set_calm(attempt == 7);
            if self.world.is_calm() {
                sleep(REST).await;
            }
            is_done = is_done
                || jobs::republish(&self.world, &self.archiver, self.topics[2].clone()).await;
        }
        let archived: i64 = self.arrivals.record.lock().unwrap().archived.values().sum();
        let events = self.history.events().count() as i64;
        self.world
            .demand(is_done && archived == events, "no loss", || {
                format!("{archived} of {events} events were archived")
            });
        self.world.mark("archive republished");
    }

    /// Everything is delivered again, backfilled and rebuilt, long after any deduplication.
    async fn replay(&self) {
        if self.world.is_broken() {
            return;
        }
        sleep(Duration::from_secs(600)).await;
        let sends = || self.arrivals.record.lock().unwrap().sends;
        let (sent, requests) = (sends(), self.world.requests.load(Ordering::Relaxed));
        self.mappings.iter().for_each(|mapping| {
            mapping
                .waiting
                .lock()
                .unwrap()
                .extend(self.history.events().cloned())
        });
        self.deliver_all().await;
        let (spent, events) = (
            self.world.requests.load(Ordering::Relaxed) - requests,
            self.history.events().count() as u64,
        );
        self.world
            .demand(spent <= REQUESTS_PER_EVENT * events, "bounded", || {
                format!("repeating {events} events took {spent} requests")
            });
        for consumer in &self.consumers {
            let stream = fastrand::choice(self.history.streams()).unwrap().into();
            let caught_up = self
                .engine
                .catch_up(consumer, &stream, Span::ALL, far())
                .await
                .complete();
            let is_done = matches!(consumer, Consumer::Publisher { .. })
                || jobs::backfill(&self.world, &self.backfill, consumer).await;
            self.world
                .demand(caught_up.is_ok() && is_done, "quiet history", || {
                    format!("backfilling {consumer}: {caught_up:?}")
                });
        }
        for (key, item) in self
            .views
            .items()
            .iter()
            .filter(|(_, item)| item.contains_key("_checkpoints"))
        {
            let row = RowId::new(
                check::partition(key).split('#').nth(1).unwrap(),
                1,
                check::text(item, "_key"),
            );
            let rebuilt = self.engine.rebuild(&row, far()).await;
            self.world.demand(rebuilt.is_ok(), "quiet history", || {
                format!("rebuilding {row}: {rebuilt:?}")
            });
        }
        self.world.demand(sends() == sent, "quiet history", || {
            format!("{} were sent again", sends() - sent)
        });
        self.check_all();
    }

    /// The last state that `explain` tells is the stored row, for every row.
    async fn explain(&self) {
        if self.world.is_broken() || !one_in(8) {
            return;
        }
        for (key, item) in self
            .views
            .items()
            .iter()
            .filter(|(key, _)| check::kind(key) == "row")
        {
            let row = RowId::new(
                check::partition(key).split('#').nth(1).unwrap(),
                1,
                check::text(item, "_key"),
            );
            let mut last = None;
            let mut tell = |telling| {
                if let Telling::Event(event) = telling
                    && let Fate::Applied { after, .. } = event.fate
                {
                    last = after;
                }
            };
            let end = self
                .engine
                .explain(&row, &Inquiry::default(), &mut tell)
                .await
                .unwrap();
            let own = item.iter().filter(|(name, _)| {
                !name.starts_with('_') && !["pk", "sk"].contains(&name.as_str())
            });
            let stored = (!item.contains_key("_removed")).then(|| attributes::to_json(own));
            self.world.demand(
                last == stored && end.agreement == Agreement::Agrees,
                "fold once",
                || {
                    format!(
                        "{row} is {stored:?}, and is explained as {last:?}: {:?}",
                        end.agreement
                    )
                },
            );
            self.world.mark("row explained");
        }
    }
}
