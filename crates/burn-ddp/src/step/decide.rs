//! Decides what becomes of a step. It is a pure function of what all ranks know, so they decide alike.

use burn_ddp_kernels::fixed;
use burn_ddp_kernels::verdict::Policy;
use burn_ddp_optim::clip_factor;

use super::facts::Facts;
use super::terms;
use crate::config::{DdpConfig, NonFinite};
use crate::error::{DdpError, Result};
use crate::params::{Catalog, Role};

/// What a decision rests on, besides the ranks' facts.
pub(super) struct Setting<'a> {
    pub(super) config: &'a DdpConfig,
    pub(super) catalog: &'a Catalog,
    /// The step's number, from 1.
    pub(super) step: u64,
    /// Whether an earlier step has reported a signal.
    pub(super) has_reported_signal: bool,
    /// The weight of all ranks' micro-batches.
    pub(super) weight: f64,
    /// The averaged gradient's squared norm, if the config needs it.
    pub(super) norm_sq: Option<f64>,
    /// The same after the caller's change to it, if there was one.
    pub(super) changed_norm_sq: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Decision {
    pub(super) action: Action,
    pub(super) stop: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Action {
    /// All ranks were joining, so there is no step.
    None,
    /// The step counts, and changes nothing.
    Skip { is_non_finite: bool },
    Update {
        /// What clipping multiplies the gradients by.
        scale: f64,
        /// For the noise meter: a size and a squared norm, of a micro-batch and then of the step.
        noise: Option<[(f64, f64); 2]>,
    },
}

pub(super) fn decide(setting: &Setting, facts: &Facts) -> Result<Decision> {
    let Setting { config, weight, norm_sq, .. } = *setting;
    let decision = |action| Ok(Decision { action, stop: facts.stop || facts.signal.is_some() });
    if weight == 0.0 && !facts.is_asked_for {
        return decision(Action::None);
    }
    if setting.has_reported_signal {
        return Err(DdpError::Interrupted);
    }
    check(config, setting.catalog, facts, weight > 0.0).map_err(DdpError::Step)?;
    if weight == 0.0 {
        return decision(Action::Skip { is_non_finite: false });
    }
    let spoiler = facts.changer.filter(|_| setting.changed_norm_sq.is_some_and(|sq| !sq.is_finite()));
    match (facts.non_finite.or(spoiler), config.non_finite) {
        (Some(rank), NonFinite::Stop) => return Err(DdpError::NonFinite { rank, step: setting.step }),
        (Some(_), NonFinite::Skip) => return decision(Action::Skip { is_non_finite: true }),
        _ => {}
    }
    if let Some(size) = facts.terms.as_ref().map(|terms| terms::sum(&terms.sizes))
        && size >= fixed::RANGE
    {
        return Err(DdpError::OutOfRange { size, step: setting.step });
    }
    let clipped = setting.changed_norm_sq.or(norm_sq);
    let scale = clipped.zip(config.max_grad_norm).map_or(1.0, |(sq, most)| clip_factor(sq.sqrt(), most));
    // If a gradient came in parts, the sum of their squared norms is not its own, so the meter cannot use it.
    let is_measured = config.noise_scale && !facts.is_overused;
    let noise = norm_sq.filter(|_| is_measured).map(|sq| [mean_micro_batch(facts, weight), (weight, sq)]);
    decision(Action::Update { scale, noise })
}

/// Finds the program's mistakes. It needs nothing from the device, so a deferred step runs it before the update too.
pub(super) fn check(
    config: &DdpConfig,
    catalog: &Catalog,
    facts: &Facts,
    has_samples: bool,
) -> Result<(), String> {
    check_rates(facts, catalog)?;
    check_counts(facts, config)?;
    facts.epochs.check()?;
    if !has_samples {
        return Ok(());
    }
    if facts.absent.len() == catalog.with_role(Role::Trainable).count() {
        return Err(DISCONNECTED.into());
    }
    match &facts.objection {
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

fn check_rates(facts: &Facts, catalog: &Catalog) -> Result<(), String> {
    let Some((first, rates)) = &facts.rates else { return Ok(()) };
    rates.check(*first, catalog)?;
    let Some((rank, others)) = &facts.other_rates else { return Ok(()) };
    others.check(*rank, catalog)?;
    let (name, [theirs, ours]) = others.difference(rates, catalog);
    Err(format!("{name} is {theirs} on rank {rank}, but {ours} on rank {first}"))
}

fn check_counts(facts: &Facts, config: &DdpConfig) -> Result<(), String> {
    let Some(rank) = facts.does_not_count else { return Ok(()) };
    let need = match facts.counts {
        Some(other) => format!("rank {other} gave one with a count in the same step"),
        None if config.noise_scale => "the noise meter needs it".into(),
        None => return Ok(()),
    };
    Err(format!("rank {rank} gave a loss with no sample count, but {need}: pass `(loss, samples)`"))
}

/// A micro-batch's squared norm is linear in one over its size, so the mean norm belongs to the harmonic
/// mean of the sizes.
fn mean_micro_batch(facts: &Facts, weight: f64) -> (f64, f64) {
    let count = facts.micro_batches as f64;
    let size = if facts.micro_batches == 1 { weight } else { count / facts.inverse_samples };
    (size, facts.norms_sq / count)
}

#[cfg(test)]
mod tests {
    use burn::tensor::{Device, Tensor};
    use burn_ddp_kernels::verdict::{Contribution, Verdict};
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    fn outcome(
        config: &DdpConfig,
        weight: f64,
        has_reported_signal: bool,
        facts: &Facts,
    ) -> Result<Decision> {
        let catalog = &Catalog::of_scalars(2);
        decide(
            &Setting {
                config,
                catalog,
                step: 7,
                has_reported_signal,
                weight,
                norm_sq: Some(25.0),
                changed_norm_sq: None,
            },
            facts,
        )
    }

    fn asked() -> Facts {
        Facts { is_asked_for: true, ..Facts::default() }
    }

    #[test]
    fn a_non_finite_gradient_fails_skips_or_passes_as_the_config_says() {
        let facts = Facts { non_finite: Some(3), ..asked() };
        let action = |policy| outcome(&DdpConfig::new().with_non_finite(policy), 4.0, false, &facts);
        assert!(matches!(action(NonFinite::Stop), Err(DdpError::NonFinite { rank: 3, step: 7 })));
        assert_eq!(action(NonFinite::Skip).unwrap().action, Action::Skip { is_non_finite: true });
        assert_eq!(action(NonFinite::Ignore).unwrap().action, Action::Update { scale: 1.0, noise: None });
    }

    #[test]
    fn only_a_norm_past_the_limit_is_clipped() {
        for (limit, expected) in [(1.0, 0.2), (6.0, 1.0)] {
            let action =
                outcome(&DdpConfig::new().with_max_grad_norm(limit), 4.0, false, &asked()).unwrap().action;
            assert!(matches!(action, Action::Update { scale, .. } if (scale - expected).abs() < 1e-6));
        }
    }

    #[test]
    fn without_samples_a_step_is_skipped_unless_all_were_joining() {
        let action = |facts| outcome(&DdpConfig::new(), 0.0, false, &facts).unwrap().action;
        assert_eq!(
            [action(asked()), action(Facts::default())],
            [Action::Skip { is_non_finite: false }, Action::None]
        );
    }

    #[test]
    fn a_signal_stops_one_step_and_fails_the_next() {
        let facts = Facts { signal: Some(15), ..asked() };
        assert!(outcome(&DdpConfig::new(), 4.0, false, &facts).unwrap().stop);
        assert!(matches!(outcome(&DdpConfig::new(), 4.0, true, &facts), Err(DdpError::Interrupted)));
    }

    #[test]
    fn the_kernel_updates_when_this_does_and_by_the_same_scale() {
        let mut rng = ChaCha8Rng::seed_from_u64(7);
        let catalog = &Catalog::of_scalars(2);
        let device = Device::flex();
        for _ in 0..1000 {
            let non_finite = [NonFinite::Stop, NonFinite::Skip, NonFinite::Ignore][rng.random_range(0..3)];
            let limit = rng.random_bool(0.6).then(|| rng.random_range(0.1..4.0));
            let config = &DdpConfig::new().with_non_finite(non_finite).with_max_grad_norm(limit);
            let mut facts = asked();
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
                facts.note_norms(rank, own.into());
                weight += contribution.weight;
                sum_sq += f64::from(share);
                contribution.into_tensor(rank, 3, &device)
            };
            let sums = (0..3).map(contribute).reduce(Tensor::add).unwrap();
            let outcome = Verdict::reach(sums, policy(config)).start_reading().wait().unwrap().unwrap();
            let setting = Setting {
                config,
                catalog,
                step: 1,
                has_reported_signal: false,
                weight,
                norm_sq: Some(sum_sq / (weight * weight)),
                changed_norm_sq: None,
            };
            match decide(&setting, &facts).map(|decision| decision.action) {
                Ok(Action::Update { scale, .. }) => {
                    assert!(outcome.goes && (outcome.scale * weight - scale).abs() < 1e-6, "{outcome:?}");
                }
                _ => assert!(!outcome.goes),
            }
        }
    }
}
