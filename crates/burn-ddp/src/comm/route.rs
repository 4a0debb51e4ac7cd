//! How a bucket of gradients travels.

use burn::tensor::Tensor;
use burn_ddp_allreduce::{Pending, Reduce};

use super::mesh::Mesh;
use crate::params::{Bucket, Layout};

pub(super) trait Route: Send + Sync {
    /// Starts summing the ranks' `flat`.
    fn start(&self, mesh: &Mesh, layout: &Layout, bucket: &Bucket, flat: Tensor<1>) -> Pending<Tensor<1>>;

    fn most_in_flight(&self) -> usize;
}

/// Every rank gets the whole sum.
pub(super) struct AllReduce;

impl Route for AllReduce {
    fn start(&self, mesh: &Mesh, _: &Layout, _: &Bucket, flat: Tensor<1>) -> Pending<Tensor<1>> {
        mesh.all.all_reduce(flat, Reduce::Sum)
    }

    fn most_in_flight(&self) -> usize {
        usize::MAX
    }
}

/// Each rank gets the sum of its own segment, over the ranks that share out one copy.
pub(super) struct ReduceScatter;

impl Route for ReduceScatter {
    fn start(&self, mesh: &Mesh, layout: &Layout, bucket: &Bucket, flat: Tensor<1>) -> Pending<Tensor<1>> {
        mesh.shards.reduce_parts(flat, layout.cuts(&bucket.params))
    }

    /// A bucket shrinks to this rank's segment only once it has been waited for.
    fn most_in_flight(&self) -> usize {
        1
    }
}

/// The bucket stays on its rank, to be compressed later.
pub(super) struct Stay;

impl Route for Stay {
    fn start(&self, _: &Mesh, _: &Layout, _: &Bucket, flat: Tensor<1>) -> Pending<Tensor<1>> {
        Pending::ready(Ok(flat))
    }

    fn most_in_flight(&self) -> usize {
        usize::MAX
    }
}
