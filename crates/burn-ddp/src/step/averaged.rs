//! A step whose gradient is averaged, and which has changed nothing yet.

use burn::tensor::Tensor;

use super::decide::Decision;
use super::facts::Facts;
use crate::autodiff::tap::Kept;

/// It must go back to its driver, to be committed or abandoned.
#[must_use]
pub(crate) struct Averaged {
    /// This rank's segment of each bucket.
    pub(super) buckets: Vec<Tensor<1>>,
    pub(super) facts: Facts,
    pub(super) decision: Decision,
    pub(super) norm_sq: Option<f64>,
    pub(super) overlapped: usize,
    /// The last pass's gradients for other replicas.
    pub(super) kept: Vec<Kept>,
}
