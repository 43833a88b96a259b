//! Passwords that are fetched, and fetched again when the server no longer takes them.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use deadpool_postgres::{ConfigConnectImpl, Connect};
use futures::future::BoxFuture;
use tokio::task::JoinHandle;
use tokio_postgres::config::Host;
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{BoxError, Error};

/// PostgreSQL's own.
const DEFAULT_PORT: u16 = 5432;

/// Who connects to which server. See [`PostgresOptions::login`](super::PostgresOptions::login).
#[derive(Clone)]
#[non_exhaustive]
pub struct Login {
    /// The URL's first host. Changing it has no effect.
    pub host: String,
    /// Its port. Changing it has no effect.
    pub port: u16,
    /// Empty if the URL names none.
    pub user: String,
    /// Empty at first.
    pub password: String,
}

pub(super) type Fetch = dyn Fn(Login) -> BoxFuture<'static, Result<Login, BoxError>> + Send + Sync;

/// The login that new connections use. Clones share it.
#[derive(Clone)]
pub(super) struct Keyring {
    fetch: Arc<Fetch>,
    given: Login,
    current: Arc<Mutex<Login>>,
}

impl Keyring {
    pub(super) async fn new(fetch: Arc<Fetch>, config: &Config) -> Result<Self, Error> {
        let given = Login {
            host: match config.get_hosts().first() {
                Some(Host::Tcp(name)) => name.clone(),
                _ => String::new(),
            },
            port: config.get_ports().first().copied().unwrap_or(DEFAULT_PORT),
            user: config.get_user().unwrap_or_default().to_owned(),
            password: String::new(),
        };
        let current = Arc::new(Mutex::new(given.clone()));
        let keyring = Self {
            fetch,
            given,
            current,
        };
        keyring.renew().await.map(|()| keyring)
    }

    pub(super) async fn renew(&self) -> Result<(), Error> {
        let login = (self.fetch)(self.given.clone()).await;
        let login =
            login.map_err(|cause| Error::backend(cause).noting("cannot get the password"))?;
        *self.current.lock().unwrap_or_else(PoisonError::into_inner) = login;
        Ok(())
    }
}

/// Opens the pool's connections.
#[derive(Clone)]
pub(super) struct Dialer {
    pub(super) plain: Arc<ConfigConnectImpl<MakeRustlsConnect>>,
    pub(super) keyring: Option<Keyring>,
}

impl Dialer {
    pub(super) fn tls(&self) -> MakeRustlsConnect {
        self.plain.tls.clone()
    }

    pub(super) fn with_login(&self, config: &Config) -> Config {
        let mut config = config.clone();
        if let Some(keyring) = &self.keyring {
            let login = keyring
                .current
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            config.user(&login.user).password(&login.password);
        }
        config
    }
}

impl Connect for Dialer {
    fn connect(
        &self,
        config: &Config,
    ) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        self.plain.connect(&self.with_login(config))
    }
}

impl fmt::Debug for Login {
    /// Leaves out the password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}:{}", self.user, self.host, self.port)
    }
}
