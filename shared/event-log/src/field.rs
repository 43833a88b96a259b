//! Naming the field at which JSON did not decode.
//!
//! The path to a fault also holds the keys of maps, and those are data: an e-mail address, say.
//! So the type is walked along the path, and only the names that it declares are kept.

use std::cell::Cell;
use std::iter::once;

use serde::de::value::{Error, MapDeserializer, SeqDeserializer, StrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer};
use serde_path_to_error::{Path, Segment};

/// Puts the declared part of `path` before `why`. With `variant`, the path starts inside that
/// variant of the enum `T`.
pub(crate) fn at<T: DeserializeOwned>(variant: Option<&str>, path: &Path, why: String) -> String {
    let outer = variant.map(|it| Segment::Enum { variant: it.into() });
    let segments = Vec::from_iter(outer.iter().chain(path));
    let rest = Cell::new(&segments[..]);
    // The walk has no values to give, so it fails where it ends.
    let _ = T::deserialize(Walk(&rest));
    let declared = &segments[..segments.len() - rest.get().len()];
    let name = |segment: &&Segment| match segment {
        Segment::Seq { .. } => segment.to_string(),
        _ => format!(".{segment}"),
    };
    match String::from_iter(declared.iter().skip(outer.iter().len()).map(name)) {
        name if name.is_empty() => why,
        name => format!("in `{}`: {why}", name.trim_start_matches('.')),
    }
}

/// Offers a type nothing but the rest of a path, and drops each step that the type declares.
#[derive(Clone, Copy)]
struct Walk<'a>(&'a Cell<&'a [&'a Segment]>);

impl<'a> Walk<'a> {
    fn step<T>(self, declared: impl FnOnce(&'a Segment) -> Option<T>) -> Result<T, Error> {
        let (next, rest) = self.0.get().split_first().ok_or_else(end)?;
        declared(next).inspect(|_| self.0.set(rest)).ok_or_else(end)
    }
}

fn end() -> Error {
    de::Error::custom("")
}

impl<'de> Deserializer<'de> for Walk<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(end())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        // A type that holds itself would be walked for ever.
        self.0.get().first().ok_or_else(end)?;
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.step(|it| matches!(it, Segment::Seq { .. }).then_some(()))?;
        visitor.visit_seq(SeqDeserializer::new(once(self)))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let key = self.step(|it| match it {
            Segment::Map { key } => fields.contains(&&**key).then_some(&**key),
            _ => None,
        })?;
        visitor.visit_map(MapDeserializer::new(once((key, self))))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let variant = self.step(|it| match it {
            Segment::Enum { variant } => variants.contains(&&**variant).then_some(&**variant),
            _ => None,
        })?;
        visitor.visit_enum(Chosen(variant, self))
    }

    /// Tells a wrapper that only checks the JSON's form to stand aside.
    fn is_human_readable(&self) -> bool {
        false
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct tuple tuple_struct map identifier ignored_any
    }
}

impl IntoDeserializer<'_> for Walk<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

struct Chosen<'a>(&'a str, Walk<'a>);

impl<'de, 'a> de::EnumAccess<'de> for Chosen<'a> {
    type Error = Error;
    type Variant = Walk<'a>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Walk<'a>), Error> {
        Ok((seed.deserialize(StrDeserializer::new(self.0))?, self.1))
    }
}

impl<'de> de::VariantAccess<'de> for Walk<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Deserialize::deserialize(self)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_any(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_struct("", fields, visitor)
    }
}
