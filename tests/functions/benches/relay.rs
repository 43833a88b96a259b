//! What the relay's trigger costs a commit, how fast the relay empties its queue, and how soon an
//! event reaches the topic. `scripts/bench relay` calls it.
//!
//! The relay runs as a process, against PostgreSQL and the embedded services, which run in this one.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/functions/database.rs"]
mod database;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/functions/lambda_api.rs"]
mod lambda_api;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/functions/payloads.rs"]
mod payloads;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/functions/world.rs"]
mod world;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldstream_local::{Fault, When};
use foldstream_log::{Append, EventLog, NewEvent};
use futures::future::join_all;
use tokio::process::Child;
use tokio::time::sleep;

use self::database::{Database, connect};
use self::lambda_api::LambdaApi;
use self::world::{FIFO_TOPIC, TOPIC, World};

const STANDARD: &[&str] = &["EVENTS_TOPIC_ARN"];
const BOTH: &[&str] = &["EVENTS_TOPIC_ARN", "EVENTS_FIFO_TOPIC_ARN"];
const EVENTS_PER_STREAM: usize = 10;
const ROUNDS: usize = 15;
const COMMITS_PER_ROUND: usize = 800;
const TIMED_EVENTS: usize = 800;

struct Site {
    database: Database,
    world: World,
    log: Arc<dyn EventLog>,
}

impl Site {
    async fn new(destinations: &[&str], has_queue: bool) -> Self {
        let (database, mut world) = (
            Database::new().await,
            World::publishing_to(destinations).await,
        );
        world.set("EVENTS_DATABASE_URL", &database.url);
        world.set("SETUP_RELAY", has_queue.to_string());
        world.set("METRICS", "off");
        world.set("LOG_LEVEL", "warn");
        let (shop, wiring) = (foldstream_shop::application(), world.wiring());
        foldstream_lambda::prepare(&shop, &wiring)
            .await
            .expect("setup");
        let log = wiring.log().await.expect("the log");
        Self {
            database,
            world,
            log,
        }
    }

    async fn append(&self, stream: String, events: usize) {
        let event = NewEvent::new(
            "order:item-added",
            r#"{"sku":"mug","quantity":2,"unitCents":150}"#,
        );
        let append = Append::new(stream, "order").events(vec![event; events]);
        self.log.append(append).await.expect("a commit");
    }

    async fn start_relay(&self) -> (Child, LambdaApi) {
        let api = LambdaApi::start().await;
        (0..10).for_each(|_| api.enqueue("{}"));
        let mut command = api.function("relay", &self.world);
        (
            command
                .stdout(std::io::stderr())
                .spawn()
                .expect("the relay"),
            api,
        )
    }

    async fn emptied(&self) {
        let client = connect(&self.database.url).await;
        let first = "SELECT min(due_at) IS NULL FROM evt_events__evt_fs_relay";
        while !client
            .query_one(first, &[])
            .await
            .expect("the queue")
            .get::<_, bool>(0)
        {
            sleep(Duration::from_millis(20)).await;
        }
    }
}

fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

/// The two logs take turns, so that a slow minute of the machine's falls on both.
async fn commit_cost(writers: usize, events: usize) {
    let sites = [
        Site::new(STANDARD, false).await,
        Site::new(STANDARD, true).await,
    ];
    let mut micros = [Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        for (site, micros) in sites.iter().zip(&mut micros) {
            let began = Instant::now();
            join_all((0..writers).map(async |writer| {
                for commit in 0..COMMITS_PER_ROUND / writers {
                    site.append(format!("{round}-{writer}-{}", commit / 10), events)
                        .await;
                }
            }))
            .await;
            micros.push(began.elapsed().as_secs_f64() * 1e6 / COMMITS_PER_ROUND as f64);
        }
    }
    let [without, with] = micros.map(|mut it| quantile(&mut it, 0.5));
    println!(
        "| {writers} | {events} | {without:.0} | {with:.0} | {:.2} |",
        with / without
    );
}

/// A process's CPU seconds and its peak memory in MiB.
fn usage(process: &Child) -> (f64, f64) {
    let read = |file| {
        std::fs::read_to_string(format!("/proc/{}/{file}", process.id().expect("it runs")))
            .expect("Linux")
    };
    let number = |word: Option<&str>| {
        word.and_then(|it| it.parse::<f64>().ok())
            .expect("a number")
    };
    let ticks = |field| number(read("stat").split(' ').nth(field));
    let peak = number(
        read("status")
            .split_whitespace()
            .skip_while(|it| *it != "VmHWM:")
            .nth(1),
    );
    ((ticks(13) + ticks(14)) / 100.0, peak / 1_024.0)
}

async fn backlog(destinations: &[&str], events: usize) {
    let site = Site::new(destinations, true).await;
    for stream in 0..events / EVENTS_PER_STREAM {
        site.append(format!("order-{stream}"), EVENTS_PER_STREAM)
            .await;
    }
    let (began, (relay, _api)) = (Instant::now(), site.start_relay().await);
    site.emptied().await;
    let (wall, (cpu, memory)) = (began.elapsed().as_secs_f64(), usage(&relay));
    for topic in &[TOPIC, FIFO_TOPIC][..destinations.len()] {
        assert_eq!(site.world.services.accepted(topic).len(), events, "{topic}");
    }
    let (to, rate) = (
        ["standard", "both"][destinations.len() - 1],
        events as f64 / wall,
    );
    println!("| {to} | {events} | {wall:.1} | {rate:.0} | {cpu:.1} | {memory:.1} |");
}

/// From the return of an append to the arrival of the request that carries its event.
async fn delay(writers: usize) {
    let (site, arrivals) = (
        Site::new(STANDARD, true).await,
        Arc::new(Mutex::new(Vec::new())),
    );
    let seen = Arc::clone(&arrivals);
    let note = When::operation("PublishBatch")
        .always()
        .matching(move |request| {
            seen.lock()
                .expect("no panic")
                .push((Instant::now(), request.body.to_string()));
            false
        });
    site.world.services.inject(note, Fault::Unavailable);
    let _relay = site.start_relay().await;
    site.append("warm-up".into(), 1).await;
    site.emptied().await;
    let commits = join_all((0..writers).map(async |writer| {
        let (mut random, mut times) = (fastrand::Rng::with_seed(writer as u64), Vec::new());
        for number in (writer..TIMED_EVENTS).step_by(writers) {
            sleep(Duration::from_millis(random.u64(..40))).await;
            site.append(format!("timed-{number}-"), 1).await;
            times.push((number, Instant::now()));
        }
        times
    }));
    let commits = commits.await.concat();
    site.emptied().await;
    let mut arrived = BTreeMap::new();
    for (time, body) in arrivals.lock().expect("no panic").iter() {
        for number in body
            .split("timed-")
            .filter_map(|it| it.split('-').next()?.parse::<usize>().ok())
        {
            arrived.entry(number).or_insert(*time);
        }
    }
    let millis = |(number, time): &(usize, Instant)| {
        arrived[number]
            .saturating_duration_since(*time)
            .as_secs_f64()
            * 1e3
    };
    let mut millis = Vec::from_iter(commits.iter().map(millis));
    let [median, high, highest] = [0.5, 0.99, 1.0].map(|it| quantile(&mut millis, it));
    println!("| {writers} | {median:.1} | {high:.1} | {highest:.1} |");
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!(
        "| Writers | Events in a commit | Without the trigger, µs | With it, µs | Ratio |\n| --: | --: | --: | --: | --: |"
    );
    for (writers, events) in [(1, 1), (8, 1), (1, 10)] {
        commit_cost(writers, events).await;
    }
    println!(
        "\n| Topics | Events | Wall, s | Events a second | CPU, s | Peak memory, MiB |\n| --- | --: | --: | --: | --: | --: |"
    );
    for destinations in [STANDARD, BOTH] {
        for events in [10_000, 30_000, 100_000] {
            backlog(destinations, events).await;
        }
    }
    println!(
        "\n| Writers | Median delay, ms | 99th percentile | Longest |\n| --: | --: | --: | --: |"
    );
    for writers in [1, 8] {
        delay(writers).await;
    }
}
