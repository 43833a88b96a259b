//! A strict stand-in for SNS, SQS and EventBridge.
//!
//! It states AWS's limits by itself and shares none with the sinks, so that it can catch them out.

mod bus;
mod entry;
mod queue;
mod sns;
mod sqs;
mod topic;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::fault::EntryFault;
use crate::reply::Reply;
use crate::request::{members, short_name};
use crate::{Request, Service};
pub use entry::Accepted;
pub(crate) use queue::Delivery;

pub(crate) const REGION: &str = "us-east-1";
pub(crate) const ACCOUNT: &str = "000000000000";
const DEDUPLICATION_MILLIS: u64 = 5 * 60 * 1000;
/// How many accepted messages a destination remembers, so that a long run has bounded memory.
const MAX_HISTORY: usize = 200_000;

/// An error as the service would answer it.
#[derive(Debug, thiserror::Error)]
#[error("{code}: {message}")]
pub(crate) struct Refusal {
    code: &'static str,
    message: String,
}

fn refuse<T>(code: &'static str, message: impl Into<String>) -> Result<T, Refusal> {
    let message = message.into();
    Err(Refusal { code, message })
}

fn unsupported<T>(operation: &str) -> Result<T, Refusal> {
    let message = format!("the embedded stack does not implement {operation}");
    refuse("InvalidAction", message)
}

pub(crate) struct Broker {
    endpoint: String,
    pub ahead: Duration,
    last_id: u64,
    topics: BTreeMap<String, topic::Topic>,
    queues: BTreeMap<String, queue::Queue>,
    pub buses: BTreeMap<String, bus::Bus>,
}

impl Broker {
    pub fn new(endpoint: String) -> Self {
        Self {
            endpoint,
            ahead: Duration::ZERO,
            last_id: 0,
            topics: BTreeMap::new(),
            queues: BTreeMap::new(),
            buses: BTreeMap::from([("default".into(), bus::Bus::default())]),
        }
    }

    /// Epoch milliseconds on the clock that tests can advance.
    pub fn now(&self) -> u64 {
        let real = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        u64::try_from(real.saturating_add(self.ahead).as_millis()).unwrap_or(u64::MAX)
    }

    pub fn accepted_since(&self, destination: &str, seen: &mut usize) -> Option<Vec<Accepted>> {
        let name = short_name(destination);
        let topic = self.topics.get(name).map(|topic| &topic.intake);
        let queue = self.queues.get(name).map(|queue| &queue.intake);
        let bus = self.buses.get(name).map(|bus| &bus.intake);
        let intake = match destination.split(':').nth(2) {
            Some("sns") => topic,
            Some("events") => bus,
            _ => queue.or(topic).or(bus),
        }?;
        let new = intake
            .history
            .iter()
            .skip(seen.saturating_sub(intake.forgotten));
        *seen = intake.forgotten + intake.history.len();
        Some(new.map(|message| Accepted::clone(message)).collect())
    }

    fn next_id(&mut self) -> String {
        self.last_id += 1;
        format!("00000000-0000-4000-8000-{:012}", self.last_id)
    }

    pub fn call(&mut self, request: &Request, fault: Option<&EntryFault>) -> Reply {
        let (operation, body) = (request.operation.as_str(), &request.body);
        let result = match request.service {
            Service::Sns => self.sns(operation, body, fault),
            Service::Sqs => self.sqs(operation, body, fault),
            _ => self.event_bridge(operation, body, fault),
        };
        match result {
            Ok(result) if request.service == Service::Sns => sns::reply(operation, &result),
            Ok(result) => Reply::json(200, &result),
            Err(Refusal { code, message }) => {
                let status = if code == "NotFound" { 404 } else { 400 };
                Reply::error(request.service, status, code, &message)
            }
        }
    }
}

pub(crate) fn arn(service: &str, name: &str) -> String {
    format!("arn:aws:{service}:{REGION}:{ACCOUNT}:{name}")
}

/// A string parameter, or the empty string.
fn text<'a>(body: &'a Value, name: &str) -> &'a str {
    body[name].as_str().unwrap_or_default()
}

fn timestamp(millis: u64) -> jiff::Timestamp {
    let millis = i64::try_from(millis).unwrap_or(i64::MAX);
    jiff::Timestamp::from_millisecond(millis).unwrap_or(jiff::Timestamp::MAX)
}

/// The attributes of a queue, topic or subscription.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Settings(pub BTreeMap<String, String>);

impl Settings {
    fn read(attributes: &Value) -> Self {
        let pairs = members(attributes).filter_map(|(name, value)| Some((name, value.as_str()?)));
        Self(pairs.map(|(n, v)| (n.clone(), v.to_owned())).collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn is_on(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|v| v.eq_ignore_ascii_case("true"))
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.get(name)?.parse().ok()
    }

    /// Whether the setting is absent, or a number in this range.
    fn is_within(&self, name: &str, least: u64, most: u64) -> bool {
        self.get(name).is_none() || self.number(name).is_some_and(|n| least <= n && n <= most)
    }

    fn to_json(&self) -> Value {
        self.0.iter().map(|(n, v)| (n, v.as_str())).collect()
    }
}

/// Whether a queue or topic can have this name, which must end in `.fifo` exactly if it is FIFO.
fn is_name(name: &str, fifo: bool, longest: usize) -> bool {
    let stem = if fifo {
        name.strip_suffix(".fifo")
    } else {
        Some(name)
    };
    name.len() <= longest && stem.is_some_and(entry::is_word)
}

/// What a destination has accepted, and the deduplication ids that it still remembers.
#[derive(Default)]
struct Intake {
    history: VecDeque<Arc<Accepted>>,
    /// How many messages have left the history.
    forgotten: usize,
    window: VecDeque<(u64, String)>,
    first_ids: BTreeMap<String, String>,
}

impl Intake {
    /// Keeps the message, or gives the id of the earlier one that it repeats.
    fn admit(&mut self, message: &Arc<Accepted>, per_group: bool, now: u64) -> Result<(), String> {
        while let Some((_, key)) = self.window.pop_front_if(|(until, _)| *until <= now) {
            self.first_ids.remove(&key);
        }
        if let Some(id) = &message.deduplication_id {
            let scope = message.group.as_deref().filter(|_| per_group);
            let key = format!("{} {id}", scope.unwrap_or_default());
            if let Some(first) = self.first_ids.get(&key) {
                return Err(first.clone());
            }
            self.first_ids.insert(key.clone(), message.id.clone());
            self.window
                .push_back((now.saturating_add(DEDUPLICATION_MILLIS), key));
        }
        self.keep(message);
        Ok(())
    }

    fn keep(&mut self, message: &Arc<Accepted>) {
        if self.history.len() == MAX_HISTORY {
            self.history.pop_front();
            self.forgotten += 1;
        }
        self.history.push_back(Arc::clone(message));
    }
}
