//! What DynamoDB will take, checked before asking it.

use foldstream_log::attributes;
use serde_dynamo::AttributeValue;

use super::{Action, Edit, Item, Key, KeyValue, Write};

/// DynamoDB's limit on the keys of a batch read, and on the writes of a transaction.
pub(crate) const MAX_ACTIONS: usize = 100;
/// DynamoDB's limit on the writes of a batch.
pub(crate) const MAX_DELETES: usize = 25;
/// Below DynamoDB's 409,600, since the size of a number is only estimated here.
pub(crate) const MAX_ITEM_BYTES: usize = 400_000;
/// Below DynamoDB's 4 MiB, leaving room for the expressions, which count too.
pub(crate) const MAX_TRANSACTION_BYTES: usize = 3_800_000;
pub(crate) const MAX_PARTITION_KEY_BYTES: usize = 2_048;
pub(crate) const MAX_SORT_KEY_BYTES: usize = 1_024;
const MAX_DEPTH: usize = 32;
const MAX_DIGITS: usize = 38;

/// Says why DynamoDB would refuse these writes together.
pub(crate) fn check_writes(writes: &[Write]) -> Result<(), String> {
    if writes.len() > MAX_ACTIONS {
        return Err(format!(
            "it takes {} writes, and a transaction holds {MAX_ACTIONS}",
            writes.len()
        ));
    }
    let total = writes.iter().map(write_size).sum::<Result<usize, _>>()?;
    if total > MAX_TRANSACTION_BYTES {
        return Err(format!(
            "it takes {total} bytes, and a transaction holds {MAX_TRANSACTION_BYTES}"
        ));
    }
    Ok(())
}

/// Says why DynamoDB would refuse this key.
pub(crate) fn check_key(key: &Key) -> Result<usize, String> {
    let limits = [MAX_PARTITION_KEY_BYTES, MAX_SORT_KEY_BYTES];
    key.parts()
        .zip(limits)
        .try_fold(0, |size, ((name, value), limit)| match value {
            KeyValue::Text(text) if text.is_empty() || text.len() > limit => Err(format!(
                "key attribute {name:?} has {} bytes, and must have 1 to {limit}",
                text.len()
            )),
            KeyValue::Text(text) => Ok(size + name.len() + text.len()),
            KeyValue::Number(_) => Ok(size + name.len() + 11),
        })
}

pub(crate) fn item_size(item: &Item) -> usize {
    attributes::size(item, number_size)
}

fn write_size(write: &Write) -> Result<usize, String> {
    let body = match &write.action {
        Action::Put(item) => {
            item.values().try_for_each(|value| check_value(value, 0))?;
            item_size(item)
        }
        Action::Update(edits) => edits.iter().map(edit_size).sum::<Result<usize, _>>()?,
        Action::Delete => 0,
    };
    let size = check_key(&write.key)? + body;
    if size > MAX_ITEM_BYTES {
        return Err(format!(
            "an item has {size} bytes, and the limit is {MAX_ITEM_BYTES}"
        ));
    }
    Ok(size)
}

fn edit_size(edit: &Edit) -> Result<usize, String> {
    match edit {
        Edit::Set(name, value) | Edit::SetIfAbsent(name, value) => {
            check_value(value, 0)?;
            Ok(name.len() + attributes::value_size(value, number_size))
        }
        Edit::Remove(name) => Ok(name.len()),
    }
}

fn check_value(value: &AttributeValue, depth: usize) -> Result<(), String> {
    if depth >= MAX_DEPTH {
        return Err(format!(
            "an item is nested more than {MAX_DEPTH} levels deep"
        ));
    }
    let check_member = |member| check_value(member, depth + 1);
    let empty_set = || Err("an item holds an empty set".to_owned());
    match value {
        AttributeValue::Ss(set) | AttributeValue::Ns(set) if set.is_empty() => empty_set(),
        AttributeValue::Bs(set) if set.is_empty() => empty_set(),
        AttributeValue::N(number) => check_number(number),
        AttributeValue::Ns(numbers) => numbers.iter().try_for_each(|it| check_number(it)),
        AttributeValue::M(map) => map.values().try_for_each(check_member),
        AttributeValue::L(list) => list.iter().try_for_each(check_member),
        _ => Ok(()),
    }
}

fn significant_digits(number: &str) -> usize {
    let mantissa = number.split(['e', 'E']).next().unwrap_or(number);
    let digits = mantissa.trim_matches(['+', '-', '0', '.']).bytes();
    digits.filter(u8::is_ascii_digit).count()
}

fn number_size(text: &str) -> usize {
    significant_digits(text) / 2 + 3
}

fn check_number(text: &str) -> Result<(), String> {
    let in_range = |number: f64| number == 0.0 || (1e-130..1e126).contains(&number.abs());
    if significant_digits(text) > MAX_DIGITS || !text.parse().is_ok_and(in_range) {
        return Err(format!(
            "an item holds a number that DynamoDB cannot: it takes {MAX_DIGITS} digits, from 1e-130 to below 1e126"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Item;

    #[test]
    fn numbers_that_dynamodb_refuses_are_found() {
        for good in [
            "0",
            "-0.000",
            "1e125",
            &"9".repeat(38),
            &format!("1{}", "0".repeat(60)),
        ] {
            assert!(check_number(good).is_ok(), "{good}");
        }
        for bad in ["NaN", "inf", "1e126", "1e-131", "", &"9".repeat(39)] {
            assert!(check_number(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn an_oversized_item_is_named_with_its_size_and_the_limit() {
        let item = Item::from([(
            "a".to_owned(),
            AttributeValue::S("x".repeat(MAX_ITEM_BYTES)),
        )]);
        let refusal = check_writes(&[Write::new(Key::new("pk", "k"), Action::Put(item))]);
        assert_eq!(
            refusal.unwrap_err(),
            "an item has 400004 bytes, and the limit is 400000"
        );
    }
}
