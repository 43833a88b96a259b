//! A loopback stand-in for the Lambda runtime API and for CloudFormation's response URL.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use axum::{
    Router,
    http::{HeaderMap, Method, StatusCode, Uri},
    routing::get,
};
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    process::Command,
    sync::{Mutex, mpsc},
    time::timeout,
};

use crate::world::World;

pub struct LambdaApi {
    pub address: String,
    /// How many of the next answers to CloudFormation get a server error.
    pub outages: Arc<AtomicUsize>,
    payloads: mpsc::UnboundedSender<String>,
    received: mpsc::UnboundedReceiver<(String, Value)>,
}

impl LambdaApi {
    pub async fn start() -> Self {
        let (payloads, queue) = mpsc::unbounded_channel::<String>();
        let (receive, received) = mpsc::unbounded_channel();
        let (queue, outages) = (Arc::new(Mutex::new(queue)), Arc::new(AtomicUsize::new(0)));

        let next = move || async move {
            let payload = queue.lock().await.recv().await.unwrap_or_default();
            let deadline =
                SystemTime::now().duration_since(UNIX_EPOCH).unwrap() + Duration::from_secs(120);
            let headers = [
                ("lambda-runtime-aws-request-id", "request-1".into()),
                (
                    "lambda-runtime-deadline-ms",
                    deadline.as_millis().to_string(),
                ),
            ];
            (headers, payload)
        };
        let failing = outages.clone();
        let other = move |method: Method, uri: Uri, headers: HeaderMap, body: String| async move {
            // A presigned URL's signature covers the content type, and covers it as empty.
            if method == Method::PUT
                && (headers.contains_key("content-type") || uri.query() != Some("signature=a%2Bb"))
            {
                return StatusCode::FORBIDDEN;
            }
            if failing
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| {
                    left.checked_sub(1)
                })
                .is_ok()
            {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            let _ = receive.send((uri.path().to_owned(), serde_json::from_str(&body).unwrap()));
            StatusCode::OK
        };
        let router = Router::new()
            .route("/2018-06-01/runtime/invocation/next", get(next))
            .fallback(other);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(axum::serve(listener, router).into_future());
        Self {
            address,
            outages,
            payloads,
            received,
        }
    }

    /// Starts a function of the shop that takes its invocations from here.
    pub fn function(&self, name: &str, world: &World) -> Command {
        self.serving(
            Command::new(env!("CARGO_BIN_EXE_any-function")),
            name,
            world,
        )
    }

    /// The same for another program.
    pub fn serving(&self, mut command: Command, name: &str, world: &World) -> Command {
        command
            .env_clear()
            .env("_HANDLER", name)
            .envs(world.services.variables())
            .env("AWS_LAMBDA_RUNTIME_API", &self.address)
            .env("AWS_LAMBDA_FUNCTION_NAME", name)
            .env("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "128")
            .env("AWS_LAMBDA_FUNCTION_VERSION", "1")
            .envs(&world.variables)
            .kill_on_drop(true);
        command
    }

    pub fn enqueue(&self, payload: impl Into<String>) {
        self.payloads.send(payload.into()).unwrap();
    }

    /// The body of the next request other than a poll, whose path must end like this.
    pub async fn expect(&mut self, ending: &str) -> Value {
        let (path, body) = timeout(Duration::from_secs(120), self.received.recv())
            .await
            .expect("a request")
            .unwrap();
        assert!(path.ends_with(ending), "{path}: {body}");
        body
    }

    /// A custom resource request that is to be answered at `/answer`.
    pub fn resource_request(&self, request_type: &str) -> Value {
        json!({
            "RequestType": request_type,
            "ResponseURL": format!("http://{}/answer?signature=a%2Bb", self.address),
            "StackId": "stack-1",
            "RequestId": "request-1",
            "LogicalResourceId": "Setup",
            "ResourceType": "Custom::Setup",
            "ResourceProperties": {},
        })
    }
}
