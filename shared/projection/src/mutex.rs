use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: no lock here is held across a change that a panic could leave half made.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
