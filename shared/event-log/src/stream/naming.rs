//! Which ids a stream may have.

use crate::{Details, EntityId, Error, ErrorKind};

/// The longest entity id, in UTF-8 bytes: DynamoDB's limit for a partition key.
pub const MAX_ENTITY_ID_BYTES: usize = 2048;

const RESERVED_PREFIXES: [&str; 2] = ["SYSTEM#", "command-outcome#"];

pub(crate) fn is_reserved(id: &str) -> bool {
    RESERVED_PREFIXES
        .iter()
        .any(|prefix| id.starts_with(prefix))
}

impl EntityId {
    /// Whether the id starts with `SYSTEM#` or `command-outcome#`, which name the log's own items.
    pub fn is_reserved(&self) -> bool {
        is_reserved(self.as_str())
    }

    /// Checks that a stream of this name may be written.
    ///
    /// # Errors
    ///
    /// `ReservedEntityId`, or `InvalidArgument` for an id that is empty or longer than
    /// [`MAX_ENTITY_ID_BYTES`].
    pub fn validate(&self) -> Result<(), Error> {
        self.check_length()?;
        if self.is_reserved() {
            let message = format!("ids that start with {RESERVED_PREFIXES:?} are reserved");
            return Err(Error::new(ErrorKind::ReservedEntityId, message).in_stream(self));
        }
        Ok(())
    }

    /// The part of validation that reads need too: they may look at reserved ids.
    pub(crate) fn check_length(&self) -> Result<(), Error> {
        let (bytes, limit) = (self.as_str().len(), MAX_ENTITY_ID_BYTES);
        if (1..=limit).contains(&bytes) {
            return Ok(());
        }
        let message = format!("an entity id takes 1 to {limit} bytes, and this one has {bytes}");
        Err(Error::argument(message).with_details(Details::Length { bytes, limit }))
    }
}
