//! Gathers weights on demand, for ranks that need not agree on which they want.
//!
//! Every gather starts with an exchange of requests, and all ranks then gather their union. A rank that
//! wants to make any other collective call first sends empty requests, and serves the others, until all
//! are empty. So control flow and batch counts may differ by rank.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use burn::tensor::Tensor;
use burn_autodiff::NodeId;
use burn_ddp_allreduce::{Group, GroupError, Pending};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_launch::internal::lock;

use super::prefetch::PrefetchOrder;
use crate::autodiff::stand_in::{Need, Source};
use crate::autodiff::tap::Nodes;
use crate::config::Precision;
use crate::params::Layout;

struct State {
    group: Group,
    layout: Arc<Layout>,
    precision: Precision,
    window_bytes: usize,
    shards: Vec<Option<AnyTensor>>,
    /// Forward's, which evaluation follows too, and backward's.
    orders: [PrefetchOrder; 2],
    prefetched: HashMap<usize, Pending<Tensor<1>>>,
    prefetched_bytes: usize,
    nodes: Nodes,
}

#[derive(Clone)]
pub(crate) struct Gatherer(Arc<Mutex<State>>);

impl Gatherer {
    pub(crate) fn new(group: &Group, layout: Arc<Layout>, precision: Precision, window_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            group: group.clone(),
            shards: vec![None; layout.catalog.len()],
            layout,
            precision,
            window_bytes,
            orders: Default::default(),
            prefetched: HashMap::new(),
            prefetched_bytes: 0,
            nodes: Nodes::new(),
        })))
    }

    /// Replaces all of this rank's shards.
    pub(crate) fn set_shards(&self, shards: Vec<(usize, AnyTensor)>) {
        let mut state = lock(&self.0);
        state.forget_prefetched();
        state.shards.fill(None);
        shards.into_iter().for_each(|(index, shard)| state.shards[index] = Some(shard));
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

    pub(crate) fn serve_pending(&self) -> Result<(), GroupError> {
        let mut state = lock(&self.0);
        while state.ask(Vec::new())? {}
        Ok(())
    }
}

impl Source for Gatherer {
    /// `val()` cannot fail, so a failed group gives zeros here and its error at the next call.
    fn gather(&self, index: usize, need: Need) -> AnyTensor {
        let mut state = lock(&self.0);
        let flat = state.fetch(index, need);
        let catalog = &state.layout.catalog;
        let zeros = |_| {
            Tensor::zeros([catalog[index].len()], (&catalog.device, state.precision.of(catalog[index].dtype)))
        };
        AnyTensor::from(flat.unwrap_or_else(zeros)).reshape(&catalog[index].shape)
    }

    fn note_node(&self, node: NodeId, index: usize) {
        lock(&self.0).nodes.insert(node, index);
    }
}

impl State {
    fn fetch(&mut self, index: usize, need: Need) -> Result<Tensor<1>, GroupError> {
        let catalog = self.layout.catalog.clone();
        let order = &mut self.orders[usize::from(need == Need::Backward)];
        if need != Need::Evaluation {
            order.note(index);
        }
        let upcoming = order.advance(index);
        let is_here = self.prefetched.contains_key(&index);
        let mut wanted = if is_here { Vec::new() } else { vec![index] };
        let mut ahead = self.prefetched_bytes - if is_here { catalog[index].bytes() } else { 0 };
        // Topping up at half keeps gathers in flight, without an exchange for every weight.
        if ahead <= self.window_bytes / 2 {
            for next in upcoming.iter().take_while(|next| **next != index) {
                if self.prefetched.contains_key(next) || wanted.contains(next) {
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
            self.ask(wanted)?;
        }
        self.prefetched_bytes -= catalog[index].bytes();
        self.prefetched.remove(&index).expect("it was asked for").wait()
    }

    /// Starts what any rank has asked for, and says whether there were any.
    fn ask(&mut self, wanted: Vec<usize>) -> Result<bool, GroupError> {
        let mut started = HashSet::new();
        let requests = self.group.exchange_as("parameter gather", &wanted)?;
        let mut served = Vec::new();
        for index in requests.into_iter().flatten().filter(|index| started.insert(*index)) {
            let entry = &self.layout.catalog[index];
            let dtype = self.precision.of(entry.dtype);
            let own = match &self.shards[index] {
                Some(shard) => shard.clone().cast(dtype).flat(),
                None => Tensor::empty([0], (&self.layout.catalog.device, dtype)),
            };
            let pending = self.group.gather_parts(own, self.layout.cuts(&[index]));
            if wanted.contains(&index) {
                self.prefetched_bytes += entry.bytes();
                self.prefetched.insert(index, pending);
            } else {
                served.push(pending);
            }
        }
        served.into_iter().try_for_each(|pending| pending.wait().map(drop))?;
        Ok(!started.is_empty())
    }

    fn forget_prefetched(&mut self) {
        // An error stays in the group, where the next call finds it.
        self.prefetched.drain().for_each(|(_, pending)| drop(pending.wait()));
        self.prefetched_bytes = 0;
    }
}
