use std::fmt;
use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_dynamodb::config::retry::RetryPartition;
use aws_sdk_dynamodb::config::{Credentials, SharedCredentialsProvider};
use axum::serve::ListenerExt;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;

use crate::broker::REGION;
use crate::dynamodb::{self, Upstream};
use crate::error::{Doing, Error};
use crate::gateway::Gateway;
use crate::rules::{Action, Gate, Rules};
use crate::{Counts, Fault, Hold, Injection, Request, When, lock};

const DUMMY_KEY: &str = "local";
/// Room for every connection that a handler opens at once.
const BACKLOG: u32 = 1024;
/// A debug build of dynoxide needs more than a thread's default for deeply nested items.
const STACK_BYTES: usize = 16 * 1024 * 1024;

/// Where [`Services`] listen and keep their tables. The default is a free port, and memory.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Hosting {
    port: u16,
    file: Option<PathBuf>,
    #[cfg(feature = "stack")]
    pub(crate) databases: crate::stack::Databases,
}

impl Hosting {
    /// Listens on this port of 127.0.0.1, or for 0 on a free one.
    pub fn port(mut self, port: u16) -> Self {
        self.port = port;
        self
    }

    /// Keeps the tables in this SQLite file, which is created if need be. Topics, queues and buses
    /// stay in memory.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.file = Some(path.into());
        self
    }
}

/// DynamoDB, SNS, SQS and EventBridge on one loopback port.
///
/// The server has a thread of its own, so it keeps answering while a test blocks on a child
/// process. It stops when this value is dropped.
pub struct Services {
    endpoint: String,
    pub(crate) gateway: Arc<Gateway>,
    _stop_on_drop: oneshot::Sender<()>,
    _file_lock: Option<File>,
}

/// Builds a client with a retry quota of its own. By default all clients of a process share one,
/// and one test's faults would use up another's retries.
macro_rules! client {
    ($services:expr, $sdk:ident) => {{
        let config = $sdk::config::Builder::from(&$services.sdk_config())
            .retry_partition(RetryPartition::custom("local").build());
        $sdk::Client::from_conf(config.build())
    }};
}

impl Services {
    /// Starts empty services on a free port of 127.0.0.1.
    ///
    /// # Errors
    ///
    /// If no port can be bound, or the database or its thread cannot be started.
    pub fn start() -> Result<Self, Error> {
        Self::start_on(&Hosting::default())
    }

    /// Starts services on a given port or file.
    ///
    /// # Errors
    ///
    /// As [`start`](Self::start), or if the file is no database or is in use.
    pub fn start_on(hosting: &Hosting) -> Result<Self, Error> {
        let step = "start the embedded services";
        let (database, file_lock) = match &hosting.file {
            Some(path) => dynamodb::open_file(path).map(|(it, lock)| (it, Some(lock)))?,
            None => (dynamodb::open_in_memory()?, None),
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .doing(step)?;
        let listeners = {
            let _context = runtime.enter();
            listen(hosting.port).and_then(|front| Ok((front, listen(0)?)))
        };
        let ((front, endpoint), (back, upstream)) = match listeners {
            Ok(listeners) => listeners,
            Err(error) => {
                // Dropping a runtime panics inside another one.
                runtime.shutdown_background();
                let step = format!("listen on 127.0.0.1:{}", hosting.port);
                return Err(Error::new(step, error));
            }
        };
        let gateway = Gateway::new(endpoint.clone(), database.clone(), Upstream::new(upstream));
        let gateway = Arc::new(gateway);
        let router = Arc::clone(&gateway).router();
        let front = front.tap_io(|connection| drop(connection.set_nodelay(true)));
        let (stop, stopped) = oneshot::channel();
        runtime.spawn(dynoxide::server::serve_on(back, database));
        runtime.spawn(async { axum::serve(front, router).await });
        std::thread::Builder::new()
            .name("foldstream-local".into())
            .stack_size(STACK_BYTES)
            .spawn(move || runtime.block_on(stopped))
            .doing(step)?;
        Ok(Self {
            endpoint,
            gateway,
            _stop_on_drop: stop,
            _file_lock: file_lock,
        })
    }

    /// The URL of every service, such as `http://127.0.0.1:49152`.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// A configuration for clients of these services. It has dummy credentials, and reads no
    /// variable, AWS file or certificate. Clients make three attempts, with almost no backoff.
    pub fn sdk_config(&self) -> SdkConfig {
        let credentials = Credentials::new(DUMMY_KEY, DUMMY_KEY, None, None, "foldstream-local");
        let retries = RetryConfig::standard()
            .with_initial_backoff(Duration::from_millis(1))
            .with_max_backoff(Duration::from_millis(5));
        SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::from_static(REGION))
            .endpoint_url(&self.endpoint)
            .credentials_provider(SharedCredentialsProvider::new(credentials))
            .http_client(aws_smithy_http_client::Builder::new().build_http())
            .retry_config(retries)
            .build()
    }

    /// The variables that point another process at these services and nowhere else.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let no_file = if cfg!(windows) { "NUL" } else { "/dev/null" };
        let variables = [
            ("AWS_ENDPOINT_URL", self.endpoint.as_str()),
            ("AWS_REGION", REGION),
            ("AWS_DEFAULT_REGION", REGION),
            ("AWS_ACCESS_KEY_ID", DUMMY_KEY),
            ("AWS_SECRET_ACCESS_KEY", DUMMY_KEY),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_CONFIG_FILE", no_file),
            ("AWS_SHARED_CREDENTIALS_FILE", no_file),
        ];
        variables.map(|(name, value)| (name, value.into())).into()
    }

    /// A new DynamoDB client.
    pub fn dynamodb(&self) -> aws_sdk_dynamodb::Client {
        client!(self, aws_sdk_dynamodb)
    }

    /// A new SNS client.
    pub fn sns(&self) -> aws_sdk_sns::Client {
        client!(self, aws_sdk_sns)
    }

    /// A new SQS client.
    pub fn sqs(&self) -> aws_sdk_sqs::Client {
        client!(self, aws_sdk_sqs)
    }

    /// A new EventBridge client.
    pub fn event_bridge(&self) -> aws_sdk_eventbridge::Client {
        client!(self, aws_sdk_eventbridge)
    }

    /// What has been asked since the start or the last [`reset_counts`](Self::reset_counts).
    pub fn counts(&self) -> Counts {
        lock(&self.gateway.counts).clone()
    }

    /// Starts counting from zero.
    pub fn reset_counts(&self) {
        *lock(&self.gateway.counts) = Counts::default();
    }

    /// Keeps every call from now on, and forgets those kept so far.
    pub fn record(&self) {
        *lock(&self.gateway.recorded) = Some(Vec::new());
    }

    /// The calls since [`record`](Self::record), in order of arrival.
    pub fn recorded(&self) -> Vec<Request> {
        lock(&self.gateway.recorded).clone().unwrap_or_default()
    }

    /// Makes calls go wrong. A call meets only the oldest rule that picks it.
    pub fn inject(&self, when: When, fault: Fault) -> Injection {
        lock(&self.gateway.rules).add(when, Action::Fail(fault))
    }

    /// Keeps calls waiting before they are applied.
    pub fn hold(&self, when: When) -> Hold {
        let (gate, hold) = Gate::new();
        lock(&self.gateway.rules).add(when, Action::HoldRequest(gate));
        hold
    }

    /// Applies calls, and keeps their replies waiting.
    pub fn hold_reply(&self, when: When) -> Hold {
        let (gate, hold) = Gate::new();
        lock(&self.gateway.rules).add(when, Action::HoldReply(gate));
        hold
    }

    /// Makes each transaction take this long, and hold its items meanwhile, as DynamoDB does. A rival
    /// for one of them is cancelled, and a put, update or delete fails. Zero, the default, turns it off.
    pub fn hold_transaction_items(&self, time: Duration) {
        lock(&self.gateway.contention).hold = time;
    }

    /// Removes every rule. Calls that are already held wait for their [`Hold`].
    pub fn heal(&self) {
        *lock(&self.gateway.rules) = Rules::default();
    }
}

impl fmt::Debug for Services {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Services").field(&self.endpoint).finish()
    }
}

fn listen(port: u16) -> std::io::Result<(TcpListener, String)> {
    let socket = TcpSocket::new_v4()?;
    // Accepted connections inherit this, which is the only way to reach dynoxide's.
    socket.set_nodelay(true)?;
    // Lets a restart take its port at once. On Windows it would take the port from a running server.
    socket.set_reuseaddr(cfg!(unix) && port != 0)?;
    socket.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))?;
    let url = format!("http://{}", socket.local_addr()?);
    Ok((socket.listen(BACKLOG)?, url))
}
