//! Memory for results and for scratch work, neither of which is cleared first.
//!
//! Clearing would cost as much as many kernels, and reading unwritten memory is unsound. So results are written
//! through slots, and scratch memory is reused.
#![allow(unsafe_code, reason = "clearing a buffer first would cost as much as many kernels do")]

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

/// The f32 values in a cache line.
pub(super) const LINE: usize = 16;
/// The most values of scratch memory that a thread keeps for its next kernel.
const MOST_KEPT: usize = 1 << 20;

/// The place of an f32 that may not have been written yet. It can be written, and not read.
#[repr(transparent)]
pub(crate) struct Slot(MaybeUninit<f32>);

/// What a kernel writes to.
///
/// # Safety
/// It has the layout of an f32, and any f32 is a valid value of it.
pub(crate) unsafe trait Target: Sized {
    fn set(&mut self, value: f32);
}

// SAFETY: it is one.
unsafe impl Target for f32 {
    #[inline(always)]
    fn set(&mut self, value: f32) {
        *self = value;
    }
}

// SAFETY: it is transparent, and so is `MaybeUninit`.
unsafe impl Target for Slot {
    #[inline(always)]
    fn set(&mut self, value: f32) {
        self.0.write(value);
    }
}

/// Writes `value` everywhere, after which all can be read.
#[inline(always)]
pub(super) fn fill(slots: &mut [Slot], value: f32) -> &mut [f32] {
    slots.iter_mut().for_each(|slot| slot.set(value));
    // SAFETY: each slot has just been written.
    unsafe { std::slice::from_raw_parts_mut(slots.as_mut_ptr().cast(), slots.len()) }
}

/// A result that has yet to be written. Debug builds fill it with NaN, so that the tests notice a kernel that leaves
/// a value out.
pub(super) struct Unwritten(Box<[MaybeUninit<f32>]>);

impl Unwritten {
    pub(super) fn new(len: usize) -> Self {
        let mut values = Self(Box::new_uninit_slice(len));
        if cfg!(debug_assertions) {
            fill(&mut values, f32::NAN);
        }
        values
    }

    /// # Safety
    /// Every slot must have been written.
    pub(super) unsafe fn assume_written(self) -> Vec<f32> {
        // SAFETY: the caller vouches for each value.
        unsafe { self.0.assume_init() }.into_vec()
    }
}

impl Deref for Unwritten {
    type Target = [Slot];

    #[inline(always)]
    fn deref(&self) -> &[Slot] {
        // SAFETY: a slot is transparent.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) }
    }
}

impl DerefMut for Unwritten {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Slot] {
        // SAFETY: a slot is transparent.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), self.0.len()) }
    }
}

/// A row length of at least `len`, in an odd number of cache lines. Rows that are a power of two apart
/// would all compete for the same few cache sets.
pub(super) fn spread_stride(len: usize) -> usize {
    (len.div_ceil(LINE) | 1) * LINE
}

thread_local! {
    /// Scratch memory that this thread's kernels have finished with, oldest first.
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// Scratch memory that starts on a cache line.
pub(super) struct Scratch {
    values: Vec<f32>,
    start: usize,
    len: usize,
}

impl Scratch {
    /// Its values are what an earlier kernel left, or in debug builds NaN.
    pub(super) fn stale(len: usize) -> Self {
        let mut values = SPARE.with_borrow_mut(|spare| {
            let fitting = (0..spare.len()).filter(|at| spare[*at].len() >= len + LINE);
            let smallest = fitting.min_by_key(|at| spare[*at].len());
            smallest.map_or_else(|| vec![0.0; len + LINE], |at| spare.remove(at))
        });
        if cfg!(debug_assertions) {
            values[..len + LINE].fill(f32::NAN);
        }
        let start = values.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE);
        Self { values, start, len }
    }

    pub(super) fn zeros(len: usize) -> Self {
        let mut scratch = Self::stale(len);
        scratch.fill(0.0);
        scratch
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.values.len() > MOST_KEPT {
            return;
        }
        SPARE.with_borrow_mut(|spare| {
            spare.push(std::mem::take(&mut self.values));
            while spare.iter().map(Vec::len).sum::<usize>() > MOST_KEPT {
                spare.remove(0);
            }
        });
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..][..self.len]
    }
}

impl DerefMut for Scratch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..][..self.len]
    }
}
