//! `backfill` and `republish`.

use std::collections::BTreeSet;

use foldstream_local::{Accepted, Fault, Function, StreamPoller, When};
use foldstream_shop::application;

use super::*;
use crate::backfill::PROJECTIONS;

/// Three pages of streams, each with one effect.
const ORDERS: usize = 220;

async fn many_orders() -> (Stack, Variables) {
    let stack = Stack::start(application()).await.unwrap();
    let variables = stack.variables();
    append(
        &variables,
        (0..ORDERS)
            .map(|n| format!("o{n}"))
            .flat_map(|id| [placed(&id), added(&id)]),
    );
    (stack, variables)
}

fn ids(envelopes: &[Accepted]) -> Vec<String> {
    columns(
        &Vec::from_iter(envelopes.iter().map(Accepted::json)),
        &["id"],
    )
}

#[tokio::test]
async fn a_backfill_is_killed_and_resumed() {
    let (stack, variables) = many_orders().await;
    let services = stack.services();
    // Killed in the middle of a send, it would hold that row's claim until the lease ran out.
    let mut storing_only = variables.clone();
    storing_only.remove("EFFECTS_QUEUE_URL");
    let hold = services.hold_reply(When::operation("TransactWriteItems").after(150));
    let mut child = spawn(&storing_only, "backfill open-orders --segments 1");
    hold.reached(1).await;
    child.kill().unwrap();
    child.wait().unwrap();
    hold.release();
    let status = status_of(&variables, "open-orders@1");
    assert_eq!(
        (&status["state"], &status["backfill"]["streams"]),
        (&"behind".into(), &100.into())
    );

    let job = ("views", "backfill#open-orders@1", text("segment#00"));
    let quiet_since = jiff::Timestamp::now() - jiff::SignedDuration::from_mins(10);
    set(&stack, job, "_updated", text(&quiet_since.to_string())).await;
    let status = status_of(&variables, "open-orders@1");
    assert_eq!(
        (&status["state"], &status["backfill"]["state"]),
        (&"stuck".into(), &"stopped".into())
    );

    services.reset_counts();
    let resumed = cli(&variables, "backfill open-orders --json");
    assert!(resumed.err.contains("resuming"), "{}", resumed.err);
    assert_eq!(resumed.json_lines()[0]["streams"], ORDERS);
    // A run from the start lists three items of each stream, and reads two events.
    assert!(services.counts().items_read("events") < 4 * ORDERS);
    cli(&variables, "verify open-orders").ok();
    let effects = stack.effects();
    let causes = BTreeSet::from_iter(
        effects
            .iter()
            .map(|(_, effect)| &effect.attributes["eventId"]),
    );
    assert_eq!((effects.len(), causes.len()), (ORDERS, ORDERS));
}

#[tokio::test]
async fn a_run_that_was_left_for_half_a_day_is_not_resumed() {
    let (stack, variables) = undelivered().await;
    cli(&variables, "backfill order-balance --segments 1").ok();
    let job = || ("views", "backfill#order-balance@1", text("segment#00"));
    set(&stack, job(), "_done", number(0)).await;
    set(&stack, job(), "_updated", text("2020-01-01T00:00:00Z")).await;
    let again = cli(&variables, "backfill order-balance --json");
    assert_eq!(again.err, "");
    assert_eq!(again.json_lines()[0]["streams"], 5);
}

#[tokio::test]
async fn a_dry_run_counts_the_effects_and_changes_nothing() {
    let (stack, variables) = undelivered().await;
    stack.services().reset_counts();
    let keys = ["streams", "folded", "effects", "muted", "parked"];
    let dry = columns(
        &cli(&variables, "backfill open-orders --dry-run --json").json_lines(),
        &keys,
    );
    assert_eq!((writes(&stack), &*dry[0]), (0, "3 8 4 0 0"));
    assert_eq!(
        columns(
            &cli(&variables, "backfill open-orders --json --rate 1000").json_lines(),
            &keys
        ),
        dry
    );
}

#[tokio::test]
async fn dropped_deliveries_are_healed_by_backfill_and_republish() {
    let stack = Stack::start(application()).await.unwrap();
    let variables = stack.variables();
    let mut poller = StreamPoller::new(stack.services(), "events").unwrap();
    let deliver = async |records: Vec<Value>| {
        let batch = serde_json::json!({"Records": records}).to_string();
        for function in [Function::Publisher, Function::Projector] {
            stack.invoke(function, &batch).await.unwrap();
        }
    };
    append(
        &variables,
        [placed("before"), placed("across"), placed("quiet")],
    );
    deliver(poller.take_records().unwrap()).await;
    let outage = jiff::Timestamp::now();
    let scan = event("parcel-1", "parcel:scanned", r#"{"place":"York"}"#);
    append(
        &variables,
        [
            added("across"),
            added("quiet"),
            placed("during"),
            added("during"),
            scan,
        ],
    );
    assert!(!poller.take_records().unwrap().is_empty());
    append(&variables, [added("across")]);
    deliver(poller.take_records().unwrap()).await;

    assert_eq!(
        columns(
            &[status_of(&variables, "open-orders@1")],
            &["state", "laggingStreams"]
        ),
        ["behind 2"]
    );
    let mut found = columns(
        &failing_json(cli(&variables, "verify open-orders --grace 0 --json")),
        &["kind", "row"],
    );
    found.sort();
    assert_eq!(found, ["behind quiet", "missing during", "summary null"]);

    for projection in PROJECTIONS {
        cli(&variables, &format!("backfill {projection}")).ok();
        cli(&variables, &format!("verify {projection}")).ok();
    }
    for to in ["topic", "fifo-topic"] {
        cli(
            &variables,
            &format!("republish --to {to} --since {outage} --yes"),
        )
        .ok();
    }
    let all = [
        "across:1",
        "across:2",
        "across:3",
        "before:1",
        "during:1",
        "during:2",
        "parcel-1:1",
        "quiet:1",
        "quiet:2",
    ];
    assert_eq!(
        Vec::from_iter(BTreeSet::from_iter(ids(&stack.envelopes()))),
        all
    );
    let (mut firsts, mut seen) = (ids(&stack.ordered_envelopes()), BTreeSet::new());
    firsts.retain(|id| seen.insert(id.clone()));
    firsts.sort_by_key(|id| id.split(':').next().map(str::to_owned));
    assert_eq!(firsts, all);
    assert_eq!(stack.effects().len(), 4);
    assert_eq!(
        columns(&cli(&variables, "status --json").json_lines(), &["state"]),
        ["ok"; 6]
    );
}

#[tokio::test]
async fn republish_asks_first_selects_and_gets_past_deduplication() {
    let (stack, variables) = delivered().await;
    stack.services().reset_counts();
    cli(&variables, "republish --to topic").fails_with("Add --yes");
    cli(&variables, "republish --to topics --yes").fails_with("--to must be");
    cli(&variables, "republish --to topic --stream ordr-1 --yes")
        .fails_with("no stream \"ordr-1\"");
    cli(&variables, "republish --to bus --yes").fails_with("EVENTS_BUS_NAME");
    cli(
        &variables,
        "republish --to topic --since 2030-01-01T00:00:00Z --until 2020-01-01T00:00:00Z",
    )
    .fails_with("before --until");
    for (selection, expected) in [
        ("--rate 50", 12),
        ("--entity-type parcel", 2),
        ("--type order:placed --type order:shipped", 4),
        ("--until 2020-01-01T00:00:00Z", 0),
    ] {
        let dry = cli(
            &variables,
            &format!("republish --to topic --dry-run --json {selection}"),
        );
        assert_eq!(dry.json_lines()[0]["published"], expected, "{selection}");
    }
    assert_eq!(writes(&stack), 0);

    for _ in 0..2 {
        cli(
            &variables,
            "republish --to fifo-topic --stream order-2 --yes",
        )
        .ok();
    }
    assert_eq!(
        ids(&stack.ordered_envelopes()[12..]),
        ["order-2:1", "order-2:2"].repeat(2)
    );
    let queue = stack.services().create_queue("audit", &[]).unwrap();
    cli(&variables, &format!("republish --to {queue} --yes")).ok();
    assert_eq!(stack.services().accepted(&queue).len(), 12);
}

#[tokio::test]
async fn republish_resumes_after_an_outage() {
    let (stack, variables) = many_orders().await;
    let command = "republish --to topic --segments 1 --yes";
    stack.services().inject(
        When::operation("PublishBatch").after(25).always(),
        Fault::Error("AuthorizationError"),
    );
    cli(&variables, command).fails_with("safe to run again");
    stack.services().heal();
    let before = stack.envelopes().len();
    cli(&variables, command).ok();
    let sent = ids(&stack.envelopes());
    assert_eq!(sent.len() - before, 2 * (ORDERS - 100));
    assert_eq!(BTreeSet::from_iter(sent).len(), 2 * ORDERS);
}

#[tokio::test]
async fn an_old_republish_with_no_end_starts_afresh() {
    let (stack, variables) = delivered().await;
    let command = "republish --to topic --segments 1 --yes --json";
    cli(&variables, command).ok();
    let scan = stack.services().dynamodb().scan().table_name("views");
    let items = scan.send().await.unwrap().items.unwrap();
    let segment = items.iter().find(|item| item["sk"] == text("segment#00"));
    let job = || {
        (
            "views",
            &**segment.unwrap()["pk"].as_s().unwrap(),
            text("segment#00"),
        )
    };
    set(&stack, job(), "_done", number(0)).await;
    set(&stack, job(), "_updated", text("2020-01-01T00:00:00Z")).await;
    let again = cli(&variables, command);
    assert_eq!(again.err, "");
    assert_eq!(again.json_lines()[0]["published"], 12);
}
