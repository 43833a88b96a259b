//! The stored format: every key and attribute that the engine writes. `docs/storage.md` describes
//! it and golden tests freeze it, because what one release stores must open in all later ones.

pub(crate) mod audit;
pub(crate) mod catalog;
pub(crate) mod checkpoint;
pub(crate) mod erasure;
pub(crate) mod job;
pub(crate) mod keys;
pub(crate) mod marks;
pub(crate) mod note;
pub(crate) mod outbox;
pub(crate) mod row;
pub(crate) mod skips;
pub(crate) mod sweep;
pub(crate) mod timers;

use foldstream_log::Sequence;
use jiff::Timestamp;

use crate::reason::Brief;
use crate::store::{AttributeValue, Condition, Edit, Item};
use crate::{Error, ErrorKind};

pub(crate) fn text(value: impl Into<String>) -> AttributeValue {
    AttributeValue::S(value.into())
}

pub(crate) fn number(value: impl Into<i64>) -> AttributeValue {
    AttributeValue::N(value.into().to_string())
}

pub(crate) fn time(value: Timestamp) -> AttributeValue {
    AttributeValue::S(value.to_string())
}

pub(crate) fn item<const N: usize>(attributes: [(&str, AttributeValue); N]) -> Item {
    attributes
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

pub(crate) fn set(name: &'static str, value: AttributeValue) -> Edit {
    Edit::Set(name.into(), value)
}

pub(crate) fn remove(name: &'static str) -> Edit {
    Edit::Remove(name.into())
}

/// Holds while the attribute is as it was read.
pub(crate) fn unchanged(
    name: impl Into<crate::store::Name>,
    read: Option<AttributeValue>,
) -> Condition {
    match read {
        Some(value) => Condition::Equal(name.into(), value),
        None => Condition::Absent(name.into()),
    }
}

/// Typed access to a stored item's attributes.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub(crate) &'a Item);

impl<'a> Fields<'a> {
    pub(crate) fn text(self, name: &str) -> Result<Option<&'a str>, Error> {
        self.read(name, "a string", |value| match value {
            AttributeValue::S(text) => Some(text.as_str()),
            _ => None,
        })
    }

    pub(crate) fn number<T: std::str::FromStr>(self, name: &str) -> Result<Option<T>, Error> {
        self.read(name, "an integer", |value| match value {
            AttributeValue::N(number) => number.parse().ok(),
            _ => None,
        })
    }

    pub(crate) fn time(self, name: &str) -> Result<Option<Timestamp>, Error> {
        self.read(name, "an RFC 3339 time", |value| match value {
            AttributeValue::S(text) => text.parse().ok(),
            _ => None,
        })
    }

    pub(crate) fn map(self, name: &str) -> Result<Option<Self>, Error> {
        self.read(name, "a map", |value| match value {
            AttributeValue::M(map) => Some(Self(map)),
            _ => None,
        })
    }

    /// A sequence, which counts from 1.
    pub(crate) fn required_sequence(self, name: &str) -> Result<Sequence, Error> {
        let sequence = Sequence::new(self.required_number(name)?);
        (sequence > Sequence::ZERO)
            .then_some(sequence)
            .ok_or_else(|| self.invalid(name, "a sequence from 1"))
    }

    pub(crate) fn required_text(self, name: &str) -> Result<String, Error> {
        self.text(name)?
            .map(str::to_owned)
            .ok_or_else(|| self.invalid(name, "present"))
    }

    pub(crate) fn required_number<T: std::str::FromStr>(self, name: &str) -> Result<T, Error> {
        self.number(name)?
            .ok_or_else(|| self.invalid(name, "present"))
    }

    fn read<T>(
        self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&'a AttributeValue) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.0
            .get(name)
            .map(|value| parse(value).ok_or_else(|| self.invalid(name, expected)))
            .transpose()
    }

    /// Names the item, so that an operator can find it, and never the value.
    pub(crate) fn invalid(self, name: &str, expected: &str) -> Error {
        let place = match [keys::PARTITION, keys::SORT].map(|name| self.0.get(name)) {
            [
                Some(AttributeValue::S(partition)),
                Some(AttributeValue::S(sort)),
            ] => {
                format!(" of item {:?} {sort:?}", Brief(partition))
            }
            _ => String::new(),
        };
        Error::new(
            ErrorKind::InvalidItem,
            format!("the stored attribute {name:?}{place} is not {expected}"),
        )
    }
}
