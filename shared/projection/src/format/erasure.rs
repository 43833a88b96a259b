//! The views table's copy of the record of an erasure.

use foldstream_log::{EntityId, Erasure};

use super::{Fields, item, keys, text};
use crate::Error;
use crate::store::{Action, Item, Key, Query, Write};

/// The records share a partition, so that one query lists them.
const PARTITION: &str = "erasures";
const RECORD: &str = "_erasure";

pub(crate) fn key(stream: &EntityId) -> Key {
    keys::key(
        PARTITION.to_owned(),
        format!("stream#{}", keys::part(stream.as_str())),
    )
}

pub(crate) fn put(record: &Erasure) -> Write {
    let item = item([(RECORD, text(record.to_json()))]);
    Write::new(key(&record.entity_id), Action::Put(item))
}

pub(crate) fn decode(item: &Item) -> Result<Erasure, Error> {
    let fields = Fields(item);
    Erasure::from_json(&fields.required_text(RECORD)?)
        .map_err(|_| fields.invalid(RECORD, "the record of an erasure"))
}

pub(crate) fn all() -> Query {
    Query {
        limit: 1_000,
        ..Query::new(keys::PARTITION, PARTITION, keys::SORT)
    }
}
