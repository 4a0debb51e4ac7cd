//! Writes and reads a file of tokenised texts and chats.
//!
//! The file is not mapped, because another process could then end this one by cutting it short.
//!
//! | Part | Holds, in little-endian numbers |
//! |---|---|
//! | Tokens | A u32 each. Its highest bit is set if the token is not trained on. |
//! | Records | A u64 each: twice the number of its first token, plus 1 for a chat |
//! | Footer | The numbers of tokens and of records, as u64, and [`MAGIC`] |

mod batch;
mod packed;

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::data::dataset::{Dataset, DatasetError};
use tempfile::NamedTempFile;

pub use self::batch::{PackBatcher, PackedBatch};
pub use self::packed::{Cuts, Pack, PackedDataset};
use crate::DdpError;
use crate::error::Result;

/// The last bytes of the file, which end in the format's version.
const MAGIC: [u8; 8] = *b"BDDPTOK1";
const UNTRAINED: u32 = 1 << 31;
const FOOTER_BYTES: usize = 24;
/// The entries or tokens that a scan reads at once.
const BLOCK: usize = 512;

/// A text or a chat, or a piece of one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TokenRecord {
    /// Its tokens.
    pub tokens: Vec<u32>,
    /// Whether the loss counts each of them. Nothing predicts the first, so that never counts.
    pub is_trained: Vec<bool>,
}

impl TokenRecord {
    /// A record whose every token but the first is trained on.
    pub fn text(tokens: Vec<u32>) -> Self {
        Self { is_trained: (0..tokens.len()).map(|at| at > 0).collect(), tokens }
    }
}

/// Where a record is.
struct Entry {
    record: usize,
    /// The numbers of its tokens in the file.
    span: Range<usize>,
    is_chat: bool,
}

/// The records that a [`TokenWriter`] has written.
///
/// They are read on demand, so the file may be larger than memory, and a machine's ranks share its cached pages. It
/// must not be changed in place while it is open. Once its length has changed, every read is an error.
#[derive(Debug, Clone)]
pub struct TokenDataset {
    file: Arc<File>,
    path: Arc<Path>,
    bytes: u64,
    tokens: usize,
    records: usize,
    longest_chat: Option<usize>,
}

impl TokenDataset {
    /// Opens the file, and checks that it is whole.
    pub fn open(file: impl AsRef<Path>) -> Result<Self> {
        let path = file.as_ref();
        let unopened = |error| DdpError::Data(format!("could not open {}: {error}", path.display()));
        let file = File::open(path).map_err(unopened)?;
        let bytes = file.metadata().map_err(unopened)?.len();
        let mut dataset =
            Self { file: file.into(), path: path.into(), bytes, tokens: 0, records: 0, longest_chat: None };

        let body = (bytes as usize).checked_sub(FOOTER_BYTES).ok_or_else(|| dataset.not_whole())?;
        let footer = dataset.numbers(body, FOOTER_BYTES / 8)?;
        let [tokens, records] = [0, 1].map(|at| u64::from_le_bytes(footer[at]) as usize);
        if footer[2] != MAGIC || tokens.saturating_mul(4).saturating_add(records.saturating_mul(8)) != body {
            return Err(dataset.not_whole());
        }
        [dataset.tokens, dataset.records] = [tokens, records];
        let longest_chat = dataset.entries_from(0).try_fold(None, |longest, entry| {
            entry.map(|entry| longest.max(entry.is_chat.then_some(entry.span.len())))
        })?;
        Ok(Self { longest_chat, ..dataset })
    }

    /// The number of tokens in all records.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The length of the longest chat, if there is one.
    pub fn longest_chat(&self) -> Option<usize> {
        self.longest_chat
    }

    /// `count` numbers of `N` bytes each, from byte `offset` on.
    fn numbers<const N: usize>(&self, offset: usize, count: usize) -> Result<Vec<[u8; N]>> {
        let mut numbers = vec![[0; N]; count];
        self.file
            .read_exact_at(numbers.as_flattened_mut(), offset as u64)
            .map_err(|error| self.unread(error))?;
        Ok(numbers)
    }

    fn entries(&self, records: Range<usize>) -> Result<Vec<Entry>> {
        // A record ends where the next starts. The footer follows the last entry, so one more can always be read.
        let numbers = self.numbers(4 * self.tokens + 8 * records.start, records.len() + 1)?;
        if self.file.metadata().map_err(|error| self.unread(error))?.len() != self.bytes {
            return Err(self.changed());
        }
        let entry = |(record, pair): (usize, &[[u8; 8]])| {
            let [own, next] = [0, 1].map(|at| u64::from_le_bytes(pair[at]) as usize);
            let span = own / 2..if record + 1 == self.records { self.tokens } else { next / 2 };
            if span.start > span.end || span.end > self.tokens {
                return Err(self.not_whole());
            }
            Ok(Entry { record, span, is_chat: own % 2 == 1 })
        };
        records.zip(numbers.windows(2)).map(entry).collect()
    }

    fn entries_from(&self, first: usize) -> impl Iterator<Item = Result<Entry>> {
        let starts = (first..self.records).step_by(BLOCK);
        flatten_ok(starts.map(|start| self.entries(start..self.records.min(start + BLOCK))))
    }

    fn words(&self, span: Range<usize>) -> Result<impl DoubleEndedIterator<Item = u32>> {
        Ok(self.numbers(4 * span.start, span.len())?.into_iter().map(u32::from_le_bytes))
    }

    /// Whether any token of `span` is trained on. It searches from the end, where a chat's last answer is.
    fn has_target(&self, span: Range<usize>) -> Result<bool> {
        let first = span.start + 1;
        for end in (first + 1..=span.end).rev().step_by(BLOCK) {
            if self.words(end.saturating_sub(BLOCK).max(first)..end)?.rev().any(|word| word & UNTRAINED == 0)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn read(&self, span: Range<usize>) -> Result<TokenRecord> {
        let split = |(at, word): (usize, u32)| (word & !UNTRAINED, at > 0 && word & UNTRAINED == 0);
        let (tokens, is_trained) = self.words(span)?.enumerate().map(split).unzip();
        Ok(TokenRecord { tokens, is_trained })
    }

    fn not_whole(&self) -> DdpError {
        DdpError::Data(format!("{} is not a whole file of tokens: write it again", self.path.display()))
    }

    fn changed(&self) -> DdpError {
        DdpError::Data(format!(
            "{} was cut short or rewritten while it was open: write it again, and then reopen it",
            self.path.display()
        ))
    }

    fn unread(&self, error: io::Error) -> DdpError {
        match error.kind() {
            ErrorKind::UnexpectedEof => self.changed(),
            _ => DdpError::Data(format!("could not read {}: {error}", self.path.display())),
        }
    }
}

/// The items of each part, or the error in its place.
fn flatten_ok<P: IntoIterator>(
    parts: impl Iterator<Item = Result<P>>,
) -> impl Iterator<Item = Result<P::Item>> {
    parts.flat_map(|part| {
        let (items, error) = part.map_or_else(|error| (None, Some(Err(error))), |items| (Some(items), None));
        items.into_iter().flatten().map(Ok).chain(error)
    })
}

impl Dataset<TokenRecord> for TokenDataset {
    fn get(&self, index: usize) -> Result<TokenRecord, DatasetError> {
        assert!(index < self.records, "there is no record {index}, but only {}", self.records);
        let entries = self.entries(index..index + 1);
        entries.and_then(|entries| self.read(entries[0].span.clone())).map_err(DatasetError::new)
    }

    fn len(&self) -> usize {
        self.records
    }
}

/// Writes a [`TokenDataset`] of any size in constant memory. The file appears whole, at `finish`, or not at all.
///
/// ```
/// # use burn::data::dataset::Dataset;
/// # let folder = tempfile::tempdir().unwrap();
/// let mut writer = burn_ddp::TokenWriter::create(folder.path().join("tokens.bin"))?;
/// writer.push_text(&[1, 15, 27, 2])?;
/// writer.push_chat(&[1, 40, 41, 42, 2], &[3..5])?;
/// let packs = writer.finish()?.packed(16)?;
/// assert_eq!(packs.get(0).unwrap().len(), 2);
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
#[derive(Debug)]
pub struct TokenWriter {
    file: PathBuf,
    draft: BufWriter<NamedTempFile>,
    /// The records' entries wait here until the tokens have ended.
    entries: BufWriter<File>,
    tokens: u64,
    records: u64,
    is_in_text: bool,
}

impl TokenWriter {
    /// Starts `file`, and makes its folder if need be.
    pub fn create(file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        let start = || {
            let file = std::path::absolute(file)?;
            let folder = file.parent().unwrap_or(&file);
            fs::create_dir_all(folder)?;
            let mut draft = tempfile::Builder::new();
            let draft =
                draft.suffix(".draft").permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
            let entries = BufWriter::new(tempfile::tempfile_in(folder)?);
            Ok(Self { file, draft: BufWriter::new(draft), entries, tokens: 0, records: 0, is_in_text: false })
        };
        start().map_err(|error| write_error(file, error))
    }

    /// Adds a record that is trained on whole. One that is longer than a pack continues in further packs.
    pub fn push_text(&mut self, tokens: &[u32]) -> Result<()> {
        self.is_in_text = false;
        self.extend_text(tokens)
    }

    /// Adds to the last record if that is a text, and otherwise starts one.
    pub fn extend_text(&mut self, tokens: &[u32]) -> Result<()> {
        check_tokens(tokens)?;
        let entry = (!self.is_in_text).then_some(2 * self.tokens);
        self.is_in_text = true;
        self.write(entry, tokens)
    }

    /// Adds a record of which only the tokens in `answers` are trained on. One that is longer than a pack is cut off,
    /// since its rest would lack the prompt.
    pub fn push_chat(&mut self, tokens: &[u32], answers: &[Range<usize>]) -> Result<()> {
        check_tokens(tokens)?;
        let mut words = Vec::from_iter(tokens.iter().map(|token| token | UNTRAINED));
        for answer in answers {
            let misfit = || {
                DdpError::Data(format!("an answer is {answer:?}, but its chat has {} tokens", tokens.len()))
            };
            words.get_mut(answer.clone()).ok_or_else(misfit)?.copy_from_slice(&tokens[answer.clone()]);
        }
        self.is_in_text = false;
        self.write(Some(2 * self.tokens + 1), &words)
    }

    fn write(&mut self, entry: Option<u64>, words: &[u32]) -> Result<()> {
        self.records += u64::from(entry.is_some());
        self.tokens += words.len() as u64;
        let written = entry.map_or(Ok(()), |entry| self.entries.write_all(&entry.to_le_bytes()));
        let written = written
            .and_then(|()| words.iter().try_for_each(|word| self.draft.write_all(&word.to_le_bytes())));
        written.map_err(|error| write_error(&self.file, error))
    }

    /// Gives the file its name, in the place of any that had it, and opens it.
    pub fn finish(self) -> Result<TokenDataset> {
        let Self { file, mut draft, entries, tokens, records, .. } = self;
        let end = || {
            let mut entries = entries.into_inner()?;
            entries.rewind()?;
            io::copy(&mut entries, &mut draft)?;
            draft.write_all([tokens.to_le_bytes(), records.to_le_bytes(), MAGIC].as_flattened())?;
            let draft = draft.into_inner()?;
            burn_ddp_common::disk::sync(draft.path())?;
            Ok(draft.persist(&file)?)
        };
        end().map_err(|error| write_error(&file, error))?;
        TokenDataset::open(file)
    }
}

fn check_tokens(tokens: &[u32]) -> Result<()> {
    match tokens.iter().find(|token| **token >= UNTRAINED) {
        Some(token) => Err(DdpError::Data(format!("a token is {token}, but must be below 2^31"))),
        None => Ok(()),
    }
}

fn write_error(file: &Path, error: io::Error) -> DdpError {
    DdpError::Data(format!("could not write {}: {error}", file.display()))
}
