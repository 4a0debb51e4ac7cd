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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::{self, Isa, vectorized};

    #[inline(always)]
    fn there_and_back<V: Vector>(values: &[f32], halves: &mut [bf16], widened: &mut [f32]) {
        simd::copy::<V>(values, halves);
        simd::copy::<V>(halves, widened);
    }

    #[test]
    fn vectors_of_any_length_round_as_the_half_crate_does() {
        let lowers = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
        let all = (0..=0xffff).flat_map(|upper: u32| lowers.map(|lower| f32::from_bits(upper << 16 | lower)));
        let all = Vec::from_iter(all);
        for isa in Isa::available() {
            for values in all.chunks(37) {
                let (mut halves, mut widened) = ([bf16::ZERO; 37], [0.0; 37]);
                vectorized!(isa, there_and_back(values, &mut halves, &mut widened));
                for (value, widened) in values.iter().zip(widened) {
                    assert_eq!(
                        widened.to_bits(),
                        u32::from(bf16::from_f32(*value).to_bits()) << 16,
                        "{isa:?}"
                    );
                }
            }
        }
    }
}
