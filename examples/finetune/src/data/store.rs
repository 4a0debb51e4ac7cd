//! Tokenises files into a token dataset, which later starts of the run use again.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn_ddp::{TokenDataset, TokenWriter};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Encoder;
use super::example::{Example, Place};
use super::files::Input;

/// Examples are tokenised in parallel, in batches of up to this many examples or `LOT_BYTES` of text.
const LOT_EXAMPLES: usize = 256;
const LOT_BYTES: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
pub struct Store {
    /// The token file's name, which is a digest of all its inputs.
    pub name: String,
    /// The name and the digest of each input.
    pub digests: Vec<(String, String)>,
}

enum Encoded {
    Text { tokens: Vec<u32>, opens: bool },
    Chat(Vec<u32>, Vec<Range<usize>>),
}

impl Store {
    pub fn write(inputs: &[Input], encoder: &Encoder, folder: &Path) -> Result<Self> {
        let files = || inputs.iter().flat_map(|input| &input.files);
        let bytes = files().map(|file| file.bytes).sum();
        let mut digests = vec![("the tokenizer or the chat template".into(), encoder.digest())];
        let checking = bar("checking the data", bytes);
        for input in inputs {
            digests.push((input.path.display().to_string(), digest(input, &checking)?));
        }
        drop(checking);
        let all = String::from_iter(digests.iter().map(|(_, digest)| digest.as_str()));
        let name = format!("{:.16x}.bin", Sha256::digest(all));
        let store = Self { name, digests };
        if store.is_in(folder) {
            return Ok(store);
        }

        let tokenising = bar("tokenising", bytes);
        let mut writer = TokenWriter::create(folder.join(&store.name))?;
        let mut lot = Vec::new();
        let mut lot_bytes = 0;
        for file in files() {
            file.read(&tokenising, &mut |place, example| {
                lot_bytes += example.bytes();
                lot.push((place, example));
                if lot.len() >= LOT_EXAMPLES || lot_bytes >= LOT_BYTES {
                    lot_bytes = 0;
                    write_lot(std::mem::take(&mut lot), encoder, &mut writer)?;
                }
                Ok(())
            })?;
        }
        write_lot(lot, encoder, &mut writer)?;
        writer.finish()?;
        Ok(store)
    }

    pub fn is_in(&self, folder: &Path) -> bool {
        TokenDataset::open(folder.join(&self.name)).is_ok()
    }

    /// Refuses a store that was made from other contents than rank 0's.
    pub fn check_against(&self, first: &Self) -> Result<()> {
        for ((name, own), (_, first)) in self.digests.iter().zip(&first.digests) {
            ensure!(own == first, "{name} differs from rank 0's");
        }
        ensure!(self.name == first.name, "it was given another number of files than rank 0");
        Ok(())
    }
}

fn digest(input: &Input, bar: &ProgressBar) -> Result<String> {
    let mut digest = Sha256::new();
    for file in &input.files {
        digest.update(format!("{:?} {}", file.format, file.bytes));
        let copied =
            File::open(&file.path).and_then(|file| std::io::copy(&mut bar.wrap_read(file), &mut digest));
        copied.with_context(|| format!("could not read {}", file.path.display()))?;
    }
    Ok(format!("{:.16x}", digest.finalize()))
}

fn write_lot(lot: Vec<(Place, Example)>, encoder: &Encoder, writer: &mut TokenWriter) -> Result<()> {
    let encode = |(place, example): (Place, Example)| {
        let encoded = match example {
            Example::Text { text, opens, ends } => {
                encoder.text(&text, opens, ends).map(|tokens| Encoded::Text { tokens, opens })
            }
            Example::Chat(chat) => {
                encoder.chat(&chat).map(|(tokens, answers)| Encoded::Chat(tokens, answers))
            }
        };
        encoded.with_context(|| place.to_string())
    };
    for encoded in lot.into_par_iter().map(encode).collect::<Vec<_>>() {
        match encoded? {
            Encoded::Text { tokens, opens: true } => writer.push_text(&tokens)?,
            Encoded::Text { tokens, opens: false } => writer.extend_text(&tokens)?,
            Encoded::Chat(tokens, answers) => writer.push_chat(&tokens, &answers)?,
        }
    }
    Ok(())
}

fn bar(task: &'static str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let bar = ProgressBar::new(bytes).with_style(style.expect("it is a valid template"));
    bar.with_message(task).with_finish(ProgressFinish::AndClear)
}
