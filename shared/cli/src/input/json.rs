//! Splits text into JSON values without parsing them, so that numbers keep their digits.

use serde_json::value::RawValue;

use super::LineError;

/// Lambda's largest payload, and sixteen times the largest event.
const MAX_VALUE_BYTES: usize = 6 * 1024 * 1024;
/// Leaves room below 128, where the JSON reader of the functions stops.
const MAX_DEPTH: usize = 100;

/// One value, with no white space outside its strings.
#[derive(Debug)]
pub(crate) struct Located {
    /// Where it starts in the text.
    pub offset: usize,
    pub line: usize,
    pub json: String,
}

pub(crate) struct Values<'a> {
    text: &'a str,
    at: usize,
    line: usize,
}

impl<'a> Values<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            text,
            at: 0,
            line: 1,
        }
    }

    /// The next value, whatever its kind.
    pub fn next_value(&mut self) -> Result<Option<Located>, LineError> {
        self.peek().map(|_| self.value()).transpose()
    }

    /// Visits every value, taking an array at the top level as a list of values.
    pub fn each_item(
        mut self,
        mut visit: impl FnMut(Located) -> Result<(), LineError>,
    ) -> Result<(), LineError> {
        while self.peek().is_some() {
            let opened = self.line;
            if !self.take('[') {
                visit(self.value()?)?;
            } else if !self.take(']') {
                visit(self.value()?)?;
                while self.take(',') {
                    visit(self.value()?)?;
                }
                if !self.take(']') {
                    let cause = format!("expected `,` or `]` in the array from line {opened}");
                    return Err(LineError::new(self.line, cause));
                }
            }
        }
        Ok(())
    }

    /// Skips white space, and the marks that joined or old Windows files have between values.
    fn peek(&mut self) -> Option<char> {
        let rest = &self.text[self.at..];
        let blank = |c: char| c.is_whitespace() || c == '\u{feff}' || c == '\u{1a}';
        self.advance(rest.len() - rest.trim_start_matches(blank).len());
        self.text[self.at..].chars().next()
    }

    fn take(&mut self, wanted: char) -> bool {
        let found = self.peek() == Some(wanted);
        self.at += usize::from(found);
        found
    }

    fn advance(&mut self, bytes: usize) {
        self.line += self.text[self.at..][..bytes].matches('\n').count();
        self.at += bytes;
    }

    fn value(&mut self) -> Result<Located, LineError> {
        self.peek();
        let (rest, line) = (&self.text[self.at..], self.line);
        // The reader sees no more than the limit, so a huge line is refused without reading it.
        let window = &rest[..rest.floor_char_boundary(MAX_VALUE_BYTES)];
        let mut values = serde_json::Deserializer::from_str(window).into_iter::<&RawValue>();
        let raw = match values.next() {
            Some(Ok(raw)) => raw.get(),
            Some(Err(error)) if !error.is_eof() => return Err(self.malformed(&error)),
            _ if window.len() < rest.len() => {
                return Err(LineError::new(line, "the value is longer than 6 MiB"));
            }
            _ => {
                return Err(LineError::new(
                    line,
                    "the file ends in the middle of a value",
                ));
            }
        };
        let (json, depth) = compact(raw);
        if depth > MAX_DEPTH {
            let cause = format!("the value is nested {depth} deep, and the limit is {MAX_DEPTH}");
            return Err(LineError::new(line, cause));
        }
        let offset = self.at;
        self.advance(raw.len());
        Ok(Located { offset, line, json })
    }

    /// The reader counts lines and bytes from the start of the value.
    fn malformed(&self, error: &serde_json::Error) -> LineError {
        let lines = error.line().saturating_sub(1);
        let passed = self.text[self.at..].split_inclusive('\n').take(lines);
        let at = self.at + passed.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(at));
        let on_line = before.rsplit('\n').next().unwrap_or_default().chars();
        let column = on_line.filter(|c| *c != '\u{feff}').count() + 1;
        let place = match lines {
            0 => format!("column {column}"),
            _ => format!("line {}, column {column}", self.line + lines),
        };
        let cause = explain(bare(error), before, after);
        LineError::new(self.line, format!("not valid JSON at {place}: {cause}"))
    }
}

/// Names the mistakes that people make, where the reader only says what it expected.
fn explain(cause: String, before: &str, after: &str) -> String {
    let next = |starts: &[&str]| starts.iter().any(|start| after.starts_with(start));
    if next(&["\0"]) {
        "this is UTF-32 or not text; save it as UTF-8"
    } else if cause.starts_with("control character") {
        "a string is not closed, or holds a raw control character"
    } else if cause.starts_with("invalid escape") {
        "a backslash in a string must be doubled, or start an escape"
    } else if next(&["}", "]"]) && before.trim_end().ends_with(',') {
        "trailing comma"
    } else if next(&["//", "/*", "#"]) {
        "JSON has no comments"
    } else if next(&["```"]) {
        "remove the Markdown fence"
    } else if next(&["NaN", "Infinity"]) {
        "JSON has no NaN or Infinity"
    } else if next(&["'", "\u{201c}", "\u{201d}"]) {
        "strings take straight double quotes"
    } else {
        &cause
    }
    .to_owned()
}

/// The error without its position, which counts from wherever the reader was started.
pub(crate) fn bare(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let cause = text
        .rsplit_once(" at line ")
        .map_or(&*text, |(cause, _)| cause);
    cause.to_owned()
}

/// Valid JSON without the white space between its tokens, and how deeply it nests.
pub(crate) fn compact(json: &str) -> (String, usize) {
    let (mut in_string, mut escaped, mut depth, mut deepest) = (false, false, 0, 0);
    let mut text = json.to_owned();
    text.retain(|c| {
        match c {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            '"' => in_string = !in_string,
            _ if in_string => {}
            '{' | '[' => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
            '}' | ']' => depth -= 1,
            _ => return !c.is_ascii_whitespace(),
        }
        true
    });
    (text, deepest)
}
