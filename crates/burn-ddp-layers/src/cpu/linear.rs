//! Matrix products of Burn's tensors.

use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use half::{bf16, f16};

use super::buffer::{Slot, Unwritten};
use super::float::Float;
use super::host::{self, Host, HostMatrix};
use super::matmul::matmul;
use super::matrix::MatMut;
use super::pairs::{Paired, RowPairs};
use super::product::Onto;
use super::simd::Isa;

/// `a · b + bias`, in f32.
pub(crate) fn product(isa: Isa, a: Tensor<2>, b: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
    product_in::<f32>(isa, a, b, bias)
}

pub(crate) fn product_in<T: Float>(
    isa: Isa,
    a: Tensor<2>,
    b: Tensor<2>,
    bias: Option<Tensor<1>>,
) -> Tensor<2> {
    let shape = [a.dims()[0], b.dims()[1]];
    let bias = bias.map(Host::new);
    let mut c = Unwritten::<T>::of(shape[0] * shape[1]);
    let onto = bias.as_deref().map_or(Onto::Zero, Onto::Bias);
    multiply(isa, a, b, onto, MatMut::new(&mut c, shape, shape[1]));
    // SAFETY: a product writes all of its result.
    host::tensor(unsafe { c.assume_written() }, &shape).typed()
}

/// `total + a · b`, in the memory of `total`.
pub(crate) fn add_product(isa: Isa, total: Option<Tensor<2>>, a: Tensor<2>, b: Tensor<2>) -> Tensor<2> {
    let Some(total) = total else { return product(isa, a, b, None) };
    let shape = total.dims();
    let mut total = Host::new(total);
    // SAFETY: the result is a tensor's values.
    let onto = unsafe { Onto::result() };
    multiply(isa, a, b, onto, MatMut::new(total.make_mut(), shape, shape[1]));
    total.into_tensor().typed()
}

fn multiply(isa: Isa, a: Tensor<2>, b: Tensor<2>, onto: Onto, c: MatMut<Slot<impl Float>>) {
    if let Some(paired) =
        isa.paired().filter(|_| b.dtype() != DType::F16 && !(a.dims().contains(&0) || b.dims().contains(&0)))
    {
        let a = Paired::new(isa, a);
        let b = HostMatrix::as_stored(AnyTensor::from(b).cast(DType::BF16).typed());
        if b.is_transposed {
            let b = Paired::new(isa, b.into_tensor().transpose());
            return matmul(paired, a.view(), b.view().transposed(), onto, c);
        }
        let rows = b.view();
        return matmul(paired, a.view(), RowPairs { rows, terms: rows.rows, run: 1 }, onto, c);
    }
    let a = HostMatrix::new(a);
    match b.dtype() {
        DType::BF16 => matmul(isa, a.view(), HostMatrix::as_stored(b).view::<bf16>(), onto, c),
        DType::F16 => matmul(isa, a.view(), HostMatrix::as_stored(b).view::<f16>(), onto, c),
        _ => matmul(isa, a.view(), HostMatrix::new(b).view::<f32>(), onto, c),
    }
}

/// The weight in one piece, so that a loop copies it at most once, and whether it is stored by columns.
pub(crate) fn prepare_weight(_: Isa, weight: Tensor<2>, _: DType) -> (Tensor<2>, bool) {
    let weight = HostMatrix::as_stored(weight);
    let is_transposed = weight.is_transposed;
    (weight.into_tensor(), is_transposed)
}
