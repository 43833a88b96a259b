fn main() -> std::process::ExitCode {
    foldstream_lambda::run::outbox(app::application)
}
