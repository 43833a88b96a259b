fn main() -> std::process::ExitCode {
    foldstream_lambda::run::publisher(app::application)
}
