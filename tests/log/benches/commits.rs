//! Commits a second on the embedded DynamoDB, when it holds each transaction's items as AWS does.

use std::time::{Duration, Instant};

use foldstream_local::Services;
use foldstream_log::{Append, DynamoLog, EventLog, NewEvent, Sequence};
use futures::future::join_all;

const HOLD: Duration = Duration::from_millis(50);
const RUN: Duration = Duration::from_secs(8);

/// Commits a second, and transactions sent for each commit. Each writer has a stream of its own.
async fn measure(exclusive: bool, writers: usize) -> (f64, f64) {
    let services = Services::start().expect("the services start");
    let log = DynamoLog::new(services.dynamodb(), "events");
    log.create_table().await.expect("the table is created");
    log.initialize().await.expect("the log is initialized");
    let log = if exclusive {
        log.with_exclusive_table()
    } else {
        log
    };
    services.hold_transaction_items(HOLD);
    let began = Instant::now();
    let write = async |writer: usize| {
        let (id, mut head) = (format!("account-{writer}"), Sequence::ZERO);
        while began.elapsed() < RUN {
            let append =
                Append::new(id.as_str(), "account").event(NewEvent::new("account:deposited", "{}"));
            let commit = append
                .to_commit(head, &log.stamp())
                .expect("the event is valid");
            match log.commit(&commit.into()).await {
                Ok(_) => head = head.next(),
                Err(error) => assert!(error.is_retryable(), "{error}"),
            }
        }
        assert_eq!(log.head(&id.into()).await.expect("the head is read"), head);
        head.get()
    };
    let commits = join_all((0..writers).map(write)).await.iter().sum::<i64>() as f64;
    let sent = services.counts().operation("TransactWriteItems") as f64;
    (commits / began.elapsed().as_secs_f64(), sent / commits)
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|it| it == "--bench") {
        return;
    }
    println!(
        "| Writers | Shared, commits/s | Sends for each | Exclusive, commits/s | Sends for each | Exclusive / shared |"
    );
    println!("| --: | --: | --: | --: | --: | --: |");
    for writers in [1, 2, 64] {
        let ((shared, resent), (exclusive, sent)) =
            (measure(false, writers).await, measure(true, writers).await);
        println!(
            "| {writers} | {shared:.1} | {resent:.1} | {exclusive:.1} | {sent:.1} | {:.1} |",
            exclusive / shared
        );
    }
}
