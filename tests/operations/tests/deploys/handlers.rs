//! Which stack a handler works on, when a command runs it.

use aws_sdk_dynamodb::types::AttributeValue;
use foldstream_log::{DynamoLog, EventLog, Sequence};

use super::*;

/// The stack `shop` has an order with an item that is not folded yet, and the shell names another stack.
async fn with_a_shell_for_staging(release: &'static str) -> Site {
    let mut site = Site::start(release, Timestamp::now()).await;
    site.add("a", "mug").await;
    let staging = DynamoLog::new(site.stack.services().dynamodb(), "staging");
    staging.create_table().await.unwrap();
    staging.initialize().await.unwrap();
    let outputs = [
        ("EventsTableName", "events"),
        ("ViewsTableName", "views"),
        ("Warehouse", "production"),
    ];
    aws::cloudformation(&mut site.variables, &outputs);
    site.variables
        .extend(["EVENTS_TABLE", "WAREHOUSE"].map(|it| (it.into(), "staging".into())));
    site
}

#[tokio::test]
async fn a_handler_with_surroundings_gets_the_named_stacks_log_and_settings() {
    let site = with_a_shell_for_staging("surrounded-handler").await;
    site.run("backfill open-orders --stack shop");
    assert_eq!(
        site.stack.log().head(&"production".into()).await.unwrap(),
        Sequence::new(1)
    );
    let scan = site
        .stack
        .services()
        .dynamodb()
        .scan()
        .table_name("staging")
        .send()
        .await
        .unwrap();
    let is_manifest = |it: &AttributeValue| it.as_s().unwrap().starts_with("SYSTEM#");
    assert!(scan.items().iter().all(|it| is_manifest(&it["pk"])));
}

#[tokio::test]
async fn a_plain_handler_is_left_to_the_stacks_own_function() {
    let site = with_a_shell_for_staging("plain-handler").await;
    let (code, _, error) = finish(site.spawn("backfill open-orders --stack shop"));
    assert!(code == 0 && !error.contains("the handler sees"), "{error}");
    let counts = site.stack.engine().sweep(deadline()).await.counts;
    assert_eq!((counts.effects_sent, counts.effects_failed), (1, 0));
}

#[tokio::test]
async fn the_embedded_stack_gives_its_own_log_and_the_local_settings() {
    let mut site = Site::start("surrounded-handler", Timestamp::now()).await;
    site.add("a", "mug").await;
    site.stack.run_until_quiet().await.unwrap();
    assert_eq!(
        site.stack.log().head(&"embedded".into()).await.unwrap(),
        Sequence::new(1)
    );
    assert_eq!(site.stack.handled()[0].event_id, site.causes[0]);
}
