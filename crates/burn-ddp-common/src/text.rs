//! Turns the bytes of a user's file into text.

use std::io;
use std::path::Path;
use std::str::Utf8Error;

/// UTF-8, without the byte order mark that Windows editors put first.
pub fn decode(bytes: &[u8]) -> Result<&str, Utf8Error> {
    Ok(str::from_utf8(bytes)?.trim_start_matches('\u{feff}'))
}

/// Reads a whole file through [`decode`].
pub fn read(file: &Path) -> io::Result<String> {
    let bytes = std::fs::read(file)?;
    let text = decode(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_byte_order_mark_is_dropped_and_utf_16_is_refused() {
        assert_eq!(super::decode(b"\xef\xbb\xbfa"), Ok("a"));
        assert!(super::decode(b"\xff\xfea\0").is_err());
    }
}
