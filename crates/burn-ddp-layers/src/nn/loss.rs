//! Losses.

pub use burn::nn::loss::*;
use burn::tensor::{DType, Device, Int, Tensor};

use crate::path::{self, Call, Path, Reason};
use crate::shapes::is_half;

wrap!(burn::nn::loss, CrossEntropyLoss, new()
    with(pad_tokens: Option<Vec<usize>>, weights: Option<Vec<f32>>, smoothing: Option<f32>, logits: bool)
    init(device));

impl CrossEntropyLoss {
    /// As Burn's.
    pub fn new(pad_index: Option<usize>, device: &Device) -> Self {
        burn::nn::loss::CrossEntropyLoss::new(pad_index, device).into()
    }

    /// As Burn's, but in f32 for half-precision logits, and 0 if every target is padding or negative.
    ///
    /// Class weights and probabilities take Burn's operations.
    #[track_caller]
    pub fn forward(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        if self.weights.is_some() || !self.logits {
            path::note(Call::new("cross_entropy", Path::Burn(Reason::Module)));
            let logits = if is_half(logits.dtype()) { logits.cast(DType::F32) } else { logits };
            return self.0.forward(logits, targets);
        }
        let targets = self.pad_tokens.iter().flatten().fold(targets, |targets, token| {
            targets.clone().mask_fill(targets.equal_scalar(*token as i64), -1)
        });
        crate::cross_entropy_smoothed(logits, targets, self.smoothing.map_or(0.0, f64::from))
    }
}
