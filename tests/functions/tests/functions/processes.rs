//! The functions as processes, under the Lambda runtime.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::process::Child;

use crate::{lambda_api::LambdaApi, payloads::*, world::*};

fn spawn(function: &str, world: &World, api: &LambdaApi) -> Child {
    api.function(function, world)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Waits for the process to end, and gives what it printed, all of which must be JSON lines.
async fn log_of(child: Child) -> (Option<i32>, Vec<Value>) {
    let output = child.wait_with_output().await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (
        output.status.code(),
        text.lines()
            .map(|line| serde_json::from_str(line).expect(line))
            .collect(),
    )
}

async fn stop(mut child: Child) -> Vec<Value> {
    child.start_kill().unwrap();
    log_of(child).await.1
}

#[tokio::test]
async fn the_functions_carry_an_order_and_log_no_payload_at_any_level() {
    let mut world = World::uninitialized().await;
    world.set("LOG_LEVEL", "trace");
    let events = [placed("order-1"), item("order-1", 2, "a-secret")];
    let records = batch([
        insert(1, &events[0]),
        insert(2, &events[1]),
        message("m-1", "a-secret"),
        message("m-2", r#"{"detail":{"sequence":"a-secret"}}"#),
    ]);

    for function in [
        "setup",
        "publisher",
        "projector",
        "subscriber",
        "outbox",
        "backfill",
    ] {
        let mut api = LambdaApi::start().await;
        let child = spawn(function, &world, &api);
        match function {
            "setup" => {
                api.enqueue(api.resource_request("Create").to_string());
                assert_eq!(api.expect("/answer").await["Status"], "SUCCESS");
                api.expect("/request-1/response").await;
                world.store(&events).await;
            }
            "outbox" => {
                api.enqueue(
                    r#"{"source":"aws.events","detail-type":"Scheduled Event","detail":{}}"#,
                );
                api.expect("/request-1/response").await;
            }
            "backfill" => {
                api.enqueue(r#"{"projection":"open-orders","segment":0}"#);
                assert_eq!(api.expect("/request-1/response").await["events"], 2);
            }
            _ => {
                api.enqueue(&records);
                assert_eq!(
                    api.expect("/request-1/response").await,
                    json!({"batchItemFailures": []}),
                    "{function}"
                );
            }
        }
        api.enqueue(r#""a-secret""#);
        assert_eq!(
            api.expect("/request-1/error").await["errorType"],
            "RefusedPayload",
            "{function}"
        );

        let log = json!(stop(child).await).to_string();
        assert!(
            log.contains(r#""requestId":"request-1""#) && !log.contains("a-secret"),
            "{function}: {log}"
        );
    }
    assert_eq!(world.event_ids(FIFO_TOPIC), ["order-1:1", "order-1:2"]);
    assert_eq!(
        world.services.accepted(EFFECTS)[0].json()["sku"],
        "a-secret"
    );
    assert_eq!(world.items_with("unitsSold").await.len(), 1);
}

#[tokio::test]
async fn metrics_are_printed_at_any_log_level() {
    let (mut world, mut api) = (World::new().await, LambdaApi::start().await);
    world.set("LOG_LEVEL", "off");
    let child = spawn("projector", &world, &api);
    api.enqueue(stream_batch([&placed("order-1")]));
    api.expect("/response").await;

    let [line] = &stop(child).await[..] else {
        panic!("not one line")
    };
    assert_eq!(
        line["_aws"]["CloudWatchMetrics"][0]["Namespace"],
        "foldstream"
    );
    // Without METRICS_STACK, the function's name stands for the stack.
    assert_eq!(
        (&line["Stack"], &line["Folded"]),
        (&json!("projector"), &json!(2))
    );
}

#[tokio::test]
async fn a_panic_is_logged_in_its_events_trace_without_its_message() {
    let (mut world, mut api) = (World::new().await, LambdaApi::start().await);
    let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let mut event = item("order-1", 2, "a-secret");
    event.metadata.trace = Some([("traceparent".into(), traceparent.into())].into());

    world.set("LOG_LEVEL", "error");
    let child = spawn("panicking-handler", &world, &api);
    api.enqueue(batch([queued(&event)]));
    assert_eq!(
        api.expect("/response").await,
        json!({"batchItemFailures": [{"itemIdentifier": "order-1:2"}]})
    );

    let log = stop(child).await;
    let panic = log
        .iter()
        .find(|line| line["message"] == "panicked")
        .unwrap();
    assert!(panic["location"].as_str().unwrap().contains("main.rs"));
    assert_eq!(
        panic["spans"][1],
        json!({"name": "event", "id": "order-1:2", "type": "order:item-added", "traceparent": traceparent})
    );
    assert!(!json!(log).to_string().contains("a-secret"));
}

#[tokio::test]
async fn a_failed_start_is_printed_and_reported_to_lambda() {
    for (function, name, value) in [
        ("publisher", "EVENT_SOURCE", ""),
        ("projector", "VIEWS_TABLE", ""),
        ("outbox", "LOG_LEVEL", "loud"),
    ] {
        let (mut world, mut api) = (World::new().await, LambdaApi::start().await);
        world.set("LOG_LEVEL", "off");
        world.set(name, value);
        let (code, log) = log_of(spawn(function, &world, &api)).await;

        let report = api.expect("/init/error").await;
        assert_eq!(
            (code, &log[0]["message"]),
            (Some(1), &report["errorMessage"])
        );
        assert!(
            report["errorMessage"].as_str().unwrap().starts_with(name),
            "{report}"
        );
    }
}

#[tokio::test]
async fn a_setup_that_cannot_start_still_answers() {
    for (function, level, cause) in [
        ("panicking-setup", "info", "panicked"),
        ("setup", "loud", "LOG_LEVEL"),
    ] {
        let (mut world, mut api) = (World::new().await, LambdaApi::start().await);
        world.set("LOG_LEVEL", level);
        let _child = spawn(function, &world, &api);
        api.enqueue(api.resource_request("Create").to_string());

        let answer = api.expect("/answer").await;
        assert!(
            answer["Status"] == "FAILED" && answer["Reason"].as_str().unwrap().contains(cause),
            "{answer}"
        );
    }
}

/// The most memory that the process has held, less its program text, which in a debug build is
/// several times what a release holds.
#[cfg(target_os = "linux")]
fn peak_data_mebibytes(child: &Child) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id().unwrap())).unwrap();
    let kibibytes = |name| {
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    (kibibytes("VmHWM:") - kibibytes("RssFile:")) / 1024
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_largest_batch_leaves_half_of_the_smallest_function_free() {
    /// Half of 128 MB, less 12 for the program text of a release.
    const LIMIT_MEBIBYTES: u64 = 49;
    for (payload_bytes, destinations) in [(500, &DESTINATIONS[..2]), (150_000, &DESTINATIONS[..])] {
        let (world, mut api) = (
            World::publishing_to(destinations).await,
            LambdaApi::start().await,
        );
        let record = |number: usize| {
            insert(
                number,
                &scan(
                    &format!("parcel-{}", number % 50),
                    number as i64 / 50 + 1,
                    &"x".repeat(payload_bytes),
                ),
            )
        };
        let count = (6 << 20) / record(9_999).to_string().len();

        let child = spawn("publisher", &world, &api);
        api.enqueue(batch((0..count).map(record)));
        assert_eq!(
            api.expect("/response").await,
            json!({"batchItemFailures": []})
        );
        assert_eq!(world.services.accepted(TOPIC).len(), count);
        let peak = peak_data_mebibytes(&child);
        println!("{count} records took {peak} MiB");
        assert!(peak <= LIMIT_MEBIBYTES, "{count} records took {peak} MiB");
    }
}

#[tokio::test]
async fn a_handler_that_names_no_function_stops_the_start_with_those_that_there_are() {
    let (world, api) = (World::new().await, LambdaApi::start().await);
    let (code, log) = log_of(spawn("bootstrap", &world, &api)).await;
    assert!(
        code == Some(1)
            && log[0]["message"]
                .as_str()
                .unwrap()
                .ends_with(r#"backfill, setup, relay or mirror, not "bootstrap""#),
        "{log:?}"
    );
}
