//! The commands of whoever is on call.

mod aws;
mod doctor;
mod erase;
mod explain;
mod heal;
mod jobs;
mod parked;
mod postgres;
mod reading;
mod repair;
mod stack;

use std::io::{BufRead, BufReader};
use std::process::Child;

use aws_sdk_dynamodb::types::AttributeValue;
use foldstream_local::Stack;
use serde_json::Value;

use crate::backfill::undelivered;
use crate::{Ran, Variables, event, run, start};

/// Runs a command whose arguments hold no spaces.
fn cli(variables: &Variables, line: &str) -> Ran {
    run(variables, &Vec::from_iter(line.split(' ')), "")
}

fn spawn(variables: &Variables, line: &str) -> Child {
    start(variables, &Vec::from_iter(line.split(' ')), "")
}

/// A stack that has handled the day's events.
async fn delivered() -> (Stack, Variables) {
    let (mut stack, variables) = undelivered().await;
    stack.run_until_quiet().await.unwrap();
    (stack, variables)
}

fn append(variables: &Variables, events: impl IntoIterator<Item = String>) {
    run(
        variables,
        &["append", "-", "--allow-undecodable"],
        String::from_iter(events),
    )
    .ok();
}

fn placed(order: &str) -> String {
    event(order, "order:placed", r#"{"customerId":"c"}"#)
}

fn added(order: &str) -> String {
    event(
        order,
        "order:item-added",
        r#"{"sku":"mug","quantity":1,"unitCents":10}"#,
    )
}

/// The JSON Lines of a command that must fail.
#[track_caller]
fn failing_json(ran: Ran) -> Vec<Value> {
    assert_eq!(ran.code, Some(1), "{}{}", ran.out, ran.err);
    ran.out.lines().map(|line| line.parse().unwrap()).collect()
}

/// Some keys of each line, as words.
fn columns(lines: &[Value], keys: &[&str]) -> Vec<String> {
    let word = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let line = |line: &Value| Vec::from_iter(keys.iter().map(|key| word(&line[key]))).join(" ");
    lines.iter().map(line).collect()
}

fn status_of(variables: &Variables, consumer: &str) -> Value {
    let mut lines = cli(variables, "status --json").json_lines().into_iter();
    lines.find(|line| line["consumer"] == consumer).unwrap()
}

fn writes(stack: &Stack) -> usize {
    let counts = stack.services().counts();
    let writing = [
        "PutItem",
        "UpdateItem",
        "DeleteItem",
        "BatchWriteItem",
        "TransactWriteItems",
        "PublishBatch",
        "SendMessageBatch",
    ];
    writing.iter().map(|name| counts.operation(name)).sum()
}

/// Waits for the first line on standard error.
fn first_note(child: &mut Child) -> String {
    let mut line = String::new();
    BufReader::new(child.stderr.as_mut().unwrap())
        .read_line(&mut line)
        .unwrap();
    line
}

fn text(text: &str) -> AttributeValue {
    AttributeValue::S(text.into())
}

fn number(digits: impl ToString) -> AttributeValue {
    AttributeValue::N(digits.to_string())
}

/// Changes an item behind the engine's back.
async fn set(
    stack: &Stack,
    (table, pk, sk): (&str, &str, AttributeValue),
    name: &str,
    value: AttributeValue,
) {
    let update = stack.services().dynamodb().update_item().table_name(table);
    let update = update
        .key("pk", text(pk))
        .key("sk", sk)
        .update_expression("SET #name = :value");
    let update = update
        .condition_expression("attribute_exists(pk)")
        .expression_attribute_names("#name", name);
    update
        .expression_attribute_values(":value", value)
        .send()
        .await
        .unwrap();
}

async fn delete(stack: &Stack, (table, pk, sk): (&str, &str, AttributeValue)) {
    let delete = stack.services().dynamodb().delete_item().table_name(table);
    let delete = delete
        .key("pk", text(pk))
        .key("sk", sk)
        .condition_expression("attribute_exists(pk)");
    delete.send().await.unwrap();
}

fn row(pk: &str) -> (&str, &str, AttributeValue) {
    ("views", pk, text("row"))
}
