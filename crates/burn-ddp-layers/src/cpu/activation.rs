//! Activations. Backward works in the memory of the gradient that it is given.

use burn_ddp_kernels::AnyTensor;

use super::buffer::{Slot, Unwritten};
use super::float::{Float, with_float};
use super::host::{self, Host};
use super::simd::{Isa, Vector, math, vectorized};
use super::threads::{self, TASK_ELEMENTS};
use crate::arguments::{Curve, TANH_CUBIC, TANH_LINEAR};

/// `curve(x)`, times `factor` if there is one.
pub(crate) fn forward(isa: Isa, curve: impl Function, x: AnyTensor, factor: Option<AnyTensor>) -> AnyTensor {
    with_float!(x.dtype(), |T| forward_in::<T>(isa, curve, x, factor))
}

fn forward_in<T: Float>(
    isa: Isa,
    curve: impl Function,
    x: AnyTensor,
    factor: Option<AnyTensor>,
) -> AnyTensor {
    let shape = x.shape();
    let x = Host::<T>::of(x);
    let factor = factor.map(Host::<T>::of);
    let mut y = Unwritten::<T>::of(x.len());
    threads::for_each(y.chunks_mut(TASK_ELEMENTS).enumerate(), |(task, y)| {
        let range = task * TASK_ELEMENTS..task * TASK_ELEMENTS + y.len();
        let factor = factor.as_deref().map(|factor| &factor[range.clone()]);
        vectorized!(isa, apply(curve, &x[range], factor, y));
    });
    // SAFETY: each task has written all of its chunk.
    host::tensor(unsafe { y.assume_written() }, &shape)
}

/// The gradients of `x` and of `factor`.
pub(crate) fn backward(
    isa: Isa,
    curve: impl Function,
    dy: AnyTensor,
    x: AnyTensor,
    factor: Option<AnyTensor>,
) -> (AnyTensor, Option<AnyTensor>) {
    with_float!(x.dtype(), |T| backward_in::<T>(isa, curve, dy, x, factor))
}

fn backward_in<T: Float>(
    isa: Isa,
    curve: impl Function,
    dy: AnyTensor,
    x: AnyTensor,
    factor: Option<AnyTensor>,
) -> (AnyTensor, Option<AnyTensor>) {
    let shape = x.shape();
    let mut gradient = Host::<T>::of(dy);
    let x = Host::<T>::of(x);
    let factor = factor.map(Host::<T>::of);
    assert!(gradient.len() == x.len() && factor.as_ref().is_none_or(|factor| factor.len() == x.len()));
    let mut factor_gradient = Unwritten::<T>::of(factor.as_deref().map_or(0, <[T]>::len));
    let mut factor_parts = factor
        .iter()
        .flat_map(|factor| factor.chunks(TASK_ELEMENTS))
        .zip(factor_gradient.chunks_mut(TASK_ELEMENTS));
    let tasks = gradient.make_mut().chunks_mut(TASK_ELEMENTS).zip(x.chunks(TASK_ELEMENTS));
    threads::for_each(tasks.map(|task| (task, factor_parts.next())), |((gradient, x), factor)| {
        vectorized!(isa, differentiate(curve, gradient, x, factor));
    });
    // SAFETY: it is empty, or as long as `x`, and then each task has written all of its chunk.
    let factor_gradient = unsafe { factor_gradient.assume_written() };
    (gradient.into_tensor(), factor.is_some().then(|| host::tensor(factor_gradient, &shape)))
}

pub(crate) trait Function: Copy + Sync {
    /// Its value and its derivative.
    fn at<V: Vector>(self, x: V) -> (V, V);
}

impl Function for Curve {
    #[inline(always)]
    fn at<V: Vector>(self, x: V) -> (V, V) {
        let (gate, slope) = gate(self, x);
        (x * gate, x.mul_add(slope, gate))
    }
}

/// The activations that need a kernel only on the CPU, since on a GPU Burn fuses them.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Plain {
    Sigmoid,
    Tanh,
    /// With the slope below zero.
    LeakyRelu(f32),
    Relu6,
}

impl Function for Plain {
    #[inline(always)]
    fn at<V: Vector>(self, x: V) -> (V, V) {
        let [zero, one, six] = [V::zero(), V::splat(1.0), V::splat(6.0)];
        match self {
            Self::Sigmoid => math::sigmoid(x),
            Self::Tanh => math::tanh(x),
            Self::LeakyRelu(slope) => {
                let slope = x.if_below(zero, V::splat(slope), one);
                (x * slope, slope)
            }
            Self::Relu6 => (
                x.if_below(zero, zero, six.if_below(x, six, x)),
                x.if_below(zero, zero, six.if_below(x, zero, one)),
            ),
        }
    }
}

/// Each curve is `x` times a gate. This gives the gate and its derivative.
#[inline(always)]
fn gate<V: Vector>(curve: Curve, x: V) -> (V, V) {
    match curve {
        Curve::Gelu => math::normal(x),
        Curve::Silu => math::sigmoid(x),
        Curve::TanhGelu => {
            let linear = V::splat(TANH_LINEAR);
            let square = x * x;
            let (gate, slope) = math::sigmoid(x * square.mul_add(V::splat(TANH_CUBIC), linear));
            (gate, slope * square.mul_add(V::splat(3.0 * TANH_CUBIC), linear))
        }
    }
}

#[inline(always)]
fn apply<V: Vector>(
    curve: impl Function,
    x: &[impl Float],
    factor: Option<&[impl Float]>,
    y: &mut [Slot<impl Float>],
) {
    for at in V::starts(x.len()) {
        let x = V::read(&x[at..]);
        let mut value = curve.at(x).0;
        if let Some(factor) = factor {
            value = value * V::read(&factor[at..]);
        }
        value.write(&mut y[at..]);
    }
}

#[inline(always)]
fn differentiate<V: Vector>(
    curve: impl Function,
    gradient: &mut [impl Float],
    x: &[impl Float],
    mut factor: Option<(&[impl Float], &mut [Slot<impl Float>])>,
) {
    for at in V::starts(x.len()) {
        let x = V::read(&x[at..]);
        let mut dy = V::read(&gradient[at..]);
        let (value, slope) = curve.at(x);
        if let Some((factor, factor_gradient)) = &mut factor {
            (dy * value).write(&mut factor_gradient[at..]);
            dy = dy * V::read(&factor[at..]);
        }
        (dy * slope).write(&mut gradient[at..]);
    }
}
