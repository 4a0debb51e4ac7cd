//! The collectives that every transport implements, on flat buffers.

use std::ops::Range;

use burn::tensor::DType;

/// How the ranks' values are combined, element by element.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum. Integers wrap.
    Sum,
    /// The mean. It does not overflow in half precision or in integers, which round towards zero.
    Mean,
    /// The largest value, or NaN if any rank has one.
    Max,
}

/// Rank `r`'s part of a buffer is `cuts[r]..cuts[r + 1]`.
#[derive(Debug, Clone)]
pub(crate) enum Op {
    AllReduce(Reduce),
    /// Leaves this rank's part of the buffer reduced, and the rest undefined.
    ReduceScatter(Reduce, Vec<usize>),
    /// Takes this rank's part, and gives the whole buffer.
    AllGather(Vec<usize>),
    Broadcast(usize),
    /// Gives `to` the buffer of `from`, and leaves the others' undefined. It measures one link.
    Send {
        from: usize,
        to: usize,
    },
}

impl Op {
    /// Ranks agree on a call exactly when they agree on this text.
    pub(crate) fn describe(&self, shape: &[usize], dtype: DType) -> String {
        let dtype = dtype.name();
        match self {
            Self::AllReduce(reduce) => format!("all_reduce({reduce:?}, {dtype} {shape:?})"),
            Self::ReduceScatter(reduce, _) => format!("reduce_scatter({reduce:?}, {dtype} {shape:?})"),
            Self::AllGather(_) => format!("all_gather({dtype} {shape:?})"),
            Self::Broadcast(root) => format!("broadcast(from rank {root}, {dtype} {shape:?})"),
            Self::Send { from, to } => format!("send(from rank {from} to rank {to}, {dtype} {shape:?})"),
        }
    }

    pub(crate) fn output_len(&self, input_len: usize) -> usize {
        match self {
            Self::AllGather(cuts) => cuts[cuts.len() - 1],
            _ => input_len,
        }
    }

    /// The elements that `rank` receives in a bandwidth-optimal algorithm. It stands in for a
    /// count where a library moves the data.
    pub(crate) fn nominal_traffic(&self, len: usize, rank: usize, world_size: usize) -> usize {
        match self {
            Self::AllReduce(_) => 2 * len * (world_size - 1) / world_size,
            Self::ReduceScatter(_, cuts) => part(cuts, rank).len() * (world_size - 1),
            Self::AllGather(cuts) => len - part(cuts, rank).len(),
            Self::Broadcast(root) => len * usize::from(*root != rank),
            Self::Send { to, .. } => len * usize::from(*to == rank),
        }
    }
}

/// Cuts `len` elements into `parts` whose sizes differ by at most one.
pub fn even_cuts(len: usize, parts: usize) -> Vec<usize> {
    (0..=parts).map(|part| len * part / parts).collect()
}

pub(crate) fn part(cuts: &[usize], rank: usize) -> Range<usize> {
    cuts[rank]..cuts[rank + 1]
}
