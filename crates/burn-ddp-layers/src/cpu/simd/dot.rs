//! The instruction that multiplies [pairs](crate::cpu::pairs) of bf16, and its form in software.

use std::cell::Cell;

thread_local!(static IS_SIMULATED: Cell<bool> = const { Cell::new(false) });

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dot {
    /// `VDPBF16PS`, of AVX512-BF16.
    #[cfg(target_arch = "x86_64")]
    Native,
    Software,
}

/// Has the layers within `run` multiply bf16 in pairs on any processor, slowly. It is for tests.
pub fn with_software_bf16<T>(run: impl FnOnce() -> T) -> T {
    let before = IS_SIMULATED.replace(true);
    let result = run();
    IS_SIMULATED.set(before);
    result
}

impl Dot {
    /// `None` if f32 is as fast.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub(super) fn of(name: super::Name) -> Option<Self> {
        if IS_SIMULATED.get() {
            return Some(Self::Software);
        }
        #[cfg(target_arch = "x86_64")]
        if name == super::Name::Avx512 && super::x86::has_fast_bf16() {
            return Some(Self::Native);
        }
        None
    }
}

#[inline(always)]
pub(super) fn of_vectors<V: super::Vector>(vectors: [V; 3]) -> V {
    let [left, right, mut sums] = [vectors[0].lanes(), vectors[1].lanes(), vectors[2].lanes()];
    in_software(&mut sums[..V::LANES], &left, &right);
    V::read(&sums)
}

/// As Intel's manual defines it: the upper halves first, each step rounded once, and subnormal numbers as zero.
#[inline(never)]
fn in_software(sums: &mut [f32], left: &[f32], right: &[f32]) {
    let flush = |value: f32| if value.is_subnormal() { 0f32.copysign(value) } else { value };
    for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
        for shift in [0, 16] {
            let half = |pair: &f32| flush(f32::from_bits(pair.to_bits() << shift & 0xffff_0000));
            *sum = flush(half(left).mul_add(half(right), flush(*sum)));
        }
    }
}
