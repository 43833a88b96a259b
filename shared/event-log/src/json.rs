//! JSON as Go's `encoding/json` writes it, and reading that never echoes a value in an error.

use std::collections::BTreeMap;
use std::fmt::{self, Write as _};
use std::marker::PhantomData;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::field;

/// The first byte of U+2028 and U+2029, the only non-ASCII characters that Go escapes.
const SEPARATOR_LEAD: u8 = 0xE2;

const NEEDS_A_LOOK: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0;
    while byte < table.len() {
        table[byte] = matches!(
            byte as u8,
            0..0x20 | b'"' | b'\\' | b'<' | b'>' | b'&' | SEPARATOR_LEAD
        );
        byte += 1;
    }
    table
};

/// Whether Go escapes this character although JSON does not ask for it.
fn is_html_unsafe(c: char) -> bool {
    matches!(c, '<' | '>' | '&' | '\u{2028}' | '\u{2029}')
}

fn push_unicode_escape(out: &mut String, c: char) {
    // Writing to a `String` cannot fail.
    let _ = write!(out, "\\u{:04x}", u32::from(c));
}

pub(crate) fn push_string(out: &mut String, text: &str) {
    out.push('"');
    let mut rest = text;
    while let Some(at) = rest
        .bytes()
        .position(|byte| NEEDS_A_LOOK[usize::from(byte)])
    {
        out.push_str(&rest[..at]);
        let mut chars = rest[at..].chars();
        match chars.next() {
            Some('"') => out.push_str("\\\""),
            Some('\\') => out.push_str("\\\\"),
            Some('\u{8}') => out.push_str("\\b"),
            Some('\t') => out.push_str("\\t"),
            Some('\n') => out.push_str("\\n"),
            Some('\u{c}') => out.push_str("\\f"),
            Some('\r') => out.push_str("\\r"),
            Some(c) if c < ' ' || is_html_unsafe(c) => push_unicode_escape(out, c),
            other => out.extend(other),
        }
        rest = chars.as_str();
    }
    out.push_str(rest);
    out.push('"');
}

pub(crate) fn push_optional(out: &mut String, text: Option<&str>) {
    match text {
        Some(text) => push_string(out, text),
        None => out.push_str("null"),
    }
}

pub(crate) fn push_integer(out: &mut String, number: i64) {
    let _ = write!(out, "{number}");
}

pub(crate) fn push_bytes(out: &mut String, bytes: &[u8]) {
    out.push('"');
    BASE64_STANDARD.encode_string(bytes, out);
    out.push('"');
}

pub(crate) fn push_map(out: &mut String, map: &BTreeMap<String, String>) {
    out.push('{');
    for (index, (key, value)) in map.iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        push_string(out, key);
        out.push(':');
        push_string(out, value);
    }
    out.push('}');
}

/// Encodes any value with Go's escapes.
pub(crate) fn to_text(value: &impl Serialize) -> Result<String, serde_json::Error> {
    let text = serde_json::to_string(value)?;
    if !text.contains(is_html_unsafe) {
        return Ok(text);
    }
    // These characters can only stand inside strings, so the structure need not be parsed.
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if is_html_unsafe(c) {
            push_unicode_escape(&mut out, c);
        } else {
            out.push(c);
        }
    }
    Ok(out)
}

/// Parses a document. Like Go, reads an escaped lone surrogate as U+FFFD.
pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_str(text).or_else(|_| {
        let mended = mend_surrogates(text.as_bytes());
        parse_naming_field(mended.as_deref().unwrap_or(text.as_bytes()))
    })
}

/// Slower, since it keeps track of where it is. So it is for a second look at what has failed.
pub(crate) fn parse_naming_field<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    let mut parser = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut parser)
        .map_err(|error| field::at::<T>(None, error.path(), describe(error.inner())))?;
    parser
        .end()
        .map(|()| value)
        .map_err(|error| describe(&error))
}

/// A copy with each escaped lone surrogate replaced, if there is any.
pub(crate) fn mend_surrogates(text: &[u8]) -> Option<Vec<u8>> {
    const ESCAPE: usize = br"\u0000".len();
    let unit = |at: usize| {
        let digits = text.get(at..at + ESCAPE)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut mended: Option<Vec<u8>> = None;
    let mut at = 0;
    while let Some(&byte) = text.get(at) {
        at += match unit(at) {
            Some(0xD800..0xDC00) if matches!(unit(at + ESCAPE), Some(0xDC00..0xE000)) => 2 * ESCAPE,
            Some(0xD800..0xE000) => {
                let copy = mended.get_or_insert_with(|| text.to_vec());
                copy[at..at + ESCAPE].copy_from_slice(br"\ufffd");
                ESCAPE
            }
            _ if byte == b'\\' => 2,
            _ => 1,
        };
    }
    mended
}

/// Says why parsing failed, keeping only the words that come from the type and not from the data.
pub(crate) fn describe(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| text.starts_with(prefix));
    if !error.is_data() || starts(&["missing field `", "duplicate field `", REPEATED_KEY]) {
        return text;
    }
    if starts(&["invalid type: ", "invalid value: ", "invalid length "])
        && let Some((_, expected)) = text.rsplit_once(", expected ")
    {
        return format!("expected {expected}");
    }
    let what = if starts(&["unknown field "]) {
        "an unknown field"
    } else {
        "an unacceptable value"
    };
    format!("{what} at line {} column {}", error.line(), error.column())
}

const REPEATED_KEY: &str = "a key is repeated";

/// A struct that must be written as an object. Derived code would also take an array.
#[derive(Default)]
pub(crate) struct Object<T>(pub(crate) T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }

        // `T`'s own field names show a walk along a path that these keys are not data.
        if !deserializer.is_human_readable() {
            return T::deserialize(deserializer).map(Self);
        }
        deserializer.deserialize_map(Fields(PhantomData)).map(Self)
    }
}

/// A map of strings in which `null` reads as `""` and a repeated key is an error.
#[derive(Default)]
pub(crate) struct Strings(pub(crate) BTreeMap<String, String>);

impl<'de> Visitor<'de> for Strings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, Option<String>>()? {
            if self.0.insert(key, value.unwrap_or_default()).is_some() {
                return Err(de::Error::custom(REPEATED_KEY));
            }
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

/// Bytes written as padded base64.
#[derive(Default)]
pub(crate) struct Bytes(pub(crate) Vec<u8>);

impl Visitor<'_> for Bytes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("padded base64")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        let bytes = BASE64_STANDARD.decode(text);
        bytes
            .map(Self)
            .map_err(|_| E::invalid_value(de::Unexpected::Other("text"), &self))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Self::default())
    }
}
