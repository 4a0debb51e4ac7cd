//! Reads JSON Lines or a JSON array, a record at a time.

use std::cell::Cell;
use std::io::{self, BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use minijinja::Value;
use serde::de::{self, Deserializer as _, SeqAccess, Visitor};
use serde_json::Deserializer;

use crate::record::{Emit, Item, Place};

pub const MOST_RECORD_BYTES: usize = 32 << 20;

/// Whether a file starts with an object's first key, perhaps within an array.
pub fn is_start_of_records(start: &[u8]) -> bool {
    let signs = Vec::from_iter(start.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(3));
    signs.starts_with(b"{\"") || signs == b"[{\""
}

/// How far the parser has come.
#[derive(Default)]
struct Progress {
    line_feeds: Cell<usize>,
    /// The line on which the current record starts, and its bytes so far. The line is 0 between records.
    start: Cell<usize>,
    bytes: Cell<usize>,
}

impl Progress {
    fn next_record(&self) {
        self.start.set(0);
        self.bytes.set(0);
    }

    fn place<'a>(&self, file: &'a Path) -> Place<'a> {
        Place::line(file, if self.start.get() == 0 { self.line_feeds.get() + 1 } else { self.start.get() })
    }
}

/// The parser takes a byte at a time from this, so the progress is exact.
struct Counted<'a, R>(R, &'a Progress);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Progress { line_feeds, start, bytes } = self.1;
        let len = self.0.read(buffer)?;
        for byte in &mut buffer[..len] {
            // Files that were joined may have left byte-order marks between records.
            if start.get() == 0 && "\u{feff}".as_bytes().contains(byte) {
                *byte = b' ';
            }
            line_feeds.update(|count| count + usize::from(*byte == b'\n'));
            if start.get() == 0 && !byte.is_ascii_whitespace() && *byte != b',' {
                start.set(line_feeds.get() + 1);
            }
        }
        bytes.update(|count| count + len);
        if bytes.get() > MOST_RECORD_BYTES {
            return Err(io::Error::other(format!(
                "a record may have at most {} MiB",
                MOST_RECORD_BYTES >> 20
            )));
        }
        Ok(len)
    }
}

pub fn read<'f>(mut reader: impl BufRead, file: &'f Path, emit: Emit<'_, 'f>) -> Result<()> {
    let start = reader.fill_buf().with_context(|| format!("could not read {}", file.display()))?;
    let is_array = start.trim_ascii_start().starts_with(b"[");
    let progress = &Progress::default();
    let mut parser = Deserializer::from_reader(Counted(reader, progress));
    let mut records = Records { file, progress, emit, failure: None };
    let parsed = if is_array {
        parser.deserialize_seq(&mut records).and_then(|()| parser.end())
    } else {
        parser.into_iter().try_for_each(|record| records.take(record?))
    };
    parsed.map_err(|error| {
        let place = progress.place(file);
        records.failure.unwrap_or_else(|| match error.to_string() {
            _ if error.is_io() => anyhow!("could not read {place}: {}", io::Error::from(error)),
            reason if reason.contains("unicode code point") => {
                anyhow!("{place} is not UTF-8: save the file as UTF-8")
            }
            reason => anyhow!("{place} is not JSON: {reason}"),
        })
    })
}

struct Records<'a, 'f> {
    file: &'f Path,
    progress: &'a Progress,
    emit: Emit<'a, 'f>,
    /// Why a record was refused. The parser's own errors cannot carry that.
    failure: Option<anyhow::Error>,
}

impl Records<'_, '_> {
    fn take<E: de::Error>(&mut self, record: Value) -> Result<(), E> {
        self.failure = (self.emit)(self.progress.place(self.file), Item::Record(record)).err();
        self.progress.next_record();
        if self.failure.is_some() { Err(E::custom("a record was refused")) } else { Ok(()) }
    }
}

impl<'de> Visitor<'de> for &mut Records<'_, '_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an array of records")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        self.progress.next_record();
        while let Some(record) = array.next_element()? {
            self.take(record)?;
        }
        Ok(())
    }
}
