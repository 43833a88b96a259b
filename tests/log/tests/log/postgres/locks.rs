//! The advisory locks that evt's writers take too, and abandoned transactions.

use foldstream_log::ErrorKind::{RebuildInProgress, Transient};
use foldstream_log::EventLog;

use super::{until_blocked, url_with};
use crate::sample::*;
use crate::store::{Postgres, database_url};

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_commit_takes_the_locks_of_the_format_in_their_order() {
    let postgres = Postgres::empty().await;
    let log = postgres.open().await;
    log.initialize().await.unwrap();
    // Entity locks are shared by all tables, so these ids are the test's own.
    let id = |name| format!("{}-{name}", postgres.events);
    let locks = [
        "1702261760, hashtext('$E-B')",
        "1702261760, hashtext('$E-a')",
        "1702261760, hashtext('$E-c')",
        "1702261761, hashtext('$E:features')",
        "1702261761, hashtext('$E:rebuild')",
    ];
    for (sequence, held) in (1..).zip(locks) {
        postgres
            .run(&format!("SELECT pg_advisory_lock({held})"))
            .await;
        let transaction = write(&id("c"), sequence..=sequence)
            .commit(commit(&id("B"), sequence..=sequence))
            .fence(fence(&id("a"), 0));
        let observer = async {
            until_blocked(&postgres).await;
            for (place, lock) in (1..).zip(locks) {
                let probe = format!("SELECT pg_try_advisory_xact_lock({lock})");
                assert_eq!(
                    postgres.value::<bool>(&probe).await,
                    place >= sequence,
                    "{lock} while waiting for {held}"
                );
            }
            postgres.run("SELECT pg_advisory_unlock_all()").await;
        };
        tokio::join!(log.commit(&transaction), observer).0.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_commit_that_waited_sees_what_the_holder_wrote_whatever_the_default_isolation() {
    let postgres = Postgres::empty().await;
    let url = url_with("options=-c%20default_transaction_isolation%3Dserializable");
    let log = postgres.options(&url).connect().await.unwrap();
    log.initialize().await.unwrap();
    postgres
        .run("BEGIN; SELECT pg_advisory_xact_lock(1702261761, hashtext('$E:rebuild'))")
        .await;
    let rebuild = async {
        until_blocked(&postgres).await;
        postgres
            .run("INSERT INTO $E__evt_rebuild_generation VALUES (0, 1); COMMIT")
            .await;
    };
    let transaction = write(&postgres.events, 1..=1);
    refused(
        tokio::join!(log.commit(&transaction), rebuild).0,
        RebuildInProgress,
    );

    postgres
        .run("UPDATE $E__evt_rebuild_generation SET value = 2")
        .await;
    log.commit(&transaction).await.unwrap();
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_dropped_commit_is_rolled_back_and_does_not_hold_up_the_pool() {
    let postgres = Postgres::empty().await;
    let log = postgres
        .options(&database_url())
        .max_connections(1)
        .connect()
        .await
        .unwrap();
    log.initialize().await.unwrap();
    let id = postgres.events.as_str();
    let transaction = commit(id, 1..=2).with_snapshot(1, "{}").into();

    // The commit has moved the head and inserted its events when it meets this lock.
    postgres
        .run("BEGIN; LOCK $E_snapshots IN EXCLUSIVE MODE")
        .await;
    tokio::select! {
        result = log.commit(&transaction) => panic!("{result:?}"),
        () = until_blocked(&postgres) => {}
    }
    assert_eq!(log.head(&id.into()).await.unwrap(), at(0));
    postgres.run("ROLLBACK").await;

    log.commit(&write(id, 1..=1)).await.unwrap();
    assert_eq!(stored(&log, id).await, [1]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn deadlocks_and_serialization_failures_are_transient() {
    let postgres = Postgres::empty().await;
    let log = postgres.open().await;
    log.initialize().await.unwrap();
    postgres
        .run(
            "CREATE FUNCTION $E_fail() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN RAISE SQLSTATE ''40001''; END';
             CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON $E INITIALLY DEFERRED
                 FOR EACH ROW EXECUTE FUNCTION $E_fail();
             CREATE FUNCTION $E_jam() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN RAISE SQLSTATE ''40P01''; END';
             CREATE TRIGGER at_once BEFORE INSERT ON $E_snapshots EXECUTE FUNCTION $E_jam()",
        )
        .await;
    refused(log.commit(&write("a", 1..=1)).await, Transient);
    refused(log.write_snapshot(&snapshot("a", 1, 0)).await, Transient);
    assert_eq!(log.head(&"a".into()).await.unwrap(), at(0));
}
