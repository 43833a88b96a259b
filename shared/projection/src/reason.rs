//! The reasons that are stored in notes and outbox heads.

use std::fmt;

/// The size of those items must not depend on user code.
const MAX_REASON_BYTES: usize = 1_000;
const MAX_NAME_BYTES: usize = 100;

/// Cuts out the middle of a long reason: its start says what was being done, and its end why that failed.
pub(crate) fn shortened(reason: String) -> String {
    if reason.len() <= MAX_REASON_BYTES {
        return reason;
    }
    let start = reason.floor_char_boundary(MAX_REASON_BYTES / 2);
    let end = reason.ceil_char_boundary(reason.len() - MAX_REASON_BYTES / 2);
    format!("{}…{}", &reason[..start], &reason[end..])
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
