//! cuDNN's part. It takes only tensors whose channels are last.

use std::ffi::{c_char, c_int};

use crate::recording;
use crate::values::{Type, Values, misbehave, use_workspace};

const BAD_PARAM: c_int = 2000;
const CHANNELS_LAST: c_int = 1;
/// The one algorithm that repeats its bits and keeps f32. The double suggests two others before it.
const ALGORITHM: c_int = 1;
const WORKSPACE: usize = 1024;

/// An image or a weight, as `[outer, channels, height, width]`.
#[derive(Default, Clone, Copy)]
struct Tensor {
    of: Type,
    shape: [usize; 4],
}

impl Tensor {
    fn place(&self, [outer, channel, down, across]: [usize; 4]) -> usize {
        let [_, channels, height, width] = self.shape;
        ((outer * height + down) * width + across) * channels + channel
    }

    fn set(&mut self, format: c_int, of: c_int, shape: [c_int; 4]) -> c_int {
        let of = [(0, Type::F32), (2, Type::F16), (9, Type::Bf16)].into_iter().find(|(code, _)| *code == of);
        let Some((_, of)) = of.filter(|_| format == CHANNELS_LAST && shape.iter().all(|len| *len > 0)) else {
            return BAD_PARAM;
        };
        *self = Self { of, shape: shape.map(|len| len as usize) };
        0
    }
}

#[derive(Default)]
struct Window {
    padding: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
}

impl Window {
    fn output(&self, input: &Tensor, weight: &Tensor) -> [usize; 4] {
        let [height, width] = [0, 1].map(|axis| {
            let reach = (weight.shape[2 + axis] - 1) * self.dilation[axis] + 1;
            (input.shape[2 + axis] + 2 * self.padding[axis] - reach) / self.stride[axis] + 1
        });
        [input.shape[0], weight.shape[0], height, width]
    }
}

#[repr(C)]
#[derive(Default)]
struct Suggestion {
    algorithm: c_int,
    status: c_int,
    time: f32,
    workspace: usize,
    determinism: c_int,
    math: c_int,
    reserved: [c_int; 3],
}

fn suggest(count: &mut c_int, suggestions: &mut [Suggestion; 3]) {
    *count = 3;
    *suggestions = [(0, 0, 1), (2, 1, 2), (ALGORITHM, 1, 1)].map(|(algorithm, determinism, math)| {
        Suggestion { algorithm, determinism, math, ..Suggestion::default() }
    });
}

/// One call of a pass. Its tensors are the input, the weight and the output, or their gradients.
struct Call<'a> {
    name: &'static str,
    tensors: [(&'a Tensor, usize); 3],
    /// Which of them it writes.
    result: usize,
    window: &'a Window,
    algorithm: c_int,
    workspace: (usize, usize),
    factors: [f32; 2],
}

impl Call<'_> {
    fn run(self) -> c_int {
        let [input, weight, output] = self.tensors.map(|(tensor, _)| tensor);
        let fits = output.shape == self.window.output(input, weight)
            && input.shape[1] == weight.shape[1] * self.window.groups
            && [weight.of, output.of] == [input.of; 2];
        if !fits || self.algorithm != ALGORITHM || self.workspace.1 < WORKSPACE || self.factors != [1.0, 0.0]
        {
            return BAD_PARAM;
        }
        if recording::is_on() {
            recording::note(format_args!("library {}", self.name));
            return 0;
        }
        use_workspace(self.workspace.0, self.workspace.1);
        let values = self.tensors.map(|(tensor, address)| Values { address, of: tensor.of });
        let mut sums = vec![0.0; self.tensors[self.result].0.shape.iter().product()];
        let [first, second] = [1, 2].map(|further| (self.result + further) % 3);
        self.each_term(|places| {
            sums[places[self.result]] +=
                values[first].get(places[first]) * values[second].get(places[second]);
        });
        let error = misbehave();
        sums.into_iter().enumerate().for_each(|(at, sum)| values[self.result].set(at, sum * error));
        0
    }

    /// Gives the places in all three tensors of each product that the forward pass has.
    fn each_term(&self, mut term: impl FnMut([usize; 3])) {
        let [input, weight, output] = self.tensors.map(|(tensor, _)| tensor);
        let window = self.window;
        let [filters, channels, kernel_height, kernel_width] = weight.shape;
        let source = |axis: usize, pixel: usize, tap: usize| {
            let padded = pixel * window.stride[axis] + tap * window.dilation[axis];
            padded.checked_sub(window.padding[axis]).filter(|at| *at < input.shape[2 + axis])
        };
        let pairs = |outer: usize, inner: usize| (0..outer * inner).map(move |at| (at / inner, at % inner));
        for (image, filter) in pairs(output.shape[0], filters) {
            let first_channel = filter / (filters / window.groups) * channels;
            for (down, across) in pairs(output.shape[2], output.shape[3]) {
                for (tap_down, tap_across) in pairs(kernel_height, kernel_width) {
                    let Some((row, column)) = source(0, down, tap_down).zip(source(1, across, tap_across))
                    else {
                        continue;
                    };
                    let from = input.place([image, first_channel, row, column]);
                    let tap = weight.place([filter, 0, tap_down, tap_across]);
                    let to = output.place([image, filter, down, across]);
                    (0..channels).for_each(|channel| term([from + channel, tap + channel, to]));
                }
            }
        }
    }
}

crate::exports! {
    fn cudnnGetVersion() -> usize { 91_900 }
    fn cudnnGetErrorString(_: c_int) -> *const c_char { c"the double refused the call".as_ptr() }
    fn cudnnCreate(handle: &mut usize) { *handle = 1; }
    fn cudnnSetStream(_: usize, _: usize) {}

    fn cudnnCreateTensorDescriptor(tensor: &mut *mut Tensor) { *tensor = Box::into_raw(Box::default()); }
    fn cudnnSetTensor4dDescriptor(tensor: &mut Tensor, format: c_int, of: c_int, n: c_int, c: c_int, h: c_int, w: c_int) -> c_int {
        tensor.set(format, of, [n, c, h, w])
    }
    fn cudnnDestroyTensorDescriptor(_: Box<Tensor>) {}

    fn cudnnCreateFilterDescriptor(weight: &mut *mut Tensor) { *weight = Box::into_raw(Box::default()); }
    fn cudnnSetFilter4dDescriptor(weight: &mut Tensor, of: c_int, format: c_int, k: c_int, c: c_int, h: c_int, w: c_int) -> c_int {
        weight.set(format, of, [k, c, h, w])
    }
    fn cudnnDestroyFilterDescriptor(_: Box<Tensor>) {}

    fn cudnnCreateConvolutionDescriptor(window: &mut *mut Window) { *window = Box::into_raw(Box::default()); }
    fn cudnnSetConvolution2dDescriptor(
        window: &mut Window, pad_down: c_int, pad_across: c_int, stride_down: c_int, stride_across: c_int,
        dilation_down: c_int, dilation_across: c_int, mode: c_int, sums_in: c_int,
    ) -> c_int {
        let [padding, stride, dilation] = [[pad_down, pad_across], [stride_down, stride_across], [dilation_down, dilation_across]]
            .map(|pair| pair.map(|size| size as usize));
        *window = Window { padding, stride, dilation, groups: 1 };
        // A cross-correlation, summed in f32.
        if [mode, sums_in] == [1, 0] { 0 } else { BAD_PARAM }
    }
    fn cudnnSetConvolutionGroupCount(window: &mut Window, groups: c_int) { window.groups = groups as usize; }
    fn cudnnSetConvolutionMathType(_: &Window, _: c_int) {}
    fn cudnnDestroyConvolutionDescriptor(_: Box<Window>) {}
    fn cudnnGetConvolution2dForwardOutputDim(
        window: &Window, input: &Tensor, weight: &Tensor, n: &mut c_int, c: &mut c_int, h: &mut c_int, w: &mut c_int,
    ) {
        [*n, *c, *h, *w] = window.output(input, weight).map(|len| len as c_int);
    }

    fn cudnnGetConvolutionForwardAlgorithm_v7(_: usize, _: usize, _: usize, _: usize, _: usize, _: c_int, count: &mut c_int, all: &mut [Suggestion; 3]) {
        suggest(count, all);
    }
    fn cudnnGetConvolutionBackwardDataAlgorithm_v7(_: usize, _: usize, _: usize, _: usize, _: usize, _: c_int, count: &mut c_int, all: &mut [Suggestion; 3]) {
        suggest(count, all);
    }
    fn cudnnGetConvolutionBackwardFilterAlgorithm_v7(_: usize, _: usize, _: usize, _: usize, _: usize, _: c_int, count: &mut c_int, all: &mut [Suggestion; 3]) {
        suggest(count, all);
    }
    fn cudnnGetConvolutionForwardWorkspaceSize(_: usize, _: usize, _: usize, _: usize, _: usize, _: c_int, bytes: &mut usize) {
        *bytes = WORKSPACE;
    }
    fn cudnnGetConvolutionBackwardDataWorkspaceSize(_: usize, _: usize, _: usize, _: usize, _: usize, _: c_int, bytes: &mut usize) {
        *bytes = WORKSPACE;
    }
    fn cudnnGetConvolutionBackwardFilterWorkspaceSize(_: usize, _: usize, _: usize, _: usize, _: usize, _: c_int, bytes: &mut usize) {
        *bytes = WORKSPACE;
    }

    fn cudnnConvolutionForward(
        _: usize, alpha: &f32, of_x: &Tensor, x: usize, of_w: &Tensor, w: usize, window: &Window, algorithm: c_int,
        workspace: usize, bytes: usize, beta: &f32, of_y: &Tensor, y: usize,
    ) -> c_int {
        let tensors = [(of_x, x), (of_w, w), (of_y, y)];
        let workspace = (workspace, bytes);
        let factors = [*alpha, *beta];
        Call { name: "cudnnConvolutionForward", tensors, result: 2, window, algorithm, workspace, factors }.run()
    }
    fn cudnnConvolutionBackwardData(
        _: usize, alpha: &f32, of_w: &Tensor, w: usize, of_y: &Tensor, y: usize, window: &Window, algorithm: c_int,
        workspace: usize, bytes: usize, beta: &f32, of_x: &Tensor, x: usize,
    ) -> c_int {
        let tensors = [(of_x, x), (of_w, w), (of_y, y)];
        let workspace = (workspace, bytes);
        let factors = [*alpha, *beta];
        Call { name: "cudnnConvolutionBackwardData", tensors, result: 0, window, algorithm, workspace, factors }.run()
    }
    fn cudnnConvolutionBackwardFilter(
        _: usize, alpha: &f32, of_x: &Tensor, x: usize, of_y: &Tensor, y: usize, window: &Window, algorithm: c_int,
        workspace: usize, bytes: usize, beta: &f32, of_w: &Tensor, w: usize,
    ) -> c_int {
        let tensors = [(of_x, x), (of_w, w), (of_y, y)];
        let workspace = (workspace, bytes);
        let factors = [*alpha, *beta];
        Call { name: "cudnnConvolutionBackwardFilter", tensors, result: 1, window, algorithm, workspace, factors }.run()
    }
}
