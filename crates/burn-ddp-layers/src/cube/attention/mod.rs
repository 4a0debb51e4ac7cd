//! Attention on a GPU: cuDNN's fused kernels where they serve, and otherwise ours, in blocks.

mod block;
mod fused;
mod heads;
mod in_blocks;
mod softmax;

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Shape};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, permuted, row_major, view};

use self::fused::{Fused, strided};
use self::softmax::Softmax;
use super::Gpu;
use super::layout::allocate_like;
use super::operation::{like, operation};
use crate::arguments::Weighting;
use crate::nvidia::cudnn::attention::packed;

/// The mask's integers, and the dropout's seed.
type Extras<T> = [Option<T>; 2];

/// The query, the key and the value, or their gradients. If they are joined, only the first is there.
pub(crate) type Inputs<T> = [Option<T>; 3];

/// How an attention's inputs and output lie.
#[derive(Clone, Copy)]
pub(crate) enum Arrangement {
    /// Each is `[batch, heads, positions, width]`.
    Apart,
    /// The inputs lie side by side in one tensor of `[batch, positions, columns]`, and the output has that form too.
    Joined { heads: usize, key_heads: usize, width: usize },
}

impl Arrangement {
    /// The shapes of the query, the key and the value.
    fn shapes(self, inputs: &Inputs<AnyTensor>) -> [[usize; 4]; 3] {
        let shape = |index: usize| inputs[index].as_ref().expect("the arrangement has this input").shape();
        match self {
            Self::Apart => [0, 1, 2].map(|index| shape(index).dims()),
            Self::Joined { heads, key_heads, width } => {
                let [batch, positions, _] = shape(0).dims();
                [heads, key_heads, key_heads].map(|heads| [batch, heads, positions, width])
            }
        }
    }

    /// The query, the key and the value, each with its heads first.
    fn split(self, inputs: Inputs<CubeTensor>) -> [CubeTensor; 3] {
        let Self::Joined { heads, key_heads, width } = self else {
            return inputs.map(|input| input.expect("there are three inputs"));
        };
        let joined = inputs[0].as_ref().expect("there is a first input");
        [(0, heads), (heads, key_heads), (heads + key_heads, key_heads)]
            .map(|(first, count)| some_heads(joined, first, count, width))
    }

    /// The output or its gradient, with its heads first.
    fn by_heads(self, output: CubeTensor) -> CubeTensor {
        match self {
            Self::Apart => output,
            Self::Joined { heads, width, .. } => some_heads(&output, 0, heads, width),
        }
    }
}

/// One call of an attention, from its forward pass to its backward pass.
pub(crate) struct Attention {
    gpu: Gpu,
    weighting: Weighting,
    arrangement: Arrangement,
    shapes: [[usize; 4]; 3],
    fused: Option<Fused>,
    extras: Extras<AnyTensor>,
    /// The output and its log-sum-exps, which cuDNN's backward needs.
    results: [Option<AnyTensor>; 2],
}

impl Attention {
    /// None of the inputs may be empty.
    pub(crate) fn new(
        gpu: Gpu,
        weighting: Weighting,
        arrangement: Arrangement,
        inputs: &Inputs<AnyTensor>,
        has_backward: bool,
    ) -> Self {
        let first = inputs[0].as_ref().expect("there is a first input");
        let device = first.device();
        let DispatchDevice::Cube(cube) = device.as_dispatch() else {
            unreachable!("an engine was chosen for it")
        };
        let shapes = arrangement.shapes(inputs);
        // Burn's fusion layer hides the strides until the operation runs.
        let expected = shapes.map(|shape @ [_, _, positions, width]| match arrangement {
            Arrangement::Apart => packed(shape),
            Arrangement::Joined { .. } => {
                strided(shape, &[positions * first.shape()[2], width, first.shape()[2], 1])
            }
        });
        let fused = gpu.cudnn.and_then(|library| {
            Fused::new(library, &cube.client(), &weighting, first.dtype(), expected, has_backward)
        });
        let integers = match fused {
            Some(fused) => fused.upload(&weighting.spans, &device),
            None => Softmax::upload(&weighting.spans, &device),
        };
        let extras = [integers, weighting.dropping.as_ref().map(|dropping| dropping.seed.clone().into())];
        Self { gpu, weighting, arrangement, shapes, fused, extras, results: [None, None] }
    }

    pub(crate) fn is_fused(&self) -> bool {
        self.fused.is_some()
    }

    pub(crate) fn forward(&mut self, [first, key, value]: Inputs<AnyTensor>) -> AnyTensor {
        let Self { gpu, arrangement, fused, shapes: [[batch, heads, queries, _], _, [.., width]], .. } =
            *self;
        let first = first.expect("there is a first input");
        let shape = match arrangement {
            Arrangement::Apart => Shape::new([batch, heads, queries, width]),
            Arrangement::Joined { .. } => Shape::new([batch, queries, heads * width]),
        };
        let log_sums = fused.map(|fused| (Shape::new(fused.log_sums_shape()), DType::F32));
        let outputs = [Some((shape.clone(), first.dtype())), log_sums];
        let softmax = Softmax::prepare(&self.weighting);
        let run = move |[first]: [CubeTensor; 1], [key, value, extras @ ..]: [Option<CubeTensor>; 4]| {
            // A projection wants the positions before the heads.
            let stored = allocate_shaped(&first, &[batch, queries, heads, width], first.dtype);
            let y = heads_first(stored.clone());
            let inputs = arrangement.split([Some(first), key, value]);
            let log_sums = match fused {
                Some(fused) => {
                    let log_sums = allocate_shaped(&y, &fused.log_sums_shape(), DType::F32);
                    fused.attend(inputs, extras, &y, &log_sums);
                    Some(log_sums)
                }
                None => {
                    in_blocks::attend(gpu, &softmax(extras), inputs.each_ref(), &y);
                    None
                }
            };
            let y = match arrangement {
                Arrangement::Apart => y,
                Arrangement::Joined { .. } => view(&stored, 0, &shape, &row_major(&shape)),
            };
            [Some(y), log_sums]
        };
        let [integers, seed] = self.extras.clone();
        let [y, log_sums] = operation("attention", [first], [key, value, integers, seed], outputs, run);
        if fused.is_some() {
            self.results = [y.clone(), log_sums];
        }
        y.expect("it was promised")
    }

    pub(crate) fn backward(self, dy: AnyTensor, inputs: Inputs<AnyTensor>) -> Inputs<AnyTensor> {
        let Self {
            gpu,
            weighting,
            arrangement,
            shapes,
            fused,
            extras: [integers, seed],
            results: [y, log_sums],
        } = self;
        let outputs = inputs.each_ref().map(|input| input.as_ref().map(like));
        let softmax = Softmax::prepare(&weighting);
        let run =
            move |[dy]: [CubeTensor; 1],
                  [first, key, value, y, log_sums, extras @ ..]: [Option<CubeTensor>; 7]| {
                let (whole, gradients) = match (arrangement, &first) {
                    (Arrangement::Joined { .. }, Some(joined)) => {
                        let whole = allocate_like(joined);
                        (whole.clone(), [Some(whole), None, None])
                    }
                    _ => {
                        let stored =
                            shapes.map(|[batch, heads, positions, width]| [batch, positions, heads, width]);
                        let (whole, parts) =
                            heads::allocate_parts(&dy, stored.each_ref().map(|shape| &shape[..]), dy.dtype);
                        (whole, parts.map(|part| Some(heads_first(part))))
                    }
                };
                let places = arrangement.split(gradients.clone());
                let inputs = arrangement.split([first, key, value]);
                let dy = arrangement.by_heads(dy);
                match fused.zip(y.zip(log_sums)) {
                    Some((fused, (y, log_sums))) => {
                        fused.differentiate(dy, inputs, extras, [arrangement.by_heads(y), log_sums], &places);
                    }
                    None => in_blocks::differentiate(
                        gpu,
                        &softmax(extras),
                        &dy,
                        inputs.each_ref(),
                        places.each_ref(),
                        &whole,
                    ),
                }
                gradients
            };
        let [first, key, value] = inputs;
        operation("attention_backward", [dy], [first, key, value, y, log_sums, integers, seed], outputs, run)
    }
}

/// `[batch, positions, heads, width]` as `[batch, heads, positions, width]`, or the reverse.
fn heads_first(tensor: CubeTensor) -> CubeTensor {
    permuted(tensor, &[0, 2, 1, 3])
}

/// `count` heads of a tensor of `[batch, positions, columns]`, from head number `first` on.
fn some_heads(tensor: &CubeTensor, first: usize, count: usize, width: usize) -> CubeTensor {
    let [batch, positions, _] = tensor.meta.shape().dims();
    let strides = tensor.meta.strides();
    let strides = [strides[0], width * strides[2], strides[1], strides[2]];
    view(tensor, first * strides[1], &[batch, count, positions, width], &strides)
}
