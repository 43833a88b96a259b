//! DynamoDB items of any shape: their size, and their JSON. This module is public for the other
//! foldstream crates, and is not part of the stable API.

use std::collections::{BTreeMap, HashMap};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_dynamo::AttributeValue;
use serde_json::json;

/// An item, or the members of a map.
pub type Item = HashMap<String, AttributeValue>;

/// About what an item counts for against DynamoDB's limits. `number` measures a number's text,
/// since a commit's budget counts all of it and DynamoDB only the significant digits.
pub fn size(item: &Item, number: fn(&str) -> usize) -> usize {
    let attributes = item.iter();
    attributes
        .map(|(name, value)| name.len() + value_size(value, number))
        .sum()
}

/// As [`size`], for one value without its name.
pub fn value_size(value: &AttributeValue, number: fn(&str) -> usize) -> usize {
    /// A list or a map costs this, and one byte more for each element.
    const CONTAINER: usize = 3;
    match value {
        AttributeValue::S(text) => text.len(),
        AttributeValue::N(text) => number(text),
        AttributeValue::B(bytes) => bytes.len(),
        AttributeValue::Bool(_) | AttributeValue::Null(_) => 1,
        AttributeValue::Ss(texts) => texts.iter().map(String::len).sum(),
        AttributeValue::Ns(texts) => texts.iter().map(|text| number(text)).sum(),
        AttributeValue::Bs(blobs) => blobs.iter().map(Vec::len).sum(),
        AttributeValue::M(map) => CONTAINER + map.len() + size(map, number),
        AttributeValue::L(list) => {
            CONTAINER
                + list
                    .iter()
                    .map(|it| 1 + value_size(it, number))
                    .sum::<usize>()
        }
    }
}

/// A JSON object of these attributes, sorted by name. Sets become arrays, and binary values base64.
/// The text is put together here, so that numbers keep all their digits.
pub fn to_json<'a>(item: impl IntoIterator<Item = (&'a String, &'a AttributeValue)>) -> String {
    let sorted = BTreeMap::from_iter(item).into_iter();
    let members = sorted.map(|(name, value)| format!("{}:{}", json!(name), value_json(value)));
    format!("{{{}}}", Vec::from_iter(members).join(","))
}

fn value_json(attribute: &AttributeValue) -> String {
    let binary = |bytes: &Vec<u8>| json!(BASE64_STANDARD.encode(bytes)).to_string();
    let elements: Vec<String> = match attribute {
        AttributeValue::Null(_) => return "null".into(),
        AttributeValue::Bool(flag) => return flag.to_string(),
        AttributeValue::N(digits) => return digits.clone(),
        AttributeValue::S(text) => return json!(text).to_string(),
        AttributeValue::B(bytes) => return binary(bytes),
        AttributeValue::M(members) => return to_json(members),
        AttributeValue::Ss(texts) => return json!(texts).to_string(),
        AttributeValue::L(list) => list.iter().map(value_json).collect(),
        AttributeValue::Ns(numbers) => numbers.clone(),
        AttributeValue::Bs(set) => set.iter().map(binary).collect(),
    };
    format!("[{}]", elements.join(","))
}
