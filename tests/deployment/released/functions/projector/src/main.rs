fn main() -> std::process::ExitCode {
    foldstream_lambda::run::projector(app::application)
}
