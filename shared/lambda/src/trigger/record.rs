//! One record: its route, its identifier, and the unwrapping of what it carries.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD};
use foldstream_log::Event;
use serde_json::value::RawValue;

use super::{
    Content, MAX_NESTING, Receipt, Record,
    change::{self, Unreadable},
    shape::{Change, Fields, Kinesis, Notification, Position, QueueAttributes, object, text},
};
use crate::{Error, ErrorKind};

const MISSING_NEW_IMAGE: &str = "an inserted item has no NewImage: set the table's stream view type to NEW_IMAGE or NEW_AND_OLD_IMAGES";

/// `piped` says that the record came from EventBridge Pipes, which has its own identifiers.
pub(super) fn read(raw: &str, piped: bool) -> Result<(Record<'_>, Content), Error> {
    judge(raw, object(raw), piped)
}

/// The same, for a record whose fields have been parsed, or have failed to be.
pub(super) fn judge<'a>(
    raw: &'a str,
    fields: Result<Fields<'a, Change<'a>>, String>,
    piped: bool,
) -> Result<(Record<'a>, Content), Error> {
    let mut key = None;
    let (receipt, content) = match fields {
        Ok(fields) => {
            let position = fields
                .dynamodb
                .as_ref()
                .and_then(|change| change.sequence_number);
            (
                receipt(&fields, position, piped),
                unwrap(raw, fields, 1, &mut key),
            )
        }
        Err(fault) => (
            salvage_receipt(raw, piped),
            Err(Unreadable::Broken(format!("the record {fault}"))),
        ),
    };
    let content = match content {
        Ok(content) => content,
        Err(Unreadable::Broken(reason)) => Content::Broken(reason),
        // Anyone may have written a message, and it must not stop the queue.
        Err(Unreadable::MissingNewImage) if !matches!(receipt, Receipt::Stream { .. }) => {
            Content::Broken(MISSING_NEW_IMAGE.into())
        }
        // Every event of this stream is affected, and a dead letter would hold none of it.
        Err(Unreadable::MissingNewImage) => {
            return Err(Error::new(ErrorKind::MissingNewImage, MISSING_NEW_IMAGE));
        }
    };
    Ok((Record { raw, receipt, key }, content))
}

fn receipt<'a, C>(
    fields: &Fields<'a, C>,
    position: Option<&'a RawValue>,
    piped: bool,
) -> Receipt<'a> {
    if fields.message_id.is_some() || fields.body.is_some() {
        Receipt::Queue {
            id: text(fields.message_id),
            group: fifo_group(fields),
        }
    } else if piped && fields.event_id.is_some() {
        Receipt::Stream {
            id: text(fields.event_id),
        }
    } else if let Some(kinesis) = fields.kinesis {
        Receipt::Stream {
            id: object::<Kinesis>(kinesis.get())
                .ok()
                .and_then(|kinesis| text(kinesis.sequence_number)),
        }
    } else if fields.dynamodb.is_some() {
        Receipt::Stream {
            id: text(position).filter(|_| !piped),
        }
    } else {
        Receipt::None
    }
}

fn salvage_receipt(raw: &str, piped: bool) -> Receipt<'_> {
    let Ok(fields) = object::<Fields<&RawValue>>(raw) else {
        return Receipt::None;
    };
    let position = fields
        .dynamodb
        .and_then(|change| object::<Position>(change.get()).ok()?.sequence_number);
    receipt(&fields, position, piped)
}

/// A standard queue's messages can have a group too, but there it promises no order.
fn fifo_group<'a, C>(fields: &Fields<'a, C>) -> Option<Cow<'a, str>> {
    let attributes: QueueAttributes = fields
        .attributes
        .and_then(|raw| object(raw.get()).ok())
        .unwrap_or_default();
    let group = text(attributes.message_group_id);
    let fifo = attributes.sequence_number.is_some()
        || text(fields.source_arn).map_or(group.is_some(), |arn| arn.ends_with(".fifo"));
    fifo.then(|| group.unwrap_or_default())
}

/// Opens one wrapper after another, down to a table change or an envelope.
fn unwrap(
    json: &str,
    fields: Fields<Change>,
    depth: usize,
    key: &mut Option<String>,
) -> Result<Content, Unreadable> {
    if let Some(change) = fields.dynamodb {
        return change::read(text(fields.event_name).as_deref(), change, key);
    }
    let (name, message) = if fields.detail_type.is_some() || fields.detail.is_some() {
        let event = Event::from_envelope(json);
        match fields.detail.filter(|it| event.is_err() && is_record(it)) {
            Some(record) => ("the detail", Some(record.get().into())),
            None => return change::checked(event),
        }
    } else if fields.message_id.is_some() || fields.body.is_some() {
        ("the message body", message(fields.body))
    } else if let Some(sns) = fields.sns {
        (
            "the SNS message",
            object::<Notification>(sns.get())
                .ok()
                .and_then(|sns| message(sns.message)),
        )
    } else if text(fields.sns_type).is_some_and(|kind| kind == "Notification") {
        ("the SNS message", message(fields.sns_message))
    } else if let Some(kinesis) = fields.kinesis {
        (
            "the Kinesis data",
            object::<Kinesis>(kinesis.get())
                .ok()
                .and_then(|kinesis| decoded(kinesis.data)),
        )
    } else if fields.data.is_some() && fields.event_id.is_some() {
        ("the Kinesis data", decoded(fields.data))
    } else if depth == 1 {
        return Err(Unreadable::Broken(
            "the record is from none of DynamoDB, Kinesis, SQS, SNS and EventBridge".into(),
        ));
    } else {
        return Err(Unreadable::Broken(
            "the message is no event envelope: it has no detail".into(),
        ));
    };
    if depth == MAX_NESTING {
        return Err(Unreadable::Broken(format!(
            "messages are nested more than {MAX_NESTING} deep"
        )));
    }
    let message = message
        .ok_or_else(|| Unreadable::Broken(format!("{name} is missing, empty or not text")))?;
    let fields = object(&message).map_err(|fault| Unreadable::Broken(format!("{name} {fault}")))?;
    unwrap(&message, fields, depth + 1, key)
}

/// A pipe to a bus puts its source's whole record in the `detail`.
fn is_record(detail: &RawValue) -> bool {
    object::<Fields<&RawValue>>(detail.get()).is_ok_and(|it| {
        let from_kinesis = it.event_id.and(it.data);
        [it.dynamodb, it.body, from_kinesis, it.detail]
            .iter()
            .any(Option::is_some)
    })
}

/// A message is JSON in a string, unless a pipe's input template has already opened it.
fn message(field: Option<&RawValue>) -> Option<Cow<'_, str>> {
    match field?.get() {
        opened if opened.starts_with('{') => Some(opened.into()),
        _ => text(field),
    }
}

fn decoded(field: Option<&RawValue>) -> Option<Cow<'_, str>> {
    let message = message(field)?;
    if message.starts_with('{') {
        return Some(message);
    }
    String::from_utf8(BASE64_STANDARD.decode(&*message).ok()?)
        .ok()
        .map(Cow::Owned)
}
