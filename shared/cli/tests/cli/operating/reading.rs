//! `get`, `query` and `tail`.

use super::*;

#[tokio::test]
async fn get_prints_rows_with_all_their_digits() {
    let (stack, variables) = delivered().await;
    let digits = "12345678901234567890.123456789012345678";
    set(
        &stack,
        row("row#order-balance#1#order-1"),
        "dueCents",
        number(digits),
    )
    .await;
    let row = format!(r#"{{"dueCents":{digits},"orderId":"order-1","paidCents":6600}}"#);
    assert_eq!(
        cli(&variables, "get order-balance order-1").ok(),
        format!("order-1  {row}\n")
    );
    assert!(
        cli(&variables, "get order-balance order-1 --json")
            .ok()
            .contains(&row)
    );

    let removed = cli(&variables, "get open-orders order-1 order-2 --json");
    assert!(removed.err.contains(r#"no row "order-1""#));
    assert_eq!(failing_json(removed)[0]["row"]["skus"][0], "mug");
}

#[tokio::test]
async fn query_reads_an_index_in_ranges_and_pages() {
    let (mut stack, variables) = undelivered().await;
    append(&variables, ["a1", "a2", "b1"].map(placed));
    stack.run_until_quiet().await.unwrap();
    let query = |more: &str| {
        cli(
            &variables,
            &format!("query open-orders by-customer c --json{more}"),
        )
    };
    let keys = |more: &str| columns(&query(more).json_lines(), &["key"]);
    assert_eq!(keys(""), ["a1", "a2", "b1"]);
    assert_eq!(keys(" --prefix a --descending"), ["a2", "a1"]);
    assert_eq!(keys(" --between a2 c"), ["a2", "b1"]);
    let page = query(" --limit 2");
    assert_eq!(
        keys(&format!(
            " --after {}",
            page.err.trim().rsplit(' ').next().unwrap()
        )),
        ["b1"]
    );
    assert_eq!(page.json_lines().len(), 2);
    cli(&variables, "query open-orders by-sku mug").fails_with("by-customer");
}

#[tokio::test]
async fn tail_prints_what_comes_from_the_log_or_the_topic() {
    let (mut stack, variables) = delivered().await;
    let queues = async |stack: &Stack| {
        stack
            .services()
            .sqs()
            .list_queues()
            .send()
            .await
            .unwrap()
            .queue_urls
    };
    let before = queues(&stack).await;
    stack.services().record();
    let tails = [
        "order-2 --last 1",
        "--type order:item-added",
        "--topic --type order:item-added",
    ]
    .map(|what| {
        let mut child = spawn(&variables, &format!("tail {what} --count 2 --json"));
        let note = first_note(&mut child);
        assert!(note.starts_with("Waiting"), "{note}");
        child
    });
    let requests = stack.services().recorded();
    let creation = requests
        .iter()
        .find(|it| it.operation == "CreateQueue")
        .unwrap();
    assert!(
        creation.body["Attributes"]["Policy"]
            .as_str()
            .unwrap()
            .contains(&variables["EVENTS_TOPIC_ARN"])
    );
    append(&variables, [placed("new"), added("new"), added("order-2")]);
    stack.run_until_quiet().await.unwrap();
    let [named, all, topic] = tails.map(|child| {
        let mut events = columns(&Ran::of(child).json_lines(), &["entityId", "sequence"]);
        events.sort();
        events
    });
    assert_eq!(named, ["order-2 2", "order-2 3"]);
    assert_eq!(all, ["new 2", "order-2 3"]);
    assert_eq!(topic, all);
    assert_eq!(queues(&stack).await, before);
}
