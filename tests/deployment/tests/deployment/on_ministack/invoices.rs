//! An invoice, from a command over HTTP to the event of its timer.

use std::io::{Read as _, Write};
use std::net::TcpStream;

use foldstream_log::{EventLog, Read};
use serde_json::{Value, json};

use super::aws::{Aws, endpoint, eventually};
use super::stack::Stack;

/// ministack looks for a signature, and does not check it.
const SIGNED: &str = "Authorization: AWS4-HMAC-SHA256 Credential=local/20300101/us-east-1/lambda/aws4_request, SignedHeaders=host, Signature=0\r\n";

/// The URL names a host of AWS's, so the request goes to ministack's own path for it.
fn http(stack: &Stack, method: &str, path: &str, headers: &str, body: &str) -> (u16, Value) {
    let (id, _) = stack
        .output("ApiUrl")
        .trim_start_matches("https://")
        .split_once('.')
        .unwrap();
    let address = endpoint().replace("http://", "");
    let mut socket = TcpStream::connect(&address).unwrap();
    let headers = format!(
        "{headers}Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {}",
        body.len()
    );
    write!(
        socket,
        "{method} /_aws/lambda-url/{id}{path} HTTP/1.0\r\n{headers}\r\n\r\n{body}"
    )
    .unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    let (_, body) = response.split_once("\r\n\r\n").unwrap();
    (
        response[9..12].parse().unwrap(),
        body.parse().unwrap_or_else(|_| panic!("{response}")),
    )
}

#[tokio::test]
#[ignore = "needs sam and ministack: run scripts/test build deploy"]
async fn an_invoice_that_is_issued_over_http_becomes_overdue_and_earns_points_when_paid() {
    let aws = Aws::connect();
    let stack = Stack::shared(&aws).await;
    let command = |key: &str, body: &str| {
        http(
            stack,
            "POST",
            "/commands/invoice/inv-1",
            &format!("{SIGNED}Idempotency-Key: {key}\r\n"),
            body,
        )
    };
    let types = async |id: &str| {
        let events = stack.log(&aws).read_all(Read::new(id)).await.unwrap();
        Vec::from_iter(events.into_iter().map(|it| it.event_type))
    };
    let due = foldstream_projection::Timestamp::now() + std::time::Duration::from_secs(5);
    let issue = &json!({"issue": {"customerId": "c-9", "cents": 2500, "dueAt": due}}).to_string();
    assert_eq!(
        http(stack, "POST", "/commands/invoice/inv-1", "", issue).0,
        403
    );
    for is_repeat in [false, true] {
        assert_eq!(
            command("issue", issue),
            (200, json!({"position": "inv-1:1", "repeat": is_repeat}))
        );
    }
    let (_, row) = http(
        stack,
        "GET",
        "/rows/open-invoices/inv-1?after=inv-1:1",
        SIGNED,
        "",
    );
    assert_eq!(row["owedCents"], 2500);

    // The schedule would sweep too, but only once a minute.
    let outbox = aws.physical_id("shared", "OutboxFunction").await;
    let after_a_sweep = async || {
        aws.invoke(&outbox, &json!({})).await;
        types("inv-1").await
    };
    eventually(
        "the timer's event",
        ["invoice:issued", "invoice:overdue"],
        after_a_sweep,
    )
    .await;
    let overdue = stack
        .log(&aws)
        .read_all(Read::new("inv-1"))
        .await
        .unwrap()
        .remove(1);
    assert!(overdue.time().unwrap().as_second() >= due.as_second());

    assert_eq!(command("pay", r#""pay""#).1["position"], "inv-1:3");
    eventually("the points", ["loyalty:earned"], async || {
        types("loyalty-c-9").await
    })
    .await;
}
