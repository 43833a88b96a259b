fn main() -> std::process::ExitCode {
    foldstream_lambda::run::subscriber(app::application)
}
