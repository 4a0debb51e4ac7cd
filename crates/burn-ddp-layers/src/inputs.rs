//! A digest of the batch that a forward pass gave the layers. Unlike a gradient, it does not depend on dropout.
//!
//! A layer only keeps a handle on its input, so a watched pass runs the same operations as any other.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use burn::tensor::{Int, Tensor, TensorData};

/// The most inputs of one kind that a watch keeps alive.
const MOST_KEPT: usize = 4;

thread_local!(static WATCHES: RefCell<Vec<Weak<Mutex<Seen>>>> = const { RefCell::new(Vec::new()) });

type Read = Box<dyn FnOnce() -> Option<TensorData> + Send>;

#[derive(Default)]
struct Seen {
    /// Inputs that no trained weight has touched.
    data: Vec<Read>,
    /// The other inputs. They stand in for a batch that has first gone through Burn's own layers.
    activations: Vec<Read>,
    targets: Vec<Read>,
    /// From the first dropout on, floats differ by rank whatever the batch.
    has_dropped: bool,
}

/// Keeps the first inputs that this thread's layers get in training, until it is dropped.
pub struct InputWatch(Arc<Mutex<Seen>>);

impl InputWatch {
    /// Starts watching.
    pub fn start() -> Self {
        let seen = Arc::default();
        WATCHES.with_borrow_mut(|watches| watches.push(Arc::downgrade(&seen)));
        Self(seen)
    }

    /// Makes all of this thread's watches keep nothing more.
    pub fn stop_all() {
        WATCHES.with_borrow_mut(Vec::clear);
    }

    /// Reads the inputs from the device, and gives a digest of those that look like a batch and one of the rest.
    /// `None` if none does.
    ///
    /// A batch has rows that differ, which positions and repeated queries do not. Targets count among the rest, since
    /// different samples can share them.
    pub fn digests(self) -> Option<[u64; 2]> {
        let seen = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let read_all = |reads: Vec<Read>| reads.into_iter().map(|read| read()).collect::<Option<Vec<_>>>();
        let inputs = read_all(if seen.data.is_empty() { seen.activations } else { seen.data })?;
        let (batches, mut rest): (Vec<_>, Vec<_>) = inputs.into_iter().partition(has_different_rows);
        rest.extend(read_all(seen.targets)?);
        (!batches.is_empty()).then(|| [digest(&batches), digest(&rest)])
    }
}

fn digest(tensors: &[TensorData]) -> u64 {
    let mut hasher = DefaultHasher::new();
    tensors.iter().for_each(|data| hasher.write(data.as_bytes()));
    hasher.finish()
}

fn has_different_rows(data: &TensorData) -> bool {
    let bytes = data.as_bytes();
    let row = bytes.len() / data.shape()[0].max(1);
    bytes[row..] != bytes[..bytes.len() - row]
}

fn for_each_watch(note: impl Fn(&mut Seen)) {
    WATCHES.with_borrow_mut(|watches| {
        watches.retain(|watch| {
            let seen = watch.upgrade();
            seen.inspect(|seen| note(&mut seen.lock().unwrap_or_else(PoisonError::into_inner))).is_some()
        });
    });
}

fn keep(kept: &mut Vec<Read>, read: impl FnOnce() -> Option<TensorData> + Send + 'static) {
    if kept.len() < MOST_KEPT {
        kept.push(Box::new(read));
    }
}

/// An embedding's float input is its table, which is left out.
pub(crate) fn note_input<const D: usize>(layer: &str, input: &Tensor<D>) {
    for_each_watch(|seen| {
        if layer != "embedding" && !seen.has_dropped && input.is_autodiff() {
            let kept = if input.is_tracked() { &mut seen.activations } else { &mut seen.data };
            let input = input.clone().without_autodiff();
            keep(kept, move || input.try_into_data().ok());
        }
    });
}

pub(crate) fn note_tokens<const D: usize>(table: &Tensor<2>, tokens: &Tensor<D, Int>) {
    for_each_watch(|seen| keep_integers(&mut seen.data, table, tokens));
}

pub(crate) fn note_targets<const D: usize>(input: &Tensor<2>, targets: &Tensor<D, Int>) {
    for_each_watch(|seen| keep_integers(&mut seen.targets, input, targets));
}

fn keep_integers<const D: usize>(kept: &mut Vec<Read>, floats: &Tensor<2>, integers: &Tensor<D, Int>) {
    if floats.is_autodiff() || integers.is_autodiff() {
        let integers = integers.clone();
        keep(kept, move || integers.try_into_data().ok());
    }
}

pub(crate) fn note_dropout() {
    for_each_watch(|seen| seen.has_dropped = true);
}
