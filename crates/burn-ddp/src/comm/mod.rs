//! All that a replica says to the other ranks. Nothing else calls the group during a step.

mod buffers;
pub(crate) mod drift;
mod gatherer;
mod merge;
mod mesh;
mod mixing;
mod norm;
mod power_sgd;
mod prefetch;
mod route;
mod shards;
pub(crate) mod start;
mod wholes;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::dead_end;
pub(crate) use burn_ddp_allreduce::internal::Merge;
use burn_ddp_allreduce::{Group, GroupError, Pending, Reduce};
use burn_ddp_kernels::verdict::{Contribution, Policy, Verdict};
use burn_ddp_launch::internal::lock;

pub(crate) use self::gatherer::Gatherer;
pub(crate) use self::merge::Merging;
pub(crate) use self::mesh::Mesh;
pub(crate) use self::mixing::Mixer;
pub(crate) use self::route::Payload;
use self::route::{AllReduce, ReduceScatter, Route, Stay};
pub(crate) use self::wholes::Wholes;
use crate::autodiff::tap::Nodes;
use crate::config::{DdpConfig, Sharding};
use crate::error::{DdpError, Result};
use crate::job::agree;
use crate::job::{Board, Job, Mixed, RunningPass, Served};
use crate::params::buffers::Snapshot;
use crate::params::walk::AnyModel;
use crate::params::{Bucket, Layout, Role, gather_window};

#[derive(Clone)]
pub(crate) struct Comm {
    mesh: Mesh,
    /// The same groups, labelled with this replica's name.
    calls: Mesh,
    /// For exchanges among all ranks, under that label.
    job: Job,
    /// From 1, in the order that the group's replicas were built.
    replica: usize,
    board: Arc<Mutex<Board>>,
    layout: Arc<Layout>,
    route: &'static dyn Route,
    bf16_wire: bool,
    has_exact_sums: bool,
    /// Whether PowerSGD sums the copies, after the step's last round.
    compresses: bool,
    /// Under parameter sharding.
    gatherer: Option<Gatherer>,
}

impl Comm {
    pub(crate) fn new(config: &DdpConfig, mesh: Mesh, layout: Arc<Layout>) -> Self {
        let replica = Job::of(&mesh.all).number_replica();
        Self::of_replica(config, mesh, replica, layout)
    }

    /// For the same replica, after freezing or unfreezing.
    pub(crate) fn with_layout(&self, config: &DdpConfig, layout: Arc<Layout>) -> Self {
        Self::of_replica(config, self.mesh.clone(), self.replica, layout)
    }

    fn of_replica(config: &DdpConfig, mesh: Mesh, replica: usize, layout: Arc<Layout>) -> Self {
        let catalog = &layout.catalog;
        let name = format!("replica {replica}");
        let board = Board::of(&mesh.all);
        for buffer in catalog.with_role(Role::Buffer).map(|index| &catalog[index]) {
            let layer = buffer.path.rsplit_once('.').map_or("", |(layer, _)| layer);
            lock(&board).names.insert(buffer.id, format!("`{layer}` of {name}"));
        }
        let window = gather_window(catalog, config.bucket_bytes);
        let gatherer = (config.sharding == Sharding::Parameters)
            .then(|| Gatherer::new(&mesh, replica, layout.clone(), config.precision, window));
        let compresses = config.power_sgd.is_some() && mesh.copies.is_some();
        let route: &dyn Route = match (layout.is_divided(), compresses) {
            (true, _) => &ReduceScatter,
            (false, true) => &Stay,
            (false, false) => &AllReduce,
        };
        // These collectives need no check that ranks agree on them. Each either follows from an exchange, or has its
        // result used only after one.
        let calls =
            mesh.map(
                |group| if replica == 1 { group.vouched_for() } else { group.vouched_for().labelled(&name) },
            );
        let bf16_wire = config.bf16_wire && (layout.is_divided() || !compresses);
        Self {
            job: Job::of(&calls.all),
            mesh,
            calls,
            replica,
            board,
            layout,
            route,
            bf16_wire,
            has_exact_sums: config.exact_sums,
            compresses,
            gatherer,
        }
    }

    pub(crate) fn replica(&self) -> usize {
        self.replica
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

    pub(crate) fn rank(&self) -> usize {
        self.mesh.all.rank()
    }

    pub(crate) fn check(&self) -> Result<(), GroupError> {
        self.mesh.all.check()
    }

    pub(crate) fn abort(&self, reason: impl std::fmt::Display) -> GroupError {
        self.mesh.all.abort(reason)
    }

    /// The fault that another rank is known to have met. It may not have come here yet, and an abort would blame
    /// this rank. So this makes a call that only a fault can end.
    pub(crate) fn await_fault(&self, symptom: &str) -> GroupError {
        self.job.meet("wait for a fault").err().unwrap_or_else(|| self.abort(symptom))
    }

    /// Runs `work`, as a span of the trace if there is one.
    pub(crate) fn traced<T>(&self, name: &str, work: impl FnOnce() -> T) -> T {
        self.mesh.all.traced(name, work)
    }

    /// Starts merging every rank's `value`.
    pub(crate) fn post<T: Merge>(&self, name: &str, value: &T) -> Result<Merging<T>, GroupError> {
        self.job.post(name, value).map(Merging::Posted)
    }

    /// Fails on every rank if it does on any.
    pub(crate) fn agree_on_success(&self, name: &str, own: Result<(), String>) -> Result<()> {
        agree::on_success(&self.calls.all, name, own, DdpError::Step)
    }

    /// Whether `own` is true on any rank.
    pub(crate) fn any(&self, name: &str, own: bool) -> Result<bool, GroupError> {
        self.post(name, &own)?.wait()
    }
}

/// Buckets.
impl Comm {
    /// Starts reducing what `pack` makes. It is given the dtype for floats.
    pub(crate) fn reduce_bucket(
        &self,
        _: Served,
        bucket: &Bucket,
        pack: impl FnOnce(DType) -> Payload,
    ) -> Pending<Payload> {
        self.traced("send bucket", || {
            self.route.start(&self.calls, &self.layout, bucket, pack(self.wire(bucket)))
        })
    }

    fn wire(&self, bucket: &Bucket) -> DType {
        if self.bf16_wire && bucket.dtype == DType::F32 { DType::BF16 } else { bucket.dtype }
    }

    /// Whether other ranks own the same elements.
    pub(crate) fn has_copies(&self) -> bool {
        self.mesh.copies.is_some()
    }

    pub(crate) fn compresses(&self) -> bool {
        self.compresses
    }

    /// This rank's copy, and how many there are.
    pub(crate) fn copy(&self) -> (usize, usize) {
        self.mesh.copies.as_ref().map_or((0, 1), |copies| (copies.rank(), copies.world_size()))
    }

    /// Under hybrid sharding, starts summing the segment that `take` gives with its copies.
    pub(crate) fn reduce_copies(
        &self,
        bucket: &Bucket,
        take: impl FnOnce(DType) -> Option<Payload>,
    ) -> Option<Pending<Payload>> {
        let copies = self.calls.copies.as_ref().filter(|_| self.layout.is_divided() && !self.compresses)?;
        Some(take(self.wire(bucket))?.all_reduce(copies))
    }

    /// The tensor bytes that this rank has received from its copies' ranks.
    pub(crate) fn bytes_across_copies(&self) -> u64 {
        self.mesh.copies.as_ref().map_or(0, |copies| copies.counters().bytes)
    }

    pub(crate) fn most_in_flight(&self) -> usize {
        self.route.most_in_flight()
    }

    /// The part of a reduced bucket that this rank keeps.
    pub(crate) fn kept(&self, bucket: &Bucket) -> Range<usize> {
        self.layout.own_segment(&bucket.params)
    }

    /// The verdict on all ranks' contributions. The host waits for it only where it computes.
    pub(crate) fn reach_verdict(&self, own: Contribution, policy: Policy) -> Result<Verdict, GroupError> {
        let own = own.into_tensor(self.rank(), self.mesh.all.world_size(), &self.layout.catalog.device);
        Ok(Verdict::reach(self.calls.all.all_reduce(own, Reduce::Sum).wait()?, policy))
    }

    /// `verdict`, made void on the device unless all of every rank's collectives so far were sound. Collective.
    pub(crate) fn seal(&self, verdict: Verdict) -> Result<Verdict, GroupError> {
        Ok(match self.calls.all.seal()? {
            Some(seal) => verdict.under(seal),
            None => verdict,
        })
    }

    /// Starts joining the ranks' segments of a bucket.
    pub(crate) fn gather_bucket(&self, bucket: &Bucket, own: Tensor<1>) -> Pending<Tensor<1>> {
        self.calls.shards.gather_parts(own, self.layout.cuts(&bucket.params))
    }

    /// The whole bucket that `root` has.
    pub(crate) fn broadcast_bucket(&self, flat: Tensor<1>, root: usize) -> Result<Tensor<1>, GroupError> {
        self.calls.all.broadcast(flat, root).wait()
    }

    /// The first copy of this rank's segment.
    pub(crate) fn first_copy(&self, own: Tensor<1>) -> Result<Tensor<1>, GroupError> {
        match &self.calls.copies {
            Some(copies) => copies.broadcast(own, 0).wait(),
            None => Ok(own),
        }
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
    pub(crate) fn serve_gathers(&self) -> Result<Served, GroupError> {
        self.job.serve_gathers()
    }

    /// The nodes of the weights gathered since the last step.
    pub(crate) fn end_forward(&self) -> Nodes {
        self.gatherer.as_ref().map(Gatherer::end_forward).unwrap_or_default()
    }

    /// What the forward passes since the last call did with other ranks, if anything.
    pub(crate) fn take_mixed(&self) -> Option<Mixed> {
        lock(&self.board).forward.take()
    }

    /// Runs a backward pass whose gradients will be multiplied by `scale`, and which has `collectives` of
    /// its own. Beside its result comes any reason why the gradients are wrong.
    pub(crate) fn during_backward<T>(
        &self,
        scale: f64,
        collectives: usize,
        backward: impl FnOnce() -> T,
    ) -> (T, Option<String>) {
        lock(&self.board).backward =
            Some(RunningPass { scale, collectives_to_come: collectives, objection: None });
        let (result, dead_end) = dead_end::catch(|| self.traced("backward", backward));
        let objection = lock(&self.board).backward.take().and_then(|pass| pass.objection);
        (result, objection.or(dead_end.map(String::from)))
    }

    pub(crate) fn holds_buckets(&self) -> bool {
        lock(&self.board).backward.as_ref().is_some_and(|pass| pass.collectives_to_come > 0)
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
        buffers::of_rank_0(&self.calls.all, own)
    }

    /// The buffers of `root`. Ranks must have the same ones, in the same dtypes.
    pub(crate) fn broadcast_buffers(&self, own: Snapshot, root: usize) -> Result<Snapshot, GroupError> {
        buffers::broadcast(&self.calls.all, own, root)
    }

    /// Compares the weights that every rank holds, and the copies of those that are sharded.
    pub(crate) fn check_drift(&self, model: &dyn AnyModel, step: u64) -> Result<()> {
        if self.mesh.all.world_size() == 1 {
            return Ok(());
        }
        let catalog = &self.layout.catalog;
        let values = model.values();
        let mut sums = vec![0; catalog.len()];
        if let Some(gatherer) = self.gatherer.as_ref().filter(|_| self.has_copies()) {
            let own = gatherer.parts().into_iter().map(|part| part.map_or(Ok(0), drift::checksum));
            sums = Job::of(&self.calls.shards).merge("drift check", &own.collect::<Result<Vec<_>>>()?)?;
        }
        for index in catalog.weights().filter(|index| self.is_resident(*index)) {
            sums[index] = drift::checksum(values[index].clone())?;
        }
        drift::check(&self.calls.all, catalog, sums, step)
    }
}
