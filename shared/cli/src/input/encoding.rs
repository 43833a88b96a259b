use super::LineError;

/// Decodes UTF-8 or UTF-16, and makes every line ending a line feed.
///
/// JSON starts with an ASCII character, so a zero byte gives UTF-16 away even without a
/// byte-order mark. Legacy code pages are refused: a guess would store the wrong text for good.
pub(super) fn decode(bytes: Vec<u8>) -> Result<String, LineError> {
    let text = match bytes[..] {
        [0xff, 0xfe, 0, 0, ..] | [_, 0, 0, 0, ..] | [0, 0, ..] => {
            return Err(LineError::new(
                1,
                "this is UTF-32 or not text; save it as UTF-8",
            ));
        }
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => {
            return Err(LineError::new(1, "the file is compressed; unpack it first"));
        }
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(&bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, ..] => utf16(&bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let cause = "the text is not UTF-8; save the file as UTF-8";
            after(String::from_utf8_lossy(valid).into_owned(), cause)
        })?,
    };
    Ok(line_feeds(text))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, LineError> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        match character {
            Ok(character) => text.push(character),
            Err(_) => return Err(after(text, "the text is not valid UTF-16")),
        }
    }
    match odd {
        [] => Ok(text),
        _ => Err(after(text, "the UTF-16 text ends in half a character")),
    }
}

/// A JSON string cannot hold a bare carriage return, so this changes no value.
fn line_feeds(text: String) -> String {
    match text.contains('\r') {
        true => text.replace("\r\n", "\n").replace('\r', "\n"),
        false => text,
    }
}

fn after(valid: String, cause: &str) -> LineError {
    LineError::new(line_feeds(valid).matches('\n').count() + 1, cause)
}
