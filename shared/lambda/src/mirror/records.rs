//! The rows in the records of the views table's stream.

use std::collections::BTreeMap;

use foldstream_projection::{
    mirror::{Image, Place},
    store::{AttributeValue, Item},
};
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Deserialize)]
struct Record<'a> {
    #[serde(borrow)]
    dynamodb: Change<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Change<'a> {
    keys: Item,
    #[serde(borrow)]
    new_image: Option<&'a RawValue>,
}

/// `None` for a checkpoint, an effect or another item that is no row. A record with no usable image,
/// such as that of a removal, gives an absent row, which is then looked up in the table.
pub(super) fn image_in(record: &str) -> Result<Option<Image>, String> {
    let is_of_views = |it: &Record| {
        ["pk", "sk"]
            .iter()
            .all(|name| matches!(it.dynamodb.keys.get(*name), Some(AttributeValue::S(_))))
    };
    let Some(Record { dynamodb: change }) = serde_json::from_str(record).ok().filter(is_of_views)
    else {
        return Err(
            "the record is no change of the views table: it lacks the string keys pk and sk".into(),
        );
    };
    Ok(Place::of(&change.keys).map(|place| {
        match change
            .new_image
            .and_then(|it| serde_json::from_str(it.get()).ok())
        {
            Some(item) => Image::of(place, item),
            None => Image::absent(place),
        }
    }))
}

/// One image of each row, in the order of their places, which is the order of their locks. A row
/// whose revisions do not simply rise counts as absent, so that it is looked up.
pub(super) fn merged<'a>(images: impl Iterator<Item = &'a Image>) -> Vec<Image> {
    let mut last = BTreeMap::<&Place, Option<&Image>>::new();
    for image in images {
        let follows =
            |earlier: &&Image| earlier.revision.is_some() && earlier.revision < image.revision;
        last.entry(&image.place)
            .and_modify(|earlier| *earlier = earlier.filter(follows).and(Some(image)))
            .or_insert(Some(image));
    }
    let image = |(place, image): (&Place, Option<&Image>)| {
        image
            .cloned()
            .unwrap_or_else(|| Image::absent(place.clone()))
    };
    last.into_iter().map(image).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rising_revisions_are_believed() {
        let at = |revision| Image {
            revision,
            ..Image::absent(Place::in_partition("row#a#1#k").unwrap())
        };
        for (revisions, expected) in [
            (&[Some(1), Some(3)][..], Some(3)),
            (&[Some(3), Some(1), Some(4)], None),
            (&[Some(2), Some(2)], None),
            (&[Some(2), None], None),
            (&[None, Some(1)], None),
        ] {
            let images = Vec::from_iter(revisions.iter().copied().map(at));
            assert_eq!(merged(images.iter()), [at(expected)], "{revisions:?}");
        }
    }
}
