//! What each family computes in its trial. Every device and dtype gets the same values.

use burn::module::{Module, ModuleMapper, Param};
use burn::nn::attention::MultiHeadAttentionConfig;
use burn::nn::conv::Conv2dConfig;
use burn::nn::{
    BatchNormConfig, DropoutConfig, EmbeddingConfig, GroupNormConfig, LayerNormConfig, LinearConfig,
    PaddingConfig2d, RmsNormConfig, RotaryEncodingConfig,
};
use burn::tensor::{DType, Device, Gradients, Int, Tensor, TensorData};
use burn_ddp_kernels::AnyTensor;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::Family;
use crate as layers;
use crate::AttentionMask;
use crate::dropout::with_fixed_dropout;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Size {
    /// Small sizes that are not multiples of a vector or a tile.
    Odd,
    /// As in a ResNet or a GPT.
    Typical,
}

/// Computes the sum of the layers' outputs, each weighted by a tensor, and the outputs themselves.
type Forward = Box<dyn Fn() -> (Tensor<1>, Vec<AnyTensor>)>;
type Gradient = Box<dyn Fn(&Gradients) -> Option<AnyTensor>>;

pub(super) struct Case {
    rng: ChaCha8Rng,
    device: Device,
    dtype: DType,
    parts: Vec<Forward>,
    leaves: Vec<Gradient>,
}

impl Case {
    pub(super) fn new(family: Family, size: Size, device: &Device, dtype: DType) -> Self {
        let rng = ChaCha8Rng::seed_from_u64(0);
        let device = device.clone().autodiff();
        let mut case = Self { rng, device, dtype, parts: Vec::new(), leaves: Vec::new() };
        let is_odd = size == Size::Odd;
        match family {
            Family::Convolution if is_odd => case.convolution([3, 5, 9, 7], 11, 2),
            Family::Convolution => case.convolution([32, 64, 32, 32], 64, 1),
            Family::Products if is_odd => case.linear([3, 7, 33], 19),
            Family::Products => case.linear([8, 256, 768], 3072),
            Family::Attention if is_odd => {
                case.attention([2, 6, 37, 24], [2, 2, 46, 24]);
                case.attention([1, 1, 301, 5], [1, 1, 301, 5]);
                case.self_attention([2, 9, 15], 3);
                case.masked_attention();
            }
            Family::Attention => case.attention([8, 12, 256, 64], [8, 12, 256, 64]),
            Family::Losses if is_odd => case.losses(45, 13, 29),
            Family::Losses => case.losses(2048, 256, 8192),
            Family::BatchNorm => case.batch_norm(if is_odd { [5, 7, 9, 3] } else { [64, 64, 32, 32] }),
            Family::Norms if is_odd => {
                case.norms([3, 5, 77]);
                case.group_norm([3, 6, 5, 7], 2);
            }
            Family::Norms => case.norms([16, 256, 768]),
            Family::Activations if is_odd => {
                case.activations([2, 3, 7, 10]);
                case.dropout([7, 1201]);
            }
            Family::Activations => case.activations([16, 12, 256, 64]),
        }
        case
    }

    /// A forward and a backward pass. It gives the outputs, and then the gradients.
    pub(super) fn run(&self) -> [Vec<AnyTensor>; 2] {
        let (sums, outputs): (Vec<_>, Vec<_>) = self.parts.iter().map(with_fixed_dropout).unzip();
        let gradients = sums.into_iter().reduce(Tensor::add).expect("a case has a part").backward();
        [outputs.concat(), self.leaves.iter().filter_map(|gradient| gradient(&gradients)).collect()]
    }

    /// The same by name, on the host.
    pub(super) fn results(&self) -> Vec<(String, Vec<f32>)> {
        let read = |(kind, tensors): (&'static str, Vec<AnyTensor>)| {
            tensors.into_iter().map(move |tensor| {
                let name = format!("{kind} of {:?}", tensor.shape().to_vec());
                (name, tensor.into_data().unwrap_or_else(|error| panic!("{error}")).iter().collect())
            })
        };
        ["an output", "a gradient"].into_iter().zip(self.run()).flat_map(read).collect()
    }

    fn convolution(&mut self, shape: [usize; 4], outputs: usize, stride: usize) {
        let config =
            Conv2dConfig::new([shape[1], outputs], [3, 3]).with_stride([stride; 2]).with_bias(stride > 1);
        let conv = config.with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1)).init(&self.device).map(self);
        let x = self.image(shape);
        let output = [shape[0], outputs, shape[2].div_ceil(stride), shape[3].div_ceil(stride)];
        self.add(output, move || (layers::conv2d(&conv, x()), Vec::new()));
    }

    fn linear(&mut self, shape: [usize; 3], outputs: usize) {
        let linear = LinearConfig::new(shape[2], outputs).init(&self.device).map(self);
        let x = self.leaf(shape, 1.0);
        self.add([shape[0], shape[1], outputs], move || (layers::linear(&linear, x.clone()), Vec::new()));
    }

    fn attention(&mut self, queries: [usize; 4], keys: [usize; 4]) {
        let [query, key, value] = [queries, keys, keys].map(|shape| self.leaf(shape, 1.0));
        self.add(queries, move || {
            (layers::causal_attention(query.clone(), key.clone(), value.clone()), Vec::new())
        });
    }

    fn masked_attention(&mut self) {
        let shape = [2, 2, 301, 5];
        let [query, key, value] = [shape, [2, 1, 301, 5], [2, 1, 301, 5]].map(|shape| self.leaf(shape, 1.0));
        let mask =
            AttentionMask::bidirectional().with_window(50).with_documents(vec![vec![140, 161], vec![7, 283]]);
        self.add(shape, move || {
            (layers::attention(query.clone(), key.clone(), value.clone(), &mask, 0.25), Vec::new())
        });
    }

    fn self_attention(&mut self, shape: [usize; 3], heads: usize) {
        let mut attention =
            MultiHeadAttentionConfig::new(shape[2], heads).with_dropout(0.0).init(&self.device);
        // Its gradient is zero but for rounding.
        attention.key.bias = None;
        let attention = attention.map(self);
        let x = self.leaf(shape, 1.0);
        self.add(shape, move || (layers::causal_self_attention(&attention, x.clone()), Vec::new()));
    }

    fn losses(&mut self, rows: usize, width: usize, words: usize) {
        let embedding = EmbeddingConfig::new(words, width).init(&self.device).map(self);
        let head = LinearConfig::new(width, words).init(&self.device).map(self);
        let [tokens, targets] = [0, -1].map(|least| {
            let values = Vec::from_iter((0..rows).map(|_| self.rng.random_range(least..words as i32)));
            Tensor::<1, Int>::from_data(TensorData::new(values, [rows]), &self.device)
        });
        self.add([1], move || {
            let x = layers::embedding(&embedding, tokens.clone().unsqueeze()).squeeze_dim(0);
            let weight = head.weight.val();
            let bias = head.bias.as_ref().map(Param::val);
            let joined = layers::linear_cross_entropy(x.clone(), weight, bias, targets.clone());
            // Half precision would lose the gradients of a mean.
            (
                (joined
                    + layers::cross_entropy_smoothed(x, targets.clone().clamp_max(width as i32 - 1), 0.25))
                    * rows as f64,
                Vec::new(),
            )
        });
    }

    fn batch_norm(&mut self, shape @ [batch, channels, height, width]: [usize; 4]) {
        let mut norm = BatchNormConfig::new(channels).init(&self.device);
        norm.gamma = self.map_float(norm.gamma);
        norm.beta = self.map_float(norm.beta);
        let x = self.image(shape);
        let skipped = self.image([batch, channels / 2, 2 * height - 1, 2 * width]);
        self.add(shape, move || {
            let y =
                layers::batch_norm_add_relu(&norm, x(), layers::identity_shortcut(skipped(), 2, channels));
            let [mean, variance] =
                [&norm.running_mean, &norm.running_var].map(|running| running.value_sync());
            let means = layers::global_average_pool(y.clone().without_autodiff());
            (y, vec![mean.into(), variance.into(), means.into()])
        });
    }

    fn norms(&mut self, shape: [usize; 3]) {
        let layer = LayerNormConfig::new(shape[2]).init(&self.device).map(self);
        let rms = RmsNormConfig::new(shape[2]).init(&self.device).map(self);
        let x = self.leaf(shape, 1.0);
        self.add(shape, move || (layers::rms_norm(&rms, layers::layer_norm(&layer, x.clone())), Vec::new()));
    }

    fn group_norm(&mut self, shape: [usize; 4], groups: usize) {
        let norm = GroupNormConfig::new(groups, shape[1]).init(&self.device).map(self);
        let x = self.image(shape);
        self.add(shape, move || (layers::group_norm(&norm, x()), Vec::new()));
    }

    fn dropout(&mut self, shape: [usize; 2]) {
        let dropout = DropoutConfig::new(0.25).init();
        let x = self.leaf(shape, 1.0);
        self.add(shape, move || (layers::dropout(&dropout, x.clone()), Vec::new()));
    }

    fn activations(&mut self, shape: [usize; 4]) {
        let rotary = RotaryEncodingConfig::new(shape[2], shape[3]).init(&self.device);
        let [gate, factor] = [(); 2].map(|()| self.leaf(shape, 1.0));
        self.add(shape, move || {
            let x = layers::silu_mul(gate.clone(), layers::gelu(factor.clone()));
            (
                layers::rotary_halves(&rotary, layers::rotary(&rotary, layers::gelu_approximate(x), 0), 0),
                Vec::new(),
            )
        });
    }

    /// `forward` gives an output of `shape`, and others that have no gradient.
    fn add<const D: usize>(
        &mut self,
        shape: [usize; D],
        forward: impl Fn() -> (Tensor<D>, Vec<AnyTensor>) + 'static,
    ) {
        let weights = self.values(shape, 1.0);
        self.parts.push(Box::new(move || {
            let (output, mut others) = forward();
            others.push(output.clone().into());
            ((output.clone() * weights.clone().cast(output.dtype())).sum().cast(DType::F32), others)
        }));
    }

    /// They have few enough bits to be exact in half precision, if `scale` is a power of two.
    fn values<const D: usize>(&mut self, shape: [usize; D], scale: f32) -> Tensor<D> {
        let draw = |_| f32::from(self.rng.random::<i8>()) / 64.0 * scale;
        let data = TensorData::new((0..shape.iter().product::<usize>()).map(draw).collect(), shape);
        Tensor::from_data(data, (&self.device, self.dtype))
    }

    fn leaf<const D: usize>(&mut self, shape: [usize; D], scale: f32) -> Tensor<D> {
        let leaf = self.values(shape, scale).require_grad();
        let own = leaf.clone();
        self.leaves.push(Box::new(move |gradients| own.grad(gradients).map(Into::into)));
        leaf
    }

    /// With its channels last in memory, as a convolution leaves it.
    fn image(&mut self, [batch, channels, height, width]: [usize; 4]) -> impl Fn() -> Tensor<4> + use<> {
        let stored = self.leaf([batch, height, width, channels], 1.0);
        move || stored.clone().permute([0, 3, 1, 2])
    }
}

/// Gives a module's parameters the case's values. Those of a matrix keep its outputs about as large as its inputs.
impl ModuleMapper for Case {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let shape: [usize; D] = param.lazy_shape().dims();
        let inputs = match shape[..] {
            [inputs, _] => inputs,
            [_, channels, height, width] => channels * height * width,
            _ => 1,
        };
        Param::initialized(param.id, self.leaf(shape, 1.0 / inputs.isqrt().next_power_of_two() as f32))
    }
}
