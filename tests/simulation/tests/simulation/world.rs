//! What all parts of one run share: time, chance, and the record of what went wrong.
//!
//! All chance comes from the thread's `fastrand`, which the engine's jitter uses too, and all time
//! from tokio's paused clock. One thread and one seed therefore give one run.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::change::Rule;

pub type Marks = BTreeMap<&'static str, u64>;

/// A guard that the store ignores, a read that it slows down, or a rule for changes that is turned
/// off, to show that the simulator notices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    RowGuard,
    CheckpointGuard,
    NoteGuard,
    SerialReads,
    /// The log forgets which commands it has carried out.
    Markers,
    /// The log shows a sweep no event that has yet to be delivered.
    StaleHeads,
    Without(Rule),
}

/// How likely each fault is. A seed turns some off altogether: faults that always come together hide each other.
pub struct Rates {
    pub throttle: f64,
    pub outage: f64,
    pub lost_reply: f64,
    pub stall: f64,
    pub half_visible: f64,
    pub short_page: f64,
    pub refusal: f64,
    pub crash: f64,
    pub repeat: f64,
}

pub struct World {
    pub rates: Rates,
    pub sabotage: Option<Sabotage>,
    pub requests: AtomicU64,
    start: Instant,
    calm: AtomicBool,
    fixed: AtomicBool,
    marks: Mutex<Marks>,
    violation: Mutex<Option<String>>,
}

/// What one invocation has met and done, in its own task and in the requests that it started.
pub struct Ledger {
    pub began: Instant,
    /// A fault or a rival got in its way.
    pub was_hindered: AtomicBool,
    /// It stored something that it will not have to do again.
    pub has_gained: AtomicBool,
    pub has_read_log: AtomicBool,
}

impl Default for Ledger {
    fn default() -> Self {
        let (was_hindered, has_gained, has_read_log) = Default::default();
        Self {
            began: Instant::now(),
            was_hindered,
            has_gained,
            has_read_log,
        }
    }
}

tokio::task_local! {
    pub static LEDGER: Arc<Ledger>;
}

pub fn hinder() {
    let _ = LEDGER.try_with(|ledger| ledger.was_hindered.store(true, Ordering::Relaxed));
}

pub fn gain() {
    let _ = LEDGER.try_with(|ledger| ledger.has_gained.store(true, Ordering::Relaxed));
}

/// Starts a request that lands even if its sender has crashed.
pub fn spawn<T: Send + 'static>(
    request: impl Future<Output = T> + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    let ledger = LEDGER.try_with(Arc::clone).unwrap_or_default();
    tokio::spawn(LEDGER.scope(ledger, request))
}

pub fn simulate<T>(seed: u64, run: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    runtime.unwrap().block_on(run)
}

pub fn millis(most: u64) -> Duration {
    Duration::from_millis(fastrand::u64(..=most))
}

pub fn one_in(odds: u32) -> bool {
    fastrand::u32(..odds) == 0
}

impl World {
    pub const EPOCH: Timestamp = Timestamp::constant(1_800_000_000, 0);

    pub fn new(sabotage: Option<Sabotage>) -> Self {
        let rate = |most: f64| {
            if one_in(3) {
                0.0
            } else {
                fastrand::f64() * most
            }
        };
        let rates = Rates {
            throttle: rate(0.2),
            outage: rate(0.06),
            lost_reply: rate(0.1),
            stall: rate(0.03),
            half_visible: rate(1.0),
            short_page: rate(0.5),
            refusal: rate(0.4),
            crash: rate(0.4),
            repeat: rate(0.5),
        };
        let (requests, calm, fixed, marks, violation) = Default::default();
        Self {
            rates,
            sabotage,
            requests,
            start: Instant::now(),
            calm,
            fixed,
            marks,
            violation,
        }
    }

    pub fn now(&self) -> Timestamp {
        Self::EPOCH + self.start.elapsed()
    }

    /// Whether a fault with this rate strikes.
    pub fn strikes(&self, rate: f64) -> bool {
        let strikes = !self.is_calm() && fastrand::f64() < rate;
        if strikes {
            hinder();
        }
        strikes
    }

    /// Counts a request, and lets it travel. A stalled one outlasts a lease.
    pub async fn travel(&self) {
        self.requests.fetch_add(1, Ordering::Relaxed);
        sleep(if self.strikes(self.rates.stall) {
            millis(45_000)
        } else {
            millis(10)
        })
        .await;
    }

    /// Stops the faults of stores, sinks and workers, or starts them again.
    pub fn set_calm(&self, calm: bool) {
        self.calm.store(calm, Ordering::Relaxed);
    }

    pub fn is_calm(&self) -> bool {
        self.calm.load(Ordering::Relaxed)
    }

    /// Deploys the fix for poison events, or the bug again.
    pub fn set_fixed(&self, fixed: bool) {
        self.fixed.store(fixed, Ordering::Relaxed);
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed.load(Ordering::Relaxed)
    }

    pub fn mark_if(&self, reached: bool, mark: &'static str) {
        if reached {
            *self.marks.lock().unwrap().entry(mark).or_default() += 1;
        }
    }

    pub fn mark(&self, mark: &'static str) {
        self.mark_if(true, mark);
    }

    /// Records the first promise that is broken.
    pub fn demand(&self, holds: bool, promise: &str, fault: impl FnOnce() -> String) {
        if !holds {
            let at = self.start.elapsed();
            self.violation
                .lock()
                .unwrap()
                .get_or_insert_with(|| format!("`{promise}` is broken at {at:?}: {}", fault()));
        }
    }

    pub fn is_broken(&self) -> bool {
        self.violation.lock().unwrap().is_some()
    }

    pub fn verdict(&self) -> Result<Marks, String> {
        let mut marks = self.marks.lock().unwrap().clone();
        marks.insert("requests", self.requests.load(Ordering::Relaxed));
        self.violation
            .lock()
            .unwrap()
            .clone()
            .map_or(Ok(marks), Err)
    }
}
