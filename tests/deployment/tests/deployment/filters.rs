//! The templates' filters, against what the log really writes. What a filter misses is lost.

use foldstream_local::{Pattern, Services, StreamPoller};
use foldstream_log::{Append, Commit, DynamoLog, EventLog, NewEvent, Sequence};
use serde_json::{Value, json};

use crate::rehearsal::text;
use crate::template::{Resource, SUBSCRIPTION, TABLE, Template, every, mappings_from, one_or_many};

/// The stream of a log that holds every kind of item, written, changed and removed.
async fn stream_records() -> Vec<Value> {
    let services = Services::start().unwrap();
    let log = DynamoLog::new(services.dynamodb(), "events");
    log.create_table().await.unwrap();
    log.initialize().await.unwrap();

    let placed = NewEvent::new("order:placed", r#"{"customerId":"c-1"}"#);
    log.append(Append::new("o-1", "order").event(placed))
        .await
        .unwrap();
    let second = Sequence::new(2);
    let without_payload = NewEvent::new("order:cancelled", "").at("o-1", second, "order");
    let with_snapshot = Commit::new("o-1", [without_payload]).with_snapshot(1, "{}");
    log.commit(&with_snapshot.into()).await.unwrap();
    assert_eq!(log.compact(&"o-1".into(), second).await.unwrap(), 2);
    let scanned = NewEvent::new("parcel:scanned", r#"{"place":"Zürich"}"#).with_version(2);
    log.append(Append::new("p é", "parcel").event(scanned))
        .await
        .unwrap();

    StreamPoller::new(&services, "events")
        .unwrap()
        .take_records()
        .unwrap()
}

/// Whether the record would pass if it were in the stack's own key space.
fn passes(mapping: Resource<'_>, record: &Value) -> bool {
    passes_under(
        mapping
            .template
            .parameter("EventsKeyPrefix")
            .as_str()
            .unwrap(),
        mapping,
        record,
    )
}

fn passes_under(prefix: &str, mapping: Resource<'_>, record: &Value) -> bool {
    let mut record = record.clone();
    if !prefix.is_empty() {
        let pk = &mut record["dynamodb"]["Keys"]["pk"]["S"];
        *pk = format!("SYSTEM#SPACE#{prefix}#{}", pk.as_str().unwrap()).into();
    }
    let filters = one_or_many(mapping.get("/FilterCriteria/Filters")).iter();
    filters
        .map(|filter| Pattern::parse(&text(mapping.template, &filter["Pattern"])).unwrap())
        .any(|pattern| pattern.matches(&record))
}

#[tokio::test]
async fn stream_filters_pass_every_event_and_nothing_else() {
    let records = stream_records().await;
    for change in ["MODIFY", "REMOVE"] {
        assert!(records.iter().any(|record| record["eventName"] == change));
    }

    for (mapping, _) in of_logs(&Template::all()) {
        let passed: Vec<_> = records
            .iter()
            .filter(|record| passes(mapping, record))
            .map(|record| &record["dynamodb"]["Keys"])
            .map(|keys| json!([keys["pk"]["S"], keys["sk"]["N"]]))
            .collect();
        assert_eq!(
            json!(passed),
            json!([["o-1", "1"], ["o-1", "2"], ["p é", "1"]]),
            "{mapping}"
        );
    }
}

#[test]
fn stream_filters_let_the_functions_report_a_broken_event_or_a_stream_without_images() {
    let insert = |pk: &str, image: Value| {
        let keys = json!({ "pk": { "S": pk }, "sk": { "N": "1" } });
        let mut record = json!({ "eventName": "INSERT", "dynamodb": { "Keys": keys } });
        if !image.is_null() {
            record["dynamodb"]["NewImage"] = image;
        }
        record
    };
    for (mapping, _) in of_logs(&Template::all()) {
        for only in ["type", "metadata"] {
            let broken = json!({ only: { "S": "{}" } });
            assert!(passes(mapping, &insert("o-1", broken)), "{mapping}");
        }
        assert!(passes(mapping, &insert("o-1", Value::Null)), "{mapping}");
        let outcome = json!({ "status": { "S": "accepted" }, "digest": { "S": "00" } });
        assert!(
            !passes(mapping, &insert("command-outcome#c", outcome)),
            "{mapping}"
        );
    }
}

#[test]
fn each_subscription_filter_passes_one_kind_of_event_by_its_real_attributes() {
    let events = [
        ("order", "order:placed"),
        ("payment", "payment:captured"),
        ("parcel", "parcel:scanned"),
    ]
    .map(|(entity_type, kind)| NewEvent::new(kind, "{}").at("id", Sequence::new(1), entity_type));

    let mut passed = Vec::new();
    for subscription in every(&Template::all(), SUBSCRIPTION) {
        let policy = subscription.get("/FilterPolicy");
        if policy.is_null() {
            continue;
        }
        assert!(
            subscription.get("/FilterPolicyScope").is_null(),
            "{subscription}"
        );
        let pattern = Pattern::parse(&policy.to_string()).unwrap();
        let attributes = events
            .iter()
            .map(|event| event.message_attributes().collect::<Value>());
        passed.extend(
            attributes
                .filter(|all| pattern.matches(all))
                .map(|all| all["eventType"].to_string()),
        );
    }
    passed.sort();
    assert_eq!(passed, [r#""parcel:scanned""#, r#""payment:captured""#]);
}

#[tokio::test]
async fn with_a_key_prefix_the_stream_filters_pass_no_other() {
    let stack = [Template::written()
        .with(&[("EventsKeyPrefix", "a")])
        .unwrap()];
    let mut records = stream_records().await;
    records.push(
        json!({"eventName": "INSERT", "dynamodb": {"Keys": {"pk": {"S": "o"}, "sk": {"N": "1"}}}}),
    );
    for (mapping, _) in mappings_from(&stack, TABLE) {
        let passed = ["a", "", "ab"].map(|prefix| {
            records
                .iter()
                .filter(|it| passes_under(prefix, mapping, it))
                .count()
        });
        assert_eq!(passed, [4, 0, 0]);
    }
}

fn of_logs(templates: &[Template]) -> Vec<(Resource<'_>, Resource<'_>)> {
    let mut mappings = mappings_from(templates, TABLE);
    mappings.retain(|(_, table)| table.name != "ViewsTable");
    mappings
}

#[test]
fn the_mirrors_filter_passes_every_change_of_a_row_and_nothing_else() {
    let stack = Template::written()
        .with(&crate::variants::MIRRORING)
        .unwrap();
    for change in ["INSERT", "MODIFY", "REMOVE"] {
        for sort in ["row", "outbox", "checkpoint"] {
            let keys = json!({"pk": {"S": "row#a#1#k"}, "sk": {"S": sort}});
            let record = json!({"eventName": change, "dynamodb": {"Keys": keys}});
            assert_eq!(
                passes(stack.resource("MirrorMapping"), &record),
                sort == "row"
            );
        }
    }
}
