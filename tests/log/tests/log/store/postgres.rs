//! Tables of a test's own on the PostgreSQL server.

use foldstream_log::{PostgresLog, PostgresOptions};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_postgres::{Client, NoTls};

/// Keeps the tests within a default server's 100 connections, however many cores run them.
static STORES: Semaphore = Semaphore::const_new(3);

pub fn database_url() -> String {
    std::env::var("FOLDSTREAM_TEST_DATABASE_URL").expect("FOLDSTREAM_TEST_DATABASE_URL must be set")
}

pub struct Postgres {
    pub client: Client,
    pub events: String,
    pub snapshots: String,
    _permit: SemaphorePermit<'static>,
}

impl Postgres {
    /// Names for tables that do not exist yet.
    pub async fn empty() -> Self {
        let _permit = STORES.acquire().await.unwrap();
        let (client, connection) = tokio_postgres::connect(&database_url(), NoTls)
            .await
            .unwrap();
        tokio::spawn(connection);
        let events = format!("t_{}", ulid::Ulid::generate()).to_lowercase();
        Self {
            client,
            snapshots: format!("{events}_snapshots"),
            events,
            _permit,
        }
    }

    pub fn options(&self, url: &str) -> PostgresOptions {
        PostgresOptions::new(url).tables(&self.events, &self.snapshots)
    }

    pub async fn open(&self) -> PostgresLog {
        self.options(&database_url()).connect().await.unwrap()
    }

    /// Runs statements in which `$E` stands for the events table.
    pub async fn run(&self, sql: &str) {
        self.client
            .batch_execute(&sql.replace("$E", &self.events))
            .await
            .unwrap();
    }

    /// The first column of the first row of such a statement.
    pub async fn value<T: tokio_postgres::types::FromSqlOwned>(&self, sql: &str) -> T {
        self.client
            .query_one(&sql.replace("$E", &self.events), &[])
            .await
            .unwrap()
            .get(0)
    }
}
