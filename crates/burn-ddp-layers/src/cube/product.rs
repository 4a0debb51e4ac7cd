//! Matrix products inside an operation: cuBLASLt's if it is there, and otherwise Burn's.

use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
use burn_ddp_kernels::cube::buffer::{allocate_shaped, into_contiguous, start, vector_size, view};
use burn_ddp_kernels::cube::team::unit_each;
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::Gpu;
use super::layout::aligned;
use crate::nvidia::cublas_lt::{CublasLt, Layout, Operands, Problem};

/// What a product is added to.
#[derive(Clone, Copy)]
pub(super) enum Onto<'a> {
    Nothing,
    /// What the output holds.
    Output,
    /// A matrix like the output.
    Matrix(&'a CubeTensor),
}

/// `a · b`, of two matrices or of two equal batches of them.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub(super) a: &'a CubeTensor,
    pub(super) b: &'a CubeTensor,
    pub(super) onto: Onto<'a>,
    /// A contiguous vector that is added to each row.
    pub(super) bias: Option<&'a CubeTensor>,
}

impl<'a> Product<'a> {
    pub(super) fn of(a: &'a CubeTensor, b: &'a CubeTensor) -> Self {
        Self { a, b, onto: Onto::Nothing, bias: None }
    }

    /// `out` must be stored by rows. It has the factors' dtype, or f32.
    pub(super) fn write(self, gpu: Gpu, out: &CubeTensor) {
        if gpu.cublas_lt.is_some_and(|library| self.in_library(library, out)) {
            return;
        }
        let a = batched(self.a);
        let b = batched(self.b);
        let out = batched(out);
        let [batch, rows, _] = out.meta.shape().dims();
        let strides = out.meta.strides();
        let is_plain = matches!(self.onto, Onto::Nothing) && self.bias.is_none();
        if is_plain && (batch == 1 || strides[0] == rows * strides[1]) {
            return in_cubecl(a, b, out);
        }
        let product = allocate_shaped(&out, out.meta.shape(), out.dtype);
        in_cubecl(a, b, product.clone());
        add(Some(&product), self.bias, self.onto, &out);
    }

    /// False if the library has no kernel for it.
    fn in_library(self, library: &'static CublasLt, out: &CubeTensor) -> bool {
        let (a, of_a) = readable(self.a, true);
        let (b, of_b) = readable(self.b, true);
        let of_out = layout(out).expect("an output is stored by rows");
        let onto = match self.onto {
            Onto::Nothing => None,
            Onto::Output => Some((out.clone(), of_out)),
            Onto::Matrix(matrix) => Some(readable(matrix, false)),
        };
        let problem = Problem {
            batch: batched(out).meta.shape()[0],
            a: of_a,
            b: of_b,
            onto: onto.as_ref().map(|(_, layout)| *layout),
            out: of_out,
            has_bias: self.bias.is_some(),
        };
        let Some(plan) = library.plan(&out.client, problem) else { return false };
        let onto = onto.as_ref().map(|(onto, _)| onto);
        let bias = self.bias.cloned().map(aligned);
        library.run(plan, Operands { a: &a, b: &b, onto, out, bias: bias.as_ref() });
        true
    }
}

/// A matrix as a batch of one.
fn batched(tensor: &CubeTensor) -> CubeTensor {
    match (&tensor.meta.shape()[..], &tensor.meta.strides()[..]) {
        (&[rows, columns], &[down, across]) => {
            view(tensor, 0, &[1, rows, columns], &[(rows * down).max(columns * across), down, across])
        }
        _ => tensor.clone(),
    }
}

/// `None` if the library cannot describe it.
fn layout(tensor: &CubeTensor) -> Option<Layout> {
    let shape = tensor.meta.shape();
    let strides = tensor.meta.strides();
    let last = shape.len() - 1;
    let pitch = |inner: usize, outer: usize| {
        let pitch = if shape[outer] == 1 { shape[inner] } else { strides[outer] };
        ((shape[inner] == 1 || strides[inner] == 1) && pitch >= shape[inner]).then_some(pitch)
    };
    let by_rows = pitch(last, last - 1);
    let batch_stride = if last == 2 && shape[0] > 1 { strides[0] } else { 0 };
    let address_bits = (start(tensor) | batch_stride) * tensor.dtype.size();
    Some(Layout {
        dtype: tensor.dtype,
        rows: shape[last - 1],
        columns: shape[last],
        is_by_columns: by_rows.is_none(),
        pitch: by_rows.or_else(|| pitch(last - 1, last))?,
        batch_stride,
        alignment: 1 << (address_bits | 256).trailing_zeros(),
    })
}

/// The tensor, or a copy that the library can describe.
fn readable(tensor: &CubeTensor, may_be_by_columns: bool) -> (CubeTensor, Layout) {
    match layout(tensor).filter(|layout| may_be_by_columns || !layout.is_by_columns) {
        Some(layout) => (tensor.clone(), layout),
        None => readable(&into_contiguous(tensor.clone()), may_be_by_columns),
    }
}

/// CubeCL's CPU runtime and wgpu's software adapters serve tests, and take minutes to compile and tune Burn's kernels
/// for each shape. They get a plain loop instead.
fn in_cubecl(a: CubeTensor, b: CubeTensor, out: CubeTensor) {
    let dtype = out.dtype;
    let identity = &a.client.properties().identity;
    let is_software = match a.device.runtime() {
        // Mesa's llvmpipe is software whatever type of device it reports.
        cubecl::RuntimeId::Wgpu => identity.physical.is_none() || identity.name.starts_with("llvmpipe"),
        runtime => runtime == cubecl::RuntimeId::Cpu,
    };
    if !is_software {
        matmul(a, b, Some(out), MatmulStrategy::default(), dtype)
            .expect("Burn has a kernel for every product");
        return;
    }
    let dtypes = [a.dtype, dtype].map(element);
    let [batch, rows, columns] = out.meta.shape().dims();
    let depth = a.meta.shape()[2];
    let (count, dim) = unit_each(&out.client, batch * rows * columns);
    let [a, b] = [a, b].map(into_contiguous);
    let [a, b, sums] = [&a, &b, &out].map(flat_arg);
    let pitch = out.meta.strides()[1];
    multiply::launch(&out.client, count, dim, a, b, sums, batch, rows, depth, columns, pitch, dtypes);
}

#[cube(launch)]
fn multiply<I: Float, O: Float>(
    a: &[I],
    b: &[I],
    out: &mut [O],
    batch: usize,
    rows: usize,
    depth: usize,
    columns: usize,
    pitch: usize,
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    let row = ABSOLUTE_POS / columns;
    if row < batch * rows {
        let first = row / rows * depth * columns + ABSOLUTE_POS % columns;
        let mut sum = 0.0f64;
        for step in 0..depth {
            sum += f64::cast_from(a[row * depth + step]) * f64::cast_from(b[first + step * columns]);
        }
        out[row * pitch + ABSOLUTE_POS % columns] = O::cast_from(sum);
    }
}

/// Which terms [`add_terms`] has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Terms {
    product: bool,
    bias: bool,
    matrix: bool,
    output: bool,
}

/// `product` is contiguous. A second matrix has no batch.
#[cube(launch)]
fn add_terms<F: Float, N: Size>(
    product: &[Vector<F, N>],
    bias: &[Vector<F, N>],
    matrix: &[Vector<F, N>],
    out: &mut [Vector<F, N>],
    len: usize,
    rows: usize,
    vectors: usize,
    matrix_pitch: usize,
    batch_stride: usize,
    pitch: usize,
    #[comptime] terms: Terms,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < len {
        let row = ABSOLUTE_POS / vectors;
        let column = ABSOLUTE_POS % vectors;
        let at = row / rows * batch_stride + row % rows * pitch + column;
        let mut sum = Vector::<f32, N>::new(0.0f32);
        if comptime![terms.product] {
            sum += Vector::cast_from(product[ABSOLUTE_POS]);
        }
        if comptime![terms.bias] {
            sum += Vector::cast_from(bias[column]);
        }
        if comptime![terms.matrix] {
            sum += Vector::cast_from(matrix[row * matrix_pitch + column]);
        }
        if comptime![terms.output] {
            sum += Vector::cast_from(out[at]);
        }
        out[at] = Vector::cast_from(sum);
    }
}

/// `out = product + bias + onto`, all of one dtype. There must be a product or a bias.
pub(super) fn add(product: Option<&CubeTensor>, bias: Option<&CubeTensor>, onto: Onto, out: &CubeTensor) {
    let out = batched(out);
    let matrix = if let Onto::Matrix(matrix) = onto { Some(matrix) } else { None };
    let terms = Terms {
        product: product.is_some(),
        bias: bias.is_some(),
        matrix: matrix.is_some(),
        output: matches!(onto, Onto::Output),
    };
    let vector = vector_size([&out].into_iter().chain(product).chain(bias).chain(matrix));
    let [batch, rows, width] = out.meta.shape().dims();
    let strides = out.meta.strides();
    let len = batch * rows * width / vector;
    let (count, dim) = unit_each(&out.client, len);
    let given = product.or(bias).expect("there is something to add");
    add_terms::launch(
        &out.client,
        count,
        dim,
        vector,
        flat_arg(given),
        flat_arg(bias.unwrap_or(given)),
        flat_arg(matrix.unwrap_or(&out)),
        flat_arg(&out),
        len,
        rows,
        width / vector,
        matrix.map_or(0, |matrix| super::layout::pitch(matrix, vector)),
        strides[0] / vector,
        strides[1] / vector,
        terms,
        element(out.dtype),
    );
}
