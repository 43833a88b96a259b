//! Streams that are closed for good.

use crate::{EntityId, Error, ErrorKind, Event, Sequence};

/// The metadata extension of a sealed stream's last event.
pub(crate) const EXTENSION: &str = "foldstream.sealed";

impl Event {
    /// Whether this event [sealed](crate::Commit::seal) its stream, so that none can follow it.
    pub fn seals_stream(&self) -> bool {
        self.metadata.extensions.contains_key(EXTENSION)
    }
}

pub(crate) fn sealed(id: &EntityId, head: Sequence) -> Error {
    let message = format!("it was sealed at {head}, and takes no more events");
    Error::new(ErrorKind::Sealed, message).in_stream(id)
}

/// What DynamoDB's head item holds once the stream is sealed: a value that no writer's
/// `head = :prev` can match, whether or not it knows of seals.
pub(crate) fn stored_head(last: Sequence) -> i64 {
    last.get().saturating_neg()
}
