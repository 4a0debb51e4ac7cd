//! The three passes of a convolution in cuDNN. Images and weights have their channels last, and no padding.

pub mod ffi;

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;

use burn::tensor::DType;
use burn_ddp_kernels::c_library::Find;
use burn_ddp_kernels::cube::stream::{self, Reached};
use burn_ddp_kernels::cube::{CubeTensor, allocate};
use cubecl::prelude::Client;

use self::ffi::*;
use super::plans::{Object, Plans};

const MOST_WORKSPACE: usize = 1 << 30;

/// A loaded cuDNN.
pub struct Cudnn {
    call: Functions,
    plans: Plans<Problem, [Plan; 3]>,
}

/// A convolution, summed in f32. Shapes have their channels second, as Burn's do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Problem {
    pub dtype: DType,
    pub input: [usize; 4],
    pub weight: [usize; 4],
    pub output: [usize; 4],
    /// The padding on each side.
    pub padding: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

/// A pass, named for what it computes.
#[derive(Debug, Clone, Copy)]
pub enum Pass {
    /// From the input and the weight.
    Output,
    /// From the weight and the output's gradient.
    InputGradient,
    /// From the input and the output's gradient.
    WeightGradient,
}

/// A pass in the library's terms.
pub struct Descriptors {
    /// What it reads, in the order that [`Pass`] gives, and then what it writes.
    tensors: [Object; 3],
    window: Object,
}

pub(crate) struct Plan {
    descriptors: Descriptors,
    algorithm: c_int,
    workspace: usize,
}

impl Cudnn {
    /// # Safety
    /// Each address must be that of a function with the signature in `cudnn.h`, and must stay valid until the process
    /// ends.
    pub(super) unsafe fn from_symbols(find: Find) -> Result<Self, String> {
        // SAFETY: the caller vouches for the addresses.
        Ok(Self { call: unsafe { Functions::find(find) }?, plans: Plans::new() })
    }

    /// Such as `9.19.0`.
    pub fn version(&self) -> String {
        // SAFETY: it takes nothing.
        let version = unsafe { (self.call.version)() };
        format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
    }

    fn check(&self, status: c_int) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.call.error_string)(status)) };
        Err(format!("cuDNN error {status}: {}", text.to_string_lossy()))
    }

    /// The calling thread's handle. That thread is a device's, and lives as long as the process.
    fn handle(&self) -> Result<*mut c_void, String> {
        thread_local!(static HANDLE: Cell<*mut c_void> = const { Cell::new(std::ptr::null_mut()) });
        if HANDLE.get().is_null() {
            let mut handle = std::ptr::null_mut();
            // SAFETY: it writes one handle.
            self.check(unsafe { (self.call.create)(&mut handle) })?;
            HANDLE.set(handle);
        }
        Ok(HANDLE.get())
    }

    fn functions(&self, pass: Pass) -> (Suggest, Workspace, Convolve) {
        let call = &self.call;
        match pass {
            Pass::Output => (call.suggest_forward, call.workspace_forward, call.forward),
            Pass::InputGradient => (call.suggest_input, call.workspace_input, call.backward_input),
            Pass::WeightGradient => (call.suggest_weight, call.workspace_weight, call.backward_weight),
        }
    }

    /// Builds a pass's descriptors. It needs no GPU. It fails if cuDNN would give the output another shape than the
    /// problem has.
    pub fn describe(&self, problem: Problem, pass: Pass) -> Result<Descriptors, String> {
        let call = &self.call;
        let dtype = data_type(problem.dtype);
        let new = |create: unsafe extern "C" fn(_) -> _, destroy| {
            // SAFETY: each writes one descriptor.
            Object::new(|raw| self.check(unsafe { create(raw) }), destroy)
        };
        let image = |shape: [usize; 4]| {
            let image = new(call.create_tensor, call.destroy_tensor)?;
            let [batch, channels, height, width] = ints(shape);
            // SAFETY: the descriptor is live.
            let status = unsafe {
                (call.set_tensor)(image.raw, CUDNN_TENSOR_NHWC, dtype, batch, channels, height, width)
            };
            self.check(status).map(|()| image)
        };
        let input = image(problem.input)?;
        let output = image(problem.output)?;
        let weight = new(call.create_filter, call.destroy_filter)?;
        let window = new(call.create_window, call.destroy_window)?;

        let [outputs, inputs, height, width] = ints(problem.weight);
        let [padding, stride, dilation] = [problem.padding, problem.stride, problem.dilation].map(ints);
        let mut shape = [0; 4];
        let [n, c, h, w] = shape.each_mut();
        // SAFETY: the descriptors are live, and the last call writes four integers.
        unsafe {
            self.check((call.set_filter)(
                weight.raw,
                dtype,
                CUDNN_TENSOR_NHWC,
                outputs,
                inputs,
                height,
                width,
            ))?;
            self.check((call.set_window)(
                window.raw,
                padding[0],
                padding[1],
                stride[0],
                stride[1],
                dilation[0],
                dilation[1],
                CUDNN_CROSS_CORRELATION,
                CUDNN_DATA_FLOAT,
            ))?;
            self.check((call.set_groups)(window.raw, problem.groups as c_int))?;
            // For f32 this means TF32, as in Burn's own convolutions.
            self.check((call.set_math)(window.raw, CUDNN_TENSOR_OP_MATH))?;
            self.check((call.output_shape)(window.raw, input.raw, weight.raw, n, c, h, w))?;
        }
        if shape != ints(problem.output) {
            return Err(format!("cuDNN gives an output of {shape:?} for {problem:?}"));
        }
        let tensors = match pass {
            Pass::Output => [input, weight, output],
            Pass::InputGradient => [weight, output, input],
            Pass::WeightGradient => [input, output, weight],
        };
        Ok(Descriptors { tensors, window })
    }

    /// A plan for each [`Pass`], unless cuDNN lacks one.
    pub(crate) fn plan(&self, client: &Client, problem: Problem) -> Option<Arc<[Plan; 3]>> {
        let fits = |shape: &[usize; 4]| c_int::try_from(shape.iter().product::<usize>()).is_ok();
        if ![problem.input, problem.weight, problem.output].iter().all(fits) {
            return None;
        }
        self.plans.get(client, problem, || {
            let [output, input, weight] = [Pass::Output, Pass::InputGradient, Pass::WeightGradient]
                .map(|pass| self.plan_pass(problem, pass));
            Ok(output?.zip(input?).zip(weight?).map(|((output, input), weight)| [output, input, weight]))
        })
    }

    /// The first deterministic algorithm that cuDNN suggests is taken untimed, so that equal problems always round
    /// alike.
    fn plan_pass(&self, problem: Problem, pass: Pass) -> Result<Option<Plan>, String> {
        const MOST: usize = 16;
        let handle = self.handle()?;
        let descriptors = self.describe(problem, pass)?;
        let (suggest, measure, _) = self.functions(pass);
        let [first, second, result] = descriptors.tensors.each_ref().map(|tensor| tensor.raw);
        let window = descriptors.window.raw;
        let mut suggestions = [Suggestion::default(); MOST];
        let mut count = 0;
        // SAFETY: the objects are live, and it writes at most `MOST` suggestions.
        let status = unsafe {
            suggest(
                handle,
                first,
                second,
                window,
                result,
                MOST as c_int,
                &mut count,
                suggestions.as_mut_ptr(),
            )
        };
        if status / 1000 * 1000 == CUDNN_STATUS_NOT_SUPPORTED {
            return Ok(None);
        }
        self.check(status)?;
        for &Suggestion { algorithm, status, determinism, math, .. } in &suggestions[..count as usize] {
            // That kind of math rounds f32 to half precision.
            if status != 0
                || determinism != CUDNN_DETERMINISTIC
                || math == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION
            {
                continue;
            }
            let mut workspace = 0;
            // SAFETY: the objects are live, and the second call writes one size.
            let status = unsafe {
                self.check((self.call.set_math)(window, math))?;
                measure(handle, first, second, window, result, algorithm, &mut workspace)
            };
            if status == 0 && workspace <= MOST_WORKSPACE {
                return Ok(Some(Plan { descriptors, algorithm, workspace }));
            }
        }
        Ok(None)
    }

    /// The tensors are what the pass reads and then what it writes, of the plans' shapes and with channels last.
    pub(crate) fn run(
        &'static self,
        plans: Arc<[Plan; 3]>,
        pass: Pass,
        [first, second, result]: [&CubeTensor; 3],
    ) {
        let bytes = plans[pass as usize].workspace;
        let workspace = (bytes > 0).then(|| allocate(result, bytes, DType::U8));
        stream::reach(&[first, second, workspace.as_ref().unwrap_or(result), result], 1, move |reached| {
            let Reached { stream, addresses, pins: _pins } = reached?;
            let [first, second, workspace, result] =
                std::array::from_fn(|index| addresses[index] as *mut c_void);
            let Plan { descriptors: Descriptors { tensors, window }, algorithm, .. } = &plans[pass as usize];
            let [of_first, of_second, of_result] = tensors.each_ref().map(|tensor| tensor.raw);
            let handle = self.handle()?;
            let (.., convolve) = self.functions(pass);
            // SAFETY: the tensors have the descriptors' sizes, and are pinned. Whatever reuses their memory comes
            // later on this stream.
            unsafe {
                self.check((self.call.set_stream)(handle, stream))?;
                self.check(convolve(
                    handle, &1.0, of_first, first, of_second, second, window.raw, *algorithm, workspace,
                    bytes, &0.0, of_result, result,
                ))
            }
        });
    }
}

fn ints<const N: usize>(sizes: [usize; N]) -> [c_int; N] {
    sizes.map(|size| size as c_int)
}

fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => CUDNN_DATA_FLOAT,
        DType::F16 => CUDNN_DATA_HALF,
        DType::BF16 => CUDNN_DATA_BFLOAT16,
        other => unreachable!("the layers leave {other:?} to Burn"),
    }
}
