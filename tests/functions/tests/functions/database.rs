//! A database of a test's own, on the server that the test command starts.

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

/// So many tests use the server at once. One that restarts it takes every turn.
const TURNS: u32 = 4;
static SERVER: Semaphore = Semaphore::const_new(TURNS as usize);

pub struct Database {
    pub url: String,
    _turn: SemaphorePermit<'static>,
}

pub fn server() -> String {
    std::env::var("FOLDSTREAM_TEST_DATABASE_URL").expect("FOLDSTREAM_TEST_DATABASE_URL")
}

pub async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

impl Database {
    pub async fn new() -> Self {
        Self::taking(1).await
    }

    /// No other test uses the server meanwhile.
    pub async fn alone() -> Self {
        Self::taking(TURNS).await
    }

    async fn taking(turns: u32) -> Self {
        let _turn = SERVER.acquire_many(turns).await.unwrap();
        let (server, name) = (server(), format!("functions_{}", fastrand::u64(..)));
        let create = format!("CREATE DATABASE {name}");
        connect(&server).await.batch_execute(&create).await.unwrap();
        let separator = if server.contains('?') { '&' } else { '?' };
        let url = format!("{server}{separator}dbname={name}");
        Self { url, _turn }
    }

    /// Runs statements on a new connection, and gives each row with `|` between its columns.
    pub async fn run(&self, sql: &str) -> Vec<String> {
        let messages = connect(&self.url).await.simple_query(sql).await.expect(sql);
        let text = |message| match message {
            SimpleQueryMessage::Row(row) => {
                let columns = (0..row.len()).map(|it| row.get(it).unwrap_or("null"));
                Some(Vec::from_iter(columns).join("|"))
            }
            _ => None,
        };
        messages.into_iter().filter_map(text).collect()
    }

    /// Stops the server as a crash would, and starts it again.
    pub async fn restart(&self) {
        let script = std::env::var("FOLDSTREAM_TEST_DATABASE_RESTART")
            .expect("FOLDSTREAM_TEST_DATABASE_RESTART");
        let status = tokio::process::Command::new("bash")
            .arg(script)
            .status()
            .await;
        assert!(status.unwrap().success());
    }
}
