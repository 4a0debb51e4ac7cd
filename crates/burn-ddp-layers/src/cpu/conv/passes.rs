//! The three passes of any convolution. It chooses the kernel, and takes groups one at a time.

use burn::tensor::DType;
use burn_ddp_kernels::AnyTensor;
use half::bf16;

use super::Sizes;
use super::source::{Source, planes};
use crate::cpu::depthwise;
use crate::cpu::host::{Host, flat};
use crate::cpu::pairs::RowPairs;
use crate::cpu::simd::Isa;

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
        let (x, weight) = (Host::of(x), Host::of(weight));
        let Sizes { inputs, .. } = self.sizes;
        let [x, weight] = [(&x, self.areas()[0]), (&weight, self.sizes.taps())]
            .map(|(values, area)| self.halves(values, [inputs, 1, area]));
        let sizes = Sizes { inputs: self.terms(inputs), ..self.sizes };
        flat(super::forward::<bf16>(self.isa.paired().unwrap_or(self.isa), sizes, x, weight, bias.as_deref()))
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
        // The input's gradient sums over the output channels, and the weight's over the batch.
        let isa = self.isa.paired().unwrap_or(self.isa);
        let Sizes { batch, inputs, outputs, .. } = self.sizes;
        let [of_input, of_output] = self.areas();
        let dy = Host::of(dy);
        let of_x = weight.map(Host::of).map(|weight| {
            let sizes = Sizes { outputs: self.terms(outputs), ..self.sizes };
            let weight = self.halves(&weight, [outputs, 1, inputs * sizes.taps()]);
            let dy = self.halves(&dy, [outputs, 1, of_output]);
            flat(super::input_gradient::<bf16>(isa, sizes, dy, weight, Vec::new()))
        });
        let of_weight = x.map(Host::of).and_then(|x| {
            let sizes = Sizes { batch: self.terms(batch), ..self.sizes };
            let x = self.halves(&x, [batch, inputs, of_input]);
            let dy = self.halves(&dy, [batch, outputs, of_output]);
            super::backward::<bf16>(isa, sizes, dy, Some(x), None)[1].take().map(flat)
        });
        [of_x, of_weight, None]
    }

    /// Takes `values` as `[.., terms, run, area]`, and pairs their terms if the products use pairs.
    fn halves(self, values: &[bf16], [terms, run, area]: [usize; 3]) -> Source<'_> {
        let rows = planes(values, area);
        if self.isa.paired().is_some() {
            Source::Pairs(RowPairs { rows, terms, run })
        } else {
            Source::Halves(rows)
        }
    }

    /// How many terms are left after that.
    fn terms(self, terms: usize) -> usize {
        if self.isa.paired().is_some() { terms.div_ceil(2) } else { terms }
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
            let weight = Source::Floats(planes(weight, self.sizes.taps()));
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
            let weight =
                weight.map(|weight| Source::Floats(planes(weight, self.sizes.inputs * self.sizes.taps())));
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

/// Undoes [`Passes::part`].
fn join(parts: Vec<Vec<f32>>, rows: usize) -> Vec<f32> {
    let len = parts[0].len() / rows;
    Vec::from_iter((0..rows).flat_map(|row| parts.iter().map(move |part| &part[row * len..][..len]))).concat()
}
