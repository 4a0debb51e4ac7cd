//! All that a replica says to the other ranks. Nothing else calls the group during a step.

mod buffers;
mod drift;
mod gatherer;
mod merge;
pub(crate) mod mixing;
mod prefetch;
mod route;
pub(crate) mod start;

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::{Group, GroupError, Pending};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::SquaredNorm;

pub(crate) use self::gatherer::Gatherer;
pub(crate) use self::merge::{Merge, Merging};
use self::route::{AllReduce, ReduceScatter, Route};
use crate::autodiff::tap::Nodes;
use crate::config::{DdpConfig, Sharding};
use crate::error::Result;
use crate::params::buffers::Snapshot;
use crate::params::walk::AnyModel;
use crate::params::{Bucket, Layout, bucket_cap};

#[derive(Clone)]
pub(crate) struct Comm {
    group: Group,
    layout: Arc<Layout>,
    route: &'static dyn Route,
    bf16_wire: bool,
    /// Under parameter sharding.
    gatherer: Option<Gatherer>,
}

impl Comm {
    pub(crate) fn new(config: &DdpConfig, group: &Group, layout: Arc<Layout>) -> Self {
        let window = bucket_cap(&layout.catalog, config.bucket_bytes);
        let gatherer = (config.sharding == Sharding::Parameters)
            .then(|| Gatherer::new(group, layout.clone(), config.precision, window));
        let route: &dyn Route = if layout.is_divided() { &ReduceScatter } else { &AllReduce };
        Self { group: group.clone(), layout, route, bf16_wire: config.bf16_wire, gatherer }
    }

    pub(crate) fn group(&self) -> &Group {
        &self.group
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub(crate) fn rank(&self) -> usize {
        self.group.rank()
    }

    pub(crate) fn check(&self) -> Result<(), GroupError> {
        self.group.check()
    }

    pub(crate) fn abort(&self, reason: impl std::fmt::Display) -> GroupError {
        self.group.abort(reason)
    }

    /// Runs `work`, as a span of the trace if there is one.
    pub(crate) fn traced<T>(&self, name: &str, work: impl FnOnce() -> T) -> T {
        self.group.traced(name, work)
    }

    /// Starts merging every rank's `value`.
    pub(crate) fn post<T: Merge>(&self, name: &str, value: &T) -> Result<Merging<T>, GroupError> {
        self.serve_pending_gathers()?;
        self.group.post(name, value).map(Merging)
    }
}

/// Buckets.
impl Comm {
    /// Starts reducing what `pack` makes, in the dtype that it is given.
    pub(crate) fn reduce_bucket(
        &self,
        bucket: &Bucket,
        pack: impl FnOnce(DType) -> Tensor<1>,
    ) -> Pending<Tensor<1>> {
        let wire = if self.bf16_wire && bucket.dtype == DType::F32 { DType::BF16 } else { bucket.dtype };
        self.traced("send bucket", || self.route.start(&self.group, &self.layout, bucket, pack(wire)))
    }

    pub(crate) fn most_in_flight(&self) -> usize {
        self.route.most_in_flight()
    }

    /// The part of a reduced bucket that this rank keeps.
    pub(crate) fn kept(&self, bucket: &Bucket) -> Range<usize> {
        self.layout.own_segment(&bucket.params)
    }

    /// The squared norm of the whole gradient. Each rank measures a share, so all get the same bits.
    pub(crate) fn norm_sq(&self, kept: &[Tensor<1>]) -> Result<f64, GroupError> {
        let share = |flat: &Tensor<1>| {
            let share = AnyTensor::section(flat, self.route.measured(&self.group, flat.dims()[0]));
            (SquaredNorm::of(share.into()), 1.0)
        };
        let own = SquaredNorm::total(kept.iter().map(share)).map_err(|error| self.abort(error))?;
        Merging(self.group.post("gradient norm", &own)?).wait()
    }

    /// Starts joining the ranks' segments of a bucket.
    pub(crate) fn gather_bucket(&self, bucket: &Bucket, own: Tensor<1>) -> Pending<Tensor<1>> {
        self.group.gather_parts(own, self.layout.cuts(&bucket.params))
    }
}

/// What runs inside the model's passes.
impl Comm {
    pub(crate) fn gatherer(&self) -> Option<&Gatherer> {
        self.gatherer.as_ref()
    }

    /// Whether the model holds a weight, and does not gather it.
    pub(crate) fn is_resident(&self, index: usize) -> bool {
        self.gatherer.is_none() || !self.layout.catalog[index].is_gathered()
    }

    /// Serves other ranks' gathers until all are at the next collective.
    pub(crate) fn serve_pending_gathers(&self) -> Result<(), GroupError> {
        self.gatherer.as_ref().map_or(Ok(()), Gatherer::serve_pending)
    }

    /// The nodes of the weights gathered since the last step.
    pub(crate) fn end_forward(&self) -> Nodes {
        self.gatherer.as_ref().map(Gatherer::end_forward).unwrap_or_default()
    }

    /// Runs the backward pass of a loss of this `weight`.
    pub(crate) fn during_backward<T>(&self, weight: f64, backward: impl FnOnce() -> T) -> T {
        mixing::with_loss_weight(&self.group, weight, || self.traced("backward", backward))
    }

    pub(crate) fn end_backward(&self) {
        self.gatherer.iter().for_each(Gatherer::end_backward);
    }

    pub(crate) fn end_step(&self) {
        self.gatherer.iter().for_each(Gatherer::end_step);
    }
}

/// Keeping replicas alike.
impl Comm {
    /// Rank 0's buffers.
    pub(crate) fn agree_on_buffers(&self, own: Snapshot) -> Result<Snapshot, GroupError> {
        self.serve_pending_gathers()?;
        buffers::of_rank_0(&self.group, own)
    }

    /// Compares the weights that every rank holds.
    pub(crate) fn check_drift(&self, model: &dyn AnyModel, step: u64) -> Result<()> {
        if self.group.world_size() == 1 {
            return Ok(());
        }
        let catalog = &self.layout.catalog;
        let resident: Vec<_> = catalog.weights().filter(|index| self.is_resident(*index)).collect();
        drift::check(&self.group, catalog, &model.values(), &resident, step)
    }
}
