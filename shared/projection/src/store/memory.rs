//! A view store in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use async_trait::async_trait;
use foldstream_log::attributes;

use super::limits::{MAX_ACTIONS, MAX_DELETES, check_writes};
use super::{
    Action, Condition, Edit, Item, Key, KeyValue, Page, Query, Range, Scan, ViewStore, Write,
    Written,
};
use crate::mutex::lock;
use crate::{Error, ErrorKind};

/// A view store for tests: DynamoDB's conditions, transactions and limits, with no lag, no faults
/// and no expiry. Any table and index exists.
#[derive(Debug, Default)]
pub struct MemoryViews {
    items: Mutex<BTreeMap<Key, Item>>,
}

impl MemoryViews {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// A copy of everything stored.
    pub fn items(&self) -> BTreeMap<Key, Item> {
        lock(&self.items).clone()
    }

    fn apply(&self, writes: Vec<Write>) -> Result<Written, Error> {
        check_writes(&writes).map_err(|reason| Error::new(ErrorKind::Unstorable, reason))?;
        distinct(writes.iter().map(|write| &write.key), MAX_ACTIONS)?;
        let mut items = lock(&self.items);
        let passes = |write: &Write| {
            write
                .condition
                .iter()
                .all(|guard| holds(guard, items.get(&write.key)))
        };
        if !writes.iter().all(passes) {
            return Ok(Written::Refused);
        }
        let alone = writes.len() == 1;
        let mut updated = None;
        for Write { key, action, .. } in writes {
            match action {
                Action::Put(mut item) => {
                    item.extend(key.to_item());
                    items.insert(key, item);
                }
                Action::Update(edits) => {
                    let item = items.entry(key).or_insert_with_key(Key::to_item);
                    edits.into_iter().for_each(|change| edit(item, change));
                    updated = alone.then(|| item.clone());
                }
                Action::Delete => drop(items.remove(&key)),
            }
        }
        Ok(Written::Done(updated))
    }
}

#[async_trait]
impl ViewStore for MemoryViews {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        distinct(keys.iter(), MAX_ACTIONS)?;
        let items = lock(&self.items);
        Ok(keys.iter().map(|key| items.get(key).cloned()).collect())
    }

    async fn get_within(
        &self,
        keys: &[Key],
        max_bytes: usize,
    ) -> Result<Option<Vec<Option<Item>>>, Error> {
        let size = |key| {
            lock(&self.items)
                .get(key)
                .map(|it| attributes::size(it, str::len))
        };
        match keys.iter().filter_map(size).sum::<usize>() <= max_bytes {
            true => self.get(keys).await.map(Some),
            false => Ok(None),
        }
    }

    async fn get_together(&self, keys: &[Key]) -> Result<Vec<Option<Item>>, Error> {
        self.get(keys).await
    }

    async fn write(&self, write: Write) -> Result<Written, Error> {
        self.apply(vec![write])
    }

    async fn transact(&self, writes: Vec<Write>) -> Result<Written, Error> {
        Ok(match self.apply(writes)? {
            Written::Done(_) => Written::Done(None),
            Written::Refused => Written::Refused,
        })
    }

    async fn delete(&self, keys: &[Key]) -> Result<(), Error> {
        distinct(keys.iter(), MAX_DELETES)?;
        let mut items = lock(&self.items);
        keys.iter().for_each(|key| drop(items.remove(key)));
        Ok(())
    }

    async fn query(&self, query: Query) -> Result<Page, Error> {
        let place = |key: &Key, item: &Item| {
            let sort = KeyValue::from_attribute(item.get(query.sort.as_ref())?)?;
            Some((sort, key.of_sibling(item)?))
        };
        let (name, partition) = &query.partition;
        let partition = KeyValue::from(partition.as_str()).to_attribute();
        let items = lock(&self.items);
        let mut found: Vec<_> = items
            .iter()
            .filter(|(key, item)| {
                key.table == query.table && item.get(name.as_ref()) == Some(&partition)
            })
            .filter_map(|(key, item)| Some((place(key, item)?, item)))
            .filter(|((sort, _), _)| contains(&query.range, sort))
            .filter(|(at, _)| {
                match query
                    .cursor
                    .as_ref()
                    .and_then(|cursor| place(&at.1, cursor))
                {
                    Some(last) if query.descending => *at < last,
                    Some(last) => *at > last,
                    None => true,
                }
            })
            .collect();
        found.sort_by(|a, b| {
            if query.descending {
                b.0.cmp(&a.0)
            } else {
                a.0.cmp(&b.0)
            }
        });
        found.truncate(query.limit);
        let cursor = found
            .last()
            .filter(|_| found.len() == query.limit)
            .map(|((sort, key), _)| {
                let mut cursor = key.to_item();
                cursor.insert(name.to_string(), partition.clone());
                cursor.insert(query.sort.to_string(), sort.to_attribute());
                cursor
            });
        Ok(Page {
            items: found.into_iter().map(|(_, item)| item.clone()).collect(),
            cursor,
        })
    }

    async fn scan(&self, scan: Scan) -> Result<Page, Error> {
        let items = lock(&self.items);
        let unread = |key: &Key| {
            scan.cursor
                .as_ref()
                .and_then(|at| key.of_sibling(at))
                .is_none_or(|at| *key > at)
        };
        let found: Vec<_> = items
            .iter()
            .filter(|(key, _)| key.table == scan.table && unread(key))
            .take(scan.limit)
            .collect();
        let cursor = found
            .last()
            .filter(|_| found.len() == scan.limit)
            .map(|(key, _)| key.to_item());
        Ok(Page {
            items: found.into_iter().map(|(_, item)| item.clone()).collect(),
            cursor,
        })
    }
}

fn distinct<'a>(keys: impl ExactSizeIterator<Item = &'a Key>, limit: usize) -> Result<(), Error> {
    let count = keys.len();
    if count > limit || keys.collect::<BTreeSet<_>>().len() < count {
        return Err(Error::new(
            ErrorKind::Unstorable,
            format!("a request takes up to {limit} distinct keys"),
        ));
    }
    Ok(())
}

fn holds(condition: &Condition, item: Option<&Item>) -> bool {
    let value = |name: &str| item.and_then(|item| item.get(name));
    match condition {
        Condition::Absent(name) => value(name).is_none(),
        Condition::Equal(name, expected) => value(name) == Some(expected),
        Condition::AtMost(name, most) => {
            matches!(value(name).and_then(KeyValue::from_attribute), Some(KeyValue::Number(n)) if n <= *most)
        }
        Condition::All(parts) => parts.iter().all(|part| holds(part, item)),
        Condition::Any(parts) => parts.iter().any(|part| holds(part, item)),
    }
}

fn edit(item: &mut Item, edit: Edit) {
    match edit {
        Edit::Set(name, value) => drop(item.insert(name.into_owned(), value)),
        Edit::SetIfAbsent(name, value) => drop(item.entry(name.into_owned()).or_insert(value)),
        Edit::Remove(name) => drop(item.remove(name.as_ref())),
    }
}

fn contains(range: &Range, sort: &KeyValue) -> bool {
    match range {
        Range::All => true,
        Range::Between(low, high) => (low..=high).contains(&sort),
        Range::Prefix(prefix) => matches!(sort, KeyValue::Text(text) if text.starts_with(prefix)),
    }
}
