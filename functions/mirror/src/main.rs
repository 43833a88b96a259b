//! Copies rows from the views table to PostgreSQL.

fn main() -> std::process::ExitCode {
    foldstream_lambda::run::mirror(foldstream_shop::application)
}
