//! The reasons that are stored in notes and outbox heads.

/// The size of those items must not depend on user code.
const MAX_REASON_BYTES: usize = 1_000;

pub(crate) fn shortened(mut reason: String) -> String {
    if reason.len() > MAX_REASON_BYTES {
        reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
        reason.push('…');
    }
    reason
}
