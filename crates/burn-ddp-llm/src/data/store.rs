//! Tokenises files into a token file, which later starts of the run use again.
//!
//! A JSON file beside it has its digest and what was counted. Runs of release 7d4ca63 have none.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn_ddp::{TokenDataset, TokenWriter};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::files::Input;
use super::writer::{Counts, Writer};
use crate::Tokenizer;
use crate::files::{read_json, write_json};

#[derive(Serialize, Deserialize)]
pub struct Store {
    /// The token file's name, which is a digest of all its inputs.
    pub name: String,
    /// The name and the digest of each input.
    pub digests: Vec<(String, String)>,
    pub contents: Contents,
    /// Whether this start has tokenised it.
    pub is_new: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Contents {
    sha256: String,
    pub counts: Counts,
}

impl Store {
    /// An `is_earlier_run` keeps its own token file, and has taken all the files of a folder for its inputs.
    pub fn write(
        inputs: &[Input],
        tokenizer: &Tokenizer,
        folder: &Path,
        is_earlier_run: bool,
    ) -> Result<Self> {
        let bytes = inputs.iter().flat_map(Input::data).map(|file| file.bytes).sum();
        let mut digests = vec![("the tokenizer or the chat template".into(), tokenizer.digest.clone())];
        let checking = bar("checking the data", bytes);
        for input in inputs {
            digests.push((input.path.display().to_string(), digest(input, is_earlier_run, &checking)?));
        }
        drop(checking);
        let all = String::from_iter(digests.iter().map(|(_, digest)| digest.as_str()));
        let name = format!("{:.16x}.bin", Sha256::digest(all));
        let file = folder.join(&name);
        let note = file.with_extension("json");

        if let Some(sha256) = TokenDataset::open(&file).ok().and_then(|_| sha256(&file).ok()) {
            let contents = match read_json(&note) {
                Ok(json) => Contents::deserialize(json).ok().filter(|contents| contents.sha256 == sha256),
                Err(_) => is_earlier_run.then(|| Contents { sha256, counts: Counts::default() }),
            };
            if let Some(contents) = contents {
                return Ok(Self { name, digests, contents, is_new: false });
            }
        }

        let tokenising = bar("tokenising", bytes);
        let mut writer = Writer::new(tokenizer, TokenWriter::create(&file)?);
        for file in inputs.iter().flat_map(Input::data) {
            file.read(&tokenising, &mut |place, example| writer.push(place, example))?;
        }
        let (_, counts) = writer.finish()?;
        let contents = Contents { sha256: sha256(&file)?, counts };
        write_json(&note, &serde_json::to_value(&contents)?)?;
        Ok(Self { name, digests, contents, is_new: true })
    }

    pub fn is_in(&self, folder: &Path) -> bool {
        sha256(&folder.join(&self.name)).is_ok_and(|own| own == self.contents.sha256)
    }

    /// Refuses a store that was made from other contents than rank 0's.
    pub fn check_against(&self, first: &Self) -> Result<()> {
        for ((name, own), (_, first)) in self.digests.iter().zip(&first.digests) {
            ensure!(own == first, "{name} differs from rank 0's");
        }
        ensure!(self.name == first.name, "it was given another number of files than rank 0");
        ensure!(
            self.contents.sha256 == first.contents.sha256,
            "its tokens differ from rank 0's: copy {} from there, or delete it on all machines",
            self.name
        );
        Ok(())
    }
}

fn sha256(file: &Path) -> Result<String> {
    let mut digest = Sha256::new();
    std::io::copy(&mut File::open(file)?, &mut digest)?;
    Ok(format!("{:x}", digest.finalize()))
}

fn digest(input: &Input, takes_all: bool, bar: &ProgressBar) -> Result<String> {
    let mut digest = Sha256::new();
    for file in input.files.iter().filter(|file| file.is_data || takes_all) {
        digest.update(format!("{:?} {}", file.format, file.bytes));
        let copied =
            File::open(&file.path).and_then(|file| std::io::copy(&mut bar.wrap_read(file), &mut digest));
        copied.with_context(|| format!("could not read {}", file.path.display()))?;
    }
    Ok(format!("{:.16x}", digest.finalize()))
}

fn bar(task: &'static str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let bar = ProgressBar::new(bytes).with_style(style.expect("it is a valid template"));
    bar.with_message(task).with_finish(ProgressFinish::AndClear)
}
