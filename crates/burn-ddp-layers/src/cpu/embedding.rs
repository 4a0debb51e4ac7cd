//! The gradient of an embedding.

use burn::tensor::{Int, Tensor};
use burn_ddp_kernels::AnyTensor;

use super::host::{self, Host};
use super::simd::Isa;

/// Adds each row of `dy` to its token's row of a table of zeros.
pub(crate) fn backward(
    _: Isa,
    [rows, width]: [usize; 2],
    tokens: Tensor<2, Int>,
    dy: AnyTensor,
) -> AnyTensor {
    let mut table = vec![0.0; rows * width];
    let dy = Host::new(dy);
    for (token, row) in tokens.into_data().iter::<i64>().zip(dy.chunks(width)) {
        let sums = &mut table[token as usize * width..][..width];
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    host::tensor(table, &[rows, width])
}
