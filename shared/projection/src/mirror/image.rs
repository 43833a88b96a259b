//! A row as the mirror stores it, from its item alone. So any build can copy any version.

use std::sync::Arc;

use foldstream_log::attributes::to_json;

use crate::format::row::{KEY, REMOVED, REVISION, is_reserved_in_views};
use crate::format::{Fields, keys};
use crate::reason::Brief;
use crate::store::reads::{ReadSize, Reader};
use crate::store::{AttributeValue, Item, Scan, ViewStore};
use crate::{Error, Settings};

/// A page also ends at 1 MB.
const ITEMS_PER_PAGE: usize = 1_000;
const ROW: &str = "row";

/// Where a row lies in the views table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// Its item's partition key. The record of a removal has no more, and a long key is hashed in it.
    pub partition: String,
    /// The projection's name.
    pub projection: String,
    /// Its version.
    pub version: u32,
}

/// A row, a tombstone, or the lack of both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// Which row.
    pub place: Place,
    /// Its key, unless SQL cannot hold that.
    pub key: Option<String>,
    /// `None` if there is no item.
    pub revision: Option<i64>,
    /// The application's attributes as JSON, unless it is a tombstone or has a fault.
    pub data: Option<String>,
    /// Why it cannot be copied.
    pub fault: Option<String>,
}

impl Place {
    /// That of the item with these keys, if it is a row.
    pub fn of(item: &Item) -> Option<Self> {
        let text = |name| Fields(item).text(name).ok().flatten();
        text(keys::SORT).filter(|it| *it == ROW)?;
        Self::in_partition(text(keys::PARTITION)?)
    }

    /// That of the row in this partition, if it is one of rows.
    pub fn in_partition(partition: &str) -> Option<Self> {
        let (projection, version) = keys::version_of(partition)?;
        let is_row = partition.starts_with(&Self::prefix(&projection, version));
        is_row.then(|| Self {
            partition: partition.to_owned(),
            projection,
            version,
        })
    }

    /// How the partitions of a version's rows begin. It ends with `#`.
    pub fn prefix(projection: &str, version: u32) -> String {
        keys::row_partition(projection, version, "")
    }

    /// The row's key for a message: quoted and cut short, and hashed if it is long.
    pub fn label(&self) -> String {
        let part = self.partition.rsplit('#').next().unwrap_or_default();
        let key = keys::unescaped(part).unwrap_or_else(|| part.to_owned());
        format!("{:?}", Brief(&key))
    }
}

impl Image {
    /// No item.
    pub fn absent(place: Place) -> Self {
        Self {
            place,
            key: None,
            revision: None,
            data: None,
            fault: None,
        }
    }

    /// What the item at `place` says.
    pub fn of(place: Place, mut item: Item) -> Self {
        let fields = Fields(&item);
        let (revision, key) = (fields.required_number(REVISION), fields.required_text(KEY));
        let mut image = Self {
            revision: Some(*revision.as_ref().unwrap_or(&0)),
            ..Self::absent(place)
        };
        let key = match revision.and(key) {
            Ok(key) => key,
            Err(damage) => return image.refused(&damage.to_string()),
        };
        let has_plain_key = !key.contains('\0');
        image.key = has_plain_key.then_some(key);
        if item.contains_key(REMOVED) {
            return image;
        }
        item.retain(|name, _| !is_reserved_in_views(name));
        if !has_plain_key || has_nul(&item) {
            return image.refused("it holds U+0000, which PostgreSQL cannot store");
        }
        item.values_mut().for_each(sort_sets);
        image.data = Some(to_json(&item));
        image
    }

    /// The same without its data, so that no older and perhaps erased state stays in the view.
    #[must_use]
    pub fn refused(self, why: &str) -> Self {
        Self {
            data: None,
            fault: Some(format!("row {}: {why}", self.place.label())),
            ..self
        }
    }
}

fn has_nul(item: &Item) -> bool {
    fn in_value(value: &AttributeValue) -> bool {
        match value {
            AttributeValue::S(text) => text.contains('\0'),
            AttributeValue::Ss(texts) => texts.iter().any(|it| it.contains('\0')),
            AttributeValue::L(list) => list.iter().any(in_value),
            AttributeValue::M(map) => has_nul(map),
            _ => false,
        }
    }
    item.iter()
        .any(|(name, value)| name.contains('\0') || in_value(value))
}

/// DynamoDB gives a set's members in any order, and an array has one.
fn sort_sets(value: &mut AttributeValue) {
    match value {
        AttributeValue::Ss(texts) | AttributeValue::Ns(texts) => texts.sort(),
        AttributeValue::Bs(blobs) => blobs.sort(),
        AttributeValue::L(list) => list.iter_mut().for_each(sort_sets),
        AttributeValue::M(map) => map.values_mut().for_each(sort_sets),
        _ => {}
    }
}

/// Reads rows from the views table, strongly consistently.
pub struct RowSource {
    views: Arc<dyn ViewStore>,
    size: ReadSize,
}

#[allow(clippy::missing_errors_doc, reason = "not part of the stable API")]
impl RowSource {
    /// Makes no request.
    pub fn new(views: Arc<dyn ViewStore>) -> Self {
        let size = ReadSize::default();
        Self { views, size }
    }

    /// The first of these rows, and as many more as are safe to hold.
    pub async fn first_few(&self, places: &[Place]) -> Result<Vec<Image>, Error> {
        let keys = Vec::from_iter(places.iter().map(|it| keys::key(it.partition.clone(), ROW)));
        let reader = Reader(&*self.views, Settings::default().conflicts);
        let items = reader
            .first_few(&self.size, &keys, |_| Vec::new())
            .await?
            .large;
        let image = |(place, item): (&Place, _)| match item {
            Some(item) => Image::of(place.clone(), item),
            None => Image::absent(place.clone()),
        };
        Ok(places.iter().zip(items).map(image).collect())
    }

    /// The `wanted` rows of the table's page at `cursor`, and the next cursor.
    pub async fn page(
        &self,
        cursor: Option<Item>,
        wanted: impl Fn(&Place) -> bool,
    ) -> Result<(Vec<Image>, Option<Item>), Error> {
        let scan = Scan {
            cursor,
            ..Scan::new(ITEMS_PER_PAGE)
        };
        let conflicts = Settings::default().conflicts;
        let page = conflicts.persist(|| self.views.scan(scan.clone())).await?;
        let image = |item| Some(Image::of(Place::of(&item).filter(&wanted)?, item));
        Ok((
            page.items.into_iter().filter_map(image).collect(),
            page.cursor,
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn image(key: &str, more: Value) -> Image {
        let mut item: Item = serde_json::from_value(json!({
            "pk": {"S": keys::row_partition("a-b", 2, key)}, "sk": {"S": "row"},
            "_key": {"S": key}, "_revision": {"N": "7"}, "_index1pk": {"S": "x"},
        }))
        .unwrap();
        item.extend(serde_json::from_value::<Item>(more).unwrap());
        Image::of(Place::of(&item).unwrap(), item)
    }

    #[test]
    fn an_image_has_the_applications_attributes_with_all_their_digits() {
        let digits = "1".repeat(38);
        let it = image(
            "k#1",
            json!({"n": {"N": digits}, "m": {"M": {"_s": {"SS": ["b", "a"]}}}}),
        );
        assert_eq!(
            it.data.unwrap(),
            format!(r#"{{"m":{{"_s":["a","b"]}},"n":{digits}}}"#)
        );
        assert_eq!((it.key.as_deref(), it.revision), (Some("k#1"), Some(7)));
        assert_eq!((&*it.place.projection, it.place.version), ("a-b", 2));
    }

    #[test]
    fn a_nul_anywhere_is_a_fault_until_the_row_is_removed() {
        for (key, more) in [
            ("k\0", json!({})),
            ("k", json!({"a\0": {"N": "1"}})),
            ("k", json!({"a": {"L": [{"M": {"b": {"SS": ["\0"]}}}]}})),
        ] {
            let it = image(key, more);
            assert!(
                it.data.is_none()
                    && it
                        .fault
                        .is_some_and(|it| it.contains("U+0000") && !it.contains('\0'))
            );
            let removed = image(key, json!({"_removed": {"S": "2030-01-01T00:00:00Z"}}));
            assert_eq!((removed.data, removed.fault), (None, None));
        }
        assert!(image("k", json!({"a": {"S": r"\u0000"}})).fault.is_none());
    }
}
