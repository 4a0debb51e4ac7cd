//! Settings for SGD and AdamW that update a whole bucket in one pass.

use burn::module::{ParamGroup, ParamId};
use burn_ddp_common::{json_config, setters};
use burn_ddp_common::{require, require_not_negative, require_positive};
use burn_ddp_kernels::update::Rule;
use serde::{Deserialize, Serialize};

use crate::{Muon, OptimError};

/// An optimizer that a replica runs over its flat buckets, in place of one of Burn's.
///
/// It needs f32 weights. Its checkpoints and those of Burn's optimizer of the same kind load into
/// each other.
#[derive(Debug, Clone)]
pub struct FusedOptimizer {
    pub(crate) rule: Rule,
    pub(crate) weight_decay: f64,
    /// The groups that have a weight decay of their own.
    pub(crate) decays: Vec<(ParamGroup, f64)>,
    pub(crate) muon: Option<(ParamGroup, Muon)>,
}

impl FusedOptimizer {
    /// Exempts `group` from weight decay, as is usual for biases and normalisation gains. A replica refuses a
    /// group that matches none of its parameters.
    #[must_use]
    pub fn without_decay(mut self, group: ParamGroup) -> Self {
        self.decays.push((group, 0.0));
        self
    }

    /// Gives `group` a weight decay of its own. Of several groups that have a parameter, the last counts.
    pub fn with_group_decay(mut self, group: ParamGroup, weight_decay: f64) -> Result<Self, OptimError> {
        require_not_negative("weight_decay", weight_decay).map_err(OptimError::Config)?;
        self.decays.push((group, weight_decay));
        Ok(self)
    }

    #[doc(hidden)]
    pub fn decay_groups(&self) -> &[(ParamGroup, f64)] {
        &self.decays
    }

    #[doc(hidden)]
    pub fn muon(&self) -> Option<&(ParamGroup, Muon)> {
        self.muon.as_ref()
    }

    #[doc(hidden)]
    pub fn rule(&self) -> Rule {
        self.rule
    }

    #[doc(hidden)]
    pub fn weight_decay(&self, id: ParamId, path: &str) -> f32 {
        let own = self.decays.iter().rfind(|(group, _)| group.matches(&id, Some(path)));
        own.map_or(self.weight_decay, |(_, decay)| *decay) as f32
    }
}

impl std::fmt::Display for FusedOptimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some((_, muon)) = &self.muon {
            write!(f, "{muon}; beside ")?;
        }
        match self.rule {
            Rule::Sgd { momentum, nesterov: false } => write!(f, "SGD, momentum {momentum}"),
            Rule::Sgd { momentum, nesterov: true } => write!(f, "SGD, Nesterov momentum {momentum}"),
            Rule::AdamW { beta_1, beta_2, epsilon } => {
                write!(f, "AdamW, betas {beta_1} and {beta_2}, epsilon {epsilon:e}")
            }
        }?;
        write!(f, ", weight decay {}", self.weight_decay as f32)
    }
}

pub(crate) fn require_fraction(key: &str, value: f64) -> Result<(), String> {
    require((0.0..1.0).contains(&(value as f32)), key, value, "at least 0 and below 1")
}

/// SGD with momentum and weight decay, and no dampening, as the published recipes have it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FusedSgdConfig {
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}
json_config!(FusedSgdConfig);

impl FusedSgdConfig {
    /// Plain SGD.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The momentum. Default: 0.
        with_momentum(momentum: f64);
        /// Whether the momentum is Nesterov's. Default: no.
        with_nesterov(nesterov: bool);
        /// The L2 penalty that is added to the gradient. Default: 0.
        with_weight_decay(weight_decay: f64);
    }

    /// Builds the optimizer.
    pub fn init(&self) -> Result<FusedOptimizer, OptimError> {
        self.validate().map_err(OptimError::Config)?;
        let rule = Rule::Sgd { momentum: self.momentum as f32, nesterov: self.nesterov };
        Ok(FusedOptimizer { rule, weight_decay: self.weight_decay, decays: Vec::new(), muon: None })
    }

    fn validate(&self) -> Result<(), String> {
        require_fraction("momentum", self.momentum)?;
        require_not_negative("weight_decay", self.weight_decay)
    }
}

/// AdamW, with the defaults of Burn's.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FusedAdamWConfig {
    beta_1: f64,
    beta_2: f64,
    epsilon: f64,
    weight_decay: f64,
}
json_config!(FusedAdamWConfig);

impl Default for FusedAdamWConfig {
    fn default() -> Self {
        Self { beta_1: 0.9, beta_2: 0.999, epsilon: 1e-5, weight_decay: 1e-4 }
    }
}

impl FusedAdamWConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The decay of the first moment. Default: 0.9.
        with_beta_1(beta_1: f64);
        /// The decay of the second moment. Default: 0.999.
        with_beta_2(beta_2: f64);
        /// What is added to the denominator. Default: 1e-5.
        with_epsilon(epsilon: f64);
        /// The decoupled weight decay. Default: 1e-4.
        with_weight_decay(weight_decay: f64);
    }

    /// Builds the optimizer.
    pub fn init(&self) -> Result<FusedOptimizer, OptimError> {
        self.validate().map_err(OptimError::Config)?;
        let [beta_1, beta_2, epsilon] = [self.beta_1, self.beta_2, self.epsilon].map(|x| x as f32);
        let rule = Rule::AdamW { beta_1, beta_2, epsilon };
        Ok(FusedOptimizer { rule, weight_decay: self.weight_decay, decays: Vec::new(), muon: None })
    }

    fn validate(&self) -> Result<(), String> {
        require_fraction("beta_1", self.beta_1)?;
        require_fraction("beta_2", self.beta_2)?;
        require_positive("epsilon", self.epsilon)?;
        require_not_negative("weight_decay", self.weight_decay)
    }
}
