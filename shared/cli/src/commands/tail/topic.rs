//! Listening to the publisher's topic through a queue of our own.

use std::pin::pin;

use aws_sdk_sqs::error::ProvideErrorMetadata;
use aws_sdk_sqs::types::{DeleteMessageBatchRequestEntry, QueueAttributeName};
use foldstream_lambda::Wiring;
use foldstream_log::Event;
use futures::FutureExt;
use serde_json::json;

use super::{Printer, announce};
use crate::deployed::why;
use crate::error::{Error, Result};
use crate::interrupt::interrupted;
use crate::output;

/// Inside the time limit for a reply.
const WAIT_SECONDS: i32 = 3;

struct Listener {
    sqs: aws_sdk_sqs::Client,
    sns: aws_sdk_sns::Client,
    queue: String,
    subscription: Option<String>,
}

fn cannot<E: ProvideErrorMetadata + std::error::Error>(what: &str) -> impl FnOnce(E) -> Error {
    move |error| Error::new(format!("cannot {what}: {}", why(error)))
}

pub(super) async fn follow(wiring: &Wiring, printer: &mut Printer<'_>) -> Result<()> {
    let topic = wiring.config().topic("EVENTS_TOPIC_ARN")?;
    if wiring.sdk().region().is_none() {
        return Err(Error::new(
            "--topic needs a log in DynamoDB, since nothing publishes any other",
        ));
    }
    // Listening begins before anything is created, so that Ctrl-C always leads to the clean-up.
    let mut interrupt = pin!(interrupted());
    if (&mut interrupt).now_or_never().is_some() {
        return Ok(());
    }
    let mut listener = Listener::create(wiring, topic.as_str()).await?;
    let ended = match listener.subscribe(topic.as_str()).await {
        Ok(()) => {
            announce();
            tokio::select! {
                ended = listener.receive(printer) => ended,
                () = interrupt => Ok(()),
            }
        }
        Err(error) => Err(error),
    };
    listener.remove().await.and(ended)
}

impl Listener {
    async fn create(wiring: &Wiring, topic: &str) -> Result<Self> {
        // Set afterwards, a policy can take a minute to apply, and the topic's messages are lost meanwhile.
        let policy = json!({"Version": "2012-10-17", "Statement": [{
            "Effect": "Allow", "Principal": {"Service": "sns.amazonaws.com"}, "Action": "sqs:SendMessage",
            "Resource": "*", "Condition": {"ArnEquals": {"aws:SourceArn": topic}},
        }]});
        let sqs = aws_sdk_sqs::Client::new(wiring.sdk());
        let request = (sqs.create_queue())
            .queue_name(format!("foldstream-tail-{:016x}", fastrand::u64(..)))
            .attributes(QueueAttributeName::Policy, policy.to_string())
            // The shortest there is, in case this process is killed and leaves the queue behind.
            .attributes(QueueAttributeName::MessageRetentionPeriod, "60")
            .attributes(QueueAttributeName::MaximumMessageSize, "1048576");
        let queue = request
            .send()
            .await
            .map_err(cannot("create a queue"))?
            .queue_url
            .unwrap_or_default();
        Ok(Self {
            sqs,
            sns: aws_sdk_sns::Client::new(wiring.sdk()),
            queue,
            subscription: None,
        })
    }

    async fn subscribe(&mut self, topic: &str) -> Result<()> {
        let request = self.sqs.get_queue_attributes().queue_url(&self.queue);
        let reply = request
            .attribute_names(QueueAttributeName::QueueArn)
            .send()
            .await;
        let attributes = reply.map_err(cannot("read the new queue"))?.attributes;
        let arn = attributes
            .and_then(|mut all| all.remove(&QueueAttributeName::QueueArn))
            .unwrap_or_default();
        let request = self
            .sns
            .subscribe()
            .topic_arn(topic)
            .protocol("sqs")
            .endpoint(arn);
        let request = request
            .attributes("RawMessageDelivery", "true")
            .return_subscription_arn(true);
        self.subscription = request
            .send()
            .await
            .map_err(cannot("subscribe to the topic"))?
            .subscription_arn;
        Ok(())
    }

    async fn receive(&self, printer: &mut Printer<'_>) -> Result<()> {
        loop {
            let request = self.sqs.receive_message().queue_url(&self.queue);
            let reply = request
                .max_number_of_messages(10)
                .wait_time_seconds(WAIT_SECONDS)
                .send()
                .await;
            let mut receipts = Vec::new();
            for (place, message) in reply
                .map_err(cannot("receive"))?
                .messages()
                .iter()
                .enumerate()
            {
                match Event::from_envelope(message.body().unwrap_or_default()) {
                    Ok(event) if printer.print(&event)?.is_break() => return Ok(()),
                    Ok(_) => {}
                    Err(error) => {
                        output::note(format_args!("note: a message is no envelope: {error}"))
                    }
                }
                let receipt = DeleteMessageBatchRequestEntry::builder().id(place.to_string());
                receipts.push(
                    receipt
                        .set_receipt_handle(message.receipt_handle.clone())
                        .build()?,
                );
            }
            if !receipts.is_empty() {
                let request = self.sqs.delete_message_batch().queue_url(&self.queue);
                request
                    .set_entries(Some(receipts))
                    .send()
                    .await
                    .map_err(cannot("delete what was printed"))?;
            }
        }
    }

    async fn remove(self) -> Result<()> {
        let mut unsubscribed = Ok(());
        if let Some(arn) = &self.subscription {
            let reply = self.sns.unsubscribe().subscription_arn(arn).send().await;
            unsubscribed = reply
                .map(drop)
                .map_err(cannot(&format!("remove the subscription {arn}")));
        }
        let deleted = self.sqs.delete_queue().queue_url(&self.queue).send().await;
        deleted.map_err(cannot(&format!("delete the queue {}", self.queue)))?;
        unsubscribed
    }
}
