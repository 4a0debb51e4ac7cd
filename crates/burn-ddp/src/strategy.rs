//! Turns a replica's settings into the way that it trains. Every refusal of a pair of settings is here, and so is
//! every fallback.

use std::fmt;

use crate::config::{DdpConfig, Precision, Sharding, Slicing};
use crate::shard_size::ShardSize;

const ONE_COPY: &str =
    "no two ranks hold the same weights: it needs several ranks, and hybrid sharding or none";

/// What updates a model's weights.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum UpdatedBy {
    FusedOptimizer {
        has_muon: bool,
    },
    BurnOptimizer {
        clips: bool,
        has_state: bool,
    },
    /// The caller of a reducer.
    Program,
    /// The model is frozen.
    Nothing,
}

/// What a strategy depends on, besides the settings.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Conditions {
    pub(crate) updated_by: UpdatedBy,
    pub(crate) world_size: usize,
    /// The ranks that share out one copy. It is 1 without sharding.
    pub(crate) shard_size: usize,
    pub(crate) devices_differ: bool,
    pub(crate) has_bf16: bool,
}

/// Where the optimizer's result for a shard comes from. Unlike devices round differently, and copies must stay equal.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum UpdateOn {
    EachCopy,
    /// The other copies receive the first copy's result.
    FirstCopy,
    /// Each copy updates on its host. That is for PowerSGD, whose link is too slow to carry the weights.
    Host,
}

#[derive(Debug)]
pub(crate) struct Strategy {
    /// The settings as they take effect.
    pub(crate) config: DdpConfig,
    pub(crate) conditions: Conditions,
    pub(crate) update_on: UpdateOn,
    /// Whether one of Burn's optimizers may get many tiny weights as one tensor.
    pub(crate) may_join_weights: bool,
    /// Why no step can be deferred.
    pub(crate) never_defers: Option<WaitReason>,
    /// A sentence for each setting that has no effect.
    pub(crate) unused: Vec<String>,
}

impl Strategy {
    pub(crate) fn choose(asked: &DdpConfig, conditions: Conditions) -> Result<Self, String> {
        if let Some(refusal) = refusal(asked, conditions) {
            return Err(refusal.into());
        }
        let Conditions { updated_by, world_size, shard_size, devices_differ, .. } = conditions;
        let is_sharded = asked.sharding != Sharding::None;
        let is_fused = matches!(updated_by, UpdatedBy::FusedOptimizer { .. });
        let clips = matches!(updated_by, UpdatedBy::BurnOptimizer { clips: true, .. });

        let mut config = asked.clone();
        if shard_size == world_size {
            config.power_sgd = None;
        }
        let compresses = config.power_sgd.is_some();
        config.bf16_wire &= !compresses || shard_size > 1;
        config.slicing = match asked.slicing {
            _ if !is_sharded || clips => Slicing::Never,
            Slicing::Probe if is_fused => Slicing::Always,
            slicing => slicing,
        };

        let unused = [
            (asked.power_sgd != config.power_sgd, "power_sgd", ONE_COPY),
            (is_sharded && shard_size == 1 && world_size > 1, "sharding", "the shard size is 1"),
            (asked.bf16_wire != config.bf16_wire, "bf16_wire", "only PowerSGD's factors travel"),
            (asked.shard_size != ShardSize::World && !is_sharded, "shard_size", "nothing is sharded"),
            (asked.slicing == Slicing::Always && !is_sharded, "slicing", "nothing is sharded"),
            (
                asked.keep_gathered && asked.sharding != Sharding::Parameters,
                "keep_gathered",
                "the parameters are not sharded",
            ),
            (
                asked.noise_smoothing != DdpConfig::new().noise_smoothing && !asked.noise_scale,
                "noise_smoothing",
                "the noise meter is off",
            ),
        ];
        let unused = unused.into_iter().filter(|(is_unused, ..)| *is_unused);
        Ok(Self {
            update_on: match (devices_differ, compresses) {
                (false, _) => UpdateOn::EachCopy,
                (true, false) => UpdateOn::FirstCopy,
                (true, true) => UpdateOn::Host,
            },
            may_join_weights: updated_by == UpdatedBy::BurnOptimizer { clips: false, has_state: false }
                && asked.slicing != Slicing::Never
                && !devices_differ,
            never_defers: first_that_holds([
                (!is_fused, WaitReason::BurnOptimizer),
                (compresses, WaitReason::PowerSgd),
                (config.exact_sums, WaitReason::ExactSums),
            ]),
            unused: unused
                .map(|(_, name, reason)| format!("`{name}` has no effect, because {reason}"))
                .collect(),
            config,
            conditions,
        })
    }

    /// How many copies of the model there are.
    pub(crate) fn copies(&self) -> usize {
        self.conditions.world_size / self.conditions.shard_size
    }
}

fn refusal(config: &DdpConfig, conditions: Conditions) -> Option<&'static str> {
    let Conditions { updated_by, world_size, shard_size, devices_differ, has_bf16 } = conditions;
    let is_reducer = updated_by == UpdatedBy::Program;
    let is_burn = matches!(updated_by, UpdatedBy::BurnOptimizer { .. });
    let clips = matches!(updated_by, UpdatedBy::BurnOptimizer { clips: true, .. });
    let has_state = matches!(updated_by, UpdatedBy::BurnOptimizer { has_state: true, .. });
    let is_sharded = config.sharding != Sharding::None;
    let is_bf16 = config.precision == Precision::Bf16;
    let compresses = config.power_sgd.is_some();
    first_that_holds([
        (
            config.noise_scale && compresses,
            "`noise_scale` must be off under `power_sgd`, whose gradient is not the batch's",
        ),
        (
            config.exact_sums && (config.bf16_wire || compresses),
            "`exact_sums` must be off under `bf16_wire` or `power_sgd`, which approximate each rank's sum",
        ),
        (is_bf16 && !has_bf16, "`precision` is bf16, but this wgpu device has no bf16: leave it unset"),
        (
            config.bf16_wire && !has_bf16,
            "`bf16_wire` is on, but this wgpu device has no bf16: leave it unset",
        ),
        (is_reducer && is_sharded, "a reducer does not hold the weights, so `sharding` needs `init`"),
        (is_reducer && is_bf16, "a reducer does not hold the weights, so `precision` needs `init`"),
        (
            is_reducer && config.ema_decay.is_some(),
            "a reducer does not hold the weights, so `ema_decay` needs `init`",
        ),
        (
            is_reducer && devices_differ,
            "the ranks' devices differ, so their own optimizers would round differently and their weights would drift \
             apart: train with `DdpConfig::init`, which keeps them equal",
        ),
        (
            is_burn && devices_differ && compresses && shard_size < world_size,
            "on unlike devices one of Burn's optimizers needs a broadcast of the weights in each step, which would undo \
             PowerSGD's saving: use a fused optimizer",
        ),
        (
            updated_by == UpdatedBy::FusedOptimizer { has_muon: true }
                && compresses
                && shard_size < world_size,
            "under Muon ranks send each other weights in each step, which would undo PowerSGD's saving: leave \
             `power_sgd` unset",
        ),
        (
            has_state && is_sharded,
            "the optimizer already has state, which `sharding` cannot divide: pass a new one, and resume from a \
             checkpoint",
        ),
        (
            clips && is_sharded && config.slicing == Slicing::Always,
            "`slicing` is Always, but the optimizer clips each tensor as a whole: use `with_max_grad_norm`",
        ),
    ])
}

pub(crate) fn first_that_holds<T>(cases: impl IntoIterator<Item = (bool, T)>) -> Option<T> {
    cases.into_iter().find_map(|(holds, case)| holds.then_some(case))
}

/// One line, such as `4 ranks, parameters sharded in 2 copies, gradients averaged, a fused optimizer`.
impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { config, conditions, .. } = self;
        let ranks = conditions.world_size;
        write!(f, "{ranks} {}", if ranks == 1 { "rank" } else { "ranks" })?;
        f.write_str(match config.sharding {
            Sharding::None => ", no sharding",
            Sharding::Optimizer => ", optimizer state sharded",
            Sharding::Gradients => ", gradients sharded",
            Sharding::Parameters => ", parameters sharded",
        })?;
        if config.sharding != Sharding::None && self.copies() > 1 {
            write!(f, " in {} copies", self.copies())?;
        }
        if config.precision == Precision::Bf16 {
            f.write_str(", computing in bf16")?;
        }
        match config.power_sgd {
            Some(rank) => write!(f, ", PowerSGD of rank {rank}")?,
            None if config.exact_sums => f.write_str(", exact sums")?,
            None => f.write_str(", gradients averaged")?,
        }
        if config.bf16_wire {
            f.write_str(" over a bf16 wire")?;
        }
        f.write_str(match (conditions.updated_by, self.update_on) {
            (UpdatedBy::Program | UpdatedBy::Nothing, _) => ", the program's own update",
            (UpdatedBy::BurnOptimizer { .. }, _) => ", one of Burn's optimizers",
            (UpdatedBy::FusedOptimizer { .. }, UpdateOn::Host) => ", a fused optimizer on the host",
            (UpdatedBy::FusedOptimizer { .. }, _) => ", a fused optimizer",
        })
    }
}

/// Why a step was not deferred.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
pub enum WaitReason {
    /// The program did not call [`step_deferred`](crate::Replica::step_deferred).
    #[default]
    #[display("the program did not call `step_deferred`")]
    NotAsked,
    /// Only a [`FusedOptimizer`](crate::FusedOptimizer) can skip or clip on the device.
    #[display("the optimizer is one of Burn's, and not a fused one")]
    BurnOptimizer,
    /// [PowerSGD](crate::DdpConfig::with_power_sgd) compresses the gradients on the host.
    #[display("PowerSGD compresses the gradients on the host")]
    PowerSgd,
    /// The host checks that [exact sums](crate::DdpConfig::with_exact_sums) are in range.
    #[display("the host checks the range of exact sums")]
    ExactSums,
    /// A loader [assigns micro-batches by speed](crate::ShardedLoaderConfig::with_balance), and only a wait shows a device's speed.
    #[display("the ranks' speeds are measured, to balance their work")]
    Balance,
    /// The model has buffers that ranks share after each step. Only the ranks' sample counts tell whose to take.
    #[display("the model has buffers that ranks share after each step")]
    SharedBuffers,
    /// The first step, and the first after freezing, shows how often each parameter is used.
    #[display("it is the first")]
    FirstStep,
    /// A signal has asked the job to stop.
    #[display("a signal has asked the job to stop")]
    Stopping,
    /// Gradients are sharded and no rank had a sample, so there was no gradient to decide on.
    #[display("no rank had a sample")]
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
