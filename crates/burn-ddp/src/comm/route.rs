//! How a bucket of gradients travels.

use burn::tensor::{Int, Tensor};
use burn_ddp_allreduce::{Group, Pending, Reduce};

use super::mesh::Mesh;
use crate::params::{Bucket, Layout};

/// A bucket as it travels.
pub(crate) enum Payload {
    Floats(Tensor<1>),
    /// For exact sums.
    Integers(Tensor<1, Int>),
}

impl Payload {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Floats(flat) => flat.dims()[0],
            Self::Integers(flat) => flat.dims()[0],
        }
    }

    pub(super) fn all_reduce(self, group: &Group) -> Pending<Self> {
        match self {
            Self::Floats(flat) => group.all_reduce(flat, Reduce::Sum).map(Self::Floats),
            Self::Integers(flat) => group.all_reduce(flat, Reduce::Sum).map(Self::Integers),
        }
    }

    fn reduce_parts(self, group: &Group, cuts: Vec<usize>) -> Pending<Self> {
        match self {
            Self::Floats(flat) => group.reduce_parts(flat, cuts).map(Self::Floats),
            Self::Integers(flat) => group.reduce_parts(flat, cuts).map(Self::Integers),
        }
    }
}

pub(super) trait Route: Send + Sync {
    /// Starts summing the ranks' `flat`.
    fn start(&self, mesh: &Mesh, layout: &Layout, bucket: &Bucket, flat: Payload) -> Pending<Payload>;

    fn most_in_flight(&self) -> usize;
}

/// Every rank gets the whole sum.
pub(super) struct AllReduce;

impl Route for AllReduce {
    fn start(&self, mesh: &Mesh, _: &Layout, _: &Bucket, flat: Payload) -> Pending<Payload> {
        flat.all_reduce(&mesh.all)
    }

    fn most_in_flight(&self) -> usize {
        usize::MAX
    }
}

/// Each rank gets the sum of its own segment, over the ranks that share out one copy.
pub(super) struct ReduceScatter;

impl Route for ReduceScatter {
    fn start(&self, mesh: &Mesh, layout: &Layout, bucket: &Bucket, flat: Payload) -> Pending<Payload> {
        flat.reduce_parts(&mesh.shards, layout.cuts(&bucket.params))
    }

    /// A bucket shrinks to this rank's segment only once it has been waited for.
    fn most_in_flight(&self) -> usize {
        1
    }
}

/// The bucket stays on its rank, to be compressed later.
pub(super) struct Stay;

impl Route for Stay {
    fn start(&self, _: &Mesh, _: &Layout, _: &Bucket, flat: Payload) -> Pending<Payload> {
        Pending::ready(Ok(flat))
    }

    fn most_in_flight(&self) -> usize {
        usize::MAX
    }
}
