//! A file's bytes, read through the page cache.
#![allow(unsafe_code, reason = "the system can map a file, but cannot promise that nobody changes it")]

use std::fs::File;
use std::io;

pub use memmap2::Mmap;

/// Only for files that are written once, under another name, and replaced by renaming.
pub fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: nothing of ours writes to such a file, or shortens it, once it has its name.
    unsafe { Mmap::map(file) }
}
