//! Every projection's rows, read from the views table without their types.

use aws_sdk_dynamodb::Client;
use foldstream_log::attributes::{Item, to_json};
use foldstream_projection::RowId;
use serde_dynamo::AttributeValue;

use super::resources::VIEWS_TABLE;
use crate::error::{Doing, Error};

/// A row of the views table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// Its projection and key.
    pub id: RowId,
    /// The application's attributes as a JSON object, sorted by name, or `None` for a tombstone.
    /// It is text so that numbers keep their digits.
    pub json: Option<String>,
    /// In a [`Happening`](super::Happening), the same before the change.
    pub before: Option<String>,
    /// In a happening, the streams whose checkpoints moved with it.
    pub streams: Vec<String>,
}

pub(super) async fn scan(client: &Client) -> Result<Vec<Row>, Error> {
    let scan = client.scan().table_name(VIEWS_TABLE).consistent_read(true);
    let items = scan.into_paginator().items().send().try_collect().await;
    let items = items.doing("read the rows")?.into_iter();
    let mut rows: Vec<Row> = items.filter_map(|item| row(item.into())).collect();
    rows.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(rows)
}

pub(super) fn row(item: serde_dynamo::Item) -> Option<Row> {
    let item = Item::from(item);
    let text = |name: &str| match item.get(name)? {
        AttributeValue::S(text) => Some(text),
        _ => None,
    };
    let mut parts = text("pk")?.strip_prefix("row#")?.split('#');
    let id = RowId::new(parts.next()?, parts.next()?.parse().ok()?, text("_key")?);
    let is_own = |name: &str| !name.starts_with('_') && name != "pk" && name != "sk";
    let own = item.iter().filter(|(name, _)| is_own(name));
    let json = (!item.contains_key("_removed")).then(|| to_json(own));
    (text("sk")? == "row").then_some(Row {
        id,
        json,
        before: None,
        streams: Vec::new(),
    })
}
