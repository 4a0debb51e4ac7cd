//! How a bucket of gradients travels.

use std::ops::Range;

use burn::tensor::Tensor;
use burn_ddp_allreduce::{Group, Pending, Reduce};

use crate::params::{Bucket, Layout};

pub(super) trait Route: Send + Sync {
    /// Starts summing every rank's `flat`.
    fn start(&self, group: &Group, layout: &Layout, bucket: &Bucket, flat: Tensor<1>) -> Pending<Tensor<1>>;

    fn most_in_flight(&self) -> usize;

    /// This rank's share, for measuring, of `len` elements that it has kept.
    fn measured(&self, group: &Group, len: usize) -> Range<usize>;
}

/// Every rank gets the whole sum.
pub(super) struct AllReduce;

impl Route for AllReduce {
    fn start(&self, group: &Group, _: &Layout, _: &Bucket, flat: Tensor<1>) -> Pending<Tensor<1>> {
        group.all_reduce(flat, Reduce::Sum)
    }

    fn most_in_flight(&self) -> usize {
        usize::MAX
    }

    fn measured(&self, group: &Group, len: usize) -> Range<usize> {
        len * group.rank() / group.world_size()..len * (group.rank() + 1) / group.world_size()
    }
}

/// Each rank gets the sum of its own segment.
pub(super) struct ReduceScatter;

impl Route for ReduceScatter {
    fn start(&self, group: &Group, layout: &Layout, bucket: &Bucket, flat: Tensor<1>) -> Pending<Tensor<1>> {
        group.reduce_parts(flat, layout.cuts(&bucket.params))
    }

    /// A bucket shrinks to this rank's segment only once it has been waited for.
    fn most_in_flight(&self) -> usize {
        1
    }

    fn measured(&self, _: &Group, len: usize) -> Range<usize> {
        0..len
    }
}
