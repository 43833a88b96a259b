//! The `metadata` of an event in an event file.

use std::collections::BTreeMap;

use foldstream_log::Metadata;
use serde_json::value::RawValue;

use crate::report::cut;

const KEYS: [&str; 10] = [
    "timestamp",
    "principalId",
    "causationId",
    "commandId",
    "commitId",
    "trace",
    "origin",
    "address",
    "region",
    "extensions",
];

#[derive(Debug, PartialEq)]
pub(crate) struct GivenMetadata {
    metadata: Metadata,
    /// An empty time that the file gives stays empty: such an event is the oldest, and not new.
    has_time: bool,
}

impl GivenMetadata {
    /// Unlike the log, it refuses an unknown key: a misspelt `timestamp` would date history to now.
    pub fn read(raw: &RawValue) -> Result<Self, String> {
        let members: BTreeMap<String, &RawValue> =
            serde_json::from_str(raw.get()).map_err(|_| "`metadata` must be an object")?;
        for (key, value) in &members {
            if !KEYS.contains(&key.as_str()) {
                return Err(format!(
                    "`metadata` has no key {:?}; it has {}",
                    cut(key, 40),
                    KEYS.join(", ")
                ));
            }
            Metadata::from_json(&format!(r#"{{"{key}":{value}}}"#))
                .map_err(|why| format!("`metadata.{key}`: {why}"))?;
        }
        let mut metadata = Metadata::from_json(raw.get()).map_err(|why| why.to_string())?;
        if !metadata.timestamp.is_empty() {
            let time = crate::arguments::time(&metadata.timestamp)
                .map_err(|why| format!("`metadata.timestamp`: {why}"))?;
            metadata.timestamp = Metadata::stamped(time, "").timestamp;
        }
        let has_time = members
            .get("timestamp")
            .is_some_and(|it| it.get() != "null");
        Ok(Self { metadata, has_time })
    }

    /// With the time and the commit id of `stamp`, where the file gives none.
    pub fn or_stamp(&self, stamp: &Metadata) -> Metadata {
        let mut metadata = self.metadata.clone();
        if !self.has_time {
            metadata.timestamp.clone_from(&stamp.timestamp);
        }
        if metadata.commit_id.is_empty() {
            metadata.commit_id.clone_from(&stamp.commit_id);
        }
        metadata
    }

    pub fn bytes(&self) -> usize {
        self.metadata.to_json().len()
    }
}
