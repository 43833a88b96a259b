//! One event of an event file: what `append` and `demo` read, and `read` writes.

use foldstream_log::{EntityId, Event, Metadata, NewEvent, Sequence};
use serde::{Deserialize, Deserializer};
use serde_json::json;
use serde_json::value::RawValue;

use super::LineError;
use super::json::{bare, compact};
use super::metadata::GivenMetadata;

/// An event as a file gives it.
#[derive(Debug, PartialEq)]
pub(crate) struct InputEvent {
    pub line: usize,
    /// The number of its stream among the file's, from 0.
    pub stream: usize,
    pub entity_id: EntityId,
    pub entity_type: String,
    pub event: NewEvent,
    /// The sequence that it must get, if the file says.
    pub sequence: Option<Sequence>,
    pub metadata: Option<Box<GivenMetadata>>,
}

/// Values are taken raw and checked by hand, so that a fault can name its key.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Fields<'a> {
    #[serde(borrow)]
    entity_id: Option<&'a RawValue>,
    entity_type: Option<&'a RawValue>,
    r#type: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "even_null")]
    payload: Option<&'a RawValue>,
    payload_text: Option<&'a RawValue>,
    version: Option<&'a RawValue>,
    sequence: Option<&'a RawValue>,
    metadata: Option<&'a RawValue>,
}

fn even_null<'a, D: Deserializer<'a>>(value: D) -> Result<Option<&'a RawValue>, D::Error> {
    <&RawValue>::deserialize(value).map(Some)
}

impl InputEvent {
    pub(super) fn read(line: usize, json: &str) -> Result<Self, String> {
        if !json.starts_with('{') {
            return Err("an event is an object with entityId, entityType, type and payload".into());
        }
        let fields: Fields = serde_json::from_str(json).map_err(|error| bare(&error))?;
        let name = |key, raw| match text(key, raw)? {
            name if name.is_empty() => Err(format!("`{key}` is empty")),
            name => Ok(name),
        };
        let entity_id = name("entityId", fields.entity_id)?.into();
        let entity_type = name("entityType", fields.entity_type)?;
        let event_type = name("type", fields.r#type)?;
        let payload = match (fields.payload, fields.payload_text) {
            (Some(payload), None) => payload.get().to_owned(),
            (None, raw @ Some(_)) => text("payloadText", raw)?,
            (None, None) => return Err("`payload` is missing; give {} if there is none".into()),
            _ => return Err("give `payload` or `payloadText`, not both".into()),
        };
        let version = number("version", fields.version)?.unwrap_or(1);
        Ok(Self {
            line,
            stream: 0,
            entity_id,
            entity_type,
            event: NewEvent::new(event_type, payload).with_version(version),
            sequence: number("sequence", fields.sequence)?.map(Sequence::new),
            metadata: fields
                .metadata
                .map(GivenMetadata::read)
                .transpose()?
                .map(Box::new),
        })
    }

    /// The event at this place. `stamp` gives it a time and a commit id, unless it has its own.
    pub fn at(&self, sequence: Sequence, stamp: &Metadata) -> Event {
        let mut event = self
            .event
            .clone()
            .at(&self.entity_id, sequence, &self.entity_type);
        event.metadata = self
            .metadata
            .as_ref()
            .map_or_else(|| stamp.clone(), |it| it.or_stamp(stamp));
        event
    }

    /// Entity types share one space of ids, so a clash would mix two entities in one stream.
    pub fn check_type(&self, known: &str, place: &str) -> Result<(), LineError> {
        if self.entity_type == known {
            return Ok(());
        }
        let (id, given) = (self.entity_id.as_str(), &self.entity_type);
        let cause = format!("{id:?} has the entity type {given:?} here, but {known:?} {place}");
        Err(LineError::new(self.line, cause))
    }
}

fn text(key: &str, raw: Option<&RawValue>) -> Result<String, String> {
    match raw.map(RawValue::get) {
        None => Err(format!("`{key}` is missing or null")),
        Some(raw) if !raw.starts_with('"') => Err(format!("`{key}` must be a string, in quotes")),
        Some(raw) => serde_json::from_str(raw).map_err(|why| format!("`{key}`: {}", bare(&why))),
    }
}

fn number(key: &str, raw: Option<&RawValue>) -> Result<Option<i64>, String> {
    let read = |raw: &RawValue| raw.get().parse().ok().filter(|number| *number >= 1);
    let fault = || format!("`{key}` must be a whole number from 1");
    raw.map(|raw| read(raw).ok_or_else(fault)).transpose()
}

/// The event as a line that an event file reads back.
pub(crate) fn to_line(event: &Event) -> String {
    let text = String::from_utf8_lossy(&event.payload);
    let payload = match serde_json::from_str::<&RawValue>(&text) {
        Ok(json) => format!(r#""payload":{}"#, compact(json.get()).0),
        Err(_) => format!(r#""payloadText":{}"#, json!(text)),
    };
    let version = match event.version {
        1 => String::new(),
        other => format!(r#""version":{other},"#),
    };
    format!(
        r#"{{"entityId":{},"sequence":{},"entityType":{},"type":{},{version}{payload}}}"#,
        json!(event.entity_id.as_str()),
        event.sequence,
        json!(event.entity_type),
        json!(event.event_type),
    )
}

/// As [`to_line`], with the key `metadata`.
pub(crate) fn to_line_with_metadata(event: &Event) -> String {
    let line = to_line(event);
    format!(
        r#"{},"metadata":{}}}"#,
        &line[..line.len() - 1],
        event.metadata.to_json()
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::{EventFile, Input};

    const PAYLOAD: &str =
        r#"{"z":1.10,"n":12345678901234567890123456789012345678,"s":"é \"\\ 😀"}"#;

    fn event(payload: &str) -> String {
        format!(r#"{{"entityId":"a","entityType":"t","type":"t:x","payload":{payload}}}"#)
    }

    fn read(bytes: impl Into<Vec<u8>>) -> Result<Vec<InputEvent>, String> {
        let input = Input::new("f".into(), bytes.into());
        input
            .and_then(|input| Ok(EventFile::parse(&input)?.from(0).collect()))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let one = event(PAYLOAD);
        let pretty = one
            .replace(r#"{""#, "{\n\t\"")
            .replace(r#",""#, " ,\r\n  \"");
        let texts = [
            format!("{one}\n{one}\n"),
            format!("\u{feff}{one}\r\n\r\n \t\r\n\u{feff}{one}\u{1a}"),
            format!("{one}\r{one}"),
            format!("[\n{pretty},\n{pretty}\n]\n"),
            format!("{pretty}{pretty}"),
            format!("[][{one}]\n[{one}]"),
        ];
        for text in texts {
            let wide = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
            for bytes in [
                text.clone().into_bytes(),
                wide(u16::to_le_bytes),
                wide(u16::to_be_bytes),
            ] {
                let entries = read(bytes).unwrap().into_iter();
                let payloads: Vec<_> = entries.map(|entry| entry.event.payload).collect();
                assert_eq!(payloads, [PAYLOAD.as_bytes(); 2], "{text}");
            }
        }
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        let good = event("{}");
        let nested = |depth| event(&("[".repeat(depth) + &"]".repeat(depth)));
        let padded = |bytes| event(&format!("\"{}\"", "x".repeat(bytes)));
        for (bad, cause) in [
            (
                r#"{"é":1,}"#.into(),
                "not valid JSON at column 8: trailing comma",
            ),
            (r#"{"a":"b"#.into(), "a string is not closed"),
            (
                r#"{"a":1"#.into(),
                "at line 4, column 1: expected `,` or `}`",
            ),
            (format!("[{good} {good}]"), "expected `,` or `]`"),
            (format!("[{good},]"), "trailing comma"),
            ("// note".into(), "no comments"),
            ("```json".into(), "Markdown"),
            (event("-Infinity"), "no NaN or Infinity"),
            (
                event("{\n\u{201c}a"),
                "at line 4, column 1: strings take straight",
            ),
            (event(r#""C:\data""#), "backslash"),
            ("7".into(), "an event is an object"),
            (
                good.replace("entityId", "entityID"),
                "unknown field `entityID`",
            ),
            (good.replace(r#""a""#, "7"), "`entityId` must be a string"),
            (good.replace(r#""t:x""#, r#""""#), "`type` is empty"),
            (good.replace(r#","payload":{}"#, ""), "`payload` is missing"),
            (event(r#"{},"payload":1"#), "duplicate field `payload`"),
            (
                event(r#"{},"version":0"#),
                "`version` must be a whole number",
            ),
            (good.replace(r#""a""#, r#""SYSTEM#x""#), "reserved"),
            (
                event(r#"{},"metadata":"now""#),
                "`metadata` must be an object",
            ),
            (
                event(r#"{},"metadata":{"timeStamp":""}"#),
                r#"no key "timeStamp""#,
            ),
            (
                event(r#"{},"metadata":{"principalId":7}"#),
                "`metadata.principalId`",
            ),
            (
                event(r#"{},"metadata":{"timestamp":"2026-01-02 03:04:05"}"#),
                "with its offset",
            ),
            (
                good.replace(r#""t""#, r#""u""#),
                r#""u" here, but "t" on line 1"#,
            ),
            (nested(100), "nested 101 deep"),
            (nested(200_000), "nested 200001 deep"),
            (padded(380_000), "which is the event"),
            (
                event(&format!("{{}},\"{}\":1", "k".repeat(3 << 20))),
                "unknown field `kkk",
            ),
            (padded(7 << 20), "longer than 6 MiB"),
        ] {
            let error = read(format!("{good}\r\n\r\n{bad}\n{good}")).unwrap_err();
            assert!(
                error.starts_with("f, line 3: ") && error.contains(cause) && error.len() < 600,
                "{error}"
            );
        }
        assert!(read(nested(99)).is_ok());
        assert_eq!(
            read(format!("[{good},")).unwrap_err(),
            "f, line 1: the file ends in the middle of a value"
        );
    }

    #[test]
    fn other_encodings_are_refused_and_not_guessed() {
        assert!(
            read(*b"\n\"caf\xe9\"")
                .unwrap_err()
                .starts_with("f, line 2: the text is not UTF-8")
        );
        assert!(
            read(*b"\xff\xfe{\0\0\xd8}\0")
                .unwrap_err()
                .contains("not UTF-16")
        );
        assert!(
            read(*b"\xff\xfe\0\0{\0\0\0")
                .unwrap_err()
                .contains("UTF-32")
        );
    }

    #[test]
    fn what_read_prints_is_read_back() {
        for (payload, version) in [(PAYLOAD, 1), ("null", 2), ("not\nJSON", 1), ("", 1)] {
            let new = NewEvent::new("t:\"x", payload).with_version(version);
            let line = to_line(&new.clone().at("a\n", Sequence::new(7), "t"));
            let entry = read(line).unwrap().remove(0);
            assert_eq!((entry.event, entry.sequence), (new, Some(Sequence::new(7))));
        }
    }
}
