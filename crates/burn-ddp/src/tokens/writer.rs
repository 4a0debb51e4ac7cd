//! Writes a file of tokens, a record at a time.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::TokenDataset;
use super::file::{MAGIC, UNTRAINED};
use crate::DdpError;
use crate::error::Result;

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
        start().map_err(|error| failure(file, error))
    }

    /// Adds a record that is trained on whole. One that is longer than a pack goes on in further packs.
    pub fn push_text(&mut self, tokens: &[u32]) -> Result<()> {
        self.is_in_text = false;
        self.extend_text(tokens)
    }

    /// Adds to the last record if that is a text, and otherwise starts one.
    pub fn extend_text(&mut self, tokens: &[u32]) -> Result<()> {
        check(tokens)?;
        let entry = (!self.is_in_text).then_some(2 * self.tokens);
        self.is_in_text = true;
        self.write(entry, tokens)
    }

    /// Adds a record of which only the tokens in `answers` are trained on. One that is longer than a pack is cut off,
    /// since its rest would lack the prompt.
    pub fn push_chat(&mut self, tokens: &[u32], answers: &[Range<usize>]) -> Result<()> {
        check(tokens)?;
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
        written.map_err(|error| failure(&self.file, error))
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
        end().map_err(|error| failure(&file, error))?;
        TokenDataset::open(file)
    }
}

fn check(tokens: &[u32]) -> Result<()> {
    match tokens.iter().find(|token| **token >= UNTRAINED) {
        Some(token) => Err(DdpError::Data(format!("a token is {token}, but must be below 2^31"))),
        None => Ok(()),
    }
}

fn failure(file: &Path, error: io::Error) -> DdpError {
    DdpError::Data(format!("could not write {}: {error}", file.display()))
}
