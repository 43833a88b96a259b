//! What markers, seals, extra writes and metering store and cost.

use std::time::Duration;

use aws_sdk_dynamodb::types::{AttributeValue, Put, TransactWriteItem};
use foldstream_local::Fault;
use foldstream_log::ErrorKind::{Duplicate, InvalidArgument, Sealed};
use foldstream_log::{Append, EventLog, Extra, Once, Read, Repository};
use serde_json::json;

use super::{COLLIDED, FAILED, NONE, cancel, transactions};
use crate::sample::*;
use crate::store::{Dynamo, TABLE, item_json};

const MARKERS: &str =
    "SYSTEM#COMMANDS#ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb";
const C1: i64 = -3_389_466_925_395_629_861;

#[tokio::test]
async fn markers_and_sealed_heads_are_frozen() {
    let (dynamo, log) = Dynamo::initialized().await;
    let log = log.with_clock(|| jiff::Timestamp::constant(1000, 1_000_000));
    let once = Once::new("c1").expiring_after(Duration::from_secs(60));
    log.commit(&commit("a", 1..=2).once(once).seal().into())
        .await
        .unwrap();

    let expected = json!({
        "pk": {"S": MARKERS}, "sk": {"N": C1.to_string()}, "entityId": {"S": "a"},
        "commandId": {"S": "c1"}, "sequence": {"N": "2"}, "ttl": {"N": "1061"},
    });
    assert_eq!(item_json(dynamo.get(MARKERS, C1).await.unwrap()), expected);
    let head = json!({"pk": {"S": "a"}, "sk": {"N": "-1"}, "head": {"N": "-2"}});
    assert_eq!(item_json(dynamo.get("a", -1).await.unwrap()), head);
    assert_eq!(log.manifest().await.unwrap().version, 1);
}

#[tokio::test]
async fn another_command_with_the_same_hash_is_no_duplicate() {
    let (dynamo, log) = Dynamo::initialized().await;
    dynamo
        .put(MARKERS, C1, json!({"commandId": "other", "sequence": 1}))
        .await;
    refused(
        log.append(append("a", 1).once(Once::new("c1"))).await,
        InvalidArgument,
    );
}

#[tokio::test]
async fn a_command_whose_reply_is_lost_is_not_its_own_duplicate() {
    let (dynamo, log) = Dynamo::initialized().await;
    let commands = [
        append("a", 1).once(Once::new("c1")),
        Append::new("a", ACCOUNT).once(Once::new("c2")),
    ];
    for command in commands {
        let lost = dynamo.services.inject(transactions(), Fault::LoseReply);
        log.append(command.clone()).await.unwrap();
        assert_eq!(lost.hits(), 1);
        refused(log.append(command).await, Duplicate);
    }
}

#[tokio::test]
async fn a_marker_that_expires_during_the_commit_lets_the_command_through() {
    let (dynamo, log) = Dynamo::initialized().await;
    let marked = cancel(&dynamo, &[NONE, NONE, NONE, NONE, FAILED]);
    log.append(append("a", 1).once(Once::new("c1")))
        .await
        .unwrap();
    assert_eq!((marked.hits(), stored(&log, "a").await), (1, vec![1]));
}

#[tokio::test]
async fn a_seal_costs_no_request_and_nor_does_its_refusal() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.append(append("a", 1)).await.unwrap();
    dynamo.services.reset_counts();
    log.append(append("a", 2).seal()).await.unwrap();
    assert_eq!(dynamo.services.counts().total(), 2);

    dynamo.services.reset_counts();
    refused(dynamo.open().append(append("a", 3)).await, Sealed);
    assert_eq!(dynamo.services.counts().total(), 1);
}

#[tokio::test]
async fn a_stream_that_has_not_moved_costs_no_look_for_a_pointer() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&commit("a", 1..=5).with_snapshot(1, r#"{"cents":1}"#).into())
        .await
        .unwrap();
    let (a, new) = (Read::new("a"), Read::new("new"));
    let reads = [
        a.clone(),
        a.clone().after(at(2)),
        a.clone().after(at(5)),
        a.clone().after(at(1)).through(at(3)),
        a.clone().latest(2),
        a.latest(9),
        new.clone(),
        new.latest(1),
    ];
    for read in reads {
        dynamo.services.reset_counts();
        log.read_all(read.clone()).await.unwrap();
        assert_eq!(dynamo.services.counts().total(), 1, "{read:?}");
    }
    let accounts = Repository::<Account>::new(std::sync::Arc::new(log));
    for id in ["a", "new"] {
        dynamo.services.reset_counts();
        accounts
            .execute(id, &Command::Deposit(vec![1]))
            .await
            .unwrap();
        assert_eq!(dynamo.services.counts().total(), 3);
    }
}

#[tokio::test]
async fn a_collision_that_moved_nothing_does_not_fail_an_append_at_a_known_head() {
    let (dynamo, log) = Dynamo::initialized().await;
    let collision = cancel(&dynamo, &[NONE, NONE, COLLIDED]);
    log.append(append("a", 1).after(at(0))).await.unwrap();
    assert_eq!(collision.hits(), 1);
}

#[tokio::test]
async fn an_extra_write_cannot_pass_for_part_of_a_stream() {
    let (_dynamo, log) = Dynamo::initialized().await;
    let put = (Put::builder().table_name(TABLE))
        .item("pk", AttributeValue::S("b".into()))
        .item("sk", AttributeValue::N("1".into()));
    let event = TransactWriteItem::builder().put(put.build().unwrap());
    for action in [event, TransactWriteItem::builder()] {
        let extra = Extra::dynamodb(action.build());
        refused(
            log.append(append("a", 1).extra(extra)).await,
            InvalidArgument,
        );
    }
}

#[tokio::test]
async fn capacity_is_reported_for_each_operation_on_request() {
    let (dynamo, log) = Dynamo::initialized().await;
    dynamo.services.record();
    log.append(append("a", 1)).await.unwrap();
    let requests = dynamo.services.recorded();
    assert!(
        requests
            .iter()
            .all(|it| it.body.get("ReturnConsumedCapacity").is_none())
    );

    let (metered, meter) = log.metered();
    metered.append(append("a", 2)).await.unwrap();
    let small = meter.take();
    assert_eq!((small.requests, small.read_units), (2, 1.0));
    // The head and the event, at 2 units each, and whatever the two checks cost.
    assert!(small.write_units >= 4.0, "{small:?}");

    metered.commit(&write("a", 3..=5)).await.unwrap();
    assert_eq!(meter.take().write_units, small.write_units + 4.0);
    stored(&metered, "a").await;
    let read = meter.take();
    assert_eq!(
        (read.requests, read.read_units, read.write_units),
        (1, 1.0, 0.0)
    );
}
