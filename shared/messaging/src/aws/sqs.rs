use async_trait::async_trait;
use aws_sdk_sqs::Client;
use aws_sdk_sqs::error::BuildError;
use aws_sdk_sqs::types::{MessageAttributeValue, SendMessageBatchRequestEntry as SqsEntry};

use super::{by_index, failed_call, verdict};
use crate::profile::ATTRIBUTE_TYPE;
use crate::{Message, Outcome, Profile, Sink};

/// An SQS queue, standard or FIFO. It needs `sqs:SendMessage`.
#[derive(Clone, Debug)]
pub struct SqsSink {
    client: Client,
    profile: Profile,
}

impl SqsSink {
    /// Sends to the queue with this URL.
    pub fn new(client: Client, url: impl Into<String>) -> Self {
        let profile = Profile::sqs(url);
        Self { client, profile }
    }

    /// States the queue's `MaximumMessageSize`, which saves sending what the queue would refuse.
    #[must_use]
    pub fn with_max_message_bytes(mut self, bytes: usize) -> Self {
        self.profile = self.profile.with_max_message_bytes(bytes);
        self
    }

    fn entry(&self, id: usize, message: &Message) -> Result<SqsEntry, BuildError> {
        let (group, deduplication_id) = message.fifo_ids(&self.profile);
        let attributes = message.attributes().map(|(name, value)| {
            let typed = MessageAttributeValue::builder().data_type(ATTRIBUTE_TYPE);
            Ok((name.to_owned(), typed.string_value(value).build()?))
        });
        SqsEntry::builder()
            .id(id.to_string())
            .message_body(message.body())
            .set_message_attributes(Some(attributes.collect::<Result<_, BuildError>>()?))
            .set_message_group_id(group)
            .set_message_deduplication_id(deduplication_id)
            .build()
    }
}

#[async_trait]
impl Sink for SqsSink {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, batch: &[&Message]) -> Vec<Outcome> {
        let entries = batch.iter().enumerate();
        let entries = entries.map(|(id, message)| self.entry(id, message));
        let call = self.client.send_message_batch();
        let call = call.queue_url(self.profile.name());
        let result = match entries.collect::<Result<_, _>>() {
            Ok(entries) => call.set_entries(Some(entries)).send().await,
            Err(error) => Err(error.into()),
        };
        match result {
            Ok(reply) => {
                let sent = reply.successful().iter();
                let sent = sent.map(|entry| (entry.id(), Outcome::Sent));
                let failed = reply.failed().iter().map(|entry| {
                    let explanation = entry.message().unwrap_or_default();
                    (entry.id(), verdict(entry.code(), explanation))
                });
                let results = sent.chain(failed).map(|(id, o)| (id.parse().ok(), o));
                by_index(batch.len(), results)
            }
            Err(error) => failed_call(&error, batch.len()),
        }
    }
}
