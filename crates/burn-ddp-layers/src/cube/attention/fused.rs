//! Attention in half precision through cuDNN's fused kernels. They take the tensors' own strides.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{into_contiguous, start, view};
use burn_ddp_kernels::cube::team::unit_each;
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::{Extras, heads_first};
use crate::arguments::{Weighting, needs_equal_bits};
use crate::cube::layout::aligned;
use crate::mask::Spans;
use crate::nvidia::cudnn::attention::{Backward, Mask, Problem, packed, table_pitch};
use crate::nvidia::cudnn::{ALIGNMENT, Cudnn, Plan, Strided};
use crate::shapes::is_half;

/// In elements. Widths and strides must be multiples of it.
const VECTOR: usize = ALIGNMENT / 2;
/// Only Hopper's backward takes wider heads.
const WIDEST_HEAD: usize = 128;
/// Without a backward pass, fewer scores do not repay the half second that cuDNN compiles for each new shape. A model
/// that generates text has a new one for each token.
const FEWEST_SCORES_FOR_INFERENCE: usize = 1 << 22;
/// The uploaded integers start with this many zeros, which are the dropout's offset.
const HEADER: usize = ALIGNMENT / size_of::<i32>();
/// A log-sum-exp under which backward gives every key the weight 0.
const UNREACHABLE: f32 = 1.0e30;

/// An attention that cuDNN has kernels for.
#[derive(Clone, Copy)]
pub(super) struct Fused {
    library: &'static Cudnn,
    /// The forward pass, on inputs that lie as expected.
    problem: Problem,
    is_deterministic: bool,
    /// Whether a query sees no key.
    has_blind_queries: bool,
}

impl Fused {
    /// Plans for inputs that lie as `expected`, and for gradients that lie likewise.
    pub(super) fn new(
        library: &'static Cudnn,
        client: &Client,
        Weighting { spans, dropping }: &Weighting,
        dtype: DType,
        expected: [Strided; 3],
        has_backward: bool,
    ) -> Option<Self> {
        let [batch, heads, queries, _] = expected[0].shape;
        let mask = mask(spans);
        let has_band = mask.before.is_some() || mask.after.is_some();
        let is_suitable = is_half(dtype)
            && expected.iter().all(|input| input.shape[3].is_multiple_of(VECTOR) && input.shape[3] <= WIDEST_HEAD)
            && (has_backward || batch * heads * queries * spans.keys >= FEWEST_SCORES_FOR_INFERENCE)
            // NVIDIA's frontend refuses this, though a plan builds.
            && !(dropping.is_some() && has_band && queries != spans.keys)
            // The scores of a lone key have no gradient, and cuDNN's rounding would give them one.
            && queries.min(spans.keys) > 1
            && spans.before > 0;
        if !is_suitable {
            return None;
        }
        let dropout = dropping.as_ref().map(|dropping| dropping.threshold);
        let fused = Self {
            library,
            problem: Problem { dtype, inputs: expected, mask, dropout, backward: None },
            is_deterministic: needs_equal_bits(),
            has_blind_queries: mask.tables > 0 && spans.each().any(|seen| seen.is_empty()),
        };
        // Backward must drop the weights that forward has dropped, so either both passes are cuDNN's or neither is.
        if has_backward {
            library.plan_attention(client, fused.backward_problem(expected))?;
        }
        library.plan_attention(client, fused.problem).map(|_| fused)
    }

    fn backward_problem(self, gradients: [Strided; 3]) -> Problem {
        Problem {
            backward: Some(Backward { gradients, is_deterministic: self.is_deterministic }),
            ..self.problem
        }
    }

    pub(super) fn log_sums_shape(self) -> [usize; 4] {
        self.problem.log_sums().shape
    }

    /// The header, the mask's tables, and whether each query is blind. `None` if the kernels need none of them.
    pub(super) fn upload(self, spans: &Spans, device: &Device) -> Option<AnyTensor> {
        let Problem { mask, dropout, .. } = self.problem;
        if mask.tables == 0 && dropout.is_none() {
            return None;
        }
        let mut integers = vec![0; HEADER];
        let bounds: [fn(&Range<usize>) -> usize; 2] = [|queries| queries.end, |queries| queries.start];
        for bound in &bounds[..mask.tables] {
            for groups in spans.rows.iter() {
                let mut row = vec![0; table_pitch(spans.keys)];
                groups.iter().for_each(|group| row[group.keys.clone()].fill(bound(&group.queries) as i32));
                integers.extend(row);
            }
        }
        if self.has_blind_queries {
            integers.extend(spans.each().map(|seen| i32::from(seen.is_empty())));
        }
        let len = integers.len();
        let uploaded = Tensor::<1, Int>::from_data(TensorData::new(integers, [len]), (device, DType::I32));
        Some(AnyTensor::new(uploaded.into_dispatch()))
    }

    /// Where table number `index` starts among the uploaded integers.
    fn table_start(self, index: usize) -> usize {
        let [batch, _, keys, _] = self.problem.inputs[1].shape;
        HEADER + index * batch * table_pitch(keys)
    }

    /// A plan, and its first operands. Those are the inputs as they lie, or else packed copies.
    fn prepare(
        self,
        problem: Problem,
        inputs: [CubeTensor; 3],
        [integers, seed]: &Extras<CubeTensor>,
    ) -> (Arc<Plan>, Vec<CubeTensor>) {
        let with_plan = |inputs: [CubeTensor; 3]| {
            let problem = Problem { inputs: inputs.each_ref().map(layout), ..problem };
            Some((self.library.plan_attention(&inputs[0].client, problem)?, Vec::from(inputs)))
        };
        let inputs = inputs.map(|input| if is_readable(&input) { input } else { pack(input) });
        let found = with_plan(inputs.clone()).or_else(|| with_plan(inputs.map(pack)));
        let (plan, mut operands) = found.expect("there is a plan for the expected layout");
        if let Some(integers) = integers {
            let part = |range: Range<usize>| view(integers, range.start, &[range.len()], &[1]);
            operands.extend(
                (0..problem.mask.tables)
                    .map(|index| part(self.table_start(index)..self.table_start(index + 1))),
            );
            // The bits of the seed's two floats are cuDNN's one integer.
            operands.extend(seed.iter().flat_map(|seed| [aligned(seed.clone()), part(0..HEADER)]));
        }
        (plan, operands)
    }

    /// Writes `y`, which is packed, and `log_sums`.
    pub(super) fn attend(
        self,
        inputs: [CubeTensor; 3],
        extras: Extras<CubeTensor>,
        y: &CubeTensor,
        log_sums: &CubeTensor,
    ) {
        let (plan, operands) = self.prepare(self.problem, inputs, &extras);
        plan.run(&Vec::from_iter(operands.iter().chain([y, log_sums])), 2);
        let [Some(integers), _] = extras else { return };
        if self.has_blind_queries {
            let [batch, heads, queries, width] = self.problem.output().shape;
            let is_blind =
                view(&integers, self.table_start(self.problem.mask.tables), &[batch * queries], &[1]);
            let (count, dim) = unit_each(&y.client, batch * queries * heads);
            let [is_blind, rows, log_sums] = [&is_blind, y, log_sums].map(flat_arg);
            clear_blind::launch(
                &y.client,
                count,
                dim,
                is_blind,
                rows,
                log_sums,
                heads,
                queries,
                width,
                element(y.dtype),
            );
        }
    }

    /// `results` are what [`attend`](Self::attend) wrote.
    pub(super) fn differentiate(
        self,
        dy: CubeTensor,
        inputs: [CubeTensor; 3],
        extras: Extras<CubeTensor>,
        [y, log_sums]: [CubeTensor; 2],
        gradients: &[CubeTensor; 3],
    ) {
        let (plan, operands) =
            self.prepare(self.backward_problem(gradients.each_ref().map(layout)), inputs, &extras);
        let others = [pack(y), log_sums, pack(dy)];
        plan.run(&Vec::from_iter(operands.iter().chain(&others).chain(gradients)), gradients.len());
    }
}

/// cuDNN gives a query that sees no key the mean of some values. This makes its output zeros, and its gradients too.
#[cube(launch)]
fn clear_blind<F: Float>(
    is_blind: &[i32],
    y: &mut [F],
    log_sums: &mut [f32],
    heads: usize,
    queries: usize,
    width: usize,
    #[define(F)] _dtype: ElemType,
) {
    let token = ABSOLUTE_POS / heads;
    if token >= is_blind.len() {
        terminate!();
    }
    if is_blind[token] != 0 {
        log_sums[(token / queries * heads + ABSOLUTE_POS % heads) * queries + token % queries] = UNREACHABLE;
        for column in 0..width {
            y[ABSOLUTE_POS * width + column] = F::new(0.0f32);
        }
    }
}

fn mask(spans: &Spans) -> Mask {
    let last_position = spans.first_position + spans.queries - 1;
    Mask {
        before: (spans.before < last_position).then_some(spans.before),
        after: (spans.first_position + spans.after + 1 < spans.keys).then_some(spans.after),
        tables: match (spans.is_whole(), spans.after) {
            (true, _) => 0,
            // A causal mask already hides a key from the queries before its document.
            (false, 0) => 1,
            (false, _) => 2,
        },
    }
}

/// A dimension of size 1 can have any stride. It gets a packed tensor's, so that equal layouts share a plan.
pub(super) fn strided(shape: [usize; 4], strides: &[usize]) -> Strided {
    let usual = packed(shape).strides;
    Strided {
        shape,
        strides: std::array::from_fn(|axis| if shape[axis] == 1 { usual[axis] } else { strides[axis] }),
    }
}

fn layout(tensor: &CubeTensor) -> Strided {
    strided(tensor.meta.shape().dims(), tensor.meta.strides())
}

fn is_readable(tensor: &CubeTensor) -> bool {
    let [outer @ .., step] = layout(tensor).strides;
    step == 1
        && start(tensor).is_multiple_of(VECTOR)
        && outer.iter().all(|stride| *stride > 0 && stride.is_multiple_of(VECTOR))
}

fn pack(tensor: CubeTensor) -> CubeTensor {
    heads_first(aligned(into_contiguous(heads_first(tensor))))
}
