//! Reads a text file as one document, a chunk at a time.

use std::io::{BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::record::{CHUNK_BYTES, Emit, Example, Item, Place, chunk_len};

/// Lines may end as on any system, and the last need not end at all. Files that were joined may have
/// left byte-order marks.
pub fn read<'f>(mut reader: impl BufRead, file: &'f Path, emit: Emit<'_, 'f>) -> Result<()> {
    let mut waiting = Vec::new();
    let mut line = 1;
    let mut opens = true;
    loop {
        let wanted = CHUNK_BYTES + 1 - waiting.len();
        let read = reader.by_ref().take(wanted as u64).read_to_end(&mut waiting);
        let ends = read.with_context(|| format!("could not read {}", file.display()))? < wanted;
        let chunk: Vec<_> = waiting.drain(..chunk_len(&waiting)).collect();
        let place =
            |at: usize| Place::line(file, line + chunk[..at].iter().filter(|byte| **byte == b'\n').count());
        let mut text = match str::from_utf8(&chunk) {
            Ok(text) => text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', ""),
            Err(error) => bail!("{} is not UTF-8: save the file as UTF-8 text", place(error.valid_up_to())),
        };
        if let Some(at) = chunk.iter().position(|byte| *byte == 0) {
            bail!("{} has NUL characters: save it as UTF-8 text", place(at));
        }
        if opens && ends && text.trim().is_empty() {
            return Ok(());
        }
        if ends && !text.ends_with('\n') {
            text.push('\n');
        }
        emit(place(0), Item::Chunk(Example::Text { text, opens, ends }))?;
        if ends {
            return Ok(());
        }
        line = place(chunk.len()).number;
        opens = false;
    }
}
