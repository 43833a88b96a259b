//! Reads JSON files as people and their tools save them.

mod event_file;
pub(crate) mod events;
pub(crate) mod failed_batch;
pub(crate) mod json;
mod metadata;
pub(crate) mod vetting;

use std::borrow::Cow;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

pub(crate) use self::event_file::{EventFile, commit};
use crate::error::{Error, Result};
use crate::output::shortened;

/// A file is checked whole before anything is written, so it must fit in memory.
const MAX_FILE_BYTES: u64 = 256 * 1024 * 1024;

/// A cause may quote the file, and one value there can have megabytes.
const MAX_CAUSE_BYTES: usize = 500;

/// What is wrong, and on which line.
#[derive(Debug, PartialEq)]
pub(crate) struct LineError {
    line: usize,
    pub cause: String,
}

impl LineError {
    pub fn new(line: usize, cause: impl Display) -> Self {
        let cause = shortened(&cause.to_string(), MAX_CAUSE_BYTES);
        Self { line, cause }
    }

    pub fn in_file(self, name: &str) -> Error {
        Error::new(format!("{name}, line {}: {}", self.line, self.cause))
    }
}

/// A file's text, in which every line ends with a line feed.
pub(crate) struct Input {
    pub name: String,
    pub text: String,
}

impl Input {
    /// Reads a file, or standard input for `-`.
    pub fn read(path: &Path) -> Result<Self> {
        let (name, bytes) = match path.as_os_str() == "-" {
            true => ("standard input".into(), read_bounded(io::stdin(), 0)),
            false => {
                let read = |file: File| read_bounded(&file, file.metadata()?.len());
                (path.display().to_string(), File::open(path).and_then(read))
            }
        };
        let bytes = bytes.map_err(|why| Error::new(format!("cannot read {name}: {why}")))?;
        Self::new(name, bytes)
    }

    pub fn new(name: String, bytes: Vec<u8>) -> Result<Self> {
        // JSON starts with an ASCII character, so where its zero is gives unmarked UTF-16 away.
        let zero = bytes.iter().take(2).position(|byte| *byte == 0);
        let (text, encoding, is_malformed) = zero
            .map_or(UTF_8, |at| [UTF_16BE, UTF_16LE][at])
            .decode(&bytes);
        // A guess at a code page would store the wrong text for good.
        if is_malformed {
            let sound = text
                .split(char::REPLACEMENT_CHARACTER)
                .next()
                .unwrap_or_default();
            let cause = format!(
                "the text is not {}; save the file as UTF-8, uncompressed",
                encoding.name()
            );
            return Err(LineError::new(sound.matches('\n').count() + 1, cause).in_file(&name));
        }
        let mut text = match text {
            Cow::Borrowed(_) => String::from_utf8(bytes)?,
            Cow::Owned(text) => text,
        };
        // A JSON string cannot hold a bare carriage return, so this changes no value.
        if text.split("\r\n").any(|it| it.contains('\r')) {
            text = text.replace("\r\n", "\n").replace('\r', "\n");
        }
        Ok(Self { name, text })
    }
}

fn read_bounded(source: impl Read, known_size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(known_size.min(MAX_FILE_BYTES) as usize);
    if known_size > MAX_FILE_BYTES
        || source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES
    {
        return Err(io::Error::other("it is larger than 256 MiB; split it"));
    }
    Ok(bytes)
}
