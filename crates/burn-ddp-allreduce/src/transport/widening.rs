//! Carries out a reduction as a sum or a maximum in a wider type, where a library's own would give another result than
//! shared memory's.
//!
//! | Reduction | Travels as |
//! |---|---|
//! | A mean of floats | A sum of f32, or of f64 |
//! | A maximum of floats | A maximum of i64 that are in the same order, with NaN on top |
//! | Any of integers | A sum or a maximum of i64. For a mean, an integer of 64 bits is cut into two. |

use burn::tensor::{DType, TensorData};

use crate::Reduce;
use crate::op::Op;

#[derive(Clone, Copy)]
pub(super) struct Widening {
    pub(super) reduce: Reduce,
    pub(super) dtype: DType,
    pub(super) world_size: usize,
}

impl Widening {
    /// What takes the place of `op`.
    pub(super) fn op(self, op: &Op) -> Op {
        let reduce = if self.reduce == Reduce::Max { Reduce::Max } else { Reduce::Sum };
        match op {
            Op::ReduceScatter(_, cuts) => {
                Op::ReduceScatter(reduce, cuts.iter().map(|cut| cut * self.words()).collect())
            }
            _ => Op::AllReduce(reduce),
        }
    }

    /// How many wide elements stand for one.
    fn words(self) -> usize {
        if self.reduce == Reduce::Mean && matches!(self.dtype, DType::I64 | DType::U64) { 2 } else { 1 }
    }

    pub(super) fn widen(self, data: TensorData) -> TensorData {
        match (self.dtype.is_float(), self.reduce) {
            (true, Reduce::Max) => {
                let key =
                    |value: f64| if value.is_nan() { i64::MAX } else { reorder(value.to_bits() as i64) };
                flat(data.iter().map(key).collect())
            }
            (true, _) if self.dtype == DType::F64 => data,
            (true, _) => data.convert_dtype(DType::F32),
            (false, _) if self.words() == 1 => data.convert_dtype(DType::I64),
            (false, _) => {
                let halves = |bits: i64| {
                    let high = if self.dtype.is_int() { bits >> 32 } else { (bits as u64 >> 32) as i64 };
                    [high, (bits as u32).into()]
                };
                let bits = data.as_bytes().chunks(size_of::<i64>()).map(bytemuck::pod_read_unaligned);
                flat(bits.flat_map(halves).collect())
            }
        }
    }

    /// It takes any bits, since the other ranks' parts of a scattered buffer are undefined.
    pub(super) fn narrow(self, wide: TensorData) -> TensorData {
        let divisor = if self.reduce == Reduce::Mean { self.world_size } else { 1 };
        let floats = match wide.dtype() {
            DType::F64 => divide(wide, divisor as f64),
            DType::F32 => divide(wide, divisor as f32),
            _ if self.dtype.is_float() => {
                flat(wide.iter().map(|key| f64::from_bits(reorder(key) as u64)).collect())
            }
            _ => return self.narrow_integers(&wide, divisor as i128),
        };
        floats.convert_dtype(self.dtype)
    }

    fn narrow_integers(self, wide: &TensorData, divisor: i128) -> TensorData {
        let mut bytes = Vec::new();
        let elements = wide.as_bytes().chunks(self.words() * size_of::<i64>());
        let len = elements.len();
        for element in elements {
            let words = element.chunks(size_of::<i64>()).map(bytemuck::pod_read_unaligned::<i64>);
            let total = words.fold(0, |total, word| (total << 32) + i128::from(word));
            // Its low bytes are the wrapped value. MPI and NCCL run only on little-endian machines.
            bytes.extend_from_slice(&(total / divisor).to_le_bytes()[..self.dtype.size()]);
        }
        TensorData::from_bytes_vec(bytes, [len], self.dtype)
    }
}

/// Turns a float's bits into an integer that is in the same order, and back.
fn reorder(bits: i64) -> i64 {
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

fn flat<T: burn::tensor::Element>(values: Vec<T>) -> TensorData {
    let len = values.len();
    TensorData::new(values, [len])
}

fn divide<T: bytemuck::Pod + std::ops::DivAssign>(data: TensorData, divisor: T) -> TensorData {
    let (mut bytes, shape, dtype) = data.into_parts();
    bytemuck::cast_slice_mut::<_, T>(&mut bytes).iter_mut().for_each(|value| *value /= divisor);
    TensorData::from_bytes(bytes, shape, dtype)
}
