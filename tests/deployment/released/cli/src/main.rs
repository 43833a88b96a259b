//! The foldstream commands, for this application.

fn main() -> std::process::ExitCode {
    foldstream::Cli::new(app::application())
        .demo_events(include_str!("../../events/sample.jsonl"))
        .run()
}
