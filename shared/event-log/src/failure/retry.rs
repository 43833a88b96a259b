//! How often, and how soon, to try again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// Bounds the work of finding a pause. By then even a millisecond has grown to weeks.
const MAX_DOUBLINGS: u32 = 31;

/// A limit on attempts, with exponential, jittered pauses between them.
///
/// The default is 5 attempts, with pauses that start at up to 25 ms and never pass 1 s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    attempts: u32,
    first_pause: Duration,
    longest_pause: Duration,
}

impl Default for Retry {
    fn default() -> Self {
        Self::attempts(5)
    }
}

impl Retry {
    /// At most this many attempts, the first included, with the default pauses.
    pub const fn attempts(attempts: u32) -> Self {
        let (first_pause, longest_pause) = (Duration::from_millis(25), Duration::from_secs(1));
        Self {
            attempts,
            first_pause,
            longest_pause,
        }
    }

    /// Sets the first pause, which doubles each time, and the longest.
    #[must_use]
    pub const fn with_pauses(mut self, first: Duration, longest: Duration) -> Self {
        self.first_pause = first;
        self.longest_pause = longest;
        self
    }

    /// Begins a run of attempts. Not part of the stable API.
    #[doc(hidden)]
    pub fn start(self) -> Backoff {
        Backoff {
            retry: self,
            failures: 0,
        }
    }
}

/// The pause after `failures` failed attempts, or `None` if no attempt is left. `jitter`, from 0
/// to 1, shortens it by up to a half. (`backon`'s own jitter would lengthen it beyond the longest.)
pub fn pause(retry: Retry, failures: u32, jitter: f64) -> Option<Duration> {
    let pauses = ExponentialBuilder::new()
        .with_min_delay(retry.first_pause)
        .with_max_delay(retry.longest_pause)
        .without_max_times();
    let doublings = failures.saturating_sub(1).min(MAX_DOUBLINGS);
    let full = pauses.build().nth(doublings as usize)?;
    (failures < retry.attempts).then(|| full - (full / 2).mul_f64(jitter))
}

/// Counts failed attempts and pauses between them. Time comes from tokio and jitter from
/// `fastrand`'s thread-local generator, so a run with a paused clock and a seed repeats exactly.
pub struct Backoff {
    retry: Retry,
    /// The attempts that have failed so far.
    pub failures: u32,
}

impl Backoff {
    /// Counts a failure and pauses before the next attempt. False, at once, if there is none left.
    pub async fn wait(&mut self) -> bool {
        self.failures = self.failures.saturating_add(1);
        let pause = pause(self.retry, self.failures, fastrand::f64());
        if let Some(pause) = pause.filter(|pause| !pause.is_zero()) {
            tokio::time::sleep(pause).await;
        }
        pause.is_some()
    }
}
