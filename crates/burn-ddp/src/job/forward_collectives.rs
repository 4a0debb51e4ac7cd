//! What the operations inside a model and the step that runs it tell each other.

use std::collections::HashMap;

use burn::module::ParamId;
use burn::tensor::Tensor;

/// Operations *mix* ranks if they communicate in forward, and so again in backward.
#[derive(Default)]
pub(crate) struct ForwardCollectives {
    /// Since the last backward pass. `None` if nothing has mixed ranks.
    pub(crate) forward: Option<JoinedForward>,
    pub(crate) backward: Option<RunningPass>,
    /// What all ranks call each buffer of the group's replicas.
    pub(crate) names: HashMap<ParamId, String>,
}

impl ForwardCollectives {
    /// The forward pass's record. There is none for a block that backward runs again.
    pub(crate) fn mixing(&mut self) -> Option<&mut JoinedForward> {
        self.backward.is_none().then(|| self.forward.get_or_insert_default())
    }
}

/// What a forward pass did with other ranks.
#[derive(Debug, Clone, Default)]
pub(crate) struct JoinedForward {
    /// The buffers that it moved by a joined batch, each with the id of the group that joined it.
    pub(crate) statistics: HashMap<ParamId, u64>,
    /// Its differentiable collectives that are in the graph.
    pub(crate) collectives: usize,
    /// Whether this rank brought rows to any of those, or to a joined batch.
    pub(crate) has_brought_rows: bool,
    /// The sum of the results that this rank brought no rows to. It stands in for a loss that is not given.
    pub(crate) idle_loss: Option<Tensor<1>>,
}

pub(crate) struct RunningPass {
    /// What this rank's gradients will be multiplied by.
    pub(crate) scale: f64,
    /// Ranks' graphs may differ, so a bucket could leave before a collective on one and after it on another.
    /// Buckets therefore wait while any are to come.
    pub(crate) collectives_to_come: usize,
    /// Why its gradients are wrong.
    pub(crate) gradient_error: Option<String>,
}
