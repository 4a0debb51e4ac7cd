//! Reads a file of tokens through a memory map.
//!
//! | Part | Holds, in little-endian numbers |
//! |---|---|
//! | Tokens | A u32 each. Its highest bit is set if the token is not trained on. |
//! | Records | A u64 each: twice the number of its first token, plus 1 for a chat |
//! | Footer | The numbers of tokens and of records, as u64, and [`MAGIC`] |

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use burn::data::dataset::{Dataset, DatasetError};
use burn_ddp_kernels::mapped::{self, Mmap};

use crate::DdpError;
use crate::error::Result;

/// It ends in the format's version.
pub(super) const MAGIC: [u8; 8] = *b"BDDPTOK1";
pub(super) const UNTRAINED: u32 = 1 << 31;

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

/// The records that a [`TokenWriter`](super::TokenWriter) has written.
///
/// The file is mapped, so it may be larger than memory, and a machine's ranks share one copy. It must not be changed
/// in place while it is open.
#[derive(Debug, Clone)]
pub struct TokenDataset {
    bytes: Arc<Mmap>,
    tokens: usize,
    records: usize,
}

impl TokenDataset {
    /// Opens the file, and checks that it is whole.
    pub fn open(file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        let bytes = File::open(file).and_then(|file| mapped::map(&file));
        let bytes =
            bytes.map_err(|error| DdpError::Data(format!("could not open {}: {error}", file.display())))?;
        Self::of(bytes).ok_or_else(|| {
            DdpError::Data(format!("{} is not a whole file of tokens: write it again", file.display()))
        })
    }

    fn of(bytes: Mmap) -> Option<Self> {
        let (rest, magic) = bytes.split_last_chunk::<8>()?;
        let (rest, records) = rest.split_last_chunk()?;
        let (rest, tokens) = rest.split_last_chunk()?;
        let [tokens, records] = [tokens, records].map(|number| u64::from_le_bytes(*number) as usize);
        let len = tokens.checked_mul(4)?.checked_add(records.checked_mul(8)?)?;
        let dataset =
            (*magic == MAGIC && len == rest.len()).then(|| Self { bytes: bytes.into(), tokens, records })?;
        (0..=records).map(|record| dataset.start(record)).is_sorted().then_some(dataset)
    }

    /// The number of tokens in all records.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The length of the longest chat, if there is one.
    pub fn longest_chat(&self) -> Option<usize> {
        (0..self.records).filter(|record| self.is_chat(*record)).map(|record| self.span(record).len()).max()
    }

    fn entry(&self, record: usize) -> u64 {
        u64::from_le_bytes(self.bytes[4 * self.tokens..].as_chunks().0[record])
    }

    fn start(&self, record: usize) -> usize {
        if record == self.records { self.tokens } else { (self.entry(record) / 2) as usize }
    }

    pub(super) fn is_chat(&self, record: usize) -> bool {
        self.entry(record) % 2 == 1
    }

    /// The numbers of a record's tokens in the file.
    pub(super) fn span(&self, record: usize) -> Range<usize> {
        self.start(record)..self.start(record + 1)
    }

    fn words(&self, span: Range<usize>) -> impl Iterator<Item = u32> {
        self.bytes.as_chunks().0[span].iter().map(|word| u32::from_le_bytes(*word))
    }

    pub(super) fn has_target(&self, span: Range<usize>) -> bool {
        self.words(span).skip(1).any(|word| word & UNTRAINED == 0)
    }

    pub(super) fn read(&self, span: Range<usize>) -> TokenRecord {
        let split = |(at, word): (usize, u32)| (word & !UNTRAINED, at > 0 && word & UNTRAINED == 0);
        let (tokens, is_trained) = self.words(span).enumerate().map(split).unzip();
        TokenRecord { tokens, is_trained }
    }
}

impl Dataset<TokenRecord> for TokenDataset {
    fn get(&self, index: usize) -> Result<TokenRecord, DatasetError> {
        assert!(index < self.records, "there is no record {index}, but only {}", self.records);
        Ok(self.read(self.span(index)))
    }

    fn len(&self) -> usize {
        self.records
    }
}
