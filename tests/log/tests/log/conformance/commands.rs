//! Idempotent commands.

use std::time::Duration;

use foldstream_log::ErrorKind::{
    CommandMismatch, Conflict, Duplicate, InvalidArgument, InvalidCommit,
};
use foldstream_log::{
    Append, CommandError, Commit, Details, Error, MAX_COMMAND_ID_BYTES, Metadata, Once, Read,
    Repository, Segment,
};
use futures::future::join_all;

use crate::sample::{Command::Deposit, *};
use crate::store::Store;

on_every_back_end!(
    a_repeat_is_a_duplicate_in_its_own_stream_only,
    a_duplicate_outranks_a_conflict,
    a_command_without_events_leaves_a_marker,
    racing_repeats_take_effect_once,
    an_expired_marker_is_forgotten,
    a_repeat_is_a_duplicate_even_where_it_would_be_rejected,
    a_marker_counts_in_the_budget_and_its_id_is_checked,
    the_same_id_with_other_content_is_an_error_and_no_duplicate,
    a_fingerprint_expires_with_its_marker,
);

fn once(id: &str, command: &str) -> Append {
    append(id, 1).once(Once::new(command))
}

/// The head that the first sending left.
#[track_caller]
fn duplicate<T: std::fmt::Debug>(result: Result<T, Error>) -> i64 {
    let error = refused(result, Duplicate);
    assert!(!error.is_retryable() && !error.is_conflict());
    match error.details() {
        Some(Details::Duplicate { head, .. }) => head.get(),
        _ => panic!("{error:?}"),
    }
}

async fn a_repeat_is_a_duplicate_in_its_own_stream_only(store: &Store) {
    let log = store.open().await;
    assert_eq!(log.find_command(&"a".into(), "c'#1").await.unwrap(), None);
    for (id, command) in [("a", "c'#1"), ("a", "c2"), ("b", "c'#1")] {
        log.append(once(id, command)).await.unwrap();
    }
    assert_eq!(
        duplicate(store.open().await.append(once("a", "c'#1")).await),
        1
    );
    assert_eq!(
        log.find_command(&"a".into(), "c2").await.unwrap(),
        Some(at(2))
    );

    let events = log.read_all(Read::new("a")).await.unwrap();
    assert_eq!(numbers(&events), [1, 2]);
    assert_eq!(events[1].metadata.command_id.as_deref(), Some("c2"));
    let listed = log.list_streams(Segment::ALL, None, 10).await.unwrap();
    assert_eq!(listed.streams.len(), 2);
}

async fn a_duplicate_outranks_a_conflict(store: &Store) {
    let log = store.open().await;
    log.append(once("b", "c1")).await.unwrap();
    duplicate(log.append(once("b", "c1").after(at(0))).await);
    let with_gap = write("a", 5..=5).commit(commit("b", 2..=2).once(Once::new("c1")));
    duplicate(log.commit(&with_gap).await);

    refused(log.append(once("b", "c2").after(at(0))).await, Conflict);
    log.append(once("b", "c2")).await.unwrap();
}

async fn a_command_without_events_leaves_a_marker(store: &Store) {
    let log = store.open().await;
    let idle = |command| Append::new("a", ACCOUNT).once(Once::new(command));
    assert_eq!(log.append(idle("c0")).await.unwrap().sequence, at(0));
    log.commit(&write("a", 1..=2)).await.unwrap();
    assert_eq!(log.append(idle("c1")).await.unwrap().sequence, at(2));

    assert_eq!(duplicate(log.append(once("a", "c0")).await), 0);
    assert_eq!(duplicate(log.append(idle("c1")).await), 2);
    refused(log.append(idle("c2").after(at(1))).await, Conflict);
    let headless = Commit::new("a", []).once(Once::new("c2"));
    refused(log.commit(&headless.into()).await, InvalidCommit);
    assert_eq!(stored(&*log, "a").await, [1, 2]);
}

async fn racing_repeats_take_effect_once(store: &Store) {
    let log = store.open().await;
    let sends = (0..12).map(|n| log.append(once("a", &format!("c{}", n % 3)).retry(PERSISTENT)));
    let repeats = join_all(sends).await.into_iter().filter(Result::is_err);
    assert_eq!(repeats.map(duplicate).filter(|head| *head > 0).count(), 9);
    assert_eq!(stored(&*log, "a").await, [1, 2, 3]);
}

async fn an_expired_marker_is_forgotten(store: &Store) {
    let log = store.open().await;
    let lasting = |command, life| append("a", 1).once(Once::new(command).expiring_after(life));
    let hour = Duration::from_secs(3600);
    for (command, life) in [("hour", hour), ("day", 24 * hour), ("ever", Duration::MAX)] {
        log.append(lasting(command, life)).await.unwrap();
        duplicate(log.append(lasting(command, life)).await);
    }

    let log = store.open_two_hours_later().await;
    assert_eq!(log.find_command(&"a".into(), "hour").await.unwrap(), None);
    log.append(lasting("hour", hour)).await.unwrap();
    for (command, head) in [("day", 2), ("ever", 3), ("hour", 4)] {
        assert_eq!(duplicate(log.append(once("a", command)).await), head);
    }
}

async fn a_repeat_is_a_duplicate_even_where_it_would_be_rejected(store: &Store) {
    let accounts = Repository::<Account>::new(store.open().await);
    let send = async |cents: &[i64], command| {
        let (metadata, once) = (Metadata::default(), Once::new(command));
        match accounts
            .execute_once("a", &Deposit(cents.into()), &metadata, &once)
            .await
        {
            Ok(done) => Ok(Some(done.state.cents)),
            Err(CommandError::Rejected(_)) => Ok(None),
            Err(CommandError::Log(error)) => Err(error),
        }
    };
    assert_eq!(send(&[-5], "take").await.unwrap(), None);
    assert_eq!(send(&[5], "give").await.unwrap(), Some(5));
    assert_eq!(send(&[-5], "take").await.unwrap(), Some(0));
    assert_eq!(send(&[], "nothing").await.unwrap(), Some(0));

    assert_eq!(duplicate(send(&[-5], "take").await), 2);
    assert_eq!(duplicate(send(&[5], "give").await), 1);
    assert_eq!(duplicate(send(&[], "nothing").await), 2);
}

async fn a_marker_counts_in_the_budget_and_its_id_is_checked(store: &Store) {
    let log = store.open().await;
    let full = commit("a", 1..=97).once(Once::new("c"));
    assert_eq!(budget(log.commit(&full.into()).await).0, 101);
    for command in [String::new(), "c".repeat(MAX_COMMAND_ID_BYTES + 1)] {
        refused(log.append(once("a", &command)).await, InvalidArgument);
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut text = |bytes| {
        (0..bytes)
            .map(|_| random.alphanumeric())
            .collect::<String>()
    };
    let longest = once(&text(2048), &text(MAX_COMMAND_ID_BYTES));
    log.append(longest.clone()).await.unwrap();
    duplicate(log.append(longest).await);
}

fn asking(request: &str) -> Once {
    Once::new("key").with_fingerprint(request)
}

async fn the_same_id_with_other_content_is_an_error_and_no_duplicate(store: &Store) {
    let log = store.open().await;
    for (id, first) in [
        ("with-events", append("with-events", 1)),
        ("without", Append::new("without", ACCOUNT)),
    ] {
        let head = log
            .append(first.once(asking("5")))
            .await
            .unwrap()
            .sequence
            .get();
        assert_eq!(
            duplicate(log.append(append(id, 1).once(asking("5"))).await),
            head
        );
        assert_eq!(duplicate(log.append(once(id, "key")).await), head);
        refused(
            log.append(append(id, 1).once(asking("6"))).await,
            CommandMismatch,
        );

        let accounts = Repository::<Account>::new(log.clone());
        let rejected = accounts
            .execute_once(id, &Deposit(vec![-9]), &Metadata::default(), &asking("-9"))
            .await;
        assert!(matches!(rejected, Err(CommandError::Log(it)) if it.kind() == CommandMismatch));
        assert_eq!(stored(&*log, id).await.len() as i64, head);
    }
    log.append(once("plain", "key")).await.unwrap();
    assert_eq!(
        duplicate(log.append(append("plain", 1).once(asking("5"))).await),
        1
    );
}

async fn a_fingerprint_expires_with_its_marker(store: &Store) {
    let brief = asking("5").expiring_after(Duration::from_secs(3_600));
    store
        .open()
        .await
        .append(append("a", 1).once(brief))
        .await
        .unwrap();
    let log = store.open_two_hours_later().await;
    log.append(once("a", "key")).await.unwrap();
    assert_eq!(
        duplicate(log.append(append("a", 1).once(asking("6"))).await),
        2
    );
}
