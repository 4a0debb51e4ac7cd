//! The types that kernels read and write in place. They widen bf16 as they load it, and round as they store it.

use burn::tensor::Element;
use burn_ddp_kernels::{narrow, widen};
use bytemuck::Pod;
use half::bf16;

use super::buffer::Slot;
use super::simd::Vector;

pub(crate) trait Float: Element + Pod {
    fn widen(self) -> f32;

    fn narrow(value: f32) -> Self;

    /// As [`Vector::read_or`].
    fn read<V: Vector>(values: &[Self], fill: f32) -> V;

    /// As [`Vector::write`].
    fn write<V: Vector>(vector: V, to: &mut [Slot<Self>]);
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn read<V: Vector>(values: &[Self], fill: f32) -> V {
        if values.len() < V::LANES {
            return V::read_few(values, fill);
        }
        // SAFETY: the slice is long enough.
        unsafe { V::load(values.as_ptr()) }
    }

    #[inline(always)]
    fn write<V: Vector>(vector: V, to: &mut [Slot]) {
        if to.len() < V::LANES {
            return vector.write_few(to);
        }
        // SAFETY: the slice is long enough.
        unsafe { vector.store(to.as_mut_ptr().cast()) }
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        widen(self)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        narrow(value)
    }

    // In the first branch of each, the length is a constant.
    #[inline(always)]
    fn read<V: Vector>(values: &[Self], fill: f32) -> V {
        match values.get(..V::LANES) {
            Some(whole) => V::read_bf16(whole, fill),
            None => V::read_bf16(values, fill),
        }
    }

    #[inline(always)]
    fn write<V: Vector>(vector: V, to: &mut [Slot<Self>]) {
        match to.get_mut(..V::LANES) {
            Some(whole) => vector.write_bf16(whole),
            None => vector.write_bf16(to),
        }
    }
}

/// `with_float!(dtype, |T| body)` evaluates `body` with `T` as bf16 if `dtype` is, and otherwise as f32.
macro_rules! with_float {
    ($dtype:expr, |$float:ident| $body:expr) => {
        if $dtype == burn::tensor::DType::BF16 {
            type $float = half::bf16;
            $body
        } else {
            type $float = f32;
            $body
        }
    };
}
pub(crate) use with_float;
