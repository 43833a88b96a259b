//! What is recorded about an event besides its payload.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;

use crate::Error;
use crate::json::{self, Object, Strings};

/// The circumstances of a commit, stored with each of its events.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The command that led to the event.
    pub command_id: Option<String>,
    /// W3C trace context: `traceparent`, `tracestate`, `baggage`.
    pub trace: Option<BTreeMap<String, String>>,
    /// Where the command came in.
    pub origin: Option<Origin>,
    /// The caller's network address.
    pub address: Option<String>,
    /// The region in which the command ran.
    pub region: String,
    /// When, as `2026-01-02T03:04:05Z`. It is not validated on reading.
    pub timestamp: String,
    /// Who issued the command.
    pub principal_id: Option<String>,
    /// What caused the command. If unset, it is stored as the command id.
    pub causation_id: Option<String>,
    /// The application's own entries. Keys that start with `evt.` belong to evt.
    pub extensions: BTreeMap<String, String>,
    /// One value for all the events of a commit, and for no other commit.
    pub commit_id: String,
}

/// Where a command came in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The service or channel.
    pub source: String,
    /// The operation within it.
    pub endpoint: String,
}

impl Origin {
    /// An origin with these parts.
    pub fn new(source: impl Into<String>, endpoint: impl Into<String>) -> Self {
        Self {
            source: source.into(),
            endpoint: endpoint.into(),
        }
    }
}

impl Metadata {
    /// Metadata with just a time, cut to whole seconds, and a commit id.
    pub fn stamped(time: Timestamp, commit_id: impl Into<String>) -> Self {
        Self {
            timestamp: format!("{time:.0}"),
            commit_id: commit_id.into(),
            ..Self::default()
        }
    }

    /// The stored form: all ten keys, in their fixed order.
    pub fn to_json(&self) -> String {
        let mut out = String::with_capacity(TYPICAL_BYTES);
        self.push_json(&mut out);
        out
    }

    /// Reads the stored form. Missing keys and `null` give the defaults; unknown keys are dropped.
    ///
    /// # Errors
    ///
    /// `InvalidJson` for malformed text, a value of the wrong type or a repeated key.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        let fields: Option<Object<Fields>> =
            json::parse(text).map_err(|why| Error::json("metadata", why))?;
        Ok(fields.unwrap_or_default().0.into())
    }

    /// A copy that takes the time and the commit id from `stamp` where it has none.
    pub(crate) fn or_stamp(&self, stamp: &Self) -> Self {
        let mut metadata = self.clone();
        if metadata.timestamp.is_empty() {
            metadata.timestamp.clone_from(&stamp.timestamp);
        }
        if metadata.commit_id.is_empty() {
            metadata.commit_id.clone_from(&stamp.commit_id);
        }
        metadata
    }

    pub(crate) fn push_json(&self, out: &mut String) {
        out.push_str(r#"{"commandId":"#);
        json::push_optional(out, self.command_id.as_deref());
        out.push_str(r#","trace":"#);
        match &self.trace {
            Some(trace) => json::push_map(out, trace),
            None => out.push_str("null"),
        }
        out.push_str(r#","origin":"#);
        match &self.origin {
            Some(origin) => {
                out.push_str(r#"{"source":"#);
                json::push_string(out, &origin.source);
                out.push_str(r#","endpoint":"#);
                json::push_string(out, &origin.endpoint);
                out.push('}');
            }
            None => out.push_str("null"),
        }
        out.push_str(r#","address":"#);
        json::push_optional(out, self.address.as_deref());
        out.push_str(r#","region":"#);
        json::push_string(out, &self.region);
        out.push_str(r#","timestamp":"#);
        json::push_string(out, &self.timestamp);
        out.push_str(r#","principalId":"#);
        json::push_optional(out, self.principal_id.as_deref());
        out.push_str(r#","causationId":"#);
        json::push_optional(
            out,
            self.causation_id.as_deref().or(self.command_id.as_deref()),
        );
        out.push_str(r#","extensions":"#);
        json::push_map(out, &self.extensions);
        out.push_str(r#","commitId":"#);
        json::push_string(out, &self.commit_id);
        out.push('}');
    }
}

/// Room for the keys, a timestamp and a few ids, so that encoding rarely has to grow its buffer.
pub(crate) const TYPICAL_BYTES: usize = 320;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Fields {
    command_id: Option<String>,
    trace: Option<Strings>,
    origin: Option<Object<OriginFields>>,
    address: Option<String>,
    region: Option<String>,
    timestamp: Option<String>,
    principal_id: Option<String>,
    causation_id: Option<String>,
    extensions: Option<Strings>,
    commit_id: Option<String>,
}

#[derive(Deserialize)]
struct OriginFields {
    source: Option<String>,
    endpoint: Option<String>,
}

impl From<Fields> for Metadata {
    fn from(fields: Fields) -> Self {
        Self {
            command_id: fields.command_id,
            trace: fields.trace.map(|trace| trace.0),
            origin: fields.origin.map(|Object(origin)| Origin {
                source: origin.source.unwrap_or_default(),
                endpoint: origin.endpoint.unwrap_or_default(),
            }),
            address: fields.address,
            region: fields.region.unwrap_or_default(),
            timestamp: fields.timestamp.unwrap_or_default(),
            principal_id: fields.principal_id,
            causation_id: fields.causation_id,
            extensions: fields.extensions.unwrap_or_default().0,
            commit_id: fields.commit_id.unwrap_or_default(),
        }
    }
}
