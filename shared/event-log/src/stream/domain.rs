//! The application's own event enums, to and from stored events.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::marker::PhantomData;

use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, IgnoredAny, Visitor};
use serde::{Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_path_to_error::Track;

use crate::json::{self, Object};
use crate::{Error, Event, NewEvent, ReplayPhase, field};

/// An enum of the events of one entity type.
///
/// It must be externally tagged, which is serde's default. A variant's name is the event type and
/// its content is the payload; a unit variant's payload is `{}`.
///
/// ```
/// use foldstream_log::{DomainEvent, NewEvent, Sequence};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Debug, PartialEq, Serialize, Deserialize)]
/// enum ParcelEvent {
///     #[serde(rename = "parcel:scanned")]
///     Scanned { place: String },
///     #[serde(rename = "parcel:lost")]
///     Lost,
/// }
///
/// impl DomainEvent for ParcelEvent {
///     const ENTITY_TYPE: &'static str = "parcel";
/// }
///
/// let scanned = ParcelEvent::Scanned { place: "Leeds".into() };
/// let event = NewEvent::encode(&scanned)?.at("parcel-1", Sequence::new(1), "parcel");
/// assert_eq!(event.event_type, "parcel:scanned");
/// assert_eq!(event.payload, br#"{"place":"Leeds"}"#);
/// assert_eq!(event.decode()?, Some(scanned));
/// # Ok::<(), foldstream_log::Error>(())
/// ```
pub trait DomainEvent: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The entity type of the streams that hold these events.
    const ENTITY_TYPE: &'static str;

    /// The current version of an event type's payload. Older ones need [`Upcasters`](crate::Upcasters).
    fn version(_event_type: &str) -> i64 {
        1
    }
}

/// The event types that `E` decodes: its variants' names and aliases.
///
/// # Errors
///
/// `InvalidArgument` if `E` is not an externally tagged enum.
pub fn event_types<E: DomainEvent>() -> Result<&'static [&'static str], Error> {
    let variants = Cell::new(None);
    // The probe fails by design, once it has seen the names.
    let _ = E::deserialize(Probe(&variants));
    variants.get().ok_or_else(|| {
        let name = std::any::type_name::<E>();
        Error::argument(format!(
            "`{name}` must be an externally tagged enum to be a DomainEvent"
        ))
    })
}

impl Event {
    /// The event as a value of the application's enum, or `None` if that has no such event type.
    ///
    /// # Errors
    ///
    /// `Replay` if the type is known but the version is not the current one, or the payload does
    /// not fit. `InvalidArgument` if `E` is not an externally tagged enum.
    pub fn decode<E: DomainEvent>(&self) -> Result<Option<E>, Error> {
        if !event_types::<E>()?.contains(&self.event_type.as_str()) {
            return Ok(None);
        }
        let current = E::version(&self.event_type);
        if self.version != current {
            let why = format!("this code reads version {current}, and no upcaster leads there");
            return Err(self.replay_error(ReplayPhase::Decode, why));
        }
        let value = decode_variant(&self.event_type, &self.payload);
        value
            .map(Some)
            .map_err(|why| self.replay_error(ReplayPhase::Decode, why))
    }
}

impl NewEvent {
    /// Encodes a value of the application's enum, at its current version.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `E` is not an externally tagged enum, or the value does not become
    /// JSON that can be read back, as happens with a NaN.
    pub fn encode<E: DomainEvent>(event: &E) -> Result<Self, Error> {
        event_types::<E>()?;
        let refuse = |why: String| {
            let name = std::any::type_name::<E>();
            Error::argument(format!(
                "a `{name}` does not become JSON that reads back: {why}"
            ))
        };
        let (event_type, payload) = split_variant(event).map_err(|e| refuse(json::describe(&e)))?;
        // A stored event is there for ever, so one that its own type cannot read must not get in.
        decode_variant::<E>(&event_type, payload.as_bytes()).map_err(refuse)?;
        let version = E::version(&event_type);
        Ok(Self::new(event_type, payload).with_version(version))
    }
}

/// Takes `"name"` or `{"name":content}` apart.
fn split_variant(event: &impl Serialize) -> Result<(String, String), serde_json::Error> {
    let text = json::to_text(event)?;
    if text.starts_with('"') {
        return Ok((serde_json::from_str(&text)?, "{}".to_owned()));
    }
    let mut entries: BTreeMap<String, &RawValue> = serde_json::from_str(&text)?;
    let (name, content) = entries
        .pop_first()
        .ok_or_else(|| de::Error::missing_field("variant"))?;
    Ok((name, content.get().to_owned()))
}

fn decode_variant<E: DeserializeOwned>(name: &str, payload: &[u8]) -> Result<E, String> {
    E::deserialize(Variant {
        name,
        payload,
        track: None,
    })
    .or_else(|_| {
        // Keeping track of the field is slow, so only this second look does.
        let (mended, mut track) = (json::mend_surrogates(payload), Track::new());
        let payload = mended.as_deref().unwrap_or(payload);
        E::deserialize(Variant {
            name,
            payload,
            track: Some(&mut track),
        })
        .map_err(|error| field::at::<E>(Some(name), &track.path(), json::describe(&error)))
    })
}

/// Learns an enum's variant names from its derived `Deserialize`.
struct Probe<'a>(&'a Cell<Option<&'static [&'static str]>>);

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom(""))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        self.0.set(Some(variants));
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

/// Presents an event type and a payload as an enum value, without joining them into one text.
struct Variant<'de> {
    name: &'de str,
    payload: &'de [u8],
    track: Option<&'de mut Track>,
}

impl<'de> Variant<'de> {
    fn parse<S: DeserializeSeed<'de>>(self, seed: S) -> serde_json::Result<S::Value> {
        let mut parser = serde_json::Deserializer::from_slice(self.payload);
        let value = match self.track {
            None => seed.deserialize(&mut parser)?,
            Some(track) => {
                seed.deserialize(serde_path_to_error::Deserializer::new(&mut parser, track))?
            }
        };
        parser.end()?;
        Ok(value)
    }
}

/// The visitor of a variant's fields, with the form that they take in JSON.
enum Content<V> {
    List(V),
    Object(V),
}

impl<'de, V: Visitor<'de>> DeserializeSeed<'de> for Content<V> {
    type Value = V::Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<V::Value, D::Error> {
        match self {
            Self::List(visitor) => parser.deserialize_seq(visitor),
            Self::Object(visitor) => parser.deserialize_map(visitor),
        }
    }
}

impl<'de> Deserializer<'de> for Variant<'de> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        visitor.visit_enum(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'de> {
    type Error = serde_json::Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> serde_json::Result<(S::Value, Self)> {
        let name = StrDeserializer::<serde_json::Error>::new(self.name);
        Ok((seed.deserialize(name)?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'de> {
    type Error = serde_json::Error;

    fn unit_variant(self) -> serde_json::Result<()> {
        // Other languages write "no content" as `null` or as nothing at all.
        if !self.payload.is_empty() {
            self.parse(PhantomData::<Option<Object<IgnoredAny>>>)?;
        }
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> serde_json::Result<S::Value> {
        self.parse(seed)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> serde_json::Result<V::Value> {
        self.parse(Content::List(visitor))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        _fields: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        self.parse(Content::Object(visitor))
    }
}
