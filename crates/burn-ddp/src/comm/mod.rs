//! The groups that a replica talks over, and its collectives on tensors.

pub(crate) mod drift;
mod gatherer;
mod mixing;
pub(crate) mod start;

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use burn::tensor::kind::{Autodiff, Numeric};
pub(crate) use burn_ddp_allreduce::internal::Merge;
use burn_ddp_allreduce::{Group, GroupError, Pending, Reduce};
use burn_ddp_kernels::AnyTensor;

pub(crate) use self::gatherer::Gatherer;
pub(crate) use self::mixing::Mixer;
use crate::config::{DdpConfig, Sharding};
use crate::job::{Job, Served};
use crate::params::{Bucket, Catalog, Layout, Role};
use crate::strategy::Strategy;

/// The ranks as a grid: each row shares out the state, and each column holds copies of one shard.
#[derive(Clone)]
pub(crate) struct Mesh {
    pub(crate) all: Group,
    /// The ranks that share one copy of the model with this one. Without sharding nothing travels over it.
    pub(crate) shards: Group,
    /// The ranks that hold the same shard as this one. `None` if it has the only copy.
    pub(crate) copies: Option<Group>,
}

impl Mesh {
    /// Collective.
    fn new(strategy: &Strategy, group: &Group) -> Result<Self, GroupError> {
        let size = strategy.conditions.shard_size;
        let is_hybrid = strategy.config.sharding != Sharding::None && strategy.copies() > 1;
        let shards = if is_hybrid { group.split(group.rank() / size)? } else { group.clone() };
        let copies = match strategy.copies() {
            1 => None,
            _ if size == 1 => Some(group.clone()),
            _ => Some(group.split(group.rank() % size)?),
        };
        Ok(Self { all: group.clone(), shards, copies })
    }
}

#[derive(Clone)]
pub(crate) struct Comm {
    pub(crate) strategy: Arc<Strategy>,
    mesh: Mesh,
    /// The same groups, labelled with this replica's name. Their collectives are not checked to match, since each
    /// either follows from an exchange, or has its result used only after one.
    pub(crate) calls: Mesh,
    /// For exchanges among all ranks, under that label.
    job: Job,
    /// From 1, in the order that the group's replicas were built.
    pub(crate) replica: usize,
    layout: Arc<Layout>,
    /// Under parameter sharding.
    pub(crate) gatherer: Option<Gatherer>,
}

impl Comm {
    fn new(strategy: Arc<Strategy>, mesh: Mesh, replica: usize, layout: Arc<Layout>) -> Self {
        let catalog = &layout.catalog;
        let name = format!("replica {replica}");
        for buffer in catalog.with_role(Role::Buffer).map(|index| &catalog[index]) {
            let layer = buffer.path.rsplit_once('.').map_or("", |(layer, _)| layer);
            Job::of(&mesh.all).forward_collectives().names.insert(buffer.id, format!("`{layer}` of {name}"));
        }
        let gatherer = (strategy.config.sharding == Sharding::Parameters)
            .then(|| Gatherer::new(&mesh, replica, layout.clone(), &strategy.config));
        let label = |group: &Group| {
            if replica == 1 { group.vouched_for() } else { group.vouched_for().labelled(&name) }
        };
        let calls = Mesh {
            all: label(&mesh.all),
            shards: label(&mesh.shards),
            copies: mesh.copies.as_ref().map(label),
        };
        Self { strategy, job: Job::of(&calls.all), mesh, calls, replica, layout, gatherer }
    }

    /// For the same replica, after freezing or unfreezing.
    pub(crate) fn with_layout(&self, layout: Arc<Layout>) -> Self {
        Self::new(self.strategy.clone(), self.mesh.clone(), self.replica, layout)
    }

    pub(crate) fn config(&self) -> &DdpConfig {
        &self.strategy.config
    }

    pub(crate) fn group(&self) -> &Group {
        &self.mesh.all
    }

    pub(crate) fn job(&self) -> &Job {
        &self.job
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub(crate) fn catalog(&self) -> &Arc<Catalog> {
        &self.layout.catalog
    }

    pub(crate) fn rank(&self) -> usize {
        self.mesh.all.rank()
    }

    pub(crate) fn check(&self) -> Result<(), GroupError> {
        self.mesh.all.check()
    }

    pub(crate) fn abort(&self, reason: impl std::fmt::Display) -> GroupError {
        self.mesh.all.abort(reason)
    }

    /// This rank's copy, and how many there are.
    pub(crate) fn copy(&self) -> (usize, usize) {
        self.mesh.copies.as_ref().map_or((0, 1), |copies| (copies.rank(), copies.world_size()))
    }

    /// Whether the model holds a weight, and does not gather it.
    pub(crate) fn is_resident(&self, index: usize) -> bool {
        self.gatherer.is_none() || !self.layout.catalog[index].is_gathered()
    }

    /// Starts summing a bucket. Under sharding each rank gets the sum of its own segment, over the ranks of its copy.
    pub(crate) fn sum_bucket<K: Numeric + Autodiff + 'static>(
        &self,
        _: Served,
        bucket: &Bucket,
        flat: Tensor<1, K>,
    ) -> Pending<Tensor<1, K>> {
        if self.layout.is_divided() {
            self.calls.shards.reduce_parts(flat, self.layout.cuts(&bucket.params))
        } else {
            self.calls.all.all_reduce(flat, Reduce::Sum)
        }
    }

    pub(crate) fn sum_across_copies<K: Numeric + Autodiff + 'static>(
        &self,
        segment: Tensor<1, K>,
    ) -> Pending<Tensor<1, K>> {
        self.calls.copies.as_ref().expect("the model has several copies").all_reduce(segment, Reduce::Sum)
    }

    /// Starts joining the ranks' segments of `params`.
    pub(crate) fn gather(&self, params: &[usize], own: Tensor<1>) -> Pending<Tensor<1>> {
        self.calls.shards.gather_parts(own, self.layout.cuts(params))
    }

    /// The same for a bucket, which then comes apart into whole tensors.
    pub(crate) fn gather_whole(&self, bucket: &Bucket, own: Tensor<1>) -> Pending<Vec<(usize, AnyTensor)>> {
        let (params, layout) = (bucket.params.clone(), self.layout.clone());
        self.gather(&params, own)
            .map(move |flat| params.iter().copied().zip(layout.unpack(&params, flat)).collect())
    }

    /// The elements of this rank's segments that it measures for the gradient's norm. Each element is measured by only
    /// one copy, so all ranks get the same bits.
    pub(crate) fn norm_shares(&self, segments: &[Tensor<1>]) -> Vec<(Tensor<1>, Range<usize>)> {
        let (copy, copies) = self.copy();
        let share = |flat: &Tensor<1>| {
            let [len] = flat.dims();
            (flat.clone(), len * copy / copies..len * (copy + 1) / copies)
        };
        segments.iter().map(share).collect()
    }
}
