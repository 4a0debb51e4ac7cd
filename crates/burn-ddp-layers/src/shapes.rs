//! Checks and views that several layers need.

use burn::tensor::{DType, Tensor};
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

#[track_caller]
pub(crate) fn check_linear(layer: &str, input: &[usize], weight: [usize; 2], bias: Option<&Tensor<1>>) {
    let rule = "the input's last size must be the weight's first";
    require(input.last() == Some(&weight[0]), layer, [("input", input), ("weight", &weight)], rule);
    if let Some(bias) = bias.map(Tensor::dims) {
        let rule = "the bias must be as long as the weight's last size";
        require(bias[0] == weight[1], layer, [("bias", &bias), ("weight", &weight)], rule);
    }
}

pub(crate) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::BF16 | DType::F16)
}
