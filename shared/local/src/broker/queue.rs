//! A queue's behaviour: visibility, groups, receive counts and redrive.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::{ACCOUNT, Accepted, Broker, Intake, Refusal, Settings, is_name, refuse};
use crate::request::short_name;

pub(super) const MAX_BYTES: u64 = 1024 * 1024;
const MAX_NAME_BYTES: usize = 80;
/// Each numeric attribute with its least, default and greatest value.
const NUMBERS: [(&str, u64, u64, u64); 5] = [
    ("DelaySeconds", 0, 0, 900),
    ("MaximumMessageSize", 1024, MAX_BYTES, MAX_BYTES),
    ("MessageRetentionPeriod", 60, 345_600, 1_209_600),
    ("ReceiveMessageWaitTimeSeconds", 0, 0, 20),
    ("VisibilityTimeout", 0, 30, 43_200),
];

/// The most messages, and the most bytes, that one receive takes.
type Most = (usize, usize);

/// A message in a queue.
#[derive(Clone)]
pub(crate) struct Delivery {
    pub message: Arc<Accepted>,
    position: u64,
    sent_at: u64,
    pub(super) visible_at: u64,
    pub(super) receives: u64,
    first_received_at: u64,
}

impl Delivery {
    /// Names this receive only: a handle from an earlier one has no effect.
    pub fn receipt(&self) -> String {
        format!("{}-{}", self.position, self.receives)
    }

    pub fn system_attributes(&self) -> Value {
        let mut attributes = json!({
            "ApproximateReceiveCount": self.receives.to_string(),
            "ApproximateFirstReceiveTimestamp": self.first_received_at.to_string(),
            "SentTimestamp": self.sent_at.to_string(),
            "SenderId": ACCOUNT,
        });
        if let Some(group) = &self.message.group {
            attributes["MessageGroupId"] = group.as_str().into();
        }
        if let Some(id) = &self.message.deduplication_id {
            attributes["MessageDeduplicationId"] = id.as_str().into();
            attributes["SequenceNumber"] = format!("1{:019}", self.position).into();
        }
        attributes
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    pub settings: Settings,
    pub(super) intake: Intake,
    pub messages: BTreeMap<u64, Delivery>,
    last_position: u64,
}

impl Queue {
    pub fn is_fifo(&self) -> bool {
        self.settings.is_on("FifoQueue")
    }

    pub fn number(&self, attribute: &str) -> u64 {
        self.settings.number(attribute).unwrap_or_default()
    }

    /// Adds the message unless it is a repeat, and returns the id to answer with.
    pub fn push(&mut self, message: Accepted, delay_seconds: Option<u64>, now: u64) -> String {
        let message = Arc::new(message);
        let per_group = self.settings.get("DeduplicationScope") == Some("messageGroup");
        if let Err(first) = self.intake.admit(&message, per_group, now) {
            return first;
        }
        let id = message.id.clone();
        let delay = delay_seconds.unwrap_or(self.number("DelaySeconds"));
        self.store(Delivery {
            message,
            position: 0,
            sent_at: now,
            visible_at: after(now, delay),
            receives: 0,
            first_received_at: 0,
        });
        id
    }

    fn store(&mut self, mut delivery: Delivery) {
        self.last_position += 1;
        delivery.position = self.last_position;
        self.messages.insert(delivery.position, delivery);
    }

    /// The message that this receipt still names.
    pub fn held(&mut self, receipt: &str) -> Result<Option<&mut Delivery>, Refusal> {
        let position = receipt.split_once('-').and_then(|(at, _)| at.parse().ok());
        let Some(position) = position else {
            return refuse("ReceiptHandleIsInvalid", "The receipt handle is malformed.");
        };
        let delivery = self.messages.get_mut(&position);
        Ok(delivery.filter(|delivery| delivery.receipt() == receipt))
    }

    /// Returns the messages received, and those that have had too many receives.
    fn receive(&mut self, most: Most, hide: u64, now: u64) -> (Vec<Delivery>, Vec<Delivery>) {
        let (fifo, retention) = (self.is_fifo(), self.number("MessageRetentionPeriod"));
        let allowed = redrive(&self.settings).map_or(u64::MAX, |(_, receives)| receives);
        let (mut received, mut spent, mut gone) = (Vec::new(), Vec::new(), Vec::new());
        let (mut blocked, mut bytes) = (BTreeSet::new(), 0);
        for delivery in self.messages.values_mut() {
            if received.len() == most.0 || bytes + delivery.message.bytes() > most.1 {
                break;
            } else if after(delivery.sent_at, retention) <= now {
                gone.push(delivery.position);
            } else if delivery.visible_at > now || blocked.contains(&delivery.message.group) {
                blocked.extend(fifo.then(|| delivery.message.group.clone()));
            } else if delivery.receives >= allowed {
                gone.push(delivery.position);
                spent.push(delivery.clone());
            } else {
                if delivery.receives == 0 {
                    delivery.first_received_at = now;
                }
                delivery.receives += 1;
                bytes += delivery.message.bytes();
                delivery.visible_at = after(now, hide);
                received.push(delivery.clone());
            }
        }
        for position in gone {
            self.messages.remove(&position);
        }
        (received, spent)
    }
}

pub(super) fn after(now: u64, seconds: u64) -> u64 {
    now.saturating_add(seconds.saturating_mul(1000))
}

/// The dead-letter queue's name and the `maxReceiveCount`.
fn redrive(settings: &Settings) -> Option<(String, u64)> {
    let policy: Value = serde_json::from_str(settings.get("RedrivePolicy")?).ok()?;
    let count = &policy["maxReceiveCount"];
    let count = count.as_u64().or_else(|| count.as_str()?.parse().ok())?;
    let target = short_name(policy["deadLetterTargetArn"].as_str()?);
    (count > 0).then(|| (target.to_owned(), count))
}

impl Broker {
    pub(super) fn queue_url(&self, name: &str) -> String {
        format!("{}/{ACCOUNT}/{name}", self.endpoint)
    }

    pub fn queue(&mut self, queue: &str) -> Result<&mut Queue, Refusal> {
        match self.queues.get_mut(short_name(queue)) {
            Some(queue) => Ok(queue),
            None => refuse("QueueDoesNotExist", "The specified queue does not exist."),
        }
    }

    pub fn create_queue(&mut self, name: &str, given: Settings) -> Result<String, Refusal> {
        if let Some(queue) = self.queues.get(name) {
            if given
                .0
                .iter()
                .any(|(n, v)| queue.settings.get(n) != Some(v))
            {
                return refuse("QueueNameExists", "The queue has other attributes.");
            }
        } else {
            let defaults = NUMBERS.map(|(name, _, usual, _)| (name.into(), usual.to_string()));
            let settings = Settings(defaults.into_iter().chain(given.0).collect());
            self.check_queue(name, &settings)?;
            self.queues.entry(name.into()).or_default().settings = settings;
        }
        Ok(self.queue_url(name))
    }

    pub(super) fn check_queue(&self, name: &str, settings: &Settings) -> Result<(), Refusal> {
        let fifo = settings.is_on("FifoQueue");
        if !is_name(name, fifo, MAX_NAME_BYTES) {
            let rule = "up to 80 of A-Z a-z 0-9 - _, ending in .fifo exactly if FifoQueue is set";
            return refuse("InvalidParameterValue", format!("A name has {rule}."));
        }
        for (attribute, least, _, most) in NUMBERS {
            if !settings.is_within(attribute, least, most) {
                let message = format!("{attribute} must be from {least} to {most}.");
                return refuse("InvalidAttributeValue", message);
            }
        }
        let target = redrive(settings).and_then(|(target, _)| self.queues.get(&target));
        let wanted = settings.get("RedrivePolicy").is_some_and(|p| !p.is_empty());
        if wanted && target.is_none_or(|target| target.is_fifo() != fifo) {
            let message = "RedrivePolicy needs a count, and an existing queue of the same type.";
            return refuse("InvalidAttributeValue", message);
        }
        Ok(())
    }

    pub(crate) fn receive(
        &mut self,
        queue: &str,
        most: Most,
        visibility_seconds: Option<u64>,
    ) -> Result<Vec<Delivery>, Refusal> {
        let now = self.now();
        let queue = self.queue(queue)?;
        let hide = visibility_seconds.unwrap_or(queue.number("VisibilityTimeout"));
        let (received, spent) = queue.receive(most, hide, now);
        if let Some((target, _)) = redrive(&queue.settings)
            && let Some(target) = self.queues.get_mut(&target)
        {
            for mut delivery in spent {
                // Only between FIFO queues does the retention clock start again.
                if target.is_fifo() {
                    delivery.sent_at = now;
                }
                target.intake.keep(&delivery.message);
                target.store(delivery);
            }
        }
        Ok(received)
    }

    pub(crate) fn delete(&mut self, queue: &str, receipt: &str) -> Result<(), Refusal> {
        let queue = self.queue(queue)?;
        if let Some(position) = queue.held(receipt)?.map(|delivery| delivery.position) {
            queue.messages.remove(&position);
        }
        Ok(())
    }

    /// Delivers for a topic or a bus. What the queue would refuse is lost, as it is on AWS.
    pub(super) fn forward(&mut self, queue: &str, mut message: Accepted) {
        let now = self.now();
        message.id = self.next_id();
        if let Ok(queue) = self.queue(queue) {
            if !queue.is_fifo() {
                (message.group, message.deduplication_id) = (None, None);
            }
            if queue.check(&mut message).is_ok() {
                queue.push(message, None, now);
            }
        }
    }
}
