//! Deploys that change the application, with its functions and commands on one embedded stack.

#[path = "../../../../shared/cli/tests/cli/operating/aws.rs"]
mod aws;
mod changes;
mod handlers;

use std::collections::BTreeMap;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use foldstream_lambda::{Config, Outbox, Projector, Wiring};
use foldstream_local::{Stack, StreamPoller, When};
use foldstream_log::{Append, Metadata};
use foldstream_operations_tests::{CUT_OVER, release};
use foldstream_projection::{Deploy, Engine, Feed};
use foldstream_shop::OrderEvent;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::time::{Instant, sleep};

type Variables = BTreeMap<String, String>;

struct Site {
    stack: Stack,
    variables: Variables,
    poller: StreamPoller,
    /// The name of what is deployed.
    release: &'static str,
    now: Timestamp,
    /// The ids of the events that must each cause one effect.
    causes: Vec<String>,
}

fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

/// The exit code, the JSON Lines and the standard error.
fn finish(child: Child) -> (i32, Vec<Value>, String) {
    let output = child.wait_with_output().unwrap();
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let error = String::from_utf8(output.stderr).unwrap();
    (
        output.status.code().unwrap(),
        lines.map(Result::unwrap).collect(),
        error,
    )
}

impl Site {
    async fn start(name: &'static str, now: Timestamp) -> Self {
        let stack = Stack::start(release(name).unwrap()).await.unwrap();
        let mut variables = stack.variables();
        // Not FIFO, which would hide an effect that both versions send.
        let queue = stack.services().create_queue("every-send", &[]).unwrap();
        variables.insert("EFFECTS_QUEUE_URL".into(), queue);
        let poller = StreamPoller::new(stack.services(), "events").unwrap();
        Self {
            stack,
            variables,
            poller,
            release: name,
            now,
            causes: Vec::new(),
        }
    }

    fn wiring(&self) -> Wiring {
        Wiring::new(
            Config::from_pairs(self.variables.clone()),
            self.stack.services().sdk_config(),
        )
    }

    /// Records a release as `setup` would have at the site's time, which is long past.
    async fn deploy(&mut self, name: &'static str, why: Deploy) {
        let (wiring, now) = (self.wiring(), self.now);
        let engine = Engine::builder(
            release(name).unwrap(),
            wiring.log().await.unwrap(),
            wiring.views().unwrap(),
        );
        let plan = engine
            .clock(move || now)
            .build()
            .unwrap()
            .deploy(why)
            .await
            .unwrap();
        assert!(
            why == Deploy::Rollback || plan.refusals().next().is_none(),
            "{plan:?}"
        );
        self.release = name;
    }

    /// Adds an item to an order, which is placed first if it is new.
    async fn add(&mut self, order: &str, sku: &str) {
        let is_new = self.stack.log().head(&order.into()).await.unwrap().get() == 0;
        let mut events = Vec::from_iter(is_new.then(|| OrderEvent::Placed {
            customer_id: "c".into(),
        }));
        events.push(OrderEvent::ItemAdded {
            sku: sku.into(),
            quantity: 1,
            unit_cents: 10,
        });
        let append = Append::of(order, &events)
            .unwrap()
            .metadata(Metadata::stamped(self.now, "commit"));
        let position = self.stack.log().append(append).await.unwrap();
        self.causes.push(format!("{order}:{}", position.sequence));
    }

    async fn deliver(&mut self) {
        let application = release(self.release).unwrap();
        let projector = Projector::new(application, Feed::Projector, &self.wiring())
            .await
            .unwrap();
        let handle = async |event: Value| {
            let response = projector.handle(&event.to_string(), deadline()).await;
            response.map(|response| serde_json::to_value(response).unwrap())
        };
        self.poller.drain(handle).await.unwrap();
    }

    async fn sweep(&self) {
        let outbox = Outbox::new(release(self.release).unwrap(), &self.wiring())
            .await
            .unwrap();
        outbox.handle("{}", deadline()).await.unwrap();
    }

    fn spawn(&self, line: &str) -> Child {
        Command::new(env!("CARGO_BIN_EXE_shop-release"))
            .args(line.split(' ').chain(["--json"]))
            .env_clear()
            .envs([
                ("RELEASE", self.release),
                ("AWS_EC2_METADATA_DISABLED", "true"),
            ])
            .envs(&self.variables)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    #[track_caller]
    fn run(&self, line: &str) -> Vec<Value> {
        let (code, lines, error) = finish(self.spawn(line));
        assert_eq!(code, 0, "{line}: {error} {lines:?}");
        lines
    }

    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        let (code, _, error) = finish(self.spawn(line));
        assert!(code == 1 && error.contains(cause), "{line}: {error}");
    }

    async fn assert_each_effect_arrived_once(&self) {
        self.sweep().await;
        let sent = self.stack.services().accepted("every-send");
        let mut sent = Vec::from_iter(sent.iter().map(|effect| &effect.attributes["eventId"]));
        let mut causes = Vec::from_iter(&self.causes);
        sent.sort();
        causes.sort();
        assert_eq!(sent, causes);
    }
}

#[tokio::test]
async fn version_2_is_backfilled_under_live_appends_and_cut_over() {
    let mut site = Site::start("first", CUT_OVER - SignedDuration::from_hours(1)).await;
    for n in 0..40 {
        site.add(&format!("o{}", n % 20), "mug").await;
    }
    site.deliver().await;

    site.deploy("both", Deploy::Forward).await;
    site.refuses("backfill open-orders", "several versions");
    assert_eq!(site.run("status")[1]["laggingStreams"], 20);
    let dry = site.run("backfill open-orders@2 --dry-run").remove(0);
    assert_eq!((&dry["effects"], &dry["muted"]), (&0.into(), &40.into()));

    // The backfill has read a stream when live events overtake it, on both sides of the cut-over.
    let hold = site
        .stack
        .services()
        .hold_reply(When::operation("Query").on("events"));
    let backfill = site.spawn("backfill open-orders@2 --segments 2 --rate 60");
    hold.reached(1).await;
    site.add("o0", "mug").await;
    site.add("o1", "mug").await;
    site.deliver().await;
    site.now = CUT_OVER;
    for n in (0..24).step_by(2) {
        site.add(&format!("o{n}"), "mug").await;
    }
    hold.release();
    let verify = site.spawn("verify open-orders@1");
    for n in 0..6 {
        site.add(&format!("o{n}"), "mug").await;
        site.deliver().await;
    }
    for (code, lines, error) in [backfill, verify].map(finish) {
        assert_eq!(code, 0, "{error} {lines:?}");
    }
    assert_eq!(site.run("verify open-orders@2")[0]["rows"], 22);
    assert_eq!(site.run("get open-orders@2 o0")[0]["row"]["units"], 5);
    site.assert_each_effect_arrived_once().await;
    site.refuses("drop open-orders@1 --yes", "still has it");

    site.release = "second";
    site.run("setup");
    site.add("o0", "mug").await;
    site.deliver().await;
    site.refuses("drop open-orders@1", "Add --yes");
    assert_eq!(site.run("drop open-orders@1 --dry-run")[0]["rows"], 22);
    assert_eq!(site.stack.rows().await.unwrap().len(), 44);
    site.run("drop open-orders@1 --yes");
    let versions = site
        .stack
        .rows()
        .await
        .unwrap()
        .into_iter()
        .map(|row| row.id.version);
    assert_eq!(Vec::from_iter(versions), [2; 22]);
    assert_eq!(site.run("drop open-orders@1")[0]["items"], 0);
    site.run("verify open-orders");
    site.assert_each_effect_arrived_once().await;
}

/// A site on which two orders are parked, each with an event behind, and a third is not.
async fn poisoned() -> Site {
    let mut site = Site::start("faulty", CUT_OVER).await;
    poison(&mut site).await;
    site
}

async fn poison(site: &mut Site) {
    for sku in ["mug", "teapot", "mug"] {
        site.add("a", sku).await;
        site.add("b", sku).await;
        site.add("healthy", "mug").await;
        site.deliver().await;
    }
}

#[tokio::test]
async fn a_poison_event_is_parked_the_fix_deployed_and_the_stream_heals() {
    let mut site = poisoned().await;
    let units = |site: &Site| {
        let rows = site.run("get open-orders a b healthy");
        Vec::from_iter(rows.iter().map(|row| row["row"]["units"].clone()))
    };
    assert_eq!(units(&site), [1, 1, 3]);
    assert_eq!(site.run("status")[0]["state"], "stuck");
    let shown = site.run("parked show open-orders a").remove(0);
    assert_eq!(
        (&shown["event"]["payload"]["sku"], &shown["through"]),
        (&"teapot".into(), &4.into())
    );
    site.refuses("parked retry --all --yes", "still held up");

    site.release = "second";
    // A skip that is no longer needed loses nothing.
    let mended = site.run("parked skip open-orders a --yes").remove(0);
    assert_eq!(
        (&mended["skipped"], &mended["outcome"]),
        (&false.into(), &"clear".into())
    );
    // The other heals with no command, when its next retry is due.
    let due = site.stack.parked().await.unwrap()[0].due().unwrap();
    sleep(
        Timestamp::now()
            .duration_until(due)
            .try_into()
            .unwrap_or_default(),
    )
    .await;
    sleep(Duration::from_millis(5)).await;
    site.sweep().await;
    assert_eq!(units(&site), [3, 3, 3]);
    assert_eq!(site.run("status")[0]["state"], "ok");
    site.run("verify open-orders");
    site.assert_each_effect_arrived_once().await;
}

#[tokio::test]
async fn a_version_that_was_rolled_back_is_dropped_once_its_notes_are_settled() {
    let mut site = Site::start("first", CUT_OVER - SignedDuration::from_hours(2)).await;
    site.deploy("trial", Deploy::Forward).await;
    poison(&mut site).await;
    site.deploy("first", Deploy::Rollback).await;
    assert_eq!(site.run("status")[1]["retired"], true);
    site.refuses("drop open-orders@2 --yes", "2 parked streams");
    site.refuses("parked retry open-orders@2 a --yes", "still held up");
    site.run("parked skip open-orders@2 --all --yes");
    assert_eq!(site.run("drop open-orders@2 --yes")[0]["rows"], 3);
}
