//! Gathers weights for ranks that need not agree on which they want.
//!
//! Every gather starts with an exchange of requests, and all ranks then gather their union. A rank that
//! wants to make any other collective call first sends empty requests, and serves the others, until all
//! are empty. So control flow and batch counts may differ by rank, over all the replicas of a group.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use burn::tensor::Tensor;
use burn_ddp_allreduce::internal::Merge;
use burn_ddp_allreduce::{Group, GroupError, Pending};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_launch::internal::lock;
use serde::{Deserialize, Serialize};

use crate::config::Precision;
use crate::params::Layout;

/// This rank's parts of one replica's weights.
pub(super) struct Shards {
    pub(super) layout: Arc<Layout>,
    /// The ranks that have the other parts.
    pub(super) holders: Group,
    pub(super) precision: Precision,
    pub(super) parts: Vec<Option<AnyTensor>>,
}

impl Shards {
    fn start_gather(&self, index: usize) -> Pending<Tensor<1>> {
        let catalog = &self.layout.catalog;
        let dtype = self.precision.of(catalog[index].dtype);
        let own = match &self.parts[index] {
            Some(part) => part.clone().cast(dtype).flat(),
            None => Tensor::empty([0], (&catalog.device, dtype)),
        };
        self.holders.gather_parts(own, self.layout.cuts(&[index]))
    }
}

/// By replica. Entries stay for good, so that all ranks agree on whether there is anything to serve.
#[derive(Default)]
struct Offered(HashMap<usize, Weak<Mutex<Shards>>>);

pub(super) fn offer(group: &Group, replica: usize, shards: &Arc<Mutex<Shards>>) {
    lock(&group.attached::<Offered>()).0.insert(replica, Arc::downgrade(shards));
}

/// Serves other ranks' gathers until all are at the next collective.
pub(crate) fn serve_pending_gathers(group: &Group) -> Result<(), GroupError> {
    if lock(&group.attached::<Offered>()).0.is_empty() {
        return Ok(());
    }
    while ask(group, 0, &[])?.is_some() {}
    Ok(())
}

/// The same for a layer, whose group may be a part of the one that its model is sharded in.
pub(super) fn serve_gathers_around(group: &Group) -> Result<(), GroupError> {
    let has_shards = |group: &&Group| !lock(&group.attached::<Offered>()).0.is_empty();
    group.lineage().find(has_shards).map_or(Ok(()), serve_pending_gathers)
}

/// Replicas and their weights, each once, in the order that ranks ask for them.
#[derive(Serialize, Deserialize)]
struct Requests(Vec<(usize, usize)>);

impl Merge for Requests {
    fn merge(mut self, later: Self) -> Self {
        if self.0 != later.0 {
            let listed: HashSet<_> = self.0.iter().copied().collect();
            self.0.extend(later.0.into_iter().filter(|request| !listed.contains(request)));
        }
        self
    }
}

type Gathering = Vec<(usize, Pending<Tensor<1>>)>;

/// Starts what any rank has asked for, and gives this rank's share of that. `None` if no rank asked.
pub(super) fn ask(group: &Group, replica: usize, wanted: &[usize]) -> Result<Option<Gathering>, GroupError> {
    let wanted = Requests(wanted.iter().map(|index| (replica, *index)).collect());
    let Requests(all) = group.merge("parameter gather", &wanted)?;
    let wanted = HashSet::<_>::from_iter(wanted.0);
    let mut own = Vec::new();
    let mut served = Vec::new();
    for (owner, index) in all.iter().copied() {
        let shards = lock(&group.attached::<Offered>()).0.get(&owner).and_then(Weak::upgrade);
        let shards = shards
            .ok_or_else(|| group.abort("another rank uses a sharded model that this one has dropped"))?;
        let pending = lock(&shards).start_gather(index);
        if wanted.contains(&(owner, index)) {
            own.push((index, pending));
        } else {
            served.push(pending);
        }
    }
    served.into_iter().try_for_each(|pending| pending.wait().map(drop))?;
    Ok((!all.is_empty()).then_some(own))
}
