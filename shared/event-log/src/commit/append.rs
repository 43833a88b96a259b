//! Adding events to a stream without numbering and stamping them by hand.

use crate::stream::seal;
use crate::{
    Commit, DomainEvent, EntityId, Error, Extra, Fence, Metadata, NewEvent, Once, Retry, Sequence,
};

/// New events for one stream, for [`append`](crate::EventLog::append).
#[derive(Clone, Debug)]
pub struct Append {
    pub(crate) entity_id: EntityId,
    entity_type: String,
    events: Vec<NewEvent>,
    pub(crate) expected: Option<Sequence>,
    metadata: Metadata,
    pub(crate) retry: Retry,
    once: Option<Once>,
    seals: bool,
    pub(crate) extras: Vec<Extra>,
}

impl Append {
    /// An append to the end of a stream, wherever that is. It has no events yet.
    pub fn new(entity_id: impl Into<EntityId>, entity_type: impl Into<String>) -> Self {
        Self {
            entity_id: entity_id.into(),
            entity_type: entity_type.into(),
            events: Vec::new(),
            expected: None,
            metadata: Metadata::default(),
            retry: Retry::default(),
            once: None,
            seals: false,
            extras: Vec::new(),
        }
    }

    /// An append of values of the application's enum.
    ///
    /// # Errors
    ///
    /// As [`NewEvent::encode`].
    pub fn of<E: DomainEvent>(entity_id: impl Into<EntityId>, events: &[E]) -> Result<Self, Error> {
        let events: Result<Vec<_>, _> = events.iter().map(NewEvent::encode).collect();
        Ok(Self::new(entity_id, E::ENTITY_TYPE).events(events?))
    }

    /// Adds an event.
    #[must_use]
    pub fn event(self, event: NewEvent) -> Self {
        self.events([event])
    }

    /// Adds events.
    #[must_use]
    pub fn events(mut self, events: impl IntoIterator<Item = NewEvent>) -> Self {
        self.events.extend(events);
        self
    }

    /// Appends only if the stream's head is `head`; zero for a new stream. This also saves a read.
    #[must_use]
    pub fn after(mut self, head: Sequence) -> Self {
        self.expected = Some(head);
        self
    }

    /// Sets the events' metadata. An empty `timestamp` or `commit_id` is filled in.
    #[must_use]
    pub fn metadata(mut self, metadata: Metadata) -> Self {
        self.metadata = metadata;
        self
    }

    /// Sets how often to try.
    #[must_use]
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = retry;
        self
    }

    /// Fails with `Duplicate` if the stream has carried out this command, even with no events.
    #[must_use]
    pub fn once(mut self, once: Once) -> Self {
        self.once = Some(once);
        self
    }

    /// [Seals](Commit::seal) the stream after the last event.
    #[must_use]
    pub fn seal(mut self) -> Self {
        self.seals = true;
        self
    }

    /// Adds a write of the caller's own to the transaction.
    #[must_use]
    pub fn extra(mut self, extra: Extra) -> Self {
        self.extras.push(extra);
        self
    }

    /// The commit that puts the events after `head`, with the time and commit id of `stamp`
    /// unless the append has its own. Use one [stamp](crate::EventLog::stamp) for a whole transaction.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` for an empty entity type or event type, or a version below 1; and for
    /// extra writes, which a commit cannot hold: give them to the [`Transaction`](crate::Transaction).
    pub fn to_commit(&self, head: Sequence, stamp: &Metadata) -> Result<Commit, Error> {
        if !self.extras.is_empty() {
            let why = "a commit cannot hold extra writes: add them to the transaction";
            return Err(Error::argument(why).in_stream(&self.entity_id));
        }
        self.commit(head, stamp)
    }

    pub(crate) fn commit(&self, head: Sequence, stamp: &Metadata) -> Result<Commit, Error> {
        let refuse = |why| Err(Error::argument(why).in_stream(&self.entity_id));
        if self.entity_type.is_empty() {
            return refuse("the entity type is empty");
        }
        if self.events.iter().any(|event| event.event_type.is_empty()) {
            return refuse("an event type is empty");
        }
        if self.events.iter().any(|event| event.version < 1) {
            return refuse("an event's version is below 1");
        }
        let mut metadata = self.metadata.or_stamp(stamp);
        metadata.address.take_if(|address| address.is_empty());
        // Metadata is often handed on from the event that caused a command, whose seal is its own.
        metadata.extensions.remove(seal::EXTENSION);
        let mut sequence = head;
        let events = self.events.iter().map(|new| {
            sequence = sequence.next();
            let mut event = new.clone().at(&self.entity_id, sequence, &self.entity_type);
            event.metadata = metadata.clone();
            event
        });
        let mut commit = Commit::new(&self.entity_id, events);
        commit.standstill = self.events.is_empty().then(|| Fence {
            is_standstill: true,
            ..Fence::new(&self.entity_id, &self.entity_type, head)
        });
        if let Some(once) = &self.once {
            commit = commit.once(once.clone());
        }
        Ok(if self.seals { commit.seal() } else { commit })
    }
}
