//! A pool of connections to one database.
#![allow(clippy::missing_errors_doc, reason = "not part of the stable API")]

use std::future::poll_fn;
use std::sync::Arc;

use deadpool_postgres::{Object, Pool, PoolError, TimeoutType};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_postgres::error::SqlState;
use tokio_postgres::{AsyncMessage, Client, Config, Row};

use super::login::Dialer;
use super::session::{Params, Session, failure};
use crate::{Error, ErrorKind};

const REFUSED_LOGIN: [SqlState; 2] = [
    SqlState::INVALID_PASSWORD,
    SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
];

/// Clones share the pool.
#[derive(Clone)]
pub struct Database {
    pub(super) pool: Pool,
    pub(super) dialer: Dialer,
    pub(super) config: Arc<Config>,
}

/// A connection of its own that hears one channel. Dropping it closes the connection.
pub struct Listener {
    client: Client,
    heard: Arc<Notify>,
    reader: JoinHandle<()>,
}

impl Database {
    pub(super) async fn connection(&self) -> Result<Object, Error> {
        let mut connection = self.pool.get().await;
        if let (Err(PoolError::Backend(error)), Some(keyring)) = (&connection, &self.dialer.keyring)
            && error.code().is_some_and(|it| REFUSED_LOGIN.contains(it))
        {
            keyring.renew().await?;
            connection = self.pool.get().await;
        }
        connection.map_err(|error| match error {
            PoolError::Backend(error) => failure(error)
                .with_kind(ErrorKind::Backend)
                .noting("cannot connect"),
            PoolError::Timeout(TimeoutType::Wait) => Error::new(
                ErrorKind::Transient,
                "PostgreSQL: the pool's connections stayed busy",
            ),
            other => Error::new(
                ErrorKind::Backend,
                format!("PostgreSQL: cannot connect: {other}"),
            ),
        })
    }

    /// Runs one statement outside a transaction.
    pub async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>, Error> {
        self.connection()
            .await?
            .query_typed(sql, params)
            .await
            .map_err(failure)
    }

    /// Starts a transaction, whose advisory locks are those of `table`. That name is spliced into SQL.
    pub async fn begin<'a>(&self, table: &'a str) -> Result<Session<'a>, Error> {
        Session::begin(self.connection().await?, table).await
    }

    /// The pool's connections throw notifications away, so this opens another.
    pub(super) async fn listen(&self, channel: &str) -> Result<Listener, Error> {
        let config = self.dialer.with_login(&self.config);
        let connected = config.connect(self.dialer.tls()).await;
        let (client, mut connection) = connected.map_err(failure)?;
        let heard = Arc::new(Notify::new());
        let tell = Arc::clone(&heard);
        let reader = tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|it| connection.poll_message(it)).await {
                if matches!(message, AsyncMessage::Notification(_)) {
                    tell.notify_one();
                }
            }
        });
        let listener = Listener {
            client,
            heard,
            reader,
        };
        let listen = format!("LISTEN {channel}");
        let listens = listener.client.batch_execute(&listen).await;
        listens.map(|()| listener).map_err(failure)
    }
}

impl Listener {
    /// Waits for a notification, unless one has come since the last wait.
    pub async fn notified(&self) {
        self.heard.notified().await;
    }

    /// Whether its connection is gone.
    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    /// Returns once the connection is closed. A drop leaves that to the runtime, which Lambda may
    /// freeze first, and the server keeps every notification until each listener has read it.
    pub async fn close(mut self) {
        self.reader.abort();
        let _ = (&mut self.reader).await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
