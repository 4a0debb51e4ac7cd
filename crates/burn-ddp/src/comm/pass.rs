//! What the operations inside a model and the step that runs it tell each other.
//!
//! A layer has only the group at hand, so this is attached to the group.

use std::collections::{HashMap, HashSet};

use burn::module::ParamId;
use burn::tensor::Tensor;

/// Operations *mix* ranks if they communicate in forward, and so again in backward.
#[derive(Default)]
pub(super) struct Board {
    /// Since the last backward pass. `None` if nothing has mixed ranks.
    pub(super) forward: Option<Mixed>,
    pub(super) backward: Option<RunningPass>,
    /// How many differentiable collectives, and how many synchronised layers, the group has had.
    pub(super) collectives: u64,
    pub(super) layers: u64,
    /// What all ranks call each buffer of the group's replicas.
    pub(super) names: HashMap<ParamId, String>,
}

impl Board {
    /// The forward pass's record. There is none for a block that backward runs again.
    pub(super) fn mixing(&mut self) -> Option<&mut Mixed> {
        self.backward.is_none().then(|| self.forward.get_or_insert_default())
    }
}

/// What a forward pass did with other ranks.
#[derive(Debug, Clone, Default)]
pub(crate) struct Mixed {
    /// The buffers that it moved by the joined batch.
    pub(crate) statistics: HashSet<ParamId>,
    /// Its differentiable collectives that are in the graph.
    pub(crate) collectives: usize,
    /// The sum of the results that this rank brought no rows to. It stands in for a loss that is not given.
    pub(crate) idle_loss: Option<Tensor<1>>,
}

pub(super) struct RunningPass {
    /// What this rank's gradients will be multiplied by.
    pub(super) scale: f64,
    /// Ranks' graphs may differ, so a bucket could leave before a collective on one and after it on another.
    /// Buckets therefore wait while any are to come.
    pub(super) collectives_to_come: usize,
    /// Why its gradients are wrong.
    pub(super) objection: Option<String>,
}
