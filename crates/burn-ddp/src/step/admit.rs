//! Checks a micro-batch before anything is sent, and finds the nodes whose gradients count.

use std::collections::{BTreeSet, HashSet};

use burn::module::ParamId;
use burn::tensor::Tensor;
use burn_ddp_layers::internal::has_looked_up;

use super::pass::OpenStep;
use super::{Driver, MicroBatch};
use crate::autodiff;
use crate::autodiff::tap::{Kept, Nodes, Target};
use crate::comm::Comm;
use crate::config::Precision;
use crate::error::{DdpError, Result};
use crate::params::buffers::Rollback;
use crate::params::walk::AnyModel;
use crate::params::{Catalog, Role};

const SPARE_ROWS: &str = "`SyncBatchNorm` and differentiable collectives join all ranks' samples, but the job has more \
    ranks than the global batch has micro-batches, and an idle rank's spare batch would count in them: use fewer ranks, \
    or a smaller batch size";

/// A micro-batch that has been checked, for one replica.
pub(crate) struct MicroBatchFor<'a> {
    pub(super) model: &'a dyn AnyModel,
    pub(super) count: Count,
    /// Whether the forward pass has joined the ranks' samples.
    pub(super) joins_ranks: bool,
    /// The buffers that other ranks' samples have moved.
    pub(super) joined_statistics: HashSet<ParamId>,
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

impl<'a> MicroBatchFor<'a> {
    /// Checks a loss that trains all of `replicas`, and admits it for the first. It communicates only if the forward
    /// pass did. The spare micro-batch of an idle rank counts as empty.
    pub(super) fn check(replicas: &[(&'a dyn AnyModel, &Driver)], micro_batch: MicroBatch) -> Result<Self> {
        let (model, driver @ Driver { comm, .. }) = replicas[0];
        comm.check()?;
        let is_spare = comm.job().assignments().is_spare(driver.spent_serial);
        let count = match (&micro_batch.loss, micro_batch.samples) {
            _ if is_spare => Count::Empty,
            (None, _) | (_, Some(0)) => Count::Empty,
            (_, None) => Count::Uncounted,
            (_, Some(samples)) => Count::Samples(samples),
        };
        let is_empty = count == Count::Empty;
        let loss = if is_empty { None } else { micro_batch.loss.clone() };
        loss.iter().try_for_each(check_loss)?;
        let target =
            |(model, driver): &(&'a dyn AnyModel, &Driver)| find_nodes(*model, &driver.comm, !is_empty);
        let mut targets: Vec<_> = replicas.iter().map(target).collect::<Result<_>>()?;
        let mut admitted = Self {
            model,
            count,
            joins_ranks: false,
            joined_statistics: HashSet::new(),
            origin: Origin::Nowhere,
            loss: loss.map(Tensor::without_autodiff),
        };

        let mut loss = micro_batch.loss;
        let mut collectives = 0;
        let joined = comm.job().forward_collectives().forward.take();
        if let Some(joined) = joined {
            let own = ((is_empty, !is_empty), is_spare && joined.has_brought_rows);
            let ((any_is_empty, any_is_not), has_spare_rows) = comm.job().merge("micro-batch", &own)?;
            if has_spare_rows {
                return Err(DdpError::Step(SPARE_ROWS.into()));
            }
            // For a batch of no rows Burn may build a different graph, so the count of collectives cannot be
            // trusted.
            collectives = if any_is_empty { usize::MAX } else { joined.collectives };
            let mut statistics = joined.statistics;
            if any_is_empty {
                let own = if is_empty { BTreeSet::new() } else { statistics.values().copied().collect() };
                let groups_with_rows = comm.job().merge("groups with samples", &own)?;
                statistics.retain(|_, group| groups_with_rows.contains(group));
            }
            admitted.joins_ranks = true;
            admitted.joined_statistics = statistics.into_keys().collect();
            if is_empty {
                loss = if any_is_not { loss.or(joined.idle_loss).map(|loss| loss.sum() * 0.0) } else { None };
            }
            // Such a rank runs backward only for the collectives, and its own gradients are sums over no rows. They
            // are left out, because on a GPU Burn gives such a matrix product whatever was in its memory.
            if is_empty && !joined.has_brought_rows {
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
    pub(super) fn for_follower(&self, model: &'a dyn AnyModel) -> Self {
        let joined_statistics = self.joined_statistics.clone();
        Self { model, joined_statistics, origin: Origin::Nowhere, loss: self.loss.clone(), ..*self }
    }
}

impl Driver {
    pub(crate) fn admit<'a>(
        &self,
        model: &'a dyn AnyModel,
        micro_batch: MicroBatch,
    ) -> Result<MicroBatchFor<'a>> {
        MicroBatchFor::check(&[(model, self)], micro_batch)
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
    let catalog = comm.catalog();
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
    nodes.extend(comm.gatherer.iter().flat_map(|gatherer| gatherer.end_forward()));
    Ok(Target { model, nodes })
}

/// Finds Burn's layers that would train wrongly under mixed precision. Its embedding and its batch norm add many small
/// terms in bf16, where most are lost. Our layers of the same names add them in f32.
pub(super) struct HalfSums {
    /// The embeddings that `layers::embedding` is not yet known to read.
    tables: Vec<usize>,
    /// True until the first pass has been checked. Checking the statistics reads from the device, so later passes
    /// skip it.
    checks_statistics: bool,
}

impl HalfSums {
    pub(super) fn new(catalog: &Catalog, precision: Precision) -> Self {
        let is_mixed = precision != Precision::Full;
        let tables = catalog.weights().filter(|index| is_mixed && catalog[*index].is_in("Embedding"));
        Self { tables: tables.collect(), checks_statistics: is_mixed }
    }

    /// Why the pass that has just ended must not count.
    pub(super) fn check(&mut self, catalog: &Catalog, step: &OpenStep, buffers: &Rollback) -> Option<String> {
        self.tables.retain(|index| !has_looked_up(catalog[*index].id));
        let learns = |index: &&usize| {
            let trained = **index + usize::from(catalog.has_adapter(**index));
            step.uses.iter().any(|(used, _)| *used == trained)
        };
        if let Some(index) = self.tables.iter().find(learns) {
            return Some(format!(
                "Burn's embedding adds up the gradient of `{}` in half precision, which loses most of a frequent \
                 token's: call `burn_ddp::layers::embedding`",
                catalog[*index].path
            ));
        }
        if self.checks_statistics
            && let Some(index) = buffers.coarse_statistic(catalog)
        {
            return Some(format!(
                "Burn's batch norm keeps `{}` in half precision, where small updates are lost: \
                 call `burn_ddp::layers::batch_norm`",
                catalog[index].path
            ));
        }
        self.checks_statistics = false;
        None
    }
}
