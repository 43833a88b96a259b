//! Sends the effects that are left over, fires timers, and retries parked streams.

fn main() -> std::process::ExitCode {
    foldstream_lambda::run::outbox(foldstream_shop::application)
}
