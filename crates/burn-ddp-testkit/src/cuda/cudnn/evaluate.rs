//! Computes a graph on the host, one operation after another. Each result is rounded to its tensor's type.

use std::collections::HashMap;
use std::ffi::c_int;
use std::rc::Rc;

use super::descriptor::{Descriptor, Tensor};
use crate::cuda::quirks::Quirk;
use crate::cuda::values::Values;

/// Kinds of operation.
pub(super) const CONVOLUTION: c_int = 10;
pub(super) const WEIGHT_GRADIENT: c_int = 11;
pub(super) const INPUT_GRADIENT: c_int = 12;
pub(super) const POINTWISE: c_int = 13;
pub(super) const PRODUCT: c_int = 19;
const REDUCTION: c_int = 22;
const RESHAPE: c_int = 31;
const RANDOM: c_int = 33;
pub(super) const IDENTITY: usize = 21;

pub(super) struct Evaluation {
    /// By the tensors' ids.
    pub(super) addresses: HashMap<usize, usize>,
    /// In row-major order.
    pub(super) known: HashMap<usize, Rc<[f64]>>,
}

impl Evaluation {
    pub(super) fn run(&mut self, operation: &Descriptor) {
        let tensor = |name| operation.tensor(name);
        let (output, values) = match operation.kind {
            CONVOLUTION => self.convolution(operation, [704, 703, 705], 2, [702, 700, 701]),
            INPUT_GRADIENT => self.convolution(operation, [710, 709, 711], 0, [708, 706, 707]),
            WEIGHT_GRADIENT => self.convolution(operation, [716, 715, 717], 1, [714, 712, 713]),
            POINTWISE => (tensor(753), self.pointwise(operation)),
            PRODUCT => (tensor(1522), self.product([1520, 1521, 1522].map(tensor))),
            REDUCTION => {
                (tensor(1611), self.reduction(operation.part(1612).number(1600), [1610, 1611].map(tensor)))
            }
            RESHAPE => (tensor(2201), self.reshape([2200, 2201].map(tensor))),
            RANDOM => (tensor(2310), self.random(operation)),
            other => panic!("the double has no operation {other}"),
        };
        assert_eq!(
            values.len(),
            output.len(),
            "an operation of kind {} has a result of another shape",
            operation.kind
        );
        if !output.is_virtual {
            let memory = self.memory(output);
            let quirk = Quirk::of(output.of);
            for (at, (indices, value)) in output.indices().zip(&values).enumerate() {
                memory.set(output.place(indices), quirk.apply(at / output.shape[3], *value));
            }
        }
        self.known.insert(output.id, values.into_iter().map(|value| output.of.round(value)).collect());
    }

    fn memory(&self, tensor: Tensor) -> Values {
        assert!(!tensor.is_virtual, "a virtual tensor is read before it is computed");
        Values { address: self.addresses[&tensor.id], of: tensor.of }
    }

    fn read(&self, tensor: Tensor) -> Rc<[f64]> {
        self.known.get(&tensor.id).cloned().unwrap_or_else(|| {
            let memory = self.memory(tensor);
            tensor.indices().map(|indices| memory.get(tensor.place(indices))).collect()
        })
    }

    /// With its dimensions of size 1 repeated.
    fn broadcast(&self, tensor: Tensor, to: Tensor) -> Rc<[f64]> {
        let values = self.read(tensor);
        if tensor.shape == to.shape {
            return values;
        }
        assert!(
            (0..4).all(|axis| [1, to.shape[axis]].contains(&tensor.shape[axis])),
            "{tensor:?} does not fit {to:?}"
        );
        let own = |indices: [usize; 4]| std::array::from_fn(|axis| indices[axis].min(tensor.shape[axis] - 1));
        to.indices().map(|indices| values[tensor.position(own(indices))]).collect()
    }

    fn pointwise(&self, operation: &Descriptor) -> Vec<f64> {
        let settings = operation.part(750);
        let output = operation.tensor(753);
        let input = |name| self.broadcast(operation.tensor(name), output);
        let unary = |function: fn(f64) -> f64| input(751).iter().copied().map(function).collect();
        let binary = |function: fn(f64, f64) -> f64| {
            input(751).iter().zip(&*input(752)).map(|(x, b)| function(*x, *b)).collect()
        };
        match settings.number(0) {
            0 => binary(|x, b| x + b),
            1 => binary(|x, b| x * b),
            6 => binary(|x, b| x / b),
            9 => binary(|x, b| x - b),
            13 => unary(f64::exp),
            15 => unary(f64::ln),
            IDENTITY => unary(|x| x),
            302 => binary(|x, b| (x > b).into()),
            303 => binary(|x, b| (x >= b).into()),
            304 => binary(|x, b| (x < b).into()),
            501 => {
                let axis = settings.number(9);
                output.indices().map(|indices| indices[axis] as f64).collect()
            }
            601 => {
                let [x, instead, holds] = [751, 752, 758].map(input);
                (0..output.len()).map(|at| if holds[at] != 0.0 { x[at] } else { instead[at] }).collect()
            }
            other => panic!("the double has no pointwise mode {other}"),
        }
    }

    /// Each of `b`'s heads serves an equal run of `a`'s.
    fn product(&self, [a, b, output]: [Tensor; 3]) -> Vec<f64> {
        let [batch, heads, rows, depth] = a.shape;
        let columns = b.shape[3];
        assert!([b.shape[0], b.shape[2]] == [batch, depth] && output.shape == [batch, heads, rows, columns]);
        let [left, right] = [a, b].map(|factor| self.read(factor));
        let mut sums = vec![0.0; output.len()];
        for (row, (sums, left)) in sums.chunks_mut(columns).zip(left.chunks(depth)).enumerate() {
            let matrix = row / rows / (heads / b.shape[1]);
            for (left, right) in left.iter().zip(right[matrix * depth * columns..].chunks(columns)) {
                sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
            }
        }
        sums
    }

    /// Each element of the output takes an equal run of the input's along each dimension.
    fn reduction(&self, operator: usize, [input, output]: [Tensor; 2]) -> Vec<f64> {
        let (start, combine): (_, fn(f64, f64) -> f64) = match operator {
            0 => (0.0, |sum, value| sum + value),
            3 => (f64::NEG_INFINITY, f64::max),
            other => panic!("the double has no reduction {other}"),
        };
        let runs: [usize; 4] = std::array::from_fn(|axis| input.shape[axis] / output.shape[axis]);
        let mut results = vec![start; output.len()];
        for (indices, value) in input.indices().zip(&*self.read(input)) {
            let result =
                &mut results[output.position(std::array::from_fn(|axis| indices[axis] / runs[axis]))];
            *result = combine(*result, *value);
        }
        results
    }

    /// The output is a view of the input's memory.
    fn reshape(&self, [input, output]: [Tensor; 2]) -> Vec<f64> {
        let mut memory = vec![f64::NAN; 1 + input.place(input.shape.map(|len| len - 1))];
        input
            .indices()
            .zip(&*self.read(input))
            .for_each(|(indices, value)| memory[input.place(indices)] = *value);
        output.indices().map(|indices| memory[output.place(indices)]).collect()
    }

    /// Like cuDNN's, it depends only on the seed, the offset and the element. The numbers are not cuDNN's.
    fn random(&self, operation: &Descriptor) -> Vec<f64> {
        let settings = operation.part(2312);
        assert_eq!(settings.number(2300), 0, "the double has only Bernoulli's distribution");
        let probability = f64::from_bits(settings.bits(2305)[0]);
        let [seed, offset] = [2311, 2313].map(|name| self.memory(operation.tensor(name)).bits());
        let draw = |at: usize| {
            let mut hasher = std::hash::DefaultHasher::new();
            std::hash::Hash::hash(&(seed, offset, at), &mut hasher);
            f64::from((std::hash::Hasher::finish(&hasher) as f64) < probability * 2f64.powi(64))
        };
        (0..operation.tensor(2310).len()).map(draw).collect()
    }

    /// `names` are those of the input, the weight and the output, or of their gradients. It computes number `result`.
    fn convolution(
        &self,
        operation: &Descriptor,
        names: [c_int; 3],
        result: usize,
        [window, alpha, beta]: [c_int; 3],
    ) -> (Tensor, Vec<f64>) {
        let tensors @ [input, weight, output] = names.map(|name| operation.tensor(name));
        let window = operation.part(window);
        let [dilation, stride, after, before] = [102, 103, 104, 105].map(|name| window.sizes::<2>(name));
        // A cross-correlation in two dimensions, summed in f32, which overwrites its result.
        assert_eq!([100, 101, 106].map(|name| window.number(name)), [0, 1, 2]);
        assert_eq!([alpha, beta].map(|name| f32::from_bits(operation.number(name) as u32)), [1.0, 0.0]);
        let [filters, channels, kernel_height, kernel_width] = weight.shape;
        let [height, width] = [0, 1].map(|axis| {
            let reach = (weight.shape[2 + axis] - 1) * dilation[axis] + 1;
            (input.shape[2 + axis] + before[axis] + after[axis] - reach) / stride[axis] + 1
        });
        assert_eq!(output.shape, [input.shape[0], filters, height, width]);

        let source = |axis: usize, pixel: usize, tap: usize| {
            (pixel * stride[axis] + tap * dilation[axis])
                .checked_sub(before[axis])
                .filter(|at| *at < input.shape[2 + axis])
        };
        let [first, second] = [1, 2].map(|further| (result + further) % 3);
        let [left, right] = [first, second].map(|index| self.read(tensors[index]));
        let mut sums = vec![0.0; tensors[result].len()];
        for (to, [image, filter, down, across]) in output.indices().enumerate() {
            let first_channel = filter / (filters / (input.shape[1] / channels)) * channels;
            for [tap_down, tap_across] in
                (0..kernel_height * kernel_width).map(|tap| [tap / kernel_width, tap % kernel_width])
            {
                let Some((row, column)) = source(0, down, tap_down).zip(source(1, across, tap_across)) else {
                    continue;
                };
                for channel in 0..channels {
                    let from = input.position([image, first_channel + channel, row, column]);
                    let places = [from, weight.position([filter, channel, tap_down, tap_across]), to];
                    sums[places[result]] += left[places[first]] * right[places[second]];
                }
            }
        }
        (tensors[result], sums)
    }
}
