//! One run of a case: it draws the operands, and collects the results. Every device and dtype gets the same values.

use burn::module::{ModuleMapper, Param};
use burn::tensor::{DType, Device, Gradients, Int, Tensor, TensorData};
use burn_ddp_kernels::AnyTensor;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::compare::Computed;
use crate::node::{Input, Node};

type Gradient = Box<dyn Fn(&Gradients) -> Option<AnyTensor>>;

pub(super) struct Case {
    rng: ChaCha8Rng,
    pub(super) device: Device,
    pub(super) dtype: DType,
    leaves: Vec<Gradient>,
    pub(super) results: Vec<Computed>,
    /// The weights that cuDNN's dropout has kept. Only the run on the GPU can find them out.
    pub(super) kept: Option<TensorData>,
}

impl Case {
    pub(super) fn new(device: &Device, dtype: DType) -> Self {
        let rng = ChaCha8Rng::seed_from_u64(0);
        Self {
            rng,
            device: device.clone().autodiff(),
            dtype,
            leaves: Vec::new(),
            results: Vec::new(),
            kept: None,
        }
    }

    /// A run of the same case in f32 on the CPU.
    pub(super) fn reference(&self) -> Self {
        Self { kept: self.kept.clone(), ..Self::new(&Device::flex(), DType::F32) }
    }

    /// From -2 to 2, times `scale`. They have few enough bits to be exact in half precision, if that is a power of two.
    pub(super) fn values<const D: usize>(&mut self, shape: [usize; D], scale: f32) -> Tensor<D> {
        let draw = |_| f32::from(self.rng.random::<i8>()) / 64.0 * scale;
        let data = TensorData::new((0..shape.iter().product::<usize>()).map(draw).collect(), shape);
        Tensor::from_data(data, (&self.device, self.dtype))
    }

    /// The same, with a gradient that is compared.
    pub(super) fn leaf<const D: usize>(&mut self, shape: [usize; D], scale: f32) -> Tensor<D> {
        let leaf = self.values(shape, scale).require_grad();
        let own = leaf.clone();
        self.leaves.push(Box::new(move |gradients| own.grad(gradients).map(Into::into)));
        leaf
    }

    /// With its channels last in memory, as a convolution leaves it.
    pub(super) fn image(&mut self, [batch, channels, height, width]: [usize; 4]) -> Tensor<4> {
        self.leaf([batch, height, width, channels], 1.0).permute([0, 3, 1, 2])
    }

    /// With its positions before its heads in memory, as a projection leaves it.
    pub(super) fn heads(&mut self, [batch, heads, positions, width]: [usize; 4], scale: f32) -> Tensor<4> {
        self.leaf([batch, positions, heads, width], scale).swap_dims(1, 2)
    }

    /// One in `every` is below `end`, and the others are -1.
    pub(super) fn indices(&mut self, len: usize, end: usize, every: usize) -> Tensor<1, Int> {
        let draw =
            |at: usize| if at.is_multiple_of(every) { self.rng.random_range(0..end as i32) } else { -1 };
        Tensor::from_data(TensorData::new((0..len).map(draw).collect(), [len]), &self.device)
    }

    pub(super) fn compare(&mut self, name: &str, tensor: impl Into<AnyTensor>) {
        let tensor = tensor.into();
        let shape = tensor.shape().to_vec();
        let values = tensor.into_data().unwrap_or_else(|error| panic!("{error}")).iter().collect();
        self.results.push(Computed {
            name: format!("{name} of {shape:?}"),
            width: shape[shape.len() - 1],
            values,
        });
    }

    /// Compares the output, and each leaf's gradient under a random one for the output.
    pub(super) fn finish<const D: usize>(&mut self, output: Tensor<D>) {
        let dy = self.values(output.dims(), 1.0);
        self.finish_with(output, dy);
    }

    pub(super) fn finish_with<const D: usize>(&mut self, output: Tensor<D>, dy: Tensor<D>) {
        self.compare("the output", output.clone());
        // A weighted sum would do the same, but Burn would first tune its kernel for each shape.
        let unused = Tensor::<1>::zeros([1], &self.device);
        let node = Node::new([Some(Input::new(output))]);
        let dy = AnyTensor::from(dy);
        let gradients = node.finish_as::<1>(unused.into(), [false], |_, pass| pass.give(0, dy)).backward();
        for (index, gradient) in std::mem::take(&mut self.leaves).iter().enumerate() {
            if let Some(gradient) = gradient(&gradients) {
                self.compare(&format!("gradient {index}"), gradient);
            }
        }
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
