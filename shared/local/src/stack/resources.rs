//! The tables, topics and queues of `template.yaml`. A test compares the two.

use std::collections::BTreeMap;
use std::time::Duration;

use aws_sdk_dynamodb::types::{StreamSpecification, StreamViewType};
use foldstream_log::DynamoLog;
use foldstream_projection::store::DynamoViews;
use foldstream_projection::{Address, Application};
use serde_json::json;

use super::Databases;
use crate::broker::arn;
use crate::error::{Doing, Error};
use crate::{Services, StreamPoller};

pub(super) const EVENTS_TABLE: &str = "events";
pub(super) const VIEWS_TABLE: &str = "views";
pub(super) const TOPIC: &str = "envelopes";
pub(super) const FIFO_TOPIC: &str = "envelopes.fifo";
pub(super) const SUBSCRIBER_QUEUE: &str = "subscriber";
pub(super) const PROJECTOR_QUEUE: &str = "projector";
pub(super) const SUBSCRIBER_DEAD_LETTERS: &str = "subscriber-dead-letters";
pub(super) const DEAD_LETTERS: &str = "dead-letters";
pub(super) const SUBSCRIBER_VISIBILITY: Duration = Duration::from_secs(361);
const EFFECTS_DEAD_LETTERS: &str = "effects-dead-letters.fifo";
const MAX_RECEIVES: u32 = 10;
const SIZE: (&str, &str) = ("MaximumMessageSize", "1048576");
const RETENTION: (&str, &str) = ("MessageRetentionPeriod", "1209600");

/// Creates everything, and returns the variables by which the functions find it.
pub(super) async fn create(
    services: &Services,
    application: &Application,
    databases: &Databases,
) -> Result<BTreeMap<String, String>, Error> {
    let log = DynamoLog::new(services.dynamodb(), EVENTS_TABLE);
    log.create_table().await.doing("create the events table")?;
    let views = DynamoViews::new(services.dynamodb(), VIEWS_TABLE);
    if !has_table(services, VIEWS_TABLE) {
        views.create_table().await.doing("create the views table")?;
    }

    let topic = services.create_topic(TOPIC, &[SIZE])?;
    let visibility = SUBSCRIBER_VISIBILITY.as_secs().to_string();
    let attributes = [("VisibilityTimeout", &*visibility)];
    for queue in queues(databases) {
        redriven_queue(services, queue, SUBSCRIBER_DEAD_LETTERS, &attributes)?;
        services.subscribe(&topic, queue, &[("RawMessageDelivery", "true")])?;
    }

    let variables = [
        ("EVENTS_TABLE", EVENTS_TABLE.into()),
        ("VIEWS_TABLE", VIEWS_TABLE.into()),
        ("EVENT_SOURCE", "foldstream".into()),
        ("EVENTS_TOPIC_ARN", topic),
        ("EVENTS_FIFO_TOPIC_ARN", fifo_topic(services, FIFO_TOPIC)?),
        ("EVENTS_TOPIC_MAX_BYTES", SIZE.1.into()),
        (
            "DEAD_LETTER_QUEUE_URL",
            services.create_queue(DEAD_LETTERS, &[SIZE, RETENTION])?,
        ),
    ];
    let mut variables = BTreeMap::from(variables.map(|(name, value)| (name.to_owned(), value)));
    for address in application
        .destinations()
        .filter_map(|(_, to)| to.address())
    {
        let variable = variable_of(address)?;
        if !variables.contains_key(variable) {
            variables.insert(variable.into(), destination(services, address)?);
        }
    }
    for (name, value) in application.local_settings() {
        variables.entry(name.into()).or_insert_with(|| value.into());
    }
    Ok(variables)
}

/// Those that the standard topic feeds. They share a dead-letter queue.
pub(super) fn queues(databases: &Databases) -> &'static [&'static str] {
    match databases.log {
        Some(_) => &[SUBSCRIBER_QUEUE, PROJECTOR_QUEUE],
        None => &[SUBSCRIBER_QUEUE],
    }
}

/// Reads the views table's changes from now on. It gets a stream if it has none, with the old images
/// that the template's lacks.
pub(super) async fn follow_views(services: &Services) -> Result<StreamPoller, Error> {
    let step = "watch the views table";
    if StreamPoller::new(services, VIEWS_TABLE).is_err() {
        let stream = StreamSpecification::builder()
            .stream_enabled(true)
            .stream_view_type(StreamViewType::NewAndOldImages);
        let update = services.dynamodb().update_table().table_name(VIEWS_TABLE);
        let update = update.stream_specification(stream.build().doing(step)?);
        update.send().await.doing(step)?;
    }
    StreamPoller::open(services, VIEWS_TABLE, "LATEST")
}

/// Whether an earlier run left it in the file.
pub(super) fn has_table(services: &Services, name: &str) -> bool {
    let found = services.gateway.database.get_table_metadata(name);
    found.is_ok_and(|table| table.is_some())
}

pub(super) fn variable_of(address: &Address) -> Result<&str, Error> {
    match address {
        Address::Queue(variable) | Address::Topic(variable) | Address::Bus(variable) => {
            Ok(variable)
        }
        _ => Err(Error::new(
            format!("create {address:?}"),
            "it is of an unknown kind",
        )),
    }
}

/// Queues and topics for effects are FIFO, as only those keep a row's effects in order.
fn destination(services: &Services, address: &Address) -> Result<String, Error> {
    let name = variable_of(address)?.to_ascii_lowercase();
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    match address {
        Address::Queue(_) => {
            let name = format!("{}.fifo", name.trim_end_matches("-queue-url"));
            let attributes = [
                ("DeduplicationScope", "messageGroup"),
                ("FifoThroughputLimit", "perMessageGroupId"),
                ("VisibilityTimeout", "180"),
            ];
            redriven_queue(services, &name, EFFECTS_DEAD_LETTERS, &attributes)
        }
        Address::Topic(_) => fifo_topic(services, &format!("{name}.fifo")),
        _ => {
            services.create_bus(&name);
            Ok(name)
        }
    }
}

fn fifo_topic(services: &Services, name: &str) -> Result<String, Error> {
    services.create_topic(name, &[SIZE, ("FifoThroughputScope", "MessageGroup")])
}

fn redriven_queue(
    services: &Services,
    name: &str,
    dead_letters: &str,
    attributes: &[(&str, &str)],
) -> Result<String, Error> {
    services.create_queue(dead_letters, &[SIZE, RETENTION])?;
    let target = arn("sqs", dead_letters);
    let policy =
        json!({"deadLetterTargetArn": target, "maxReceiveCount": MAX_RECEIVES}).to_string();
    let shared = [SIZE, RETENTION, ("RedrivePolicy", &policy)];
    services.create_queue(name, &[attributes, &shared].concat())
}
