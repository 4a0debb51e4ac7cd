//! Convolution through cuDNN. Its results have their channels last in memory, as batch norm wants them.

use std::sync::Arc;

use burn::backend::DispatchDevice;
use burn::tensor::{Device, Shape};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate, allocate_shaped, into_contiguous};

use super::layout::{aligned, channels_last, channels_second, rows};
use super::operation::{operation, single};
use super::product::{Onto, add};
use super::{Gpu, columns};
use crate::nvidia::cudnn::Plan;
use crate::nvidia::cudnn::convolution::{Pass, Problem};

/// A convolution that cuDNN has kernels for.
#[derive(Clone)]
pub(crate) struct Convolution {
    problem: Problem,
    plans: Arc<[Arc<Plan>; 3]>,
}

impl Convolution {
    pub(crate) fn new(gpu: Gpu, device: &Device, problem: Problem) -> Option<Self> {
        let DispatchDevice::Cube(device) = device.as_dispatch() else { return None };
        Some(Self { problem, plans: gpu.cudnn?.plan_convolution(&device.client(), problem)? })
    }

    /// The inputs and the result have their channels last.
    fn run(
        &self,
        pass: Pass,
        [first, second]: [&CubeTensor; 2],
        [outer, channels, height, width]: [usize; 4],
    ) -> CubeTensor {
        let result = allocate_shaped(first, &[outer, height, width, channels], first.dtype);
        self.plans[pass as usize].run(&[first, second, &result], 1);
        result
    }

    pub(crate) fn forward(self, x: AnyTensor, weight: AnyTensor, bias: Option<AnyTensor>) -> AnyTensor {
        let output = (Shape::new(self.problem.output), self.problem.dtype);
        single("conv2d", [x, weight], [bias], output, move |[x, weight], [bias]| {
            let y = self.run(Pass::Output, [&packed(x), &packed(weight)], self.problem.output);
            if let Some(bias) = bias {
                add(None, Some(&into_contiguous(bias)), Onto::Output, &rows(y.clone()));
            }
            channels_second(y)
        })
    }

    /// The gradients of the input if there is a `weight`, of the weight if there is an `x`, and of the bias.
    pub(crate) fn backward(
        self,
        dy: AnyTensor,
        x: Option<AnyTensor>,
        weight: Option<AnyTensor>,
        wants_bias: bool,
    ) -> [Option<AnyTensor>; 3] {
        let Problem { dtype, input, weight: of_weight, .. } = self.problem;
        let outputs = [
            weight.is_some().then(|| (Shape::new(input), dtype)),
            x.is_some().then(|| (Shape::new(of_weight), dtype)),
            wants_bias.then(|| (Shape::new([of_weight[0]]), dtype)),
        ];
        operation("conv2d_backward", [dy], [x, weight], outputs, move |[dy], [x, weight]| {
            let dy = packed(dy);
            let dx = weight.map(|weight| self.run(Pass::InputGradient, [&packed(weight), &dy], input));
            let dw = x.map(|x| self.run(Pass::WeightGradient, [&packed(x), &dy], of_weight));
            let db = wants_bias.then(|| allocate(&dy, of_weight[0], dtype));
            if let Some(db) = &db {
                columns::sum(&rows(dy), db);
            }
            [dx.map(channels_second), dw.map(channels_second), db]
        })
    }
}

fn packed(tensor: CubeTensor) -> CubeTensor {
    aligned(into_contiguous(channels_last(tensor)))
}
