//! Matrix products in cuBLASLt.
//!
//! Its matrices are stored by columns and ours by rows, so it is asked for `outᵀ = bᵀ · aᵀ`.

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

/// NVIDIA recommends this workspace for Hopper, and less for other GPUs.
const MOST_WORKSPACE: u64 = 32 << 20;

/// A loaded cuBLASLt.
pub struct CublasLt {
    call: Functions,
    plans: Plans<Problem, Plan>,
}

/// How a batch of matrices lies in memory. Distances are in elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Layout {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    pub is_by_columns: bool,
    /// From one row to the next, or from one column to the next.
    pub pitch: usize,
    /// From one matrix to the next.
    pub batch_stride: usize,
    /// In bytes, a power of two that divides each matrix's address.
    pub alignment: u32,
}

/// What else a product does with a vector as long as its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Epilogue {
    /// Nothing.
    None,
    /// Adds it to each row.
    Bias,
    /// Fills it with the sums of `b`'s columns.
    ColumnSums,
}

/// `out = a · b + onto`, summed in f32. `out` and `onto` are stored by rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Problem {
    pub batch: usize,
    pub a: Layout,
    pub b: Layout,
    pub onto: Option<Layout>,
    pub out: Layout,
    pub epilogue: Epilogue,
}

/// A problem in the library's terms.
pub struct Descriptors {
    product: Object,
    /// Its A, B, C and D.
    layouts: [Object; 4],
    preference: Object,
}

pub(crate) struct Plan {
    descriptors: Descriptors,
    suggestion: Suggestion,
    writes_vector: bool,
}

/// The tensors of a [`Problem`].
pub(crate) struct Operands<'a> {
    pub(crate) a: &'a CubeTensor,
    pub(crate) b: &'a CubeTensor,
    pub(crate) onto: Option<&'a CubeTensor>,
    pub(crate) out: &'a CubeTensor,
    /// The vector that the epilogue reads or writes.
    pub(crate) vector: Option<&'a CubeTensor>,
}

type Setter = unsafe extern "C" fn(*mut c_void, c_int, *const c_void, usize) -> c_int;

impl CublasLt {
    /// # Safety
    /// Each address must be that of a function with the signature in `cublasLt.h`, and must stay valid until the
    /// process ends.
    pub(super) unsafe fn from_symbols(find: Find) -> Result<Self, String> {
        // SAFETY: the caller vouches for the addresses.
        Ok(Self { call: unsafe { Functions::find(find) }?, plans: Plans::new() })
    }

    /// Such as `13.1.0`.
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
        let text = unsafe { CStr::from_ptr((self.call.status_string)(status)) };
        Err(format!("cuBLASLt error {status}: {}", text.to_string_lossy()))
    }

    /// The library checks the value's size against the attribute's.
    fn set<T>(&self, setter: Setter, object: &Object, attribute: c_int, value: T) -> Result<(), String> {
        // SAFETY: the setter is the object's, and reads as many bytes as it is told.
        self.check(unsafe { setter(object.raw, attribute, (&raw const value).cast(), size_of::<T>()) })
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

    fn layout(&self, layout: Layout, batch: usize) -> Result<Object, String> {
        let dtype = data_type(layout.dtype);
        let pitch = layout.pitch as i64;
        let [inner, outer] =
            if layout.is_by_columns { [layout.rows, layout.columns] } else { [layout.columns, layout.rows] };
        let create = |raw| {
            // SAFETY: it writes one descriptor.
            self.check(unsafe { (self.call.create_layout)(raw, dtype, inner as u64, outer as u64, pitch) })
        };
        let object = Object::new(create, self.call.destroy_layout)?;
        if batch > 1 {
            let set = self.call.set_layout;
            self.set(set, &object, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch as i32)?;
            self.set(set, &object, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, layout.batch_stride as i64)?;
        }
        Ok(object)
    }

    /// Builds the problem's descriptors. It needs no GPU.
    pub fn describe(&self, problem: Problem) -> Result<Descriptors, String> {
        let Problem { batch, a, b, onto, out, epilogue } = problem;
        // Burn's own products round f32 factors to TF32 too.
        let compute = if a.dtype == DType::F32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
        // SAFETY: it writes one descriptor.
        let create = |raw| self.check(unsafe { (self.call.create_product)(raw, compute, CUDA_R_32F) });
        let product = Object::new(create, self.call.destroy_product)?;
        for (attribute, layout) in [(CUBLASLT_MATMUL_DESC_TRANSA, b), (CUBLASLT_MATMUL_DESC_TRANSB, a)] {
            let operation = if layout.is_by_columns { CUBLAS_OP_T } else { CUBLAS_OP_N };
            self.set(self.call.set_product, &product, attribute, operation)?;
        }
        let epilogue = match epilogue {
            Epilogue::None => CUBLASLT_EPILOGUE_DEFAULT,
            Epilogue::Bias => CUBLASLT_EPILOGUE_BIAS,
            Epilogue::ColumnSums => CUBLASLT_EPILOGUE_BGRADA,
        };
        self.set(self.call.set_product, &product, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
        self.set(self.call.set_product, &product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 0u64)?;

        // SAFETY: it writes one descriptor.
        let create = |raw| self.check(unsafe { (self.call.create_preference)(raw) });
        let preference = Object::new(create, self.call.destroy_preference)?;
        let set = self.call.set_preference;
        self.set(set, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE)?;
        // The other ways to split a long sum round its parts to the output's type.
        let splits = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        self.set(set, &preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, splits)?;
        let [a, b, c, d] = [
            (b, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
            (a, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
            (onto.unwrap_or(out), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES),
            (out, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES),
        ]
        .map(|(layout, attribute)| {
            self.set(set, &preference, attribute, layout.alignment)?;
            self.layout(layout, batch)
        });
        Ok(Descriptors { product, layouts: [a?, b?, c?, d?], preference })
    }

    /// The library's first suggestion is taken untimed, so that equal problems always round alike.
    pub(crate) fn plan(&self, client: &Client, problem: Problem) -> Option<Arc<Plan>> {
        self.plans.get(client, problem, || {
            let handle = self.handle()?;
            let descriptors = self.describe(problem)?;
            let Descriptors { product, layouts, preference } = &descriptors;
            let [a, b, c, d] = layouts.each_ref().map(|layout| layout.raw);
            let mut suggestion = Suggestion::default();
            let mut count = 0;
            // SAFETY: the objects are live, and it writes at most one suggestion.
            let status = unsafe {
                (self.call.suggest)(
                    handle,
                    product.raw,
                    a,
                    b,
                    c,
                    d,
                    preference.raw,
                    1,
                    &mut suggestion,
                    &mut count,
                )
            };
            if [CUBLAS_STATUS_NOT_SUPPORTED, CUBLAS_STATUS_INVALID_VALUE].contains(&status) {
                return Ok(None);
            }
            self.check(status)?;
            let writes_vector = problem.epilogue == Epilogue::ColumnSums;
            Ok((count == 1 && suggestion.status == 0).then_some(Plan {
                descriptors,
                suggestion,
                writes_vector,
            }))
        })
    }

    /// The operands must be laid out as the plan's problem says.
    pub(crate) fn run(&'static self, plan: Arc<Plan>, Operands { a, b, onto, out, vector }: Operands) {
        let bytes = plan.suggestion.workspace;
        let workspace = (bytes > 0).then(|| allocate(out, bytes, DType::U8));
        let beta = f32::from(onto.is_some());
        // `out` stands in for any operand that the problem lacks, since the library does not touch those.
        let [onto, workspace, vector] =
            [onto, workspace.as_ref(), vector].map(|tensor| tensor.unwrap_or(out));
        let written = if plan.writes_vector { 2 } else { 1 };
        stream::reach(&[b, a, onto, workspace, vector, out], written, move |reached| {
            let Reached { stream, addresses, pins: _pins } = reached?;
            let [a, b, c, workspace, vector, d] =
                std::array::from_fn(|index| addresses[index] as *mut c_void);
            let Descriptors { product, layouts, .. } = &plan.descriptors;
            let [of_a, of_b, of_c, of_d] = layouts.each_ref().map(|layout| layout.raw);
            self.set(self.call.set_product, product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, vector)?;
            let handle = self.handle()?;
            let algorithm = &plan.suggestion.algorithm;
            // SAFETY: the layouts were read off these tensors, which are pinned. Whatever reuses their memory
            // comes later on this stream.
            self.check(unsafe {
                (self.call.multiply)(
                    handle,
                    product.raw,
                    &1.0,
                    a,
                    of_a,
                    b,
                    of_b,
                    &beta,
                    c,
                    of_c,
                    d,
                    of_d,
                    algorithm,
                    workspace,
                    bytes,
                    stream,
                )
            })
        });
    }
}

fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => CUDA_R_32F,
        DType::F16 => CUDA_R_16F,
        DType::BF16 => CUDA_R_16BF,
        other => unreachable!("the layers leave {other:?} to Burn"),
    }
}
