//! Evaluates the model: its loss on the held-out data, and a sample of the text that it writes.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Context;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::prelude::*;
use burn_ddp::{Pack, PackBatcher, Replica, Run, TokenRecord};
use serde::Serializer;

use crate::error::typed;
use crate::{Llama, LlmError, Tokenizer};

type Result<T> = std::result::Result<T, LlmError>;

/// The length of a text's prompt, in tokens. A chat's prompt is all before its first answer.
const PROMPT_TOKENS: usize = 16;
const SAMPLE_TOKENS: usize = 24;
/// The label that the loss of `transformers` ignores.
const IGNORED: i64 = -100;

/// Packs that are never trained on.
pub struct HeldOut {
    packs: Box<dyn Dataset<Pack>>,
}

impl std::fmt::Debug for HeldOut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "HeldOut({} packs)", self.packs.len())
    }
}

impl HeldOut {
    /// All ranks must have the same `packs`.
    pub fn new(packs: impl Dataset<Pack> + 'static) -> Self {
        Self { packs: Box::new(packs) }
    }

    /// Whether there are no packs.
    pub fn is_empty(&self) -> bool {
        self.packs.is_empty()
    }

    fn get(&self, numbers: &[usize]) -> Result<Vec<Pack>> {
        typed(LlmError::Data, || Ok(self.packs.get_many(numbers.to_vec())?))
    }

    /// The mean loss over all ranks, which the run records as `held-out loss`. `None` if nothing is held out.
    /// Collective.
    pub fn score(
        &self,
        run: &mut Run,
        replica: &mut Replica<Llama>,
        batch_size: usize,
    ) -> Result<Option<f64>> {
        if self.packs.is_empty() {
            return Ok(None);
        }
        let group = replica.group().clone();
        let own = Vec::from_iter((group.rank()..self.packs.len()).step_by(group.world_size()));
        let (total, count) = replica.evaluate(|model| {
            own.chunks(batch_size.max(1)).try_fold((0.0, 0), |(total, count), numbers| {
                let batch = PackBatcher.batch(self.get(numbers)?, &group.device());
                let loss: f64 = model.loss(&batch).into_scalar();
                Result::Ok((total + loss * batch.count as f64, count + batch.count))
            })
        })??;
        Ok(Some(run.score(replica, "held-out loss", total, count)?))
    }

    /// The start of the first record, and on rank 0 its greedy continuation, with their special tokens. Collective.
    pub fn sample(
        &self,
        replica: &mut Replica<Llama>,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<[String; 2]> {
        if self.is_empty() {
            return Ok(Default::default());
        }
        let group = replica.group().clone();
        let stops = tokenizer.stop_tokens();
        let TokenRecord { mut tokens, is_trained } = self.get(&[0])?.swap_remove(0).swap_remove(0);
        let prompt = match is_trained.iter().position(|is_trained| *is_trained) {
            Some(answer @ 2..) => answer,
            _ => PROMPT_TOKENS.min(tokens.len() - 1),
        };
        tokens.truncate(prompt);
        // Only rank 0 runs the model here. The other ranks send it their shards.
        replica.evaluate(|model| {
            while group.rank() == 0 && tokens.len() < prompt + SAMPLE_TOKENS {
                let recent = &tokens[tokens.len().saturating_sub(context)..];
                match model.next_token(Tensor::from_data(recent, &group.device())) {
                    token if stops.contains(&token) => break,
                    token => tokens.push(token),
                }
            }
        })?;
        Ok([tokenizer.decode(&tokens[..prompt])?, tokenizer.decode(&tokens[prompt..])?])
    }

    /// Lists each record's tokens and its labels, so that another program can evaluate on them. The files are
    /// `held-out.json` and `held-out-labels.json`.
    pub fn write(&self, out: &Path) -> Result<()> {
        let label = |(token, is_trained): (u32, bool)| if is_trained { token.into() } else { IGNORED };
        self.list(&out.join("held-out.json"), |record| record.tokens.into_iter().map(i64::from).collect())?;
        self.list(&out.join("held-out-labels.json"), |record| {
            record.tokens.into_iter().zip(record.is_trained).map(label).collect()
        })
    }

    fn list(&self, file: &Path, row: impl Fn(TokenRecord) -> Vec<i64>) -> Result<()> {
        let write = || {
            let packs = self.packs.get_many((0..self.packs.len()).collect())?.into_iter();
            let mut writer = BufWriter::new(File::create(file)?);
            serde_json::Serializer::new(&mut writer).collect_seq(packs.flatten().map(row))?;
            anyhow::Ok(writer.flush()?)
        };
        typed(LlmError::Publish, || write().with_context(|| format!("could not write {}", file.display())))
    }
}
