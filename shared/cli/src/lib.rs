//! The foldstream commands, for any application.
//!
//! The `foldstream` binary runs them on the example shop. A binary of your own gets the same
//! commands for your projections:
//!
//! ```no_run
//! # fn my_application() -> foldstream_projection::declare::Application { Default::default() }
//! fn main() -> std::process::ExitCode {
//!     foldstream::Cli::new(my_application()).run()
//! }
//! ```

mod arguments;
mod changes;
mod commands;
mod consent;
mod databases;
mod deployed;
mod error;
mod input;
mod interrupt;
mod job;
mod journal;
mod lambda_event;
mod options;
mod output;
mod progress;
mod reactions;
mod report;
mod rows;
mod sample;
mod starter;
mod survey;
mod template;
mod versions;
mod writer;

use std::process::ExitCode;

use foldstream_projection::declare::Application;

use commands::Arguments;
use error::{Error, Result};

/// The command line of one application.
#[must_use]
pub struct Cli {
    application: Application,
    demo_events: Option<&'static str>,
}

impl Cli {
    /// The commands for this application.
    pub fn new(application: Application) -> Self {
        Self {
            application,
            demo_events: None,
        }
    }

    /// Sets the text of the event file that `demo` uses when it is given none.
    pub fn demo_events(mut self, text: &'static str) -> Self {
        self.demo_events = Some(text);
        self
    }

    /// Runs the command that the process's arguments name. Call it outside any async runtime.
    ///
    /// The exit code is 1 if the command fails, and 2 if the arguments are wrong.
    pub fn run(self) -> ExitCode {
        match self.execute(Arguments::from_process()) {
            Ok(()) | Err(Error::ClosedPipe) => ExitCode::SUCCESS,
            Err(error) => {
                output::error(error);
                ExitCode::FAILURE
            }
        }
    }

    fn execute(self, arguments: Arguments) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(arguments.run(self))
    }
}
