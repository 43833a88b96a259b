//! Which table changes are events.

use foldstream_log::{Attribute, Event, is_copy, is_event_key};

use super::{
    Content, Skip,
    shape::{self, Change, Image},
};

/// Why a record holds no event though it should.
pub(super) enum Unreadable {
    Broken(String),
    MissingNewImage,
}

/// `key` is given the partition key of an item that stands where an event would.
pub(super) fn read(
    name: Option<&str>,
    change: Change,
    key: &mut Option<String>,
) -> Result<Content, Unreadable> {
    match name {
        Some("INSERT") => {}
        Some("MODIFY" | "REMOVE") => return Ok(Content::Skipped(Skip::NotAnInsert)),
        _ => {
            return Err(Unreadable::Broken(
                "the change's eventName is none of INSERT, MODIFY and REMOVE".into(),
            ));
        }
    }
    let keys = change
        .keys
        .as_ref()
        .filter(|keys| keys.pk.is_some() || keys.sk.is_some());
    let Some(keyed) = keys.or(change.new_image.as_ref()).or(change.keys.as_ref()) else {
        return Err(Unreadable::Broken(
            "the change has neither Keys nor a NewImage".into(),
        ));
    };
    let (pk, sk) = (attribute(keyed, "pk"), attribute(keyed, "sk"));
    if !is_event_key(pk, sk) {
        return other_item(pk, sk).map(Content::Skipped);
    }
    *key = keyed
        .pk
        .as_ref()
        .and_then(|it| Some(it.s.as_ref()?.0.to_string()));
    let image = change
        .new_image
        .as_ref()
        .ok_or(Unreadable::MissingNewImage)?;
    if is_copy(|name| attribute(image, name)) {
        return Ok(Content::Skipped(Skip::Copy));
    }
    let event = Event::from_item(|name| {
        attribute(
            if matches!(name, "pk" | "sk") {
                keyed
            } else {
                image
            },
            name,
        )
    });
    checked(event)
}

pub(super) fn checked(event: Result<Event, foldstream_log::Error>) -> Result<Content, Unreadable> {
    vet(event).map(Content::Event).map_err(Unreadable::Broken)
}

/// Lets through only an event that has a place in a stream, and its types.
pub(super) fn vet(event: Result<Event, foldstream_log::Error>) -> Result<Event, String> {
    let broken = |error: foldstream_log::Error| error.to_string();
    let event = event.map_err(broken)?;
    event.entity_id.validate().map_err(broken)?;
    if event.sequence.get() < 1 {
        return Err(format!(
            "the event's sequence is {}, and sequences start at 1",
            event.sequence
        ));
    }
    event.check_types().map_err(broken)?;
    Ok(event)
}

fn other_item(pk: Option<Attribute>, sk: Option<Attribute>) -> Result<Skip, Unreadable> {
    let (Some(Attribute::S(_)), Some(Attribute::N(sk))) = (pk, sk) else {
        return Ok(Skip::ForeignItem);
    };
    if sk.parse::<i64>().is_ok() {
        Ok(Skip::Bookkeeping)
    } else if is_event_key(pk, Some(Attribute::N("1")))
        && !sk.is_empty()
        && sk.bytes().all(|byte| byte.is_ascii_digit())
    {
        // It stands where an event would, so passing over it could hide a loss.
        Err(Unreadable::Broken(
            "the item's sk is too large to be a sequence".into(),
        ))
    } else {
        Ok(Skip::ForeignItem)
    }
}

fn attribute<'a>(image: &'a Image, name: &str) -> Option<Attribute<'a>> {
    let value = match name {
        "pk" => &image.pk,
        "sk" => &image.sk,
        "type" => &image.event_type,
        "version" => &image.version,
        "entityType" => &image.entity_type,
        "payload" => &image.payload,
        "metadata" => &image.metadata,
        "copiedFrom" => &image.copied_from,
        _ => return None,
    };
    Some(match value.as_ref()? {
        shape::Attribute { s: Some(text), .. } => Attribute::S(&text.0),
        shape::Attribute {
            n: Some(digits), ..
        } => Attribute::N(&digits.0),
        shape::Attribute { null: Some(_), .. } => Attribute::Null,
        _ => Attribute::Other,
    })
}
