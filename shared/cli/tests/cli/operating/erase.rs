//! `erase`.

use foldstream_log::{Sequence, Snapshot};
use foldstream_shop::application;

use super::*;

fn registered(id: &str, name: &str) -> String {
    event(
        id,
        "customer:registered",
        &format!(r#"{{"name":"{name}","email":"{name}@example.com"}}"#),
    )
}

async fn items_with(stack: &Stack, text: &str) -> usize {
    let mut count = 0;
    for table in ["events", "views"] {
        let scan = stack
            .services()
            .dynamodb()
            .scan()
            .table_name(table)
            .send()
            .await
            .unwrap();
        count += scan
            .items()
            .iter()
            .filter(|it| format!("{it:?}").contains(text))
            .count();
    }
    count
}

#[tokio::test]
async fn it_asks_first_leaves_the_name_nowhere_and_sends_nothing() {
    let mut stack = Stack::start(application()).await.unwrap();
    let variables = stack.variables();
    append(
        &variables,
        [
            registered("c-1", "Lovelace"),
            registered("c-2", "Hopper"),
            placed("o-1"),
        ],
    );
    let snapshot = Snapshot::new(
        "c-1",
        "customer",
        1,
        Sequence::new(1),
        r#"{"name":"Lovelace"}"#,
    );
    stack.log().write_snapshot(&snapshot).await.unwrap();
    stack.run_until_quiet().await.unwrap();

    stack.services().reset_counts();
    cli(&variables, "erase c-1")
        .fails_with(r#"erase the personal data of "c-1" for good, rewriting 1 event"#);
    cli(&variables, "erase c-1 o-1 --yes").fails_with(r#"what is personal in "order" events"#);
    cli(&variables, "erase c-1 c-9 --yes").fails_with("no such stream. Nothing was changed.");
    cli(&variables, "erase --row open-orders o-1 --yes").fails_with("has a redaction");
    assert!(
        cli(&variables, "erase c-1 --dry-run")
            .ok()
            .starts_with("Would erase")
    );
    assert_eq!(
        (writes(&stack), items_with(&stack, "Lovelace").await),
        (0, 3)
    );

    let receipt = cli(&variables, "erase --row customers c-1 --yes --json").json_lines();
    assert_eq!(
        columns(
            &receipt[..1],
            &["stream", "events", "snapshot", "rows", "leftovers"]
        ),
        ["c-1 1 deleted 1 []"]
    );
    assert!(
        columns(&receipt[1..], &["place", "expires"])
            .contains(&"queues and dead-letter queues within 14 days".into())
    );
    stack.run_until_quiet().await.unwrap();
    assert_eq!(
        (
            items_with(&stack, "Lovelace").await,
            items_with(&stack, "Hopper").await
        ),
        (0, 2)
    );
    assert_eq!(
        (
            stack.envelopes().len(),
            stack.ordered_envelopes().len(),
            stack.dead_letters().len()
        ),
        (3, 3, 0)
    );
    cli(&variables, "verify customers").ok();
    cli(&variables, "doctor").ok();
}

#[tokio::test]
async fn doctor_objects_to_an_erasure_that_a_restore_has_undone_until_it_is_repeated() {
    let stack = Stack::start(application()).await.unwrap();
    let variables = stack.variables();
    append(&variables, [registered("c-1", "Lovelace")]);
    cli(&variables, "erase c-1 --yes").ok();
    delete(&stack, ("views", "erasures", text("stream#c-1"))).await;
    set(&stack, row("row#customers#1#c-1"), "name", text("Lovelace")).await;

    let checks = failing_json(cli(&variables, "doctor --json"));
    assert!(columns(&checks, &["check", "verdict"]).contains(&"erasures problem".into()));
    assert_eq!(
        columns(
            &cli(&variables, "erase --list --json").json_lines(),
            &["entityId", "finished"]
        ),
        ["c-1 false"]
    );
    cli(&variables, "erase --again --yes").ok();
    assert_eq!(items_with(&stack, "Lovelace").await, 0);
    cli(&variables, "doctor").ok();
}

#[tokio::test]
async fn rebuild_removes_the_row_of_a_stream_that_was_deleted_by_hand() {
    let (stack, variables) = delivered().await;
    append(&variables, [placed("gone"), added("gone")]);
    cli(&variables, "backfill open-orders").ok();
    for sequence in [-1, 1, 2] {
        delete(&stack, ("events", "gone", number(sequence))).await;
    }
    cli(&variables, "verify open-orders").fails_with("does not agree");
    cli(&variables, "rebuild open-orders gone --yes").ok();
    cli(&variables, "get open-orders gone").fails_with("has no row");
    cli(&variables, "verify open-orders").ok();
}
