//! The application's enums, and upcasting.

use foldstream_log::ErrorKind::{InvalidArgument, Replay};
use foldstream_log::{DomainEvent, Error, Event, NewEvent, Upcasters, event_types};
use serde::{Deserialize, Serialize};

use crate::sample::{at, refused};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Colour {
    Red,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Shapes {
    #[serde(alias = "old-unit")]
    Unit,
    Newtype(Colour),
    Tuple(u128, f64),
    Struct {
        text: String,
    },
}

impl DomainEvent for Shapes {
    const ENTITY_TYPE: &'static str = "shape";

    fn version(event_type: &str) -> i64 {
        if event_type == "Tuple" { 3 } else { 1 }
    }
}

fn event(event_type: &str, payload: &str) -> Event {
    Event::new("s", at(1), "shape", event_type, payload)
}

fn decode(event_type: &str, payload: &str) -> Result<Option<Shapes>, Error> {
    event(event_type, payload).decode()
}

#[test]
fn every_shape_of_variant_goes_there_and_back() {
    let large = 99_999_999_999_999_999_999_999_999_999_999_999_999;
    for (value, event_type, version, payload) in [
        (Shapes::Unit, "Unit", 1, "{}"),
        (Shapes::Newtype(Colour::Red), "Newtype", 1, r#""Red""#),
        (
            Shapes::Tuple(large, 0.1),
            "Tuple",
            3,
            &format!("[{large},0.1]"),
        ),
        (
            Shapes::Struct {
                text: "<é>".into()
            },
            "Struct",
            1,
            r#"{"text":"\u003cé\u003e"}"#,
        ),
    ] {
        let new = NewEvent::encode(&value).unwrap();
        assert_eq!(
            new,
            NewEvent::new(event_type, payload).with_version(version)
        );
        assert_eq!(new.at("s", at(1), "shape").decode().unwrap(), Some(value));
    }
}

#[test]
fn what_other_writers_send_is_accepted() {
    for payload in ["", "null", r#"{"added":1}"#] {
        assert_eq!(decode("old-unit", payload).unwrap(), Some(Shapes::Unit));
    }
    let cut_emoji = decode("Struct", r#"{"text":"\ud83d"}"#).unwrap();
    assert_eq!(
        cut_emoji,
        Some(Shapes::Struct {
            text: "\u{fffd}".into()
        })
    );
    assert_eq!(decode("Newer", "not even JSON").unwrap(), None);
}

#[test]
fn a_bad_payload_is_explained_without_being_quoted() {
    for (event_type, payload, why) in [
        ("Struct", "{}", "missing field `text`"),
        ("Struct", r#"{"text":4242}"#, "expected a string"),
        ("Struct", r#"["4242"]"#, "expected struct variant"),
        ("Struct", r#"{"text":"a"} 4242"#, "trailing characters"),
        (
            "Newtype",
            r#""4242, expected 4242""#,
            "an unacceptable value",
        ),
        ("Unit", "4242", "expected an object"),
        ("Tuple", "[4242,1]", "reads version 3"),
    ] {
        let error = refused(decode(event_type, payload), Replay);
        assert!(error.to_string().contains(why), "{error}");
        assert!(!format!("{error:?}").contains("4242"), "{error:?}");
    }
}

#[test]
fn an_event_that_could_never_be_read_is_not_encoded() {
    refused(
        NewEvent::encode(&Shapes::Tuple(1, f64::NAN)),
        InvalidArgument,
    );

    #[derive(Debug, Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Tagged {
        Unit,
    }
    impl DomainEvent for Tagged {
        const ENTITY_TYPE: &'static str = "shape";
    }
    refused(event_types::<Tagged>(), InvalidArgument);
    refused(NewEvent::encode(&Tagged::Unit), InvalidArgument);
    refused(event("Unit", "{}").decode::<Tagged>(), InvalidArgument);
}

#[test]
fn upcasters_chain_by_version_and_keep_to_their_types() {
    let upcasters = Upcasters::new()
        .with("shape", "Tuple", 2, |whole: u128| (whole, 0.5))
        .with("shape", "Tuple", 1, |digits: String| digits.len())
        .with("parcel", "Unit", 1, |(): ()| 0);

    let upcast = upcasters.apply(event("Tuple", r#""1234""#)).unwrap();
    assert_eq!(upcast.decode().unwrap(), Some(Shapes::Tuple(4, 0.5)));
    assert_eq!(
        upcasters.apply(event("Unit", "{}")).unwrap(),
        event("Unit", "{}")
    );
}

#[test]
fn a_fault_names_its_field_and_neither_a_value_nor_the_key_of_a_map() {
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Line {
        unit_cents: i64,
    }
    #[derive(Debug, Serialize, Deserialize)]
    enum Basket {
        Filled {
            lines: Option<Vec<Line>>,
            gifts: Option<std::collections::BTreeMap<String, Line>>,
        },
        Wrapped(Line),
    }
    impl DomainEvent for Basket {
        const ENTITY_TYPE: &'static str = "shape";
    }
    for (event_type, payload, expected) in [
        (
            "Filled",
            r#"{"lines":[{"unitCents":1},{"unitCents":"secret"}]}"#,
            "in `lines[1].unitCents`: expected i64",
        ),
        (
            "Filled",
            r#"{"gifts":{"secret":{"unitCents":2.5}}}"#,
            "in `gifts`: expected i64",
        ),
        ("Filled", r#"{"secret":[1,}"#, "version 1): expected value"),
        (
            "Wrapped",
            r#"{"unitCents":2.0}"#,
            "in `unitCents`: expected i64",
        ),
    ] {
        let error = event(event_type, payload)
            .decode::<Basket>()
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(expected) && !error.contains("secret"),
            "{error}"
        );
    }
    let error =
        Event::from_envelope(r#"{"detail":{"metadata":{"extensions":{"secret":7}}}}"#).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("in `detail.metadata.extensions`: expected"),
        "{error}"
    );
}
