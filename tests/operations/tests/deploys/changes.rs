//! Mistakes, and what the commands say to them.

use aws_sdk_dynamodb::types::AttributeValue;
use serde_json::json;

use super::*;

/// `first` is deployed, and has caused three effects.
async fn running() -> Site {
    let mut site = Site::start("first", CUT_OVER - SignedDuration::from_hours(1)).await;
    for order in ["a", "a", "b"] {
        site.add(order, "mug").await;
    }
    site.deliver().await;
    site
}

#[tokio::test]
async fn plan_refuses_a_raised_version_and_counts_what_it_would_repeat() {
    let mut site = running().await;
    assert_eq!(
        site.run("plan"),
        [json!({"kind": "summary", "deployed": true, "refused": 0, "backfills": []})]
    );
    site.release = "raised";
    site.stack.services().reset_counts();
    let (code, lines, error) = finish(site.spawn("plan"));
    assert_eq!(
        (code, &lines[0]["verdict"]),
        (1, &json!("refused")),
        "{error}"
    );
    assert!(
        lines[0]["remedies"][0]
            .as_str()
            .unwrap()
            .contains("EffectWindow::since(")
    );
    assert_eq!(
        lines.last().unwrap()["backfills"],
        json!([{"projection": "open-orders@2", "effects": 3}])
    );
    site.refuses("setup", "they would go again");
    site.refuses("backfill open-orders", "would be refused");
    let counts = site.stack.services().counts();
    assert_eq!(
        ["PutItem", "UpdateItem", "TransactWriteItems"].map(|it| counts.operation(it)),
        [0; 3]
    );
    site.release = "first";
    site.assert_each_effect_arrived_once().await;
}

#[tokio::test]
async fn status_and_doctor_show_an_index_until_it_is_full() {
    let mut site = running().await;
    site.release = "indexed";
    assert_eq!(site.run("plan")[0]["verdict"], "needs a backfill");
    assert_eq!(
        site.run("setup")[0]["needsBackfill"],
        json!(["open-orders@1"])
    );
    let shown = |site: &Site| {
        let (status, checks) = (site.run("status").remove(0), site.run("doctor"));
        let version = checks.iter().find(|it| it["check"] == "version").unwrap();
        json!([status["state"], status["catalog"], version["verdict"]])
    };
    let catalog = |unfilled: &[&str]| json!({"state": "live", "windows": ["all events"], "unfilled": unfilled});
    assert_eq!(
        shown(&site),
        json!([
            "behind",
            catalog(&["the index \"by-total\" is not yet full"]),
            "warning"
        ])
    );
    site.refuses("verify open-orders", "does not agree");
    site.run("backfill open-orders");
    assert_eq!(shown(&site), json!(["ok", catalog(&[]), "ok"]));
    assert_eq!(site.run("query open-orders by-total all").len(), 2);
    site.assert_each_effect_arrived_once().await;

    site.release = "first";
    site.refuses("rebuild open-orders a --yes", "out of date");
}

#[tokio::test]
async fn another_applications_program_is_refused_by_every_command_that_changes_anything() {
    let mut site = poisoned().await;
    site.release = "bank";
    for line in [
        "drop open-orders@2 --yes",
        "parked skip --all --yes",
        "parked retry --all --yes",
        "backfill balances",
        "rebuild balances a --yes",
        "republish --to topic --yes",
        "rewind --all --yes",
    ] {
        site.refuses(line, "another application's");
    }
    site.refuses("setup", "none of that application's projections");
    assert_eq!(
        (
            site.stack.parked().await.unwrap().len(),
            site.stack.rows().await.unwrap().len()
        ),
        (2, 3)
    );
}

#[tokio::test]
async fn a_restored_log_fails_status_and_doctor_until_it_is_accepted() {
    let mut site = running().await;
    let dynamodb = site.stack.services().dynamodb();
    let key = |sequence: &str| {
        [
            ("pk".to_owned(), AttributeValue::S("a".into())),
            ("sk".to_owned(), AttributeValue::N(sequence.into())),
        ]
        .into()
    };
    dynamodb
        .delete_item()
        .table_name("events")
        .set_key(Some(key("3")))
        .send()
        .await
        .unwrap();
    let head = dynamodb
        .update_item()
        .table_name("events")
        .set_key(Some(key("-1")))
        .update_expression("SET #head = :head")
        .expression_attribute_names("#head", "head");
    head.expression_attribute_values(":head", AttributeValue::N("2".into()))
        .send()
        .await
        .unwrap();
    let objects = |site: &Site| {
        site.refuses("status --check", "stuck: open-orders@1");
        site.refuses("doctor", "found 1 problem");
    };
    objects(&site);

    site.now += SignedDuration::from_mins(10);
    site.add("a", "teapot").await;
    site.deliver().await;
    assert!(
        site.run("parked list")[0]["reason"]
            .as_str()
            .unwrap()
            .contains("run `rewind`")
    );
    site.refuses("rewind a", "Add --yes");
    assert_eq!(site.run("rewind --all --dry-run")[0]["kept"], 2);
    objects(&site);

    assert_eq!(site.run("rewind a --yes")[0]["lost"], 3);
    assert_eq!(
        site.run("get open-orders a")[0]["row"]["skus"],
        json!(["mug", "teapot"])
    );
    for line in ["status --check", "doctor", "verify open-orders"] {
        site.run(line);
    }
    site.assert_each_effect_arrived_once().await;
}
