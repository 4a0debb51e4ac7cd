//! Tells a user whose model runs Burn's own layers that one import makes them faster.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn_ddp_launch::internal::say;
use burn_ddp_layers::internal::has_called;

use crate::params::Catalog;

/// Burn's modules that are slow, each with the layers that can stand in for it.
const MODULES: [(&str, &[&str]); 9] = [
    ("Conv1d", &["conv2d"]),
    ("Conv2d", &["conv2d"]),
    ("ConvTranspose1d", &["conv_transpose2d"]),
    ("ConvTranspose2d", &["conv_transpose2d"]),
    ("Linear", &["linear", "linear_cross_entropy", "lstm", "gru", "rnn", "cross_attention"]),
    ("BatchNorm", &["batch_norm"]),
    ("LayerNorm", &["layer_norm"]),
    ("RmsNorm", &["rms_norm"]),
    ("GroupNorm", &["group_norm"]),
];

/// Comes after a backward pass that has reached the parameters at `used`. Only a process's first pass is looked at.
pub(super) fn note(catalog: &Catalog, used: impl Iterator<Item = usize> + Clone) {
    static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
    if HAS_LOOKED.swap(true, Relaxed) {
        return;
    }
    let slow = MODULES.iter().filter(|(module, layers)| {
        used.clone().any(|index| catalog[index].is_in(module))
            && !layers.iter().any(|layer| has_called(layer))
    });
    let slow = Vec::from_iter(slow.map(|(module, _)| *module));
    if !slow.is_empty() {
        say::warn_for_job(format!(
            "the model runs Burn's own {}: for the fused layers, change `use burn::nn` to `use burn_ddp::nn`",
            slow.join(", ")
        ));
    }
}
