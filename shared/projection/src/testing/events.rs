//! Writing down a history.

use foldstream_log::{DomainEvent, EntityId, Event, NewEvent, Sequence};
use jiff::Timestamp;

/// Events of any streams, in the order in which they happened. Sequences are given out when they
/// join a [`Scenario`](super::Scenario).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Events(pub(super) Vec<Event>);

impl Events {
    /// These events of one stream.
    ///
    /// # Panics
    ///
    /// If one cannot be encoded.
    #[track_caller]
    pub fn of<E: DomainEvent>(stream: impl Into<EntityId>, events: &[E]) -> Self {
        let stream = stream.into();
        let mut encoded = Vec::new();
        for event in events {
            let event = NewEvent::encode(event).expect("the event can be encoded");
            encoded.push(event.at(stream.clone(), Sequence::ZERO, E::ENTITY_TYPE));
        }
        Self(encoded)
    }

    /// One event as the log would hold it: an old version, an unknown type or a broken payload.
    pub fn raw(stream: impl Into<EntityId>, entity_type: &str, event: NewEvent) -> Self {
        Self(vec![event.at(stream.into(), Sequence::ZERO, entity_type)])
    }

    /// These events, and then `later`.
    pub fn and(mut self, later: Self) -> Self {
        self.0.extend(later.0);
        self
    }

    /// Sets the time of all of them, which matters to effect windows. By default they happen now.
    pub fn at(mut self, time: Timestamp) -> Self {
        self.0
            .iter_mut()
            .for_each(|event| event.metadata.timestamp = time.to_string());
        self
    }

    /// Adds them to the end of `history`, each as the next of its stream.
    pub(super) fn append_to(self, history: &mut Vec<Event>) {
        self.append_at(Timestamp::now(), history);
    }

    /// The same, with `now` for those that have no time.
    pub(super) fn append_at(self, now: Timestamp, history: &mut Vec<Event>) {
        let now = now.to_string();
        for mut event in self.0 {
            let last = history
                .iter()
                .rfind(|earlier| earlier.entity_id == event.entity_id);
            event.sequence = last.map_or(Sequence::ZERO, |last| last.sequence).next();
            event.id = format!("{}:{}", event.entity_id, event.sequence);
            if event.metadata.timestamp.is_empty() {
                event.metadata.timestamp.clone_from(&now);
            }
            history.push(event);
        }
    }
}
