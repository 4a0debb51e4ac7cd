//! Packing on the CPU.

use std::ops::{Add, Mul};

use burn::tensor::{DType, Element, Tensor};
use half::{bf16, f16};

use super::{Host, TASK, spread, task_lengths, widest};
use crate::AnyTensor;
use crate::arguments::{Pack, SquaredNorm};

/// Independent partial sums, which let the compiler vectorise a sum without reordering it.
const LANES: usize = 16;
/// Small enough to stay in the first-level cache between the norm's read and the copy's.
const BLOCK: usize = 2048;

trait Real: Element + bytemuck::Pod + Send + Sync {
    /// The type that arithmetic on it is done in.
    type Wide: Real<Wide = Self::Wide> + Add<Output = Self::Wide> + Mul<Output = Self::Wide>;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn exact(self) -> f64;
    fn rounded(value: f64) -> Self::Wide;
}

macro_rules! real {
    ($($type:ty, $wide:ty, $narrow:expr;)*) => {$(
        impl Real for $type {
            type Wide = $wide;
            #[inline(always)]
            fn widen(self) -> $wide { self.into() }
            #[inline(always)]
            fn narrow(wide: $wide) -> Self { $narrow(wide) }
            #[inline(always)]
            fn exact(self) -> f64 { self.into() }
            #[inline(always)]
            fn rounded(value: f64) -> $wide { value as $wide }
        }
    )*};
}
real! {
    f32, f32, f32::from;
    f64, f64, f64::from;
    f16, f32, f16::from_f32;
    bf16, f32, bf16::from_f32;
}

macro_rules! with_real {
    ($dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            DType::F64 => {
                type $name = f64;
                $body
            }
            DType::F16 => {
                type $name = f16;
                $body
            }
            DType::BF16 => {
                type $name = bf16;
                $body
            }
            _ => {
                type $name = f32;
                $body
            }
        }
    };
}

pub(crate) fn run(pack: Pack, bucket: Tensor<1>) -> (Tensor<1>, SquaredNorm) {
    let device = bucket.device();
    let dtype = bucket.dtype();
    let mut bucket = Host::new(bucket);
    let sources: Vec<_> = pack.sources.into_iter().map(Host::new).collect();
    let sums = with_real!(dtype, Out => {
        let mut rest = bucket.write::<Out>();
        let mut tasks = Vec::new();
        for piece in &pack.pieces {
            for (index, len) in task_lengths(piece.len).enumerate() {
                let from = piece.from.map(|(source, at)| (&sources[source], at + index * TASK));
                tasks.push((rest.split_off_mut(..len).expect("pieces tile the bucket"), from));
            }
        }
        spread(tasks, |(out, from)| match from {
            Some((source, at)) => with_real!(source.0.dtype(), In => {
                let source = &source.read::<In>()[at..at + out.len()];
                widest(#[inline(always)] || mix(source, out, pack.keep, pack.scale))
            }),
            None => fade(out, pack.keep),
        })
    });
    (bucket.into_flat(&device), SquaredNorm::Host(sums.iter().sum()))
}

pub(crate) fn squared_norm(tensor: AnyTensor) -> f64 {
    if tensor.elements() == 0 {
        return 0.0;
    }
    let host = Host::new(tensor);
    with_real!(host.0.dtype(), In => {
        let tasks = host.read::<In>().chunks(TASK).collect();
        spread(tasks, |task: &[In]| task.chunks(BLOCK).map(sum_of_squares).sum::<f64>()).iter().sum()
    })
}

#[inline(always)]
fn mix<In: Real, Out: Real>(source: &[In], out: &mut [Out], keep: f64, scale: f64) -> f64 {
    let overwrite = keep == 0.0;
    let keep = Out::rounded(keep);
    let scale = Out::rounded(scale);
    let mut sum = 0.0;
    for (source, out) in source.chunks(BLOCK).zip(out.chunks_mut(BLOCK)) {
        let pairs = out.iter_mut().zip(source.iter().map(|x| Out::rounded(x.exact()) * scale));
        for (out, x) in pairs {
            *out = Out::narrow(if overwrite { x } else { out.widen() * keep + x });
        }
        sum += sum_of_squares(source);
    }
    sum
}

fn fade<Out: Real>(out: &mut [Out], keep: f64) -> f64 {
    if keep == 0.0 {
        out.fill(bytemuck::Zeroable::zeroed());
    } else if keep != 1.0 {
        let keep = Out::rounded(keep);
        out.iter_mut().for_each(|out| *out = Out::narrow(out.widen() * keep));
    }
    0.0
}

#[inline(always)]
fn sum_of_squares<In: Real>(values: &[In]) -> f64 {
    let (rows, tail) = values.as_chunks::<LANES>();
    let mut lanes = [In::rounded(0.0); LANES];
    for row in rows {
        for (lane, value) in lanes.iter_mut().zip(row) {
            *lane = *lane + value.widen() * value.widen();
        }
    }
    let sum: f64 = lanes.iter().map(|lane| lane.exact()).sum();
    let square = |value: &In| value.exact() * value.exact();
    // Finite values can overflow f32 when squared, and must not be mistaken for infinite ones.
    if sum.is_finite() { sum + tail.iter().map(square).sum::<f64>() } else { values.iter().map(square).sum() }
}
