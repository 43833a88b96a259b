//! Text for terminals and logs, in which no event can move the cursor or reorder a line.

use std::fmt::Write as _;
use std::io;

/// Writes control characters, and those that reorder text, as `\uXXXX`. A line of JSON keeps its
/// meaning, since the escapes are JSON's.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            let _ = write!(safe, "\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Makes each line [`printable`], for a logger that writes one whole line at a time.
pub struct PrintableLines<W>(pub W);

impl<W: io::Write> io::Write for PrintableLines<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        let safe = printable(text.trim_end_matches('\n')) + "\n";
        self.0.write_all(safe.as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Cuts out the middle of a text of more than `bytes`: its start says what was being done, and its
/// end why that failed.
pub fn shortened(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.to_owned();
    }
    let start = text.floor_char_boundary(bytes / 2);
    let end = text.ceil_char_boundary(text.len() - bytes / 2);
    format!("{}…{}", &text[..start], &text[end..])
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_line_of_json_keeps_its_meaning_and_loses_its_power_over_a_terminal() {
        let (line, mut log) = (
            serde_json::json!({"stream": "a\u{9b}2J\u{202e}\n"}),
            PrintableLines(Vec::new()),
        );
        log.write_all(format!("{line}\n").as_bytes()).unwrap();
        assert_eq!(log.0, b"{\"stream\":\"a\\u009b2J\\u202e\\n\"}\n");
        assert_eq!(
            serde_json::from_slice::<serde_json::Value>(&log.0).unwrap(),
            line
        );
    }
}
