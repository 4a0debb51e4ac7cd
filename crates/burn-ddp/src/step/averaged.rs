//! A step whose gradient is averaged, and which has changed nothing yet.

use burn::tensor::Tensor;

use super::decide::Decision;
use super::facts::Facts;
use super::unconfirmed::Deferral;
use crate::autodiff::tap::Kept;
use crate::params::Memory;

/// A step whose gradient is averaged. It must go back to its driver, to be committed or abandoned.
#[must_use]
pub(crate) struct Averaged {
    /// This rank's segment of each bucket.
    pub(super) buckets: Vec<Tensor<1>>,
    pub(super) decided_on: DecidedOn,
    pub(super) overlapped: usize,
    /// The last pass's gradients for other replicas.
    pub(super) kept: Vec<Kept>,
    /// What PowerSGD is to remember, if the step updates the weights.
    pub(super) learned: Memory,
}

pub(super) enum DecidedOn {
    Host(Box<Decided>),
    Device(Box<Deferral>),
}

/// A decision, and what it was made from.
pub(super) struct Decided {
    pub(super) decision: Decision,
    pub(super) mode: super::StepMode,
    pub(super) facts: Facts,
    pub(super) weight: f64,
    pub(super) norm_sq: Option<f64>,
}

impl Averaged {
    /// The decision, unless it is the device's.
    pub(super) fn decision(&mut self) -> Option<&mut Decision> {
        match &mut self.decided_on {
            DecidedOn::Host(decided) => Some(&mut decided.decision),
            DecidedOn::Device(_) => None,
        }
    }
}
