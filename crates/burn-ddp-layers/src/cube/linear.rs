//! Linear layers, and the plain products that other layers are built from.

use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, exclusive, into_contiguous};

use super::layout::{self, rows, sizes, transposed};
use super::operation::{Output, operation, single};
use super::product::{Onto, Product};
use super::{Gpu, columns};

/// The most layers that share one input: attention's query, key and value.
pub(crate) const MOST: usize = 3;

/// One value for each of the layers that share an input, and `None` past the last.
pub(crate) type Each<T> = [Option<T>; MOST];

/// The layers' outputs side by side in a tensor of `shape`, plus `residual`, which only a lone layer may have.
pub(crate) fn forward(
    gpu: Gpu,
    x: AnyTensor,
    [w0, w1, w2]: Each<AnyTensor>,
    [b0, b1, b2]: Each<AnyTensor>,
    residual: Option<AnyTensor>,
    shape: Shape,
) -> AnyTensor {
    let output = (shape.clone(), x.dtype());
    single("linear", [x], [w0, w1, w2, b0, b1, b2, residual], output, move |[x], optional| {
        let [w0, w1, w2, b0, b1, b2, residual] = optional;
        let y = allocate_shaped(&x, &shape, x.dtype);
        let x = rows(x);
        let outputs = rows(y.clone());
        let residual = residual.map(rows);
        let mut start = 0;
        for (weight, bias) in [w0, w1, w2].into_iter().flatten().zip([b0, b1, b2]) {
            let bias = bias.map(into_contiguous);
            let width = sizes(&weight)[1];
            let onto = residual.as_ref().map_or(Onto::Nothing, Onto::Matrix);
            let product = Product { onto, bias: bias.as_ref(), ..Product::of(&x, &weight) };
            product.write(gpu, &layout::columns(&outputs, start, width));
            start += width;
        }
        y
    })
}

/// What [`backward`] is asked for, by shape.
pub(crate) struct Wanted {
    pub(crate) x: Option<Shape>,
    pub(crate) weights: Each<Shape>,
    pub(crate) biases: [bool; MOST],
    /// Each layer's number of outputs.
    pub(crate) widths: Each<usize>,
}

/// The gradients of the input, of the weights and of the biases. It needs `x` for a weight's, and all `weights`
/// for the input's.
pub(crate) fn backward(
    gpu: Gpu,
    dy: AnyTensor,
    x: Option<AnyTensor>,
    [w0, w1, w2]: Each<AnyTensor>,
    wanted: Wanted,
) -> [Option<AnyTensor>; 1 + 2 * MOST] {
    let dtype = dy.dtype();
    let of_bias =
        |index: usize| wanted.widths[index].filter(|_| wanted.biases[index]).map(|len| Shape::new([len]));
    let [of_w0, of_w1, of_w2] = wanted.weights.clone();
    let shapes = [wanted.x.clone(), of_w0, of_w1, of_w2, of_bias(0), of_bias(1), of_bias(2)];
    let outputs = shapes.clone().map(|shape| Some((shape?, dtype)));
    operation("linear_backward", [dy], [x, w0, w1, w2], outputs, move |[dy], [x, weights @ ..]| {
        let gradients = shapes.map(|shape| Some(allocate_shaped(&dy, &shape?, dtype)));
        let dy = rows(dy);
        let x = x.map(|x| transposed(&rows(x)));
        let dx = gradients[0].clone().map(rows);
        let mut start = 0;
        for (index, width) in wanted.widths.into_iter().flatten().enumerate() {
            let dy = layout::columns(&dy, start, width);
            start += width;
            if let Some((dx, weight)) = dx.as_ref().zip(weights[index].as_ref()) {
                let onto = if index == 0 { Onto::Nothing } else { Onto::Output };
                Product { onto, ..Product::of(&dy, &transposed(weight)) }.write(gpu, dx);
            }
            let column_sums = gradients[1 + MOST + index].as_ref();
            match (gradients[1 + index].as_ref().zip(x.as_ref()), column_sums) {
                (Some((dw, x)), _) => Product { column_sums, ..Product::of(x, &dy) }.write(gpu, dw),
                (None, Some(sums)) => columns::sum(&dy, sums),
                (None, None) => {}
            }
        }
        gradients
    })
}

fn output(a: &Tensor<2>, b: &Tensor<2>, dtype: DType) -> Output {
    (Shape::new([a.dims()[0], b.dims()[1]]), dtype)
}

fn allocate_product(a: &CubeTensor, b: &CubeTensor, dtype: DType) -> CubeTensor {
    allocate_shaped(a, &[sizes(a)[0], sizes(b)[1]], dtype)
}

/// `a · b + bias`.
pub(crate) fn product(gpu: Gpu, a: Tensor<2>, b: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
    let output = output(&a, &b, a.dtype());
    let run = move |[a, b]: [CubeTensor; 2], [bias]: [Option<CubeTensor>; 1]| {
        let out = allocate_product(&a, &b, a.dtype);
        let bias = bias.map(into_contiguous);
        Product { bias: bias.as_ref(), ..Product::of(&a, &b) }.write(gpu, &out);
        out
    };
    single("product", [a.into(), b.into()], [bias.map(Into::into)], output, run).typed()
}

/// `total + a · b`, in the dtype of `total`, or in f32 if there is none.
pub(crate) fn add_product(gpu: Gpu, total: Option<Tensor<2>>, a: Tensor<2>, b: Tensor<2>) -> Tensor<2> {
    let output = output(&a, &b, total.as_ref().map_or(DType::F32, Tensor::dtype));
    let run = move |[a, b]: [CubeTensor; 2], [total]: [Option<CubeTensor>; 1]| {
        let (onto, out) = match total {
            Some(total) => (Onto::Output, exclusive(into_contiguous(total))),
            None => (Onto::Nothing, allocate_product(&a, &b, DType::F32)),
        };
        Product { onto, ..Product::of(&a, &b) }.write(gpu, &out);
        out
    };
    single("add_product", [a.into(), b.into()], [total.map(Into::into)], output, run).typed()
}

/// The weight in the input's `dtype`. The fusion layer hides how a tensor is stored, so this cannot tell whether it is by columns.
pub(crate) fn prepare_weight(_: Gpu, weight: Tensor<2>, dtype: DType) -> (Tensor<2>, bool) {
    (weight.cast(dtype), false)
}
