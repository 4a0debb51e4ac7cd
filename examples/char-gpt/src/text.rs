//! Cuts a text into passages of unequal length, and pads them into batches.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::data::dataloader::batcher::Batcher;
use burn::prelude::*;

/// A passage's characters, by their place in the alphabet.
pub type Passage = Vec<i32>;

pub struct Text {
    pub alphabet: Vec<char>,
    pub train: Vec<Passage>,
    pub test: Vec<Passage>,
}

impl Text {
    /// Without a file, the text is the Apache licence. Every tenth passage is held out.
    pub fn read(file: Option<&Path>, context: usize) -> Result<Self> {
        let read = |file: &Path| {
            std::fs::read_to_string(file)
                .with_context(|| format!("could not read {} as UTF-8 text", file.display()))
        };
        let licence =
            || include_str!("../../../LICENSE-APACHE").lines().map(str::trim).collect::<Vec<_>>().join("\n");
        let text =
            file.map_or_else(|| Ok(licence()), read)?.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let alphabet: Vec<_> = text.chars().collect::<BTreeSet<_>>().into_iter().collect();
        let mut sets = [Vec::new(), Vec::new()];
        for paragraph in text.split_inclusive("\n\n") {
            let tokens: Vec<_> = paragraph
                .chars()
                .map(|char| alphabet.partition_point(|other| *other < char) as i32)
                .collect();
            for passage in tokens.chunks(context + 1).filter(|passage| passage.len() > 1) {
                let number = sets[0].len() + sets[1].len();
                sets[usize::from(number % 10 == 1)].push(passage.to_vec());
            }
        }
        let ([train, test], name) = (sets, file.unwrap_or("the text".as_ref()).display());
        ensure!(!test.is_empty(), "{name} is too short: it needs more than {} characters", context + 2);
        Ok(Self { alphabet, train, test })
    }
}

pub struct Batch {
    pub tokens: Tensor<2, Int>,
    /// -1 where a passage has ended.
    pub targets: Tensor<2, Int>,
    /// The targets that count.
    pub count: usize,
}

pub struct Pad;

impl Batcher<Passage, Batch> for Pad {
    fn batch(&self, passages: Vec<Passage>, device: &Device) -> Batch {
        let length = passages.iter().map(|passage| passage.len() - 1).max().unwrap_or(0);
        let padded = |skip: usize, filler: i32| {
            let rows = passages
                .iter()
                .flat_map(|passage| (skip..skip + length).map(move |at| *passage.get(at).unwrap_or(&filler)));
            Tensor::from_data(TensorData::new(rows.collect(), [passages.len(), length]), device)
        };
        Batch {
            tokens: padded(0, 0),
            targets: padded(1, -1),
            count: passages.iter().map(|passage| passage.len() - 1).sum(),
        }
    }
}
