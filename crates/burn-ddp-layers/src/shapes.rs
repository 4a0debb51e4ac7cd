//! Checks and views that several layers need.

use burn::tensor::Tensor;
use burn_ddp_kernels::AnyTensor;

/// Panics unless `fits`, with both named shapes and what `rule` they break.
#[track_caller]
pub(crate) fn require(fits: bool, layer: &str, [first, second]: [(&str, &[usize]); 2], rule: &str) {
    assert!(
        fits,
        "{layer}: the {} is {:?} and the {} is {:?}, but {rule}",
        first.0, first.1, second.0, second.1
    );
}

/// A matrix with a row for each position in the leading dimensions.
pub(crate) fn rows(tensor: AnyTensor) -> Tensor<2> {
    let shape = tensor.shape();
    let (width, leading) = shape.split_last().expect("a tensor has a dimension");
    tensor.reshape(&[leading.iter().product(), *width]).typed()
}
