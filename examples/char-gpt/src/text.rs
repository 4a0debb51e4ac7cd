//! Cuts a text into passages of unequal length, and pads them into batches.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::data::dataloader::batcher::Batcher;
use burn::prelude::*;
use burn_ddp::{SampleRng, Source};
use sha2::{Digest, Sha256};

#[derive(Clone, Debug)]
pub struct Passage {
    /// The passage's characters as indices into the alphabet, followed by the later ones that [`Self::slide`] may
    /// move it onto.
    tokens: Vec<i32>,
    length: usize,
}

impl Passage {
    fn tokens(&self) -> &[i32] {
        &self.tokens[..self.length]
    }

    /// Augmentation: shifts the passage by a random offset. A model that sees each character at one position learns only
    /// the positions, and writes gibberish as soon as its context moves.
    pub fn slide(mut self, rng: &mut SampleRng) -> Self {
        self.tokens.drain(..rng.below(self.tokens.len() - self.length + 1));
        self
    }
}

pub struct Text {
    pub alphabet: Vec<char>,
    pub train: Vec<Passage>,
    pub test: Vec<Passage>,
    /// The start of the longest paragraph, for the model to continue.
    pub prompt: Vec<i32>,
    pub source: Source,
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
        let encode = |text: &str| -> Vec<_> {
            text.chars().map(|char| alphabet.partition_point(|other| *other < char) as i32).collect()
        };
        let paragraphs = || text.split_inclusive("\n\n");
        let mut train = Vec::<Passage>::new();
        let mut test = Vec::new();
        for paragraph in paragraphs() {
            for passage in encode(paragraph).chunks(context + 1).filter(|passage| passage.len() > 1) {
                let place = (train.len() + test.len()) % 10;
                // No passage slides onto a held-out one, or across it.
                if let Some(previous) = train.last_mut()
                    && place != 1
                    && place != 2
                {
                    previous.tokens.extend(passage);
                }
                let set = if place == 1 { &mut test } else { &mut train };
                set.push(Passage { tokens: passage.to_vec(), length: passage.len() });
            }
        }
        let name = file.unwrap_or("the text".as_ref()).display();
        ensure!(!test.is_empty(), "{name} is too short: it needs more than {} characters", context + 2);
        let longest = paragraphs().max_by_key(|paragraph| paragraph.len()).unwrap_or_default();
        let prompt = encode(&String::from_iter(longest.chars().take(16)));
        let source = Source::new(name, format!("{:.16x}", Sha256::digest(&text)));
        let source = source.with_advice("`--weights RUN_FOLDER` does that");
        Ok(Self { alphabet, train, test, prompt, source })
    }
}

pub struct Batch {
    pub tokens: Tensor<2, Int>,
    /// -1 where a passage has ended.
    pub targets: Tensor<2, Int>,
    /// The number of targets that are not padding.
    pub count: usize,
}

pub struct Pad;

impl Batcher<Passage, Batch> for Pad {
    fn batch(&self, passages: Vec<Passage>, device: &Device) -> Batch {
        let passages: Vec<_> = passages.iter().map(Passage::tokens).collect();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passages_slide_over_neighbouring_text_that_is_not_held_out() {
        // Every character differs, so a token equals its index in the text.
        let file = burn_ddp_testkit::scratch().join("text");
        std::fs::write(&file, String::from_iter(('一'..).take(203))).unwrap();
        let Text { train, test, .. } = Text::read(Some(&file), 4).unwrap();
        let held_out: BTreeSet<_> = test.iter().flat_map(Passage::tokens).collect();
        assert_eq!(held_out.len(), 20);
        for Passage { tokens, .. } in &train {
            assert!(tokens.windows(2).all(|pair| pair[1] == pair[0] + 1), "{tokens:?}");
            assert!(tokens.iter().all(|token| !held_out.contains(token)), "{tokens:?}");
        }
        let fixed = train.iter().filter(|passage| passage.tokens.len() == passage.length).count();
        assert_eq!(fixed, test.len() + 1, "only the last, and those before a held-out one, stay in place");
    }
}
