//! The optimizer and the schedule that the flags ask for.

use anyhow::{Result, ensure};
use burn::module::ParamGroup;
use burn_ddp::{
    BatchGrowth, BatchPlan, Decay, FusedAdamWConfig, FusedOptimizer, LrScaling, LrScalingConfig, Pack,
    PackedBatch, ScalingRule, ShardedLoader,
};

use crate::args::Args;

/// PyTorch's default for AdamW. Burn's 1e-5 is as large as a pretrained model's gradients, and would halve the updates.
const EPSILON: f64 = 1e-8;
const WARMUP_SHARE: f64 = 0.03;

/// How the learning rate decays after warmup.
#[derive(Debug, Clone, Copy, Default, clap::ValueEnum)]
pub enum Fall {
    #[default]
    Linear,
    Cosine,
    None,
}

pub fn optimizer(args: &Args) -> Result<FusedOptimizer> {
    let optimizer =
        FusedAdamWConfig::new().with_epsilon(EPSILON).with_weight_decay(args.weight_decay).init()?;
    Ok(if args.has_lora() {
        optimizer
    } else {
        optimizer.without_decay(ParamGroup::from_any_predicates(vec!["norm", "bias"]))
    })
}

/// The steps of a whole run on this many ranks.
fn steps(args: &Args, plan: BatchPlan) -> u64 {
    let by_epochs = args.epochs().map(|epochs| epochs.saturating_mul(plan.steps_per_epoch as u64));
    by_epochs.into_iter().chain(args.max_steps).min().unwrap_or(u64::MAX)
}

pub fn steps_between_scores(args: &Args, plan: BatchPlan) -> u64 {
    args.eval_every.map_or((steps(args, plan) / 4).clamp(10, 500), u64::from)
}

/// A run that ends by epochs also decays by epochs, so it resumes at the same learning rate on any world size.
pub fn schedule(args: &Args, loader: &mut ShardedLoader<Pack, PackedBatch>) -> Result<LrScaling> {
    let plan = loader.plan();
    let total = steps(args, plan);
    let steps = total.max(1);
    let warmup = args.warmup.unwrap_or((WARMUP_SHARE * steps as f64) as u64);
    let epochs = args.epochs().filter(|_| args.max_steps != Some(total)).map(|epochs| epochs as f64);
    let decay = match (args.decay.unwrap_or_default(), epochs) {
        (Fall::None, _) => Decay::Constant,
        (Fall::Linear, Some(epochs)) => Decay::Linear { epochs },
        (Fall::Linear, None) => Decay::LinearBySteps { steps },
        (Fall::Cosine, Some(epochs)) => Decay::Cosine { epochs },
        (Fall::Cosine, None) => Decay::CosineBySteps { steps },
    };
    ensure!(
        warmup < steps || decay == Decay::Constant,
        "--warmup is {warmup}, but the run has only {total} steps"
    );
    let config = LrScalingConfig::new(args.lr(), plan.global_batch).with_warmup_steps(warmup);
    let config = config.with_rule(ScalingRule::SquareRoot).with_decay(decay);
    Ok(match args.grow_batch {
        Some(most) => loader.grow_batch(BatchGrowth::UpTo(most), &config)?,
        None => config.init(plan)?,
    })
}
