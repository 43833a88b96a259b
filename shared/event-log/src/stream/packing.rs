//! What may stand around a snapshot's state: its version, and compression.

use std::borrow::Cow;
use std::io::Read as _;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};

use crate::{Error, ErrorKind, Snapshot};

/// The largest state that is packed or unpacked. A small item must not be able to exhaust memory.
pub const MAX_UNPACKED_BYTES: usize = 32 << 20;

/// No JSON starts so. A reader that cannot unpack then fails, where it would take an object with
/// unknown keys for an empty state.
const PACKED: &str = "foldstream-packed:";
const GZIP: &str = "gzip:";
/// Stands first, with a number above 1 and a colon. A reader that knows no versions fails likewise.
const VERSION: &str = "foldstream-version:";

impl Snapshot {
    /// The snapshot with its state compressed. It stays as it is if that saves nothing, if it is
    /// packed already, or if the state is larger than [`MAX_UNPACKED_BYTES`].
    ///
    /// ```
    /// use foldstream_log::{Sequence, Snapshot};
    ///
    /// let state = "ab".repeat(500_000);
    /// let plain = Snapshot::new("order-1", "order", 1, Sequence::new(5), state.clone());
    /// assert!(!plain.size().fits());
    /// let packed = plain.packed();
    /// assert!(packed.size().fits());
    /// assert_eq!(packed.state()?, state.as_bytes());
    /// # Ok::<(), foldstream_log::Error>(())
    /// ```
    #[must_use]
    pub fn packed(mut self) -> Self {
        let (version, state) = self.split();
        if state.len() > MAX_UNPACKED_BYTES || state.starts_with(PACKED.as_bytes()) {
            return self;
        }
        let mut gzip = Vec::new();
        let read = GzEncoder::new(state, Compression::default()).read_to_end(&mut gzip);
        let text = format!("{PACKED}{GZIP}{}", BASE64_STANDARD.encode(gzip));
        if read.is_ok() && text.len() < state.len() {
            self.payload = text.into_bytes();
            return self.with_version(version);
        }
        self
    }

    /// The state: the payload without its version, and unpacked if it is [packed](Self::packed).
    ///
    /// # Errors
    ///
    /// `Snapshot` if the packing is unknown or damaged, or holds more than [`MAX_UNPACKED_BYTES`].
    pub fn state(&self) -> Result<Cow<'_, [u8]>, Error> {
        self.unpacked().map_err(|why| {
            let message = format!("cannot unpack the snapshot: {why}");
            Error::new(ErrorKind::Snapshot, message).in_stream(&self.entity_id)
        })
    }

    pub(crate) fn unpacked(&self) -> Result<Cow<'_, [u8]>, String> {
        let (_, state) = self.split();
        match state.strip_prefix(PACKED.as_bytes()) {
            Some(packed) => unpack(packed).map(Cow::Owned),
            None => Ok(Cow::Borrowed(state)),
        }
    }

    pub(crate) fn version(&self) -> u32 {
        self.split().0
    }

    /// For a snapshot that has no version yet.
    pub(crate) fn with_version(mut self, version: u32) -> Self {
        if version > 1 {
            self.payload = [format!("{VERSION}{version}:").as_bytes(), &self.payload].concat();
        }
        self
    }

    /// The version, and the rest of the payload.
    fn split(&self) -> (u32, &[u8]) {
        let versioned = || {
            let mut parts = self
                .payload
                .strip_prefix(VERSION.as_bytes())?
                .splitn(2, |it| *it == b':');
            Some((
                str::from_utf8(parts.next()?).ok()?.parse().ok()?,
                parts.next()?,
            ))
        };
        versioned().unwrap_or((1, &self.payload))
    }
}

fn unpack(packed: &[u8]) -> Result<Vec<u8>, String> {
    let text = packed
        .strip_prefix(GZIP.as_bytes())
        .ok_or("this version does not know its compression")?;
    let gzip = BASE64_STANDARD
        .decode(text)
        .map_err(|_| "it is not base64")?;
    let mut state = Vec::new();
    GzDecoder::new(&*gzip)
        .take(MAX_UNPACKED_BYTES as u64 + 1)
        .read_to_end(&mut state)
        .map_err(|error| error.to_string())?;
    if state.len() > MAX_UNPACKED_BYTES {
        return Err(format!("it holds more than {MAX_UNPACKED_BYTES} bytes"));
    }
    Ok(state)
}
