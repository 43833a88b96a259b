//! Commands that take effect once, however often they are sent.

use std::time::Duration;

use jiff::Timestamp;
use sha2::{Digest, Sha256};

use crate::{Details, EntityId, Error, ErrorKind, Sequence};

/// The longest command id, in UTF-8 bytes. With the longest entity id it fits a PostgreSQL index.
pub const MAX_COMMAND_ID_BYTES: usize = 512;

/// A century, which every back end can add to the time. Longer is as good as for ever.
const LONGEST_LIFE: Duration = Duration::from_secs(100 * 366 * 86_400);

/// Among a stream's markers, the item that names the last command without events.
pub(crate) const LAST_IDLE_SK: i64 = 0;

/// A command id that a stream accepts once. The commit leaves a *marker*, and a repeat fails with
/// [`Duplicate`](ErrorKind::Duplicate).
///
/// ```
/// use foldstream_log::{Append, ErrorKind, EventLog, MemoryLog, NewEvent, Once};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let log = MemoryLog::new();
/// let pay = Append::new("pay-1", "payment")
///     .event(NewEvent::new("payment:captured", "{}"))
///     .once(Once::new("request-7"));
/// log.append(pay.clone()).await.unwrap();
/// assert_eq!(log.append(pay).await.unwrap_err().kind(), ErrorKind::Duplicate);
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Once {
    pub(crate) command_id: String,
    pub(crate) life: Option<Duration>,
    /// A hash of the request, in hex.
    pub(crate) fingerprint: Option<String>,
}

impl Once {
    /// A marker for this command id, of 1 to [`MAX_COMMAND_ID_BYTES`] bytes, that is kept for ever.
    pub fn new(command_id: impl Into<String>) -> Self {
        Self {
            command_id: command_id.into(),
            life: None,
            fingerprint: None,
        }
    }

    /// Ties the id to the request's content, of which the marker keeps a hash. A repeat with other
    /// content fails with [`CommandMismatch`](ErrorKind::CommandMismatch). Content is compared only
    /// if both sendings have a fingerprint.
    #[must_use]
    pub fn with_fingerprint(mut self, request: impl AsRef<[u8]>) -> Self {
        self.fingerprint = Some(hash_in_hex(request));
        self
    }

    /// The error for this command, on a stream that has a marker for its id.
    pub(crate) fn refusal(&self, id: &EntityId, found: &StoredMarker) -> Error {
        let (command_id, head) = (self.command_id.clone(), found.head);
        match (&self.fingerprint, &found.fingerprint) {
            (Some(own), Some(stored)) if own != stored => {
                let message = format!(
                    "the command id {command_id:?} has been used for a different request; use a new one"
                );
                Error::new(ErrorKind::CommandMismatch, message).in_stream(id)
            }
            _ => {
                let message =
                    format!("command {command_id:?} has been carried out already, up to {head}");
                Error::new(ErrorKind::Duplicate, message)
                    .in_stream(id)
                    .with_details(Details::Duplicate { command_id, head })
            }
        }
    }

    /// Fails if the stream has a marker for this command's id.
    pub(crate) fn check(&self, id: &EntityId, found: Option<StoredMarker>) -> Result<(), Error> {
        found.map_or(Ok(()), |found| Err(self.refusal(id, &found)))
    }

    /// Forgets the command after this long. The stream then accepts its id again.
    #[must_use]
    pub fn expiring_after(mut self, life: Duration) -> Self {
        self.life = Some(life).filter(|life| *life <= LONGEST_LIFE);
        self
    }

    /// When a marker that is written at `now` expires, in Unix seconds, rounded up.
    pub(crate) fn expiry(&self, now: Timestamp) -> Option<i64> {
        let millis = i64::try_from(self.life?.as_millis()).ok()?;
        Some((now.as_millisecond() + millis + 999).div_euclid(1000))
    }
}

pub(crate) fn check_command_id(id: &EntityId, command_id: &str) -> Result<(), Error> {
    let (bytes, limit) = (command_id.len(), MAX_COMMAND_ID_BYTES);
    if (1..=limit).contains(&bytes) {
        return Ok(());
    }
    let message = format!("a command id takes 1 to {limit} bytes, and this one has {bytes}");
    let error = Error::argument(message).with_details(Details::Length { bytes, limit });
    Err(error.in_stream(id))
}

/// What a stream remembers of a command.
#[derive(Clone, Debug)]
pub(crate) struct StoredMarker {
    /// The stream's head after the command.
    pub(crate) head: Sequence,
    pub(crate) fingerprint: Option<String>,
}

fn hash_in_hex(bytes: impl AsRef<[u8]>) -> String {
    let hash = Sha256::digest(bytes);
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A partition of our own for one stream. The id is hashed, since it may fill a key by itself.
pub(crate) fn side_partition(kind: &str, id: &EntityId) -> String {
    format!("SYSTEM#{kind}#{}", hash_in_hex(id.as_str()))
}

/// A stream's markers share a partition, so that a rekey can find them.
pub(crate) fn marker_partition(id: &EntityId) -> String {
    side_partition("COMMANDS", id)
}

/// A sort key is a number, and evt reads it as an int64. It is kept negative, so that no reader
/// mistakes a marker for an event.
pub(crate) fn marker_sort_key(command_id: &str) -> i64 {
    let hash = Sha256::digest(command_id);
    let bits = hash[..8]
        .iter()
        .fold(0, |bits, byte| bits << 8 | i64::from(*byte));
    bits | i64::MIN
}

/// A marker that a transaction is to leave.
pub(crate) struct Marker<'a> {
    pub(crate) id: &'a EntityId,
    pub(crate) once: &'a Once,
    /// The stream's head after the command.
    pub(crate) head: Sequence,
    /// Whether the command has no events.
    pub(crate) is_idle: bool,
}
