//! Gathers one replica's weights as its passes need them, and a little ahead.
//!
//! Weights are gathered one by one, a bucket's worth ahead. Unlike a gathered bucket, a gathered weight needs no
//! unpacking, and is freed on its own.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use burn::tensor::Tensor;
use burn_autodiff::NodeId;
use burn_ddp_allreduce::{Group, GroupError, Pending};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_launch::internal::lock;

use super::Mesh;
use crate::autodiff::stand_in::{Need, Source};
use crate::autodiff::tap::Nodes;
use crate::config::{DdpConfig, Precision};
use crate::job::{Holder, Job};
use crate::params::{Layout, gather_window};

struct Inner {
    job: Job,
    replica: usize,
    window_bytes: usize,
    shards: Arc<Shards>,
    /// How often each weight has changed.
    versions: Vec<u64>,
    is_changing: bool,
    /// The orders in which weights are needed: in forward and evaluation, and in backward.
    orders: [PrefetchOrder; 2],
    prefetched: HashMap<usize, Pending<Tensor<1>>>,
    prefetched_bytes: usize,
    nodes: Nodes,
}

#[derive(Clone)]
pub(crate) struct Gatherer(Arc<Mutex<Inner>>);

impl Gatherer {
    pub(super) fn new(mesh: &Mesh, replica: usize, layout: Arc<Layout>, config: &DdpConfig) -> Self {
        let catalog = layout.catalog.clone();
        let job = Job::of(&mesh.all);
        let holders = mesh.shards.vouched_for();
        let parts = Mutex::new(vec![None; catalog.len()]);
        let shards = Arc::new(Shards { layout, holders, precision: config.precision, parts });
        job.offer(replica, Arc::<Shards>::downgrade(&shards));
        Self(Arc::new(Mutex::new(Inner {
            job,
            replica,
            versions: vec![0; catalog.len()],
            window_bytes: gather_window(&catalog, config.bucket_bytes),
            shards,
            is_changing: false,
            orders: Default::default(),
            prefetched: HashMap::new(),
            prefetched_bytes: 0,
            nodes: Nodes::new(),
        })))
    }

    /// Drops all shards before an update, and gives the weights in `changing` a new version.
    pub(crate) fn withdraw(&self, changing: impl Iterator<Item = usize>) {
        let mut state = lock(&self.0);
        state.forget_prefetched();
        state.is_changing = true;
        changing.for_each(|index| state.versions[index] += 1);
        lock(&state.shards.parts).fill(None);
    }

    pub(crate) fn lend(&self, parts: Vec<(usize, AnyTensor)>) {
        let mut state = lock(&self.0);
        state.is_changing = false;
        let mut lent = lock(&state.shards.parts);
        parts.into_iter().for_each(|(index, part)| lent[index] = Some(part));
    }

    pub(super) fn parts(&self) -> Vec<Option<AnyTensor>> {
        lock(&lock(&self.0).shards.parts).clone()
    }

    /// Expects the weights in the model's own order. That is for a model that never takes a step, and so cannot
    /// learn the real one.
    pub(crate) fn expect_in_order(&self) {
        let mut state = lock(&self.0);
        let catalog = state.shards.layout.catalog.clone();
        catalog
            .weights()
            .filter(|index| catalog[*index].is_gathered())
            .for_each(|index| state.orders[0].note(index));
        state.orders[0].end();
    }

    /// The nodes of the weights gathered since the last step. Any may be in the next loss's graph.
    pub(crate) fn end_forward(&self) -> Nodes {
        let mut state = lock(&self.0);
        state.orders[0].end();
        state.forget_prefetched();
        state.nodes.clone()
    }

    pub(crate) fn end_backward(&self) {
        let mut state = lock(&self.0);
        state.orders[1].end();
        state.forget_prefetched();
    }

    pub(crate) fn end_step(&self) {
        lock(&self.0).nodes.clear();
    }
}

impl Source for Gatherer {
    /// `val()` cannot fail, so a failed group gives zeros here and its error at the next call.
    fn gather(&self, index: usize, version: u64, need: Need) -> AnyTensor {
        let mut state = lock(&self.0);
        let catalog = state.shards.layout.catalog.clone();
        let flat = if version == state.versions[index] {
            state.fetch(index, need).ok()
        } else {
            state.object_to_stale(index, need);
            None
        };
        let dtype = state.shards.precision.of(catalog[index].dtype);
        let zeros = || Tensor::zeros([catalog[index].len()], (&catalog.device, dtype));
        AnyTensor::from(flat.unwrap_or_else(zeros)).reshape(&catalog[index].shape)
    }

    fn coming_version(&self, index: usize) -> Option<u64> {
        let state = lock(&self.0);
        state.is_changing.then(|| state.versions[index])
    }

    fn note_node(&self, node: NodeId, index: usize) {
        lock(&self.0).nodes.insert(node, index);
    }
}

impl Inner {
    fn fetch(&mut self, index: usize, need: Need) -> Result<Tensor<1>, GroupError> {
        let catalog = self.shards.layout.catalog.clone();
        let order = &mut self.orders[usize::from(need == Need::Backward)];
        if need != Need::Evaluation {
            order.note(index);
        }
        let upcoming = order.advance(index, |next| self.prefetched.contains_key(next));
        let is_here = self.prefetched.contains_key(&index);
        let mut wanted = if is_here { Vec::new() } else { vec![index] };
        let mut ahead = self.prefetched_bytes - if is_here { catalog[index].bytes() } else { 0 };
        // The window is refilled when it is half empty. That keeps gathers in flight without an exchange for every
        // weight.
        if ahead <= self.window_bytes / 2 {
            let mut listed = HashSet::new();
            for next in upcoming.iter().take_while(|next| **next != index) {
                if self.prefetched.contains_key(next) || !listed.insert(*next) {
                    continue;
                }
                if ahead > 0 && ahead + catalog[*next].bytes() > self.window_bytes {
                    break;
                }
                ahead += catalog[*next].bytes();
                wanted.push(*next);
            }
        }
        if !wanted.is_empty() {
            for (index, pending) in self.job.gather(self.replica, &wanted)?.into_iter().flatten() {
                self.prefetched_bytes += catalog[index].bytes();
                self.prefetched.insert(index, pending);
            }
        }
        self.prefetched_bytes -= catalog[index].bytes();
        self.prefetched.remove(&index).expect("it was asked for").wait()
    }

    /// Reports a request for an earlier version of a weight, which no longer exists. Only in a step's backward pass
    /// can that become an error value.
    fn object_to_stale(&self, index: usize, need: Need) {
        if self.job.group.check().is_err() {
            return;
        }
        let path = &self.shards.layout.catalog[index].path;
        assert!(
            need == Need::Backward,
            "`{path}` is sharded, and has changed since this copy of the model was made: \
             keep `replica.whole_model()` instead"
        );
        let reason = format!(
            "`{path}` is sharded, and has changed since the forward pass of this loss: step the replicas \
             with `Replica::with`, or set `with_keep_gathered`"
        );
        match &mut self.job.forward_collectives().backward {
            Some(pass) => drop(pass.gradient_error.get_or_insert(reason)),
            None => panic!("{reason}"),
        }
    }

    fn forget_prefetched(&mut self) {
        // An error stays in the group, where the next call finds it.
        self.prefetched.drain().for_each(|(_, pending)| drop(pending.wait()));
        self.prefetched_bytes = 0;
        self.orders.iter_mut().for_each(PrefetchOrder::forget);
    }
}

/// This rank's parts of the weights, as it serves them to gathers.
struct Shards {
    layout: Arc<Layout>,
    /// The ranks that have the other parts.
    holders: Group,
    precision: Precision,
    parts: Mutex<Vec<Option<AnyTensor>>>,
}

impl Holder for Shards {
    fn start_gather(&self, index: usize) -> Pending<Tensor<1>> {
        let catalog = &self.layout.catalog;
        let dtype = self.precision.of(catalog[index].dtype);
        let own = match &lock(&self.parts)[index] {
            Some(part) => part.clone().cast(dtype).flat(),
            None => Tensor::empty([0], (&catalog.device, dtype)),
        };
        self.holders.gather_parts(own, self.layout.cuts(&[index]))
    }
}

/// The weights that a pass used last time, in order, as a forecast for this time.
#[derive(Default)]
struct PrefetchOrder {
    forecast: Vec<usize>,
    cursor: usize,
    /// From the cursor to here, all have been asked for.
    frontier: usize,
    /// Those that the forecast has more than once.
    reused: HashSet<usize>,
    seen: Vec<usize>,
}

impl PrefetchOrder {
    fn note(&mut self, index: usize) {
        self.seen.push(index);
    }

    /// What is forecast to follow `index`, from the first that has not been asked for.
    fn advance(&mut self, index: usize, is_asked_for: impl Fn(&usize) -> bool) -> &[usize] {
        let mut ahead = (self.cursor..self.forecast.len()).chain(0..self.cursor);
        let Some(at) = ahead.find(|at| self.forecast[*at] == index) else { return &[] };
        // A weight's next use needs a gather of its own, and so does all that follows a step back.
        let starts_anew = at < self.cursor || self.reused.contains(&index);
        self.cursor = at + 1;
        self.frontier = if starts_anew { self.cursor } else { self.frontier.max(self.cursor) };
        self.frontier += self.forecast[self.frontier..]
            .iter()
            .take_while(|next| **next != index && is_asked_for(next))
            .count();
        &self.forecast[self.frontier..]
    }

    /// What was asked for is gone.
    fn forget(&mut self) {
        self.frontier = 0;
    }

    fn end(&mut self) {
        self.cursor = 0;
        self.frontier = 0;
        if !self.seen.is_empty() {
            self.forecast = std::mem::take(&mut self.seen);
            let mut listed = HashSet::new();
            self.reused = self.forecast.iter().copied().filter(|index| !listed.insert(*index)).collect();
        }
    }
}
