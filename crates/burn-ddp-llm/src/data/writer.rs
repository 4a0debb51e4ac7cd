//! Tokenises examples in parallel, and writes them in order.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result};
use burn_ddp::{TokenDataset, TokenWriter};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::Tokenizer;
use crate::record::{Example, Item, Place, Record};
use crate::tokenizer::{Answered, Lost, LostCounts};

/// Examples are tokenised in lots of up to this many, or of `LOT_BYTES` of text.
const LOT_EXAMPLES: usize = 256;
const LOT_BYTES: usize = 4 << 20;
const MOST_UNREAD: usize = 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Counts {
    /// The chats that have become several sequences, and the sequences that this has added.
    pub split: [usize; 2],
    pub lost: LostCounts,
    /// The first few names of fields that were not read.
    pub unread: BTreeSet<String>,
}

impl Counts {
    pub fn note_unread(&mut self, record: &Record) {
        if self.unread.len() < MOST_UNREAD {
            self.unread.extend(record.unread().take(MOST_UNREAD));
        }
    }

    pub fn note_lost(&mut self, lost: impl IntoIterator<Item = Lost>) {
        lost.into_iter().for_each(|part| *self.lost.entry(part).or_default() += 1);
    }
}

pub struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    file: TokenWriter,
    lot: Vec<(Place<'a>, Example)>,
    lot_bytes: usize,
    counts: Counts,
}

enum Encoded {
    Text { tokens: Vec<u32>, opens: bool },
    Chat(Vec<Answered>, Vec<Lost>),
}

impl<'a> Writer<'a> {
    pub fn new(tokenizer: &'a Tokenizer, file: TokenWriter) -> Self {
        Self { tokenizer, file, lot: Vec::new(), lot_bytes: 0, counts: Counts::default() }
    }

    pub fn push(&mut self, place: Place<'a>, item: Item) -> Result<()> {
        let mut record = match item {
            Item::Chunk(example) => return self.add(place, example),
            Item::Record(value) => Record::new(value).with_context(|| place.to_string())?,
        };
        let examples = record.examples().with_context(|| place.to_string())?;
        self.counts.note_unread(&record);
        examples.into_iter().try_for_each(|example| self.add(place, example))
    }

    fn add(&mut self, place: Place<'a>, example: Example) -> Result<()> {
        self.lot_bytes += example.bytes();
        self.lot.push((place, example));
        if self.lot.len() >= LOT_EXAMPLES || self.lot_bytes >= LOT_BYTES {
            self.write_lot()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<(TokenDataset, Counts)> {
        self.write_lot()?;
        Ok((self.file.finish()?, self.counts))
    }

    fn write_lot(&mut self) -> Result<()> {
        self.lot_bytes = 0;
        let tokenizer = self.tokenizer;
        // A template can take a second to fail, so no example after a failure is tried.
        let first_failure = AtomicUsize::new(usize::MAX);
        let encode = |(number, (place, example)): (usize, (Place, Example))| {
            (number < first_failure.load(Relaxed)).then(|| {
                let encoded = encode(tokenizer, example).with_context(|| place.to_string());
                encoded.inspect_err(|_| _ = first_failure.fetch_min(number, Relaxed))
            })
        };
        let lot: Vec<_> =
            std::mem::take(&mut self.lot).into_par_iter().enumerate().filter_map(encode).collect();
        for encoded in lot {
            match encoded? {
                Encoded::Text { tokens, opens: true } => self.file.push_text(&tokens)?,
                Encoded::Text { tokens, opens: false } => self.file.extend_text(&tokens)?,
                Encoded::Chat(sequences, lost) => {
                    sequences
                        .iter()
                        .try_for_each(|(tokens, answers)| self.file.push_chat(tokens, answers))?;
                    self.counts.note_lost(lost);
                    if sequences.len() > 1 {
                        self.counts.split[0] += 1;
                        self.counts.split[1] += sequences.len() - 1;
                    }
                }
            }
        }
        Ok(())
    }
}

fn encode(tokenizer: &Tokenizer, example: Example) -> Result<Encoded> {
    Ok(match example {
        Example::Text { text, opens, ends } => {
            Encoded::Text { tokens: tokenizer.text(&text, opens, ends)?, opens }
        }
        Example::Chat(chat) => {
            let (sequences, lost) = tokenizer.chat(&chat)?;
            Encoded::Chat(sequences, lost.into_iter().collect())
        }
    })
}
