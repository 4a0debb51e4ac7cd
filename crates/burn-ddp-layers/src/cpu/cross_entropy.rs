//! Cross-entropy, a row at a time.

use burn::tensor::{Int, Tensor};

use super::buffer::Scratch;
use super::host::{self, Host};
use super::simd::{Isa, Vector, math, vectorized};
use super::threads;

/// Each row's loss, which is 0 where its target is negative.
pub(crate) fn losses(isa: Isa, logits: Tensor<2>, targets: Tensor<1, Int>, smoothing: f64) -> Tensor<1> {
    let [rows, classes] = logits.dims();
    let logits = Host::new(logits);
    let targets = read_targets(targets, classes);
    let mut losses = vec![0.0; rows];
    let task = threads::items_per_task(classes);
    let tasks = logits.chunks(task * classes).zip(targets.chunks(task)).zip(losses.chunks_mut(task));
    threads::for_each_with(
        tasks,
        || Scratch::stale(classes),
        |scratch, ((logits, targets), losses)| {
            for ((row, target), loss) in logits.chunks(classes).zip(targets).zip(losses) {
                scratch.copy_from_slice(row);
                *loss = vectorized!(isa, differentiate(scratch, *target, smoothing, 1.0));
            }
        },
    );
    host::tensor(losses, &[rows]).typed()
}

/// The losses, and `scale` times the gradient of their sum, in the logits' own memory if it is not shared.
pub(crate) fn losses_and_gradient(
    isa: Isa,
    logits: Tensor<2>,
    targets: Tensor<1, Int>,
    smoothing: f64,
    scale: Tensor<1>,
) -> (Tensor<1>, Tensor<2>) {
    let [rows, classes] = logits.dims();
    let mut logits = Host::new(logits);
    let scale = Host::new(scale)[0];
    let targets = read_targets(targets, classes);
    let mut losses = vec![0.0; rows];
    let task = threads::items_per_task(classes);
    let tasks =
        logits.make_mut().chunks_mut(task * classes).zip(targets.chunks(task)).zip(losses.chunks_mut(task));
    threads::for_each(tasks, |((logits, targets), losses)| {
        for ((row, target), loss) in logits.chunks_mut(classes).zip(targets).zip(losses) {
            *loss = vectorized!(isa, differentiate(row, *target, smoothing, scale));
        }
    });
    (host::tensor(losses, &[rows]).typed(), logits.into_tensor().typed())
}

fn read_targets(targets: Tensor<1, Int>, classes: usize) -> Vec<Option<usize>> {
    let check = |target: usize| {
        assert!(
            target < classes,
            "cross_entropy: a target is {target}, but there are only {classes} classes"
        );
        target
    };
    targets.into_data().iter::<i64>().map(|target| usize::try_from(target).ok().map(check)).collect()
}

/// Replaces the logits by `scale` times their gradient, and returns the loss.
#[inline(always)]
fn differentiate<V: Vector>(row: &mut [f32], target: Option<usize>, smoothing: f64, scale: f32) -> f32 {
    let Some(target) = target else {
        row.fill(0.0);
        return 0.0;
    };
    let logit = row[target];
    let classes = row.len() as f64;
    let mean_lead = if smoothing > 0.0 { math::sum_around::<V>(row, logit) / classes } else { 0.0 };
    let largest = math::exponentiate::<V>(row, 1.0);
    // The other classes are summed apart from the target, so that they keep their precision when its probability is
    // near 1.
    let own = f64::from(std::mem::take(&mut row[target]));
    let others = math::sum::<V>(row);
    let factor = f64::from(scale) / (own + others);
    let floor = f64::from(scale) * smoothing / classes;
    for at in V::starts(row.len()) {
        V::read(&row[at..]).mul_add(V::splat(factor as f32), V::splat(-floor as f32)).write(&mut row[at..]);
    }
    row[target] = (-others * factor + floor * (classes - 1.0)) as f32;
    (f64::from(largest) - f64::from(logit) + (own - 1.0 + others).ln_1p() - smoothing * mean_lead) as f32
}
