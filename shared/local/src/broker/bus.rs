//! EventBridge: buses, and rules whose targets are queues.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::entry::{self, MAX_ENTRIES};
use super::{
    ACCOUNT, Accepted, Broker, Intake, REGION, Refusal, arn, refuse, text, timestamp, unsupported,
};
use crate::Pattern;
use crate::fault::EntryFault;
use crate::request::{list, short_name};

/// A call stays below this: the smaller reading of AWS's "1 MB".
const BYTES_BOUND: usize = 1_000_000;
const TIME_BYTES: usize = 14;
const MAX_DETAIL_TYPE_CHARS: usize = 128;
const NOT_FOUND: &str = "ResourceNotFoundException";

#[derive(Default)]
pub(crate) struct Bus {
    pub(super) intake: Intake,
    rules: BTreeMap<String, Rule>,
}

struct Rule {
    pattern: Pattern,
    /// Queues by target id.
    targets: BTreeMap<String, String>,
}

fn bus_arn(name: &str) -> String {
    arn("events", &format!("event-bus/{name}"))
}

fn bus_name<'a>(body: &'a Value, field: &str) -> &'a str {
    body[field].as_str().map_or("default", short_name)
}

impl Broker {
    pub(super) fn event_bridge(
        &mut self,
        operation: &str,
        body: &Value,
        fault: Option<&EntryFault>,
    ) -> Result<Value, Refusal> {
        let name = text(body, "Name");
        let summary = |name: &str| json!({"Name": name, "Arn": bus_arn(name)});
        match operation {
            "PutEvents" => self.put_events(list(&body["Entries"]), fault),
            "CreateEventBus" if self.buses.contains_key(name) => {
                refuse("ResourceAlreadyExistsException", "The bus exists.")
            }
            "CreateEventBus" => {
                self.buses.insert(name.into(), Bus::default());
                Ok(json!({"EventBusArn": bus_arn(name)}))
            }
            "DescribeEventBus" => {
                self.bus(bus_name(body, "Name"))?;
                Ok(summary(bus_name(body, "Name")))
            }
            "ListEventBuses" => {
                let buses = self.buses.keys().map(|name| summary(name));
                Ok(json!({"EventBuses": buses.collect::<Value>()}))
            }
            "PutRule" => {
                let pattern = Pattern::parse(text(body, "EventPattern"))
                    .or_else(|error| refuse("InvalidEventPatternException", error.cause()))?;
                let rules = &mut self.bus(bus_name(body, "EventBusName"))?.rules;
                let targets = rules
                    .remove(name)
                    .map(|old| old.targets)
                    .unwrap_or_default();
                rules.insert(name.into(), Rule { pattern, targets });
                Ok(json!({"RuleArn": arn("events", &format!("rule/{name}"))}))
            }
            "PutTargets" => self.put_targets(body),
            _ => unsupported(operation),
        }
    }

    fn bus(&mut self, name: &str) -> Result<&mut Bus, Refusal> {
        match self.buses.get_mut(name) {
            Some(bus) => Ok(bus),
            None => refuse(NOT_FOUND, format!("Event bus {name} does not exist.")),
        }
    }

    fn put_targets(&mut self, body: &Value) -> Result<Value, Refusal> {
        let bus = self.bus(bus_name(body, "EventBusName"))?;
        let Some(rule) = bus.rules.get_mut(text(body, "Rule")) else {
            return refuse(NOT_FOUND, "The rule does not exist.");
        };
        for target in list(&body["Targets"]) {
            let queue = text(target, "Arn");
            if queue.split(':').nth(2) != Some("sqs") || queue.ends_with(".fifo") {
                return unsupported("targets other than standard queues");
            }
            rule.targets.insert(text(target, "Id").into(), queue.into());
        }
        Ok(json!({"FailedEntryCount": 0, "FailedEntries": []}))
    }

    fn put_events(
        &mut self,
        entries: &[Value],
        fault: Option<&EntryFault>,
    ) -> Result<Value, Refusal> {
        let invalid = |message| refuse("ValidationException", message);
        let long = |entry| text(entry, "DetailType").chars().count() > MAX_DETAIL_TYPE_CHARS;
        if !(1..=MAX_ENTRIES).contains(&entries.len()) {
            return invalid("A call takes 1 to 10 entries.");
        } else if entries.iter().any(long) {
            return invalid("DetailType takes at most 128 characters.");
        } else if entries.iter().map(bytes).sum::<usize>() >= BYTES_BOUND {
            return invalid("Total size of the entries in the request is over the limit.");
        }
        let results = entries.iter().enumerate().map(|(index, entry)| {
            let put = entry::injected(fault, index, text(entry, "Detail"));
            match put.and_then(|()| self.put_event(entry)) {
                Ok(id) => json!({"EventId": id}),
                Err(why) => json!({"ErrorCode": why.code, "ErrorMessage": why.message}),
            }
        });
        let results: Vec<Value> = results.collect();
        let failed = results.iter().filter(|result| result["EventId"].is_null());
        Ok(json!({"FailedEntryCount": failed.count(), "Entries": results}))
    }

    fn put_event(&mut self, entry: &Value) -> Result<String, Refusal> {
        let required = ["Source", "DetailType", "Detail"];
        if let Some(field) = required.iter().find(|field| text(entry, field).is_empty()) {
            return refuse("InvalidArgument", format!("Parameter {field} is required."));
        }
        if text(entry, "Source").starts_with("aws.") {
            return refuse("NotAuthorizedForSourceException", "The source is reserved.");
        }
        let detail = text(entry, "Detail");
        if !serde_json::from_str(detail).is_ok_and(|d: Value| d.is_object() && fits_i64(&d)) {
            return refuse("MalformedDetail", "Detail is malformed.");
        }
        let id = self.next_id();
        let outer = json!({
            "version": "0",
            "id": id,
            "detail-type": entry["DetailType"],
            "source": entry["Source"],
            "account": ACCOUNT,
            "time": format!("{:.0}", timestamp(self.now())),
            "region": REGION,
            "resources": list(&entry["Resources"]),
        });
        // Spliced in as text, so that its numbers keep their digits.
        let body = format!(r#"{{"detail":{detail},{}"#, &outer.to_string()[1..]);
        let event = Arc::new(Accepted {
            id: id.clone(),
            body,
            ..Accepted::default()
        });
        // An event for a bus that does not exist is reported as sent, as it is on AWS.
        if let Ok(bus) = self.bus(bus_name(entry, "EventBusName")) {
            bus.intake.keep(&event);
            let rules = bus
                .rules
                .values()
                .filter(|rule| rule.pattern.matches(&event.json()));
            let queues: Vec<_> = rules
                .flat_map(|rule| rule.targets.values().cloned())
                .collect();
            for queue in queues {
                self.forward(&queue, Accepted::clone(&event));
            }
        }
        Ok(id)
    }
}

fn bytes(entry: &Value) -> usize {
    let fields = ["Source", "DetailType", "Detail"].map(|field| text(entry, field));
    let resources = list(&entry["Resources"]).iter().filter_map(Value::as_str);
    let time = if entry["Time"].is_null() {
        0
    } else {
        TIME_BYTES
    };
    time + fields
        .into_iter()
        .chain(resources)
        .map(str::len)
        .sum::<usize>()
}

/// Sees integers up to 2^64; the JSON reader has made floats of larger ones.
fn fits_i64(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.is_i64() || number.is_f64(),
        Value::Array(items) => items.iter().all(fits_i64),
        Value::Object(fields) => fields.values().all(fits_i64),
        _ => true,
    }
}
