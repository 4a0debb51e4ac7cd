//! The part of `cublasLt.h` that we use.

use std::ffi::{c_char, c_int, c_void};

type Object = *mut c_void;

burn_ddp_kernels::c_functions! {
    required {
        version = "cublasLtGetVersion"() -> usize;
        status_string = "cublasLtGetStatusString"(c_int) -> *const c_char;
        create = "cublasLtCreate"(*mut Object) -> c_int;
        create_product = "cublasLtMatmulDescCreate"(*mut Object, c_int, c_int) -> c_int;
        set_product = "cublasLtMatmulDescSetAttribute"(Object, c_int, *const c_void, usize) -> c_int;
        destroy_product = "cublasLtMatmulDescDestroy"(Object) -> c_int;
        create_layout = "cublasLtMatrixLayoutCreate"(*mut Object, c_int, u64, u64, i64) -> c_int;
        set_layout = "cublasLtMatrixLayoutSetAttribute"(Object, c_int, *const c_void, usize) -> c_int;
        destroy_layout = "cublasLtMatrixLayoutDestroy"(Object) -> c_int;
        create_preference = "cublasLtMatmulPreferenceCreate"(*mut Object) -> c_int;
        set_preference = "cublasLtMatmulPreferenceSetAttribute"(Object, c_int, *const c_void, usize) -> c_int;
        destroy_preference = "cublasLtMatmulPreferenceDestroy"(Object) -> c_int;
        suggest = "cublasLtMatmulAlgoGetHeuristic"(Object, Object, Object, Object, Object, Object, Object, c_int, *mut Suggestion, *mut c_int) -> c_int;
        multiply = "cublasLtMatmul"(Object, Object, *const f32, *const c_void, Object, *const c_void, Object, *const f32, *const c_void, Object, *mut c_void, Object, *const [u64; 8], *mut c_void, usize, Object) -> c_int;
    }
}

crate::nvidia::constants! {
    CUBLAS_STATUS_NOT_SUPPORTED: c_int = 15;
    CUDA_R_32F: c_int = 0;
    CUDA_R_16F: c_int = 2;
    CUDA_R_16BF: c_int = 14;
    CUBLAS_COMPUTE_32F: c_int = 68;
    CUBLAS_COMPUTE_32F_FAST_TF32: c_int = 77;
    CUBLAS_OP_N: i32 = 0;
    CUBLAS_OP_T: i32 = 1;
    CUBLASLT_MATMUL_DESC_TRANSA: c_int = 3;
    CUBLASLT_MATMUL_DESC_TRANSB: c_int = 4;
    CUBLASLT_MATMUL_DESC_EPILOGUE: c_int = 7;
    CUBLASLT_MATMUL_DESC_BIAS_POINTER: c_int = 8;
    CUBLASLT_EPILOGUE_BIAS: u32 = 4;
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: c_int = 5;
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: c_int = 6;
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: c_int = 1;
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: c_int = 3;
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: c_int = 5;
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: c_int = 6;
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: c_int = 7;
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: c_int = 8;
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;
}

/// `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Default, Clone, Copy)]
#[allow(missing_docs)]
pub struct Suggestion {
    pub algorithm: [u64; 8],
    pub workspace: usize,
    pub status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}
