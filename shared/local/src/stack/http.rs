//! The `api` function's URL: HTTP requests, turned into the payloads that Lambda would give it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use base64::Engine as _;
use foldstream_lambda::Api;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Stack;
use super::functions::TIMEOUT;
use crate::error::{Doing, Error};

/// What Lambda takes. The function has a lower limit of its own.
const MAX_REQUEST_BYTES: usize = 6 << 20;

async fn call(
    api: &Api,
    method: &Method,
    uri: &Uri,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<Response<String>, Error> {
    let mut joined = BTreeMap::<&str, Vec<_>>::new();
    for (name, value) in headers {
        joined
            .entry(name.as_str())
            .or_default()
            .push(String::from_utf8_lossy(value.as_bytes()));
    }
    // The function would build a URL from this, and has no use for it.
    joined.retain(|name, _| !["host", "x-forwarded-proto"].contains(name));
    let payload = json!({
        "version": "2.0", "rawPath": uri.path(), "rawQueryString": uri.query().unwrap_or_default(),
        "headers": Value::from_iter(joined.into_iter().map(|(name, values)| (name, values.join(",")))),
        "requestContext": {"http": {"method": method.as_str(), "path": uri.path()}, "timeEpoch": 0},
        "body": base64::engine::general_purpose::STANDARD.encode(body), "isBase64Encoded": true,
    });
    let answer = api
        .handle(&payload.to_string(), Instant::now() + TIMEOUT)
        .await
        .doing("run api")?;
    let mut response = Response::builder().status(answer["statusCode"].to_string().as_str());
    for (name, value) in answer["headers"].as_object().into_iter().flatten() {
        response = response.header(name, value.as_str().unwrap_or_default());
    }
    response
        .body(answer["body"].as_str().unwrap_or_default().to_owned())
        .doing("run api")
}

impl Stack {
    /// Sends the `api` function a command, and gives the status and the JSON of its response.
    ///
    /// # Errors
    ///
    /// If the path or the key could not be in an HTTP request.
    pub async fn post(
        &self,
        path: &str,
        idempotency_key: &str,
        body: &str,
    ) -> Result<(u16, Value), Error> {
        let request = Request::post(path).header("idempotency-key", idempotency_key);
        self.send(request.body(body).doing("make the request")?)
            .await
    }

    /// Asks the `api` function for a row, and gives the status and the JSON of its response.
    ///
    /// # Errors
    ///
    /// If the path could not be in an HTTP request.
    pub async fn get(&self, path: &str) -> Result<(u16, Value), Error> {
        self.send(Request::get(path).body("").doing("make the request")?)
            .await
    }

    async fn send(&self, request: Request<&str>) -> Result<(u16, Value), Error> {
        let (api, body) = (&self.handlers.api, request.body().as_bytes());
        let response = call(
            api,
            request.method(),
            request.uri(),
            request.headers(),
            body,
        )
        .await?;
        let json = serde_json::from_str(response.body()).doing("read the response")?;
        Ok((response.status().as_u16(), json))
    }
}

/// Serves until it is dropped.
pub(super) struct Listener {
    pub url: String,
    task: JoinHandle<std::io::Result<()>>,
}

impl Listener {
    pub async fn start(api: Arc<Api>, port: u16) -> Result<Self, Error> {
        let step = format!("listen on 127.0.0.1:{port}");
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .await
            .doing(&step)?;
        let url = format!("http://{}", socket.local_addr().doing(&step)?);
        let respond = async |State(api): State<Arc<Api>>,
                             method: Method,
                             uri: Uri,
                             headers: HeaderMap,
                             body: Bytes| {
            let response = call(&api, &method, &uri, &headers, &body).await;
            response.map_err(|error| (StatusCode::BAD_GATEWAY, error.cause()))
        };
        let router = Router::new()
            .fallback(respond)
            .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES));
        let task = tokio::spawn(axum::serve(socket, router.with_state(api)).into_future());
        Ok(Self { url, task })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}
