//! Everything that reaches the terminal goes through here, so that no event can drive it.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write as _};

use clap::builder::styling::{AnsiColor, Style};
pub(crate) use foldstream_log::failure::{printable, shortened};

use crate::error::{Error, Result};

/// Prints one line. A line of JSON keeps its meaning, since the escapes are JSON's.
pub(crate) fn line(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{}", printable(&text.to_string())).map_err(Error::from_output)
}

/// Prints one line on standard error.
pub(crate) fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&text.to_string()));
}

/// Prints a warning on standard error.
pub(crate) fn warning(text: impl Display) {
    let style = AnsiColor::Yellow.on_default().bold();
    let _ = write_labelled(io::stderr(), style, "warning: ", text);
}

/// Prints a line that starts with `label`, which is in `style` on a terminal.
pub(crate) fn labelled(style: Style, label: &str, text: impl Display) -> Result<()> {
    write_labelled(io::stdout(), style, label, text).map_err(Error::from_output)
}

/// Prints why the command failed.
pub(crate) fn error(text: impl Display) {
    let style = AnsiColor::Red.on_default().bold();
    let _ = write_labelled(io::stderr(), style, "error: ", text);
}

fn write_labelled(
    mut to: impl io::Write + IsTerminal,
    style: Style,
    label: &str,
    text: impl Display,
) -> io::Result<()> {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    let plain = !to.is_terminal() || !variable("NO_COLOR").is_empty() || variable("TERM") == "dumb";
    let style = if plain { Style::new() } else { style };
    let (label, text) = (printable(label), printable(&text.to_string()));
    writeln!(to, "{style}{label}{style:#}{text}")
}

/// Prints several lines that hold nothing of an event's.
pub(crate) fn verbatim(text: &[u8]) -> Result<()> {
    io::stdout().write_all(text).map_err(Error::from_output)
}

/// `1 event`, `2 events`.
pub(crate) fn count<N: Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    format!(
        "{number} {noun}{}",
        if number == N::from(1) { "" } else { "s" }
    )
}
