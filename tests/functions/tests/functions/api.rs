//! Commands and rows over HTTP.

use base64::Engine as _;
use foldstream_lambda::{Api, ErrorKind};
use foldstream_local::{Fault, When};
use foldstream_log::{EventLog, Read};
use serde_json::{Value, json};

use crate::world::*;

const ISSUE: &str = r#"{"issue":{"customerId":"c","cents":250,"dueAt":"2999-01-01T00:00:00Z"}}"#;
const PATH: &str = "/commands/invoice/i";

/// A request as a function URL hands it over. `line` is the method and the path with its query.
fn request(line: &str, key: Option<&str>, body: impl AsRef<[u8]>) -> Value {
    let (method, target) = line.split_once(' ').unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let mut headers =
        json!({"host": "abc.lambda-url.us-east-1.on.aws", "traceparent": "00-1-2-01"});
    if let Some(key) = key {
        headers["idempotency-key"] = key.into();
    }
    json!({
        "version": "2.0", "routeKey": "$default", "rawPath": path, "rawQueryString": query, "headers": headers,
        "requestContext": {
            "authorizer": {"iam": {"userArn": "arn:aws:iam::000000000000:role/billing"}},
            "http": {"method": method, "path": path}, "stage": "$default", "timeEpoch": 0,
        },
        "body": base64::engine::general_purpose::STANDARD.encode(body), "isBase64Encoded": true,
    })
}

struct Client(World, Api);

impl Client {
    async fn new() -> Self {
        let world = World::new().await;
        let api = Api::new(foldstream_shop::application(), &world.wiring())
            .await
            .unwrap();
        Self(world, api)
    }

    async fn send(&self, request: Value) -> (u64, Value) {
        let response = self
            .1
            .handle(&request.to_string(), deadline())
            .await
            .unwrap();
        (
            response["statusCode"].as_u64().unwrap(),
            response["body"].as_str().unwrap().parse().unwrap(),
        )
    }

    async fn post(&self, key: &str, body: impl AsRef<[u8]>) -> (u64, Value) {
        self.send(request(&format!("POST {PATH}"), Some(key), body))
            .await
    }

    async fn get(&self, path: &str) -> (u64, Value) {
        self.send(request(&format!("GET {path}"), None, "")).await
    }
}

#[tokio::test]
async fn a_command_takes_effect_once_however_it_is_written_and_its_key_is_for_it_alone() {
    let client = Client::new().await;
    assert_eq!(
        client.post("k", ISSUE).await,
        (200, json!({"position": "i:1", "repeat": false}))
    );
    assert_eq!(client.post("other", r#""pay""#).await.0, 200);
    let saved = "\u{feff}{ \"issue\": {\r\n\t\"dueAt\": \"2999-01-01T00:00:00Z\", \"cents\": 250, \"customerId\": \"c\" } }\r\n";
    for body in [ISSUE, saved] {
        assert_eq!(
            client.post("k", body).await,
            (200, json!({"position": "i:1", "repeat": true}))
        );
    }
    let (status, answer) = client.post("k", ISSUE.replace("250", "251")).await;
    assert!(
        status == 409
            && answer["error"]
                .as_str()
                .unwrap()
                .contains("a different request")
    );
    assert_eq!(
        client.post("third", r#""pay""#).await,
        (422, json!({"error": "the invoice is not open"}))
    );

    let events = client.0.log.read_all(Read::new("i")).await.unwrap();
    let metadata: Value = events[0].metadata.to_json().parse().unwrap();
    assert_eq!(
        json!([
            events.len(),
            metadata["commandId"],
            metadata["principalId"],
            metadata["trace"]
        ]),
        json!([2, "k", "arn:aws:iam::000000000000:role/billing", {"traceparent": "00-1-2-01"}])
    );
}

#[tokio::test]
async fn a_reader_that_names_its_position_sees_its_write_before_any_function_has_run() {
    let client = Client::new().await;
    for (id, in_url) in [
        ("i", "i"),
        ("a/b:é ?#%+", "a%2Fb%3A%C3%A9%20%3F%23%25%2B"),
        ("a/../b", "a/../b"),
    ] {
        let (_, answer) = client
            .send(request(
                &format!("POST /commands/invoice/{in_url}"),
                Some("a, b"),
                ISSUE,
            ))
            .await;
        assert_eq!(answer["position"], format!("{id}:1"));
        let row = format!("/rows/open-invoices/{in_url}");
        assert_eq!(client.get(&row).await.0, 404);
        let expected = json!({"invoiceId": id, "customerId": "c", "owedCents": 250, "dueAt": "2999-01-01T00:00:00Z", "overdue": false});
        assert_eq!(
            client.get(&format!("{row}?after={in_url}:1")).await,
            (200, expected)
        );
    }
    assert!(client.0.items_with("_key").await.is_empty());
}

#[tokio::test]
async fn bad_input_gets_a_4xx_that_names_the_cause_and_writes_nothing() {
    let client = Client::new().await;
    let (post, long) = (&format!("POST {PATH}"), &"x".repeat(3_000));
    let command = |body: &str| request(post, Some("k"), body);
    let get = |path: &str| request(&format!("GET {path}"), None, "");
    for (request, status, cause) in [
        (request(post, None, ISSUE), 400, "Idempotency-Key"),
        (request(post, Some(""), ISSUE), 400, "Idempotency-Key"),
        (request(post, Some(long), ISSUE), 400, "1 to 512"),
        (request(post, Some("é"), ISSUE), 400, "ASCII"),
        (command(""), 400, "not JSON"),
        (command("{issue}"), 400, "line 1 column 2"),
        (request(post, Some("k"), b"\xff\xfe{\0}\0"), 400, "not JSON"),
        (command(&"[".repeat(100_000)), 400, "not JSON"),
        (
            command(&ISSUE.replace("250", r#""250""#)),
            400,
            "issue.cents",
        ),
        (
            command(&ISSUE.replace("dueAt", "dueat")),
            400,
            "unknown field `dueat`",
        ),
        (
            command(&ISSUE.replace("250", r#"250,"cents":1"#)),
            400,
            "duplicate field `cents`",
        ),
        (command(r#""mark-overdue""#), 400, "unknown variant"),
        (
            command(&" ".repeat(256 * 1_024 + 1)),
            413,
            "the limit is 262144",
        ),
        (
            request("POST /commands/order/o", Some("k"), ISSUE),
            404,
            r#"there are ["invoice"]"#,
        ),
        (
            request("POST /commands/invoice/", Some("k"), ISSUE),
            400,
            "an entity id takes",
        ),
        (
            request("POST /commands/invoice/SYSTEM%23FEATURES", Some("k"), ISSUE),
            400,
            "reserved",
        ),
        (
            request("POST /commands/invoice/%FF", Some("k"), ISSUE),
            400,
            "not UTF-8",
        ),
        (get(PATH), 405, "takes POST"),
        (get("/"), 404, "the paths are"),
        (
            get("/rows/open-orders/o"),
            404,
            r#"there are ["open-invoices"]"#,
        ),
        (
            get(&format!("/rows/open-invoices/{long}")),
            400,
            "1 to 2048",
        ),
        (get("/rows/open-invoices/i?afer=i:1"), 400, "`after`"),
        (
            get("/rows/open-invoices/i?after=3"),
            400,
            "such as order-1:3",
        ),
        (
            get("/rows/open-invoices/i?after=i:9223372036854775807"),
            400,
            "the log has no event",
        ),
    ] {
        let (found, answer) = client.send(request).await;
        assert!(
            found == status && answer["error"].as_str().unwrap().contains(cause),
            "{cause}: {found} {answer}"
        );
    }
    assert_eq!(
        client.0.services.counts().operation("TransactWriteItems"),
        0
    );
    let error = client
        .1
        .handle(r#"{"Records":[]}"#, deadline())
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::RefusedPayload);
}

#[tokio::test]
async fn an_outage_is_a_503_after_which_the_same_key_works() {
    let client = Client::new().await;
    let services = &client.0.services;
    services.inject(When::any().always(), Fault::Error("InternalServerError"));
    assert_eq!(client.post("k", ISSUE).await.0, 503);
    assert_eq!(client.get("/rows/open-invoices/i").await.0, 503);
    services.heal();
    assert_eq!(client.post("k", ISSUE).await.1["position"], "i:1");
}
