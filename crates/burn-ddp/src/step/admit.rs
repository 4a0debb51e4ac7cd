//! Checks a micro-batch before anything is sent, and finds the nodes whose gradients count.

use std::collections::{BTreeSet, HashSet};

use burn::module::ParamId;
use burn::tensor::Tensor;

use super::report::MicroBatch;
use crate::autodiff;
use crate::autodiff::tap::{Kept, Nodes, Target};
use crate::comm::Comm;
use crate::error::{DdpError, Result};
use crate::params::Role;
use crate::params::walk::AnyModel;

/// A micro-batch that a step can take.
pub(crate) struct Admitted<'a> {
    pub(super) model: &'a dyn AnyModel,
    pub(super) count: Count,
    /// Whether the forward pass has mixed ranks' samples.
    pub(super) is_mixed: bool,
    /// The buffers that other ranks' samples have moved.
    pub(super) mixed_statistics: HashSet<ParamId>,
    pub(super) origin: Origin<'a>,
    /// The loss outside the graph, unless the micro-batch is empty.
    pub(super) loss: Option<Tensor<1>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Count {
    Empty,
    Uncounted,
    Samples(usize),
}

impl Count {
    pub(super) fn weight(self) -> f64 {
        match self {
            Self::Empty => 0.0,
            Self::Uncounted => 1.0,
            Self::Samples(samples) => samples as f64,
        }
    }

    /// What the pass's gradients are multiplied by. An empty micro-batch carries only other ranks' gradients, which
    /// are already weighted.
    pub(super) fn scale(self) -> f64 {
        self.weight().max(1.0)
    }
}

/// Where a pass's gradients come from.
#[derive(Default)]
#[allow(clippy::large_enum_variant, reason = "there is one for each pass")]
pub(super) enum Origin<'a> {
    #[default]
    Nowhere,
    /// This rank runs backward on `loss`. The first of the `targets` is its own model. Buckets wait until the
    /// graph's `collectives` have run.
    Loss { loss: Tensor<1>, targets: Vec<Target<'a>>, collectives: usize },
    /// Another replica's pass.
    Kept(Kept),
}

impl<'a> Admitted<'a> {
    /// Checks a loss that trains all of `replicas`, and admits it for the first. It communicates only if the forward
    /// pass did.
    pub(super) fn check(replicas: &[(&'a dyn AnyModel, &Comm)], micro_batch: MicroBatch) -> Result<Self> {
        let (model, comm) = replicas[0];
        comm.check()?;
        let count = match (&micro_batch.loss, micro_batch.samples) {
            (None, _) | (_, Some(0)) => Count::Empty,
            (_, None) => Count::Uncounted,
            (_, Some(samples)) => Count::Samples(samples),
        };
        let is_empty = count == Count::Empty;
        if let Some(loss) = micro_batch.loss.as_ref().filter(|_| !is_empty) {
            check_loss(loss)?;
        }
        let target = |(model, comm): &(&'a dyn AnyModel, &Comm)| find_nodes(*model, comm, !is_empty);
        let mut targets: Vec<_> = replicas.iter().map(target).collect::<Result<_>>()?;
        let loss = micro_batch.loss.clone().filter(|_| !is_empty).map(Tensor::without_autodiff);
        let mut admitted = Self {
            model,
            count,
            is_mixed: false,
            mixed_statistics: HashSet::new(),
            origin: Origin::Nowhere,
            loss,
        };

        let mut loss = micro_batch.loss;
        let mut collectives = 0;
        if let Some(mixed) = comm.take_mixed() {
            let (any_is_empty, any_is_not) = comm.post("micro-batch", &(is_empty, !is_empty))?.wait()?;
            // For a batch of no rows Burn may build a different graph, so the count of collectives cannot be
            // trusted.
            collectives = if any_is_empty { usize::MAX } else { mixed.collectives };
            let mut statistics = mixed.statistics;
            if any_is_empty {
                let own = statistics.values().copied().filter(|_| !is_empty).collect::<BTreeSet<_>>();
                let groups_with_rows = comm.post("groups with samples", &own)?.wait()?;
                statistics.retain(|_, group| groups_with_rows.contains(group));
            }
            admitted.is_mixed = true;
            admitted.mixed_statistics = statistics.into_keys().collect();
            if is_empty {
                loss = loss.or(mixed.idle_loss).filter(|_| any_is_not).map(|loss| loss.sum() * 0.0);
            }
            // Such a rank runs backward only for the collectives, and its own gradients are sums over no rows. They
            // are left out, because on a GPU Burn gives such a matrix product whatever was in its memory.
            if is_empty && !mixed.has_brought_rows {
                targets.iter_mut().for_each(|target| target.nodes.clear());
            }
        } else if is_empty {
            loss = None;
        }
        if let Some(loss) = loss {
            admitted.origin = Origin::Loss { loss, targets, collectives };
        }
        Ok(admitted)
    }

    /// The same micro-batch, for a replica that was given to [`Self::check`] after the first.
    pub(super) fn for_follower<'b>(&self, model: &'b dyn AnyModel) -> Admitted<'b> {
        let mixed_statistics = self.mixed_statistics.clone();
        Admitted {
            model,
            count: self.count,
            is_mixed: self.is_mixed,
            mixed_statistics,
            origin: Origin::Nowhere,
            loss: self.loss.clone(),
        }
    }
}

fn check_loss(loss: &Tensor<1>) -> Result<()> {
    let refuse = |reason: &str| Err(DdpError::Step(reason.into()));
    if loss.dims() != [1] {
        return refuse(&format!("the loss has {} elements: pass their mean", loss.dims()[0]));
    }
    if !loss.device().is_autodiff() {
        return refuse("the loss is not on an autodiff device: compute it with the training model");
    }
    Ok(())
}

fn find_nodes<'a>(model: &'a dyn AnyModel, comm: &Comm, has_loss: bool) -> Result<Target<'a>> {
    let tensors = model.tracked();
    let catalog = &comm.layout().catalog;
    if tensors.len() != catalog.len() {
        return Err(DdpError::Step("this is not the model that the reducer was built for".into()));
    }
    let mut nodes = Nodes::new();
    for ((index, tensor), entry) in tensors.iter().enumerate().zip(&catalog.entries) {
        if has_loss && entry.role == Role::Frozen && autodiff::takes_gradient(tensor) {
            let reason = format!("`{}` was frozen when the reducer was built: build a new one", entry.path);
            return Err(DdpError::Step(reason));
        }
        nodes.extend(autodiff::node_id(tensor).map(|node| (node, index)));
    }
    nodes.extend(comm.end_forward());
    Ok(Target { model, nodes })
}
