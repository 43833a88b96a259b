//! The tables, and what they cannot hold.

use foldstream_log::ErrorKind::{
    Backend, InvalidArgument, StoreNotInitialized, StreamHeadsNotMigrated,
};
use foldstream_log::{Event, EventLog, Origin, Segment};

use super::url_with;
use crate::sample::*;
use crate::store::Postgres;

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn nul_is_refused_everywhere_but_in_a_payload() {
    let postgres = Postgres::empty().await;
    let log = postgres.open().await;
    let edits: [fn(&mut Event); 7] = [
        |event| event.entity_type.push('\0'),
        |event| event.event_type.push('\0'),
        |event| event.metadata.region.push('\0'),
        |event| event.metadata.principal_id = Some("\0".into()),
        |event| event.metadata.origin = Some(Origin::new("", "\0")),
        |event| event.metadata.trace = Some([("k".into(), "\0".into())].into()),
        |event| event.metadata.extensions = [("\0".into(), "v".into())].into(),
    ];
    let by_id = [write("a\0", 1..=1), write("a", 1..=1).fence(fence("\0", 0))];
    for transaction in edits
        .map(|edit| write_edited("a", edit))
        .into_iter()
        .chain(by_id)
    {
        let error = refused(log.commit(&transaction).await, InvalidArgument).to_string();
        assert!(error.contains("U+0000") && !error.contains('\0'), "{error}");
    }
    refused(log.head(&"a\0".into()).await, InvalidArgument);
    refused(
        log.write_snapshot(&snapshot("a\0", 1, 0)).await,
        InvalidArgument,
    );
    let long = write_edited("a", |event| event.entity_type = "x".repeat(2049));
    refused(log.commit(&long).await, InvalidArgument);
    assert!(
        postgres
            .value::<bool>("SELECT to_regclass('$E') IS NULL")
            .await
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_commit_inserts_its_events_in_one_statement() {
    let postgres = Postgres::empty().await;
    let log = postgres.open().await;
    log.initialize().await.unwrap();
    log.commit(&write("a", 1..=20).commit(commit("b", 1..=20)))
        .await
        .unwrap();
    // `cmin` numbers the statements of a transaction.
    assert_eq!(
        postgres
            .value::<i64>("SELECT count(DISTINCT cmin::text) FROM $E")
            .await,
        1
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_writer_needs_neither_the_rebuild_tables_nor_the_right_to_create_any() {
    let postgres = Postgres::empty().await;
    postgres.open().await.initialize().await.unwrap();
    postgres
        .run(
            "DROP TABLE $E__evt_rebuild_lock, $E__evt_rebuild_generation;
             DELETE FROM $E__evt_features;
             CREATE ROLE $E_writer;
             GRANT SELECT, INSERT, UPDATE ON $E, $E_snapshots, $E__evt_stream_heads, $E__evt_features
                 TO $E_writer",
        )
        .await;
    let url = url_with(&format!("options=-c%20role%3D{}_writer", postgres.events));
    let log = postgres.options(&url).connect().await.unwrap();
    log.commit(&commit("a", 1..=1).with_snapshot(1, "{}").into())
        .await
        .unwrap();

    let error = refused(log.compact(&"a".into(), at(1)).await, Backend);
    assert!(error.to_string().contains("permission denied"), "{error}");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_listing_does_not_take_a_missing_or_unmigrated_log_for_an_empty_one() {
    let postgres = Postgres::empty().await;
    let log = postgres.open().await;
    refused(
        log.list_streams(Segment::ALL, None, 1).await,
        StoreNotInitialized,
    );

    log.commit(&write("a", 1..=1)).await.unwrap();
    postgres
        .run("TRUNCATE $E__evt_stream_heads, $E__evt_features")
        .await;
    refused(
        log.list_streams(Segment::ALL, None, 1).await,
        StreamHeadsNotMigrated,
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_violated_constraint_does_not_quote_the_row() {
    let postgres = Postgres::empty().await;
    let log = postgres.open().await;
    log.initialize().await.unwrap();
    postgres.run("ALTER TABLE $E ADD CHECK (version > 1)").await;
    let error = format!(
        "{:?}",
        refused(log.commit(&write("a", 1..=1)).await, Backend)
    );
    assert!(
        error.contains("check constraint") && !error.contains("deposited"),
        "{error}"
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn an_extra_statement_must_touch_a_row_and_its_faults_are_the_callers() {
    use foldstream_log::ErrorKind::{ConditionFailed, InvalidArgument};

    let postgres = Postgres::empty().await;
    let log = postgres.open().await;
    let with = |sql| append("a", 1).extra(foldstream_log::Extra::sql(sql, vec![Box::new(1_i32)]));
    refused(
        log.append(with("SELECT WHERE $1 > 1")).await,
        ConditionFailed,
    );
    refused(
        log.append(with("SELECT FROM missing WHERE $1 > 0")).await,
        InvalidArgument,
    );
    log.append(with("SELECT WHERE $1 > 0")).await.unwrap();

    assert_eq!(stored(&log, "a").await, [1]);
    let unused = "SELECT to_regclass('$E__evt_fs_markers') IS NULL";
    assert!(postgres.value::<bool>(unused).await);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_log_from_before_heads_still_gives_its_snapshots() {
    let postgres = Postgres::empty().await;
    let log = postgres.open().await;
    log.commit(&write("a", 1..=2)).await.unwrap();
    log.write_snapshot(&snapshot("a", 1, 2)).await.unwrap();
    postgres.run("DROP TABLE $E__evt_stream_heads").await;
    let read = log.read_snapshot_and_head(&"a".into()).await.unwrap();
    assert_eq!(read, (Some(snapshot("a", 1, 2)), at(0)));
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_table_of_markers_from_before_fingerprints_gains_their_column_when_one_comes() {
    use foldstream_log::ErrorKind::{CommandMismatch, Duplicate};
    use foldstream_log::Once;

    let postgres = Postgres::empty().await;
    let send = async |once: Once| {
        postgres
            .open()
            .await
            .append(append("a", 1).once(once))
            .await
    };
    send(Once::new("old")).await.unwrap();
    postgres
        .run("ALTER TABLE $E__evt_fs_markers DROP COLUMN fingerprint")
        .await;

    refused(send(Once::new("old")).await, Duplicate);
    send(Once::new("plain")).await.unwrap();
    let has_column = "SELECT bool_or(to_jsonb(it) ? 'fingerprint') FROM $E__evt_fs_markers it";
    assert!(!postgres.value::<bool>(has_column).await);

    refused(
        send(Once::new("old").with_fingerprint("1")).await,
        Duplicate,
    );
    send(Once::new("new").with_fingerprint("1")).await.unwrap();
    refused(
        send(Once::new("new").with_fingerprint("2")).await,
        CommandMismatch,
    );
}
