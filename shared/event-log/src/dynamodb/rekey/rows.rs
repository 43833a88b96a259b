//! A stream's items as they are stored, and actions that hold only while one is as it was read.

use std::collections::HashMap;

use aws_sdk_dynamodb::types::{ConditionCheck, Delete, Put, TransactWriteItem};

use crate::commit::once::marker_partition;
use crate::dynamodb::DynamoLog;
use crate::dynamodb::read::{MOVED_TO, Range, sort_key};
use crate::dynamodb::wire::{self, Item};
use crate::failure::dynamodb::Code;
use crate::stream::item::COPIED_FROM;
use crate::{EntityId, Error};

/// The rows of one transaction. The rest of its 100 actions are left for the flip that may go with it.
pub(super) const ROWS_PER_BATCH: usize = 80;

/// Their bytes. The rest of 4 MB is for one more row, and for the large items that a flip touches.
pub(super) const BYTES_PER_BATCH: usize = 1_500_000;

/// Whether two items hold the same, wherever they are and whatever a rekey has noted on them.
pub(super) fn is_same(a: &Item, b: &Item) -> bool {
    let has_all = |a: &Item, b: &Item| {
        a.iter().all(|(name, value)| {
            ["pk", COPIED_FROM, MOVED_TO].contains(&name.as_str()) || b.get(name) == Some(value)
        })
    };
    has_all(a, b) && has_all(b, a)
}

pub(in crate::dynamodb) struct Condition {
    expression: String,
    names: Option<HashMap<String, String>>,
    values: Option<Item>,
}

impl Condition {
    /// That the item is still absent, or still has each of these attributes.
    pub(in crate::dynamodb) fn as_read(item: Option<&Item>) -> Self {
        let Some(item) = item else {
            return Self {
                expression: "attribute_not_exists(pk)".into(),
                names: None,
                values: None,
            };
        };
        let (mut terms, mut names, mut values) = (Vec::new(), HashMap::new(), Item::new());
        for (index, (name, value)) in item.iter().enumerate() {
            terms.push(format!("#a{index} = :a{index}"));
            names.insert(format!("#a{index}"), name.clone());
            values.insert(format!(":a{index}"), value.clone());
        }
        Self {
            expression: terms.join(" AND "),
            names: Some(names),
            values: Some(values),
        }
    }
}

impl DynamoLog {
    /// The key in this space of a row in the partition `name`.
    pub(in crate::dynamodb) fn key(&self, name: &str, sk: i64) -> Item {
        wire::key(&self.space.pk(name), sk)
    }

    /// An item of any space, as a row of this one's partition `name`.
    pub(super) fn adopt(&self, name: &str, mut item: Item) -> Item {
        item.insert("pk".into(), wire::text(self.space.pk(name)));
        item.remove(MOVED_TO);
        item
    }

    pub(in crate::dynamodb) fn put_action(
        &self,
        item: Item,
        when: Option<Condition>,
    ) -> Result<TransactWriteItem, Error> {
        let mut put = Put::builder().table_name(self.table()).set_item(Some(item));
        if let Some(when) = when {
            put = put
                .condition_expression(when.expression)
                .set_expression_attribute_names(when.names)
                .set_expression_attribute_values(when.values);
        }
        let put = put.build().map_err(Error::backend)?;
        Ok(TransactWriteItem::builder().put(put).build())
    }

    pub(super) fn check_action(
        &self,
        key: Item,
        when: Condition,
    ) -> Result<TransactWriteItem, Error> {
        let check = (ConditionCheck::builder().table_name(self.table()))
            .set_key(Some(key))
            .condition_expression(when.expression)
            .set_expression_attribute_names(when.names)
            .set_expression_attribute_values(when.values);
        let check = check.build().map_err(Error::backend)?;
        Ok(TransactWriteItem::builder().condition_check(check).build())
    }

    pub(in crate::dynamodb) fn delete_action(
        &self,
        item: &Item,
    ) -> Result<TransactWriteItem, Error> {
        let key = item
            .iter()
            .filter(|(name, _)| matches!(name.as_str(), "pk" | "sk"));
        let when = Condition::as_read(Some(item));
        let delete = (Delete::builder().table_name(self.table()))
            .set_key(Some(
                key.map(|(name, value)| (name.clone(), value.clone()))
                    .collect(),
            ))
            .condition_expression(when.expression)
            .set_expression_attribute_names(when.names)
            .set_expression_attribute_values(when.values);
        let delete = delete.build().map_err(Error::backend)?;
        Ok(TransactWriteItem::builder().delete(delete).build())
    }

    /// Sends a transaction that is harmless to repeat. `Some` has the codes if it lost a race.
    pub(in crate::dynamodb) async fn race(
        &self,
        doing: &str,
        actions: Vec<TransactWriteItem>,
    ) -> Result<Option<Vec<Code>>, Error> {
        match self.send(doing, actions, 0).await {
            Ok(()) => Ok(None),
            Err(lost)
                if lost
                    .codes
                    .iter()
                    .any(|code| matches!(code, Code::Failed | Code::Collided)) =>
            {
                Ok(Some(lost.codes))
            }
            Err(unconfirmed) => Err(unconfirmed.into_error()),
        }
    }

    /// The next few events after `after`, and whether there may be more.
    pub(super) async fn event_rows(
        &self,
        id: &EntityId,
        after: i64,
    ) -> Result<(Vec<Item>, bool), Error> {
        let range = Range::events(id).between(after.saturating_add(1), i64::MAX);
        let (rows, next) = self.query(&range, None, ROWS_PER_BATCH).await?;
        Ok((rows, next.is_some()))
    }

    /// This space's events in the range that `rows`, which are another's, span.
    pub(super) async fn counterparts(
        &self,
        id: &EntityId,
        rows: &[Item],
    ) -> Result<HashMap<i64, Item>, Error> {
        let (mut found, mut start) = (HashMap::new(), None);
        let (Some(first), Some(last)) = (rows.first(), rows.last()) else {
            return Ok(found);
        };
        let range = Range::events(id).between(sort_key(first)?, sort_key(last)?);
        loop {
            let (items, next) = self.query(&range, start, ROWS_PER_BATCH).await?;
            for item in items
                .into_iter()
                .filter(|it| rows.iter().any(|row| row.get("sk") == it.get("sk")))
            {
                found.insert(sort_key(&item)?, item);
            }
            if next.is_none() {
                return Ok(found);
            }
            start = next;
        }
    }

    /// A page of markers and the key to go on from. The note of the last command without events
    /// comes first, so that every marker up to that command is among those that follow.
    pub(super) async fn marker_rows(
        &self,
        id: &EntityId,
        start: Option<Item>,
    ) -> Result<(Vec<Item>, Option<Item>), Error> {
        const MARKERS_PER_PAGE: usize = 5000;
        let partition = marker_partition(id);
        let range = Range::events(id)
            .in_partition(&partition)
            .between(i64::MIN, 0)
            .descending();
        self.query(&range, start, MARKERS_PER_PAGE).await
    }
}

/// Rows that wait to be written in one transaction, by sort key: a marker's is negative.
#[derive(Default)]
pub(super) struct PendingRows {
    pub(super) rows: HashMap<i64, Item>,
    bytes: usize,
}

impl PendingRows {
    pub(super) fn add(&mut self, row: Item) -> Result<(), Error> {
        let sk = sort_key(&row)?;
        self.bytes += wire::size(&row);
        self.rows.insert(sk, row);
        Ok(())
    }

    pub(super) fn is_full(&self) -> bool {
        self.rows.len() >= ROWS_PER_BATCH || self.bytes >= BYTES_PER_BATCH
    }
}
