//! Timers, processes and commands over HTTP, in `demo` and `dev`.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::dev::Dev;
use crate::{Variables, event, run};

fn invoice(due: jiff::Timestamp) -> String {
    json!({"customerId": "c", "cents": 250, "dueAt": due}).to_string()
}

fn in_a_week() -> jiff::Timestamp {
    jiff::Timestamp::now() + jiff::SignedDuration::from_hours(7 * 24)
}

#[test]
fn the_demo_shows_timers_handled_effects_and_commands() {
    let issued = |id| event(id, "invoice:issued", &invoice(in_a_week()));
    let events = issued("open") + &issued("paid") + &event("paid", "invoice:paid", "{}");
    let summary = |arguments: &[&str]| {
        let lines = run(&Variables::new(), arguments, &events).json_lines();
        let words = lines.iter().filter_map(|it| {
            let subject = ["destination", "timer", "stream"]
                .into_iter()
                .find_map(|key| it[key].as_str())?;
            Some(format!("{} {subject}", it["kind"].as_str()?))
        });
        words.collect::<Vec<_>>().join(", ")
    };
    assert_eq!(
        summary(&["demo", "-", "--json"]),
        "effect earn-points, command loyalty-c"
    );
    assert_eq!(
        summary(&["demo", "-", "--json", "--forward", "8d"]),
        "effect earn-points, effect mark-overdue, timer overdue, command loyalty-c, command open"
    );
    let shown = run(
        &Variables::new(),
        &["demo", "-", "--forward", "8d"],
        &events,
    )
    .ok();
    for words in [
        "Timers that fired",
        "mark-overdue",
        "Commands, by stream",
        r#"{"invoiceId":"paid","points":2}"#,
    ] {
        assert!(shown.contains(words), "{shown}");
    }
}

/// The status and the body.
fn http(dev: &Dev, line: &str, body: &str) -> (String, Value) {
    let address = dev.variables["API_URL"].strip_prefix("http://").unwrap();
    let mut socket = std::net::TcpStream::connect(address).unwrap();
    let headers = format!(
        "Host: {address}\r\nConnection: close\r\nIdempotency-Key: k\r\nContent-Length: {}",
        body.len()
    );
    write!(socket, "{line} HTTP/1.1\r\n{headers}\r\n\r\n{body}").unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    (
        response[9..12].into(),
        response.split_once("\r\n\r\n").unwrap().1.parse().unwrap(),
    )
}

fn timers(variables: &Variables) -> Value {
    let lines = run(variables, &["status", "--json"], "").json_lines();
    lines
        .into_iter()
        .find(|it| it["consumer"] == "open-invoices@1")
        .unwrap()["timers"]
        .take()
}

#[test]
fn dev_takes_a_command_and_fires_its_timer_when_the_clock_is_moved() {
    let mut dev = Dev::start(&[]);
    let issue = format!(r#"{{"issue":{}}}"#, invoice(in_a_week()));
    assert_eq!(
        http(&dev, "POST /commands/invoice/i", &issue).1["position"],
        "i:1"
    );
    assert_eq!(http(&dev, "POST /commands/invoice/i", "{").0, "400");
    dev.wait_for("row", 1);
    let waiting = timers(&dev.variables);
    assert_eq!([&waiting["waiting"], &waiting["lateSeconds"]], [1, 0]);

    run(&dev.variables, &["clock", "1w 1s"], "").ok();
    assert_eq!(dev.wait_for("timer", 1)[0]["timer"], "overdue");
    assert_eq!(dev.wait_for("effect", 1)[0]["destination"], "mark-overdue");
    assert_eq!(dev.wait_for("command", 2)[1]["sequence"], 2);
    assert_eq!(
        http(&dev, "GET /rows/open-invoices/i?after=i:2", "").1["overdue"],
        true
    );
}

#[test]
fn status_says_how_late_a_timer_is_and_a_moved_clock_stays_with_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("dev.db");
    let arguments = ["--file", file.to_str().unwrap(), "--without", "outbox"];
    let mut dev = Dev::start(&arguments);
    run(
        &dev.variables,
        &["append", "-"],
        event("i", "invoice:issued", &invoice(in_a_week())),
    )
    .ok();
    dev.wait_for("row", 1);
    run(&dev.variables, &["clock", "8d"], "").ok();
    drop(dev);

    let dev = Dev::start(&arguments);
    assert_eq!(
        timers(&dev.variables)["lateSeconds"].as_i64().unwrap() / 3_600,
        24
    );
    let shown = run(&dev.variables, &["status"], "").ok();
    assert!(
        shown.contains("behind  open-invoices@1")
            && shown.contains("waiting in 1 row, the oldest is 24h"),
        "{shown}"
    );

    for wrong in ["soon", "1 month", "1h ago"] {
        assert_eq!(run(&dev.variables, &["clock", wrong], "").code, Some(2));
    }
    run(&dev.variables, &["clock", "400000d"], "").fails_with("a thousand years");
    let mut deployed = dev.variables.clone();
    deployed.remove("FOLDSTREAM_DEV");
    run(&deployed, &["clock", "1h"], "").fails_with("only `dev` has a clock");
}
