//! One rank's part in a case, through the public API alone.

use anyhow::{Context, Result, ensure};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, SgdConfig};
use burn_ddp::{DdpConfig, FusedAdamWConfig, FusedSgdConfig, Group, MicroBatch, Optimizer};

use super::case::{Case, OptimizerSpec, Weighting};
use super::net::Net;

const TOLERANCE: f64 = 1e-5;

/// Replays the case with Burn's optimizer and the fused one, in one bucket and in many.
/// Returns the largest difference from PyTorch.
pub fn replay(case: &Case, group: &Group, layout: &DdpConfig) -> Result<f64> {
    let mut worst = 0f64;
    for (fused, bucket_bytes) in [(false, 1 << 20), (false, 256), (true, 1 << 20), (true, 256)] {
        // A limit that is never reached still has the norm reported.
        let config = layout.clone().with_max_grad_norm(case.max_grad_norm.unwrap_or(1e30));
        let config = config.with_bucket_bytes(bucket_bytes);
        let error = train(case, group, &config, optimizer(case.optimizer, fused)?);
        let kind = if fused { "the fused" } else { "Burn's" };
        worst = worst
            .max(error.with_context(|| format!("with {kind} optimizer and {bucket_bytes}-byte buckets"))?);
    }
    Ok(worst)
}

fn train(case: &Case, group: &Group, config: &DdpConfig, optimizer: Optimizer) -> Result<f64> {
    let device = group.device().autodiff();
    device.seed(group.rank() as u64);
    let initial = (group.rank() == 0).then_some(&case.initial);
    let (net, _) = Net::new(case.model, &device).translate(initial, &case.frozen)?;
    let mut replica = config.init(group, net, optimizer)?;
    let mut worst = 0f64;
    let mut compare = |what: &str, ours: f64, theirs: f64| {
        worst = worst.max((ours - theirs).abs());
        ensure!((ours - theirs).abs() <= TOLERANCE, "{what} is {ours}, but PyTorch has {theirs}");
        Ok(())
    };

    for (number, (step, norm)) in case.steps.iter().zip(&case.expected.grad_norms).enumerate() {
        let micro_batch = |net: &Net, batch| match (net.loss(batch, &device), case.weighting) {
            (Some(loss), Weighting::Samples) => MicroBatch::from((loss, batch.y.len())),
            (loss, _) => loss.into(),
        };
        let batches = &step.ranks[group.rank()];
        for batch in &batches[..batches.len().saturating_sub(1)] {
            replica.accumulate(micro_batch(replica.model(), batch))?;
        }
        let last = batches.last().map_or(MicroBatch::empty(), |batch| micro_batch(replica.model(), batch));
        let report = replica.step(step.lr, last)?;
        compare(&format!("the gradient norm of step {number}"), report.grad_norm.unwrap_or(0.0), *norm)?;
    }

    let (_, ours) = replica.whole_model()?.translate(None, &[])?;
    ensure!(ours.keys().eq(case.expected.parameters.keys()), "the expected parameters are not the model's");
    for ((name, ours), theirs) in ours.iter().zip(case.expected.parameters.values()) {
        ensure!(ours.len() == theirs.values.len(), "the expected `{name}` has another size");
        for (at, (ours, theirs)) in ours.iter().zip(&theirs.values).enumerate() {
            compare(&format!("{name}[{at}]"), f64::from(*ours), f64::from(*theirs))?;
        }
    }
    let bits: Vec<_> = ours.values().flatten().map(|value| value.to_bits()).collect();
    ensure!(group.exchange(&bits)?.iter().all(|theirs| *theirs == bits), "the ranks are not bit-identical");
    Ok(worst)
}

fn optimizer(spec: OptimizerSpec, fused: bool) -> Result<Optimizer> {
    Ok(match (spec, fused) {
        (OptimizerSpec::Sgd { momentum, weight_decay }, true) => {
            FusedSgdConfig::new().with_momentum(momentum).with_weight_decay(weight_decay).init()?.into()
        }
        (OptimizerSpec::Sgd { momentum, weight_decay }, false) => {
            let momentum = MomentumConfig::new().with_momentum(momentum).with_dampening(0.0);
            let decay = WeightDecayConfig::new(weight_decay as f32);
            SgdConfig::new().with_momentum(Some(momentum)).with_weight_decay(Some(decay)).init().into()
        }
        (OptimizerSpec::AdamW { betas, eps, weight_decay }, true) => {
            let config = FusedAdamWConfig::new().with_beta_1(betas[0]).with_beta_2(betas[1]);
            config.with_epsilon(eps).with_weight_decay(weight_decay).init()?.into()
        }
        (OptimizerSpec::AdamW { betas, eps, weight_decay }, false) => {
            let config = AdamWConfig::new().with_beta_1(betas[0] as f32).with_beta_2(betas[1] as f32);
            config.with_epsilon(eps as f32).with_weight_decay(weight_decay as f32).init().into()
        }
    })
}
