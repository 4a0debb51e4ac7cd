//! Tells a user whose model runs Burn's own layers that one import makes them faster.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn_ddp_launch::internal::say;
use burn_ddp_layers::internal::times_called;

use crate::params::Catalog;

/// Burn's modules that are slow, each with the layers that can stand in for it, and how many of it one call can serve.
const MODULES: [(&str, &[(&str, usize)]); 9] = [
    ("Conv1d", &[("conv2d", 1)]),
    ("Conv2d", &[("conv2d", 1)]),
    ("ConvTranspose1d", &[("conv_transpose2d", 1)]),
    ("ConvTranspose2d", &[("conv_transpose2d", 1)]),
    (
        "Linear",
        &[
            ("linear", 1),
            ("linear_cross_entropy", 1),
            ("lstm", 8),
            ("gru", 6),
            ("rnn", 4),
            ("cross_attention", 4),
        ],
    ),
    ("BatchNorm", &[("batch_norm", 1)]),
    ("LayerNorm", &[("layer_norm", 1)]),
    ("RmsNorm", &[("rms_norm", 1)]),
    ("GroupNorm", &[("group_norm", 1)]),
];

/// Comes after a backward pass that has reached the parameters at `used`. Only a process's first pass is looked at.
pub(super) fn note(catalog: &Catalog, used: impl Iterator<Item = usize> + Clone) {
    static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
    if HAS_LOOKED.swap(true, Relaxed) {
        return;
    }
    let slow = MODULES.iter().filter(|(module, layers)| {
        let entries = used.clone().map(|index| &catalog[index]).filter(|entry| entry.is_in(module));
        let modules =
            BTreeSet::from_iter(entries.map(|entry| entry.path.rsplit_once('.').map(|(own, _)| own)));
        modules.len() > layers.iter().map(|(layer, each)| times_called(layer) * each).sum()
    });
    let slow = Vec::from_iter(slow.map(|(module, _)| *module));
    if !slow.is_empty() {
        say::warn_for_job(format!(
            "the model runs Burn's own {}: for the fused layers, change `use burn::nn` to `use burn_ddp::nn`",
            slow.join(", ")
        ));
    }
}
