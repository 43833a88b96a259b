//! Event files with the mistakes that people make.

use foldstream_local::Stack;
use foldstream_shop::application;

use crate::{Variables, event, run};

const PLACED: &str = r#"{"customerId":"c"}"#;

fn mistyped() -> String {
    event("o-1", "order:placed", PLACED)
        + &event("o-1", "order:item_added", "{}").repeat(2)
        + &event("o-2", "order:placed", PLACED).replace(r#""order","#, r#""Order","#)
        + &event("n-1", "note:made", "{}")
}

fn decimal_point() -> String {
    event(
        "o-1",
        "order:item-added",
        r#"{"sku":"mug","quantity":2.0,"unitCents":850}"#,
    )
}

#[test]
fn the_demo_names_the_events_that_nothing_knows_and_the_field_that_does_not_decode() {
    let ran = run(&Variables::new(), &["demo", "-"], mistyped());
    let warnings = Vec::from_iter(ran.err.lines());
    assert_eq!(
        warnings[..2],
        [
            r#"warning: standard input, line 2: the application does not know "order:item_added" of "order" (2 events); the nearest is "order:item-added" of "order""#,
            r#"warning: standard input, line 4: the application does not know "order:placed" of "Order" (1 event); the nearest is "order:placed" of "order""#,
        ]
    );
    assert!(warnings[2].contains("note:made") && ran.code == Some(0));
    let report = run(&Variables::new(), &["demo", "-"], decimal_point()).ok();
    assert!(report.contains("in `quantity`: expected i64"), "{report}");
}

#[tokio::test]
async fn append_refuses_what_would_park_and_warns_only_of_a_slip() {
    let stack = Stack::start(application()).await.unwrap();
    let (variables, file) = (stack.variables(), mistyped() + &decimal_point());
    let stored = || run(&variables, &["read", "o-1"], "").json_lines().len();
    let refused = run(&variables, &["append", "-"], &file);
    assert!(
        refused.err.contains("line 6: ") && !refused.err.contains("2.0"),
        "{}",
        refused.err
    );
    refused.fails_with("in `quantity`: expected i64");
    assert_eq!(stored(), 0);

    let ran = run(&variables, &["append", "-", "--allow-undecodable"], &file);
    assert_eq!(
        (ran.code, ran.err.matches("warning: ").count(), stored()),
        (Some(0), 2, 4)
    );
}

#[test]
fn the_engines_log_cannot_drive_the_terminal() {
    let ran = run(
        &Variables::new(),
        &["demo", "-", "--verbose"],
        decimal_point().replace("o-1", "o\u{9b}2J\u{202e}"),
    );
    assert!(
        ran.err.contains("2J") && !ran.err.contains(['\u{9b}', '\u{202e}']),
        "{:?}",
        ran.err
    );
}
