//! The tables' keys and indexes, and the log's stream.

use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::types::{KeySchemaElement, KeyType, StreamViewType, TableDescription};
use foldstream_lambda::{Config, LogLocation, Wiring};

use super::{Check, Verdict, failed, unchecked};
use crate::deployed::why;
use crate::error::Result;
use crate::output::count;

/// DynamoDB throttles a shard that has more readers.
const MAX_READERS: usize = 2;
const LOG_KEYS: &str = "pk (S), sk (N)";
const VIEW_KEYS: &str = "pk (S), sk (S)";
/// Each index with its keys, and how bad it is to lack it. An outbox table needs only the first.
const INDEXES: [(&str, &str, Verdict); 3] = [
    ("sweep", "_sweep (S), _due (N)", Verdict::Problem),
    ("index1", "_index1pk (S), _index1sk (S)", Verdict::Warning),
    ("index2", "_index2pk (S), _index2sk (S)", Verdict::Warning),
];

pub(super) async fn check(wiring: &Wiring, index_slots: usize) -> Result<Vec<Check>> {
    let (config, mut checks) = (wiring.config(), Vec::new());
    if let LogLocation::Table(table) = config.log()?
        && let Some(table) = describe(wiring, "events table", &table, LOG_KEYS, &mut checks).await
    {
        checks.extend(followed(wiring, "stream", "events", &table).await);
    }
    let views = config
        .get("VIEWS_TABLE")
        .map(|_| config.views_table())
        .transpose()?;
    if views.is_none() {
        checks.push(unchecked("views table", "VIEWS_TABLE is not set"));
    }
    for (name, table, wanted) in [
        ("views table", views, &INDEXES[..=index_slots]),
        ("outbox table", config.outbox_table()?, &INDEXES[..1]),
    ] {
        if let Some(table) = table.filter(|_| wiring.sdk().region().is_some())
            && let Some(table) = describe(wiring, name, &table, VIEW_KEYS, &mut checks).await
        {
            checks.extend(
                wanted
                    .iter()
                    .filter_map(|wanted| lacking_index(name, &table, *wanted)),
            );
            // A restored table has no stream, and the mirror would then stand still with no alarm.
            if name == "views table" && crate::databases::has_mirror(wiring) {
                checks.extend(followed(wiring, "views stream", "views", &table).await);
            }
        }
    }
    Ok(checks)
}

async fn describe(
    wiring: &Wiring,
    name: &str,
    table: &str,
    wanted: &str,
    checks: &mut Vec<Check>,
) -> Option<TableDescription> {
    let reply = Client::new(wiring.sdk())
        .describe_table()
        .table_name(table)
        .send()
        .await;
    let described = reply
        .map_err(|error| checks.push(failed(name, table, error)))
        .ok()?
        .table?;
    checks.push(match keys(&described, described.key_schema()) {
        found if found == wanted => {
            Verdict::Ok.on(name, format_args!("{table} has the keys {found}"))
        }
        found => Verdict::Problem.on(
            name,
            format_args!("{table} has the keys {found}, and needs {wanted}"),
        ),
    });
    Some(described)
}

fn keys(table: &TableDescription, schema: &[KeySchemaElement]) -> String {
    let key = |role: &KeyType| {
        let name = schema
            .iter()
            .find(|key| key.key_type() == role)?
            .attribute_name();
        let defined = table
            .attribute_definitions()
            .iter()
            .find(|it| it.attribute_name() == name)?;
        Some(format!("{name} ({})", defined.attribute_type()))
    };
    Vec::from_iter([KeyType::Hash, KeyType::Range].iter().filter_map(key)).join(", ")
}

fn lacking_index(
    name: &str,
    table: &TableDescription,
    (index, wanted, verdict): (&str, &str, Verdict),
) -> Option<Check> {
    let found = table
        .global_secondary_indexes()
        .iter()
        .find(|it| it.index_name() == Some(index));
    let is_right = found.is_some_and(|found| keys(table, found.key_schema()) == wanted);
    (!is_right).then(|| {
        verdict.on(
            name,
            format_args!("it lacks the index {index} with the keys {wanted}"),
        )
    })
}

fn view_type(table: &TableDescription) -> Option<&StreamViewType> {
    table
        .stream_specification()
        .filter(|stream| stream.stream_enabled())?
        .stream_view_type()
}

/// A table's stream, and who reads it.
async fn followed(wiring: &Wiring, name: &str, kind: &str, table: &TableDescription) -> Vec<Check> {
    let mut checks = vec![stream(name, kind, table)];
    if let Some(arn) = table
        .latest_stream_arn()
        .filter(|_| view_type(table).is_some())
    {
        checks.push(readers(wiring, &format!("{name} readers"), arn).await);
    }
    checks
}

fn stream(name: &str, kind: &str, table: &TableDescription) -> Check {
    match view_type(table) {
        Some(view @ (StreamViewType::NewImage | StreamViewType::NewAndOldImages)) => {
            Verdict::Ok.on(name, format_args!("its view is {view}"))
        }
        Some(view) => Verdict::Problem.on(
            name,
            format_args!("its view is {view}, which lacks the event; use NEW_IMAGE"),
        ),
        None => Verdict::Problem.on(
            name,
            format_args!("the {kind} table has none; turn it on with NEW_IMAGE"),
        ),
    }
}

/// Only Lambda's mappings can be counted. Pipes and other consumers do not register anywhere.
async fn readers(wiring: &Wiring, name: &str, stream: &str) -> Check {
    let mut settings = aws_sdk_lambda::config::Builder::from(wiring.sdk());
    // Older releases of this client do not read their own endpoint variable.
    if let Some(url) = Config::from_env().get("AWS_ENDPOINT_URL_LAMBDA") {
        settings = settings.endpoint_url(url);
    }
    let request = aws_sdk_lambda::Client::from_conf(settings.build()).list_event_source_mappings();
    let mappings = match request
        .event_source_arn(stream)
        .into_paginator()
        .items()
        .send()
        .try_collect()
        .await
    {
        Ok(mappings) => mappings,
        Err(error) => return unchecked(name, why(error)),
    };
    let (mut on, mut off) = (Vec::new(), Vec::new());
    for mapping in &mappings {
        let arn = mapping.function_arn().unwrap_or_default();
        let function = arn
            .split_once(":function:")
            .map_or(arn, |(_, function)| function);
        let is_off = matches!(mapping.state(), Some("Disabled" | "Disabling" | "Deleting"));
        (if is_off { &mut off } else { &mut on }).push(function);
    }
    let reading = format!("{} ({})", count(on.len(), "Lambda mapping"), on.join(", "));
    if on.len() > MAX_READERS {
        Verdict::Problem.on(
            name,
            format_args!(
                "{reading}; over {MAX_READERS} are throttled, so feed the others from a queue"
            ),
        )
    } else if !off.is_empty() {
        Verdict::Warning.on(
            name,
            format_args!("{reading}, and turned off: {}", off.join(", ")),
        )
    } else if on.is_empty() {
        Verdict::Warning.on(name, "no Lambda mapping reads the stream")
    } else {
        Verdict::Ok.on(name, reading)
    }
}
