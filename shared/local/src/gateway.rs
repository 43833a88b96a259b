//! The one port: counts each call, applies the rules, and hands it to its service.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::HeaderMap;
use axum::routing::put;
use dynoxide::Database;
use serde_json::{Value, json};

use crate::broker::Broker;
use crate::contention::{self, Contention};
use crate::dynamodb::Upstream;
use crate::fault::{self, START_KEY};
use crate::reply::Reply;
use crate::request::{list, members};
use crate::rules::{Action, Rules};
use crate::{Counts, Fault, Request, Service, lock};

/// DynamoDB's limit, which is the highest of the services here.
const MAX_REQUEST_BYTES: usize = 16 * 1024 * 1024;
/// Takes the answer of a CloudFormation custom resource.
pub(crate) const RESPONSE_PATH: &str = "/cloudformation-response";
const LONG_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct Gateway {
    pub counts: Mutex<Counts>,
    /// `None` until recording is asked for, since it keeps every body.
    pub recorded: Mutex<Option<Vec<Request>>>,
    pub rules: Mutex<Rules>,
    pub broker: Mutex<Broker>,
    pub contention: Mutex<Contention>,
    pub database: Database,
    dynamodb: Upstream,
}

impl Gateway {
    pub fn new(endpoint: String, database: Database, dynamodb: Upstream) -> Self {
        Self {
            counts: Mutex::default(),
            recorded: Mutex::default(),
            rules: Mutex::default(),
            contention: Mutex::default(),
            broker: Mutex::new(Broker::new(endpoint)),
            database,
            dynamodb,
        }
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new()
            .route(RESPONSE_PATH, put(async |_: Bytes| ()))
            .fallback(answer)
            .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
            .with_state(self)
    }

    async fn handle(&self, request: Request, bytes: Bytes) -> Reply {
        lock(&self.counts).add_call(&request);
        if let Some(recorded) = lock(&self.recorded).as_mut() {
            recorded.push(request.clone());
        }
        let action = lock(&self.rules).pick(&request);
        let reply = match action {
            None => self.apply(&request, Some(bytes)).await,
            Some(Action::Fail(fault)) => self.fail(&fault, &request, bytes).await,
            Some(Action::HoldRequest(gate)) => {
                gate.pass().await;
                self.apply(&request, Some(bytes)).await
            }
            Some(Action::HoldReply(gate)) => {
                let reply = self.apply(&request, Some(bytes)).await;
                gate.pass().await;
                reply
            }
        };
        lock(&self.counts).add_items(&request, &reply);
        reply
    }

    async fn fail(&self, fault: &Fault, request: &Request, bytes: Bytes) -> Reply {
        if let Some(reply) = fault.instead(request) {
            return reply;
        }
        match fault {
            Fault::Unprocessed(count) => return self.apply_partly(request, *count).await,
            Fault::ShortPage(items) if request.body.is_object() => {
                let mut short = request.clone();
                let asked = short.body["Limit"].as_u64().unwrap_or(u64::MAX);
                short.body["Limit"] = asked.min(*items as u64).into();
                return self.apply(&short, None).await;
            }
            Fault::Entries(entries) => return lock(&self.broker).call(request, Some(entries)),
            Fault::Delay(delay) => tokio::time::sleep(*delay).await,
            _ => {}
        }
        let reply = self.apply(request, Some(bytes)).await;
        match fault {
            Fault::LoseReply => fault::unavailable(request.service),
            Fault::Rewrite(edit) => reply.edit(|body| edit.0(request, body)),
            _ => reply,
        }
    }

    async fn apply_partly(&self, request: &Request, unprocessed: usize) -> Reply {
        let mut rest = request.clone();
        let withheld = fault::withhold(&mut rest.body, unprocessed);
        let reply = match members(&rest.body["RequestItems"]).next() {
            Some(_) => self.apply(&rest, None).await,
            None => Reply::json(200, &json!({"Responses": {}})),
        };
        let field = match request.operation.as_str() {
            "BatchGetItem" => "UnprocessedKeys",
            _ => "UnprocessedItems",
        };
        reply.edit(|body| body[field] = withheld)
    }

    /// `bytes` is the body as it was sent, if the request has not been changed since.
    async fn apply(&self, request: &Request, mut bytes: Option<Bytes>) -> Reply {
        if !matches!(request.service, Service::DynamoDb | Service::Streams) {
            return self.call_broker(request).await;
        }
        if request.body["ExclusiveStartKey"].get(START_KEY).is_some() {
            let rest = members(&request.body).filter(|(name, _)| *name != "ExclusiveStartKey");
            let body: Value = rest.map(|(name, value)| (name, value.clone())).collect();
            bytes = Some(body.to_string().into());
        }
        let bytes = bytes.unwrap_or_else(|| request.body.to_string().into());
        let hold = lock(&self.contention).hold;
        if hold.is_zero() || !contention::is_write(request) {
            return self.dynamodb.call(request, bytes).await;
        }
        for table in &request.resources {
            self.learn_keys(request, table).await;
        }
        let holding = match lock(&self.contention).begin(request) {
            Ok(holding) => holding,
            Err(refusal) => return refusal,
        };
        if holding.is_some() {
            tokio::time::sleep(hold).await;
        }
        let reply = self.dynamodb.call(request, bytes).await;
        holding
            .into_iter()
            .for_each(|it| lock(&self.contention).end(it));
        reply
    }

    async fn learn_keys(&self, request: &Request, table: &str) {
        if lock(&self.contention).keys.contains_key(table) {
            return;
        }
        let describe = Request {
            operation: "DescribeTable".into(),
            ..request.clone()
        };
        let reply = self
            .dynamodb
            .call(&describe, json!({"TableName": table}).to_string().into())
            .await;
        let described: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        let keys = list(&described["Table"]["KeySchema"]).iter();
        let names: Vec<_> = keys
            .filter_map(|it| Some(it["AttributeName"].as_str()?.to_owned()))
            .collect();
        lock(&self.contention)
            .keys
            .extend((!names.is_empty()).then(|| (table.to_owned(), names)));
    }

    async fn call_broker(&self, request: &Request) -> Reply {
        let seconds = match request.operation.as_str() {
            "ReceiveMessage" => lock(&self.broker).patience(&request.body),
            _ => 0,
        };
        let until = Instant::now() + Duration::from_secs(seconds);
        loop {
            let reply = lock(&self.broker).call(request, None);
            if reply.body != "{}" || Instant::now() >= until {
                return reply;
            }
            tokio::time::sleep(LONG_POLL_INTERVAL).await;
        }
    }
}

async fn answer(State(gateway): State<Arc<Gateway>>, headers: HeaderMap, bytes: Bytes) -> Reply {
    let Some(request) = Request::parse(&headers, &bytes) else {
        return unknown_service();
    };
    // A task of its own: as on AWS, a call takes effect even if its client has given up.
    let service = request.service;
    let call = tokio::spawn(async move { gateway.handle(request, bytes).await });
    call.await.unwrap_or_else(|_| fault::unavailable(service))
}

fn unknown_service() -> Reply {
    let message = "the embedded stack answers only for DynamoDB, SNS, SQS and EventBridge";
    Reply::error(Service::DynamoDb, 400, "UnknownOperationException", message)
}
