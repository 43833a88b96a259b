//! Reads JSON files as people and their tools save them.

mod encoding;
pub(crate) mod events;
pub(crate) mod json;
mod metadata;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Error, Result};

/// A file is checked whole before anything is written, so it must fit in memory.
const MAX_FILE_BYTES: u64 = 256 * 1024 * 1024;

/// What is wrong, and on which line.
#[derive(Debug, PartialEq)]
pub(crate) struct LineError {
    line: usize,
    cause: String,
}

impl LineError {
    pub fn new(line: usize, cause: impl Display) -> Self {
        let cause = cause.to_string();
        Self { line, cause }
    }

    pub fn in_file(self, name: &str) -> Error {
        Error::new(format!("{name}, line {}: {}", self.line, self.cause))
    }
}

/// A file's text, with every line ending a line feed.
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
        let text = encoding::decode(bytes).map_err(|fault| fault.in_file(&name))?;
        Ok(Self { name, text })
    }
}

fn read_bounded(source: impl Read, known_size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if known_size > MAX_FILE_BYTES
        || source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES
    {
        return Err(io::Error::other("it is larger than 256 MiB; split it"));
    }
    Ok(bytes)
}
