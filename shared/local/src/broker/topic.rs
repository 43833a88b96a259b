//! A topic's behaviour: deduplication, filter policies and delivery to queues.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Accepted, Broker, Intake, Refusal, Settings, arn, is_name, refuse, timestamp};
use crate::Pattern;
use crate::request::short_name;

pub(super) const INVALID: &str = "InvalidParameter";
const DEFAULT_BYTES: u64 = 256 * 1024;
const MAX_NAME_BYTES: usize = 256;
/// For a topic that takes more than the default size.
const MAX_LARGE_SUBSCRIPTIONS: usize = 100;

#[derive(Default)]
pub(super) struct Topic {
    pub settings: Settings,
    pub intake: Intake,
    pub subscriptions: Vec<Subscription>,
}

impl Topic {
    pub fn is_fifo(&self) -> bool {
        self.settings.is_on("FifoTopic")
    }

    pub fn max_bytes(&self) -> u64 {
        self.settings
            .number("MaximumMessageSize")
            .unwrap_or(DEFAULT_BYTES)
    }
}

pub(super) struct Subscription {
    pub arn: String,
    pub queue_arn: String,
    pub settings: Settings,
    policy: Option<Pattern>,
}

impl Subscription {
    pub fn configure(&mut self, settings: Settings) -> Result<(), Refusal> {
        let policy = settings
            .get("FilterPolicy")
            .filter(|p| !matches!(*p, "" | "{}"));
        self.policy = match policy.map(Pattern::parse).transpose() {
            Ok(policy) => policy,
            Err(error) => return refuse(INVALID, format!("FilterPolicy: {}", error.cause())),
        };
        self.settings = settings;
        Ok(())
    }

    fn wants(&self, message: &Accepted) -> bool {
        let attribute = |(name, kind, value): (&str, &str, &str)| {
            let value = match kind {
                "Number" | "String.Array" => serde_json::from_str(value).ok()?,
                _ if kind.starts_with("Binary") => return None,
                _ => Value::from(value),
            };
            Some((name.to_owned(), value))
        };
        self.policy.as_ref().is_none_or(|policy| {
            policy.matches(&match self.settings.get("FilterPolicyScope") {
                Some("MessageBody") => message.json(),
                _ => message.typed_attributes().filter_map(attribute).collect(),
            })
        })
    }
}

pub(super) fn check_topic(name: &str, settings: &Settings) -> Result<(), Refusal> {
    if !is_name(name, settings.is_on("FifoTopic"), MAX_NAME_BYTES) {
        let rule = "up to 256 of A-Z a-z 0-9 - _, ending in .fifo exactly if FifoTopic is set";
        refuse(INVALID, format!("A name has {rule}."))
    } else if !settings.is_within("MaximumMessageSize", 1024, 1024 * 1024) {
        refuse(INVALID, "MaximumMessageSize must be from 1024 to 1048576.")
    } else {
        Ok(())
    }
}

/// The notification in which a subscription without raw delivery gets a message.
fn wrapped(message: &Accepted, topic_arn: &str, subject: &str, now: u64) -> Accepted {
    let mut wrapper = json!({
        "Type": "Notification",
        "MessageId": message.id,
        "TopicArn": topic_arn,
        "Message": message.body,
        "Timestamp": format!("{:.3}", timestamp(now)),
    });
    if !subject.is_empty() {
        wrapper["Subject"] = subject.into();
    }
    for (name, kind, value) in message.typed_attributes() {
        wrapper["MessageAttributes"][name] = json!({"Type": kind, "Value": value});
    }
    Accepted {
        body: wrapper.to_string(),
        group: message.group.clone(),
        deduplication_id: message.deduplication_id.clone(),
        ..Accepted::default()
    }
}

impl Broker {
    pub(super) fn topic(&mut self, topic_arn: &str) -> Result<&mut Topic, Refusal> {
        let name = short_name(topic_arn);
        match self.topics.get_mut(name) {
            _ if topic_arn.split(':').count() < 6 => refuse(INVALID, "Invalid parameter: TopicArn"),
            Some(topic) if topic_arn == arn("sns", name) => Ok(topic),
            _ => refuse("NotFound", "Topic does not exist"),
        }
    }

    pub fn create_topic(&mut self, name: &str, given: Settings) -> Result<String, Refusal> {
        check_topic(name, &given)?;
        if let Some(topic) = self.topics.get(name) {
            if given
                .0
                .iter()
                .any(|(n, v)| topic.settings.get(n) != Some(v))
            {
                return refuse(INVALID, "The topic exists with other attributes.");
            }
        } else {
            self.topics.entry(name.into()).or_default().settings = given;
        }
        Ok(arn("sns", name))
    }

    pub fn subscribe(
        &mut self,
        topic_arn: &str,
        queue: &str,
        settings: Settings,
    ) -> Result<String, Refusal> {
        let mut subscription = Subscription {
            arn: format!("{topic_arn}:{}", self.next_id()),
            queue_arn: arn("sqs", short_name(queue)),
            settings: Settings::default(),
            policy: None,
        };
        subscription.configure(settings)?;
        let topic = self.topic(topic_arn)?;
        let mut others = topic.subscriptions.iter();
        let full = others.len() >= MAX_LARGE_SUBSCRIPTIONS && topic.max_bytes() > DEFAULT_BYTES;
        match others.find(|other| other.queue_arn == subscription.queue_arn) {
            Some(same) if same.settings == subscription.settings => Ok(same.arn.clone()),
            Some(_) => refuse(INVALID, "The subscription exists with other attributes."),
            None if full => refuse(INVALID, "A topic above 256 KiB takes 100 subscriptions."),
            None if queue.ends_with(".fifo") && !topic.is_fifo() => refuse(
                INVALID,
                "A FIFO queue cannot subscribe to a standard topic.",
            ),
            None => {
                let arn = subscription.arn.clone();
                topic.subscriptions.push(subscription);
                Ok(arn)
            }
        }
    }

    /// Publishes a message that was checked, and returns the id to answer with.
    pub(super) fn fan_out(
        &mut self,
        topic_arn: &str,
        mut message: Accepted,
        subject: &str,
    ) -> Result<String, Refusal> {
        message.id = self.next_id();
        let (message, now) = (Arc::new(message), self.now());
        let topic = self.topic(topic_arn)?;
        let per_group = topic.settings.get("FifoThroughputScope") == Some("MessageGroup");
        if let Err(first) = topic.intake.admit(&message, per_group, now) {
            return Ok(first);
        }
        let subscriptions = topic.subscriptions.iter();
        let copies: Vec<_> = subscriptions
            .filter(|subscription| subscription.wants(&message))
            .map(|subscription| {
                let copy = match subscription.settings.is_on("RawMessageDelivery") {
                    true => Accepted::clone(&message),
                    false => wrapped(&message, topic_arn, subject, now),
                };
                (subscription.queue_arn.clone(), copy)
            })
            .collect();
        for (queue, copy) in copies {
            self.forward(&queue, copy);
        }
        Ok(message.id.clone())
    }
}
