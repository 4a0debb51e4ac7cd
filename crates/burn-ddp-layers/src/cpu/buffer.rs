//! Memory for results and for scratch work, neither of which is cleared first.
//!
//! Clearing would cost as much as many kernels, and reading unwritten memory is unsound. So results are written
//! through slots, and scratch memory is reused.
#![allow(unsafe_code, reason = "clearing a buffer first would cost as much as many kernels do")]

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use super::float::Float;

/// The f32 values in a cache line.
pub(super) const LINE: usize = 16;
/// The most values of scratch memory that a thread keeps for its next kernel.
const MOST_KEPT: usize = 1 << 20;

/// The place of a value that may not have been written yet. It can be written, and not read.
#[repr(transparent)]
pub(crate) struct Slot<T = f32>(MaybeUninit<T>);

/// What a kernel writes to.
///
/// # Safety
/// It has the layout of its `Value`, and any of those is a valid value of it.
pub(crate) unsafe trait Target: Sized {
    type Value: Float;

    fn set(&mut self, value: Self::Value);
}

// SAFETY: it is one.
unsafe impl<T: Float> Target for T {
    type Value = T;

    #[inline(always)]
    fn set(&mut self, value: T) {
        *self = value;
    }
}

// SAFETY: it is transparent, and so is `MaybeUninit`.
unsafe impl<T: Float> Target for Slot<T> {
    type Value = T;

    #[inline(always)]
    fn set(&mut self, value: T) {
        self.0.write(value);
    }
}

#[inline(always)]
pub(super) fn as_slots<T: Target>(values: &mut [T]) -> &mut [Slot<T::Value>] {
    // SAFETY: the layouts are the same, and no slot can be made that is unwritten.
    unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), values.len()) }
}

/// Writes `value` everywhere, after which all can be read.
#[inline(always)]
pub(super) fn fill<T: Float>(slots: &mut [Slot<T>], value: f32) -> &mut [T] {
    slots.iter_mut().for_each(|slot| slot.set(T::narrow(value)));
    // SAFETY: each slot has just been written.
    unsafe { std::slice::from_raw_parts_mut(slots.as_mut_ptr().cast(), slots.len()) }
}

/// A result that has yet to be written. Debug builds fill it with NaN, so that the tests notice a kernel that leaves
/// a value out.
pub(super) struct Unwritten<T = f32>(Box<[MaybeUninit<T>]>);

impl Unwritten {
    pub(super) fn new(len: usize) -> Self {
        Self::of(len)
    }
}

impl<T: Float> Unwritten<T> {
    pub(super) fn of(len: usize) -> Self {
        let mut values = Self(Box::new_uninit_slice(len));
        if cfg!(debug_assertions) {
            fill(&mut values, f32::NAN);
        }
        values
    }

    /// # Safety
    /// Every slot must have been written.
    pub(super) unsafe fn assume_written(self) -> Vec<T> {
        // SAFETY: the caller vouches for each value.
        unsafe { self.0.assume_init() }.into_vec()
    }
}

impl<T> Deref for Unwritten<T> {
    type Target = [Slot<T>];

    #[inline(always)]
    fn deref(&self) -> &[Slot<T>] {
        // SAFETY: a slot is transparent.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) }
    }
}

impl<T> DerefMut for Unwritten<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Slot<T>] {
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

    /// Its first `len` values, in other memory if it has fewer.
    pub(super) fn room(&mut self, len: usize) -> &mut [f32] {
        if self.len < len {
            *self = Self::stale(len);
        }
        &mut self[..len]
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
