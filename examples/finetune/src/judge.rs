//! Evaluates the model: its loss on the held-out passages, and a sample of the text that it writes.

use anyhow::{Result, anyhow};
use burn::data::dataloader::batcher::Batcher;
use burn::prelude::*;
use burn_ddp::{Replica, Run};
use finetune::Llama;
use tokenizers::Tokenizer;

use crate::text::{Pad, Passage};

const PROMPT_TOKENS: usize = 16;
const SAMPLE_TOKENS: usize = 24;

/// The mean over all ranks, which the run records. Collective.
pub fn held_out_loss(
    run: &mut Run,
    replica: &mut Replica<Llama>,
    passages: &[Passage],
    batch_size: usize,
) -> Result<f64> {
    let group = replica.group().clone();
    let own: Vec<_> = passages.iter().skip(group.rank()).step_by(group.world_size()).cloned().collect();
    let (total, count) = replica.evaluate(|model| {
        let batches = own.chunks(batch_size).map(|passages| Pad.batch(passages.to_vec(), &group.device()));
        batches.fold((0.0, 0), |(total, count), batch| {
            let loss: f64 = model.loss(batch.tokens, batch.targets).into_scalar();
            (total + loss * batch.count as f64, count + batch.count)
        })
    })?;
    Ok(run.score(replica, "held-out loss", total, count)?)
}

/// The start of `passage`, and on rank 0 its greedy continuation. Collective.
pub fn sample(
    replica: &mut Replica<Llama>,
    tokenizer: &Tokenizer,
    passage: &Passage,
    context: usize,
    end_tokens: &[u32],
) -> Result<[String; 2]> {
    let group = replica.group().clone();
    let prompt = PROMPT_TOKENS.min(passage.len() - 1);
    let mut tokens = passage[..prompt].to_vec();
    // Only rank 0 runs the model here. The others serve it their shards.
    replica.evaluate(|model| {
        while group.rank() == 0 && tokens.len() < prompt + SAMPLE_TOKENS {
            let recent = &tokens[tokens.len().saturating_sub(context)..];
            match model.next_token(Tensor::from_data(recent, &group.device())) {
                token if end_tokens.contains(&token) => break,
                token => tokens.push(token),
            }
        }
    })?;
    let decode = |tokens| tokenizer.decode(tokens, true).map_err(|error| anyhow!(error));
    Ok([decode(&tokens[..prompt])?, decode(&tokens[prompt..])?])
}
