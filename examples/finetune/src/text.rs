//! Streams text files as passages of equally many tokens.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use burn::data::dataloader::batcher::Batcher;
use burn::prelude::*;
use burn_ddp::{Group, Items, Source, Stream, TextLines};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokenizers::Tokenizer;

use crate::pretrained::{Pretrained, TOKENIZER, on_rank_0, read_text};

/// The text that is packed at a time. Only its last passage is short.
const PART_BYTES: u64 = 256 << 10;
/// About this many passages are held out, but no more than a tenth.
const HELD_OUT: usize = 32;

/// A context's worth of tokens, and the one after them.
pub type Passage = Vec<u32>;

/// The passages to train on.
pub struct Corpus {
    pub tokenizer: Arc<Tokenizer>,
    /// A digest of the tokenizer's file.
    digest: String,
    end_token: Option<u32>,
    vocabulary: usize,
    context: usize,
    files: Vec<TextFile>,
    /// A file's position, and some parts of its lines.
    parts: Vec<(usize, Range<usize>)>,
}

struct TextFile {
    path: PathBuf,
    lines: TextLines,
    /// A digest of all its lines.
    digest: String,
}

impl TextFile {
    /// Reads every line, so that a bad one is named before the first step. It gives their digest.
    fn check(&self) -> Result<String> {
        let path = self.path.display();
        let mut digest = Sha256::new();
        let mut number = 0;
        for part in 0..self.lines.parts() {
            for line in self.lines.read(part)? {
                number += 1;
                let line = line.with_context(|| format!("line {number} of {path}"))?;
                ensure!(
                    !line.contains('\0'),
                    "line {number} of {path} has NUL characters: save it as UTF-8 text"
                );
                if is_json(&self.path) && !line.trim().is_empty() {
                    text_of(&line).with_context(|| format!("line {number} of {path}"))?;
                }
                digest.update(line + "\n");
            }
        }
        Ok(format!("{:.16x}", digest.finalize()))
    }
}

impl Corpus {
    /// Collective.
    pub fn open(group: &Group, paths: &[PathBuf], model: &Pretrained, context: usize) -> Result<Self> {
        let file = model.folder.join(TOKENIZER);
        let json = read_text(&file)?;
        let mut tokenizer: Tokenizer =
            json.parse().map_err(|error| anyhow!("{} is not a tokenizer: {error}", file.display()))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let mut files = Vec::new();
        let mut parts = Vec::new();
        for path in paths {
            let lines = TextLines::new([path])?;
            let count = lines.parts();
            let wanted = path.metadata()?.len().div_ceil(PART_BYTES) as usize;
            let each = count.div_ceil(wanted.max(1)).max(1);
            parts.extend((0..count).step_by(each).map(|start| (files.len(), start..count.min(start + each))));
            files.push(TextFile { path: path.clone(), lines, digest: String::new() });
        }
        let digests: Vec<_> = on_rank_0(group, || files.iter().map(TextFile::check).collect())?;
        files.iter_mut().zip(digests).for_each(|(file, digest)| file.digest = digest);
        let corpus = Self {
            tokenizer: Arc::new(tokenizer),
            digest: format!("{:.8x}", Sha256::digest(json)),
            end_token: model.config.end_tokens().first().copied(),
            vocabulary: model.config.vocab_size,
            context,
            files,
            parts,
        };
        // Only such a tokenizer can give a token that the model lacks.
        if corpus.tokenizer.get_vocab(true).into_values().any(|token| token as usize >= corpus.vocabulary) {
            on_rank_0(group, || {
                (0..corpus.parts.len()).try_for_each(|part| corpus.passages(part).map(drop))
            })?;
        }
        Ok(corpus)
    }

    /// The passages that are never trained on.
    pub fn held_out(&self) -> Result<Vec<Passage>> {
        let mut held_out = Vec::new();
        for part in (0..self.parts.len()).step_by(self.stride()) {
            let passages = self.passages(part)?.into_iter().enumerate();
            held_out
                .extend(passages.filter(|(at, _)| self.is_held_out(part, *at)).map(|(_, passage)| passage));
        }
        let context = self.context;
        ensure!(
            !held_out.is_empty(),
            "the text is too short to hold any out: a file needs more than {context} tokens, so add text or lower --context"
        );
        Ok(held_out)
    }

    /// The distance between the parts that have held-out passages.
    fn stride(&self) -> usize {
        self.parts.len().div_ceil(HELD_OUT).max(1)
    }

    fn is_held_out(&self, part: usize, position: usize) -> bool {
        let quota = HELD_OUT.div_ceil(self.parts.len().div_ceil(self.stride()));
        part.is_multiple_of(self.stride()) && position % 10 == 1 && position / 10 < quota
    }

    /// Each passage starts with the last token of the one before, so every token is predicted once.
    fn passages(&self, part: usize) -> Result<Vec<Passage>> {
        let tokens = self.tokens(part)?;
        if let Some(token) = tokens.iter().find(|token| **token as usize >= self.vocabulary) {
            return Err(anyhow!(
                "{TOKENIZER} gives token {token}, but the model has only {}",
                self.vocabulary
            ));
        }
        let starts = (0..tokens.len().saturating_sub(1)).step_by(self.context);
        Ok(starts.map(|start| tokens[start..tokens.len().min(start + self.context + 1)].to_vec()).collect())
    }

    /// A document is a line of JSON or a whole text file. It has the tokenizer's opening, and ends in the end token.
    fn tokens(&self, part: usize) -> Result<Vec<u32>> {
        let (file, range) = &self.parts[part];
        let file = &self.files[*file];
        let mut lines = Vec::new();
        let mut tokens = Vec::new();
        for part in range.clone() {
            lines.extend(file.lines.read(part)?.collect::<io::Result<Vec<_>>>()?);
        }
        let mut add = |text: &str, opens: bool, ends: bool| {
            tokens.extend(self.document(text, opens, ends)?);
            anyhow::Ok(())
        };
        if is_json(&file.path) {
            for line in lines.iter().filter(|line| !line.trim().is_empty()) {
                add(&text_of(line).with_context(|| file.path.display().to_string())?, true, true)?;
            }
        } else {
            let text: String = lines.iter().flat_map(|line| [line, "\n"]).collect();
            add(&text, range.start == 0, range.end == file.lines.parts())?;
        }
        Ok(tokens)
    }

    /// A text that spells out the start or the end token does not get a second.
    fn document(&self, text: &str, opens: bool, ends: bool) -> Result<Vec<u32>> {
        let encode =
            |text: &str, opens| self.tokenizer.encode_fast(text, opens).map_err(|error| anyhow!(error));
        let end = self.end_token.and_then(|token| self.tokenizer.id_to_token(token));
        let is_ended = end.is_some_and(|end| text.trim_end().ends_with(&end));
        let encoding = encode(if is_ended && ends { text.trim_end() } else { text }, opens)?;
        let all = encoding.get_ids();
        let added = encoding.get_special_tokens_mask();
        let start = added.iter().position(|is_added| *is_added == 0).unwrap_or(all.len());
        let end = added.iter().rposition(|is_added| *is_added == 0).map_or(start, |last| last + 1);
        let opening = &all[..start];
        let own = &all[start..end];
        let mut tokens = [if own.starts_with(opening) { &[] } else { opening }, own].concat();
        if ends && tokens.last().copied() != self.end_token {
            tokens.extend(self.end_token);
        }
        Ok(tokens)
    }
}

fn is_json(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["jsonl", "ndjson", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

fn text_of(line: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct Record {
        text: String,
    }
    let record = serde_json::from_str::<serde_json::Map<_, _>>(line).and_then(Record::deserialize);
    let start = String::from_iter(line.chars().take(60));
    Ok(record
        .with_context(|| format!("the line that starts {start:?} is not a JSON object with a `text`"))?
        .text)
}

impl Stream for Corpus {
    type Item = Passage;

    fn parts(&self) -> usize {
        self.parts.len()
    }

    fn read(&self, part: usize) -> io::Result<Items<'_, Passage>> {
        let passages = self.passages(part).map_err(|error| io::Error::other(format!("{error:#}")))?;
        let passages = passages.into_iter().enumerate().filter(move |(at, _)| !self.is_held_out(part, *at));
        Ok(Box::new(passages.map(|(_, passage)| Ok(passage))))
    }

    fn fingerprint(&self) -> String {
        let sizes = Sha256::digest(String::from_iter(self.files.iter().map(|file| file.lines.fingerprint())));
        format!("of text {sizes:.8x}, with tokenizer {} and --context {}", self.digest, self.context)
    }

    fn sources(&self) -> Vec<Source> {
        let source = |file: &TextFile| Source::new(file.path.display(), &file.digest);
        self.files
            .iter()
            .map(|file| source(file).with_advice("`--weights RUN_FOLDER/checkpoints` does that"))
            .collect()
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
        let lengths = || passages.iter().map(|passage| passage.len() - 1);
        let longest = lengths().max().unwrap_or(0);
        let padded = |skip: usize, filler: i32| {
            let row = |passage: &Passage| {
                Vec::from_iter(
                    (skip..skip + longest).map(|at| passage.get(at).map_or(filler, |token| *token as i32)),
                )
            };
            let rows = TensorData::new(passages.iter().flat_map(row).collect(), [passages.len(), longest]);
            Tensor::from_data(rows, device)
        };
        Batch { tokens: padded(0, 0), targets: padded(1, -1), count: lengths().sum() }
    }
}
