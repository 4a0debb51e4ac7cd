//! The network, optimizer and learning rates of Keller Jordan's `airbench94_muon`, which reaches 94% on CIFAR-10 in 8
//! epochs: <https://github.com/KellerJordan/cifar10-airbench>.

use anyhow::Result;
use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{Initializer, Param, ParamGroup};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::nn::conv::{Conv2d, Conv2dConfig};
use burn_ddp::nn::pool::MaxPool2dConfig;
use burn_ddp::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn_ddp::{FusedMuonConfig, FusedOptimizer, FusedSgdConfig, layers};
use smartcore::linalg::basic::arrays::Array;
use smartcore::linalg::basic::matrix::DenseMatrix;
use smartcore::linalg::traits::evd::EVDDecomposable;

/// The samples in a step.
pub const GLOBAL_BATCH: usize = 2000;
/// The samples in a micro-batch, except where a GPU takes its whole share at once.
///
/// A smaller one gives work to more ranks, but makes batch norm's running statistics noisy, which costs accuracy.
pub const MICRO_BATCH: usize = 250;
/// Muon's learning rate at the first step. It falls linearly to zero.
pub const MUON_LR: f64 = 0.24;
/// The share of the run in which the whitening layer's bias trains.
pub const WHITENING_SHARE: f64 = 3.0 / 8.0;

/// SGD's learning rates, for a loss that is summed over the batch. Ours is a mean, so they are multiplied by the batch.
const BIAS_LR: f64 = 0.053;
const HEAD_LR: f64 = 0.67;
/// What SGD's parameters lose for each sample, at the first step.
const DECAY: f64 = 2e-6;

const WIDTHS: [usize; 3] = [64, 256, 256];
/// The values in a patch of 2 × 2 pixels.
const PATCH: usize = 12;

/// A network for colour images of 32 × 32 pixels.
#[derive(Module, Debug)]
pub struct Airbench {
    whitening: Conv2d,
    blocks: Vec<Block>,
    head: Linear,
}

impl Airbench {
    /// Its first layer whitens the patches of `images`, and is then frozen.
    pub fn new(images: Tensor<4>, classes: usize, device: &Device) -> Result<Self> {
        let mut whitening = Conv2dConfig::new([3, 2 * PATCH], [2, 2]).init(device);
        whitening.weight = Param::from_tensor(whitening_filters(images, device)?).no_grad();
        let inputs = [2 * PATCH, WIDTHS[0], WIDTHS[1]];
        let blocks = inputs.into_iter().zip(WIDTHS).map(|(from, to)| Block::new(from, to, device)).collect();
        let of_deviation_1 = Initializer::Uniform { min: -3f64.sqrt(), max: 3f64.sqrt() };
        let head = LinearConfig::new(WIDTHS[2], classes).with_bias(false).with_initializer(of_deviation_1);
        Ok(Self { whitening, blocks, head: head.init(device) })
    }

    /// The logits of a batch of images, in f32.
    pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let x = layers::gelu(self.whitening.forward(images));
        let x = self.blocks.iter().fold(x, |x, block| block.forward(x));
        self.head.forward(max_pool(x, 3).flatten::<2>(1, 3)).cast(DType::F32) / WIDTHS[2] as f64
    }

    /// The mean loss, with label smoothing.
    pub fn loss(&self, images: Tensor<4>, labels: Tensor<1, Int>) -> Tensor<1> {
        layers::cross_entropy_smoothed(self.forward(images), labels, 0.2)
    }
}

#[derive(Module, Debug)]
struct Block {
    convs: [Conv2d; 2],
    norms: [BatchNorm; 2],
}

impl Block {
    fn new(from: usize, to: usize, device: &Device) -> Self {
        let norm = || {
            let mut norm = BatchNormConfig::new(to).with_momentum(0.4).with_epsilon(1e-12).init(device);
            norm.gamma = norm.gamma.clone().no_grad();
            norm
        };
        // The pooling would drop the first convolution's last row and column, so they are not computed.
        let paddings = [(from, PaddingConfig2d::Explicit(1, 1, 0, 0)), (to, PaddingConfig2d::Same)];
        Self {
            convs: paddings.map(|(from, padding)| partial_identity(from, to, padding, device)),
            norms: [norm(), norm()],
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let x = layers::gelu(self.norms[0].forward(max_pool(self.convs[0].forward(x), 2)));
        layers::gelu(self.norms[1].forward(self.convs[1].forward(x)))
    }
}

fn max_pool(x: Tensor<4>, side: usize) -> Tensor<4> {
    MaxPool2dConfig::new([side; 2]).init().forward(x)
}

/// A convolution whose first outputs start as copies of its inputs.
fn partial_identity(from: usize, to: usize, padding: PaddingConfig2d, device: &Device) -> Conv2d {
    let config = Conv2dConfig::new([from, to], [3, 3]).with_padding(padding).with_bias(false);
    let mut conv = config.init(device);
    // The weight stays lazy, so that it is drawn after the replica has seeded the device.
    conv.weight = conv.weight.clone().init_mapper(move |random| {
        let copies =
            Tensor::<2>::eye(from, &random.device()).reshape([from, from, 1, 1]).pad([(1, 1); 2], 0.0);
        random.slice_assign(s![..from], copies).detach().require_grad()
    });
    conv
}

/// The eigenvectors of the patches' covariance, each over the root of its eigenvalue, and then their negatives.
fn whitening_filters(images: Tensor<4>, device: &Device) -> Result<Tensor<4>> {
    const EPSILON: f64 = 5e-4;
    let pixels = Vec::from_iter(images.into_data().iter::<f32>().map(f64::from));
    let offsets: [usize; PATCH] = std::array::from_fn(|at| at / 4 * 32 * 32 + at / 2 % 2 * 32 + at % 2);
    let mut sums = [[0.0; PATCH]; PATCH];
    let mut patches = 0.0;
    for image in pixels.chunks(3 * 32 * 32) {
        for corner in (0..31).flat_map(|row| 32 * row..32 * row + 31) {
            let patch = offsets.map(|offset| image[corner + offset]);
            for (sums, factor) in sums.iter_mut().zip(patch) {
                sums.iter_mut().zip(patch).for_each(|(sum, value)| *sum += factor * value);
            }
            patches += 1.0;
        }
    }
    let covariance = sums.as_flattened().iter().map(|sum| sum / patches).collect();
    let eigen = DenseMatrix::<f64>::new(PATCH, PATCH, covariance, false)?.evd(true)?;
    let value =
        |at: usize| (eigen.V.get((at % PATCH, at / PATCH)) / (eigen.d[at / PATCH] + EPSILON).sqrt()) as f32;
    let filters = TensorData::new((0..PATCH * PATCH).map(value).collect(), [PATCH, 3, 2, 2]);
    let filters = Tensor::<4>::from_data(filters, device);
    Ok(Tensor::cat(vec![filters.clone(), -filters], 0))
}

/// The one parameter of the whitening layer that trains.
pub fn whitening_bias() -> ParamGroup {
    ParamGroup::from_predicate("whitening.bias")
}

fn filters() -> ParamGroup {
    ParamGroup::from_predicate("convs")
}

fn head() -> ParamGroup {
    ParamGroup::from_predicate("head")
}

/// Muon for the blocks' filters, and SGD for the biases and the head.
pub fn optimizer() -> Result<FusedOptimizer> {
    let sgd =
        FusedSgdConfig::new().with_momentum(0.85).with_nesterov(true).with_weight_decay(DECAY / BIAS_LR);
    let sgd = sgd.init()?.with_group_decay(head(), DECAY / HEAD_LR)?;
    Ok(FusedMuonConfig::new()
        .with_momentum(0.6)
        .with_iterations(3)
        .with_rescale(true)
        .init(filters(), sgd)?)
}

/// All learning rates of a step of `global_batch` samples, from Muon's.
pub fn learning_rates(muon_lr: f64, global_batch: usize) -> ModuleLearningRate {
    let left = muon_lr / MUON_LR;
    let left_of_whitening = (1.0 - (1.0 - left) / WHITENING_SHARE).max(0.0);
    let batch = global_batch as f64;
    ModuleLrScheduler::new(muon_lr)
        .with_group(ParamGroup::from_predicate("norms"), BIAS_LR * batch * left)
        .with_group(head(), HEAD_LR * batch * left)
        .with_group(whitening_bias(), BIAS_LR * batch * left_of_whitening)
        .step()
}

#[cfg(test)]
mod tests {
    use burn::tensor::Distribution;

    use super::*;

    #[test]
    fn the_first_layer_turns_correlated_patches_into_white_noise() {
        let device = Device::flex();
        let noise =
            |channels| Tensor::<4>::random([40, channels, 32, 32], Distribution::Normal(0.0, 1.0), &device);
        let images = noise(1) * 2.0 + noise(3);
        let mut net = Airbench::new(images.clone(), 10, &device).unwrap();
        net.whitening.bias = None;
        let white = net.whitening.forward(images).narrow(1, 0, PATCH).swap_dims(0, 1).flatten::<2>(1, 3);
        let covariance = white.clone().matmul(white.transpose()) / (40 * 31 * 31) as f32;
        assert!((covariance - Tensor::eye(PATCH, &device)).abs().max().into_scalar::<f32>() < 2e-3);
    }
}
