//! Reading DynamoDB items, whether they come from the SDK or from a stream record.

use crate::stream::naming;
use crate::{EntityId, Error, Event, Metadata, Sequence};

/// A borrowed view of one attribute of a DynamoDB item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attribute<'a> {
    /// A string.
    S(&'a str),
    /// A number, as its text.
    N(&'a str),
    /// `NULL`, which reads like an absent attribute.
    Null,
    /// Any other type.
    Other,
}

/// Whether the item with this key is an event, rather than a head, a snapshot or a control item.
///
/// ```
/// use foldstream_log::{Attribute::{N, S}, is_event_key};
///
/// assert!(is_event_key(Some(S("order-1")), Some(N("1"))));
/// assert!(!is_event_key(Some(S("order-1")), Some(N("-1"))));
/// assert!(!is_event_key(Some(S("command-outcome#c1")), Some(N("1"))));
/// ```
pub fn is_event_key(pk: Option<Attribute<'_>>, sk: Option<Attribute<'_>>) -> bool {
    matches!(
        (pk, sk),
        (Some(Attribute::S(pk)), Some(Attribute::N(sk)))
            if !naming::is_reserved(split_key(pk).1) && sk.parse::<i64>().is_ok_and(|sk| sk >= 1)
    )
}

/// What a prefixed partition key starts with. It is reserved, so no entity id can be taken for one.
pub(crate) const PREFIXED: &str = "SYSTEM#SPACE#";

/// The attribute of an event that a rekey has copied: the table that it came from.
pub(crate) const COPIED_FROM: &str = "copiedFrom";

/// A partition key's prefix, if it has one, and the rest.
pub(crate) fn split_key(pk: &str) -> (Option<&str>, &str) {
    match pk
        .strip_prefix(PREFIXED)
        .and_then(|rest| rest.split_once('#'))
    {
        Some((prefix, name)) => (Some(prefix), name),
        None => (None, pk),
    }
}

/// Whether an event item is a rekey's copy. Whoever reads the table's stream must pass over it,
/// since the original was delivered. `attribute` is asked for `copiedFrom`.
pub fn is_copy<'a>(attribute: impl Fn(&str) -> Option<Attribute<'a>>) -> bool {
    matches!(attribute(COPIED_FROM), Some(Attribute::S(_)))
}

/// Typed access to an item. Errors are the reason alone; the caller says what the item was.
pub(crate) struct Reader<F>(pub(crate) F);

impl<'a, F: Fn(&str) -> Option<Attribute<'a>>> Reader<F> {
    pub(crate) fn text(&self, name: &str) -> Result<Option<&'a str>, String> {
        match self.0(name) {
            None | Some(Attribute::Null) => Ok(None),
            Some(Attribute::S(text)) => Ok(Some(text)),
            Some(_) => Err(format!("`{name}` is not a string")),
        }
    }

    pub(crate) fn integer(&self, name: &str) -> Result<Option<i64>, String> {
        let wrong = || format!("`{name}` is not a 64-bit integer");
        match self.0(name) {
            None | Some(Attribute::Null) => Ok(None),
            Some(Attribute::N(text)) => text.parse().map(Some).map_err(|_| wrong()),
            Some(_) => Err(wrong()),
        }
    }

    pub(crate) fn key(&self) -> Result<(&'a str, i64), String> {
        let pk = self.text("pk")?.ok_or("`pk` is missing")?;
        Ok((pk, self.integer("sk")?.ok_or("`sk` is missing")?))
    }

    fn event(&self, entity_id: &str, sequence: Sequence) -> Result<Event, String> {
        let text = |name| self.text(name).map(Option::unwrap_or_default);
        let (entity_type, event_type) = (text("entityType")?, text("type")?);
        let mut event = Event::new(
            entity_id,
            sequence,
            entity_type,
            event_type,
            text("payload")?,
        );
        event.version = self.integer("version")?.unwrap_or_default();
        event.metadata = match text("metadata")? {
            blank if blank.trim().is_empty() => return Err("`metadata` is blank".into()),
            metadata => Metadata::from_json(metadata).map_err(|error| error.to_string())?,
        };
        Ok(event)
    }
}

impl Event {
    /// Decodes an event item. `attribute` looks one up by name: `pk`, `sk`, `type`, `version`,
    /// `entityType`, `payload` or `metadata`. Test the key with [`is_event_key`] first.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if the key is missing, an attribute has the wrong type, or `metadata` is
    /// absent, blank or malformed.
    pub fn from_item<'a>(attribute: impl Fn(&str) -> Option<Attribute<'a>>) -> Result<Self, Error> {
        let item = Reader(attribute);
        let (pk, sk) = item
            .key()
            .map_err(|why| Error::record(format!("an event item is malformed: {why}")))?;
        let (pk, sequence) = (split_key(pk).1, Sequence::new(sk));
        item.event(pk, sequence)
            .map_err(|why| Error::broken_event(&EntityId::from(pk), sequence, why))
    }
}
