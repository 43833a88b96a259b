//! Asking before anything is deleted or sent again.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use crate::error::{Error, Result};
use crate::output::printable;

#[derive(clap::Args)]
pub(crate) struct Consent {
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    /// Passes on a dry run, with `--yes`, or if the user agrees. `action` completes "This would".
    pub fn ask(&self, action: impl Display) -> Result<()> {
        if self.dry_run || self.yes {
            return Ok(());
        }
        // A question that nobody can see would look like a hang.
        if !has_terminal() {
            return Err(Error::new(format!(
                "this would {action}, and there is no terminal to ask on. \
                 Add --yes to go ahead, or --dry-run to see more. Nothing was changed."
            )));
        }
        confirm(action)
    }
}

pub(crate) fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Asks on the terminal.
pub(crate) fn confirm(action: impl Display) -> Result<()> {
    let action = printable(&action.to_string());
    write!(io::stderr(), "This would {action}. Go ahead? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_ascii_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Error::new("not confirmed. Nothing was changed.")),
    }
}
