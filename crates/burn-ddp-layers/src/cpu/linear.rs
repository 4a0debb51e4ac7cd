//! Matrix products of Burn's tensors.

use burn::tensor::Tensor;

use super::buffer::Unwritten;
use super::host::{self, Host, HostMatrix};
use super::matmul::matmul;
use super::matrix::MatMut;
use super::product::Onto;
use super::simd::Isa;

/// `a · b + bias`.
pub(crate) fn product(isa: Isa, a: Tensor<2>, b: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
    let shape = [a.dims()[0], b.dims()[1]];
    let a = HostMatrix::new(a);
    let b = HostMatrix::new(b);
    let bias = bias.map(Host::new);
    let mut c = Unwritten::new(shape[0] * shape[1]);
    let onto = bias.as_deref().map_or(Onto::Zero, Onto::Bias);
    matmul(isa, a.view(), b.view(), onto, MatMut::new(&mut c, shape, shape[1]));
    // SAFETY: a product writes all of its result.
    host::tensor(unsafe { c.assume_written() }, &shape).typed()
}

/// `total + a · b`, in the memory of `total`.
pub(crate) fn add_product(isa: Isa, total: Option<Tensor<2>>, a: Tensor<2>, b: Tensor<2>) -> Tensor<2> {
    let Some(total) = total else { return product(isa, a, b, None) };
    let shape = total.dims();
    let mut total = Host::new(total);
    let a = HostMatrix::new(a);
    let b = HostMatrix::new(b);
    // SAFETY: the result is a tensor's values.
    let onto = unsafe { Onto::result() };
    matmul(isa, a.view(), b.view(), onto, MatMut::new(total.make_mut(), shape, shape[1]));
    total.into_tensor().typed()
}

/// The weight in f32 and in one piece, so that a loop converts it only once, and whether it is stored by columns.
pub(crate) fn prepare_weight(_: Isa, weight: Tensor<2>) -> (Tensor<2>, bool) {
    let weight = HostMatrix::new(weight);
    let is_transposed = weight.is_transposed;
    (weight.into_tensor(), is_transposed)
}
