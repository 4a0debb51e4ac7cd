//! Combines the ranks' chunks in rank order, so that no result depends on who computed it.

use std::cmp::Ordering;

use burn::tensor::DType;
use half::{bf16, f16};

use crate::Reduce;

/// Elements whose running totals stay in the first-level cache.
const BLOCK: usize = 1024;

trait Lane: bytemuck::Pod {
    /// Wide enough that a mean does not overflow on the way.
    type Total: Copy + Default + PartialOrd + std::ops::Add<Output = Self::Total>;
    fn widen(self) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;
    fn divide(total: Self::Total, ranks: usize) -> Self::Total;
}

macro_rules! lanes {
    ($($dtype:pat => $type:ty, $total:ty, $narrow:expr;)*) => {
        $(impl Lane for $type {
            type Total = $total;
            #[inline(always)]
            fn widen(self) -> $total { self.into() }
            #[inline(always)]
            fn narrow(total: $total) -> Self { $narrow(total) }
            #[inline(always)]
            fn divide(total: $total, ranks: usize) -> $total { total / ranks as $total }
        })*

        /// Replaces `own` by the reduction of `parts`, in which `None` stands for `own`.
        pub(super) fn fold(dtype: DType, reduce: Reduce, parts: &[Option<&[u8]>], own: &mut [u8]) {
            match dtype {
                _ if own.is_empty() => {}
                $($dtype => fold_as::<$type>(reduce, parts, bytemuck::cast_slice_mut(own)),)*
                _ => unreachable!("the group takes only floats and integers"),
            }
        }
    };
}

lanes! {
    DType::F64 => f64, f64, f64::from;
    DType::F32 | DType::Flex32 => f32, f32, f32::from;
    DType::F16 => f16, f32, f16::from_f32;
    DType::BF16 => bf16, f32, bf16::from_f32;
    DType::I64 => i64, i128, |total| total as i64;
    DType::I32 => i32, i64, |total| total as i32;
    DType::I16 => i16, i64, |total| total as i16;
    DType::I8 => i8, i64, |total| total as i8;
    DType::U64 => u64, i128, |total| total as u64;
    DType::U32 => u32, i64, |total| total as u32;
    DType::U16 => u16, i64, |total| total as u16;
    DType::U8 => u8, i64, |total| total as u8;
}

fn fold_as<T: Lane>(reduce: Reduce, parts: &[Option<&[u8]>], own: &mut [T]) {
    let ranks = parts.len();
    match reduce {
        Reduce::Sum => fold_with(parts, own, |a, b| a + b, T::narrow),
        Reduce::Mean => fold_with(parts, own, |a, b| a + b, |total| T::narrow(T::divide(total, ranks))),
        Reduce::Max => fold_with(parts, own, larger, T::narrow),
    }
}

/// A NaN wins, and 0 wins over -0, whichever comes first.
fn larger<T: Copy + Default + PartialOrd + std::ops::Add<Output = T>>(a: T, b: T) -> T {
    match a.partial_cmp(&b) {
        Some(Ordering::Less) => b,
        Some(Ordering::Equal) if a == T::default() => a + b,
        Some(_) => a,
        None => a + b,
    }
}

fn fold_with<T: Lane>(
    parts: &[Option<&[u8]>],
    own: &mut [T],
    combine: impl Fn(T::Total, T::Total) -> T::Total,
    finish: impl Fn(T::Total) -> T,
) {
    // Two values combine alike in either order, and need no running totals.
    if let [None, Some(other)] | [Some(other), None] = parts {
        let pairs = own.iter_mut().zip(bytemuck::cast_slice::<u8, T>(other));
        return pairs.for_each(|(own, other)| *own = finish(combine(own.widen(), other.widen())));
    }
    let mut totals = [T::Total::default(); BLOCK];
    for (index, own) in own.chunks_mut(BLOCK).enumerate() {
        for (rank, part) in parts.iter().enumerate() {
            let values =
                part.map_or(&*own, |bytes| &bytemuck::cast_slice(bytes)[index * BLOCK..][..own.len()]);
            let pairs = totals.iter_mut().zip(values);
            if rank == 0 {
                pairs.for_each(|(total, value)| *total = value.widen());
            } else {
                pairs.for_each(|(total, value)| *total = combine(*total, value.widen()));
            }
        }
        own.iter_mut().zip(&totals).for_each(|(value, total)| *value = finish(*total));
    }
}
