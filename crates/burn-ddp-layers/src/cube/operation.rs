//! One operation in the queue of Burn's fusion layer.

use burn::tensor::{DType, Shape};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::{CubeTensor, queue_strided};

/// What an operation promises to give.
pub(super) type Output = (Shape, DType);

pub(super) fn like(tensor: &AnyTensor) -> Output {
    (tensor.shape(), tensor.dtype())
}

/// Queues `run`, which gets the inputs' buffers on another thread, and must give the outputs that are `Some`.
pub(super) fn operation<const R: usize, const P: usize, const O: usize>(
    name: &'static str,
    required: [AnyTensor; R],
    optional: [Option<AnyTensor>; P],
    outputs: [Option<Output>; O],
    run: impl FnOnce([CubeTensor; R], [Option<CubeTensor>; P]) -> [Option<CubeTensor>; O] + Send + 'static,
) -> [Option<AnyTensor>; O] {
    let is_given = optional.each_ref().map(Option::is_some);
    let is_promised = outputs.each_ref().map(Option::is_some);
    let run = move |buffers: Vec<CubeTensor>| {
        let mut buffers = buffers.into_iter();
        let mut next = || buffers.next().expect("each input has a buffer");
        let required = std::array::from_fn(|_| next());
        let results = run(required, is_given.map(|is_given| is_given.then(&mut next)));
        let promised = results.into_iter().zip(is_promised).filter(|(_, is_promised)| *is_promised);
        promised.map(|(result, _)| result.expect("an operation gives what it promised")).collect()
    };
    let inputs = required.into_iter().chain(optional.into_iter().flatten()).map(AnyTensor::into_dispatch);
    let mut results =
        queue_strided(name, inputs.collect(), outputs.into_iter().flatten().collect(), run).into_iter();
    is_promised
        .map(|is_promised| is_promised.then(|| AnyTensor::new(results.next().expect("it was declared"))))
}

/// The same with one output.
pub(super) fn single<const R: usize, const P: usize>(
    name: &'static str,
    required: [AnyTensor; R],
    optional: [Option<AnyTensor>; P],
    output: Output,
    run: impl FnOnce([CubeTensor; R], [Option<CubeTensor>; P]) -> CubeTensor + Send + 'static,
) -> AnyTensor {
    let [result] = operation(name, required, optional, [Some(output)], |required, optional| {
        [Some(run(required, optional))]
    });
    result.expect("it was promised")
}
