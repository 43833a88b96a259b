//! Eight slow writers, two relays that are killed again and again, and a crash of the database.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;

use foldstream_log::{Append, Extra, NewEvent, PostgresLog};
use futures::future::{join, join_all};
use photon_evt::postgres::PostgresRepository;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::*;
use crate::lambda_api::LambdaApi;

const WRITERS: u64 = 8;
/// The first ones.
const EVT_WRITERS: u64 = 3;
const STREAMS: u8 = 24;
const KILLS: u64 = 8;
const COMMITS_BETWEEN_KILLS: u64 = 50;

/// Holds every writer's transaction open after its events are inserted.
const SLOW_COMMITS: &str = "
    CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(random() * 0.06); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER dawdle AFTER INSERT ON evt_events INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION dawdle()";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticked {}

photon_evt::domain_events! {
    #[derive(Clone, Debug, PartialEq)]
    pub enum CounterEvent {
        Ticked(Ticked) => ("counter:ticked", 1),
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Counter {}

impl photon_evt::Aggregate for Counter {
    type Command = usize;
    type Event = CounterEvent;
    type Error = std::convert::Infallible;
    type Services = ();

    const TYPE: &'static str = "counter";

    async fn handle(&self, ticks: usize, (): &()) -> Result<Vec<CounterEvent>, Self::Error> {
        Ok(vec![Ticked {}.into(); ticks])
    }

    fn apply(&mut self, _: CounterEvent) {}
}

/// Commits until it is stopped, and gives how often. One that fails may or may not be in the log.
async fn write(writer: u64, url: &str, commits: &Cell<u64>, is_over: &Cell<bool>) -> u64 {
    let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), tokio_postgres::NoTls);
    let pool = deadpool_postgres::Pool::builder(manager).build().unwrap();
    let evt = photon_evt::Store::<Counter, _>::new(PostgresRepository::new(pool), ());
    let ours = PostgresLog::connect(url).await.unwrap();
    let (mut random, mut own) = (fastrand::Rng::with_seed(writer), 0);
    while !is_over.get() {
        let (stream, ticks) = (
            format!("counter-{}", random.u8(..STREAMS)),
            random.usize(1..=3),
        );
        let is_stored = if writer < EVT_WRITERS {
            evt.execute(stream.as_str(), ticks, photon_evt::Metadata::new("here"))
                .await
                .is_ok()
        } else {
            let events = vec![NewEvent::new("counter:ticked", "{}"); ticks];
            // Now and then, one takes longer than many others together.
            let pause = if random.u8(..25) == 0 { 1.0 } else { 0.0 };
            let pause = Extra::sql("SELECT pg_sleep($1)", vec![Box::new(pause)]);
            ours.append(Append::new(stream, "counter").events(events).extra(pause))
                .await
                .is_ok()
        };
        own += u64::from(is_stored);
        commits.set(commits.get() + u64::from(is_stored));
        sleep(Duration::from_millis(20)).await;
    }
    own
}

async fn start_relay(world: &World) -> (tokio::process::Child, LambdaApi) {
    let api = LambdaApi::start().await;
    (0..5).for_each(|_| api.enqueue("{}"));
    let mut command = api.function("relay", world);
    (command.stdout(Stdio::null()).spawn().unwrap(), api)
}

#[tokio::test]
#[ignore = "needs the PostgreSQL server that scripts/test starts, and restarts it"]
async fn no_event_is_missed_and_fifo_order_holds() {
    let site = Site::on(Database::alone().await).await;
    let (database, world) = (&site.database, &site.world);
    // The writers get their rights before the queue exists, so they have none to it.
    let role = format!("writer_{}", fastrand::u64(..));
    database.run(&format!("CREATE ROLE {role} LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}; {SLOW_COMMITS}")).await;
    site.queue.install().await.unwrap();
    let url = format!("{}&user={role}", database.url);
    assert!(
        connect(&url)
            .await
            .batch_execute(&format!("TABLE {ENTRIES}"))
            .await
            .is_err()
    );

    let (commits, is_over) = (Cell::new(0), Cell::new(false));
    let writers = join_all((0..WRITERS).map(|writer| write(writer, &url, &commits, &is_over)));
    let trouble = async {
        let mut relays = [start_relay(world).await, start_relay(world).await];
        for kill in 0..KILLS {
            let goal = commits.get() + COMMITS_BETWEEN_KILLS;
            until("more commits", async || commits.get() >= goal).await;
            // Every other one dies while it has a claim, after a destination has taken part of it.
            let topic = [TOPIC, FIFO_TOPIC][kill as usize / 2 % 2];
            let hold = (kill % 2 == 0).then(|| {
                world
                    .services
                    .hold_reply(When::operation("PublishBatch").on(topic))
            });
            if let Some(hold) = &hold {
                tokio::time::timeout_at(deadline(), hold.reached(1))
                    .await
                    .unwrap();
            }
            for relay in &mut relays[..if hold.is_some() { 2 } else { 1 }] {
                relay.0.kill().await.unwrap();
                *relay = start_relay(world).await;
            }
        }
        // These two must outlast the crash, and finish the work.
        let sent = world.services.counts().operation("PublishBatch");
        until("publishing", async || {
            world.services.counts().operation("PublishBatch") > sent + 20
        })
        .await;
        database.restart().await;
        let goal = commits.get() + COMMITS_BETWEEN_KILLS;
        until("commits after the restart", async || commits.get() >= goal).await;
        is_over.set(true);
        relays
    };
    let (written, _relays) = join(writers, trouble).await;
    assert!(written.iter().all(|commits| *commits > 10), "{written:?}");

    let stored = BTreeSet::from_iter(database.run("SELECT event_id FROM evt_events").await);
    let entries = format!("SELECT FROM {ENTRIES} LIMIT 1");
    until("an empty queue", async || {
        database.run(&entries).await.is_empty()
    })
    .await;
    let published = world.event_ids(TOPIC);
    assert_eq!(BTreeSet::from_iter(published.clone()), stored);
    assert!(published.len() > stored.len(), "no relay died with a claim");

    // A stream whose gap could not be read during the crash is parked, and the sweep goes on with it.
    world
        .sweep_until(|| world.event_ids(FIFO_TOPIC).len() >= stored.len())
        .await;
    let ordered = world.event_ids(FIFO_TOPIC);
    let mut last = BTreeMap::<&str, u64>::new();
    for id in &ordered {
        let (stream, sequence) = id.split_once(':').unwrap();
        let last = last.entry(stream).or_default();
        *last += 1;
        assert_eq!(sequence, last.to_string(), "{stream}");
    }
    assert_eq!(BTreeSet::from_iter(ordered.clone()), stored);
    assert_eq!(world.services.accepted(DEAD_LETTERS), []);
}
