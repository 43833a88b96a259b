//! Between our types and the SDK's.

use std::collections::HashMap;

use aws_sdk_dynamodb::error::BuildError;
use aws_sdk_dynamodb::types::{AttributeValue, ConditionCheck, Put, TransactWriteItem, Update};

use super::{DynamoLog, KeySpace};
use crate::action::{Action, Operation, TTL_NAME, Value};
use crate::failure::dynamodb::{Code, FailedCall};
use crate::item::Reader;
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

fn build(space: &KeySpace, action: Action<'_>) -> Result<TransactWriteItem, BuildError> {
    let table = space.table();
    let condition = Some(action.condition.to_owned()).filter(|it| !it.is_empty());
    let names = action
        .names_ttl()
        .then(|| HashMap::from([(TTL_NAME.0.into(), TTL_NAME.1.into())]));
    let values = action
        .values
        .iter()
        .map(|(name, value)| ((*name).to_owned(), number(*value)));
    let values = Some(values.collect::<Item>()).filter(|values| !values.is_empty());
    let attributes = action
        .attributes
        .into_iter()
        .map(|(name, value)| match value {
            // The control items are the table's, whatever prefixes it holds.
            Value::S(pk) if name == "pk" && action.operation != Operation::Control => {
                (name.to_owned(), text(space.pk(&pk)))
            }
            Value::S(value) => (name.to_owned(), text(value)),
            Value::N(value) => (name.to_owned(), number(value)),
        });
    let attributes = Some(attributes.collect());
    let item = TransactWriteItem::builder();
    let item = match action.operation {
        Operation::Control | Operation::Check => item.condition_check(
            ConditionCheck::builder()
                .table_name(table)
                .set_key(attributes)
                .condition_expression(action.condition)
                .set_expression_attribute_values(values)
                .build()?,
        ),
        Operation::Put => item.put(
            Put::builder()
                .table_name(table)
                .set_item(attributes)
                .set_condition_expression(condition)
                .set_expression_attribute_names(names)
                .set_expression_attribute_values(values)
                .build()?,
        ),
        Operation::Update(update) => item.update(
            Update::builder()
                .table_name(table)
                .set_key(attributes)
                .update_expression(update)
                .condition_expression(action.condition)
                .set_expression_attribute_names(names)
                .set_expression_attribute_values(values)
                .build()?,
        ),
    };
    Ok(item.build())
}

impl DynamoLog {
    pub(super) fn transact_item(&self, action: Action<'_>) -> Result<TransactWriteItem, Error> {
        build(&self.space, action).map_err(Error::backend)
    }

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
