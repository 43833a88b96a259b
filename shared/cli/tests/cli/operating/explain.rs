//! `explain` and `rows`.

use serde_json::json;

use super::*;

fn at(line: String, time: &str) -> String {
    line.replace(
        "}\n",
        &format!(",\"metadata\":{{\"timestamp\":\"{time}\"}}}}\n"),
    )
}

#[tokio::test]
async fn explain_prints_each_event_with_what_it_changed_and_writes_nothing() {
    let (mut stack, variables) = delivered().await;
    let times = [
        "2026-03-01T09:00:00Z",
        "2026-03-01T12:00:00+02:00",
        "2026-03-01T11:00:00Z",
    ];
    append(
        &variables,
        [placed("o"), added("o"), placed("o")]
            .into_iter()
            .zip(times)
            .map(|(line, time)| at(line, time)),
    );
    stack.run_until_quiet().await.unwrap();
    stack.services().reset_counts();

    let printed = cli(&variables, "explain open-orders o").ok();
    let lines = Vec::from_iter(printed.lines());
    assert_eq!(
        lines[..2],
        ["o:1  order:placed  2026-03-01T09:00:00Z", "  created"]
    );
    assert_eq!(
        lines[6..9],
        [
            "o:2  order:item-added  2026-03-01T10:00:00Z",
            r#"  skus: [] -> ["mug"]"#,
            "  totalCents: 0 -> 10"
        ]
    );
    assert!(
        lines[9].starts_with(r#"  effect to effects: {"kind":"reserve-stock""#)
            && lines[11].starts_with("  rejected: ")
    );
    assert_eq!(lines.last(), Some(&"The stored row agrees."));

    let lines = cli(&variables, "explain open-orders o --json").json_lines();
    assert_eq!(
        columns(&lines, &["eventId", "outcome", "stored"]),
        [
            "o:1 applied null",
            "o:2 applied null",
            "o:3 rejected agrees"
        ]
    );
    assert_eq!(
        lines[1]["changes"]["totalCents"],
        json!({"before": 0, "after": 10})
    );
    assert_eq!(
        lines[2]["row"],
        cli(&variables, "get open-orders o --json").json_lines()[0]["row"]
    );
    let then = cli(
        &variables,
        "explain open-orders o --json --at 2026-03-01T09:59:59Z",
    )
    .json_lines();
    assert_eq!((then.len(), &then[0]["row"]["totalCents"]), (1, &json!(0)));

    let whole = cli(&variables, "explain product-sales mug");
    assert!(
        whole.err.contains("the whole log is read")
            && whole.ok().ends_with("The stored row agrees.\n")
    );
    let narrow = cli(&variables, "explain product-sales mug --stream o --json");
    assert!(!narrow.err.contains("whole log"));
    assert_eq!(
        columns(&narrow.json_lines(), &["eventId", "stored"]),
        ["o:2 not compared"]
    );
    assert_eq!(writes(&stack), 0);
}

#[tokio::test]
async fn rows_prints_what_get_does_for_every_row_and_fails_on_a_damaged_one() {
    let (stack, variables) = delivered().await;
    let sorted = |text: String| {
        let mut lines = Vec::from_iter(text.lines().map(String::from));
        lines.sort();
        lines
    };
    assert_eq!(
        sorted(cli(&variables, "rows order-balance --json").ok()),
        sorted(
            cli(
                &variables,
                "get order-balance order-1 order-2 order-3 --json"
            )
            .ok()
        )
    );
    assert_eq!(
        columns(
            &cli(&variables, "rows open-orders --json --segments 3").json_lines(),
            &["key"]
        ),
        ["order-2"]
    );
    set(
        &stack,
        row("row#order-balance#1#order-1"),
        "_revision",
        text("one"),
    )
    .await;
    assert_eq!(
        failing_json(cli(&variables, "rows order-balance --json")).len(),
        2
    );
}
