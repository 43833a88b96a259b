//! The relay, on a real PostgreSQL server.

mod storm;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_lambda::{ErrorKind, Relay, prepare};
use foldstream_local::{Fault, When};
use foldstream_log::sql::{RelayQueue, Removal};
use foldstream_log::{Commit, Event, EventLog, Sequence, Snapshot};
use foldstream_shop::application;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{database::*, payloads::*, world::*};

const ENTRIES: &str = "evt_events__evt_fs_relay";
const COLUMNS: &str =
    "SELECT table_name, string_agg(column_name || ' ' || udt_name, ', ' ORDER BY ordinal_position)
    FROM information_schema.columns WHERE table_schema = 'public' GROUP BY 1 ORDER BY 1";

struct Site {
    database: Database,
    world: World,
    log: Arc<dyn EventLog>,
    queue: RelayQueue,
}

impl Site {
    /// A prepared log with no queue yet.
    async fn on(database: Database) -> Self {
        let mut world = World::publishing_to(&["EVENTS_TOPIC_ARN", "EVENTS_FIFO_TOPIC_ARN"]).await;
        world.set("EVENTS_DATABASE_URL", &database.url);
        let wiring = world.wiring();
        prepare(&application(), &wiring).await.unwrap();
        let (log, queue) = (
            wiring.log().await.unwrap(),
            wiring.relay_queue().await.unwrap(),
        );
        Self {
            database,
            world,
            log,
            queue,
        }
    }

    async fn new() -> Self {
        let site = Self::on(Database::new().await).await;
        assert!(site.queue.install().await.unwrap());
        site
    }

    async fn commit(&self, events: &[Event]) {
        let commit = Commit::new(&events[0].entity_id, events.to_vec());
        self.log.commit(&commit.into()).await.unwrap();
    }

    async fn relay(&self) -> Relay {
        Relay::new(application(), &self.world.wiring())
            .await
            .unwrap()
    }

    /// How many entries one claim finished and postponed.
    async fn relay_once(&self) -> (u64, u64) {
        let done = self.relay().await.relay_once(deadline()).await.unwrap();
        (done.finished, done.postponed)
    }

    async fn depth(&self) -> u64 {
        self.queue.backlog().await.unwrap().unwrap().depth
    }
}

async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let limit = Instant::now() + Duration::from_secs(120);
    while !holds().await {
        assert!(Instant::now() < limit, "{what} never happened");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

fn shortly() -> Instant {
    Instant::now() + Duration::from_secs(4)
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn installing_is_safe_to_repeat_and_removing_leaves_the_tables_as_they_were() {
    let mut site = Site::on(Database::new().await).await;
    let before = site.database.run(COLUMNS).await;
    assert_eq!(site.queue.backlog().await.unwrap(), None);
    site.world.set("SETUP_RELAY", "true");
    for is_new in [true, false] {
        let prepared = prepare(&application(), &site.world.wiring()).await.unwrap();
        assert_eq!(prepared.relay_installed, Some(is_new));
    }
    // A later release must find a queue that this one has left.
    let mut added = site.database.run(COLUMNS).await;
    added.retain(|it| !before.contains(it));
    assert_eq!(
        added,
        [
            "evt_events__evt_fs_relay|entity_id text, sequence int8, queued_at timestamptz, due_at timestamptz",
            "evt_events__evt_fs_relay_kept|entity_id text, sequence int8, queued_at timestamptz, event_id text, event_type text, version int8, entity_type text, payload bytea, metadata jsonb",
        ]
    );

    site.commit(&[placed("o")]).await;
    assert_eq!(site.queue.remove(false).await.unwrap(), Removal::Refused(1));
    site.commit(&[item("o", 2, "tea")]).await;
    assert_eq!(site.queue.remove(true).await.unwrap(), Removal::Removed(2));
    assert_eq!(site.queue.remove(false).await.unwrap(), Removal::Absent);
    site.commit(&[item("o", 3, "jam")]).await;
    assert_eq!(site.database.run(COLUMNS).await, before);
    let error = site
        .relay()
        .await
        .handle("{}", shortly())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("setup --relay"), "{error}");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_commit_that_ends_after_a_later_one_was_relayed_is_not_missed() {
    let site = Site::new().await;
    site.commit(&[placed("model")]).await;
    let slow = connect(&site.database.url).await;
    let insert = "BEGIN; CREATE TEMP TABLE copy AS TABLE evt_events;
        UPDATE copy SET entity_id = 'slow', event_id = 'slow:1'; INSERT INTO evt_events TABLE copy";
    slow.batch_execute(insert).await.unwrap();
    site.commit(&[placed("quick")]).await;
    assert_eq!(site.relay_once().await, (2, 0));
    slow.batch_execute("COMMIT").await.unwrap();
    assert_eq!(site.relay_once().await, (1, 0));
    assert_eq!(
        site.world.sorted_event_ids(TOPIC),
        ["model:1", "quick:1", "slow:1"]
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn its_envelopes_are_the_publishers() {
    let (site, events) = (
        Site::new().await,
        [placed("o é'\"\\"), item("o é'\"\\", 2, "<tea>")],
    );
    site.commit(&events).await;
    site.relay_once().await;
    let other = World::publishing_to(&["EVENTS_TOPIC_ARN", "EVENTS_FIFO_TOPIC_ARN"]).await;
    other.store(&events).await;
    assert_eq!(other.publish(&stream_batch(&events)).await, NONE);
    for topic in [TOPIC, FIFO_TOPIC] {
        let sent = |world: &World| {
            Vec::from_iter(
                world
                    .services
                    .accepted(topic)
                    .into_iter()
                    .map(|it| (it.body, it.attributes)),
            )
        };
        assert_eq!((sent(&site.world), sent(&other).len()), (sent(&other), 2));
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn an_event_that_nothing_can_take_is_dead_lettered_and_holds_up_no_other() {
    let site = Site::new().await;
    for stream in ["huge", "large", "good"] {
        site.commit(&[placed(stream)]).await;
    }
    let pad = |stream, bytes| {
        format!(
            "UPDATE evt_events SET payload = convert_to('\"' || repeat('x', {bytes}) || '\"', 'UTF8') WHERE entity_id = '{stream}'"
        )
    };
    site.database.run(&pad("huge", 3 << 20)).await;
    site.database.run(&pad("large", 1 << 20)).await;
    site.database
        .run(&format!("INSERT INTO {ENTRIES} VALUES ('never-there', 1)"))
        .await;

    assert_eq!(site.relay_once().await, (4, 0));
    for topic in [TOPIC, FIFO_TOPIC] {
        assert_eq!(site.world.event_ids(topic), ["good:1"]);
    }
    let letters = format!("{:?}", site.world.services.accepted(DEAD_LETTERS));
    for stream in ["huge", "large", "never-there"] {
        assert!(letters.contains(stream), "{stream}: {letters}");
    }

    // Its successor must not overtake it on the FIFO topic.
    site.commit(&[item("huge", 2, "tea")]).await;
    assert_eq!(site.relay_once().await, (1, 0));
    assert_eq!(site.world.event_ids(TOPIC), ["good:1", "huge:2"]);
    assert_eq!(site.world.event_ids(FIFO_TOPIC), ["good:1"]);
    let parked = site.world.items_with("_from").await;
    assert!(
        parked.iter().any(|it| it["_stream"] == "huge"),
        "{parked:?}"
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn what_a_destination_refuses_for_now_stays_in_the_queue_behind_the_rest() {
    let site = Site::new().await;
    site.commit(&[placed("unlucky")]).await;
    let refusal = When::operation("PublishBatch").on(TOPIC).always();
    site.world
        .services
        .inject(refusal, Fault::Error("KMSAccessDenied"));
    assert_eq!(site.relay_once().await, (0, 1));
    site.world.services.heal();
    site.commit(&[placed("next")]).await;
    until("the retry", async || {
        site.relay_once().await;
        site.depth().await == 0
    })
    .await;
    assert_eq!(site.world.sorted_event_ids(TOPIC), ["next:1", "unlucky:1"]);
    assert_eq!(site.world.event_ids(FIFO_TOPIC), ["unlucky:1", "next:1"]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn events_that_are_compacted_before_their_turn_are_still_published() {
    let mut site = Site::new().await;
    site.world.set("EVENTS_FIFO_TOPIC_ARN", "");
    site.commit(&[1, 2, 3].map(|it| event("m", it, "meter:read", json!(it))))
        .await;
    let (id, through) = ("m".into(), Sequence::new(2));
    site.log
        .write_snapshot(&Snapshot::new(&id, "meter", 2, through, "{}"))
        .await
        .unwrap();
    site.log.compact(&id, through).await.unwrap();
    assert_eq!(
        site.database.run("SELECT sequence FROM evt_events").await,
        ["3"]
    );

    assert_eq!(site.relay_once().await, (3, 0));
    assert_eq!(site.world.sorted_event_ids(TOPIC), ["m:1", "m:2", "m:3"]);
    site.relay().await.handle("{}", shortly()).await.unwrap();
    assert_eq!(
        site.database.run(&format!("TABLE {ENTRIES}_kept")).await,
        NONE
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_commit_notifies_a_listener() {
    let site = Site::new().await;
    let listener = site.queue.listen().await.unwrap();
    site.commit(&[placed("o")]).await;
    tokio::time::timeout_at(deadline(), listener.notified())
        .await
        .unwrap();
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn it_reports_depth_and_age_unless_the_trigger_is_off_and_then_it_fails() {
    let site = Site::new().await;
    site.commit(&[placed("o"), item("o", 2, "tea")]).await;
    site.database
        .run(&format!(
            "UPDATE {ENTRIES} SET queued_at = now() - interval '1 hour'"
        ))
        .await;
    let gauges = Arc::new(Mutex::new(Vec::new()));
    let seen = gauges.clone();
    let wiring = site.world.wiring().with_metrics(move |line| {
        let line: Value = line.parse().unwrap();
        seen.lock()
            .unwrap()
            .extend(line["RelayDepth"].as_u64().zip(line["RelayAge"].as_u64()));
    });
    let relay = Relay::new(application(), &wiring).await.unwrap();
    relay.handle("{}", shortly()).await.unwrap();
    assert!(
        matches!(gauges.lock().unwrap()[..], [(2, 3_600..)]),
        "{gauges:?}"
    );

    site.database
        .run("ALTER TABLE evt_events DISABLE TRIGGER USER")
        .await;
    let error = relay.handle("{}", shortly()).await.unwrap_err();
    assert_eq!(
        (error.kind(), gauges.lock().unwrap().len()),
        (ErrorKind::Configuration, 1)
    );
    assert!(site.queue.install().await.unwrap());
    assert!(
        relay
            .handle(&stream_batch([&placed("o")]), shortly())
            .await
            .is_err()
    );
    relay.handle("{}", shortly()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_second_stack_cannot_share_the_queue_or_the_mirror() {
    let (mut site, api) = (
        Site::new().await,
        crate::lambda_api::LambdaApi::start().await,
    );
    let url = site.database.url.clone();
    for (switch, value, table) in [
        ("SETUP_RELAY", "true", "relay"),
        ("MIRROR_DATABASE_URL", &url, "mirror"),
    ] {
        site.world.set(switch, value);
        let setup = foldstream_lambda::Setup::new(application(), &site.world.wiring());
        let refusal = async |stack: &str| {
            let mut request = api.resource_request("Create");
            request["StackId"] =
                format!("arn:aws:cloudformation:us-east-1:000000000000:stack/{stack}").into();
            let answer = setup
                .handle(&request.to_string(), deadline())
                .await
                .unwrap();
            (answer["Status"] != "SUCCESS").then(|| answer["Reason"].to_string())
        };
        assert_eq!(
            (refusal("blue/1").await, refusal("blue/2").await),
            (None, None)
        );
        let (reason, release) = (
            refusal("green/1").await.unwrap(),
            format!("DROP TABLE foldstream_{table}_owner"),
        );
        assert!(
            reason.contains("stack/blue") && reason.contains(&release),
            "{reason}"
        );
        site.database.run(&release).await;
        assert_eq!(refusal("green/1").await, None);
        site.world.set(switch, "");
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_removal_that_waits_for_a_claim_lets_its_relay_read_the_log() {
    let site = Site::new().await;
    site.commit(&[placed("o")]).await;
    let (claim, _) = site.queue.claim().await.unwrap().unwrap();
    let relay = async {
        let waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        until("the wait", async || {
            !site.database.run(waiting).await.is_empty()
        })
        .await;
        site.database
            .run("SET lock_timeout = '5s'; TABLE evt_events")
            .await;
        claim.settle(|_| true, Duration::ZERO).await.unwrap();
    };
    assert_eq!(
        futures::join!(site.queue.remove(true), relay).0.unwrap(),
        Removal::Removed(0)
    );
}
