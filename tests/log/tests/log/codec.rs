//! The JSON forms, frozen and under generated input.

use foldstream_log::Attribute::{self, N, Null, Other, S};
use foldstream_log::ErrorKind::{InvalidJson, InvalidRecord};
use foldstream_log::{Event, Metadata, Origin, Snapshot, is_event_key};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option};

use crate::sample::{at, refused};

#[test]
fn the_envelope_is_frozen() {
    let mut event = Event::new("a<1>", at(9_007_199_254_740_993), "t", "t:&", "{}");
    event.metadata.command_id = Some("c\u{2028}\u{1}\u{7f}/é€\"\\\u{8}\t\n\u{c}\r".into());
    event.metadata.causation_id = Some("d".into());
    let expected = concat!(
        r#"{"version":"","id":"a\u003c1\u003e:9007199254740993","detail-type":"t:\u0026","#,
        r#""source":"shop","account":"","time":"0001-01-01T00:00:00Z","region":"","resources":null,"#,
        r#""detail":{"id":"a\u003c1\u003e:9007199254740993","sequence":9007199254740993,"#,
        r#""type":"t:\u0026","version":1,"entityId":"a\u003c1\u003e","entityType":"t","#,
        r#""payload":"e30=","metadata":{"commandId":"c\u2028\u0001"#,
        "\u{7f}",
        r#"/é€\"\\\b\t\n\f\r","trace":null,"origin":null,"address":null,"region":"","#,
        r#""timestamp":"","principalId":null,"causationId":"d","extensions":{},"commitId":""}}}"#,
    );
    assert_eq!(event.to_envelope("shop"), expected);
}

#[test]
fn wrong_types_and_repeated_keys_are_refused_without_quoting_them() {
    for text in [
        "",
        "[]",
        r#""secret""#,
        r#"{"sequence":1.0}"#,
        r#"{"sequence":1e3}"#,
        r#"{"sequence":"secret, expected secret"}"#,
        r#"{"sequence":9223372036854775808}"#,
        r#"{"id":null,"id":"secret"}"#,
        r#"{"payload":"secret!"}"#,
        r#"{"payload":"e30"}"#,
        r#"{"metadata":[]}"#,
        r#"{"metadata":{"origin":["secret","secret"]}}"#,
        r#"{"metadata":{"trace":{"secret":"1","secret":"2"}}}"#,
        r#"{"metadata":{"extensions":{"secret":1}}}"#,
        "{} secret",
    ] {
        let error = format!("{:?}", refused(Event::from_json(text), InvalidJson));
        assert!(!error.contains("secret"), "{error}");
    }
}

#[test]
fn a_lone_surrogate_reads_as_the_replacement_character() {
    let text = r#"{"region":"\ud83d\ude00 \ud83d \ude00\ud83d\u0041 \\ud83d"}"#;
    let expected = "😀 \u{fffd} \u{fffd}\u{fffd}A \\ud83d";
    assert_eq!(Metadata::from_json(text).unwrap().region, expected);
}

#[test]
fn an_envelope_needs_a_stream_and_an_id_and_nothing_else() {
    for (text, why) in [
        ("{}", "no `detail`"),
        (r#"{"detail":null}"#, "no `detail`"),
        (r#"{"detail":"{}"}"#, "expected an object"),
        (r#"{"id":"a:1","detail":{}}"#, "entityId"),
        (r#"{"id":"a:1","detail":{"entityId":"a"}}"#, "detail.id"),
    ] {
        let error = refused(Event::from_envelope(text), InvalidJson);
        assert!(error.to_string().contains(why), "{error}");
    }
    let event = Event::from_envelope(r#"{"id":7,"detail":{"entityId":"a","id":"b"}}"#).unwrap();
    assert_eq!(
        (event.id.as_str(), event.sequence, event.time()),
        ("b", at(0), None)
    );
}

#[test]
fn the_correlation_id_is_the_command_or_else_the_trace() {
    let mut event = Event::new("a", at(1), "t", "t:e", "");
    event.metadata.trace = Some([("traceparent".into(), "00-1".into())].into());
    for (command, expected) in [
        (
            "",
            &[("traceparent", "00-1"), ("correlationId", "00-1")][..],
        ),
        (
            "c",
            &[
                ("commandId", "c"),
                ("traceparent", "00-1"),
                ("correlationId", "c"),
            ],
        ),
    ] {
        event.metadata.command_id = Some(command.into());
        assert_eq!(
            event.message_attributes().skip(2).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn an_item_needs_its_key_and_metadata() {
    let decode = |changed: &str, value: Option<Attribute<'static>>| {
        Event::from_item(|name| match name {
            _ if name == changed => value,
            "pk" => Some(S("a")),
            "sk" => Some(N("+2")),
            "metadata" => Some(S("null")),
            _ => None,
        })
    };
    let event = decode("payload", Some(Null)).unwrap();
    assert_eq!(
        (event.id.as_str(), event.version, event.payload.len()),
        ("a:2", 0, 0)
    );
    for (name, value) in [
        ("pk", None),
        ("sk", Some(S("2"))),
        ("version", Some(N("1.0"))),
        ("version", Some(N("99999999999999999999"))),
        ("payload", Some(Other)),
        ("metadata", None),
        ("metadata", Some(S(" \n"))),
        ("metadata", Some(S("{"))),
    ] {
        assert!(
            refused(decode(name, value), InvalidRecord)
                .to_string()
                .contains(name)
        );
    }
    for (pk, sk) in [
        (S("a"), N("0")),
        (S("a"), N("1.5")),
        (S("a"), S("1")),
        (N("1"), N("1")),
    ] {
        assert!(!is_event_key(Some(pk), Some(sk)));
    }
}

/// Text that is dense in everything that gets escaped, and in what nearly does.
fn text() -> impl Strategy<Value = String> {
    let awkward =
        prop::sample::select(&['"', '\\', '<', '>', '&', '\u{2027}', '\u{2028}', '\u{2029}'][..]);
    let character = prop_oneof![awkward, prop::char::range('\0', '\u{80}'), any::<char>()];
    collection::vec(character, 0..8).prop_map(String::from_iter)
}

prop_compose! {
    fn metadata()(
        ids in [option::of(text()), option::of(text()), option::of(text())],
        texts in [text(), text(), text(), text()],
        origin in option::of((text(), text())),
        trace in option::of(collection::btree_map(text(), text(), 0..3)),
        extensions in collection::btree_map(text(), text(), 0..3),
    ) -> Metadata {
        let mut it = Metadata::default();
        let [causation, region, timestamp, commit_id] = texts;
        [it.command_id, it.address, it.principal_id] = ids;
        (it.causation_id, it.region, it.timestamp) = (Some(causation), region, timestamp);
        (it.commit_id, it.trace, it.extensions) = (commit_id, trace, extensions);
        it.origin = origin.map(|(source, endpoint)| Origin::new(source, endpoint));
        it
    }
}

prop_compose! {
    fn event()(
        [id, entity_type, event_type] in [text(), text(), text()],
        (sequence, version, payload) in any::<(i64, i64, Vec<u8>)>(),
        metadata in metadata(),
    ) -> Event {
        let mut event = Event::new(id + "-", at(sequence), entity_type, event_type, payload);
        (event.version, event.metadata) = (version, metadata);
        event
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_event_survives_its_json_and_its_envelope(event in event(), source in text()) {
        prop_assert_eq!(&Event::from_json(&event.to_json()).unwrap(), &event);
        prop_assert_eq!(&Event::from_envelope(&event.to_envelope(&source)).unwrap(), &event);
    }

    #[test]
    fn evt_reads_an_envelope_and_writes_the_same_bytes(event in event(), source in text()) {
        use photon_evt::wire::envelope::{decode, encode};
        let source = source + "-";
        let ours = event.to_envelope(&source);
        let theirs = encode(&decode(ours.as_bytes()).unwrap(), &source).unwrap();
        prop_assert_eq!(String::from_utf8(theirs).unwrap(), ours);
    }

    #[test]
    fn a_snapshot_survives_its_json(id in text(), (counter, through, state) in any::<(i64, i64, Vec<u8>)>()) {
        let snapshot = Snapshot::new(id.as_str(), id.as_str(), counter, at(through), state);
        prop_assert_eq!(Snapshot::from_json(&snapshot.to_json()).unwrap(), snapshot);
    }

    #[test]
    fn a_damaged_envelope_is_refused_or_reads_as_a_stable_event(
        event in event(),
        place in any::<prop::sample::Index>(),
        removed in 0..4_usize,
        inserted in text(),
    ) {
        let mut characters: Vec<char> = event.to_envelope("shop").chars().collect();
        let start = place.index(characters.len() - removed);
        characters.splice(start..start + removed, inserted.chars());
        match Event::from_envelope(&String::from_iter(characters)) {
            Ok(read) => {
                let json = read.to_json();
                prop_assert_eq!(Event::from_json(&json).unwrap().to_json(), json);
            }
            Err(error) => prop_assert_eq!(error.kind(), InvalidJson),
        }
    }
}
