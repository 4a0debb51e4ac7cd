//! Linear layers, and the plain products that other layers are built from.

use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate, allocate_shaped, exclusive, into_contiguous, view};

use super::layout::{self, allocate_padded, padded_pitch, rows, sizes, transposed};
use super::operation::{Output, like, operation, single};
use super::product::{Onto, Product};
use super::{Gpu, columns, join};
use crate::shapes::is_half;

/// The most layers that share one input: attention's query, key and value.
pub(crate) const MOST: usize = 3;

/// Weights of more bytes take longer to copy side by side than one product saves over several.
const MOST_JOINED_BYTES: usize = 32 << 20;
/// Layers share a buffer only if their widths are multiples of this, so that each one's part is aligned.
const SHARED_WIDTH: usize = 16;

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
        let layers = [w0, w1, w2].into_iter().flatten().zip([b0, b1, b2]);
        let mut start = 0;
        for (weight, bias) in joined(layers.collect()) {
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

/// A weight and a bias.
type Layer = (CubeTensor, Option<CubeTensor>);

/// One layer that gives the outputs of all `layers` side by side, or else those layers. Joining copies the weights.
/// It serves half precision, whose short products gain most from it, and whose copy has half the bytes.
fn joined(layers: Vec<Layer>) -> Vec<Layer> {
    let weights = Vec::from_iter(layers.iter().map(|(weight, _)| weight));
    let biases = Vec::from_iter(layers.iter().filter_map(|(_, bias)| bias.as_ref()));
    let bytes: usize = weights.iter().map(|weight| weight.meta.num_elements() * weight.dtype.size()).sum();
    let joins = layers.len() > 1
        && is_half(weights[0].dtype)
        && bytes <= MOST_JOINED_BYTES
        && [0, layers.len()].contains(&biases.len())
        && weights.iter().all(|weight| weight.meta.strides()[1] == 1);
    if joins { vec![join::side_by_side(&weights, &biases)] } else { layers }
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
        |index: usize| if wanted.biases[index] { Some(Shape::new([wanted.widths[index]?])) } else { None };
    let [of_w0, of_w1, of_w2] = wanted.weights.clone();
    let shapes = [wanted.x.clone(), of_w0, of_w1, of_w2, of_bias(0), of_bias(1), of_bias(2)];
    let outputs = shapes.map(|shape| Some((shape?, dtype)));
    operation("linear_backward", [dy], [x, w0, w1, w2], outputs, move |[dy], [x, weights @ ..]| {
        let dy = rows(dy);
        let dx = wanted.x.as_ref().map(|shape| input_gradient(gpu, &dy, weights, shape));
        let [dw0, dw1, dw2] = x.map_or([None, None, None], |x| weight_gradients(gpu, &dy, &rows(x), &wanted));
        let [db0, db1, db2] = bias_gradients(&dy, &wanted);
        [dx, dw0, dw1, dw2, db0, db1, db2]
    })
}

impl Wanted {
    /// Each layer's index, its first column among all outputs, and its width.
    fn layers(&self) -> Vec<(usize, usize, usize)> {
        let widths = || self.widths.iter().flatten();
        widths().enumerate().map(|(index, width)| (index, widths().take(index).sum(), *width)).collect()
    }

    fn can_share(&self) -> bool {
        self.widths.iter().flatten().all(|width| width.is_multiple_of(SHARED_WIDTH))
    }
}

fn input_gradient(gpu: Gpu, dy: &CubeTensor, weights: Each<CubeTensor>, shape: &Shape) -> CubeTensor {
    let dx = allocate_shaped(dy, shape, dy.dtype);
    let mut start = 0;
    for (weight, _) in joined(weights.into_iter().flatten().map(|weight| (weight, None)).collect()) {
        let width = sizes(&weight)[1];
        let onto = if start == 0 { Onto::Nothing } else { Onto::Output };
        let dy = layout::columns(dy, start, width);
        Product { onto, ..Product::of(&dy, &transposed(&weight)) }.write(gpu, &rows(dx.clone()));
        start += width;
    }
    dx
}

/// Neighbours of one width are one batched product. So each gradient is contiguous, as a bucket wants it.
fn weight_gradients(gpu: Gpu, dy: &CubeTensor, x: &CubeTensor, wanted: &Wanted) -> Each<CubeTensor> {
    let [samples, inputs] = sizes(x);
    let batches = gpu.cublas_lt.is_some() && wanted.can_share();
    let mut layers = wanted.layers();
    layers.retain(|(index, ..)| wanted.weights[*index].is_some());
    let mut gradients = [None, None, None];
    for run in layers.chunk_by(|first, second| batches && first.0 + 1 == second.0 && first.2 == second.2) {
        let (_, start, width) = run[0];
        let all = allocate_shaped(dy, &[run.len(), inputs, width], dy.dtype);
        let own = |number: usize| view(&all, number * inputs * width, &[inputs, width], &[width, 1]);
        if run.len() == 1 {
            Product::of(&transposed(x), &layout::columns(dy, start, width)).write(gpu, &own(0));
        } else {
            let x = view(x, 0, &[run.len(), inputs, samples], &[0, 1, layout::pitch(x, 1)]);
            let dy = view(dy, start, &[run.len(), samples, width], &[width, layout::pitch(dy, 1), 1]);
            Product::of(&x, &dy).write(gpu, &all);
        }
        run.iter().enumerate().for_each(|(number, (index, ..))| gradients[*index] = Some(own(number)));
    }
    gradients
}

/// cuBLASLt could sum these within the weight's product, but only in kernels that were written for Ampere.
fn bias_gradients(dy: &CubeTensor, wanted: &Wanted) -> Each<CubeTensor> {
    let sum = |start: usize, width: usize| {
        let sums = allocate(dy, width, dy.dtype);
        columns::sum(&layout::columns(dy, start, width), &sums);
        sums
    };
    let mut layers = wanted.layers();
    layers.retain(|(index, ..)| wanted.biases[*index]);
    let all = (layers.len() > 1 && wanted.can_share()).then(|| sum(0, sizes(dy)[1]));
    let mut gradients = [None, None, None];
    for (index, start, width) in layers {
        gradients[index] =
            Some(all.as_ref().map_or_else(|| sum(start, width), |all| view(all, start, &[width], &[1])));
    }
    gradients
}

fn output(a: &Tensor<2>, b: &Tensor<2>, dtype: DType) -> Output {
    (Shape::new([a.dims()[0], b.dims()[1]]), dtype)
}

/// Its rows are padded, since logits are as wide as a vocabulary, such as 50,257.
fn allocate_product(a: &CubeTensor, b: &CubeTensor, dtype: DType) -> CubeTensor {
    allocate_padded(a, [sizes(a)[0], sizes(b)[1]], dtype)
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
            Some(total) if total.can_mut() && layout::with_padding(&total).is_some() => (Onto::Output, total),
            Some(total) => (Onto::Output, exclusive(into_contiguous(total))),
            None => (Onto::Nothing, allocate_product(&a, &b, DType::F32)),
        };
        Product { onto, ..Product::of(&a, &b) }.write(gpu, &out);
        out
    };
    single("add_product", [a.into(), b.into()], [total.map(Into::into)], output, run).typed()
}

/// The weight in the input's `dtype`, with padded rows. The fusion layer hides how a tensor is stored, so this cannot
/// tell whether it is by columns.
pub(crate) fn prepare_weight(_: Gpu, weight: Tensor<2>, dtype: DType) -> (Tensor<2>, bool) {
    let weight = weight.cast(dtype);
    let [_, classes] = weight.dims();
    if padded_pitch(classes) == classes {
        return (weight, false);
    }
    let weight = AnyTensor::from(weight);
    let output = like(&weight);
    let padded = single("pad", [weight], [], output, move |[weight], []| {
        // A tied embedding is stored by columns, and its pitch is the model's width.
        if weight.meta.strides()[1] != 1 {
            return weight;
        }
        let padded = allocate_padded(&weight, sizes(&weight), dtype);
        join::copy(&[(weight, padded.clone())], &padded);
        padded
    });
    (padded.typed(), false)
}
