//! Between our types and the SDK's.

use std::collections::HashMap;

use aws_sdk_dynamodb::types::AttributeValue;

use super::DynamoLog;
use crate::failure::dynamodb::{Code, FailedCall};
use crate::stream::item::Reader;
use crate::{Attribute, Error, ErrorKind};

pub(super) type Item = HashMap<String, AttributeValue>;

pub(super) fn text(value: impl Into<String>) -> AttributeValue {
    AttributeValue::S(value.into())
}

pub(super) fn number(value: i64) -> AttributeValue {
    AttributeValue::N(value.to_string())
}

pub(super) fn key(pk: &str, sk: i64) -> Item {
    Item::from([("pk".to_owned(), text(pk)), ("sk".to_owned(), number(sk))])
}

pub(super) fn reader<'a>(item: &'a Item) -> Reader<impl Fn(&str) -> Option<Attribute<'a>>> {
    Reader(move |name: &str| {
        item.get(name).map(|value| match value {
            AttributeValue::S(text) => Attribute::S(text),
            AttributeValue::N(number) => Attribute::N(number),
            AttributeValue::Null(_) => Attribute::Null,
            _ => Attribute::Other,
        })
    })
}

pub(super) fn ttl_of(item: &Item) -> Option<i64> {
    reader(item).integer("ttl").ok().flatten()
}

/// What an item counts for in a transaction's budget, which measures numbers as text.
pub(super) fn size(item: &Item) -> usize {
    crate::attributes::size(&serde_dynamo::Item::from(item.clone()), str::len)
}

/// The name in a table's name or ARN.
pub(super) fn table_name(table: &str) -> &str {
    table.rsplit_once('/').map_or(table, |(_, name)| name)
}

/// Each may be a name or an ARN.
pub(super) fn is_same_table(a: &str, b: &str) -> bool {
    table_name(a) == table_name(b)
}

impl DynamoLog {
    /// Wraps an SDK error. `doing` completes "cannot ...".
    pub(super) fn failure(&self, doing: &str, error: impl Into<FailedCall>) -> Error {
        let FailedCall { code, why, cause } = error.into();
        let kind = match code {
            Code::Throttled => ErrorKind::Transient,
            _ => ErrorKind::Backend,
        };
        let message = format!("cannot {doing} in table {:?}: {why}", self.table());
        Error::new(kind, message).caused_by(cause)
    }
}
