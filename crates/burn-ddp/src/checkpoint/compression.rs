//! PowerSGD's state in a checkpoint. Every rank's file has its own errors, and the first copy's have the right factors.

use std::ops::Range;

use burn::tensor::TensorData;

use super::access::Open;
use super::manifest::Manifest;
use super::pieces::{Index, POWER_SGD, Pieces};
use crate::params::{Compression, ErrorFeedback, Feedback, Layout};

fn error_kind(copy: usize) -> String {
    format!("{POWER_SGD}error.{copy}")
}

/// A factor belongs to the elements that it was found for.
fn right_kind(elements: &Range<usize>) -> String {
    format!("{POWER_SGD}right.{}-{}", elements.start, elements.end)
}

pub(super) fn add_to(pieces: &mut Pieces, Compression { copy, feedback, .. }: Compression, layout: &Layout) {
    let flat = |values: Vec<f32>| {
        let len = values.len();
        TensorData::new(values, [len])
    };
    for (index, Feedback { error, right }) in feedback {
        let path = &layout.catalog[index].path;
        let own = layout.own_range(index);
        pieces.add(&error_kind(copy), Some(own.start), path, flat(error));
        if copy == 0 && !right.is_empty() {
            pieces.add(&right_kind(&own), None, path, flat(right));
        }
    }
}

/// The state for `copy` of `copies`, from the replica at `position` of a checkpoint that had `saved_copies`.
///
/// The saved errors are dealt out to the new copies in turn, which keeps their sum.
pub(super) fn read(
    open: Open,
    manifest: &Manifest,
    position: usize,
    saved_copies: usize,
    (copy, copies): (usize, usize),
    layout: &Layout,
) -> Result<Compression, String> {
    let sources: Vec<_> = (copy..saved_copies).step_by(copies).collect();
    let files_of_a_copy = (manifest.files.len() / saved_copies.max(1)).max(1);
    let is_wanted = |file: usize| file < files_of_a_copy || sources.contains(&(file / files_of_a_copy));
    let stored = Index::open(open, manifest, position, is_wanted)?;
    let floats = |data: TensorData| data.iter::<f32>().collect::<Vec<_>>();

    let mut feedback = ErrorFeedback::new();
    for index in layout.catalog.weights() {
        let path = &layout.catalog[index].path;
        let own = layout.own_range(index);
        if own.is_empty() || !stored.has(&error_kind(0), path) {
            continue;
        }
        let mut error = vec![0.0; own.len()];
        for source in &sources {
            let part = floats(stored.read(&error_kind(*source), path, own.clone(), &[own.len()])?);
            error.iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
        }
        let right = if stored.has(&right_kind(&own), path) {
            floats(stored.read(&right_kind(&own), path, 0..0, &[])?)
        } else {
            Vec::new()
        };
        feedback.insert(index, Feedback { error, right });
    }
    Ok(Compression { copy, copies, feedback })
}
