//! A graph of operations on tensors of four dimensions, as plain data.

use std::ffi::c_int;
use std::rc::Rc;

use burn::tensor::DType;
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::row_major;

use super::descriptor::{Description, Value, describe};
use super::ffi::*;
use crate::nvidia::holds;

/// In bytes, of every tensor that a graph is given.
pub(crate) const ALIGNMENT: usize = 16;
/// In bytes, of each part of a workspace.
const SCRATCH_ALIGNMENT: usize = 256;

/// How a tensor lies in memory. Strides are in elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Strided {
    pub(crate) shape: [usize; 4],
    pub(crate) strides: [usize; 4],
}

impl Strided {
    pub(crate) fn row_major(shape: [usize; 4]) -> Self {
        let strides = row_major(&shape);
        Self { shape, strides: std::array::from_fn(|axis| strides[axis]) }
    }

    /// The same memory, with its dimensions in this `order`.
    pub(crate) fn permuted(self, order: [usize; 4]) -> Self {
        Self { shape: order.map(|axis| self.shape[axis]), strides: order.map(|axis| self.strides[axis]) }
    }

    pub(super) fn transposed(self) -> Self {
        self.permuted([0, 1, 3, 2])
    }

    /// The elements from its first to its last.
    fn span(self) -> usize {
        1 + (0..4).map(|axis| (self.shape[axis] - 1) * self.strides[axis]).sum::<usize>()
    }
}

#[derive(Clone)]
pub(super) struct Tensor {
    pub(super) layout: Strided,
    description: Rc<Description>,
}

impl From<&Tensor> for Value {
    fn from(tensor: &Tensor) -> Self {
        tensor.description.clone().into()
    }
}

/// Where a call finds the tensors that are in memory, by their ids.
#[derive(Default)]
pub(super) struct Places {
    /// The caller's, each with the bytes that it spans.
    pub(super) operands: Vec<(i64, usize)>,
    /// Scalars on the host, each with its bits.
    pub(super) constants: Vec<(i64, u64)>,
    /// At the start of the workspace, each with its offset in bytes.
    pub(super) scratch: Vec<(i64, usize)>,
    pub(super) scratch_bytes: usize,
}

impl Places {
    /// Whether the graph would stay within these operands.
    pub(super) fn fit(&self, tensors: &[&CubeTensor]) -> bool {
        let fits = |((_, bytes), tensor): (&(i64, usize), &&CubeTensor)| holds(tensor, *bytes, ALIGNMENT);
        self.operands.len() == tensors.len() && self.operands.iter().zip(tensors).all(fits)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Storage {
    Device,
    Host,
    /// It exists only inside a kernel.
    Virtual,
}

#[derive(Default)]
pub(super) struct Graph {
    pub(super) operations: Vec<Rc<Description>>,
    pub(super) places: Places,
    /// The id of the newest tensor.
    last_id: i64,
}

impl Graph {
    fn tensor(&mut self, layout: Strided, data_type: c_int, storage: Storage) -> Tensor {
        self.last_id += 1;
        let attributes = [
            (CUDNN_ATTR_TENSOR_DATA_TYPE, Value::data_type(data_type)),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, Value::sizes(&layout.shape)),
            (CUDNN_ATTR_TENSOR_STRIDES, Value::sizes(&layout.strides)),
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, Value::Integers(vec![self.last_id])),
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Value::sizes(&[ALIGNMENT])),
            (CUDNN_ATTR_TENSOR_IS_VIRTUAL, Value::Bool(storage == Storage::Virtual)),
            (CUDNN_ATTR_TENSOR_IS_BY_VALUE, Value::Bool(storage == Storage::Host)),
        ];
        Tensor { layout, description: describe(CUDNN_BACKEND_TENSOR_DESCRIPTOR, attributes) }
    }

    /// The next of the tensors that each call is given.
    pub(super) fn operand(&mut self, layout: Strided, dtype: DType) -> Tensor {
        let tensor = self.tensor(layout, data_type(dtype), Storage::Device);
        self.places.operands.push((self.last_id, layout.span() * dtype.size()));
        tensor
    }

    /// An f32 tensor in the workspace.
    pub(super) fn scratch(&mut self, shape: [usize; 4]) -> Tensor {
        let tensor = self.tensor(Strided::row_major(shape), CUDNN_DATA_FLOAT, Storage::Device);
        self.places.scratch.push((self.last_id, self.places.scratch_bytes));
        self.places.scratch_bytes +=
            (tensor.layout.span() * size_of::<f32>()).next_multiple_of(SCRATCH_ALIGNMENT);
        tensor
    }

    /// A result that is never stored.
    pub(super) fn intermediate(&mut self, shape: [usize; 4], data_type: c_int) -> Tensor {
        self.tensor(Strided::row_major(shape), data_type, Storage::Virtual)
    }

    fn constant(&mut self, data_type: c_int, bits: u32) -> Tensor {
        let tensor = self.tensor(Strided::row_major([1; 4]), data_type, Storage::Host);
        self.places.constants.push((self.last_id, bits.into()));
        tensor
    }

    pub(super) fn float(&mut self, value: f32) -> Tensor {
        self.constant(CUDNN_DATA_FLOAT, value.to_bits())
    }

    pub(super) fn integer(&mut self, value: usize) -> Tensor {
        self.constant(CUDNN_DATA_INT32, value as u32)
    }

    pub(super) fn add(&mut self, kind: c_int, attributes: impl IntoIterator<Item = (c_int, Value)>) {
        self.operations.push(describe(kind, attributes));
    }

    fn pointwise(
        &mut self,
        mode: c_int,
        math: c_int,
        axis: Option<usize>,
        inputs: &[&Tensor],
        output: &Tensor,
    ) {
        let settings = [
            (CUDNN_ATTR_POINTWISE_MODE, Value::Enum(CUDNN_TYPE_POINTWISE_MODE, mode)),
            (CUDNN_ATTR_POINTWISE_MATH_PREC, Value::data_type(math)),
        ];
        let axis = axis.map(|axis| (CUDNN_ATTR_POINTWISE_AXIS, Value::sizes(&[axis])));
        let settings = describe(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, settings.into_iter().chain(axis));
        let ports = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        let attributes = [
            (CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, settings.into()),
            (CUDNN_ATTR_OPERATION_POINTWISE_YDESC, output.into()),
        ];
        let inputs = ports.into_iter().zip(inputs.iter().map(|input| Value::from(*input)));
        self.add(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, attributes.into_iter().chain(inputs));
    }

    /// An element-wise operation in f32. Inputs after the first are broadcast.
    pub(super) fn map_into(&mut self, mode: c_int, inputs: &[&Tensor], output: &Tensor) {
        self.pointwise(mode, CUDNN_DATA_FLOAT, None, inputs, output);
    }

    /// The same, with an intermediate result in f32.
    pub(super) fn map(&mut self, mode: c_int, inputs: &[&Tensor]) -> Tensor {
        self.map_in(CUDNN_DATA_FLOAT, mode, inputs)
    }

    /// The same in another type.
    pub(super) fn map_in(&mut self, data_type: c_int, mode: c_int, inputs: &[&Tensor]) -> Tensor {
        let output = self.intermediate(inputs[0].layout.shape, data_type);
        self.pointwise(mode, data_type, None, inputs, &output);
        output
    }

    /// Each element's index along `axis`.
    pub(super) fn indices(&mut self, like: &Tensor, axis: usize) -> Tensor {
        let output = self.intermediate(like.layout.shape, CUDNN_DATA_INT32);
        self.pointwise(CUDNN_POINTWISE_GEN_INDEX, CUDNN_DATA_FLOAT, Some(axis), &[like], &output);
        output
    }

    /// Summed in f32. Each of `b`'s heads serves an equal run of `a`'s.
    pub(super) fn product_into(&mut self, a: &Tensor, b: &Tensor, output: &Tensor) {
        let settings = [(CUDNN_ATTR_MATMUL_COMP_TYPE, Value::data_type(CUDNN_DATA_FLOAT))];
        let attributes = [
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.into()),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.into()),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, output.into()),
            (CUDNN_ATTR_OPERATION_MATMUL_DESC, describe(CUDNN_BACKEND_MATMUL_DESCRIPTOR, settings).into()),
        ];
        self.add(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, attributes);
    }

    pub(super) fn product(&mut self, a: &Tensor, b: &Tensor, data_type: c_int) -> Tensor {
        let [batch, heads, rows, _] = a.layout.shape;
        let output = self.intermediate([batch, heads, rows, b.layout.shape[3]], data_type);
        self.product_into(a, b, &output);
        output
    }

    /// Reduces the dimensions in which `output` is smaller.
    pub(super) fn reduce_into(&mut self, operator: c_int, input: &Tensor, output: &Tensor) {
        let settings = [
            (CUDNN_ATTR_REDUCTION_COMP_TYPE, Value::data_type(CUDNN_DATA_FLOAT)),
            (CUDNN_ATTR_REDUCTION_OPERATOR, Value::Enum(CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, operator)),
        ];
        let attributes = [
            (
                CUDNN_ATTR_OPERATION_REDUCTION_DESC,
                describe(CUDNN_BACKEND_REDUCTION_DESCRIPTOR, settings).into(),
            ),
            (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, input.into()),
            (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, output.into()),
        ];
        self.add(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, attributes);
    }

    pub(super) fn reduce_rows(&mut self, operator: c_int, input: &Tensor) -> Tensor {
        let [batch, heads, rows, _] = input.layout.shape;
        let output = self.intermediate([batch, heads, rows, 1], CUDNN_DATA_FLOAT);
        self.reduce_into(operator, input, &output);
        output
    }

    /// Exchanges the last two dimensions.
    pub(super) fn transpose(&mut self, input: &Tensor, data_type: c_int) -> Tensor {
        let output = self.tensor(input.layout.transposed(), data_type, Storage::Virtual);
        let attributes = [
            (CUDNN_ATTR_OPERATION_RESHAPE_XDESC, input.into()),
            (CUDNN_ATTR_OPERATION_RESHAPE_YDESC, (&output).into()),
        ];
        self.add(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, attributes);
        output
    }

    /// Ones with this `probability`, and otherwise zeros. The seed and the offset choose the stream of random numbers.
    pub(super) fn bernoulli(
        &mut self,
        shape: [usize; 4],
        probability: f64,
        [seed, offset]: &[Tensor; 2],
    ) -> Tensor {
        let output = self.intermediate(shape, CUDNN_DATA_FLOAT);
        let settings = [
            (
                CUDNN_ATTR_RNG_DISTRIBUTION,
                Value::Enum(CUDNN_TYPE_RNG_DISTRIBUTION, CUDNN_RNG_DISTRIBUTION_BERNOULLI),
            ),
            (CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, Value::Double(probability)),
        ];
        let attributes = [
            (CUDNN_ATTR_OPERATION_RNG_YDESC, (&output).into()),
            (CUDNN_ATTR_OPERATION_RNG_DESC, describe(CUDNN_BACKEND_RNG_DESCRIPTOR, settings).into()),
            (CUDNN_ATTR_OPERATION_RNG_SEED, seed.into()),
            (CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC, offset.into()),
        ];
        self.add(CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR, attributes);
        output
    }
}

pub(super) fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => CUDNN_DATA_FLOAT,
        DType::F16 => CUDNN_DATA_HALF,
        DType::BF16 => CUDNN_DATA_BFLOAT16,
        DType::I32 => CUDNN_DATA_INT32,
        DType::I64 => CUDNN_DATA_INT64,
        other => unreachable!("the layers leave {other:?} to Burn"),
    }
}
