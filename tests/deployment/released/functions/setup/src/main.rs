fn main() -> std::process::ExitCode {
    foldstream_lambda::run::setup(app::application)
}
