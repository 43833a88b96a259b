use foldstream_local::{Fault, When};

use super::*;

const HELD: [&str; 4] = ["kind", "consumer", "stream", "sequence"];

fn poison(order: &str) -> String {
    event(
        order,
        "order:item-added",
        r#"{"sku":12345678901234567890123}"#,
    )
}

#[tokio::test]
async fn a_parked_event_is_listed_shown_retried_and_skipped() {
    let (mut stack, variables) = delivered().await;
    assert_eq!(cli(&variables, "parked list --json").ok(), "");
    append(&variables, [poison("order-2"), added("order-2")]);
    stack.run_until_quiet().await.unwrap();

    assert_eq!(cli(&variables, "parked list --json").json_lines().len(), 3);
    let listed = cli(&variables, "parked list open-orders --json").json_lines();
    assert_eq!(columns(&listed, &HELD), ["event open-orders@1 order-2 3"]);
    cli(&variables, "parked list open-order").fails_with("there is no projection");
    assert!(
        cli(&variables, "parked show open-orders order-2")
            .ok()
            .contains("12345678901234567890123")
    );
    assert_eq!(
        cli(&variables, "parked show open-orders order-2 --json").json_lines()[0]["event"]["sequence"],
        3
    );
    cli(&variables, "parked show open-orders order-1").fails_with("nothing of open-orders");
    let status = status_of(&variables, "open-orders@1");
    assert_eq!(
        columns(&[status], &["state", "parkedStreams", "laggingStreams"]),
        ["stuck 1 0"]
    );
    cli(&variables, "status --check")
        .fails_with("stuck: open-orders@1, order-balance@1, product-sales@1");
    crate::run_unread(&stack, &["status", "--check"]).fails_with("stuck: ");

    let retried = failing_json(cli(
        &variables,
        "parked retry open-orders order-2 --yes --json",
    ));
    assert_eq!(columns(&retried, &["outcome"]), ["failing"]);
    stack.services().reset_counts();
    assert_eq!(
        cli(&variables, "parked skip open-orders --yes").code,
        Some(2)
    );
    cli(&variables, "parked skip --all").fails_with("skip 3 events and 0 effects for good");
    let dry = cli(&variables, "parked skip --all --dry-run --json").json_lines();
    assert_eq!(columns(&dry, &["skipped", "outcome"]), ["true clear"; 3]);
    assert_eq!(writes(&stack), 0);

    cli(&variables, "parked skip open-orders order-2 --yes").ok();
    assert_eq!(stack.parked().await.unwrap().len(), 2);
    cli(&variables, "parked skip --all --yes").ok();
    assert_eq!(cli(&variables, "parked list").ok(), "Nothing is parked.\n");
    assert!(
        cli(&variables, "get open-orders order-2")
            .ok()
            .contains(r#""totalCents":3410"#)
    );
    cli(&variables, "verify open-orders").ok();
}

#[tokio::test]
async fn a_skip_passes_over_a_whole_hole() {
    let (stack, variables) = undelivered().await;
    append(&variables, [added("order-2"), added("order-2")]);
    for sequence in [2, 3] {
        delete(&stack, ("events", "order-2", number(sequence))).await;
    }
    cli(&variables, "backfill order-balance").fails_with("parked at order-2:2");
    assert_eq!(
        cli(&variables, "parked show order-balance order-2 --json").json_lines()[0]["event"],
        Value::Null
    );
    cli(&variables, "parked skip order-balance order-2 --yes").ok();
    assert!(
        cli(&variables, "get order-balance order-2")
            .ok()
            .contains(r#""dueCents":10,"#)
    );
}

#[tokio::test]
async fn parked_effects_are_listed_shown_skipped_and_retried() {
    let (mut stack, variables) = undelivered().await;
    let refusal = Fault::entries("InvalidMessageContents", |_, _| true);
    stack
        .services()
        .inject(When::operation("SendMessageBatch").always(), refusal);
    append(&variables, [poison("order-2")]);
    stack.run_until_quiet().await.unwrap();

    let listed = cli(&variables, "parked list --effects --json").json_lines();
    assert_eq!(
        columns(&listed, &["row", "position", "waiting", "eventId"]),
        ["order-1 1 3 order-1:2", "order-2 1 1 order-2:2"]
    );
    assert_eq!(
        cli(&variables, "parked show open-orders order-1 --json").json_lines()[0]["body"]["sku"],
        "kettle"
    );
    let status = status_of(&variables, "open-orders@1");
    assert!(
        status["oldestEffect"]["reason"]
            .as_str()
            .unwrap()
            .contains("InvalidMessageContents")
    );
    assert_eq!(
        columns(&[status], &["state", "parkedEffects", "pendingEffects"]),
        ["stuck 2 2"]
    );
    cli(&variables, "parked retry --all --effects --yes").fails_with("2 of 2 are still held up");
    cli(&variables, "parked skip open-orders order-2 --yes")
        .fails_with("add --events or --effects");

    stack.services().heal();
    cli(&variables, "parked skip --all --effects --dry-run").ok();
    cli(&variables, "parked skip open-orders order-1 --yes").ok();
    cli(&variables, "parked retry --all --effects --yes").ok();
    let effects = stack.effects();
    let causes = Vec::from_iter(
        effects
            .iter()
            .map(|(_, effect)| &effect.attributes["eventId"]),
    );
    assert_eq!(causes, ["order-1:3", "order-1:4", "order-2:2"]);
}

#[tokio::test]
async fn all_that_waits_in_a_row_can_be_skipped_with_none_sent() {
    let (mut stack, variables) = undelivered().await;
    let mut storing_only = variables.clone();
    storing_only.remove("EFFECTS_QUEUE_URL");
    cli(&storing_only, "backfill open-orders").ok();
    let skip = "parked skip open-orders order-1 --pending --effects --rest --yes";
    let of_events = skip.replace("--effects", "--events");
    assert_eq!(cli(&variables, &of_events).code, Some(2));
    let said = cli(&variables, skip).ok();
    assert!(
        said.contains("and 2 behind it; then nothing is left"),
        "{said}"
    );
    assert!(stack.effects().is_empty());

    stack.run_until_quiet().await.unwrap();
    cli(&variables, "parked retry --all --pending --yes").ok();
    let effects = stack.effects();
    let causes = effects
        .iter()
        .map(|(_, effect)| &effect.attributes["eventId"]);
    assert_eq!(Vec::from_iter(causes), ["order-2:2"]);
}

#[tokio::test]
async fn the_notes_of_a_destination_that_is_gone_are_deleted_only_by_its_name() {
    let (mut stack, mut variables) = undelivered().await;
    let topic = variables.remove("EVENTS_FIFO_TOPIC_ARN").unwrap();
    let refusal = Fault::entries("ParameterValueInvalid", |_, body| {
        body.contains("order-2:1")
    });
    stack
        .services()
        .inject(When::operation("PublishBatch").always(), refusal);
    stack.run_until_quiet().await.unwrap();

    cli(&variables, "parked skip --all --yes").fails_with("1 of 1 is still held up");
    cli(&variables, &format!("parked skip {topic} --all")).fails_with("no such destination");
    cli(&variables, &format!("parked skip {topic} --all --yes")).ok();
    assert_eq!(cli(&variables, "parked list").ok(), "Nothing is parked.\n");
}

#[tokio::test]
async fn effects_that_only_wait_are_behind_and_not_parked() {
    let (_stack, mut variables) = undelivered().await;
    variables.remove("EFFECTS_QUEUE_URL");
    cli(&variables, "backfill open-orders").ok();
    assert_eq!(
        columns(
            &[status_of(&variables, "open-orders@1")],
            &["state", "pendingEffects"]
        ),
        ["behind 4"]
    );
    let text = cli(&variables, "status --check").ok();
    assert!(
        text.contains("backfill done") && text.contains("oldest effect: row"),
        "{text}"
    );
    assert_eq!(cli(&variables, "parked list --json").ok(), "");
    assert_eq!(
        cli(&variables, "parked list --pending --json")
            .json_lines()
            .len(),
        2
    );
    cli(&variables, "parked skip open-orders order-1 --yes").fails_with("--pending");
}

#[tokio::test]
async fn all_parked_streams_are_retried_together() {
    let (mut stack, variables) = delivered().await;
    append(&variables, (0..50).map(|n| poison(&format!("bad-{n}"))));
    stack.run_until_quiet().await.unwrap();
    stack.services().reset_counts();
    let retried = failing_json(cli(&variables, "parked retry --all --yes --json"));
    assert_eq!(columns(&retried, &["outcome"]), ["failing"; 150]);
    let counts = stack.services().counts();
    // The listing's 16 shards, and then a few for each of the three projections.
    assert!(counts.operation("GetItem") + counts.operation("BatchGetItem") <= 16 + 15);
    assert_eq!(counts.operation("PutItem"), 150);
}
