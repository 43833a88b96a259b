//! The caller's own actions in a commit.

use aws_sdk_dynamodb::types::TransactWriteItem;

use super::wire::{self, Item};
use crate::commit::extra::{self, Write};
use crate::{Error, Extra};

/// The keys of the events table that are the application's own. Readers and triggers skip them.
const APPLICATION_KEYS: &str = "SYSTEM#APP#";

/// What the budget and the check of its target need of an action.
struct Parts<'a> {
    table: &'a str,
    /// The item of a put, else the key.
    item: &'a Item,
    expressions: [Option<&'a str>; 2],
    values: Option<&'a Item>,
}

/// `None` unless the item holds exactly one action.
fn parts(action: &TransactWriteItem) -> Option<Parts<'_>> {
    let mut all = [
        action.put().map(|it| Parts {
            table: it.table_name(),
            item: it.item(),
            expressions: [it.condition_expression(), None],
            values: it.expression_attribute_values(),
        }),
        action.update().map(|it| Parts {
            table: it.table_name(),
            item: it.key(),
            expressions: [it.condition_expression(), Some(it.update_expression())],
            values: it.expression_attribute_values(),
        }),
        action.delete().map(|it| Parts {
            table: it.table_name(),
            item: it.key(),
            expressions: [it.condition_expression(), None],
            values: it.expression_attribute_values(),
        }),
        action.condition_check().map(|it| Parts {
            table: it.table_name(),
            item: it.key(),
            expressions: [Some(it.condition_expression()), None],
            values: it.expression_attribute_values(),
        }),
    ]
    .into_iter()
    .flatten();
    all.next().filter(|_| all.next().is_none())
}

impl Extra {
    /// For a `DynamoLog`: a put, update, delete or check, on any table of the account and region.
    /// In the events table its `pk` must start with `SYSTEM#APP#`.
    pub fn dynamodb(action: TransactWriteItem) -> Self {
        let bytes = parts(&action).map_or(0, |parts| {
            let expressions: usize = parts.expressions.into_iter().flatten().map(str::len).sum();
            wire::size(parts.item) + expressions + parts.values.map_or(0, wire::size)
        });
        Self {
            write: Write::Dynamo(Box::new(action)),
            bytes,
        }
    }
}

/// The actions, or an error if one writes a key that a reader could mistake for a stream's.
pub(super) fn actions(extras: &[Extra], tables: &[&str]) -> Result<Vec<TransactWriteItem>, Error> {
    let actions = extra::all_for("DynamoDB", extras, |write| match write {
        Write::Dynamo(action) => Some(TransactWriteItem::clone(action)),
        _ => None,
    })?;
    for (index, action) in actions.iter().enumerate() {
        let Some(Parts { table, item, .. }) = parts(action) else {
            return Err(extra::refused(index, "it must hold exactly one action"));
        };
        let pk = item.get("pk").and_then(|pk| pk.as_s().ok());
        if tables
            .iter()
            .any(|events| wire::is_same_table(events, table))
            && !pk.is_some_and(|pk| pk.starts_with(APPLICATION_KEYS))
        {
            let why = format!("in the events table, its `pk` must start with {APPLICATION_KEYS:?}");
            return Err(extra::refused(index, &why));
        }
    }
    Ok(actions)
}
