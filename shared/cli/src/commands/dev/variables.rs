//! The shell commands that point a terminal at the embedded stack.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::{fs, io};

use crate::error::{Error, Result};

/// Left over in the shell, each would win over the stack's variables or add a real destination.
const OVERRIDING: [&str; 5] = [
    "EVENTS_DATABASE_SECRET EVENTS_DATABASE_ROOTS_SECRET EVENTS_DATABASE_IAM MIRROR_DATABASE_URL",
    "MIRROR_DATABASE_SECRET MIRROR_DATABASE_ROOTS_SECRET MIRROR_DATABASE_IAM",
    "EVENTS_DATABASE_URL EVENTS_QUEUE_URL EVENTS_BUS_NAME OUTBOX_TABLE LIVE_FROM",
    "AWS_PROFILE AWS_SESSION_TOKEN AWS_IGNORE_CONFIGURED_ENDPOINT_URLS AWS_ENDPOINT_URL_DYNAMODB",
    "AWS_ENDPOINT_URL_SNS AWS_ENDPOINT_URL_SQS AWS_ENDPOINT_URL_EVENTBRIDGE",
];
const HEADER: &str = "# Written by the dev command, which replaces this file at each start.\n";

pub(super) fn script(variables: &BTreeMap<String, String>) -> String {
    let mut script = String::new();
    for names in OVERRIDING {
        let _ = writeln!(script, "unset {names}");
    }
    for (name, value) in variables {
        let _ = writeln!(script, "export {}={}", quoted(name), quoted(value));
    }
    script
}

pub(super) fn quoted(text: &str) -> String {
    match text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c))
    {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// Never replaces a file of the user's own, such as a `.env` that holds secrets.
pub(super) fn save(path: &Path, script: &str) -> Result<()> {
    let written = match fs::read(path) {
        Ok(old) if !old.is_empty() && !old.starts_with(HEADER.as_bytes()) => {
            Err(io::Error::other("it holds something else; name a new file"))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::write(path, format!("{HEADER}{script}")),
    };
    written.map_err(|why| Error::new(format!("cannot write {}: {why}", path.display())))
}
