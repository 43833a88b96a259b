//! From a connection URL to a pool.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::{ConfigConnectImpl, Manager, ManagerConfig, Pool, Runtime};
use futures::FutureExt;
use tokio_postgres::config::SslMode;

use super::PostgresLog;
use super::database::Database;
use super::login::{Dialer, Fetch, Keyring, Login};
use super::schema::Tables;
use super::tls::Tls;
use crate::{BoxError, Error};

/// Enough for the concurrent reads of one batch, and few enough that many functions fit a server.
const DEFAULT_CONNECTIONS: usize = 8;

/// How long to wait for a new connection, unless the URL's `connect_timeout` says otherwise.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long to wait for a connection of the pool, and for a silent peer.
const PATIENCE: Duration = Duration::from_secs(30);

/// How to reach a [`PostgresLog`].
///
/// The URL is libpq's, `postgres://user:password@host:port/database?name=value`, and so is the
/// meaning of its `sslmode` and `sslrootcert`. Only `sslmode=verify-full` proves whom the
/// connection leads to.
#[derive(Clone)]
pub struct PostgresOptions {
    url: String,
    events: String,
    snapshots: String,
    connections: usize,
    roots: Option<Vec<u8>>,
    login: Option<Arc<Fetch>>,
}

// The one closure is only ever called, so no panic can leave the options half changed.
impl std::panic::UnwindSafe for PostgresOptions {}
impl std::panic::RefUnwindSafe for PostgresOptions {}

impl PostgresOptions {
    /// The tables `evt_events` and `evt_snapshots` at `url`, through up to 8 connections.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            events: "evt_events".into(),
            snapshots: "evt_snapshots".into(),
            connections: DEFAULT_CONNECTIONS,
            roots: None,
            login: None,
        }
    }

    /// Names the tables of events and of snapshots. The others are named after the first.
    #[must_use]
    pub fn tables(mut self, events: impl Into<String>, snapshots: impl Into<String>) -> Self {
        (self.events, self.snapshots) = (events.into(), snapshots.into());
        self
    }

    /// Sets the most connections to keep open.
    #[must_use]
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.connections = connections;
        self
    }

    /// Trusts only the authorities in this PEM text, and checks the server as `sslmode=verify-full`
    /// does, whatever the URL says.
    #[must_use]
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.roots = Some(pem.into());
        self
    }

    /// Has `fetch` fill in the password, and the user if it likes. It is called at the start, and
    /// again whenever the server refuses a new connection's login: a rotated password or an expired
    /// token therefore fails no request.
    #[must_use]
    pub fn login<F>(mut self, fetch: impl Fn(Login) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Login, BoxError>> + Send + 'static,
    {
        self.login = Some(Arc::new(move |login| fetch(login).boxed()));
        self
    }

    /// Opens the first connection. Nothing is written.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` for a malformed URL, an unreadable `sslrootcert` or an unsafe table name,
    /// and `Backend` if the server cannot be reached or trusted, or refuses the user.
    pub async fn connect(self) -> Result<PostgresLog, Error> {
        let tables = Tables::new(&self.events, &self.snapshots)?;
        Ok(PostgresLog {
            database: self.open().await?,
            tables: Arc::new(tables),
            ready: Arc::default(),
            has_markers: Arc::default(),
            has_fingerprints: Arc::default(),
            has_large_events: Default::default(),
        })
    }

    /// The pool alone. Not part of the stable API.
    #[doc(hidden)]
    pub async fn open(self) -> Result<Database, Error> {
        if self.connections == 0 {
            return Err(Error::argument(
                "the pool needs at least 1 connection, not 0",
            ));
        }
        let (url, tls) = Tls::take_from(&self.url)?;
        let mut config: tokio_postgres::Config = url.parse().map_err(|error| {
            // The cause names the faulty option; the URL itself may hold a password.
            let why = std::error::Error::source(&error).map(ToString::to_string);
            let why = why.unwrap_or_default();
            Error::argument(format!(
                "the database URL is malformed: {}",
                why.escape_debug()
            ))
        })?;
        if config.get_tcp_user_timeout().is_none() {
            config.tcp_user_timeout(PATIENCE);
        }
        let connect_timeout = config
            .get_connect_timeout()
            .copied()
            .unwrap_or(CONNECT_TIMEOUT);
        if self.roots.is_some() {
            config.ssl_mode(SslMode::Require);
        }
        let keyring = match self.login {
            Some(fetch) => Some(Keyring::new(fetch, &config).await?),
            None => None,
        };
        let dialer = Dialer {
            plain: Arc::new(ConfigConnectImpl {
                tls: tls.connector(self.roots.as_deref())?,
            }),
            keyring,
        };
        let pool = Pool::builder(Manager::from_connect(
            config.clone(),
            dialer.clone(),
            ManagerConfig::default(),
        ))
        .max_size(self.connections)
        .runtime(Runtime::Tokio1)
        .create_timeout(Some(connect_timeout))
        .wait_timeout(Some(PATIENCE))
        .build()
        .map_err(Error::backend)?;
        let database = Database {
            pool,
            dialer,
            config: Arc::new(config),
        };
        drop(database.connection().await?);
        Ok(database)
    }
}

impl fmt::Debug for PostgresOptions {
    /// Leaves out the URL, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresOptions")
            .field("events", &self.events)
            .field("snapshots", &self.snapshots)
            .field("connections", &self.connections)
            .finish_non_exhaustive()
    }
}
