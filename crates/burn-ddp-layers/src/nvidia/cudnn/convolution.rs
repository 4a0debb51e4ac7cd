//! The three passes of a convolution, as graphs. Images and weights have their channels last, and no padding.

use burn::tensor::DType;

use super::descriptor::{Value, describe};
use super::ffi::*;
use super::graph::{Graph, Strided};

/// A convolution, summed in f32. Shapes have their channels second, as Burn's do. cuDNN works the groups out from them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub(crate) dtype: DType,
    pub(crate) input: [usize; 4],
    pub(crate) weight: [usize; 4],
    pub(crate) output: [usize; 4],
    /// The padding on each side.
    pub(crate) padding: [usize; 2],
    pub(crate) stride: [usize; 2],
    pub(crate) dilation: [usize; 2],
}

/// A pass, named for what it computes. Its operands are what it reads, and then that result.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Pass {
    /// From the input and the weight.
    Output,
    /// From the weight and the output's gradient.
    InputGradient,
    /// From the input and the output's gradient.
    WeightGradient,
}

impl Problem {
    pub(super) fn graph(self, pass: Pass) -> Graph {
        let (kind, operands, [window, alpha, beta]) = match pass {
            Pass::Output => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                [
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, self.input),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, self.weight),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, self.output),
                ],
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                ],
            ),
            Pass::InputGradient => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                [
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, self.weight),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, self.output),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, self.input),
                ],
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                ],
            ),
            Pass::WeightGradient => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                [
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, self.input),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, self.output),
                    (CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, self.weight),
                ],
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                ],
            ),
        };
        let settings = [
            (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, Value::data_type(CUDNN_DATA_FLOAT)),
            (
                CUDNN_ATTR_CONVOLUTION_CONV_MODE,
                Value::Enum(CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION),
            ),
            (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Value::sizes(&[2])),
            (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Value::sizes(&self.padding)),
            (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Value::sizes(&self.padding)),
            (CUDNN_ATTR_CONVOLUTION_DILATIONS, Value::sizes(&self.dilation)),
            (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Value::sizes(&self.stride)),
        ];
        let mut graph = Graph::default();
        let tensors = operands
            .map(|(port, shape)| (port, Value::from(&graph.operand(channels_last(shape), self.dtype))));
        let others = [
            (window, describe(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, settings).into()),
            (alpha, Value::Float(1.0)),
            (beta, Value::Float(0.0)),
        ];
        graph.add(kind, tensors.into_iter().chain(others));
        graph
    }
}

fn channels_last([outer, channels, height, width]: [usize; 4]) -> Strided {
    Strided::row_major([outer, height, width, channels]).permuted([0, 3, 1, 2])
}
