//! Connecting, TLS, and losing a connection.

use foldstream_log::ErrorKind::{Backend, InvalidArgument, Transient};
use foldstream_log::{EventLog, PostgresLog, PostgresOptions};

use super::relay::{Cut, Relay};
use super::url_with;
use crate::sample::*;
use crate::store::Postgres;

#[tokio::test]
async fn bad_settings_are_refused_without_connecting_or_showing_the_password() {
    let base = "postgres://shop:secret@127.0.0.1:1/shop";
    for (options, why) in [
        (
            PostgresOptions::new(format!("{base}?sslmode=maybe")),
            "sslmode",
        ),
        (PostgresOptions::new(format!("{base}?colour=red")), "colour"),
        (
            PostgresOptions::new(format!("{base}?sslrootcert=absent.pem")),
            "absent.pem",
        ),
        (
            PostgresOptions::new(format!("{base}?sslrootcert=Cargo.toml")),
            "no certificate",
        ),
        (
            PostgresOptions::new(base.replace("postgres", "mysql")),
            "malformed",
        ),
        (
            PostgresOptions::new(base).tables("events; --", "snapshots"),
            "cannot name a table",
        ),
        (PostgresOptions::new(base).max_connections(0), "at least 1"),
    ] {
        assert!(!format!("{options:?}").contains("secret"));
        let error = format!("{:?}", refused(options.connect().await, InvalidArgument));
        assert!(error.contains(why) && !error.contains("secret"), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_refusal_by_the_server_says_why() {
    let error = refused(
        PostgresLog::connect(url_with("dbname=misspelt")).await,
        Backend,
    );
    assert!(
        error
            .to_string()
            .contains(r#"database "misspelt" does not exist"#),
        "{error}"
    );
}

/// The server is given as 127.0.0.1, and its certificate names only `localhost`.
#[tokio::test]
#[ignore = "needs a PostgreSQL server with TLS, and its authority in FOLDSTREAM_TEST_DATABASE_CA"]
async fn tls_encrypts_and_verifies_as_the_url_asks() {
    let postgres = Postgres::empty().await;
    let authority =
        std::env::var("FOLDSTREAM_TEST_DATABASE_CA").expect("FOLDSTREAM_TEST_DATABASE_CA");
    let trusting = |mode| format!("sslmode={mode}&sslrootcert={authority}");
    let cases = [
        ("127.0.0.1", "sslmode=disable".to_owned(), Ok(false)),
        ("127.0.0.1", "sslmode=prefer".to_owned(), Ok(true)),
        ("127.0.0.1", "sslmode=require".to_owned(), Ok(true)),
        ("127.0.0.1", trusting("verify-ca"), Ok(true)),
        ("localhost", trusting("verify-full"), Ok(true)),
        (
            "127.0.0.1",
            trusting("verify-full"),
            Err("not valid for name"),
        ),
        (
            "localhost",
            "sslmode=verify-full".to_owned(),
            Err("UnknownIssuer"),
        ),
    ];
    for (case, (host, parameters, expected)) in cases.into_iter().enumerate() {
        let name = format!("{}_{case}", postgres.events);
        let url = url_with(&format!(
            "{parameters}&hostaddr=127.0.0.1&application_name={name}"
        ))
        .replacen("127.0.0.1", host, 1);
        match (postgres.options(&url).connect().await, expected) {
            (Ok(log), Ok(is_encrypted)) => {
                log.append(append("a", 1)).await.unwrap();
                let sql = format!(
                    "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
                     WHERE application_name = '{name}'"
                );
                assert_eq!(
                    postgres.value::<bool>(&sql).await,
                    is_encrypted,
                    "{parameters}"
                );
            }
            (Err(error), Err(why)) => assert!(error.to_string().contains(why), "{error}"),
            (result, _) => panic!("{host} with {parameters}: {result:?}"),
        }
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_commit_that_loses_its_connection_learns_whether_it_was_written() {
    let (postgres, relay) = (Postgres::empty().await, Relay::start().await);
    let log = postgres
        .options(&relay.url)
        .max_connections(1)
        .connect()
        .await
        .unwrap();
    log.commit(&write("a", 1..=1)).await.unwrap();

    for cut in [
        Cut::Before("BEGIN"),
        Cut::After("event_id"),
        Cut::Before("COMMIT\0"),
    ] {
        relay.cut(cut);
        assert!(refused(log.commit(&write("a", 2..=2)).await, Transient).is_retryable());
        assert_eq!(stored(&log, "a").await, [1]);
    }

    // A slow COMMIT, so that an answer given without waiting for it would be wrong.
    postgres
        .run(
            "CREATE FUNCTION $E_pause() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN PERFORM pg_sleep(0.3); RETURN NULL; END';
             CREATE CONSTRAINT TRIGGER pause AFTER INSERT ON $E INITIALLY DEFERRED
                 FOR EACH ROW EXECUTE FUNCTION $E_pause()",
        )
        .await;
    relay.cut(Cut::After("COMMIT\0"));
    assert_eq!(log.append(append("a", 2)).await.unwrap().sequence, at(2));
    assert!(relay.has_cut());
    assert_eq!(stored(&log, "a").await, [1, 2]);

    relay.cut(Cut::After("COMMIT\0"));
    let anonymous = write_edited("b", |event| event.metadata.commit_id.clear());
    assert!(!refused(log.commit(&anonymous).await, Backend).is_retryable());
}
