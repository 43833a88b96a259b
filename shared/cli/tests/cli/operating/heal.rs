//! Files from the bucket of failed batches.

use foldstream_local::StreamPoller;
use serde_json::json;

use super::*;

fn failed_batch(function: &str, records: &[Value]) -> Value {
    json!({
        "requestContext": {
            "requestId": "r-1", "condition": "RecordAgeExceeded", "approximateInvokeCount": 9,
            "functionArn": format!("arn:aws:lambda:us-east-1:000000000000:function:publisher-shop-{function}Function-x"),
        },
        "responseContext": null, "version": "1.0", "timestamp": "2030-01-31T09:00:00.000Z",
        "DDBStreamBatchInfo": {"shardId": "shard-1", "batchSize": records.len()},
        "payload": json!({"Records": records}).to_string(),
    })
}

#[tokio::test]
async fn a_failed_batch_can_be_invoked_and_its_streams_healed() {
    let (stack, variables) = undelivered().await;
    let mut records = StreamPoller::new(stack.services(), "events")
        .unwrap()
        .take_records()
        .unwrap();
    records.retain(|it| it["dynamodb"]["Keys"]["pk"]["S"] == "order-2");
    let with = |line: &str, file: &Value| {
        run(
            &variables,
            &Vec::from_iter(line.split(' ')),
            file.to_string(),
        )
    };
    let [projectors, publishers] = ["Projector", "Publisher"].map(|it| failed_batch(it, &records));
    with("heal - --yes", &failed_batch("Mirror", &[])).fails_with("run `mirror --load`");
    assert!(
        with("invoke projector -", &projectors)
            .ok()
            .contains("reserve-stock")
    );

    let before = writes(&stack);
    with("heal -", &publishers).fails_with("Add --yes");
    assert!(
        with("heal - --dry-run", &publishers)
            .ok()
            .starts_with("Would heal 1 stream")
    );
    assert_eq!(writes(&stack), before);

    let sent = || {
        [
            stack.effects().len(),
            stack.ordered_envelopes().len(),
            stack.envelopes().len(),
        ]
    };
    with("heal - --yes", &projectors).ok();
    assert_eq!((sent(), stack.rows().await.unwrap().len()), ([1, 2, 0], 3));
    with("heal - --yes", &publishers).ok();
    assert_eq!(sent(), [1, 2, 2]);
}

#[tokio::test]
async fn what_cannot_be_healed_is_said() {
    let (_stack, variables) = undelivered().await;
    let heal = |file: Value| run(&variables, &["heal", "-", "--yes"], file.to_string());
    heal(json!({"Records": []})).fails_with("not a file from the bucket");
    let mut positions_only = failed_batch("Projector", &[]);
    positions_only["payload"].take();
    heal(positions_only).fails_with("does not hold it");
    heal(failed_batch("Projector", &[json!({"dynamodb": {}})])).fails_with("record 1: ");
    let unstored = run(&variables, &["event", "projector", "-"], placed("unknown")).ok();
    let unstored = unstored.parse::<Value>().unwrap()["Records"][0].take();
    heal(failed_batch("Publisher", std::slice::from_ref(&unstored)))
        .fails_with("so only the file has it");
    let mut anothers = unstored;
    anothers["dynamodb"]["Keys"]["pk"]["S"] = "SYSTEM#SPACE#another#unknown".into();
    assert!(
        heal(failed_batch("Publisher", &[anothers]))
            .ok()
            .starts_with("Healed 0 streams")
    );
}
