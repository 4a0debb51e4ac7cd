//! One vector type for each instruction set, and the choice between them at run time.
//!
//! A kernel is written once, over [`Vector`], and entered through [`vectorized!`]. Everything that it
//! calls on vectors must be `#[inline(always)]`, closures included: a function that stays out of line
//! is compiled without the instruction set, and is many times slower.
//!
//! We do not use `pulp` or `macerator`, because neither can transpose in registers.
#![allow(unsafe_code, reason = "vector instructions have no safe interface")]

pub(crate) mod dot;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use std::ops::{Add, Div, Mul, Sub};

use half::bf16;

use self::dot::Dot;
use super::buffer::{LINE, Slot, Target, as_slots};
use super::float::Float;

/// An instruction set that this processor has. Only [`Isa::available`] makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Isa {
    name: Name,
    /// How it multiplies pairs of bf16, if a layer's products are to use them.
    dot: Option<Dot>,
    /// Whether the factors that products get hold pairs.
    is_paired: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "each architecture makes only its own")]
pub(crate) enum Name {
    Avx512,
    Avx2,
    Neon,
}

impl Isa {
    /// The widest comes first.
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        let sets: [Option<Name>; _] = [
            #[cfg(target_arch = "x86_64")]
            x86::has_avx512().then_some(Name::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::has_avx2().then_some(Name::Avx2),
            #[cfg(target_arch = "aarch64")]
            std::arch::is_aarch64_feature_detected!("neon").then_some(Name::Neon),
        ];
        sets.into_iter().flatten().map(|name| Self { name, dot: None, is_paired: false })
    }

    pub(crate) fn name(self) -> Name {
        self.name
    }

    /// For a layer in bf16.
    pub(crate) fn for_bf16(self) -> Self {
        Self { dot: Dot::of(self.name), ..self }
    }

    /// The same for factors that hold pairs, if the layer is to use them.
    pub(crate) fn paired(self) -> Option<Self> {
        self.dot.map(|_| Self { is_paired: true, ..self })
    }

    /// `None` if the factors hold f32.
    pub(crate) fn dot(self) -> Option<Dot> {
        self.dot.filter(|_| self.is_paired)
    }
}

/// `vectorized!(isa, kernel(arguments))` calls `kernel::<V>` with the vector type of `isa`.
macro_rules! vectorized {
    ($isa:expr, $kernel:ident$(::<$size:ident>)?($($argument:expr),* $(,)?)) => {{
        use $crate::cpu::simd::{self, Name, Vector as _};
        #[derive(Clone, Copy)]
        struct Proof;
        // SAFETY: it is used only below, each time for the instruction set that an `Isa` names.
        unsafe impl simd::Detected for Proof {}
        match $isa.name() {
            #[cfg(target_arch = "x86_64")]
            Name::Avx512 => simd::x86::Avx512::<Proof>::enable(
                #[inline(always)]
                || $kernel::<simd::x86::Avx512<Proof> $(, $size)?>($($argument),*),
            ),
            #[cfg(target_arch = "x86_64")]
            Name::Avx2 => simd::x86::Avx2::<Proof>::enable(
                #[inline(always)]
                || $kernel::<simd::x86::Avx2<Proof> $(, $size)?>($($argument),*),
            ),
            #[cfg(target_arch = "aarch64")]
            Name::Neon => simd::neon::Neon::<Proof>::enable(
                #[inline(always)]
                || $kernel::<simd::neon::Neon<Proof> $(, $size)?>($($argument),*),
            ),
            _ => unreachable!("this architecture has no such instruction set"),
        }
    }};
}
pub(crate) use vectorized;

/// The parameter of every vector type, so that safe code cannot name one whose instructions the processor lacks.
///
/// # Safety
/// A type may be the parameter only of vectors whose instruction set this processor has. It may claim AVX512-BF16 only
/// if the processor has that too.
pub(crate) unsafe trait Detected: Copy {
    #[cfg(target_arch = "x86_64")]
    const HAS_BF16: bool = false;
}

/// A register of f32 values.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    const REGISTERS: usize;

    /// Runs `kernel` in a function of its own that is compiled for this instruction set.
    fn enable<R>(kernel: impl FnOnce() -> R) -> R;

    fn splat(value: f32) -> Self;

    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load(from: *const f32) -> Self;

    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store(self, to: *mut f32);

    /// `values`, which are fewer than `LANES`, and then `fill`.
    fn read_few(values: &[f32], fill: f32) -> Self;

    /// Fills `values`, which are fewer than `LANES`.
    fn write_few(self, values: &mut [Slot]);

    /// `values`, which are at most `LANES`, and then `fill`.
    #[inline(always)]
    fn read_bf16(values: &[bf16], fill: f32) -> Self {
        read_each(values, fill)
    }

    /// Fills `values`, which are at most `LANES`.
    #[inline(always)]
    fn write_bf16(self, values: &mut [Slot<bf16>]) {
        write_each(self, values);
    }

    /// Rounds both to bf16, and gives each lane the [pair](super::pairs) of them.
    #[inline(always)]
    fn pair(self, next: Self) -> Self {
        let bits = |value| u32::from(bf16::narrow(value).to_bits());
        let [low, high] = [self.lanes(), next.lanes()];
        Self::read(&std::array::from_fn::<_, LINE, _>(|at| {
            f32::from_bits(bits(low[at]) | bits(high[at]) << 16)
        }))
    }

    /// `self * factor + term`, rounded once.
    fn mul_add(self, factor: Self, term: Self) -> Self;

    /// As `mul_add`, where each lane of `self` and `factor` holds a pair of bf16, and both products are added.
    #[inline(always)]
    fn dot_pairs(self, factor: Self, term: Self) -> Self {
        dot::of_vectors([self, factor, term])
    }

    /// `then` where `self < bound`, and `otherwise` elsewhere, as where either is NaN.
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self;

    /// Moves each lane's lowest nine bits up into the sign and exponent.
    fn shift_into_exponent(self) -> Self;

    /// Alternates the lanes of the two: first their lower halves, then their upper halves.
    fn zip(self, other: Self) -> (Self, Self);

    /// Transposes a square of `LANES` rows, if this instruction set has a quicker way than `zip`. Each side is given by
    /// its start and its stride. Returns false if it has none.
    ///
    /// # Safety
    /// The whole square must be readable at `from`, and writable at `to`.
    #[inline(always)]
    unsafe fn transpose_square(_from: (*const f32, usize), _to: (*mut f32, usize)) -> bool {
        false
    }

    fn sum(self) -> f32;

    fn largest(self) -> f32;

    /// Asks for the line of any address, valid or not, in the first-level cache.
    fn prefetch(address: *const f32);

    /// The same, in the second-level cache.
    fn prefetch_far(address: *const f32);

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// Its lanes, and then zeros.
    #[inline(always)]
    fn lanes(self) -> [f32; LINE] {
        let mut lanes = [0.0; LINE];
        self.write(&mut lanes);
        lanes
    }

    /// The first `LANES` of `values`, or all of them and then `fill`.
    #[inline(always)]
    fn read_or(values: &[impl Float], fill: f32) -> Self {
        Float::read(values, fill)
    }

    #[inline(always)]
    fn read(values: &[impl Float]) -> Self {
        Self::read_or(values, 0.0)
    }

    /// Writes as many lanes as fit.
    #[inline(always)]
    fn write(self, values: &mut [impl Target]) {
        Float::write(self, as_slots(values));
    }

    /// Where each vector of `len` values starts.
    #[inline(always)]
    fn starts(len: usize) -> std::iter::StepBy<std::ops::Range<usize>> {
        (0..len).step_by(Self::LANES)
    }
}

/// [`Vector::read_bf16`], a lane at a time.
#[inline(always)]
fn read_each<V: Vector>(values: &[bf16], fill: f32) -> V {
    let mut lanes = [fill; LINE];
    lanes.iter_mut().zip(values).for_each(|(lane, value)| *lane = value.widen());
    V::read(&lanes)
}

/// [`Vector::write_bf16`], a lane at a time.
#[inline(always)]
fn write_each<V: Vector>(vector: V, values: &mut [Slot<bf16>]) {
    values.iter_mut().zip(vector.lanes()).for_each(|(value, lane)| value.set(bf16::narrow(lane)));
}

/// Declares a vector type, and implements the four operators with the given intrinsics.
macro_rules! vector {
    ($vector:ident($register:ty): $add:ident, $sub:ident, $mul:ident, $div:ident) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $vector<P: Detected>($register, std::marker::PhantomData<P>);

        impl<P: Detected> $vector<P> {
            #[inline(always)]
            fn new(register: $register) -> Self {
                Self(register, std::marker::PhantomData)
            }
        }

        vector!($vector, Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);
    };
    ($vector:ident, $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl<P: Detected> std::ops::$operator for $vector<P> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: `P` vouches for the instruction set.
                Self::new(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}
use vector;

/// A copy that is quick for a few values, where a call to `memcpy` is not.
#[inline(always)]
pub(crate) fn copy<V: Vector>(from: &[impl Float], to: &mut [impl Target]) {
    let to = &mut to[..from.len()];
    for at in V::starts(from.len()) {
        V::read(&from[at..]).write(&mut to[at..]);
    }
}
