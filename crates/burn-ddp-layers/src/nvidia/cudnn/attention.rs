//! Attention as the graphs that cuDNN turns into fused kernels, which never store a score.
//!
//! cuDNN recognises these graphs by their structure. So the operations, their order and their types are those of
//! NVIDIA's frontend, also where fewer would give the same result.

use std::ffi::c_int;

use burn::tensor::DType;

use super::ffi::*;
use super::graph::{Graph, Strided, Tensor, data_type};
use crate::arguments::score_scale;

const QUERY_AXIS: usize = 2;
const KEY_AXIS: usize = 3;

/// The score of a key that a table hides. It is finite, so that a tile of such keys gives no NaN. It is a power of
/// two, so that it times the kernel's `log2(e)` is exact.
const HIDDEN: f32 = -((1u128 << 100) as f32);

/// One pass of an attention. Tensors are `[batch, heads, positions, width]`.
///
/// Its operands are the query, the key and the value, then the tables, then the dropout's seed and offset, and then:
/// - forward: the output, and each query's log-sum-exp in f32;
/// - backward: those two, the output's gradient, and the three inputs' gradients.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub(crate) dtype: DType,
    pub(crate) inputs: [Strided; 3],
    pub(crate) mask: Mask,
    /// The share of the weights that are dropped, in parts of 2^32.
    pub(crate) dropout: Option<u32>,
    pub(crate) backward: Option<Backward>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Backward {
    pub(crate) gradients: [Strided; 3],
    /// Whether equal inputs must give equal bits, for which cuDNN stores the scores' gradient. Otherwise it sums the
    /// query's gradient with atomics.
    pub(crate) is_deterministic: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Mask {
    /// How many positions before and after its own a query sees, unless it sees all. The queries are those of the last
    /// keys. cuDNN skips the keys outside this band.
    pub(crate) before: Option<usize>,
    pub(crate) after: Option<usize>,
    /// How many tables there are, each with an i32 for each key. The first has the end of the queries that see the
    /// key, and the second their start. Before Hopper, backward has no room for a table with an entry for each query.
    pub(crate) tables: usize,
}

/// The elements from one row of a table to the next, which keeps each row aligned.
pub(crate) fn table_pitch(keys: usize) -> usize {
    keys.next_multiple_of(8)
}

/// Without gaps, and with positions before heads in memory, as projections have them.
pub(crate) fn packed([batch, heads, positions, width]: [usize; 4]) -> Strided {
    Strided::row_major([batch, positions, heads, width]).permuted([0, 2, 1, 3])
}

impl Problem {
    pub(crate) fn output(&self) -> Strided {
        let [batch, heads, queries, _] = self.inputs[0].shape;
        packed([batch, heads, queries, self.inputs[2].shape[3]])
    }

    pub(crate) fn log_sums(&self) -> Strided {
        let [batch, heads, queries, _] = self.inputs[0].shape;
        Strided::row_major([batch, heads, queries, 1])
    }

    pub(super) fn graph(self) -> Graph {
        let mut builder = Builder::new(self);
        match self.backward {
            None => builder.forward(),
            Some(backward) => builder.backward(backward),
        }
        builder.graph
    }
}

/// A graph, with the operands that both passes have.
struct Builder {
    graph: Graph,
    problem: Problem,
    half: c_int,
    query: Tensor,
    /// Transposed.
    key: Tensor,
    /// Transposed in backward.
    value: Tensor,
    tables: Vec<Tensor>,
    /// The share of the weights that are kept, with the seed and the offset.
    dropout: Option<(f64, [Tensor; 2])>,
    output: Tensor,
    log_sums: Tensor,
    scale: Tensor,
}

impl Builder {
    fn new(problem: Problem) -> Self {
        let Problem { dtype, inputs: [query, key, value], .. } = problem;
        let [batch, _, keys, width] = key.shape;
        let pitch = table_pitch(keys);
        let table = Strided { shape: [batch, 1, 1, keys], strides: [pitch, pitch, pitch, 1] };
        let mut graph = Graph::default();
        Self {
            problem,
            half: data_type(dtype),
            query: graph.operand(query, dtype),
            key: graph.operand(key.transposed(), dtype),
            value: graph.operand(if problem.backward.is_some() { value.transposed() } else { value }, dtype),
            tables: (0..problem.mask.tables).map(|_| graph.operand(table, DType::I32)).collect(),
            dropout: problem.dropout.map(|dropped| {
                let stream = [(); 2].map(|()| graph.operand(Strided::row_major([1; 4]), DType::I64));
                (1.0 - f64::from(dropped) / 2f64.powi(32), stream)
            }),
            output: graph.operand(problem.output(), dtype),
            log_sums: graph.operand(problem.log_sums(), DType::F32),
            scale: graph.float(score_scale(width) as f32),
            graph,
        }
    }

    fn scores_shape(&self) -> [usize; 4] {
        let [batch, heads, queries, _] = self.query.layout.shape;
        [batch, heads, queries, self.problem.inputs[1].shape[2]]
    }

    /// Scaled, and under the tables.
    fn scores(&mut self) -> Tensor {
        let graph = &mut self.graph;
        let raw = graph.product(&self.query, &self.key, CUDNN_DATA_FLOAT);
        let mut scores = graph.map(CUDNN_POINTWISE_MUL, &[&raw, &self.scale]);
        for (table, comparison) in self.tables.iter().zip([CUDNN_POINTWISE_CMP_LT, CUDNN_POINTWISE_CMP_GE]) {
            let queries = graph.indices(&scores, QUERY_AXIS);
            scores = keep_where(graph, &scores, comparison, [&queries, table], HIDDEN);
        }
        scores
    }

    fn within_band(&mut self, mut scores: Tensor) -> Tensor {
        let [_, _, queries, keys] = self.scores_shape();
        let graph = &mut self.graph;
        if let Some(after) = self.problem.mask.after {
            let [mut last_seen, key] = [QUERY_AXIS, KEY_AXIS].map(|axis| graph.indices(&scores, axis));
            let to_position =
                (keys != queries).then_some([(CUDNN_POINTWISE_ADD, keys), (CUDNN_POINTWISE_SUB, queries)]);
            let further = (after > 0).then_some((CUDNN_POINTWISE_ADD, after));
            for (mode, term) in to_position.into_iter().flatten().chain(further) {
                let term = graph.integer(term);
                last_seen = graph.map_in(CUDNN_DATA_INT32, mode, &[&last_seen, &term]);
            }
            scores =
                keep_where(graph, &scores, CUDNN_POINTWISE_CMP_GE, [&last_seen, &key], f32::NEG_INFINITY);
        }
        if let Some(before) = self.problem.mask.before {
            let [query, key] = [QUERY_AXIS, KEY_AXIS].map(|axis| graph.indices(&scores, axis));
            let reach = graph.float((before + 1 + queries) as f32 - keys as f32);
            let first_blind = graph.map(CUDNN_POINTWISE_ADD, &[&key, &reach]);
            scores =
                keep_where(graph, &scores, CUDNN_POINTWISE_CMP_GT, [&first_blind, &query], f32::NEG_INFINITY);
        }
        scores
    }

    /// Which weights are kept, and what they are multiplied by.
    fn draw(&mut self) -> Option<[Tensor; 2]> {
        let shape = self.scores_shape();
        let (share, stream) = self.dropout.as_ref()?;
        Some([self.graph.bernoulli(shape, *share, stream), self.graph.float(share.recip() as f32)])
    }

    fn forward(&mut self) {
        let scores = self.scores();
        let scores = self.within_band(scores);
        let graph = &mut self.graph;
        let largest = graph.reduce_rows(CUDNN_REDUCE_TENSOR_MAX, &scores);
        let below = graph.map(CUDNN_POINTWISE_SUB, &[&scores, &largest]);
        let exponentials = graph.map(CUDNN_POINTWISE_EXP, &[&below]);
        let sums = graph.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, &exponentials);
        let logarithms = graph.map(CUDNN_POINTWISE_LOG, &[&sums]);
        graph.map_into(CUDNN_POINTWISE_ADD, &[&largest, &logarithms], &self.log_sums);

        let weights = graph.intermediate(scores.layout.shape, self.half);
        let undropped = match self.dropout {
            Some(_) => graph.intermediate(scores.layout.shape, CUDNN_DATA_FLOAT),
            None => weights.clone(),
        };
        graph.map_into(CUDNN_POINTWISE_DIV, &[&exponentials, &sums], &undropped);
        if let Some([kept, factor]) = self.draw() {
            let dropped = self.graph.map(CUDNN_POINTWISE_MUL, &[&undropped, &kept]);
            self.graph.map_into(CUDNN_POINTWISE_MUL, &[&dropped, &factor], &weights);
        }
        self.graph.product_into(&weights, &self.value, &self.output);
    }

    fn backward(&mut self, Backward { gradients, is_deterministic }: Backward) {
        let dtype = self.problem.dtype;
        let dy = self.graph.operand(self.problem.output(), dtype);
        let [of_query, of_key, of_value] = gradients.map(|layout| self.graph.operand(layout, dtype));
        let drawn = self.draw();
        let [kept, factor] = [0, 1].map(|index| drawn.as_ref().map(|drawn| &drawn[index]));

        // The mean of the weights' gradient in each row, under those weights.
        let graph = &mut self.graph;
        let terms = graph.map(CUDNN_POINTWISE_MUL, &[&dy, &self.output]);
        let sums = graph.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, &terms);
        let share = graph.float(self.dropout.as_ref().map_or(1.0, |(share, _)| *share as f32));
        let means = graph.scratch(sums.layout.shape);
        graph.map_into(CUDNN_POINTWISE_MUL, &[&sums, &share], &means);

        let scores = self.scores();
        let below = self.graph.map(CUDNN_POINTWISE_SUB, &[&scores, &self.log_sums]);
        let below = self.within_band(below);
        let graph = &mut self.graph;
        let weights = graph.map(CUDNN_POINTWISE_EXP, &[&below]);
        let dropped = times(graph, weights.clone(), [kept, factor]);
        sum_over_queries(graph, self.half, &dropped, &dy, &of_value);

        let of_dropped = graph.product(&dy, &self.value, CUDNN_DATA_FLOAT);
        let of_weights = times(graph, of_dropped, [kept]);
        let centered = graph.map(CUDNN_POINTWISE_SUB, &[&of_weights, &means]);
        let of_scores = times(graph, centered, [Some(&weights), factor, Some(&self.scale)]);
        sum_over_queries(graph, self.half, &of_scores, &self.query, &of_key);

        let key = graph.transpose(&self.key, self.half);
        if is_deterministic {
            graph.product_into(&of_scores, &key, &of_query);
        } else {
            let sums = graph.scratch(of_query.layout.shape);
            graph.product_into(&of_scores, &key, &sums);
            graph.map_into(CUDNN_POINTWISE_IDENTITY, &[&sums], &of_query);
        }
    }
}

/// `scores` where the comparison of the two `sides` holds, and elsewhere `instead`.
fn keep_where(
    graph: &mut Graph,
    scores: &Tensor,
    comparison: c_int,
    sides: [&Tensor; 2],
    instead: f32,
) -> Tensor {
    let holds = graph.map_in(CUDNN_DATA_BOOLEAN, comparison, &sides);
    let instead = graph.float(instead);
    graph.map(CUDNN_POINTWISE_BINARY_SELECT, &[scores, &instead, &holds])
}

fn times<const N: usize>(graph: &mut Graph, first: Tensor, factors: [Option<&Tensor>; N]) -> Tensor {
    factors
        .into_iter()
        .flatten()
        .fold(first, |product, factor| graph.map(CUDNN_POINTWISE_MUL, &[&product, factor]))
}

/// `gradient = scoresᵀ · rows`, summed over the query heads of each key head.
fn sum_over_queries(graph: &mut Graph, half: c_int, scores: &Tensor, rows: &Tensor, gradient: &Tensor) {
    let transposed = graph.transpose(scores, half);
    if gradient.layout.shape[1] == rows.layout.shape[1] {
        return graph.product_into(&transposed, rows, gradient);
    }
    let of_each_head = graph.product(&transposed, rows, half);
    graph.reduce_into(CUDNN_REDUCE_TENSOR_ADD, &of_each_head, gradient);
}
