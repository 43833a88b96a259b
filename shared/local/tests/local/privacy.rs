//! Errors end up in notes and logs, so they must not repeat what DynamoDB quotes from a request.

use std::error::Error;

use foldstream_local::{Fault, Services, When};
use foldstream_log::{DynamoLog, EventLog};
use foldstream_projection::ErrorKind::{self, Unavailable, Unstorable};
use foldstream_projection::store::{Action, DynamoViews, Item, Key, ViewStore, Write};

/// The message of every injected error, which stands for a quoted payload here.
const QUOTE: &str = "injected fault";

fn refusing(code: &'static str) -> Services {
    let services = Services::start().unwrap();
    services.inject(When::any().always(), Fault::Error(code));
    services
}

/// All that can be printed of an error and its causes.
fn printed(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(|it| format!("{it} {it:?}\n")).collect()
}

fn assert_withheld(error: &(dyn Error + 'static)) {
    assert!(error.to_string().contains("ValidationException"), "{error}");
    assert!(!printed(error).contains(QUOTE), "{}", printed(error));
}

#[tokio::test]
async fn the_view_store_withholds_validation_messages() {
    let services = refusing("ValidationException");
    let views = DynamoViews::new(services.dynamodb(), "views");
    let keys = [Key::new("pk", "a"), Key::new("pk", "b")];
    let write = |action| Write::new(keys[0].clone(), action);
    let put = || write(Action::Put(Item::new()));
    let results: [(_, ErrorKind); _] = [
        (views.get(&keys[..1]).await.map(drop), Unavailable),
        (views.get(&keys).await.map(drop), Unavailable),
        (views.get_together(&keys).await.map(drop), Unavailable),
        (views.delete(&keys).await, Unavailable),
        (views.write(put()).await.map(drop), Unstorable),
        (
            views.write(write(Action::Delete)).await.map(drop),
            Unstorable,
        ),
        (views.transact(vec![put()]).await.map(drop), Unstorable),
    ];
    for (result, kind) in results {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), kind);
        assert_withheld(&error);
    }
}

#[tokio::test]
async fn the_log_withholds_validation_messages() {
    let services = refusing("ValidationException");
    let log = DynamoLog::new(services.dynamodb(), "events");
    assert_withheld(&log.head(&"a".into()).await.unwrap_err());
}

#[tokio::test]
async fn other_messages_are_kept() {
    let services = refusing("AccessDeniedException");
    let views = DynamoViews::new(services.dynamodb(), "views");
    let error = views.get(&[Key::new("pk", "a")]).await.unwrap_err();
    assert!(error.to_string().contains(QUOTE), "{error}");
}
