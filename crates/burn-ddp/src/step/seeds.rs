//! Seeds the device's generator. Its state cannot be saved, so each step starts it afresh.

use burn::tensor::Device;

use crate::params::Progress;
use crate::seed::{self, Purpose};

pub(super) fn start_step(device: &Device, rank: usize, progress: &Progress) {
    device.seed(seed::derive(progress.seed, Purpose::Step, [rank as u64, progress.step]));
}
