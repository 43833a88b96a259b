//! Stopping in time.

use std::time::Duration;

use tokio::time::Instant;

use crate::Error;

/// Kept back from a deadline for the writes that say what was left: notes, checkpoints, releases.
const WIND_DOWN: Duration = Duration::from_millis(500);

/// When to stop starting work, so as to have wound down by `deadline`.
pub(crate) fn wind_down(deadline: Instant) -> Instant {
    deadline - WIND_DOWN.min(deadline.saturating_duration_since(Instant::now()) / 4)
}

/// Runs `work` until `deadline`.
pub(crate) async fn by<T>(
    deadline: Instant,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout_at(deadline, work)
        .await
        .unwrap_or_else(|_| Err(Error::out_of_time()))
}
