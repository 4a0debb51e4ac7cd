//! A file that grows, and that catches up once a full disk has room again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub(super) struct LogFile {
    file: File,
    /// How many of its bytes are final. A failed write may have left more.
    written: u64,
    unwritten: Vec<u8>,
    is_too_long: bool,
}

impl LogFile {
    pub(super) fn new(file: File) -> io::Result<Self> {
        Ok(Self { written: file.metadata()?.len(), file, unwritten: Vec::new(), is_too_long: false })
    }

    pub(super) fn add(&mut self, bytes: &[u8]) {
        self.unwritten.extend(bytes);
    }

    /// Takes back the last `bytes`, which one call added.
    pub(super) fn take_back(&mut self, bytes: usize) {
        match self.unwritten.len().checked_sub(bytes) {
            Some(rest) => self.unwritten.truncate(rest),
            None => self.written -= bytes as u64,
        }
        self.is_too_long = true;
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.unwritten, self.written)?;
        self.written += std::mem::take(&mut self.unwritten).len() as u64;
        if self.is_too_long {
            self.file.set_len(self.written)?;
            self.is_too_long = false;
        }
        Ok(())
    }
}
