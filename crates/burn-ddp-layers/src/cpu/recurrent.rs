//! The part of an LSTM or a GRU that goes step by step. Each thread takes some samples through all steps.
//!
//! Everything is `[steps, batch, ..]`, and a sample's gates lie side by side.

use std::ops::Range;

use super::buffer::{Scratch, Slot, Target, Unwritten};
use super::matrix::{Mat, MatMut};
use super::product::{Ahead, Gathered, Onto, Panels};
use super::simd::math::{sigmoid, tanh};
use super::simd::{Isa, Vector, copy, vectorized};
use super::threads;

/// The values that forward keeps of each unit at each step.
const KEPT: usize = 5;
/// The samples that are worth a thread, which reads all of the weight at each step.
const TASK_SAMPLES: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cell {
    /// Its gates are input, forget, output and cell.
    Lstm,
    /// Its gates are update, reset and new. The reset comes after the product.
    Gru,
}

impl Cell {
    #[inline(always)]
    pub(crate) fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }

    /// From the input's and the state's part of each gate: the new hidden and cell state, and what backward needs.
    #[inline(always)]
    fn advance<V: Vector>(self, x: [V; 4], h: [V; 4], [hidden, cell]: [V; 2]) -> ([V; 2], [V; KEPT]) {
        let [first, second] = [sigmoid(x[0] + h[0]).0, sigmoid(x[1] + h[1]).0];
        if self == Self::Gru {
            let [update, reset] = [first, second];
            let new = tanh(reset.mul_add(h[2], x[2])).0;
            return ([update.mul_add(hidden - new, new), cell], [update, reset, new, h[2], hidden]);
        }
        let [input, forget, output, new] = [first, second, sigmoid(x[2] + h[2]).0, tanh(x[3] + h[3]).0];
        let next = forget.mul_add(cell, input * new);
        ([output * tanh(next).0, next], [input, forget, output, new, cell])
    }

    /// The gradients of the input's parts, of the state's parts, and of the old state apart from those.
    #[inline(always)]
    fn retreat<V: Vector>(self, kept: [V; KEPT], [of_hidden, of_cell]: [V; 2]) -> ([V; 4], [V; 4], [V; 2]) {
        let [zero, one] = [V::zero(), V::splat(1.0)];
        if self == Self::Gru {
            let [update, reset, new, product, hidden] = kept;
            let of_new = of_hidden * (one - update) * (one - new * new);
            let of_update = of_hidden * (hidden - new) * update * (one - update);
            let of_reset = of_new * product * reset * (one - reset);
            let of_state = [of_update, of_reset, of_new * reset, zero];
            return ([of_update, of_reset, of_new, zero], of_state, [of_hidden * update, zero]);
        }
        let [input, forget, output, new, cell] = kept;
        let (squashed, slope) = tanh(forget.mul_add(cell, input * new));
        let of_cell = (of_hidden * output).mul_add(slope, of_cell);
        let of_gates = [
            of_cell * new * input * (one - input),
            of_cell * cell * forget * (one - forget),
            of_hidden * squashed * output * (one - output),
            of_cell * input * (one - new * new),
        ];
        (of_gates, of_gates, [zero, of_cell * forget])
    }
}

/// None of its sizes is zero.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Recurrence {
    pub(crate) cell: Cell,
    pub(crate) steps: usize,
    pub(crate) batch: usize,
    pub(crate) width: usize,
}

/// The gradients of what [`Recurrence::forward`] was given.
pub(crate) struct Slopes {
    pub(crate) of_inputs: Vec<f32>,
    /// Of the states' products with the weight. An LSTM has none, since they equal `of_inputs`.
    pub(crate) of_products: Option<Vec<f32>>,
    pub(crate) of_start: Vec<f32>,
}

impl Recurrence {
    /// Gives the *states*, and what backward needs. The states are the hidden one before the first step and after
    /// each, and then the last cell state.
    ///
    /// `inputs` are the input's parts of the gates, and `start` has the first hidden and cell state.
    pub(crate) fn forward(
        self,
        isa: Isa,
        [inputs, weight, start]: [&[f32]; 3],
        bias: Option<&[f32]>,
    ) -> [Vec<f32>; 2] {
        let Self { steps, batch, width, .. } = self;
        let wide = self.wide();
        let weight = Packed::new(isa, Mat::new(weight, [width, wide], wide));
        let mut states = Unwritten::new((steps + 2) * batch * width);
        let mut kept = Unwritten::new(steps * batch * KEPT * width);
        let tasks = self.shares(&mut states, steps + 2).zip(self.shares(&mut kept, steps));
        threads::for_each(tasks, |((samples, mut states), (_, mut kept))| {
            let mut state = [0, 1].map(|index| self.of_samples(start, width, index, &samples).to_vec());
            let mut products = Scratch::stale(samples.len() * wide);
            vectorized!(isa, copy(&state[0], states.row(0)));
            for step in 0..steps {
                weight.multiply(&state[0], bias.map_or(Onto::Zero, Onto::Bias), &mut products);
                let inputs = self.of_samples(inputs, wide, step, &samples);
                vectorized!(isa, advance(self, [inputs, &products], &mut state, kept.row(step)));
                vectorized!(isa, copy(&state[0], states.row(step + 1)));
            }
            vectorized!(isa, copy(&state[1], states.row(steps + 1)));
        });
        // SAFETY: each task has written every row of its samples.
        unsafe { [states.assume_written(), kept.assume_written()] }
    }

    pub(crate) fn backward(self, isa: Isa, [of_states, weight, kept]: [&[f32]; 3]) -> Slopes {
        let Self { steps, batch, width, .. } = self;
        let wide = self.wide();
        let weight = Packed::new(isa, Mat::new(weight, [width, wide], wide).transposed());
        let mut of_inputs = Unwritten::new(steps * batch * wide);
        let mut of_products = (self.cell == Cell::Gru).then(|| Unwritten::new(steps * batch * wide));
        let mut of_start = Unwritten::new(2 * batch * width);
        let mut products = of_products.iter_mut().flat_map(|all| self.shares(all, steps));
        let tasks = self.shares(&mut of_inputs, steps).zip(self.shares(&mut of_start, 2));
        let tasks = Vec::from_iter(tasks.map(|task| (task, products.next())));
        threads::for_each(tasks, |(((samples, mut of_inputs), (_, mut of_start)), mut of_products)| {
            let given = |row| self.of_samples(of_states, width, row, &samples);
            let mut of_state = [given(steps).to_vec(), given(steps + 1).to_vec()];
            let mut slopes = Scratch::stale(samples.len() * wide);
            for step in (0..steps).rev() {
                let read = [self.of_samples(kept, KEPT * width, step, &samples), given(step)];
                vectorized!(isa, retreat(self, read, &mut of_state, &mut slopes, of_inputs.row(step)));
                if let Some((_, of_products)) = &mut of_products {
                    vectorized!(isa, copy(&slopes, of_products.row(step)));
                }
                // SAFETY: the result is a vector's values.
                weight.multiply(&slopes, unsafe { Onto::result() }, &mut of_state[0]);
            }
            (0..2).for_each(|index| vectorized!(isa, copy(&of_state[index], of_start.row(index))));
        });
        drop(products);
        // SAFETY: each task has written every row of its samples.
        let written = |values: Unwritten| unsafe { values.assume_written() };
        Slopes {
            of_inputs: written(of_inputs),
            of_products: of_products.map(written),
            of_start: written(of_start),
        }
    }

    /// The width of all gates.
    #[inline(always)]
    pub(crate) fn wide(self) -> usize {
        self.cell.gates() * self.width
    }

    /// Each task's samples, and its part of `all`, which is `[rows, batch, ..]`.
    fn shares(self, all: &mut [Slot], rows: usize) -> impl Iterator<Item = (Range<usize>, MatMut<'_>)> {
        let len = all.len() / rows / self.batch;
        let samples = self.batch.div_ceil(threads::count()).max(TASK_SAMPLES);
        let blocks =
            MatMut::new(all, [rows, self.batch * len], self.batch * len).into_blocks([rows, samples * len]);
        blocks.map(move |(_, cols, block)| (cols.start / len..cols.end / len, block))
    }

    /// From `all`, which is `[rows, batch, len]`.
    fn of_samples<'a>(self, all: &'a [f32], len: usize, row: usize, samples: &Range<usize>) -> &'a [f32] {
        &all[(row * self.batch + samples.start) * len..][..samples.len() * len]
    }
}

/// A weight that is packed once, for the products of all steps.
struct Packed {
    panels: Panels,
    steps: Vec<usize>,
}

impl Packed {
    fn new(isa: Isa, weight: Mat) -> Self {
        let mut panels = Panels::new(isa, [weight.rows, weight.cols]);
        panels.put(0, weight);
        Self { panels, steps: (0..weight.rows).collect() }
    }

    fn multiply(&self, left: &[f32], onto: Onto, result: &mut [f32]) {
        let [depth, cols] = self.panels.shape();
        let rows = Vec::from_iter((0..left.len()).step_by(depth));
        let left = Gathered { values: left, rows: &rows, steps: &self.steps };
        self.panels.multiply(
            left,
            0,
            onto,
            MatMut::new(result, [rows.len(), cols], cols),
            &mut Ahead::default(),
        );
    }
}

/// The units from `at` on of each of the first `count` parts of a sample, which have `width` units.
#[inline(always)]
fn read_parts<V: Vector, const N: usize>(sample: &[f32], count: usize, width: usize, at: usize) -> [V; N] {
    let mut parts = [V::zero(); N];
    for (index, part) in parts.iter_mut().enumerate() {
        if index < count {
            *part = V::read(&sample[index * width + at..(index + 1) * width]);
        }
    }
    parts
}

#[inline(always)]
fn write_parts<V: Vector>(parts: &[V], sample: &mut [impl Target], width: usize, at: usize) {
    for (index, part) in parts.iter().enumerate() {
        part.write(&mut sample[index * width + at..(index + 1) * width]);
    }
}

#[inline(always)]
fn advance<V: Vector>(
    sizes: Recurrence,
    [inputs, products]: [&[f32]; 2],
    [hidden, cell]: &mut [Vec<f32>; 2],
    kept: &mut [Slot],
) {
    let (width, wide, gates) = (sizes.width, sizes.wide(), sizes.cell.gates());
    for (sample, (hidden, cell)) in hidden.chunks_mut(width).zip(cell.chunks_mut(width)).enumerate() {
        for at in V::starts(width) {
            let (state, keep) = sizes.cell.advance(
                read_parts(&inputs[sample * wide..], gates, width, at),
                read_parts(&products[sample * wide..], gates, width, at),
                [V::read(&hidden[at..]), V::read(&cell[at..])],
            );
            state[0].write(&mut hidden[at..]);
            state[1].write(&mut cell[at..]);
            write_parts(&keep, &mut kept[sample * KEPT * width..], width, at);
        }
    }
}

/// Leaves in `of_hidden` the gradient of the state before the step, apart from what `of_products` will add.
#[inline(always)]
fn retreat<V: Vector>(
    sizes: Recurrence,
    [kept, given]: [&[f32]; 2],
    [of_hidden, of_cell]: &mut [Vec<f32>; 2],
    of_products: &mut [f32],
    of_inputs: &mut [Slot],
) {
    let (width, wide, gates) = (sizes.width, sizes.wide(), sizes.cell.gates());
    for (sample, (of_hidden, of_cell)) in
        of_hidden.chunks_mut(width).zip(of_cell.chunks_mut(width)).enumerate()
    {
        let given = &given[sample * width..][..width];
        for at in V::starts(width) {
            let (inputs, products, state) = sizes.cell.retreat(
                read_parts(&kept[sample * KEPT * width..], KEPT, width, at),
                [V::read(&of_hidden[at..]), V::read(&of_cell[at..])],
            );
            (state[0] + V::read(&given[at..])).write(&mut of_hidden[at..]);
            state[1].write(&mut of_cell[at..]);
            write_parts(&inputs[..gates], &mut of_inputs[sample * wide..], width, at);
            write_parts(&products[..gates], &mut of_products[sample * wide..], width, at);
        }
    }
}
