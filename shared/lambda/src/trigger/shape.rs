//! The JSON that AWS wraps around an event, reduced to the fields that are read.
//!
//! Everything else is skipped unparsed and without recursion, so an odd timestamp, a 38-digit
//! number or deep nesting in another field costs nothing.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::MAX_RECORDS;

/// A JSON string, borrowed unless it has escapes. Serde never borrows an `Option<Cow<str>>`.
#[derive(Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The top of a payload that is a JSON object.
#[derive(Deserialize)]
pub(super) struct Top<'a> {
    #[serde(borrow, rename = "Records")]
    pub records: Option<Records<'a>>,
    pub window: Option<IgnoredAny>,
    pub dynamodb: Option<IgnoredAny>,
    #[serde(rename = "detail-type")]
    pub detail_type: Option<IgnoredAny>,
}

/// The text of each record, or `None` if there are too many.
pub(super) struct Records<'a>(pub Option<Vec<&'a RawValue>>);

impl<'de: 'a, 'a> Deserialize<'de> for Records<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct List;

        impl<'de> Visitor<'de> for List {
            type Value = Records<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of records")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
                let mut records = Vec::new();
                while let Some(record) = list.next_element()? {
                    if records.len() == MAX_RECORDS {
                        de::Visitor::visit_seq(IgnoredAny, list)?;
                        return Ok(Records(None));
                    }
                    records.push(record);
                }
                Ok(Records(Some(records)))
            }
        }

        deserializer.deserialize_seq(List)
    }
}

/// A record, or a message inside one. Which fields are present tells where it came from.
///
/// `C` is how far the table change is read: [`Change`] in the one pass that a healthy record
/// takes, or `&RawValue` to find the identifier of a record whose change is malformed.
#[derive(Deserialize)]
pub(super) struct Fields<'a, C> {
    #[serde(borrow, rename = "eventID")]
    pub event_id: Option<&'a RawValue>,
    #[serde(borrow, rename = "eventName")]
    pub event_name: Option<&'a RawValue>,
    #[serde(borrow, rename = "eventSourceARN")]
    pub source_arn: Option<&'a RawValue>,
    pub dynamodb: Option<C>,

    #[serde(borrow)]
    pub kinesis: Option<&'a RawValue>,
    /// Pipes puts the fields of a Kinesis record at the top.
    #[serde(borrow)]
    pub data: Option<&'a RawValue>,

    #[serde(borrow, rename = "messageId")]
    pub message_id: Option<&'a RawValue>,
    #[serde(borrow)]
    pub body: Option<&'a RawValue>,
    #[serde(borrow)]
    pub attributes: Option<&'a RawValue>,

    #[serde(borrow, rename = "Sns")]
    pub sns: Option<&'a RawValue>,
    #[serde(borrow, rename = "Type")]
    pub sns_type: Option<&'a RawValue>,
    #[serde(borrow, rename = "Message")]
    pub sns_message: Option<&'a RawValue>,

    #[serde(rename = "detail-type")]
    pub detail_type: Option<IgnoredAny>,
    #[serde(borrow)]
    pub detail: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Change<'a> {
    #[serde(borrow, rename = "Keys")]
    pub keys: Option<Image<'a>>,
    #[serde(borrow, rename = "NewImage")]
    pub new_image: Option<Image<'a>>,
    #[serde(borrow, rename = "SequenceNumber")]
    pub sequence_number: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Position<'a> {
    #[serde(borrow, rename = "SequenceNumber")]
    pub sequence_number: Option<&'a RawValue>,
}

/// The attributes that an event item has.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Image<'a> {
    #[serde(borrow)]
    pub pk: Option<Attribute<'a>>,
    #[serde(borrow)]
    pub sk: Option<Attribute<'a>>,
    #[serde(borrow, rename = "type")]
    pub event_type: Option<Attribute<'a>>,
    #[serde(borrow)]
    pub version: Option<Attribute<'a>>,
    #[serde(borrow)]
    pub entity_type: Option<Attribute<'a>>,
    #[serde(borrow)]
    pub payload: Option<Attribute<'a>>,
    #[serde(borrow)]
    pub metadata: Option<Attribute<'a>>,
    #[serde(borrow)]
    pub copied_from: Option<Attribute<'a>>,
}

/// An attribute value. One with none of these tags has a type that no event item uses.
#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(super) struct Attribute<'a> {
    #[serde(borrow)]
    pub s: Option<Text<'a>>,
    #[serde(borrow)]
    pub n: Option<Text<'a>>,
    pub null: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Kinesis<'a> {
    #[serde(borrow)]
    pub sequence_number: Option<&'a RawValue>,
    #[serde(borrow)]
    pub data: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct QueueAttributes<'a> {
    #[serde(borrow)]
    pub message_group_id: Option<&'a RawValue>,
    /// Only FIFO queues number their messages.
    pub sequence_number: Option<IgnoredAny>,
}

#[derive(Deserialize)]
pub(super) struct Notification<'a> {
    #[serde(borrow, rename = "Message")]
    pub message: Option<&'a RawValue>,
}

/// Reads a JSON object. Serde alone would also fill a struct from a list, by position.
///
/// The error gives the place only, because serde's own messages quote the text.
pub(super) fn object<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    if !json.trim_start().starts_with('{') {
        return Err("is not a JSON object".into());
    }
    serde_json::from_str(json).map_err(|error| fault(&error))
}

pub(super) fn fault(error: &serde_json::Error) -> String {
    let what = if error.is_data() {
        "has a field that is repeated or of the wrong type"
    } else {
        "is not valid JSON"
    };
    format!("{what}, at line {} column {}", error.line(), error.column())
}

/// A field's value, if it is a string with something in it.
pub(super) fn text(field: Option<&RawValue>) -> Option<Cow<'_, str>> {
    let Text(text) = serde_json::from_str(field?.get()).ok()?;
    (!text.is_empty()).then_some(text)
}
