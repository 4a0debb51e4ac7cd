//! AVX-512 and AVX2.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each needs its instruction set, which `P` vouches for; those that touch memory say more"
)]

use std::arch::x86_64::*;
use std::sync::LazyLock;

use half::bf16;

use super::{Detected, Vector, vector};
use crate::cpu::buffer::Slot;

pub(super) fn has_avx512() -> bool {
    // Each of these implies AVX512-F.
    has_avx2() && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl")
}

/// AMD's cores multiply twice as many bf16 as f32 values a cycle. Intel's have the instruction on fewer ports.
pub(super) fn has_fast_bf16() -> bool {
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
    is_x86_feature_detected!("avx512bf16") && *IS_AMD
}

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

vector!(Avx512(__m512): _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl<P: Detected> Avx512<P> {
    #[inline(always)]
    fn mask(lanes: usize) -> __mmask16 {
        ((1u32 << lanes.min(16)) - 1) as __mmask16
    }

    /// Each lane's upper half is its value in bf16, as `narrow` rounds it.
    #[inline(always)]
    fn rounded(self) -> __m512i {
        unsafe {
            let bits = _mm512_castps_si512(self.0);
            let is_odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), is_odd);
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0);
            _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(1 << 22))
        }
    }
}

impl<P: Detected> Vector for Avx512<P> {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enable<R>(kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx2,fma")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512vl,avx2,fma")]
        fn with_bf16<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { if P::HAS_BF16 { with_bf16(kernel) } else { enabled(kernel) } }
    }

    #[inline(always)]
    fn dot_pairs(self, factor: Self, term: Self) -> Self {
        if !P::HAS_BF16 {
            return super::dot::of_vectors([self, factor, term]);
        }
        // SAFETY: both types are 512 bits of any value.
        let [left, right] = unsafe { std::mem::transmute::<[__m512; 2], [__m512bh; 2]>([self.0, factor.0]) };
        Self::new(unsafe { _mm512_dpbf16_ps(term.0, left, right) })
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::new(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self::new(unsafe { _mm512_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    fn read_few(values: &[f32], fill: f32) -> Self {
        // SAFETY: the mask keeps it within the slice.
        Self::new(unsafe {
            _mm512_mask_loadu_ps(_mm512_set1_ps(fill), Self::mask(values.len()), values.as_ptr())
        })
    }

    #[inline(always)]
    fn write_few(self, values: &mut [Slot]) {
        // SAFETY: the mask keeps it within the slice.
        unsafe { _mm512_mask_storeu_ps(values.as_mut_ptr().cast(), Self::mask(values.len()), self.0) }
    }

    #[inline(always)]
    fn read_bf16(values: &[bf16], fill: f32) -> Self {
        let mask = Self::mask(values.len());
        // SAFETY: the mask keeps it within the slice.
        unsafe {
            let read = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, values.as_ptr().cast()));
            let fill = _mm512_castps_si512(_mm512_set1_ps(fill));
            Self::new(_mm512_castsi512_ps(_mm512_mask_slli_epi32::<16>(fill, mask, read)))
        }
    }

    #[inline(always)]
    fn write_bf16(self, values: &mut [Slot<bf16>]) {
        // SAFETY: the mask keeps it within the slice.
        unsafe {
            let halves = _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(self.rounded()));
            _mm256_mask_storeu_epi16(values.as_mut_ptr().cast(), Self::mask(values.len()), halves);
        }
    }

    #[inline(always)]
    fn pair(self, next: Self) -> Self {
        const UPPER_HALVES: __mmask32 = 0xaaaa_aaaa;
        unsafe {
            let low = _mm512_srli_epi32::<16>(self.rounded());
            Self::new(_mm512_castsi512_ps(_mm512_mask_blend_epi16(UPPER_HALVES, low, next.rounded())))
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self::new(unsafe { _mm512_fmadd_ps(self.0, factor.0, term.0) })
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        let below = unsafe { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, bound.0) };
        Self::new(unsafe { _mm512_mask_blend_ps(below, otherwise.0, then.0) })
    }

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self::new(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe {
            let lower = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let upper = _mm512_add_epi32(lower, _mm512_set1_epi32(8));
            (
                Self::new(_mm512_permutex2var_ps(self.0, lower, other.0)),
                Self::new(_mm512_permutex2var_ps(self.0, upper, other.0)),
            )
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { _mm512_reduce_add_ps(self.0) }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe { _mm512_reduce_max_ps(self.0) }
    }

    #[inline(always)]
    fn prefetch(address: *const f32) {
        Avx2::<P>::prefetch(address);
    }

    #[inline(always)]
    fn prefetch_far(address: *const f32) {
        Avx2::<P>::prefetch_far(address);
    }
}

vector!(Avx2(__m256): _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

impl<P: Detected> Avx2<P> {
    #[inline(always)]
    fn mask(lanes: usize) -> __m256i {
        let lanes = lanes.min(8) as i32;
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
    }

    #[inline(always)]
    fn halves(self) -> (__m128, __m128) {
        unsafe { (_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0)) }
    }
}

impl<P: Detected> Vector for Avx2<P> {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn enable<R>(kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::new(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self::new(unsafe { _mm256_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    fn read_few(values: &[f32], fill: f32) -> Self {
        let mask = Self::mask(values.len());
        // SAFETY: the mask keeps it within the slice.
        let read = unsafe { _mm256_maskload_ps(values.as_ptr(), mask) };
        Self::new(unsafe { _mm256_blendv_ps(_mm256_set1_ps(fill), read, _mm256_castsi256_ps(mask)) })
    }

    #[inline(always)]
    fn write_few(self, values: &mut [Slot]) {
        // SAFETY: the mask keeps it within the slice.
        unsafe { _mm256_maskstore_ps(values.as_mut_ptr().cast(), Self::mask(values.len()), self.0) }
    }

    #[inline(always)]
    fn read_bf16(values: &[bf16], fill: f32) -> Self {
        if values.len() < Self::LANES {
            return super::read_each(values, fill);
        }
        // SAFETY: the slice is long enough.
        let read = unsafe { _mm256_cvtepu16_epi32(_mm_loadu_si128(values.as_ptr().cast())) };
        Self::new(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<16>(read)) })
    }

    #[inline(always)]
    fn write_bf16(self, values: &mut [Slot<bf16>]) {
        if values.len() < Self::LANES {
            return super::write_each(self, values);
        }
        // SAFETY: the slice is long enough.
        unsafe {
            let bits = _mm256_castps_si256(self.0);
            let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), is_odd);
            let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0));
            let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(1 << 22));
            let halves = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan));
            let halves =
                _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_storeu_si128(values.as_mut_ptr().cast(), halves);
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self::new(unsafe { _mm256_fmadd_ps(self.0, factor.0, term.0) })
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self::new(unsafe {
            _mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, bound.0))
        })
    }

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self::new(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))) })
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe {
            // These two work within each half of a register.
            let low = _mm256_unpacklo_ps(self.0, other.0);
            let high = _mm256_unpackhi_ps(self.0, other.0);
            (
                Self::new(_mm256_permute2f128_ps::<0x20>(low, high)),
                Self::new(_mm256_permute2f128_ps::<0x31>(low, high)),
            )
        }
    }

    /// The loads pair row `r` with row `r + 4`, so no shuffle has to cross between the halves of a register.
    #[inline(always)]
    unsafe fn transpose_square(
        (from, from_stride): (*const f32, usize),
        (to, to_stride): (*mut f32, usize),
    ) -> bool {
        for left in [0, 4] {
            // SAFETY: the processor has AVX2, and the caller vouches for both squares.
            unsafe {
                let mut rows = [_mm256_setzero_ps(); 4];
                for (row, pair) in rows.iter_mut().enumerate() {
                    let upper = from.add(row * from_stride + left);
                    *pair = _mm256_loadu2_m128(upper.add(4 * from_stride), upper);
                }
                let low = [_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])];
                let high = [_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])];
                for (column, [first, second]) in [(left, low), (left + 2, high)] {
                    _mm256_storeu_ps(to.add(column * to_stride), _mm256_shuffle_ps::<0x44>(first, second));
                    _mm256_storeu_ps(
                        to.add((column + 1) * to_stride),
                        _mm256_shuffle_ps::<0xee>(first, second),
                    );
                }
            }
        }
        true
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let (low, high) = self.halves();
        unsafe {
            let four = _mm_add_ps(low, high);
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        let (low, high) = self.halves();
        unsafe {
            let four = _mm_max_ps(low, high);
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn prefetch(address: *const f32) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_far(address: *const f32) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
