//! The template's functions, each with the template's variables, on the embedded services. They
//! are taken down every path, and what they ask of AWS and what they measure is kept.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_sdk_dynamodb::types::AttributeValue;
use foldstream_lambda::{
    Api, Backfill, Config, Mirror, Outbox, Projector, Publisher, Relay, Wiring, prepare,
};
use foldstream_local::{Fault, Request, Service, Services, StreamPoller, When};
use foldstream_log::{Append, DynamoLog, EventLog, NewEvent, PostgresLog, PostgresOptions};
use foldstream_projection::{Application, Feed, RetryPolicy, Settings, store::DynamoViews};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::template::{QUEUE, TOPIC, Template, one_or_many};
use crate::variants::{ADOPTING, MIRRORING, RELAYING, substitute};

const ACCOUNT: &str = "us-east-1:000000000000";
const FED: [&str; 3] = ["Publisher", "Projector", "Subscriber"];

pub struct Rehearsal {
    pub stack: Template,
    /// By the name of the function's resource.
    pub requests: BTreeMap<String, Vec<Request>>,
    pub metrics: Vec<Value>,
}

/// The default stack, and the one that differs from it most.
pub async fn rehearsals() -> &'static [Rehearsal; 2] {
    static DONE: OnceCell<[Rehearsal; 2]> = OnceCell::const_new();
    DONE.get_or_init(async || {
        let other = [("ProjectorFeed", "queue"), ("PublishInOrder", "false")];
        let other = Template::written().with(&[&ADOPTING[..], &other].concat());
        [
            rehearse(Template::stack()).await,
            rehearse(other.unwrap()).await,
        ]
    })
    .await
}

/// The text that a value has here, where each resource is named after itself.
pub fn text(stack: &Template, value: &Value) -> String {
    if let Some(name) = value["Ref"].as_str().or(value["Fn::GetAtt"].as_str()) {
        return named(stack, name);
    }
    match one_or_many(&value["Fn::Sub"]) {
        [pattern, own @ ..] => substitute(pattern.as_str().unwrap(), |name| {
            let given = own.iter().find_map(|it| it.get(name));
            given.map_or_else(|| named(stack, name), |it| text(stack, it))
        }),
        [] => value.as_str().map_or_else(|| value.to_string(), Into::into),
    }
}

fn named(stack: &Template, reference: &str) -> String {
    match reference {
        "AWS::Partition" => return "aws".into(),
        "AWS::Region" => return "us-east-1".into(),
        "AWS::AccountId" => return "000000000000".into(),
        "AWS::StackName" => return "rehearsal".into(),
        name if !stack.parameter(name).is_null() => return text(stack, stack.parameter(name)),
        _ => {}
    }
    let (name, attribute) = reference.split_once('.').unwrap_or((reference, "Ref"));
    let resource = stack.resource(name);
    let fifo = resource.get("/FifoQueue") == true || resource.get("/FifoTopic") == true;
    let name = format!("{name}{}", if fifo { ".fifo" } else { "" });
    let service = resource.body["Type"].as_str().unwrap().split("::").nth(1);
    match (service.unwrap(), attribute) {
        ("DynamoDB", "Arn") => arn(Service::DynamoDb, &name),
        ("SNS", "Ref") => arn(Service::Sns, &name),
        ("SQS", "Arn") => arn(Service::Sqs, &name),
        // The SDK sends to its endpoint, whatever host a queue's URL names.
        ("SQS", "Ref") => format!("http://127.0.0.1/000000000000/{name}"),
        (_, "Ref" | "QueueName") => name,
        _ => format!("{name}.{attribute}"),
    }
}

pub fn arn(service: Service, name: &str) -> String {
    match service {
        Service::DynamoDb => format!("arn:aws:dynamodb:{ACCOUNT}:table/{name}"),
        Service::Sns => format!("arn:aws:sns:{ACCOUNT}:{name}"),
        Service::Sqs => format!("arn:aws:sqs:{ACCOUNT}:{name}"),
        other => panic!("no role allows a call to {other:?}"),
    }
}

/// The shop, retrying without a pause and parking an effect at its third failure.
fn application() -> Application {
    let mut settings = Settings::default();
    settings.notes = RetryPolicy::new(u32::MAX, Duration::ZERO, Duration::ZERO);
    settings.effects = RetryPolicy::new(3, Duration::ZERO, Duration::ZERO);
    foldstream_shop::application().with_settings(settings)
}

struct Stage {
    stack: Template,
    services: Services,
    table: String,
    stream: StreamPoller,
    requests: BTreeMap<String, Vec<Request>>,
    metrics: Arc<Mutex<Vec<Value>>>,
}

impl Stage {
    async fn new(stack: Template) -> Self {
        let services = Services::start().unwrap();
        let table = match stack.relays() {
            true => "unused".into(),
            false => named(&stack, stack.log()),
        };
        let log = DynamoLog::new(services.dynamodb(), &table);
        log.create_table().await.unwrap();
        let views = DynamoViews::new(services.dynamodb(), "ViewsTable");
        views.create_table().await.unwrap();
        for queue in stack.resources(QUEUE) {
            let name = named(&stack, &format!("{}.QueueName", queue.name));
            services.create_queue(&name, &[]).unwrap();
        }
        for topic in stack.resources(TOPIC) {
            let arn = named(&stack, topic.name);
            let name = arn.rsplit(':').next().unwrap();
            services.create_topic(name, &[]).unwrap();
        }
        Self {
            stream: StreamPoller::new(&services, &table).unwrap(),
            stack,
            services,
            table,
            requests: BTreeMap::new(),
            metrics: Arc::default(),
        }
    }

    /// Starts a function and invokes it once. Gives its response, or null if it failed.
    async fn invoke(&mut self, function: &str, payload: Value) -> Value {
        let name = format!("{function}Function");
        let own = &self.stack.body["Resources"][&name]["Properties"];
        let variables = [&self.stack.body["Globals"]["Function"], own]
            .into_iter()
            .filter_map(|from| from["Environment"]["Variables"].as_object())
            .flatten()
            // The embedded services keep no secrets, and the tests' server asks for no password.
            .filter(|(name, _)| !name.ends_with("_SECRET"))
            .map(|(name, value)| (name, text(&self.stack, value)));
        let metrics = self.metrics.clone();
        let wiring = &Wiring::new(Config::from_pairs(variables), self.services.sdk_config())
            .with_metrics(move |line| metrics.lock().unwrap().push(line.parse().unwrap()));

        let (shop, payload) = (application(), &payload.to_string());
        let end = Instant::now() + Duration::from_secs(60);
        self.services.record();
        let response = match function {
            "Setup" => json!(prepare(&shop, wiring).await.unwrap()),
            "Publisher" => {
                let publisher = Publisher::new(shop, wiring).await.unwrap();
                json!(publisher.handle(payload, end).await.ok())
            }
            "Relay" => {
                let relay = Relay::new(shop, wiring).await.unwrap();
                json!(
                    relay
                        .handle(payload, Instant::now() + Duration::from_secs(8))
                        .await
                        .unwrap()
                )
            }
            "Mirror" => {
                let mirror = Mirror::new(shop, wiring).await.unwrap();
                json!(mirror.handle(payload, end).await.unwrap())
            }
            "Outbox" => {
                let outbox = Outbox::new(shop, wiring).await.unwrap();
                json!(outbox.handle(payload, end).await.ok())
            }
            "Api" => {
                let api = Api::new(shop, wiring).await.unwrap();
                api.handle(payload, end).await.unwrap()
            }
            "Backfill" => {
                let backfill = Backfill::new(shop, wiring).await.unwrap();
                json!(backfill.handle(payload, end).await.ok())
            }
            _ => {
                let feed = match function {
                    "Projector" => Feed::Projector,
                    _ => Feed::Subscriber,
                };
                let projector = Projector::new(shop, feed, wiring).await.unwrap();
                json!(projector.handle(payload, end).await.ok())
            }
        };
        let requests = self.requests.entry(name).or_default();
        requests.extend(self.services.recorded());
        response
    }

    fn end(self) -> Rehearsal {
        let metrics = self.metrics.lock().unwrap().clone();
        Rehearsal {
            stack: self.stack,
            requests: self.requests,
            metrics,
        }
    }

    async fn deliver(&mut self, records: &[Value]) {
        for function in FED {
            let response = self.invoke(function, json!({ "Records": records })).await;
            assert_eq!(response, json!({ "batchItemFailures": [] }), "{function}");
        }
    }

    /// Appends an order of `items` items, and gives its events' stream records.
    async fn order(&mut self, id: &str, items: usize) -> Vec<Value> {
        let placed = NewEvent::new("order:placed", r#"{"customerId":"c"}"#);
        let item = r#"{"sku":"tea","quantity":1,"unitCents":5}"#;
        let items = vec![NewEvent::new("order:item-added", item); items];
        self.append(Append::new(id, "order").event(placed).events(items))
            .await
    }

    async fn append(&mut self, events: Append) -> Vec<Value> {
        let log = DynamoLog::new(self.services.dynamodb(), &self.table);
        log.append(events).await.unwrap();
        self.new_records()
    }

    fn new_records(&mut self) -> Vec<Value> {
        let mut records = self.stream.take_records().unwrap();
        records.retain(|record| record["dynamodb"]["NewImage"]["type"].is_object());
        records.sort_by_key(|record| record["dynamodb"]["Keys"]["sk"].to_string());
        records
    }

    async fn ordinary_events(&mut self) {
        let records = self.order("plain", 2).await;
        self.deliver(&records).await;
        let unwanted = ["order:cancelled", "order:cancelled", "order:rated"];
        let unwanted = unwanted.map(|kind| NewEvent::new(kind, "{}"));
        let records = self
            .append(Append::new("odd", "order").events(unwanted))
            .await;
        self.deliver(&records).await;

        let mut old = self.order("old", 1).await;
        for record in &mut old {
            let metadata = json!({ "timestamp": "2020-01-01T00:00:00Z" }).to_string();
            record["dynamodb"]["NewImage"]["metadata"]["S"] = metadata.into();
        }
        self.deliver(&old).await;
    }

    async fn gaps_conflicts_and_broken_records(&mut self) {
        let mut records = self.order("late", 2).await;
        let transaction = When::operation("TransactWriteItems");
        self.services.inject(transaction, Fault::Conflict);
        self.deliver(&records[2..]).await;
        records[0]["dynamodb"]["NewImage"]["metadata"]["S"] = "".into();
        self.deliver(&records[..1]).await;
        records[1]["dynamodb"]["Keys"]["pk"]["S"] = "SYSTEM#SPACE#another#late".into();
        self.deliver(&records[1..2]).await;
    }

    async fn a_hole_that_parks_and_heals(&mut self) {
        let records = self.order("holed", 2).await;
        let dynamodb = self.services.dynamodb();
        let removed = (dynamodb.delete_item().table_name(&self.table))
            .key("pk", AttributeValue::S("holed".into()))
            .key("sk", AttributeValue::N("2".into()))
            .return_values("ALL_OLD".into());
        let removed = removed.send().await.unwrap().attributes;
        self.deliver(&records[2..]).await;
        assert_eq!(self.invoke("Outbox", json!({})).await["streamsHealed"], 0);
        self.backfill("product-sales").await;

        let restore = dynamodb.put_item().table_name(&self.table);
        restore.set_item(removed).send().await.unwrap();
        self.stream.take_records().unwrap();
        let healed = self.invoke("Outbox", json!({})).await["streamsHealed"].as_u64();
        assert!(healed >= Some(3), "{healed:?}");
    }

    /// Gives the body of the response, which must be a success.
    async fn http(&mut self, method: &str, target: &str, body: &str) -> Value {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let request = json!({
            "rawPath": path, "rawQueryString": query, "headers": {"idempotency-key": body.len().to_string()},
            "requestContext": {"http": {"method": method}, "timeEpoch": 0}, "body": body,
        });
        let response = self.invoke("Api", request).await;
        assert_eq!(response["statusCode"], 200, "{response}");
        response["body"].as_str().unwrap().parse().unwrap()
    }

    /// The sweep appends for the timers, and the projector for the payment.
    async fn invoices_from_commands_to_their_timers(&mut self) {
        let issue = r#"{"issue":{"customerId":"c","cents":250,"dueAt":"2020-01-01T00:00:00Z"}}"#;
        for id in ["late", "paid"] {
            self.http("POST", &format!("/commands/invoice/{id}-invoice"), issue)
                .await;
        }
        let records = self.new_records();
        self.deliver(&records).await;
        assert_eq!(self.invoke("Outbox", json!({})).await["timersFired"], 2);
        let row = self
            .http(
                "GET",
                "/rows/open-invoices/late-invoice?after=late-invoice:2",
                "",
            )
            .await;
        assert_eq!(row["overdue"], true);

        self.http("POST", "/commands/invoice/paid-invoice", r#""pay""#)
            .await;
        let records = self.new_records();
        self.deliver(&records).await;
        assert_eq!(
            self.new_records()[0]["dynamodb"]["Keys"]["pk"]["S"],
            "loyalty-c"
        );
    }

    /// The payment comes after the timer has fired, and before its command.
    async fn a_command_that_is_rejected(&mut self) {
        let issued = NewEvent::new(
            "invoice:issued",
            r#"{"customerId":"c","cents":1,"dueAt":"2020-01-01T00:00:00Z"}"#,
        );
        let records = self
            .append(Append::new("raced", "invoice").event(issued))
            .await;
        self.deliver(&records).await;
        let commit = When::operation("TransactWriteItems")
            .on(&self.table)
            .always();
        self.services
            .inject(commit, Fault::Error("AccessDeniedException"));
        assert_eq!(self.invoke("Outbox", json!({})).await["timersFired"], 1);
        self.services.heal();
        self.append(Append::new("raced", "invoice").event(NewEvent::new("invoice:paid", "{}")))
            .await;
        assert_eq!(self.invoke("Outbox", json!({})).await["effectsSent"], 1);
    }

    async fn outages(&mut self) {
        let records = self.order("unlucky", 1).await;
        let refusal = Fault::Error("KMSAccessDenied");
        self.services
            .inject(When::service(Service::Sns).always(), refusal.clone());
        self.services
            .inject(When::service(Service::Sqs).always(), refusal);
        for function in FED {
            self.invoke(function, json!({ "Records": records })).await;
        }
        let mut parked = 0;
        for _ in 0..3 {
            let swept = self.invoke("Outbox", json!({})).await;
            parked += swept["effectsParked"].as_u64().unwrap();
        }
        assert_eq!(parked, 1);
        self.services.heal();
    }

    async fn backfill(&mut self, projection: &str) {
        let start = json!({ "projection": projection, "segments": [0, 1] });
        assert_eq!(
            self.invoke("Backfill", start).await["segments"],
            json!([0, 1])
        );
        for segment in [0, 1] {
            let work = json!({ "projection": projection, "segment": segment });
            assert_eq!(self.invoke("Backfill", work).await["done"], true);
        }
    }

    async fn streams_that_were_never_delivered(&mut self) {
        self.order("missed", 1).await;
        // Without its head item a stream's end is looked up.
        let head = (self
            .services
            .dynamodb()
            .delete_item()
            .table_name(&self.table))
        .key("pk", AttributeValue::S("missed".into()))
        .key("sk", AttributeValue::N("-1".into()));
        head.send().await.unwrap();
        self.backfill("open-orders").await;
        assert_eq!(self.invoke("Outbox", json!({})).await["effectsSent"], 1);
    }
}

async fn rehearse(stack: Template) -> Rehearsal {
    let mut stage = Stage::new(stack).await;
    stage.invoke("Setup", Value::Null).await;
    stage.ordinary_events().await;
    stage.gaps_conflicts_and_broken_records().await;
    stage.a_hole_that_parks_and_heals().await;
    stage.invoices_from_commands_to_their_timers().await;
    stage.a_command_that_is_rejected().await;
    stage.outages().await;
    stage.streams_that_were_never_delivered().await;
    stage.end()
}

/// Of setup, the relay and the mirror alone.
pub async fn rehearsal_on_postgres() -> &'static Rehearsal {
    static DONE: OnceCell<Rehearsal> = OnceCell::const_new();
    DONE.get_or_init(async || {
        let server = std::env::var("FOLDSTREAM_TEST_DATABASE_URL").unwrap();
        let name = format!("rehearsal_{}", std::process::id());
        let admin = PostgresOptions::new(&server).open().await.unwrap();
        admin.query(&format!("CREATE DATABASE {name}"), &[]).await.unwrap();
        let url = format!("{server}{}dbname={name}", if server.contains('?') { '&' } else { '?' });
        let urls = [("EventsDatabaseUrl", &*url), ("MirrorDatabaseUrl", &*url)];
        let stack = Template::written().with(&[&RELAYING[..], &MIRRORING, &urls].concat());

        let mut stage = Stage::new(stack.unwrap()).await;
        stage.invoke("Setup", Value::Null).await;
        let log = PostgresLog::connect(&url).await.unwrap();
        log.append(Append::new("o", "order").event(NewEvent::new("order:placed", "{}"))).await.unwrap();
        let lost = "INSERT INTO evt_events__evt_fs_relay VALUES ('never-there', 1)";
        PostgresOptions::new(&url).open().await.unwrap().query(lost, &[]).await.unwrap();
        assert_eq!(stage.invoke("Relay", json!({})).await["finished"], 2);

        let removal = |key: &str, sort| {
            let keys = json!({"pk": {"S": format!("row#open-orders#1#{key}")}, "sk": sort});
            json!({"eventSource": "aws:dynamodb", "eventName": "REMOVE", "dynamodb": {"Keys": keys, "SequenceNumber": key}})
        };
        let row = || json!({"S": "row"});
        for records in [vec![removal("1", row())], vec![removal("2", row()), removal("3", row()), removal("4", json!({"N": "1"}))]] {
            assert_eq!(stage.invoke("Mirror", json!({"Records": records})).await["batchItemFailures"], json!([]));
        }
        stage.end()
    })
    .await
}
