//! The stream index, over each back end's log. With DynamoDB its rows are in DynamoDB too.

use std::sync::Arc;
use std::time::Duration;

use foldstream_log::{Commit, Event, Metadata};
use foldstream_projection::store::{DynamoViews, MemoryViews, ViewStore};
use foldstream_projection::{Application, Engine, Feed, IndexReader, Lookup, StreamIndex};

use crate::sample::*;
use crate::store::Store;

on_every_back_end!(events_are_found_by_key_in_order_and_in_pages);

/// Every page of a lookup, as event ids.
async fn find(reader: &IndexReader, lookup: Lookup) -> Vec<String> {
    let (mut ids, mut cursor) = (Vec::new(), None);
    loop {
        let page = reader
            .positions(lookup.clone().limit(3).after(cursor))
            .await
            .unwrap();
        assert!(page.items.len() <= 3);
        ids.extend(page.items.iter().map(ToString::to_string));
        cursor = page.cursor;
        if cursor.is_none() {
            return ids;
        }
    }
}

async fn events_are_found_by_key_in_order_and_in_pages(store: &Store) {
    let log = store.open().await;
    let views: Arc<dyn ViewStore> = match store {
        Store::Dynamo(dynamo) => {
            let views = DynamoViews::new(dynamo.services.dynamodb(), "views");
            views.create_table().await.unwrap();
            Arc::new(views)
        }
        _ => Arc::new(MemoryViews::new()),
    };
    // The last events of `a` come from a writer whose clock is behind.
    let long_id = "#".repeat(2048);
    let mut delivered = Vec::new();
    for (id, sequences, second) in [
        ("a", 1..=10, 30),
        ("a", 11..=12, 9),
        ("a#1", 1..=4, 20),
        (&long_id, 1..=1, 0),
    ] {
        let mut events = events(id, sequences);
        let stamp = Metadata::stamped(jiff::Timestamp::constant(second, 0), format!("at {second}"));
        events
            .iter_mut()
            .for_each(|event| event.metadata = stamp.clone());
        delivered.extend(events.last().cloned());
        log.commit(&Commit::new(id, events).into()).await.unwrap();
    }

    let by_amount =
        StreamIndex::new("by-amount", 1).source(|event: &AccountEvent, _: &Event| match event {
            AccountEvent::Deposited { cents: 1 } => vec![String::new(), "k".repeat(5000)],
            AccountEvent::Deposited { cents } if cents % 2 == 0 => {
                vec!["even".into(), "even".into()]
            }
            _ => Vec::new(),
        });
    let by_commit = StreamIndex::new("by-commit", 1)
        .raw_source(ACCOUNT, |event| [event.metadata.commit_id.clone()]);
    let application = Application::new()
        .projector(by_amount.projection())
        .projector(by_commit.projection());
    let engine = Engine::builder(application, log.clone(), views.clone())
        .build()
        .unwrap();
    for _ in 0..2 {
        let deadline = tokio::time::Instant::now() + Duration::from_secs(60);
        let report = engine
            .project(Feed::Projector, delivered.clone(), deadline)
            .await;
        assert!(
            report.unfinished.is_empty() && report.parked.is_empty(),
            "{report:?}"
        );
    }

    let reader = by_amount.reader(views.clone());
    let in_a = ["a:2", "a:4", "a:6", "a:8", "a:10", "a:12"];
    assert_eq!(find(&reader, Lookup::in_stream("a", "even")).await, in_a);
    let mut everywhere = [&["a:12", "a#1:2", "a#1:4"], &in_a[..5]].concat();
    assert_eq!(find(&reader, Lookup::new("even")).await, everywhere);
    everywhere.reverse();
    assert_eq!(
        find(&reader, Lookup::new("even").descending()).await,
        everywhere
    );
    for key in ["", &"k".repeat(5000)] {
        assert_eq!(
            find(&reader, Lookup::new(key)).await,
            [&format!("{long_id}:1"), "a#1:1", "a:1"]
        );
    }
    assert!(find(&reader, Lookup::new("odd")).await.is_empty());

    let reader = by_commit.reader(views.clone());
    let found = reader.events(Lookup::new("at 9"), &*log).await.unwrap();
    assert_eq!(numbers(&found.items), [11, 12]);
    store.remove_event("a", 11).await;
    let error = reader.events(Lookup::new("at 9"), &*log).await.unwrap_err();
    assert!(error.to_string().contains("no longer has"), "{error}");

    if let Store::Dynamo(dynamo) = store {
        let text = |text: &str| aws_sdk_dynamodb::types::AttributeValue::S(text.into());
        let get = dynamo
            .services
            .dynamodb()
            .get_item()
            .table_name("views")
            .key("sk", text("row"));
        let row = get
            .key("pk", text("row#by-amount#1#even%23a%2312"))
            .send()
            .await;
        let row = row.unwrap().item.unwrap();
        for (name, frozen) in [
            ("_index1pk", "by-amount#1#all#even"),
            ("_index1sk", "#000000000009#a#0000000000000000012"),
            ("_index2pk", "by-amount#1#stream#even%23a"),
            ("_index2sk", "#0000000000000000012"),
            ("entityId", "a"),
        ] {
            assert_eq!(row[name], text(frozen));
        }
    }
}
