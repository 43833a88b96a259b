//! How often and how soon to try again.

use std::time::Duration;

use foldstream_log::{Retry, failure};

use crate::{Error, ErrorKind};

/// A number of attempts, with waits that double from a first one up to a longest one. Each wait is
/// jittered down by up to a half, so that rivals do not meet again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPolicy(Retry);

impl RetryPolicy {
    /// `attempts` counts the first try as well.
    pub const fn new(attempts: u32, first: Duration, longest: Duration) -> Self {
        Self(Retry::attempts(attempts).with_pauses(first, longest))
    }

    /// The wait after `failures` failed attempts, or `None` when they are used up. `jitter` is
    /// from 0 to 1.
    pub(crate) fn wait(&self, failures: u32, jitter: f64) -> Option<Duration> {
        failure::pause(self.0, failures, jitter)
    }

    pub(crate) fn start(self) -> Backoff {
        Backoff(self.0.start())
    }

    /// Repeats a request for as long as it is only contended.
    pub(crate) async fn persist<T, F>(self, mut request: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut backoff = self.start();
        loop {
            match request().await {
                Err(error) if error.kind() == ErrorKind::Contended && backoff.wait().await => {}
                result => return result,
            }
        }
    }
}

/// A run of attempts under a policy.
pub(crate) struct Backoff(failure::Backoff);

impl Backoff {
    /// Counts a failure and waits; false if there is to be no further attempt.
    pub(crate) async fn wait(&mut self) -> bool {
        self.0.wait().await
    }

    /// As [`wait`](Self::wait), after losing a race for `what`.
    pub(crate) async fn lost(&mut self, what: &str) -> Result<(), Error> {
        if self.wait().await {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Contended,
            format!("lost the race for {what} {} times", self.0.failures),
        ))
    }

    pub(crate) fn reset(&mut self) {
        self.0.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_longest_and_end_with_the_attempts() {
        let policy = RetryPolicy::new(5, Duration::from_secs(2), Duration::from_secs(10));
        let waits: Vec<_> = (1..=5)
            .map(|failures| policy.wait(failures, 0.0).map(|wait| wait.as_secs()))
            .collect();
        assert_eq!(waits, [Some(2), Some(4), Some(8), Some(10), None]);
        assert_eq!(policy.wait(2, 1.0), Some(Duration::from_secs(2)));
    }
}
