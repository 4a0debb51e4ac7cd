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
/// In bytes, of every bias.
const BIAS_ALIGNMENT: usize = 16;

/// A loaded cuBLASLt.
pub struct CublasLt {
    call: Functions,
    plans: Plans<Problem, Plan>,
}

/// How a batch of matrices lies in memory. Distances are in elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub(crate) dtype: DType,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) is_by_columns: bool,
    /// From one row to the next, or from one column to the next.
    pub(crate) pitch: usize,
    /// From one matrix to the next.
    pub(crate) batch_stride: usize,
    /// In bytes, a power of two that divides each matrix's address.
    pub(crate) alignment: u32,
}

/// `out = a · b + onto + bias`, summed in f32. `out` and `onto` are stored by rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub(crate) batch: usize,
    pub(crate) a: Layout,
    pub(crate) b: Layout,
    pub(crate) onto: Option<Layout>,
    pub(crate) out: Layout,
    pub(crate) has_bias: bool,
}

/// A problem in the library's terms.
struct Descriptors {
    product: Object,
    /// Its A, B, C and D.
    layouts: [Object; 4],
    preference: Object,
}

pub(crate) struct Plan {
    descriptors: Descriptors,
    suggestion: Suggestion,
}

/// The tensors of a [`Problem`].
pub(crate) struct Operands<'a> {
    pub(crate) a: &'a CubeTensor,
    pub(crate) b: &'a CubeTensor,
    pub(crate) onto: Option<&'a CubeTensor>,
    pub(crate) out: &'a CubeTensor,
    /// It has the output's dtype, and is aligned to [`BIAS_ALIGNMENT`].
    pub(crate) bias: Option<&'a CubeTensor>,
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
        // SAFETY: that function destroys a layout.
        let object = unsafe { Object::new(create, self.call.destroy_layout) }?;
        if batch > 1 {
            let set = self.call.set_layout;
            self.set(set, &object, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch as i32)?;
            self.set(set, &object, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, layout.batch_stride as i64)?;
        }
        Ok(object)
    }

    fn describe(&self, problem: Problem) -> Result<Descriptors, String> {
        let Problem { batch, a, b, onto, out, has_bias } = problem;
        // Burn's own products round f32 factors to TF32 too.
        let compute = if a.dtype == DType::F32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
        // SAFETY: it writes one descriptor.
        let create = |raw| self.check(unsafe { (self.call.create_product)(raw, compute, CUDA_R_32F) });
        // SAFETY: that function destroys a product's descriptor.
        let product = unsafe { Object::new(create, self.call.destroy_product) }?;
        for (attribute, layout) in [(CUBLASLT_MATMUL_DESC_TRANSA, b), (CUBLASLT_MATMUL_DESC_TRANSB, a)] {
            let operation = if layout.is_by_columns { CUBLAS_OP_T } else { CUBLAS_OP_N };
            self.set(self.call.set_product, &product, attribute, operation)?;
        }
        if has_bias {
            self.set(self.call.set_product, &product, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS)?;
            // The heuristic takes the bias's alignment from this address. Each run sets the real one.
            self.set(self.call.set_product, &product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, BIAS_ALIGNMENT)?;
        }

        // SAFETY: it writes one descriptor.
        let create = |raw| self.check(unsafe { (self.call.create_preference)(raw) });
        // SAFETY: that function destroys a preference.
        let preference = unsafe { Object::new(create, self.call.destroy_preference) }?;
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
            if status == CUBLAS_STATUS_NOT_SUPPORTED {
                return Ok(None);
            }
            self.check(status)?;
            Ok((count == 1 && suggestion.status == 0).then_some(Plan { descriptors, suggestion }))
        })
    }

    /// The operands must be laid out as the plan's problem says.
    pub(crate) fn run(&'static self, plan: Arc<Plan>, Operands { a, b, onto, out, bias }: Operands) {
        let bytes = plan.suggestion.workspace;
        let workspace = (bytes > 0).then(|| allocate(out, bytes, DType::U8));
        let beta = f32::from(onto.is_some());
        let has_bias = bias.is_some();
        let tensors = Vec::from_iter(
            [Some(b), Some(a), onto, bias, workspace.as_ref(), Some(out)].into_iter().flatten(),
        );
        let is_given = [true, true, onto.is_some(), has_bias, bytes > 0, true];
        stream::reach(&tensors, 1, move |reached| {
            let Reached { stream, addresses, pins: _pins, .. } = reached?;
            let mut addresses = addresses.into_iter();
            // The library checks every pointer that is not null, also those that it would not use.
            let [a, b, c, bias, workspace, d] = is_given
                .map(|is_given| is_given.then(|| addresses.next()).flatten().unwrap_or(0) as *mut c_void);
            let c = if c.is_null() { d } else { c };
            let Descriptors { product, layouts, .. } = &plan.descriptors;
            let [of_a, of_b, of_c, of_d] = layouts.each_ref().map(|layout| layout.raw);
            if has_bias {
                self.set(self.call.set_product, product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
            }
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
