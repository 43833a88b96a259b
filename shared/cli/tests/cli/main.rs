//! The `foldstream` binary, run as a user runs it.

mod backfill;
mod credentials;
mod demo;
mod dev;
mod event;
mod help;
mod install;
mod invoke;
mod log;
mod mistakes;
mod new;
mod operating;
mod reactions;
mod rekey;
mod template;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

type Variables = BTreeMap<String, String>;

/// Keeps the SDK off the network and out of the user's files, even where a test gives no stack.
const ISOLATION: [(&str, &str); 4] = [
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("AWS_ENDPOINT_URL", "http://127.0.0.1:9"),
    ("AWS_CONFIG_FILE", "/dev/null"),
    ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
];

struct Ran {
    code: Option<i32>,
    out: String,
    err: String,
}

impl Ran {
    fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Self {
            code: output.status.code(),
            out,
            err,
        }
    }

    /// The output of a command that must succeed.
    #[track_caller]
    fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.err);
        self.out
    }

    #[track_caller]
    fn json_lines(self) -> Vec<Value> {
        self.ok()
            .lines()
            .map(|line| line.parse().unwrap())
            .collect()
    }

    #[track_caller]
    fn fails_with(self, cause: &str) {
        assert!(
            self.code == Some(1) && self.err.contains(cause),
            "{:?}: {}",
            self.code,
            self.err
        );
    }
}

/// Starts the binary outside the checkout, with only these variables.
fn start(variables: &Variables, arguments: &[&str], input: impl AsRef<[u8]>) -> Child {
    let mut child = Command::new(env!("CARGO_BIN_EXE_foldstream"))
        .args(arguments)
        .current_dir(std::env::temp_dir())
        .env_clear()
        .envs(ISOLATION)
        .envs(variables)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // A command that fails early does not read its input.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    child
}

fn run(variables: &Variables, arguments: &[&str], input: impl AsRef<[u8]>) -> Ran {
    Ran::of(start(variables, arguments, input))
}

/// Runs a command whose output nobody reads. It must make a request before it prints.
fn run_unread(stack: &foldstream_local::Stack, arguments: &[&str]) -> Ran {
    let hold = stack.services().hold(foldstream_local::When::any());
    let mut child = start(&stack.variables(), arguments, "");
    drop(child.stdout.take());
    hold.release();
    Ran::of(child)
}

/// The URL of a new database on the tests' server, and a connection to it.
async fn new_database() -> (String, tokio_postgres::Client) {
    let connect = async |url: &str| {
        let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls)
            .await
            .unwrap();
        tokio::spawn(connection);
        client
    };
    let server = std::env::var("FOLDSTREAM_TEST_DATABASE_URL").unwrap();
    let name = format!("foldstream_cli_{}", fastrand::u64(..));
    connect(&server)
        .await
        .batch_execute(&format!("CREATE DATABASE {name}"))
        .await
        .unwrap();
    let url = format!(
        "{server}{}dbname={name}",
        if server.contains('?') { '&' } else { '?' }
    );
    let client = connect(&url).await;
    (url, client)
}

fn sample(name: &str) -> String {
    let events = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../events");
    events.join(name).to_str().unwrap().to_owned()
}

/// One line of an event file.
fn event(id: &str, kind: &str, payload: &str) -> String {
    let (id, entity) = (Value::from(id), kind.split(':').next().unwrap());
    format!(
        "{{\"entityId\":{id},\"entityType\":\"{entity}\",\"type\":\"{kind}\",\"payload\":{payload}}}\n"
    )
}
