//! The gradient noise scale of McCandlish et al. (2018), from norms that training has anyway.

use serde::{Deserialize, Serialize};

/// Running averages of the two quantities whose ratio is the noise scale.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NoiseMeter {
    smoothing: f64,
    signal: f64,
    noise: f64,
    /// The same average of ones. It shows how much of the other two comes from readings, and not from their start at 0.
    /// A checkpoint does not keep it, since it follows from the steps.
    #[serde(skip)]
    filled: f64,
}

/// The averages have settled when this much of them comes from readings.
const SETTLED: f64 = 0.9;

/// One step's squared norms, and the estimate so far.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct NoiseScale {
    /// The squared norm of a micro-batch's gradient, averaged over ranks and micro-batches.
    pub local_norm_sq: f64,
    /// The squared norm of the averaged gradient.
    pub global_norm_sq: f64,
    /// The critical batch size, in samples. `None` until the gradient stands out from the noise,
    /// and always for a step of one micro-batch on one rank.
    pub noise_scale: Option<f64>,
    /// Whether the averages have had enough steps to be trusted: 114 at the default smoothing.
    pub is_settled: bool,
    micro_batch: f64,
    global_batch: f64,
}

impl NoiseMeter {
    /// A meter whose averages keep the share `smoothing` of their past at each step.
    pub fn new(smoothing: f64) -> Self {
        Self { smoothing, signal: 0.0, noise: 0.0, filled: 0.0 }
    }

    /// The same averages, with another smoothing from now on.
    #[must_use]
    pub fn with_smoothing(self, smoothing: f64) -> Self {
        Self { smoothing, ..self }
    }

    /// For a meter that was read from a checkpoint of this step.
    #[doc(hidden)]
    #[must_use]
    pub fn resumed_at(self, step: u64) -> Self {
        let filled = if self.noise == 0.0 { 0.0 } else { 1.0 - self.smoothing.powf(step as f64) };
        Self { filled, ..self }
    }

    /// Takes in the squared gradient norms at two batch sizes, as `(batch, squared norm)`.
    pub fn observe(&mut self, small: (f64, f64), big: (f64, f64)) -> NoiseScale {
        let (micro_batch, local_norm_sq) = small;
        let (global_batch, global_norm_sq) = big;
        let signal =
            (global_batch * global_norm_sq - micro_batch * local_norm_sq) / (global_batch - micro_batch);
        let noise = (local_norm_sq - global_norm_sq) / (1.0 / micro_batch - 1.0 / global_batch);
        if global_batch > micro_batch && signal.is_finite() && noise.is_finite() {
            // Both averages start at 0, so their bias cancels in the ratio.
            self.signal += (1.0 - self.smoothing) * (signal - self.signal);
            self.noise += (1.0 - self.smoothing) * (noise - self.noise);
            self.filled += (1.0 - self.smoothing) * (1.0 - self.filled);
        }
        let noise_scale = (self.signal > 0.0).then(|| self.noise.max(0.0) / self.signal);
        let is_settled = self.filled >= SETTLED;
        NoiseScale { local_norm_sq, global_norm_sq, noise_scale, is_settled, micro_batch, global_batch }
    }
}

impl NoiseScale {
    /// Whether the step had more than one micro-batch, without which there is no estimate.
    #[doc(hidden)]
    pub fn has_two_sizes(&self) -> bool {
        self.global_batch > self.micro_batch
    }

    /// The share of compute that still helps at this global batch, from 0 to 1.
    pub fn efficiency(&self) -> Option<f64> {
        self.noise_scale.map(|scale| scale / (scale + self.global_batch))
    }

    /// The most ranks, with one such micro-batch each, at which half of the compute still helps.
    pub fn largest_useful_world_size(&self) -> Option<usize> {
        self.noise_scale.map(|scale| ((scale / self.micro_batch) as usize).max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expected_norms_give_the_exact_noise_scale() {
        let at = |batch: f64| (batch, 2.0 + 512.0 / batch);
        let scale = NoiseMeter::new(0.9).observe(at(16.0), at(256.0));
        assert!((scale.noise_scale.unwrap() - 256.0).abs() < 1e-9);
        assert!((scale.efficiency().unwrap() - 0.5).abs() < 1e-9);
        assert_eq!(scale.largest_useful_world_size(), Some(16));
    }

    #[test]
    fn the_averages_settle_after_some_of_their_spans() {
        let mut meter = NoiseMeter::new(0.98);
        assert_eq!((1..).find(|_| meter.observe((8.0, 2.0), (16.0, 1.5)).is_settled), Some(114));
        for (step, is_settled) in [(100, false), (120, true)] {
            assert_eq!(
                meter.clone().resumed_at(step).observe((8.0, 2.0), (16.0, 1.5)).is_settled,
                is_settled
            );
        }
    }

    #[test]
    fn one_batch_size_or_a_nan_gives_no_estimate() {
        let mut meter = NoiseMeter::new(0.9);
        assert_eq!(meter.observe((8.0, 1.0), (8.0, 1.0)).noise_scale, None);
        assert_eq!(meter.observe((8.0, f64::NAN), (16.0, 1.0)).noise_scale, None);
        assert_eq!(meter, NoiseMeter::new(0.9));
    }
}
