//! Streams that are closed for good.

use foldstream_log::ErrorKind::{Duplicate, FenceConflict, InvalidCommit, Sealed};
use foldstream_log::{
    Append, CommandError, Commit, Event, Once, Read, Repository, Segment, StreamInfo,
};

use crate::sample::*;
use crate::store::Store;

on_every_back_end!(
    a_sealed_stream_takes_no_more_events,
    a_sealed_stream_can_be_read_fenced_and_compacted,
    a_repeat_of_the_sealing_command_is_a_duplicate,
    only_a_seal_says_that_it_is_one,
    an_aggregate_seals_its_stream_when_it_closes,
);

async fn a_sealed_stream_takes_no_more_events(store: &Store) {
    let log = store.open().await;
    let sealed = log.append(append("a", 1).event(deposit(2)).seal()).await;
    assert_eq!(sealed.unwrap().sequence, at(2));

    assert!(!refused(log.append(append("a", 3)).await, Sealed).is_retryable());
    for first in [1, 2, 3, 9] {
        let late = write("0", 1..=1).commit(commit("a", first..=first));
        refused(store.open().await.commit(&late).await, Sealed);
    }
    let events = log.read_all(Read::new("a")).await.unwrap();
    assert_eq!(
        events.iter().map(Event::seals_stream).collect::<Vec<_>>(),
        [false, true]
    );
    assert!(
        events[1]
            .to_envelope("s")
            .contains(r#""extensions":{"foldstream.sealed":"true"}"#)
    );
    assert!(stored(&*log, "0").await.is_empty());
}

async fn a_sealed_stream_can_be_read_fenced_and_compacted(store: &Store) {
    let (id, open) = ("a".into(), async || store.open().await);
    open()
        .await
        .commit(&commit("a", 1..=3).seal().into())
        .await
        .unwrap();

    let fenced = |head| write("b", 1..=1).fence(fence("a", head));
    refused(open().await.commit(&fenced(2)).await, FenceConflict);
    open().await.commit(&fenced(3)).await.unwrap();
    assert_eq!(
        drift(open().await.write_snapshot(&snapshot("a", 1, 4)).await),
        (Some(3), 4)
    );
    assert!(
        open()
            .await
            .write_snapshot(&snapshot("a", 1, 3))
            .await
            .unwrap()
    );
    assert_eq!(open().await.compact(&id, at(3)).await.unwrap(), 3);

    assert_eq!(open().await.head(&id).await.unwrap(), at(3));
    let listed = open()
        .await
        .list_streams(Segment::ALL, None, 10)
        .await
        .unwrap();
    assert!(
        listed
            .streams
            .contains(&StreamInfo::new("a", ACCOUNT, at(3)))
    );
    refused(open().await.append(append("a", 1)).await, Sealed);
}

async fn a_repeat_of_the_sealing_command_is_a_duplicate(store: &Store) {
    let log = store.open().await;
    let close = |command| append("a", 1).seal().once(Once::new(command));
    log.append(close("c1")).await.unwrap();
    refused(log.append(close("c1")).await, Duplicate);
    refused(log.append(close("c2")).await, Sealed);
    log.append(Append::new("a", ACCOUNT).once(Once::new("idle")))
        .await
        .unwrap();
}

async fn only_a_seal_says_that_it_is_one(store: &Store) {
    let log = store.open().await;
    refused(
        log.append(Append::new("a", ACCOUNT).seal()).await,
        InvalidCommit,
    );
    log.append(append("a", 1).seal()).await.unwrap();
    let cause = log
        .read_all(Read::new("a"))
        .await
        .unwrap()
        .remove(0)
        .metadata;

    log.append(append("b", 1).metadata(cause.clone()))
        .await
        .unwrap();
    log.append(append("b", 2)).await.unwrap();
    let mut forged = events("c", 1..=1);
    forged[0].metadata = cause;
    refused(
        log.commit(&Commit::new("c", forged).into()).await,
        InvalidCommit,
    );
}

async fn an_aggregate_seals_its_stream_when_it_closes(store: &Store) {
    let accounts = Repository::<Account>::new(store.open().await);
    accounts
        .execute("a", &Command::Deposit(vec![1]))
        .await
        .unwrap();
    accounts
        .execute("a", &Command::Note("closed".into()))
        .await
        .unwrap();
    let late = accounts.execute("a", &Command::Deposit(vec![1])).await;
    assert!(matches!(late, Err(CommandError::Log(error)) if error.kind() == Sealed));
    assert_eq!(accounts.load("a").await.unwrap().head, at(2));
}
