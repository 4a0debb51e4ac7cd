//! Gathers weights for ranks that need not agree on which they want.
//!
//! Every gather starts with an exchange of requests, and all ranks then gather their union. A rank that
//! wants to make any other collective call first sends empty requests, and serves the others, until all
//! are empty. So control flow and batch counts may differ by rank, over all the replicas of a group.
//!
//! The cost is one round trip between hosts for each half bucket of weights. Requests are merged over the whole
//! group, and not within each copy, so that ranks make their calls on all sub-groups in one order. NCCL needs that.

use std::collections::{HashMap, HashSet};
use std::sync::Weak;

use burn::tensor::Tensor;
use burn_ddp_allreduce::internal::{Exchange, Merge};
use burn_ddp_allreduce::{GroupError, Pending};
use burn_ddp_launch::internal::lock;
use serde::{Deserialize, Serialize};

use super::Job;

/// What has this rank's parts of one replica's weights.
pub(crate) trait Holder: Send + Sync {
    /// Starts gathering the weight at this position of the model. Collective.
    fn start_gather(&self, index: usize) -> Pending<Tensor<1>>;
}

/// By replica. Entries stay for good, so that all ranks agree on whether there is anything to serve.
pub(super) type Holders = HashMap<usize, Weak<dyn Holder>>;

/// Shows that no rank is waiting for a weight. A collective that follows no exchange needs one.
pub(crate) struct Served(());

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

impl Job {
    /// From now on, this rank serves the other ranks' gathers of the replica's weights.
    pub(crate) fn offer(&self, replica: usize, holder: Weak<dyn Holder>) {
        lock(&self.state.holders).insert(replica, holder);
    }

    fn has_shards(&self) -> bool {
        !lock(&self.state.holders).is_empty()
    }

    /// Serves other ranks' gathers until all are at the next collective.
    pub(crate) fn serve_gathers(&self) -> Result<Served, GroupError> {
        while self.has_shards() && self.gather(0, &[])?.is_some() {}
        Ok(Served(()))
    }

    /// The same for a layer, whose group may be a part of the one that its model is sharded in.
    pub(crate) fn serve_gathers_around(&self) -> Result<Served, GroupError> {
        let sharded = self.group.lineage().map(Self::of).find(Self::has_shards);
        sharded.as_ref().unwrap_or(self).serve_gathers()
    }

    /// Starts what any rank has asked for, and gives the weights that this rank `wanted`. `None` if no rank asked.
    pub(crate) fn gather(&self, replica: usize, wanted: &[usize]) -> Result<Option<Gathering>, GroupError> {
        let wanted = Requests(wanted.iter().map(|index| (replica, *index)).collect());
        // One label for all, since ranks come here from the calls of different replicas and layers.
        let Requests(all) =
            Exchange::new(&self.group.labelled("sharded parameters"), "gather").merge(&wanted)?;
        let wanted = HashSet::<_>::from_iter(wanted.0);
        let mut own = Vec::new();
        let mut served = Vec::new();
        for (owner, index) in all.iter().copied() {
            let holder = lock(&self.state.holders).get(&owner).and_then(Weak::upgrade);
            let Some(holder) = holder else {
                return Err(self.group.abort("another rank uses a sharded model that this one has dropped"));
            };
            let pending = holder.start_gather(index);
            if wanted.contains(&(owner, index)) {
                own.push((index, pending));
            } else {
                served.push(pending);
            }
        }
        served.into_iter().try_for_each(|pending| pending.wait().map(drop))?;
        Ok((!all.is_empty()).then_some(own))
    }
}
