//! Text as editors and shells save it: UTF-8, or whatever its byte-order mark says.

use std::borrow::Cow;
use std::io;
use std::path::Path;

#[derive(Debug, thiserror::Error)]
#[error("the text is neither UTF-8 nor UTF-16, at line {line}")]
pub struct EncodingError {
    line: usize,
}

/// The text, without its byte-order mark.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, EncodingError> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (text, _, true) => {
            let sound = text.chars().take_while(|character| *character != char::REPLACEMENT_CHARACTER);
            Err(EncodingError { line: 1 + sound.filter(|character| *character == '\n').count() })
        }
    }
}

/// Like [`std::fs::read_to_string`], for a file that a person may have saved.
pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    let bytes = std::fs::read(path)?;
    decode_text(&bytes).map(Cow::into_owned).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
