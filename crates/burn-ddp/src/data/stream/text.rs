//! The lines of text files, in parts of equally many bytes. A line belongs to the part in which it starts.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::{Items, Stream};
use crate::error::Result;
use crate::{DdpError, Source};

/// These constants must never change, because a checkpoint's position is counted in parts.
const PARTS_WANTED: u64 = 1 << 14;
const PART_BYTES: (u64, u64) = (256, 4 << 20);
const LONGEST_LINE: u64 = 64 << 20;
/// A file's digest covers 64 evenly spaced blocks of 64 KiB. So it covers all of a file of up to 4 MiB.
const DIGESTED: (u64, u64) = (64, 64 << 10);

/// Every line of some UTF-8 files, without its line ending. Blank lines count, and none may exceed 64 MiB.
///
/// Ranks get equal shares of the bytes, whatever the files' number and sizes.
#[derive(Debug, Clone)]
pub struct TextLines {
    files: Vec<TextFile>,
    part_bytes: u64,
    parts: usize,
}

#[derive(Debug, Clone)]
struct TextFile {
    path: PathBuf,
    bytes: u64,
    first_part: usize,
    digest: String,
}

impl TextLines {
    /// All ranks must list the same files in the same order. Each file's first line is checked now.
    pub fn new(files: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let open = |path: &Path| {
            TextFile::open(path).map_err(|error| DdpError::Data(named(path, error).to_string()))
        };
        let mut files = files.into_iter().map(|path| open(path.as_ref())).collect::<Result<Vec<_>>>()?;
        let total: u64 = files.iter().map(|file| file.bytes).sum();
        let part_bytes = (total / PARTS_WANTED).clamp(PART_BYTES.0, PART_BYTES.1);
        let mut parts = 0;
        for file in &mut files {
            file.first_part = parts;
            parts += file.bytes.div_ceil(part_bytes) as usize;
        }
        Ok(Self { files, part_bytes, parts })
    }
}

impl Stream for TextLines {
    type Item = String;

    fn parts(&self) -> usize {
        self.parts
    }

    fn read(&self, part: usize) -> io::Result<Items<'_, String>> {
        if part >= self.parts {
            return Err(io::Error::other(format!("there are only {} parts", self.parts)));
        }
        let file = &self.files[self.files.partition_point(|file| file.first_part <= part) - 1];
        let start = (part - file.first_part) as u64 * self.part_bytes;
        let lines = file.lines(start, start + self.part_bytes).map_err(|error| named(&file.path, error))?;
        Ok(Box::new(lines.map(|line| line.map_err(|error| named(&file.path, error)))))
    }

    /// The fingerprint covers only the files' sizes, so that the files may be moved or renamed.
    fn fingerprint(&self) -> String {
        let mut sizes = Sha256::new();
        self.files.iter().for_each(|file| sizes.update(file.bytes.to_le_bytes()));
        let total: u64 = self.files.iter().map(|file| file.bytes).sum();
        format!("{} files of {total} bytes in all ({:.8x})", self.files.len(), sizes.finalize())
    }

    fn sources(&self) -> Vec<Source> {
        self.files.iter().map(|file| Source::new(file.path.display(), &file.digest)).collect()
    }
}

/// Hashes a sample of the file, because reading all of a large one would delay every start.
fn digest(path: &Path, bytes: u64) -> io::Result<String> {
    let (blocks, block_bytes) = DIGESTED;
    let file = File::open(path)?;
    let mut digest = Sha256::new_with_prefix(bytes.to_le_bytes());
    for start in (0..bytes).step_by(bytes.div_ceil(blocks).max(block_bytes) as usize) {
        let mut block = vec![0; block_bytes.min(bytes - start) as usize];
        file.read_exact_at(&mut block, start)?;
        digest.update(block);
    }
    Ok(format!("{:.16x}", digest.finalize()))
}

fn named(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

impl TextFile {
    fn open(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let file = Self {
            path: path.into(),
            bytes: metadata.len(),
            first_part: 0,
            digest: digest(path, metadata.len())?,
        };
        let first = file.lines(0, 1)?.next().transpose()?.unwrap_or_default();
        if first.trim_end().contains('\r') && file.lines(1, file.bytes)?.next().is_none() {
            return Err(io::Error::other("its lines end in carriage returns alone: save it with line feeds"));
        }
        Ok(file)
    }

    /// The lines that start in `start..end`.
    fn lines(&self, start: u64, end: u64) -> io::Result<impl Iterator<Item = io::Result<String>> + use<>> {
        let mut file = File::open(&self.path)?;
        if file.metadata()?.len() != self.bytes {
            return Err(io::Error::other("its size has changed since the job started"));
        }
        let mut at = file.seek(SeekFrom::Start(start.saturating_sub(1)))?;
        let mut reader = BufReader::new(file);
        if start > 0 {
            at += reader.by_ref().take(end - at).skip_until(b'\n')? as u64;
        }
        Ok(std::iter::from_fn(move || (at < end).then(|| read_line(&mut reader, &mut at).transpose())?))
    }
}

/// Reads the line that starts `at` this byte, and moves that on.
fn read_line(reader: &mut impl BufRead, at: &mut u64) -> io::Result<Option<String>> {
    let start = *at;
    let mut bytes = Vec::new();
    *at += reader.take(LONGEST_LINE + 1).read_until(b'\n', &mut bytes)? as u64;
    let refuse =
        |flaw| io::Error::new(io::ErrorKind::InvalidData, format!("the line at byte {start} {flaw}"));
    if bytes.len() as u64 > LONGEST_LINE {
        return Err(refuse("is longer than 64 MiB"));
    }
    // Each line is decoded alone, since files that were joined with `cat` have byte order marks in the middle.
    let line = burn_ddp_common::text::decode(&bytes).map_err(|_| refuse("is not UTF-8 text"))?;
    Ok(line.lines().next().map(str::to_owned))
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    fn all_lines(files: &[PathBuf]) -> io::Result<Vec<String>> {
        let stream = TextLines::new(files).map_err(io::Error::other)?;
        (0..stream.parts()).flat_map(|part| stream.read(part).unwrap()).collect()
    }

    #[test]
    fn the_parts_hold_every_line_once_however_the_files_were_saved() {
        let mut rng = ChaCha8Rng::seed_from_u64(2);
        let folder = tempfile::tempdir().unwrap();
        for _ in 0..200 {
            let mut files = Vec::new();
            let mut expected = Vec::new();
            for number in 0..rng.random_range(0..4) {
                let longest = [3, 40, 400][rng.random_range(0..3)];
                let count = rng.random_range(0..2000 / longest);
                let lines: Vec<_> = (0..count).map(|_| "é".repeat(rng.random_range(0..longest))).collect();
                let ending = ["\n", "\r\n"][rng.random_range(0..2)];
                let mut text = ["", "\u{feff}"][rng.random_range(0..2)].to_owned() + &lines.join(ending);
                if lines.last().is_some_and(|last| last.is_empty() || rng.random()) {
                    text += ending;
                }
                files.push(folder.path().join(number.to_string()));
                std::fs::write(&files[number], text).unwrap();
                expected.extend(lines);
            }
            assert_eq!(all_lines(&files).unwrap(), expected);
        }
    }

    #[test]
    fn what_is_not_text_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("book.txt");
        let error = |path: &Path| all_lines(&[path.into()]).unwrap_err().to_string();
        assert!(error(&file).contains("book.txt") && error(folder.path()).contains("not a regular file"));
        for (bytes, cause) in [
            (&b"\xff\xfea\0"[..], "byte 0 is not UTF-8"),
            (b"tea\ncaf\xe9\n", "byte 4 is not"),
            (b"tea\rjam\r", "carriage returns"),
        ] {
            std::fs::write(&file, bytes).unwrap();
            assert!(error(&file).contains(cause) && error(&file).contains("book.txt"));
        }
        File::create(&file).unwrap().set_len(1 << 40).unwrap();
        assert!(error(&file).contains("longer than 64 MiB"));
    }
}
