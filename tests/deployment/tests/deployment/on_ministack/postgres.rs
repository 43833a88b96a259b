//! A stack whose log is in PostgreSQL, and whose rows are mirrored there.

use aws_sdk_lambda::types::InvocationType;
use foldstream_log::sql::column;
use foldstream_log::{Append, EventLog, NewEvent, PostgresLog, PostgresOptions};

use super::aws::{Aws, eventually};
use super::stack::{BUILT_TEMPLATE, Stack};

#[tokio::test]
#[ignore = "needs sam, ministack and PostgreSQL: run scripts/test build deploy"]
async fn a_commit_in_postgres_becomes_an_envelope_an_effect_and_a_row_in_sql() {
    let (aws, url) = (
        Aws::connect(),
        std::env::var("FOLDSTREAM_TEST_DATABASE_URL").unwrap(),
    );
    let database = PostgresOptions::new(&url).open().await.unwrap();
    for sql in [
        "CREATE ROLE with_password",
        "CREATE ROLE shop LOGIN PASSWORD 'hunter2' IN ROLE with_password",
        "GRANT CREATE ON SCHEMA public TO shop",
    ] {
        database.query(sql, &[]).await.unwrap();
    }
    let secret = aws
        .secrets
        .create_secret()
        .name("database")
        .secret_string("hunter2");
    let (secret, theirs) = (
        secret.send().await.unwrap().arn.unwrap(),
        url.replace("//postgres@", "//shop@"),
    );
    let parameters = ["Events", "Mirror"]
        .map(|it| format!("{it}DatabaseUrl={theirs} {it}DatabaseSecret={secret}"));
    let parameters = format!(
        "{} LiveFrom=2020-01-01T00:00:00Z PublishInOrder=false",
        parameters.join(" ")
    );
    let stack = Stack::deploy(&aws, "postgres", BUILT_TEMPLATE, &parameters).await;
    let tap = aws.tap(stack.output("EventsTopicArn"), "relayed").await;

    let events = [
        NewEvent::new("order:placed", r#"{"customerId":"c"}"#),
        NewEvent::new(
            "order:item-added",
            r#"{"sku":"tea","quantity":2,"unitCents":450}"#,
        ),
    ];
    let log = PostgresLog::connect(&url).await.unwrap();
    log.append(Append::new("o-1", "order").events(events))
        .await
        .unwrap();
    // The schedule would take up to a minute.
    let relay = aws
        .lambda
        .invoke()
        .function_name(aws.physical_id("postgres", "RelayFunction").await);
    relay
        .invocation_type(InvocationType::Event)
        .payload(b"{}".to_vec().into())
        .send()
        .await
        .unwrap();

    aws.take(&tap, r#""entityId":"o-1""#, 2).await;
    aws.take(stack.output("EffectsQueueUrl"), "reserve-stock", 1)
        .await;
    let report = "SELECT data->>'totalCents' FROM open_orders_v1 UNION ALL SELECT data->>'unitsSold' FROM product_sales_v1";
    eventually("the mirrored rows", ["900", "2"], async || {
        let rows = database.query(report, &[]).await.unwrap();
        Vec::from_iter(rows.iter().map(|it| column::<String>(it, 0).unwrap()))
    })
    .await;
}
