fn main() -> std::process::ExitCode {
    foldstream_lambda::run::backfill(app::application)
}
