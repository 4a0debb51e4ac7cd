//! Matrix products, which on a GPU are Burn's.

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, Tensor};
use cubecl::prelude::*;

use super::launch::{Work, element, launch};

pub(crate) fn is_cpu_runtime(device: &Device) -> bool {
    matches!(device.as_dispatch(), DispatchDevice::Cube(cube) if cube.runtime() == cubecl::RuntimeId::Cpu)
}

/// `a · b`, for equal leading dimensions.
///
/// CubeCL's CPU runtime serves tests, and takes minutes to compile and tune Burn's kernels for each shape.
/// It gets a plain loop instead.
pub(super) fn matmul<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
    if !is_cpu_runtime(&a.device()) {
        return a.matmul(b);
    }
    let (mut shape, dtype, columns) = (a.dims(), a.dtype(), b.dims()[D - 1]);
    let (rows, depth) = (shape[D - 2], std::mem::replace(&mut shape[D - 1], columns));
    let work = Work::Items(shape.iter().product());
    let [c] = launch("matmul", work, [a.into(), b.into()], [(&shape, dtype)], move |grid, [a, b], [c]| {
        multiply::launch(&grid.client, grid.count, grid.dim, a, b, c, rows, depth, columns, element(dtype));
    });
    c.typed()
}

#[cube(launch)]
fn multiply<F: Float>(
    a: &[F],
    b: &[F],
    c: &mut [F],
    rows: usize,
    depth: usize,
    columns: usize,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < c.len() {
        let row = ABSOLUTE_POS / columns;
        let first = row / rows * depth * columns + ABSOLUTE_POS % columns;
        let mut sum = 0.0f64;
        for step in 0..depth {
            sum += f64::cast_from(a[row * depth + step]) * f64::cast_from(b[first + step * columns]);
        }
        c[ABSOLUTE_POS] = F::cast_from(sum);
    }
}

/// `a · b + bias`.
pub(crate) fn product(a: Tensor<2>, b: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
    bias.into_iter().fold(matmul(a, b), |product, bias| product + bias.unsqueeze())
}

/// `total + a · b`, in f32.
pub(crate) fn add_product(total: Option<Tensor<2>>, a: Tensor<2>, b: Tensor<2>) -> Tensor<2> {
    total.into_iter().fold(matmul(a, b).cast(DType::F32), Tensor::add)
}

/// The fusion layer hides how a tensor is stored.
pub(crate) fn prepare_weight(weight: Tensor<2>) -> (Tensor<2>, bool) {
    (weight, false)
}
