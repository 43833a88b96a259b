use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::Child;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::{Value, json};

use crate::{Variables, event, run, sample, start};

/// Far more than any line needs, so that only a missing one runs it out.
const PATIENCE: Duration = Duration::from_secs(120);

/// A running `dev --json`, which is killed when dropped.
pub struct Dev {
    child: Child,
    lines: Receiver<String>,
    seen: Vec<Value>,
    pub variables: Variables,
}

impl Dev {
    pub fn start(arguments: &[&str]) -> Self {
        let arguments = [&["dev", "--json", "--port", "0"], arguments].concat();
        Self::of(start(&Variables::new(), &arguments, ""))
    }

    fn unread(mut child: Child) -> Self {
        let (sender, lines) = channel();
        let output = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || {
            output
                .lines()
                .try_for_each(|line| sender.send(line.unwrap()))
        });
        Self {
            child,
            lines,
            seen: Vec::new(),
            variables: Variables::new(),
        }
    }

    pub fn of(child: Child) -> Self {
        let mut dev = Self::unread(child);
        let ready = dev.wait_for("ready", 1).remove(0);
        dev.variables = serde_json::from_value(ready["variables"].clone()).unwrap();
        dev
    }

    fn wait_until(&mut self, done: impl Fn(&[Value]) -> bool) {
        while !done(&self.seen) {
            match self.lines.recv_timeout(PATIENCE) {
                Ok(line) => self.seen.push(line.parse().unwrap()),
                Err(why) => panic!("{why} after {:#?}", self.seen),
            }
        }
    }

    /// The lines of this kind, once there are `count`.
    pub fn wait_for(&mut self, kind: &str, count: usize) -> Vec<Value> {
        self.wait_until(|seen| of(kind, seen).len() >= count);
        of(kind, &self.seen)
    }

    fn append(&self, events: impl AsRef<[u8]>) {
        run(
            &self.variables,
            &["append", "-", "--allow-undecodable"],
            events,
        )
        .ok();
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn of(kind: &str, lines: &[Value]) -> Vec<Value> {
    lines
        .iter()
        .filter(|line| line["kind"] == kind)
        .cloned()
        .collect()
}

/// The last state of each row that exists, and the effects.
fn outcome(lines: &[Value]) -> (BTreeSet<String>, Vec<String>) {
    let mut known = BTreeSet::new();
    let rows = of("row", lines).into_iter().rev();
    let last = rows.filter(|line| known.insert(format!("{}{}", line["projection"], line["key"])));
    let rows = last
        .filter(|line| !line["row"].is_null())
        .map(|line| line.to_string());
    let mut effects: Vec<_> = of("effect", lines).iter().map(Value::to_string).collect();
    effects.sort();
    (rows.collect(), effects)
}

#[test]
fn with_or_without_chaos_a_day_ends_as_the_demo_does() {
    let expected = outcome(&run(&Variables::new(), &["demo", "--json"], "").json_lines());
    for arguments in [&[][..], &["--chaos", "--seed", "7"]] {
        let mut dev = Dev::start(arguments);
        dev.append(std::fs::read(sample("shop-day.jsonl")).unwrap());
        dev.wait_until(|seen| outcome(seen) == expected);
        dev.wait_for("envelope", 12);
        assert_eq!(dev.wait_for("event", 12)[0]["event"]["entityId"], "order-1");
        let failed = of("chaos", &dev.seen)
            .iter()
            .any(|line| line["failed"] == true);
        assert_eq!(failed, !arguments.is_empty());
    }
}

#[test]
fn rejected_and_parked_events_are_shown() {
    let mut dev = Dev::start(&[]);
    dev.append(
        event("never-placed", "order:cancelled", "{}") + &event("bad", "parcel:scanned", "{}"),
    );
    assert_eq!(dev.wait_for("rejected", 1)[0]["eventId"], "never-placed:1");
    let parked = dev.wait_for("parked", 1).remove(0);
    assert_eq!(
        json!([parked["consumer"], parked["stream"], parked["sequence"]]),
        json!(["parcel-position@1", "bad", 1])
    );
}

#[test]
fn a_file_keeps_the_tables_and_what_was_not_yet_delivered() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("dev.db");
    let file = file.to_str().unwrap();
    let first = Dev::start(&["--file", file, "--without", "projector"]);
    first.append(event("o", "order:placed", r#"{"customerId":"c"}"#));
    let rival = ["dev", "--port", "0", "--file", file];
    run(&Variables::new(), &rival, "").fails_with("another stack is running on it");
    drop(first);

    let mut second = Dev::start(&["--file", file]);
    second.wait_for("row", 2);
    drop(second);

    let mut third = Dev::start(&["--file", file]);
    third.append(event(
        "o",
        "order:item-added",
        r#"{"sku":"mug","quantity":2,"unitCents":5}"#,
    ));
    assert_eq!(
        third.wait_for("effect", 1)[0]["attributes"]["eventId"],
        "o:2"
    );
    assert_eq!(
        run(&third.variables, &["read", "o"], "").json_lines().len(),
        2
    );
}

#[cfg(unix)]
#[test]
fn the_variables_displace_real_settings_and_ctrl_c_ends_it_cleanly() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("dev.env");
    let mut dev = Dev::start(&["--env-file", file.to_str().unwrap()]);
    let script = r#". "$0" && "$1" setup && kill -INT "$2""#;
    let shell = std::process::Command::new("sh")
        .args([
            "-c",
            script,
            file.to_str().unwrap(),
            env!("CARGO_BIN_EXE_foldstream"),
        ])
        .arg(dev.child.id().to_string())
        .envs(crate::ISOLATION)
        .env("EVENTS_DATABASE_URL", "postgres://127.0.0.1:9/production")
        .env("AWS_ENDPOINT_URL_DYNAMODB", "http://127.0.0.1:9")
        .output()
        .unwrap();
    assert!(shell.status.success(), "{shell:?}");
    assert_eq!(dev.child.wait().unwrap().code(), Some(0));
}

#[test]
fn a_taken_port_or_somebody_elses_file_is_named_and_left_alone() {
    let dev = |arguments: &[&str]| {
        run(
            &Variables::new(),
            &[&["dev", "--port"], arguments].concat(),
            "",
        )
    };
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    dev(&[&taken.local_addr().unwrap().port().to_string()]).fails_with("--port");

    let file = tempfile::NamedTempFile::new().unwrap();
    let (path, text) = (
        file.path().to_str().unwrap(),
        event("o", "order:cancelled", "{}"),
    );
    std::fs::write(path, &text).unwrap();
    dev(&["0", "--file", path]).fails_with("as the database");
    dev(&["0", "--env-file", path]).fails_with("holds something else");
    assert_eq!(std::fs::read_to_string(path).unwrap(), text);
}

#[test]
fn people_see_times_and_changes_and_only_what_they_ask_for() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("dev.env");
    let wanted = "--stream o --projection order-balance --projection product-sales@1";
    let arguments = ["dev", "--port", "0", "--env-file", file.to_str().unwrap()];
    let child = start(
        &Variables::new(),
        &[&arguments[..], &Vec::from_iter(wanted.split(' '))].concat(),
        "",
    );
    let mut dev = Dev::unread(child);
    let next = |dev: &mut Dev| dev.lines.recv_timeout(PATIENCE).unwrap();
    while !next(&mut dev).contains("Ctrl-C") {}
    let script = std::fs::read_to_string(&file).unwrap();
    let pairs = script
        .lines()
        .filter_map(|it| it.strip_prefix("export ")?.split_once('='));
    dev.variables = pairs
        .map(|(name, value)| (name.into(), value.trim_matches('\'').into()))
        .collect();

    let added = |id, sku| {
        event(
            id,
            "order:item-added",
            &format!(r#"{{"sku":"{sku}","quantity":1,"unitCents":5}}"#),
        )
    };
    dev.append(added("other", "cup"));
    // The rows of one batch are shown together, if any of its streams is wanted.
    let started = std::time::Instant::now();
    while !run(&dev.variables, &["rows", "product-sales"], "")
        .ok()
        .contains("cup")
    {
        assert!(started.elapsed() < PATIENCE);
    }
    let mut seen = Vec::new();
    for _ in 0..2 {
        dev.append(added("o", "mug"));
        seen.extend([(); 3].map(|()| next(&mut dev)));
    }
    let mut seen = Vec::from_iter(seen.iter().map(|it| it.split_once("Z  ").unwrap()));
    assert!(
        seen.iter()
            .all(|(time, _)| time.parse::<jiff::civil::Time>().is_ok())
    );
    seen.sort_by_key(|(_, text)| *text);
    assert_eq!(
        Vec::from_iter(seen[2..].iter().map(|(_, text)| *text)),
        [
            r#"row       order-balance@1 o  created, dueCents: 5, orderId: "o", paidCents: 0"#,
            "row       order-balance@1 o  dueCents: 5 -> 10",
            r#"row       product-sales@1 mug  created, sku: "mug", unitsSold: 1"#,
            "row       product-sales@1 mug  unitsSold: 1 -> 2",
        ]
    );
    run(&Variables::new(), &["dev", "--projection", "orders"], "")
        .fails_with("there is no projection");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn on_postgres_a_day_ends_as_the_demo_does_and_is_mirrored() {
    let expected = outcome(&run(&Variables::new(), &["demo", "--json"], "").json_lines());
    let (url, _) = crate::new_database().await;
    let mut dev = Dev::start(&[
        "--database",
        &url,
        "--mirror-database",
        &url,
        "--chaos",
        "--seed",
        "7",
    ]);
    dev.append(std::fs::read(sample("shop-day.jsonl")).unwrap());
    dev.wait_until(|seen| outcome(seen) == expected);
    assert_eq!(
        of("event", &dev.seen).len(),
        of("envelope", &dev.seen).len()
    );
    for projection in ["order-balance", "product-sales"] {
        let verify = ["verify", projection, "--mirror", "--grace", "120", "--json"];
        assert_ne!(run(&dev.variables, &verify, "").json_lines()[0]["rows"], 0);
    }
}
