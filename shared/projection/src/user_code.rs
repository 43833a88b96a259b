//! Running user code, which may fail or panic.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs user code and turns a panic into a reason. User code gets values of its own and shared
/// references only, so an unwind leaves nothing of the engine's half changed.
pub(crate) fn run<T>(doing: &str, code: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(code))
        .unwrap_or_else(|panic| Err(panicked(&*panic)))
        .map_err(|reason| format!("{doing}: {reason}"))
}

pub(crate) fn panicked(panic: &(dyn Any + Send)) -> String {
    let message = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    format!("panicked: {}", message.unwrap_or("with no message"))
}
