//! Takes commands and serves rows over HTTP.

fn main() -> std::process::ExitCode {
    foldstream_lambda::run::api(foldstream_shop::application)
}
