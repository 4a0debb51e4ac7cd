//! Resumes a run folder from before records were packed.
//!
//! Its checkpoints hold a position in a stream of passages, which run on from one document to the next. Only the same
//! stream can resume from there without repeating or losing any, and without training on those that were held out.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use burn::data::dataset::InMemDataset;
use burn_ddp::{
    BatchSize, Group, Items, Pack, PackBatcher, Source, Stream, StreamLoaderConfig, TextLines, TokenRecord,
};
use burn_ddp_llm::{HeldOut, Pretrained, Tokenizer, on_rank_0};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::Training;
use crate::args::Args;
use crate::start::{NEW_RUN, Start};

const DEFAULT_CONTEXT: usize = 256;
/// The bytes of text that are tokenised at a time. Only a part's last passage is short.
const PART_BYTES: u64 = 256 << 10;
/// About this many passages are held out.
const HELD_OUT: usize = 32;
/// The learning rate is constant after this many steps.
const WARMUP_STEPS: f64 = 5.0;

/// Collective.
pub fn resume(group: &Group, args: &Args, start: &Start) -> Result<ExitCode> {
    ensure!(
        args.validation.is_empty() && args.warmup.is_none() && args.decay.is_none(),
        "this run began without --validation, --warmup and --decay: leave them out, or start a new run with --weights"
    );
    ensure!(
        args.batch_size != BatchSize::Auto && args.grow_batch.is_none(),
        "this run began without --batch-size auto and --grow-batch: leave them out, or start a new run with --weights"
    );
    let batch_size = args.batch_size.initial();
    let corpus = Corpus::open(group, args, &start.base)?;
    let held_out = HeldOut::new(InMemDataset::new(corpus.held_out()?));
    let origin = start.origin(group, corpus.context)?;
    let context = corpus.context + 1;
    let config = StreamLoaderConfig::new(batch_size)
        .with_accumulation(args.accumulate.get())
        .with_global_batch(args.job.global_batch.map(usize::from))
        .with_balance(args.job.balance);
    let loader = config.with_shuffle(args.job.seed).init(group, corpus, PackBatcher)?;

    let description = vec!["this run keeps the passages and the schedule that it began with".into()];
    let training = Training { args, start, origin: &origin, held_out, context, batch_size, description };
    let built = start.build(group, args, context)?;
    let rate = |steps: u64| args.lr() * ((steps + 1) as f64 / WARMUP_STEPS).min(1.0);
    training.run(built, &loader, &[("loader", &loader), ("origin", &origin)], rate)
}

struct Corpus {
    tokenizer: Tokenizer,
    tokenizer_digest: String,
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

fn digest(lines: &TextLines) -> Result<String> {
    let mut digest = Sha256::new();
    for part in 0..lines.parts() {
        lines.read(part)?.try_for_each(|line| line.map(|line| digest.update(line + "\n")))?;
    }
    Ok(format!("{:.16x}", digest.finalize()))
}

impl Corpus {
    /// Collective.
    fn open(group: &Group, args: &Args, base: &Pretrained) -> Result<Self> {
        let mut files = Vec::new();
        let mut parts = Vec::new();
        for path in &args.text {
            let lines = TextLines::new([path])?;
            let count = lines.parts();
            let wanted = path.metadata()?.len().div_ceil(PART_BYTES) as usize;
            let each = count.div_ceil(wanted.max(1)).max(1);
            parts.extend((0..count).step_by(each).map(|start| (files.len(), start..count.min(start + each))));
            files.push(TextFile { path: path.clone(), digest: on_rank_0(group, || digest(&lines))?, lines });
        }
        let (tokenizer, tokenizer_digest) = Tokenizer::as_stored(base)?;
        Ok(Self {
            tokenizer,
            tokenizer_digest,
            context: args.context.unwrap_or(DEFAULT_CONTEXT),
            files,
            parts,
        })
    }

    fn held_out(&self) -> Result<Vec<Pack>> {
        let parts = (0..self.parts.len()).step_by(self.stride());
        Ok(parts.map(|part| self.passages(part, true)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The distance between the parts that have held-out passages.
    fn stride(&self) -> usize {
        self.parts.len().div_ceil(HELD_OUT).max(1)
    }

    fn is_held_out(&self, part: usize, position: usize) -> bool {
        let quota = HELD_OUT.div_ceil(self.parts.len().div_ceil(self.stride()));
        part.is_multiple_of(self.stride()) && position % 10 == 1 && position / 10 < quota
    }

    /// A part's held-out passages, or its training passages. Each has `context` tokens, and the token after them.
    fn passages(&self, part: usize, are_held_out: bool) -> Result<Vec<Pack>> {
        let tokens = self.tokens(part)?;
        let starts = (0..tokens.len().saturating_sub(1)).step_by(self.context).enumerate();
        let starts = starts.filter(|(position, _)| self.is_held_out(part, *position) == are_held_out);
        let passage = |start: usize| tokens[start..tokens.len().min(start + self.context + 1)].to_vec();
        Ok(starts.map(|(_, start)| vec![TokenRecord::text(passage(start))]).collect())
    }

    /// A document is a line of JSON or a whole text file.
    fn tokens(&self, part: usize) -> Result<Vec<u32>> {
        let (file, range) = &self.parts[part];
        let file = &self.files[*file];
        let mut lines = Vec::new();
        for part in range.clone() {
            lines.extend(file.lines.read(part)?.collect::<io::Result<Vec<_>>>()?);
        }
        if !is_json(&file.path) {
            let text: String = lines.iter().flat_map(|line| [line, "\n"]).collect();
            return Ok(self.tokenizer.chunk(&text, range.start == 0, range.end == file.lines.parts())?);
        }
        let mut tokens = Vec::new();
        for line in lines.iter().filter(|line| !line.trim().is_empty()) {
            let record: Value = serde_json::from_str(line).unwrap_or_default();
            let text = record["text"]
                .as_str()
                .with_context(|| format!("a line of {} has no `text`", file.path.display()))?;
            tokens.extend(self.tokenizer.chunk(text, true, true)?);
        }
        Ok(tokens)
    }
}

fn is_json(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["jsonl", "ndjson", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

impl Stream for Corpus {
    type Item = Pack;

    fn parts(&self) -> usize {
        self.parts.len()
    }

    fn read(&self, part: usize) -> io::Result<Items<'_, Pack>> {
        let passages = self.passages(part, false).map_err(|error| io::Error::other(format!("{error:#}")))?;
        Ok(Box::new(passages.into_iter().map(Ok)))
    }

    fn fingerprint(&self) -> String {
        let sizes = Sha256::digest(String::from_iter(self.files.iter().map(|file| file.lines.fingerprint())));
        format!(
            "of text {sizes:.8x}, with tokenizer {} and --context {}",
            self.tokenizer_digest, self.context
        )
    }

    fn sources(&self) -> Vec<Source> {
        let source = |file: &TextFile| Source::new(file.path.display(), &file.digest);
        self.files.iter().map(|file| source(file).with_advice(NEW_RUN)).collect()
    }
}
