//! Everything that a replica needs to resume, as this rank holds it. A checkpoint stores exactly this.

use std::collections::BTreeMap;

use burn::tensor::TensorData;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_optim::NoiseMeter;
use burn_pack::Scalar;
use serde::{Deserialize, Serialize};

use super::buffers::{Snapshot, Unrounded};

/// One rank's part of a replica, as a checkpoint stores it. Parameters are numbered by their position in the
/// catalog.
pub(crate) struct ReplicaState {
    pub(crate) progress: Progress,
    pub(crate) draws: Draws,
    /// The plan's order of arrival and expected uses.
    pub(crate) order: Option<Vec<usize>>,
    pub(crate) uses: Vec<u32>,
    /// This rank's elements.
    pub(crate) weights: Vec<(usize, AnyTensor)>,
    /// Its elements of their moving average, if there is one.
    pub(crate) average: Option<Vec<(usize, AnyTensor)>>,
    /// A number that changes whenever the frozen weights do, so that a save can link to an earlier checkpoint's
    /// files.
    pub(crate) frozen_stamp: Option<u64>,
    pub(crate) optimizer: BTreeMap<usize, OptimizerState>,
    /// How many updates each parameter has had.
    pub(crate) updates: Vec<u64>,
    pub(crate) buffers: Snapshot,
    pub(crate) unrounded: Unrounded,
    /// Which of the optimizers with Adam's state it is, if it is one.
    pub(crate) adam: Option<Adam>,
    /// `None` without PowerSGD, and after a fault.
    pub(crate) compression: Option<Compression>,
    /// The integer and boolean tensors.
    pub(crate) discrete: Vec<TensorData>,
}

#[derive(Debug, Clone)]
pub(crate) struct Progress {
    pub(crate) step: u64,
    pub(crate) seed: u64,
    pub(crate) noise: NoiseMeter,
    /// The parameters that last had fewer gradients than the plan expects, and how many.
    pub(crate) fewer_uses: BTreeMap<usize, u32>,
}

/// What PowerSGD carries from step to step for this rank's elements of one matrix.
#[derive(Clone)]
pub(crate) struct Feedback {
    /// What compression has left out of this rank's gradients so far.
    pub(crate) error: Vec<f32>,
    /// The last right factor. All copies have the same.
    pub(crate) right: Vec<f32>,
}

/// By parameter.
pub(crate) type ErrorFeedback = BTreeMap<usize, Feedback>;

/// PowerSGD's state on one rank.
pub(crate) struct Compression {
    /// This rank's copy of the model, and how many there are.
    pub(crate) copy: usize,
    pub(crate) copies: usize,
    pub(crate) feedback: ErrorFeedback,
}

/// Optimizers that keep the same state, and differ in their weight decay.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Adam {
    #[display("Adam without weight decay")]
    NoDecay,
    #[display("Adam with weight decay in the gradient")]
    Coupled,
    #[display("AdamW")]
    Decoupled,
}

/// Which random streams have been used up since the last step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Draws {
    pub(crate) restarts: u64,
    pub(crate) evaluations: u64,
    /// Whether the replica's steps alternate with another's.
    pub(crate) takes_turns: bool,
}

/// One parameter's optimizer state on this rank, under the names that Burn gives it.
#[derive(Debug, Clone, Default)]
pub(crate) struct OptimizerState {
    pub(crate) tensors: BTreeMap<String, TensorData>,
    pub(crate) scalars: BTreeMap<String, Scalar>,
}
