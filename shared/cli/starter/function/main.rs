//! Every Lambda function. The template's `Handler` says which one a process is.

fn main() -> std::process::ExitCode {
    foldstream::run::any(app::application)
}
