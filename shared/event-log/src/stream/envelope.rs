//! The message in which an event travels to subscribers.

use serde::Deserialize;

use crate::json::{self, Object};
use crate::stream::event;
use crate::{Error, Event};

impl Event {
    /// The event's envelope: one line of JSON in the shape of an EventBridge event.
    ///
    /// ```
    /// use foldstream_log::{Event, Sequence};
    ///
    /// let event = Event::new("order-1", Sequence::new(1), "order", "order:cancelled", "{}");
    /// let message = event.to_envelope("shop");
    /// assert!(message.starts_with(r#"{"version":"","id":"order-1:1","detail-type":"#));
    /// assert_eq!(Event::from_envelope(&message)?, event);
    /// # Ok::<(), foldstream_log::Error>(())
    /// ```
    pub fn to_envelope(&self, source: &str) -> String {
        const FIXED_TEXT: usize = 144;
        let outer = FIXED_TEXT + self.id.len() + self.event_type.len() + source.len();
        let mut out = String::with_capacity(outer + self.json_capacity());
        out.push_str(r#"{"version":"","id":"#);
        json::push_string(&mut out, &self.id);
        out.push_str(r#","detail-type":"#);
        json::push_string(&mut out, &self.event_type);
        out.push_str(r#","source":"#);
        json::push_string(&mut out, source);
        out.push_str(r#","account":"","time":"0001-01-01T00:00:00Z","region":"","#);
        out.push_str(r#""resources":null,"detail":"#);
        self.push_json(&mut out);
        out.push('}');
        out
    }

    /// Reads the event out of an envelope, ours or EventBridge's. Only `detail` is used.
    ///
    /// # Errors
    ///
    /// `InvalidJson` if the text is malformed, or the event has no `entityId` or no `id`.
    /// Nothing else is checked: the sequence may be below 1, or disagree with the id.
    pub fn from_envelope(text: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Envelope {
            detail: Option<Object<event::Fields>>,
        }

        let invalid = |why: &str| Error::json("envelope", why);
        let Object(Envelope { detail }) = json::parse(text).map_err(|why| invalid(&why))?;
        let event = Self::from(detail.ok_or_else(|| invalid("it has no `detail`"))?.0);
        if event.entity_id.as_str().is_empty() {
            return Err(invalid("`detail.entityId` is empty"));
        }
        if event.id.is_empty() {
            return Err(invalid("`detail.id` is empty"));
        }
        Ok(event)
    }

    /// The names and values of the `String` message attributes that go with the envelope.
    ///
    /// `entityType` and `eventType` are always there, even if empty, which SNS and SQS refuse.
    pub fn message_attributes(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let command = self
            .metadata
            .command_id
            .as_deref()
            .filter(|id| !id.is_empty());
        let trace = self
            .metadata
            .trace
            .as_ref()
            .and_then(|trace| trace.get("traceparent"));
        let trace = trace
            .map(String::as_str)
            .filter(|parent| !parent.is_empty());
        [
            ("entityType", Some(self.entity_type.as_str())),
            ("eventType", Some(self.event_type.as_str())),
            ("commandId", command),
            ("traceparent", trace),
            ("correlationId", command.or(trace)),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
    }
}
