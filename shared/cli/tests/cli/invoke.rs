use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::{Variables, run, sample};

/// How many lines of each kind a sample gives: envelope, row, effect, parked and dead letter.
const SAMPLES: [(&str, [usize; 5]); 16] = [
    ("publisher/order-placed.json", [2, 0, 0, 0, 0]),
    ("publisher/out-of-order.json", [3, 0, 0, 0, 0]),
    ("publisher/broken-record.json", [2, 0, 0, 0, 1]),
    ("projector/order-placed.json", [0, 2, 1, 0, 0]),
    ("projector/out-of-order.json", [0, 2, 2, 0, 0]),
    ("projector/order-shipped.json", [0, 3, 3, 0, 0]),
    ("projector/bad-payload.json", [0, 4, 0, 2, 0]),
    ("subscriber/raw-delivery.json", [0, 2, 0, 0, 0]),
    ("subscriber/sns-notification.json", [0, 1, 0, 0, 0]),
    ("subscriber/broken-message.json", [0, 1, 0, 0, 1]),
    ("outbox/schedule.json", [0; 5]),
    ("api/issue-invoice.json", [0; 5]),
    ("backfill/start.json", [0; 5]),
    ("backfill/segment.json", [0; 5]),
    ("setup/create.json", [0; 5]),
    ("setup/delete.json", [0; 5]),
];

#[test]
fn every_sample_event_does_what_its_name_says() {
    for (name, expected) in SAMPLES {
        let function = name.split('/').next().unwrap();
        let lines = run(
            &Variables::new(),
            &["invoke", function, &sample(name), "--json"],
            "",
        )
        .json_lines();
        let kinds = ["envelope", "row", "effect", "parked", "deadLetter"];
        let counts = kinds.map(|kind| lines.iter().filter(|line| line["kind"] == kind).count());
        assert_eq!(counts, expected, "{name}: {lines:#?}");
        let response = &lines[0]["response"];
        match function {
            "setup" => assert_eq!(response["Status"], "SUCCESS"),
            "backfill" => assert_eq!(response["projection"], "open-orders@1"),
            "api" => assert_eq!(
                response["body"],
                r#"{"position":"invoice-1:1","repeat":false}"#
            ),
            "outbox" => assert_eq!(response["effectsSent"], 0),
            _ => assert_eq!(*response, json!({"batchItemFailures": []}), "{name}"),
        }
    }
}

#[test]
fn no_sample_event_is_left_out_of_that_test() {
    let folders = fs::read_dir(sample("")).unwrap();
    let folders = folders.filter_map(|entry| fs::read_dir(entry.unwrap().path()).ok());
    let files: BTreeSet<_> = folders
        .flatten()
        .map(|entry| entry.unwrap().path())
        .collect();
    // These two need a database, and are run beside the other commands that do.
    let names = SAMPLES
        .iter()
        .map(|(name, _)| *name)
        .chain(["relay/schedule.json", "mirror/row-changed.json"]);
    assert_eq!(files, names.map(|name| sample(name).into()).collect());
}

#[test]
fn a_gap_is_filled_from_the_given_log_and_parked_without_one() {
    let batch = fs::read_to_string(sample("projector/out-of-order.json")).unwrap();
    let third = json!({"Records": [batch.parse::<Value>().unwrap()["Records"][0]]});
    // As PowerShell saves it.
    let text = format!("\u{feff}{third:#}").replace('\n', "\r\n");
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();

    let log = sample("shop-day.jsonl");
    let filled = run(
        &Variables::new(),
        &["invoke", "projector", "-", "--log", &log],
        &utf16,
    )
    .ok();
    assert!(filled.contains(r#""skus":["kettle","mug"]"#), "{filled}");
    let parked = run(&Variables::new(), &["invoke", "projector", "-"], &utf16).ok();
    assert!(
        parked.contains("Parked") && !parked.contains("skus"),
        "{parked}"
    );
}

#[test]
fn what_is_no_lambda_event_is_refused_with_its_cause() {
    let invoke = |function, input: &str| run(&Variables::new(), &["invoke", function, "-"], input);
    invoke("publisher", "").fails_with("the file is empty");
    invoke("publisher", "{}\n{}").fails_with("line 2: a Lambda event is one JSON value");
    invoke("publisher", "{}").fails_with("has no Records");
    invoke("setup", "[]").fails_with("cannot run setup");
    let misspelt = invoke("publishr", "{}");
    assert!(misspelt.code == Some(2) && misspelt.err.contains("publisher"));
}
