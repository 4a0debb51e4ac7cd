//! Matrix products, which are Burn's.

use burn::tensor::{DType, Tensor};

/// `a · b + bias`.
pub(crate) fn product(a: Tensor<2>, b: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
    burn::tensor::module::linear(a, b, bias)
}

/// `total + a · b`, in f32.
pub(crate) fn add_product(total: Option<Tensor<2>>, a: Tensor<2>, b: Tensor<2>) -> Tensor<2> {
    total.into_iter().fold(a.matmul(b).cast(DType::F32), Tensor::add)
}

/// The fusion layer hides how a tensor is stored.
pub(crate) fn prepare_weight(weight: Tensor<2>) -> (Tensor<2>, bool) {
    (weight, false)
}
