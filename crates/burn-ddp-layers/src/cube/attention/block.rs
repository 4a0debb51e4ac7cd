//! Cuts the queries into blocks, each with the keys that it needs.

use std::ops::Range;

use burn::tensor::DType;
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, view};

use crate::cube::Gpu;
use crate::cube::layout::transposed;
use crate::cube::product::Product;
use crate::mask::{Spans, within};

/// Blocks take the larger of two sizes if that gives no more scores than this.
const BLOCK_SCORES: usize = 1 << 26;
const BLOCK_QUERIES: [usize; 2] = [ALIGNED, 2 * ALIGNED];
/// A position that is a multiple of this lies at an address that every runtime can bind.
const ALIGNED: usize = 128;
/// Rows of scores are padded to whole vectors of this many elements.
const PADDING: usize = 8;

/// The same queries of all rows and heads.
pub(super) struct Block {
    pub(super) queries: Range<usize>,
    /// They include all that any of these queries sees, and at least one.
    pub(super) keys: Range<usize>,
    /// The query heads of each key head.
    pub(super) members: usize,
}

impl Block {
    /// All blocks, in reverse order, since under a causal mask the last block sees every key.
    pub(super) fn all(spans: &Spans, heads: usize, key_heads: usize) -> Vec<Self> {
        let most_scores = spans.rows.len() * heads * spans.keys * BLOCK_QUERIES[1];
        let size = BLOCK_QUERIES[usize::from(most_scores <= BLOCK_SCORES)];
        let block = |start: usize| {
            let queries = start..spans.queries.min(start + size);
            let seen = spans.rows.iter().flatten().filter_map(|group| {
                let own = within(queries.clone(), &group.queries);
                Some(spans.seen(group, own.clone())).filter(|seen| !own.is_empty() && !seen.is_empty())
            });
            let keys =
                seen.reduce(|all, seen| all.start.min(seen.start)..all.end.max(seen.end)).unwrap_or(0..1);
            Self { queries, keys: keys.start / ALIGNED * ALIGNED..keys.end, members: heads / key_heads }
        };
        (0..spans.queries).step_by(size).rev().map(block).collect()
    }

    /// This block's rows of a batch that has the query's layout.
    pub(super) fn own(&self, batch: &CubeTensor) -> CubeTensor {
        some_rows(batch, self.queries.start * self.members..self.queries.end * self.members)
    }

    /// The rows that this block sees, of a batch that has the key's layout.
    pub(super) fn seen(&self, batch: &CubeTensor) -> CubeTensor {
        some_rows(batch, self.keys.clone())
    }

    /// Its rows of `left` against those of `right` that it sees, with each row padded. They are f32, since
    /// half precision would round a score of 100 by up to a quarter, and so its weight by as much.
    pub(super) fn scores(&self, gpu: Gpu, left: &CubeTensor, right: &CubeTensor) -> CubeTensor {
        let rows = self.queries.len() * self.members;
        let shape = [left.meta.shape()[0], rows, self.keys.len().next_multiple_of(PADDING)];
        let scores = allocate_shaped(left, &shape, DType::F32);
        Product::of(&self.own(left), &transposed(&self.seen(right))).write(gpu, &self.unpadded(&scores));
        scores
    }

    pub(super) fn unpadded(&self, scores: &CubeTensor) -> CubeTensor {
        let [matrices, rows, _] = scores.meta.shape().dims();
        view(scores, 0, &[matrices, rows, self.keys.len()], scores.meta.strides())
    }
}

fn some_rows(batch: &CubeTensor, rows: Range<usize>) -> CubeTensor {
    let [matrices, _, width] = batch.meta.shape().dims();
    view(batch, rows.start * width, &[matrices, rows.len(), width], batch.meta.strides())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::AttentionMask;

    #[test]
    fn keys_that_no_query_of_a_block_sees_are_left_out() {
        let keys = |mask: AttentionMask| {
            Vec::from_iter(
                Block::all(&mask.spans(1, 1024, 1024), 1, 1).into_iter().rev().map(|block| block.keys),
            )
        };
        assert_eq!(keys(AttentionMask::causal().with_window(100)), [0..256, 128..512, 384..768, 640..1024]);
        let packed = AttentionMask::bidirectional().with_documents(vec![vec![300, 400]]);
        assert_eq!(keys(packed), [0..300, 0..700, 256..700, 0..1]);
    }
}
