//! The three passes of any convolution. It chooses the kernel, and takes groups one at a time.

use burn::tensor::DType;
use burn_ddp_kernels::AnyTensor;
use half::bf16;

use super::Sizes;
use super::source::{Source, planes};
use crate::cpu::host::{Host, flat};
use crate::cpu::pairs::RowPairs;
use crate::cpu::simd::Isa;
use crate::cpu::{depthwise, pairs};

#[derive(Clone, Copy)]
pub(crate) struct Passes {
    pub(crate) isa: Isa,
    /// With the channels of all groups.
    pub(crate) sizes: Sizes,
    pub(crate) groups: usize,
}

impl Passes {
    /// The result is flat.
    pub(crate) fn forward(self, x: AnyTensor, weight: AnyTensor, bias: Option<AnyTensor>) -> AnyTensor {
        let bias = bias.map(Host::new);
        if !self.reads_bf16(&x) {
            return flat(self.forward_f32(&Host::new(x), &Host::new(weight), bias.as_deref()));
        }
        let x = Host::of(x);
        let Some(isa) = self.isa.paired() else {
            let x = Source::Halves(planes(&x, self.areas()[0]));
            return flat(super::forward::<bf16>(
                self.isa,
                self.sizes,
                x,
                &Host::new(weight),
                bias.as_deref(),
            ));
        };
        let Sizes { inputs, .. } = self.sizes;
        let x = in_pairs(&x, [inputs, 1, self.areas()[0]]);
        let weight = pairs::across(isa, weight, inputs, self.sizes.taps());
        let sizes = Sizes { inputs: inputs.div_ceil(2), ..self.sizes };
        flat(super::forward::<bf16>(isa, sizes, x, &weight, bias.as_deref()))
    }

    /// The input's gradient if `weight` is given, and the weight's if `x` is. The bias's comes if it is free.
    pub(crate) fn backward(
        self,
        dy: AnyTensor,
        x: Option<AnyTensor>,
        weight: Option<AnyTensor>,
    ) -> [Option<AnyTensor>; 3] {
        if !self.reads_bf16(&dy) {
            let [x, weight] = [x, weight].map(|tensor| tensor.map(Host::new));
            let gradients = self.backward_f32(&Host::new(dy), x.as_deref(), weight.as_deref());
            return gradients.map(|gradient| gradient.map(flat));
        }
        let [of_input, of_output] = self.areas();
        let (dy, x) = (Host::of(dy), x.map(Host::of));
        let Some(isa) = self.isa.paired() else {
            let dy = Source::Halves(planes(&dy, of_output));
            let x = x.as_deref().map(|x| Source::Halves(planes(x, of_input)));
            let [of_x, of_weight] =
                super::backward::<bf16>(self.isa, self.sizes, dy, x, weight.map(Host::new).as_deref());
            return [of_x.map(flat), of_weight.map(flat), None];
        };
        // The input's gradient sums over the output channels, and the weight's over the batch.
        let Sizes { batch, inputs, outputs, .. } = self.sizes;
        let of_x = weight.map(|weight| {
            let weight = pairs::across(isa, weight, outputs, inputs * self.sizes.taps());
            let sizes = Sizes { outputs: outputs.div_ceil(2), ..self.sizes };
            let dy = in_pairs(&dy, [outputs, 1, of_output]);
            flat(super::input_gradient::<bf16>(isa, sizes, dy, &weight, Vec::new()))
        });
        let of_weight = x.and_then(|x| {
            let sizes = Sizes { batch: batch.div_ceil(2), ..self.sizes };
            let x = in_pairs(&x, [batch, inputs, of_input]);
            let dy = in_pairs(&dy, [batch, outputs, of_output]);
            super::backward::<bf16>(isa, sizes, dy, Some(x), None)[1].take().map(flat)
        });
        [of_x, of_weight, None]
    }

    /// Other tensors are widened whole.
    fn reads_bf16(self, tensor: &AnyTensor) -> bool {
        tensor.dtype() == DType::BF16 && self.groups == 1
    }

    /// Those of an input and an output plane.
    fn areas(self) -> [usize; 2] {
        let [down, across] = self.sizes.extents;
        [down.input * across.input, down.output * across.output]
    }

    fn forward_f32(self, x: &[f32], weight: &[f32], bias: Option<&[f32]>) -> Vec<f32> {
        if self.is_depthwise() {
            return depthwise::forward(self.isa, self.sizes, x, weight, bias);
        }
        if self.groups == 1 {
            let x = Source::Floats(planes(x, self.areas()[0]));
            return super::forward(self.isa, self.sizes, x, weight, bias);
        }
        let batch = self.sizes.batch;
        let results = (0..self.groups).map(|group| {
            let bias = bias.map(|bias| self.part(bias, 1, group));
            let [x, weight] = [self.part(x, batch, group), self.part(weight, 1, group)];
            self.of_one_group().forward_f32(&x, &weight, bias.as_deref())
        });
        join(results.collect(), batch)
    }

    fn backward_f32(self, dy: &[f32], x: Option<&[f32]>, weight: Option<&[f32]>) -> [Option<Vec<f32>>; 3] {
        if self.is_depthwise() {
            return depthwise::backward(self.isa, self.sizes, dy, x, weight);
        }
        if self.groups == 1 {
            let [of_input, of_output] = self.areas();
            let x = x.map(|x| Source::Floats(planes(x, of_input)));
            let dy = Source::Floats(planes(dy, of_output));
            let [of_x, of_weight] = super::backward(self.isa, self.sizes, dy, x, weight);
            return [of_x, of_weight, None];
        }
        let batch = self.sizes.batch;
        let results = (0..self.groups).map(|group| {
            let x = x.map(|x| self.part(x, batch, group));
            let weight = weight.map(|weight| self.part(weight, 1, group));
            let [of_x, of_weight, _] = self.of_one_group().backward_f32(
                &self.part(dy, batch, group),
                x.as_deref(),
                weight.as_deref(),
            );
            (of_x, of_weight)
        });
        let (of_x, of_weight): (Vec<_>, Vec<_>) = results.unzip();
        let join = |parts: Vec<Option<_>>, rows| Some(join(parts.into_iter().collect::<Option<_>>()?, rows));
        [join(of_x, batch), join(of_weight, 1), None]
    }

    fn is_depthwise(self) -> bool {
        self.groups > 1 && [self.sizes.inputs, self.sizes.outputs] == [self.groups; 2]
    }

    fn of_one_group(self) -> Self {
        let [inputs, outputs] = [self.sizes.inputs, self.sizes.outputs].map(|all| all / self.groups);
        Self { sizes: Sizes { inputs, outputs, ..self.sizes }, groups: 1, ..self }
    }

    /// A group's share of each of the `rows` of `values`.
    fn part(self, values: &[f32], rows: usize, group: usize) -> Vec<f32> {
        let shares = values.chunks(values.len() / rows / self.groups);
        Vec::from_iter(shares.skip(group).step_by(self.groups)).concat()
    }
}

/// Takes `values` as `[.., terms, run, area]`.
fn in_pairs(values: &[bf16], [terms, run, area]: [usize; 3]) -> Source<'_> {
    Source::Pairs(RowPairs { rows: planes(values, area), terms, run })
}

/// Undoes [`Passes::part`].
fn join(parts: Vec<Vec<f32>>, rows: usize) -> Vec<f32> {
    let len = parts[0].len() / rows;
    Vec::from_iter((0..rows).flat_map(|row| parts.iter().map(move |part| &part[row * len..][..len]))).concat()
}
