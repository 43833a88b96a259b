//! The AWS services that foldstream uses, embedded: no account, no Docker.
//!
//! [`Services`] answers real SDK clients on one loopback port. It counts what it is asked, and
//! can be told to fail in the ways that AWS does. [`StreamPoller`] and [`QueuePoller`] feed handlers
//! as Lambda would. With the feature `stack`, `Stack` runs a whole application on them,
//! and `Live` keeps one running.
//!
//! ```
//! use foldstream_local::{Fault, Services, When};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let services = Services::start()?;
//! services.inject(When::operation("ListTables"), Fault::Throttle);
//!
//! // The SDK retries the throttled call.
//! services.dynamodb().list_tables().send().await?;
//! assert_eq!(services.counts().operation("ListTables"), 2);
//! # Ok(())
//! # }
//! ```

mod broker;
mod contention;
mod counts;
mod direct;
mod dynamodb;
mod error;
mod fault;
mod gateway;
mod pattern;
mod poller;
mod reply;
mod request;
mod rules;
mod services;
#[cfg(feature = "stack")]
mod stack;

pub use broker::Accepted;
pub use counts::Counts;
pub use error::Error;
pub use fault::{EntryFault, Fault, Hook};
pub use pattern::Pattern;
#[doc(hidden)]
pub use poller::records::{message_attribute, queue_record, stream_record};
pub use poller::{Invocation, QueuePoller, StreamPoller};
pub use request::{Request, Service};
pub use rules::{Hold, Injection, When};
pub use services::{Hosting, Services};
#[cfg(feature = "stack")]
pub use stack::{Function, Happening, Live, LiveClock, Row, Stack};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks past poisoning: a test's panicking hook must not hide its message behind a second panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
