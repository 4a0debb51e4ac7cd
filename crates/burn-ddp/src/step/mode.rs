//! Chooses whether the host waits for a step. The choice is a pure function, so all ranks make the same one.

use std::fmt;

/// Who decided a step: the host, which had to wait for the device, or the device itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StepMode {
    /// The host waited for the gradients before the update.
    Waiting(WaitReason),
    /// The device decided, and the host confirmed that later.
    Deferred,
}

impl Default for StepMode {
    fn default() -> Self {
        Self::Waiting(WaitReason::default())
    }
}

/// Why a step was not deferred.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitReason {
    /// The program did not call [`step_deferred`](crate::Replica::step_deferred).
    #[default]
    NotAsked,
    /// Only a [`FusedOptimizer`](crate::FusedOptimizer) can skip or clip on the device.
    BurnOptimizer,
    /// [PowerSGD](crate::DdpConfig::with_power_sgd) compresses the gradients on the host.
    PowerSgd,
    /// The host checks that [exact sums](crate::DdpConfig::with_exact_sums) are in range.
    ExactSums,
    /// A loader [deals by speed](crate::ShardedLoaderConfig::with_balance), and only a wait shows a device's speed.
    Balance,
    /// The model has buffers that ranks share after each step. Only the ranks' sample counts tell whose to take.
    SharedBuffers,
    /// The first step, and the first after freezing, shows how often each parameter is used.
    FirstStep,
    /// A signal has asked the job to stop.
    Stopping,
    /// Gradients are sharded and no rank had a sample, so there was no gradient to decide on.
    NoSamples,
}

impl WaitReason {
    /// Whether it keeps a program that asks for deferred steps from ever getting one.
    pub(crate) fn is_lasting(self) -> bool {
        matches!(
            self,
            Self::BurnOptimizer | Self::PowerSgd | Self::ExactSums | Self::Balance | Self::SharedBuffers
        )
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotAsked => "the program did not call `step_deferred`",
            Self::BurnOptimizer => "the optimizer is one of Burn's, and not a fused one",
            Self::PowerSgd => "PowerSGD compresses the gradients on the host",
            Self::ExactSums => "the host checks the range of exact sums",
            Self::Balance => "the ranks' speeds are measured, to balance their work",
            Self::SharedBuffers => "the model has buffers that ranks share after each step",
            Self::FirstStep => "it is the first",
            Self::Stopping => "a signal has asked the job to stop",
            Self::NoSamples => "no rank had a sample",
        })
    }
}

/// What the mode depends on.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Conditions {
    pub(crate) is_asked_to_defer: bool,
    pub(crate) has_burn_optimizer: bool,
    pub(crate) compresses: bool,
    pub(crate) has_exact_sums: bool,
    pub(crate) balances: bool,
    pub(crate) shares_buffers: bool,
    pub(crate) is_first_step: bool,
    pub(crate) is_stopping: bool,
}

/// Of several reasons to wait, a lasting one comes first.
pub(crate) fn choose(conditions: Conditions) -> StepMode {
    let reasons = [
        (!conditions.is_asked_to_defer, WaitReason::NotAsked),
        (conditions.has_burn_optimizer, WaitReason::BurnOptimizer),
        (conditions.compresses, WaitReason::PowerSgd),
        (conditions.has_exact_sums, WaitReason::ExactSums),
        (conditions.balances, WaitReason::Balance),
        (conditions.shares_buffers, WaitReason::SharedBuffers),
        (conditions.is_first_step, WaitReason::FirstStep),
        (conditions.is_stopping, WaitReason::Stopping),
    ];
    let reason = reasons.into_iter().find(|(holds, _)| *holds);
    reason.map_or(StepMode::Deferred, |(_, reason)| StepMode::Waiting(reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_deferred_only_if_asked_and_a_lasting_reason_is_named_before_a_passing_one() {
        let asked = Conditions { is_asked_to_defer: true, ..Conditions::default() };
        let first = Conditions { is_first_step: true, ..asked };
        assert_eq!(choose(asked), StepMode::Deferred);
        assert_eq!(choose(Conditions::default()), StepMode::Waiting(WaitReason::NotAsked));
        assert_eq!(choose(first), StepMode::Waiting(WaitReason::FirstStep));
        let lasting = Conditions { shares_buffers: true, ..first };
        assert_eq!(choose(lasting), StepMode::Waiting(WaitReason::SharedBuffers));
    }
}
