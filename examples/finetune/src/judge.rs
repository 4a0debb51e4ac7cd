//! Evaluates the model: its loss on the held-out data, and a sample of the text that it writes.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::prelude::*;
use burn_ddp::{Pack, PackBatcher, Replica, Run, TokenRecord};
use finetune::Llama;
use serde::Serializer;

use crate::data::Encoder;

/// The length of a text's prompt, in tokens. A chat's prompt is all before its first answer.
const PROMPT_TOKENS: usize = 16;
const SAMPLE_TOKENS: usize = 24;
/// The label that the loss of `transformers` ignores.
const IGNORED: i64 = -100;

/// Packs that are never trained on.
pub struct HeldOut {
    pub packs: Box<dyn Dataset<Pack>>,
    pub batch_size: usize,
}

impl HeldOut {
    /// The mean loss over all ranks, which the run records. `None` if nothing is held out. Collective.
    pub fn score(&self, run: &mut Run, replica: &mut Replica<Llama>) -> Result<Option<f64>> {
        if self.packs.is_empty() {
            return Ok(None);
        }
        let group = replica.group().clone();
        let own = Vec::from_iter((group.rank()..self.packs.len()).step_by(group.world_size()));
        let (total, count) = replica.evaluate(|model| {
            own.chunks(self.batch_size).try_fold((0.0, 0), |(total, count), numbers| {
                let batch = PackBatcher.batch(self.packs.get_many(numbers.to_vec())?, &group.device());
                let loss: f64 = model.loss(&batch).into_scalar();
                anyhow::Ok((total + loss * batch.count as f64, count + batch.count))
            })
        })??;
        Ok(Some(run.score(replica, "held-out loss", total, count)?))
    }

    /// The start of the first record, and on rank 0 its greedy continuation. Collective.
    pub fn sample(
        &self,
        replica: &mut Replica<Llama>,
        encoder: &Encoder,
        context: usize,
    ) -> Result<[String; 2]> {
        let group = replica.group().clone();
        let TokenRecord { mut tokens, is_trained } = self.packs.get(0)?.swap_remove(0);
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
                    token if encoder.is_stop(token) => break,
                    token => tokens.push(token),
                }
            }
        })?;
        Ok([encoder.decode(&tokens[..prompt])?, encoder.decode(&tokens[prompt..])?])
    }

    /// Lists each record's tokens and its labels, so that another program can evaluate on them.
    pub fn write(&self, out: &Path) -> Result<()> {
        let label = |(token, is_trained): (u32, bool)| if is_trained { token.into() } else { IGNORED };
        self.list(&out.join("held-out.json"), |record| record.tokens.into_iter().map(i64::from).collect())?;
        self.list(&out.join("held-out-labels.json"), |record| {
            record.tokens.into_iter().zip(record.is_trained).map(label).collect()
        })
    }

    fn list(&self, file: &Path, row: impl Fn(TokenRecord) -> Vec<i64>) -> Result<()> {
        let write = || {
            let packs =
                (0..self.packs.len()).map(|number| self.packs.get(number).expect("packs are in memory"));
            let mut writer = BufWriter::new(File::create(file)?);
            serde_json::Serializer::new(&mut writer).collect_seq(packs.flatten().map(row))?;
            writer.flush()
        };
        write().with_context(|| format!("could not write {}", file.display()))
    }
}
