//! Convolution of `[batch, channels, height, width]`, with vectors across channels.
//!
//! No window is ever copied out: all three passes are [`product`](super::product)s that read padded
//! planes through tables. Only results are transposed, a cache-sized patch at a time.
//!
//! With vectors across channels, no lane is wasted on a 4×4 image, and one loop serves matrix products and all three
//! passes. Tensors stay NCHW, which Flex's other operations need for their speed.

mod correlation;
mod padding;
mod passes;
mod source;
mod weight_gradient;
mod window;
mod winograd;

use std::ops::Range;

use self::correlation::Correlation;
use self::padding::Trimmed;
pub(crate) use self::passes::Passes;
use self::source::Source;
use self::weight_gradient::weight_gradient;
pub(crate) use self::window::Extent;
use self::window::{Axis, Windows};
use super::buffer::Scratch;
use super::float::Float;
use super::matrix::{Mat, MatMut, even_size, ranges};
use super::product::{Ahead, Gathered, Onto, Panels};
use super::simd::Isa;
use super::threads::{self, Chore};

/// The terms that are summed in one go, so that their weights stay in cache.
const DEPTH: usize = 576;

/// The sizes of a convolution, of which none is zero.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) batch: usize,
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    /// Along the height, and along the width.
    pub(crate) extents: [Extent; 2],
}

impl Sizes {
    pub(super) fn taps(&self) -> usize {
        self.extents[0].kernel * self.extents[1].kernel
    }

    fn forward_windows(self, isa: Isa) -> Windows {
        Windows::new(self.batch, self.inputs, self.extents.map(Axis::forward), winograd::pays(isa, self), isa)
    }

    fn backward_windows(self, isa: Isa) -> Windows {
        Windows::new(
            self.batch,
            self.outputs,
            self.extents.map(Axis::backward),
            winograd::pays(isa, self),
            isa,
        )
    }
}

/// `weight` has a row for each pair of an output and an input channel.
fn forward<T: Float>(isa: Isa, sizes: Sizes, x: Source, weight: Source, bias: Option<&[f32]>) -> Vec<T> {
    let depth = sizes.inputs * sizes.taps();
    let pack = |_: &[usize], outputs: Range<usize>, panels: &mut Panels| {
        let mut scratch = Scratch::stale(0);
        let rows = outputs.start * sizes.inputs..outputs.end * sizes.inputs;
        let filters = weight.read(isa, (rows, 0..sizes.taps()), &mut scratch);
        panels.put(0, Mat::new(filters.values, [outputs.len(), depth], depth).transposed());
    };
    Correlation::new(isa, sizes, sizes.forward_windows(isa), sizes.outputs, pack, winograd::Kernel).run(
        x,
        bias.map_or(Onto::Zero, Onto::Bias),
        Vec::new(),
    )
}

/// The input's gradient if `weight` is given, and the weight's if `x` is. `weight` has a row for each output channel.
///
/// Each thread has a fixed share of the weight's gradient. Threads that finish early take patches of the input's
/// gradient.
fn backward<T: Float>(
    isa: Isa,
    sizes: Sizes,
    dy: Source,
    x: Option<Source>,
    weight: Option<Source>,
) -> [Option<Vec<T>>; 2] {
    let mut of_input = None;
    let mut run = |chores: Vec<Chore>| match weight {
        Some(weight) => of_input = Some(input_gradient(isa, sizes, dy, weight, chores)),
        None => threads::for_each(chores, |chore| chore()),
    };
    let of_weight = x.map(|x| weight_gradient(isa, sizes, x, dy, &mut run));
    if of_weight.is_none() {
        run(Vec::new());
    }
    [of_input, of_weight]
}

fn input_gradient<T: Float>(
    isa: Isa,
    sizes: Sizes,
    dy: Source,
    weight: Source,
    chores: Vec<Chore>,
) -> Vec<T> {
    let all = sizes.taps();
    let pack = |taps: &[usize], inputs: Range<usize>, panels: &mut Panels| {
        let mut scratch = Scratch::stale(0);
        let filters =
            weight.read(isa, (0..sizes.outputs, inputs.start * all..inputs.end * all), &mut scratch);
        for output in 0..sizes.outputs {
            let filter = Mat::new(filters.row(output), [inputs.len(), all], all).transposed();
            if taps.len() == all {
                panels.put(output * all, filter);
                continue;
            }
            for (row, tap) in taps.iter().enumerate() {
                panels.put(output * taps.len() + row, filter.block(*tap..tap + 1, 0..inputs.len()));
            }
        }
    };
    Correlation::new(isa, sizes, sizes.backward_windows(isa), sizes.inputs, pack, winograd::UpturnedKernel)
        .run(dy, Onto::Zero, chores)
}

/// Sets `result` to `onto` plus `left` times the rows of `right` from `first` on. `trimmed` is of tables that begin as
/// those of `left` do.
fn multiply(
    left: Gathered,
    trimmed: Option<&Trimmed>,
    right: &Panels,
    first: usize,
    onto: Onto,
    mut result: MatMut,
    ahead: &mut Ahead,
) {
    let [rows, cols] = result.shape();
    let depth = left.steps.len();
    // A phase that no tap reaches still has to be written.
    for steps in ranges(depth, even_size(depth, DEPTH, 1)).chain((depth == 0).then_some(0..0)) {
        let done = steps.start;
        // SAFETY: the parts come in order, and each writes all of the result.
        let onto = unsafe { onto.at_step(done) };
        let result = result.block(0..rows, 0..cols);
        match trimmed {
            Some(trimmed) if right.are_full() => {
                trimmed.multiply(left.values, steps, (right, first), onto, result, ahead)
            }
            _ => right.multiply(
                Gathered { steps: &left.steps[steps], ..left },
                first + done,
                onto,
                result,
                ahead,
            ),
        }
    }
}
