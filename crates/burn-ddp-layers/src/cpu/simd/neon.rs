//! NEON.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each needs NEON, which `P` vouches for; those that touch memory say more"
)]

use std::arch::aarch64::*;

use super::{Detected, Vector, vector};
use crate::cpu::buffer::{Slot, Target};

vector!(Neon(float32x4_t): vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl<P: Detected> Vector for Neon<P> {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enable<R>(kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "neon")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::new(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self::new(unsafe { vld1q_f32(from) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        unsafe { vst1q_f32(to, self.0) }
    }

    #[inline(always)]
    fn read_few(values: &[f32], fill: f32) -> Self {
        let lanes: [f32; 4] = std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(fill));
        // SAFETY: the array is one vector long.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    #[inline(always)]
    fn write_few(self, values: &mut [Slot]) {
        let mut lanes = [0.0; 4];
        // SAFETY: the array is one vector long.
        unsafe { self.store(lanes.as_mut_ptr()) };
        for (value, lane) in values.iter_mut().zip(lanes) {
            value.set(lane);
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self::new(unsafe { vfmaq_f32(term.0, self.0, factor.0) })
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self::new(unsafe { vbslq_f32(vcltq_f32(self.0, bound.0), then.0, otherwise.0) })
    }

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self::new(unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))) })
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe { (Self::new(vzip1q_f32(self.0, other.0)), Self::new(vzip2q_f32(self.0, other.0))) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { vaddvq_f32(self.0) }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe { vmaxvq_f32(self.0) }
    }

    /// Stable Rust has no intrinsic for it on this architecture.
    #[inline(always)]
    fn prefetch(_: *const f32) {}

    #[inline(always)]
    fn prefetch_far(_: *const f32) {}
}
