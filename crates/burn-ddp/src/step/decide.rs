//! Decides what becomes of a step. It is a pure function of what all ranks know, so they decide alike.

use burn_ddp_allreduce::internal::{Alike, Posted};
use burn_ddp_kernels::update::Scale;
use burn_ddp_kernels::verdict::Policy;
use burn_ddp_optim::clip_factor;

use super::StepMode;
use super::pass::{Header, OpenStep};
use super::summary::StepSummary;
use crate::config::{DdpConfig, NonFinite};
use crate::error::{DdpError, Result};
use crate::params::{Catalog, Role};

/// What a step's decision and its report rest on.
#[derive(Default)]
pub(super) struct Measured {
    /// That of all ranks.
    pub(super) summary: StepSummary,
    pub(super) mode: StepMode,
    /// The weight of all ranks' micro-batches.
    pub(super) weight: f64,
    /// If a deferred step has not waited for the headers, its weight is still in these.
    pub(super) headers: Option<Posted<Header>>,
    /// The averaged gradient's squared norm, if the config needs it.
    pub(super) norm_sq: Option<f64>,
    /// The same after the program's change to it, if there was one.
    pub(super) changed_norm_sq: Option<f64>,
    pub(super) overlapped: usize,
}

impl Measured {
    pub(super) fn new(summary: StepSummary, mode: StepMode, step: &OpenStep) -> Self {
        Self { summary, mode, weight: step.global_weight, overlapped: step.overlapped, ..Self::default() }
    }

    /// For the noise meter: a size and a squared norm, of a micro-batch and then of the step.
    pub(super) fn noise(&self) -> Option<[(f64, f64); 2]> {
        // If a gradient came in parts, the sum of their squared norms is not its own.
        if self.summary.is_overused {
            return None;
        }
        let totals = self.summary.totals;
        let count = totals.micro_batches as f64;
        // A micro-batch's squared norm is linear in one over its size, so the mean norm belongs to the harmonic
        // mean of the sizes.
        let size = if totals.micro_batches == 1 { self.weight } else { count / totals.inverse_samples };
        Some([(size, totals.norms_sq / count), (self.weight, self.norm_sq?)])
    }
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one for each step")]
pub(super) enum Action {
    /// The step counts, and changes nothing.
    Skip { is_non_finite: bool },
    /// The gradients are multiplied by this, which clips them.
    Update(Scale),
}

/// `step` counts from 1. It `is_interrupted` if an earlier step has reported a signal.
pub(super) fn decide(
    config: &DdpConfig,
    catalog: &Catalog,
    step: u64,
    is_interrupted: bool,
    measured: &Measured,
) -> Result<Action> {
    let Measured { summary, weight, norm_sq, changed_norm_sq, .. } = measured;
    if is_interrupted {
        return Err(DdpError::Interrupted);
    }
    check(config, catalog, summary, *weight > 0.0).map_err(DdpError::Step)?;
    if *weight == 0.0 {
        return Ok(Action::Skip { is_non_finite: false });
    }
    let spoiler = if changed_norm_sq.is_some_and(|sq| !sq.is_finite()) { summary.changer } else { None };
    match (summary.non_finite.or(spoiler), config.non_finite) {
        (Some(rank), NonFinite::Stop) => return Err(DdpError::NonFinite { rank, step }),
        (Some(_), NonFinite::Skip) => return Ok(Action::Skip { is_non_finite: true }),
        _ => {}
    }
    let clipped = changed_norm_sq.or(*norm_sq).zip(config.max_grad_norm);
    Ok(Action::Update(Scale::Known(clipped.map_or(1.0, |(sq, most)| clip_factor(sq.sqrt(), most)))))
}

/// Finds the program's mistakes. It needs nothing from the device, so a deferred step runs it before the update too.
pub(super) fn check(
    config: &DdpConfig,
    catalog: &Catalog,
    summary: &StepSummary,
    has_samples: bool,
) -> Result<(), String> {
    check_rates(summary, catalog)?;
    check_counts(summary, config)?;
    check_epochs(summary)?;
    if !has_samples {
        return Ok(());
    }
    if summary.absent.len() == catalog.with_role(Role::Trainable).count() {
        return Err(DISCONNECTED.into());
    }
    match &summary.gradient_error {
        Some((rank, reason)) => Err(format!("on rank {rank}, {reason}")),
        None => Ok(()),
    }
}

/// What a device needs of the config to decide as [`decide`] does.
pub(super) fn policy(config: &DdpConfig) -> Policy {
    let max_norm = config.max_grad_norm.map(|norm| norm as f32);
    Policy { needs_finite: config.non_finite != NonFinite::Ignore, max_norm }
}

const DISCONNECTED: &str = "no loss of this step depends on the current weights: is it from a clone of the model made before the last step?";

fn check_rates(summary: &StepSummary, catalog: &Catalog) -> Result<(), String> {
    let Some((first, rates)) = &summary.rates else { return Ok(()) };
    rates.check(*first, catalog)?;
    let Some((rank, others)) = &summary.other_rates else { return Ok(()) };
    others.check(*rank, catalog)?;
    let (name, [theirs, ours]) = others.difference(rates, catalog);
    Err(format!("{name} is {theirs} on rank {rank}, but {ours} on rank {first}"))
}

/// Ranks in different epochs would repeat some samples and miss others.
fn check_epochs(summary: &StepSummary) -> Result<(), String> {
    for (loader, Alike { first: (first, ours), other }) in &summary.epochs {
        if let Some((rank, theirs)) = other {
            return Err(format!(
                "ranks are at different places of loader {loader}: rank {first} has begun epoch {ours}, and rank \
                 {rank} epoch {theirs}. Read an extra epoch on all ranks, or inside `evaluate`"
            ));
        }
    }
    Ok(())
}

fn check_counts(summary: &StepSummary, config: &DdpConfig) -> Result<(), String> {
    let Some(rank) = summary.does_not_count else { return Ok(()) };
    let need = match summary.counts {
        Some(other) => format!("rank {other} gave one with a count in the same step"),
        None if config.noise_scale => "the noise meter needs it".into(),
        None => return Ok(()),
    };
    Err(format!("rank {rank} gave a loss with no sample count, but {need}: pass `(loss, samples)`"))
}

#[cfg(test)]
mod tests {
    use burn::tensor::{Device, Tensor};
    use burn_ddp_kernels::verdict::{Contribution, Verdict};
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    /// For step 7, whose gradient has a norm of 5.
    fn outcome(
        config: &DdpConfig,
        weight: f64,
        is_interrupted: bool,
        summary: StepSummary,
    ) -> Result<Action> {
        let measured = Measured { summary, weight, norm_sq: Some(25.0), ..Measured::default() };
        decide(config, &Catalog::of_scalars(2), 7, is_interrupted, &measured)
    }

    #[test]
    fn a_non_finite_gradient_fails_skips_or_passes_as_the_config_says() {
        let summary = StepSummary { non_finite: Some(3), ..StepSummary::default() };
        let action = |policy| outcome(&DdpConfig::new().with_non_finite(policy), 4.0, false, summary.clone());
        assert!(matches!(action(NonFinite::Stop), Err(DdpError::NonFinite { rank: 3, step: 7 })));
        assert!(matches!(action(NonFinite::Skip), Ok(Action::Skip { is_non_finite: true })));
        assert!(matches!(action(NonFinite::Ignore), Ok(Action::Update(Scale::Known(1.0)))));
    }

    #[test]
    fn only_a_norm_past_the_limit_is_clipped() {
        for (limit, expected) in [(1.0, 0.2), (6.0, 1.0)] {
            let action =
                outcome(&DdpConfig::new().with_max_grad_norm(limit), 4.0, false, StepSummary::default());
            assert!(
                matches!(action, Ok(Action::Update(Scale::Known(scale))) if (scale - expected).abs() < 1e-6)
            );
        }
    }

    #[test]
    fn a_step_without_samples_is_skipped() {
        let action = outcome(&DdpConfig::new(), 0.0, false, StepSummary::default());
        assert!(matches!(action, Ok(Action::Skip { is_non_finite: false })));
    }

    #[test]
    fn a_signal_stops_one_step_and_fails_the_next() {
        let summary = StepSummary { signal: Some(15), ..StepSummary::default() };
        assert!(summary.says_stop() && outcome(&DdpConfig::new(), 4.0, false, summary.clone()).is_ok());
        assert!(matches!(outcome(&DdpConfig::new(), 4.0, true, summary), Err(DdpError::Interrupted)));
    }

    #[test]
    fn the_verdict_kernel_updates_when_the_host_would_and_by_the_same_scale() {
        let mut rng = ChaCha8Rng::seed_from_u64(7);
        let catalog = &Catalog::of_scalars(2);
        let device = Device::flex();
        for _ in 0..1000 {
            let non_finite = [NonFinite::Stop, NonFinite::Skip, NonFinite::Ignore][rng.random_range(0..3)];
            let limit = rng.random_bool(0.6).then(|| rng.random_range(0.1..4.0));
            let config = &DdpConfig::new().with_non_finite(non_finite).with_max_grad_norm(limit);
            let mut summary = StepSummary::default();
            let mut weight = 0.0;
            let mut sum_sq = 0.0;
            let contribute = |rank| {
                let [share, own] = [(); 2].map(|()| match rng.random_range(0..20) {
                    0 => f32::NAN,
                    1 => f32::INFINITY,
                    _ => rng.random_range(0.0..50.0),
                });
                let contribution = Contribution {
                    weight: rng.random_range(0..3).into(),
                    loss: None,
                    norm_sq: Some(Tensor::from_data([share], &device)),
                    own_norm_sq: Some(Tensor::from_data([own], &device)),
                };
                summary.note_norms(rank, own.into());
                weight += contribution.weight;
                sum_sq += f64::from(share);
                contribution.into_tensor(rank, 3, &device)
            };
            let sums = (0..3).map(contribute).reduce(Tensor::add).unwrap();
            let outcome = Verdict::reach(sums, policy(config)).start_reading().wait().unwrap().unwrap();
            let norm_sq = Some(sum_sq / (weight * weight));
            match decide(
                config,
                catalog,
                1,
                false,
                &Measured { summary, weight, norm_sq, ..Measured::default() },
            ) {
                Ok(Action::Update(Scale::Known(scale))) => {
                    assert!(outcome.goes && (outcome.scale * weight - scale).abs() < 1e-6, "{outcome:?}");
                }
                _ => assert!(!outcome.goes),
            }
        }
    }
}
