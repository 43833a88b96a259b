//! Setting up and looking in without a client. None of this is counted or meets a fault.

use std::time::Duration;

use crate::broker::{Accepted, Settings};
use crate::error::{Doing, Error};
use crate::{Services, lock};

fn settings(attributes: &[(&str, &str)], fifo_flag: Option<&str>) -> Settings {
    let all = attributes.iter().copied();
    let all = all.chain(fifo_flag.map(|flag| (flag, "true")));
    Settings(
        all.map(|(name, value)| (name.into(), value.into()))
            .collect(),
    )
}

impl Services {
    /// Creates a queue with these SQS attributes, FIFO if its name ends in `.fifo`. Returns its URL.
    ///
    /// # Errors
    ///
    /// If SQS would refuse the name or an attribute.
    pub fn create_queue(&self, name: &str, attributes: &[(&str, &str)]) -> Result<String, Error> {
        let settings = settings(attributes, name.ends_with(".fifo").then_some("FifoQueue"));
        let created = lock(&self.gateway.broker).create_queue(name, settings);
        created.doing(&format!("create the queue {name:?}"))
    }

    /// Creates a topic with these SNS attributes, FIFO if its name ends in `.fifo`. Returns its ARN.
    ///
    /// # Errors
    ///
    /// If SNS would refuse the name or an attribute.
    pub fn create_topic(&self, name: &str, attributes: &[(&str, &str)]) -> Result<String, Error> {
        let settings = settings(attributes, name.ends_with(".fifo").then_some("FifoTopic"));
        let created = lock(&self.gateway.broker).create_topic(name, settings);
        created.doing(&format!("create the topic {name:?}"))
    }

    /// Creates an event bus, unless it exists.
    pub fn create_bus(&self, name: &str) {
        lock(&self.gateway.broker)
            .buses
            .entry(name.into())
            .or_default();
    }

    /// Subscribes a queue, by name, URL or ARN, to a topic. The attributes are SNS's:
    /// `RawMessageDelivery`, `FilterPolicy` and `FilterPolicyScope`.
    ///
    /// # Errors
    ///
    /// If either does not exist, or SNS would refuse the subscription.
    pub fn subscribe(
        &self,
        topic_arn: &str,
        queue: &str,
        attributes: &[(&str, &str)],
    ) -> Result<(), Error> {
        let step = format!("subscribe {queue:?} to {topic_arn:?}");
        let mut broker = lock(&self.gateway.broker);
        broker.queue(queue).doing(&step)?;
        let subscribed = broker.subscribe(topic_arn, queue, settings(attributes, None));
        subscribed.map(drop).doing(&step)
    }

    /// What a topic, queue or bus has accepted, consumed or not, in order and without the repeats
    /// that it dropped. It remembers the last 200,000. Give the ARN or URL where a topic and a
    /// queue share a name.
    ///
    /// # Panics
    ///
    /// If there is no such destination, so that a misspelt name cannot pass for "nothing was sent".
    pub fn accepted(&self, destination: &str) -> Vec<Accepted> {
        let accepted = self.accepted_since(destination, &mut 0);
        accepted.unwrap_or_else(|| panic!("there is no destination {destination:?}"))
    }

    /// What came after the first `seen` messages, which is then brought up to date.
    pub(crate) fn accepted_since(
        &self,
        destination: &str,
        seen: &mut usize,
    ) -> Option<Vec<Accepted>> {
        lock(&self.gateway.broker).accepted_since(destination, seen)
    }

    /// What a queue holds now, visible or not.
    ///
    /// # Panics
    ///
    /// If there is no such queue.
    pub fn queued(&self, queue: &str) -> Vec<Accepted> {
        let mut broker = lock(&self.gateway.broker);
        let Ok(found) = broker.queue(queue) else {
            panic!("there is no queue {queue:?}");
        };
        let messages = found.messages.values();
        messages
            .map(|delivery| Accepted::clone(&delivery.message))
            .collect()
    }

    /// Moves the clock of deduplication, visibility, retention and record age forward.
    pub fn advance(&self, time: Duration) {
        let mut broker = lock(&self.gateway.broker);
        broker.ahead = broker.ahead.saturating_add(time);
    }
}
