//! The part of `cudnn.h` that we use.

use std::ffi::{c_char, c_int, c_void};

type Object = *mut c_void;

/// All three passes take their two inputs, each after its descriptor, and then their output alike.
pub(super) type Convolve = unsafe extern "C" fn(
    Object,
    *const f32,
    Object,
    *const c_void,
    Object,
    *const c_void,
    Object,
    c_int,
    *mut c_void,
    usize,
    *const f32,
    Object,
    *mut c_void,
) -> c_int;
pub(super) type Suggest =
    unsafe extern "C" fn(Object, Object, Object, Object, Object, c_int, *mut c_int, *mut Suggestion) -> c_int;
pub(super) type Workspace =
    unsafe extern "C" fn(Object, Object, Object, Object, Object, c_int, *mut usize) -> c_int;

burn_ddp_kernels::c_functions! {
    required {
        version = "cudnnGetVersion"() -> usize;
        error_string = "cudnnGetErrorString"(c_int) -> *const c_char;
        create = "cudnnCreate"(*mut Object) -> c_int;
        set_stream = "cudnnSetStream"(Object, Object) -> c_int;
        create_tensor = "cudnnCreateTensorDescriptor"(*mut Object) -> c_int;
        set_tensor = "cudnnSetTensor4dDescriptor"(Object, c_int, c_int, c_int, c_int, c_int, c_int) -> c_int;
        destroy_tensor = "cudnnDestroyTensorDescriptor"(Object) -> c_int;
        create_filter = "cudnnCreateFilterDescriptor"(*mut Object) -> c_int;
        set_filter = "cudnnSetFilter4dDescriptor"(Object, c_int, c_int, c_int, c_int, c_int, c_int) -> c_int;
        destroy_filter = "cudnnDestroyFilterDescriptor"(Object) -> c_int;
        create_window = "cudnnCreateConvolutionDescriptor"(*mut Object) -> c_int;
        set_window = "cudnnSetConvolution2dDescriptor"(Object, c_int, c_int, c_int, c_int, c_int, c_int, c_int, c_int) -> c_int;
        set_groups = "cudnnSetConvolutionGroupCount"(Object, c_int) -> c_int;
        set_math = "cudnnSetConvolutionMathType"(Object, c_int) -> c_int;
        destroy_window = "cudnnDestroyConvolutionDescriptor"(Object) -> c_int;
        output_shape = "cudnnGetConvolution2dForwardOutputDim"(Object, Object, Object, *mut c_int, *mut c_int, *mut c_int, *mut c_int) -> c_int;
        suggest_forward = "cudnnGetConvolutionForwardAlgorithm_v7"(Object, Object, Object, Object, Object, c_int, *mut c_int, *mut Suggestion) -> c_int;
        suggest_input = "cudnnGetConvolutionBackwardDataAlgorithm_v7"(Object, Object, Object, Object, Object, c_int, *mut c_int, *mut Suggestion) -> c_int;
        suggest_weight = "cudnnGetConvolutionBackwardFilterAlgorithm_v7"(Object, Object, Object, Object, Object, c_int, *mut c_int, *mut Suggestion) -> c_int;
        workspace_forward = "cudnnGetConvolutionForwardWorkspaceSize"(Object, Object, Object, Object, Object, c_int, *mut usize) -> c_int;
        workspace_input = "cudnnGetConvolutionBackwardDataWorkspaceSize"(Object, Object, Object, Object, Object, c_int, *mut usize) -> c_int;
        workspace_weight = "cudnnGetConvolutionBackwardFilterWorkspaceSize"(Object, Object, Object, Object, Object, c_int, *mut usize) -> c_int;
        forward = "cudnnConvolutionForward"(Object, *const f32, Object, *const c_void, Object, *const c_void, Object, c_int, *mut c_void, usize, *const f32, Object, *mut c_void) -> c_int;
        backward_input = "cudnnConvolutionBackwardData"(Object, *const f32, Object, *const c_void, Object, *const c_void, Object, c_int, *mut c_void, usize, *const f32, Object, *mut c_void) -> c_int;
        backward_weight = "cudnnConvolutionBackwardFilter"(Object, *const f32, Object, *const c_void, Object, *const c_void, Object, c_int, *mut c_void, usize, *const f32, Object, *mut c_void) -> c_int;
    }
}

crate::nvidia::constants! {
    CUDNN_STATUS_NOT_SUPPORTED: c_int = 3000;
    CUDNN_DATA_FLOAT: c_int = 0;
    CUDNN_DATA_HALF: c_int = 2;
    CUDNN_DATA_BFLOAT16: c_int = 9;
    CUDNN_TENSOR_NHWC: c_int = 1;
    CUDNN_CROSS_CORRELATION: c_int = 1;
    CUDNN_TENSOR_OP_MATH: c_int = 1;
    CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION: c_int = 2;
    CUDNN_DETERMINISTIC: c_int = 1;
}

/// `cudnnConvolutionFwdAlgoPerf_t`, and its twins for the backward passes.
#[repr(C)]
#[derive(Default, Clone, Copy)]
#[allow(missing_docs)]
pub struct Suggestion {
    pub algorithm: c_int,
    pub status: c_int,
    time: f32,
    pub workspace: usize,
    pub determinism: c_int,
    pub math: c_int,
    reserved: [c_int; 3],
}
