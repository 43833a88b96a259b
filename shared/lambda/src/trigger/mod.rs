//! Lambda payloads in, events and batch responses out, with no I/O.
//!
//! Records are read one by one, so a broken record costs its neighbours nothing.
//!
//! | Route | Carries | Handed back by |
//! | --- | --- | --- |
//! | DynamoDB Streams | a table change | `dynamodb.SequenceNumber` |
//! | Kinesis | a table change or an envelope | `kinesis.sequenceNumber` |
//! | SQS | an envelope, bare or in an SNS notification; or a table change | `messageId` |
//! | EventBridge Pipes | a list of any of those three | `eventID`, or `messageId` from SQS |
//! | SNS, EventBridge | an envelope; or from a pipe, one of those records | failing the invocation |
//!
//! ```
//! use foldstream_lambda::trigger::{Batch, Content};
//!
//! let batch = Batch::parse(r#"{"Records":[{"messageId":"m-1","body":"hello"}]}"#)?;
//! assert!(matches!(batch.contents()[0], Content::Broken(_)));
//!
//! let response = batch.respond(|_| true)?;
//! assert_eq!(response.failures().collect::<Vec<_>>(), ["m-1"]);
//! # Ok::<(), foldstream_lambda::Error>(())
//! ```

mod change;
mod compact;
mod record;
mod response;
mod shape;

use std::{borrow::Cow, fmt};

use foldstream_log::Event;
use serde::Deserialize;
use serde_json::value::RawValue;

pub use self::response::BatchResponse;
use self::shape::{Records, Top};
use crate::Error;

/// The largest payload that is read: five times what Lambda delivers.
pub const MAX_PAYLOAD_BYTES: usize = 32 << 20;
/// The most records in one payload: five times Lambda's largest batch. It bounds the memory that
/// a list of tiny records can take.
pub const MAX_RECORDS: usize = 50_000;
/// The most messages nested in one record. The longest real route has four: a queue's message
/// holds a notification, which holds a bus's event, which holds a pipe's table change.
pub const MAX_NESTING: usize = 4;

/// The records of one invocation, in the order delivered.
#[derive(Debug)]
pub struct Batch<'a> {
    records: Vec<Record<'a>>,
    contents: Vec<Content>,
    windowed: bool,
}

/// One record of a batch.
#[derive(Debug)]
pub struct Record<'a> {
    raw: &'a str,
    receipt: Receipt<'a>,
    key: Option<String>,
}

/// What a record turned out to hold.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "nearly every record is an event")]
pub enum Content {
    /// An event of the log.
    Event(Event),
    /// A table change that is not meant to be an event.
    Skipped(Skip),
    /// Something that should have been an event. The text says why not, and quotes nothing.
    Broken(String),
}

/// Why a table change is no event.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[non_exhaustive]
pub enum Skip {
    /// An item was changed or removed. Events are only ever inserted.
    NotAnInsert,
    /// The item is a head, a snapshot or another of the log's own.
    Bookkeeping,
    /// The item lacks the log's key: a string `pk` and an integer `sk`.
    ForeignItem,
    /// The item is a rekey's copy of an event, which was delivered from where it was first stored.
    Copy,
    /// The item has another key prefix than the function, which alone can tell: parsing does not.
    OtherKeySpace,
}

/// How a record is handed back.
#[derive(Debug)]
enum Receipt<'a> {
    Stream {
        id: Option<Cow<'a, str>>,
    },
    Queue {
        id: Option<Cow<'a, str>>,
        group: Option<Cow<'a, str>>,
    },
    None,
}

impl<'a> Batch<'a> {
    /// Reads the payload of an invocation.
    ///
    /// # Errors
    ///
    /// [`RefusedPayload`](crate::ErrorKind::RefusedPayload) if it comes by no known route or
    /// passes a limit, and [`MissingNewImage`](crate::ErrorKind::MissingNewImage) if the stream's
    /// view type leaves the events out.
    pub fn parse(payload: &'a str) -> Result<Self, Error> {
        compact::parse(payload).map_or_else(|| Self::parse_any(payload), Ok)
    }

    /// Finds where each record ends, and then reads it, so that a malformed one harms no other.
    fn parse_any(payload: &'a str) -> Result<Self, Error> {
        let piped = payload.trim_start().starts_with('[');
        let mut windowed = false;
        let Records(texts) = if piped {
            check_size(payload)?;
            serde_json::from_str(payload).map_err(|error| refusal(&shape::fault(&error)))?
        } else {
            let top: Top = whole(payload)?;
            windowed = top.window.is_some();
            match top.records {
                Some(records) => records,
                None if top.detail_type.is_some() || top.dynamodb.is_some() => {
                    let (record, content) = record::read(payload, false)?;
                    return Ok(Self {
                        records: vec![record],
                        contents: vec![content],
                        windowed,
                    });
                }
                None => {
                    return Err(refusal(
                        "has no Records, and is neither an EventBridge event nor a list from Pipes",
                    ));
                }
            }
        };
        let texts =
            texts.ok_or_else(|| refusal(&format!("has more than {MAX_RECORDS} records")))?;
        let mut records = Vec::with_capacity(texts.len());
        let mut contents = Vec::with_capacity(texts.len());
        for text in texts.into_iter().map(RawValue::get) {
            let (record, content) = record::read(text, piped)?;
            records.push(record);
            contents.push(content);
        }
        Ok(Self {
            records,
            contents,
            windowed,
        })
    }

    /// Events that come by no trigger, each with an identifier and the text that stands for its record.
    #[cfg(feature = "postgres")]
    pub(crate) fn of(
        events: impl Iterator<Item = (&'a str, &'a str, Result<Event, foldstream_log::Error>)>,
    ) -> Self {
        let read = |(id, raw, event): (&'a str, &'a str, _)| {
            let receipt = Receipt::Queue {
                id: Some(id.into()),
                group: None,
            };
            let content = change::vet(event).map_or_else(Content::Broken, Content::Event);
            (
                Record {
                    raw,
                    receipt,
                    key: None,
                },
                content,
            )
        };
        let (records, contents) = events.map(read).unzip();
        Self {
            records,
            contents,
            windowed: false,
        }
    }

    /// The records, in the order delivered.
    pub fn records(&self) -> &[Record<'a>] {
        &self.records
    }

    /// What each record holds, in the same order.
    pub fn contents(&self) -> &[Content] {
        &self.contents
    }

    /// Moves the contents out, which saves copying the events.
    #[cfg(feature = "handlers")]
    pub(crate) fn take_contents(&mut self) -> Vec<Content> {
        std::mem::take(&mut self.contents)
    }
}

impl Record<'_> {
    /// The record's JSON, exactly as it came.
    pub fn raw(&self) -> &str {
        self.raw
    }

    /// The identifier by which the record is handed back, if its route has one.
    pub fn id(&self) -> Option<&str> {
        match &self.receipt {
            Receipt::Stream { id } | Receipt::Queue { id, .. } => id.as_deref(),
            Receipt::None => None,
        }
    }

    /// The partition key, with any key prefix, if the record holds the change of an event item.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// The message group, if the record came from a FIFO queue.
    pub fn group(&self) -> Option<&str> {
        match &self.receipt {
            Receipt::Queue { group, .. } => group.as_deref(),
            _ => None,
        }
    }

    /// Whether handing this record back also brings back all that follow it.
    #[cfg(feature = "handlers")]
    pub(crate) fn is_from_stream(&self) -> bool {
        matches!(self.receipt, Receipt::Stream { .. })
    }
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotAnInsert => "the change is not an insert",
            Self::Bookkeeping => "the item is a head, a snapshot or other bookkeeping of the log",
            Self::Copy => "the item is a copy of an event that a rekey has moved",
            Self::OtherKeySpace => "the item belongs to another key space of the table",
            Self::ForeignItem => {
                "the item is not from an event log: it lacks a string pk and an integer sk"
            }
        })
    }
}

/// Reads a whole payload that must be a JSON object.
pub(crate) fn whole<'a, T: Deserialize<'a>>(payload: &'a str) -> Result<T, Error> {
    check_size(payload)?;
    shape::object(payload).map_err(|fault| refusal(&fault))
}

fn check_size(payload: &str) -> Result<(), Error> {
    if payload.len() > MAX_PAYLOAD_BYTES {
        return Err(refusal(&format!(
            "has {} bytes, and the limit is {MAX_PAYLOAD_BYTES}",
            payload.len()
        )));
    }
    Ok(())
}

fn refusal(fault: &str) -> Error {
    Error::refused(format!("the payload {fault}"))
}
