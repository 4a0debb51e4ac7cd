//! Muon (Jordan et al., 2024): momentum, orthogonalised by Newton-Schulz iterations, for a model's matrices.

use burn::module::ParamGroup;
use burn::tensor::Tensor;
use burn_ddp_common::{json_config, require, require_not_negative, setters};
use serde::{Deserialize, Serialize};

use crate::fused::require_fraction;
use crate::{FusedOptimizer, OptimError};

/// Of the quintic that each iteration applies to the singular values, from the linear term up.
const QUINTIC: [f32; 3] = [3.4445, -4.775, 2.0315];
const EPSILON: f32 = 1e-7;

/// Muon for some of a model's matrices and convolution filters, beside SGD or AdamW for all else.
///
/// ```
/// use burn::module::ParamGroup;
/// use burn_ddp_optim::{FusedAdamWConfig, FusedMuonConfig};
///
/// let hidden = ParamGroup::from_predicate("blocks");
/// let optimizer = FusedMuonConfig::new().with_lr_factor(20.0).init(hidden, FusedAdamWConfig::new().init()?)?;
/// # Ok::<(), burn_ddp_optim::OptimError>(())
/// ```
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FusedMuonConfig {
    momentum: f64,
    nesterov: bool,
    iterations: usize,
    lr_factor: f64,
    weight_decay: f64,
    rescale: bool,
}
json_config!(FusedMuonConfig);

impl Default for FusedMuonConfig {
    fn default() -> Self {
        Self {
            momentum: 0.95,
            nesterov: true,
            iterations: 5,
            lr_factor: 1.0,
            weight_decay: 0.0,
            rescale: false,
        }
    }
}

impl FusedMuonConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The momentum. Default: 0.95.
        with_momentum(momentum: f64);
        /// Whether the momentum is Nesterov's. Default: yes.
        with_nesterov(nesterov: bool);
        /// The number of Newton-Schulz iterations. Default: 5.
        with_iterations(iterations: usize);
        /// What Muon multiplies the step's learning rate by, so that one schedule serves both optimizers. Default: 1.
        with_lr_factor(lr_factor: f64);
        /// The decoupled weight decay. Default: 0.
        with_weight_decay(weight_decay: f64);
        /// Before each update, scales a weight so that its squared norm is its number of outputs. Default: no.
        with_rescale(rescale: bool);
    }

    /// Muon takes the parameters in `group` that have two dimensions or more, and `rest` takes all others.
    pub fn init(&self, group: ParamGroup, rest: FusedOptimizer) -> Result<FusedOptimizer, OptimError> {
        self.validate().map_err(OptimError::Config)?;
        if rest.muon.is_some() {
            return Err(OptimError::Config(
                "`rest` has a Muon already: give one Muon a group of both".into(),
            ));
        }
        Ok(FusedOptimizer { muon: Some((group, Muon(*self))), ..rest })
    }

    fn validate(&self) -> Result<(), String> {
        require_fraction("momentum", self.momentum)?;
        require((1..=100).contains(&self.iterations), "iterations", self.iterations, "from 1 to 100")?;
        require_not_negative("lr_factor", self.lr_factor)?;
        require_not_negative("weight_decay", self.weight_decay)
    }
}

/// Muon's arithmetic. Its matrices have a row for each of their layer's outputs.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct Muon(FusedMuonConfig);

/// A matrix product.
type Product = fn(Tensor<2>, Tensor<2>) -> Tensor<2>;

impl Muon {
    /// The next velocity, and the direction that is to be orthogonalised.
    pub fn advance(self, velocity: Tensor<1>, gradient: Tensor<1>) -> [Tensor<1>; 2] {
        let velocity = velocity * self.0.momentum + gradient.clone();
        let direction =
            if self.0.nesterov { velocity.clone() * self.0.momentum + gradient } else { velocity.clone() };
        [velocity, direction]
    }

    /// The next weight.
    pub fn update(self, weight: Tensor<2>, direction: Tensor<2>, lr: f64, product: Product) -> Tensor<2> {
        let [outputs, inputs] = weight.dims();
        let lr = lr * self.0.lr_factor;
        let weight = if self.0.rescale {
            // A weight of zeros stays as it is.
            weight.clone() * (norm(weight).clamp_min(EPSILON).recip() * (outputs as f64).sqrt())
        } else {
            weight
        };
        let update = if outputs > inputs {
            self.orthogonalise(direction.transpose(), product).transpose()
        } else {
            self.orthogonalise(direction, product)
        };
        let tallness = (outputs as f64 / inputs as f64).max(1.0);
        weight * (1.0 - lr * self.0.weight_decay) - update * (lr * tallness.sqrt())
    }

    /// Brings the singular values of a matrix that is not tall near 1.
    fn orthogonalise(self, matrix: Tensor<2>, product: Product) -> Tensor<2> {
        let [linear, cubic, quintic] = QUINTIC;
        let start = matrix.clone() / (norm(matrix) + EPSILON);
        (0..self.0.iterations).fold(start, |x, _| {
            let gram = product(x.clone(), x.clone().transpose());
            let mixture = product(gram.clone(), gram.clone()) * quintic + gram * cubic;
            product(mixture, x.clone()) + x * linear
        })
    }
}

/// Frobenius's. Unlike `sum`, `sum_dim` gives the same bits on any number of threads.
fn norm(matrix: Tensor<2>) -> Tensor<2> {
    matrix.square().sum_dim(1).sum_dim(0).sqrt()
}

impl std::fmt::Display for Muon {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let FusedMuonConfig { momentum, iterations, weight_decay, .. } = self.0;
        write!(f, "Muon, momentum {momentum}, {iterations} iterations, weight decay {weight_decay}")
    }
}
