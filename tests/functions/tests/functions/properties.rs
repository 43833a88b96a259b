//! Seeded properties of the parsers.

use foldstream_lambda::{
    ErrorKind,
    trigger::{Batch, Content},
};
use foldstream_log::{Event, Sequence};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::payloads::*;

fn any_event() -> impl Strategy<Value = Event> {
    let text = || "(?s).{0,12}";
    (
        "(?s).{1,12}",
        1..=i64::MAX,
        any::<i64>(),
        [text(), text(), text(), text()],
    )
        .prop_map(
            |(stream, sequence, version, [entity_type, event_type, payload, timestamp])| {
                let mut event = Event::new(
                    stream,
                    Sequence::new(sequence),
                    // An event without one of its types is broken.
                    entity_type + "e",
                    event_type + "t",
                    payload,
                );
                event.version = version;
                event.metadata.timestamp = timestamp;
                event
            },
        )
}

fn any_json() -> impl Strategy<Value = Value> {
    let key = prop_oneof![
        "S|N|NULL|pk|sk|Keys|NewImage|dynamodb|body|detail|Message|Sns|kinesis|data|messageId",
        "[a-z]{0,3}"
    ];
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        ".{0,8}".prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            vec((key.clone(), inner), 0..3).prop_map(Value::from_iter)
        ]
    })
}

/// The JSON pointer of a value and of everything in it.
fn paths(value: &Value, path: String) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten();
    let mut all: Vec<_> = fields
        .flat_map(|(name, field)| paths(field, format!("{path}/{name}")))
        .collect();
    all.push(path);
    all
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_event_survives_every_route(event in any_event()) {
        for (route, payload, _) in routes(&event) {
            let batch = Batch::parse(&payload).unwrap();
            prop_assert_eq!(batch.contents(), [Content::Event(event.clone())], "{}", route);
        }
    }

    #[test]
    fn a_mangled_record_costs_its_neighbours_nothing(route: Index, place: Index, junk in any_json()) {
        let event = placed("order-1");
        let payload: Value = serde_json::from_str(&route.get(&routes(&event)).1).unwrap();
        let mut record = payload.pointer("/Records/0").or(payload.get(0)).unwrap_or(&payload).clone();
        let path = place.get(&paths(&record, String::new())).clone();
        *record.pointer_mut(&path).unwrap() = junk;

        match Batch::parse(&batch([insert(1, &event), record.clone(), queued(&event)])) {
            Ok(batch) => {
                let [before, _, after] = batch.contents() else { panic!("a record was lost") };
                let expected = Content::Event(event);
                prop_assert_eq!([before, after], [&expected; 2]);
                prop_assert_eq!(batch.records()[1].raw(), record.to_string());
            }
            Err(error) => prop_assert_eq!((error.kind(), &*path), (ErrorKind::MissingNewImage, "/dynamodb/NewImage")),
        }
    }

    #[test]
    fn a_truncated_payload_is_refused_and_a_truncated_envelope_is_broken(event in any_event(), route: Index, cut: Index) {
        let truncated = |text: &str| text[..text.floor_char_boundary(cut.index(text.len()))].to_owned();
        let payload = truncated(&route.get(&routes(&event)).1);
        prop_assert_eq!(Batch::parse(&payload).unwrap_err().kind(), ErrorKind::RefusedPayload);

        let payload = batch([message("m-1", &truncated(&event.to_envelope(SOURCE)))]);
        prop_assert!(matches!(Batch::parse(&payload).unwrap().contents(), [Content::Broken(_)]));
    }

    #[test]
    fn a_fifo_message_comes_back_exactly_if_it_or_an_earlier_one_of_its_group_failed(messages in vec(("[abc]", any::<bool>()), 0..10)) {
        let payload = batch(messages.iter().enumerate().map(|(id, (group, _))| in_group(group, message(&id.to_string(), "x"))));
        let response = Batch::parse(&payload).unwrap().respond(|position| messages[position].1).unwrap();

        let blocked = |id: &usize| messages[..=*id].iter().any(|(group, failed)| *failed && *group == messages[*id].0);
        let expected: Vec<_> = (0..messages.len()).filter(blocked).map(|id| json!({"itemIdentifier": id.to_string()})).collect();
        prop_assert_eq!(json!(response), json!({"batchItemFailures": expected}));
    }
}
