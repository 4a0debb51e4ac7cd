//! Memory for results and for scratch work.
#![allow(unsafe_code, reason = "clearing a buffer first would cost as much as many kernels do")]

use std::ops::{Deref, DerefMut};

/// The f32 values in a cache line.
pub(super) const LINE: usize = 16;

/// Values that must all be written before any is read. Debug builds fill them with NaN, so that the
/// tests notice a kernel that leaves one out.
#[allow(clippy::uninit_vec)]
pub(super) fn unwritten(len: usize) -> Vec<f32> {
    if cfg!(debug_assertions) {
        return vec![f32::NAN; len];
    }
    let mut values = Vec::with_capacity(len);
    // SAFETY: the capacity is there, f32 has no destructor, and callers write each value before reading it.
    unsafe { values.set_len(len) };
    values
}

/// A row length of at least `len`, in an odd number of cache lines. Rows that are a power of two apart
/// would all compete for the same few cache sets.
pub(super) fn spread_stride(len: usize) -> usize {
    (len.div_ceil(LINE) | 1) * LINE
}

/// Scratch memory that starts on a cache line.
pub(super) struct Scratch {
    values: Vec<f32>,
    start: usize,
}

impl Scratch {
    pub(super) fn unwritten(len: usize) -> Self {
        Self::aligned(unwritten(len + LINE), len)
    }

    pub(super) fn zeros(len: usize) -> Self {
        Self::aligned(vec![0.0; len + LINE], len)
    }

    fn aligned(mut values: Vec<f32>, len: usize) -> Self {
        let start = values.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE);
        values.truncate(start + len);
        Self { values, start }
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..]
    }
}

impl DerefMut for Scratch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..]
    }
}
