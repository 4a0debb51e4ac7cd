//! Sums of gradients in fixed point. Integers add up to the same bits in any order.
//!
//! CUDA keeps them on the device. Every other GPU goes through the host, since it may have no 64-bit integers.

use std::ops::Range;

use burn::tensor::{DType, Device, FloatDType, Int, IntDType, Tensor, TensorData};

use crate::arguments::Piece;
pub use crate::cpu::fixed::Squares;
use crate::{AnyTensor, cpu, is_like_cuda};

/// The integer that stands for 1. It leaves a resolution of 1.5e-11.
const ONE: f64 = (1u64 << 36) as f64;
/// A sum below this does not wrap. An i64 holds 1.3e8, which leaves room for the rounding of a check.
pub const RANGE: f64 = 1e8;

/// A flat buffer of sums. They wrap, so the caller must check that they stay within [`RANGE`].
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "there is one for each parameter")]
pub enum Fixed {
    /// In host memory.
    Host(Vec<i64>),
    /// As i64 on a GPU.
    Device(Tensor<1, Int>),
}

impl Fixed {
    /// Zeros, for values that are on `device`.
    pub fn zeros(len: usize, device: &Device) -> Self {
        if is_like_cuda(device) { Self::Device(device_zeros(len, device)) } else { Self::Host(vec![0; len]) }
    }

    /// Adds `weight * values`, each rounded on its own. Also returns the largest absolute value, as one f32.
    pub fn add_values(self, values: AnyTensor, weight: f64) -> (Self, Tensor<1>) {
        match self {
            Self::Host(mut sums) => {
                let largest = cpu::fixed::add(&mut sums, values, weight * ONE);
                (Self::Host(sums), Tensor::from_data([largest], (&Device::flex(), DType::F32)))
            }
            Self::Device(sums) => {
                let values = values.cast(DType::F32).flat();
                let largest = values.clone().abs().max();
                let terms = values.mul_scalar(weight * ONE).round().cast(IntDType::I64);
                (Self::Device(sums + terms), largest)
            }
        }
    }

    /// Adds the `range` of a tensor that [`into_tensor`](Self::into_tensor) has made.
    #[must_use]
    pub fn add_sums(self, other: Tensor<1, Int>, range: Range<usize>) -> Self {
        match self {
            _ if range.is_empty() => self,
            Self::Host(mut sums) => {
                let other = other.into_data();
                let other = &other.as_slice::<i64>().expect("sums travel as i64")[range];
                sums.iter_mut().zip(other).for_each(|(sum, other)| *sum = sum.wrapping_add(*other));
                Self::Host(sums)
            }
            Self::Device(sums) => Self::Device(sums + other.slice(range)),
        }
    }

    /// One buffer of the `pieces` of `sources`, which are for values on `device`.
    pub fn join(sources: &[Self], pieces: &[Piece], device: &Device) -> Self {
        let range = |piece: &Piece| piece.from.map(|(source, at)| (&sources[source], at..at + piece.len));
        if is_like_cuda(device) {
            let part = |piece| match range(piece) {
                Some((source, range)) => source.clone().into_tensor().slice(range),
                None => device_zeros(piece.len, device),
            };
            return Self::Device(Tensor::cat(pieces.iter().map(part).collect(), 0));
        }
        let len = pieces.iter().map(|piece| piece.len).sum();
        crate::make_room(len * size_of::<i64>());
        let mut joined = Vec::with_capacity(len);
        for piece in pieces {
            match range(piece) {
                Some((Self::Host(sums), range)) => joined.extend_from_slice(&sums[range]),
                Some((Self::Device(_), _)) => unreachable!("a device's sums are all in one place"),
                None => joined.resize(joined.len() + piece.len, 0),
            }
        }
        Self::Host(joined)
    }

    /// The sums as i64, for a collective.
    pub fn into_tensor(self) -> Tensor<1, Int> {
        match self {
            Self::Host(sums) => {
                let len = sums.len();
                Tensor::from_data(TensorData::new(sums, [len]), (&Device::flex(), DType::I64))
            }
            Self::Device(sums) => sums,
        }
    }

    /// The sums divided by `weight`, as floats on `device`.
    pub fn into_mean(self, weight: f64, dtype: DType, device: &Device) -> Tensor<1> {
        let factor = 1.0 / (weight * ONE);
        let mean = match self {
            Self::Host(sums) if sums.is_empty() => return Tensor::empty([0], (device, dtype)),
            Self::Device(sums) if sums.dims() == [0] => return Tensor::empty([0], (device, dtype)),
            Self::Host(sums) => AnyTensor::from_data(cpu::fixed::scaled(&sums, factor, dtype), device),
            Self::Device(sums) => sums.cast(FloatDType::F32).mul_scalar(factor).into(),
        };
        mean.cast(dtype).flat()
    }
}

fn device_zeros(len: usize, device: &Device) -> Tensor<1, Int> {
    match len {
        0 => Tensor::empty([0], (device, DType::I64)),
        _ => Tensor::zeros([len], (device, DType::I64)),
    }
}
