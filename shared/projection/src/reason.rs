//! The reasons that are stored in notes and outbox heads.

use std::fmt;

/// The size of those items must not depend on user code.
const MAX_REASON_BYTES: usize = 1_000;
const MAX_NAME_BYTES: usize = 100;

pub(crate) fn shortened(reason: String) -> String {
    foldstream_log::failure::shortened(&reason, MAX_REASON_BYTES)
}

/// Quotes a key, an id or a type, or only the start of a long one, which leaves room for the cause.
pub(crate) struct Brief<'a>(pub(crate) &'a str);

impl fmt::Debug for Brief<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = &self.0[..self.0.floor_char_boundary(MAX_NAME_BYTES)];
        let rest = if start.len() < self.0.len() {
            "…"
        } else {
            ""
        };
        write!(f, "{start:?}{rest}")
    }
}
