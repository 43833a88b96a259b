//! Publishes the events of a PostgreSQL log.

fn main() -> std::process::ExitCode {
    foldstream_lambda::run::relay(foldstream_shop::application)
}
