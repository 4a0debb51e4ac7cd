//! Matrix products in cuBLASLt.
//!
//! Its matrices are stored by columns and ours by rows, so it is asked for `outᵀ = bᵀ · aᵀ`.

pub mod ffi;

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::DType;
use burn_ddp_kernels::c_library::Find;
use burn_ddp_kernels::cube::stream::{self, Reached};
use burn_ddp_kernels::cube::{CubeTensor, allocate};
use cubecl::prelude::Client;

use self::ffi::*;
use super::holds;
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

impl Layout {
    /// The lengths of the dimension that is adjacent in memory, and of the other.
    fn inner_and_outer(self) -> [usize; 2] {
        if self.is_by_columns { [self.rows, self.columns] } else { [self.columns, self.rows] }
    }

    /// Whether `batch` such matrices lie within the tensor.
    fn fits(self, batch: usize, tensor: &CubeTensor) -> bool {
        let len = match (batch, self.inner_and_outer()) {
            (0, _) | (_, [0, _] | [_, 0]) => 0,
            (_, [inner, outer]) => (batch - 1) * self.batch_stride + (outer - 1) * self.pitch + inner,
        };
        holds(tensor, len * self.dtype.size(), self.alignment as usize)
    }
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

impl Problem {
    /// Whether the product would stay within these operands.
    fn fits(&self, operands: &Operands) -> bool {
        let Self { batch, a, b, onto, out, has_bias } = *self;
        let given = [Some(operands.a), Some(operands.b), operands.onto, Some(operands.out)];
        let mut matrices = [Some(a), Some(b), onto, Some(out)].into_iter().zip(given);
        onto.is_some() == operands.onto.is_some()
            && has_bias == operands.bias.is_some()
            && matrices.all(|(layout, tensor)| {
                layout.zip(tensor).is_none_or(|(layout, tensor)| layout.fits(batch, tensor))
            })
            && operands.bias.is_none_or(|bias| holds(bias, out.columns * out.dtype.size(), BIAS_ALIGNMENT))
    }
}

/// One of the library's objects, with the function that sets its attributes.
struct Descriptor {
    object: Object,
    set: Setter,
}

/// A problem in the library's terms.
struct Descriptors {
    product: Descriptor,
    /// Its A, B, C and D.
    layouts: [Descriptor; 4],
    preference: Descriptor,
}

pub(crate) struct Plan {
    problem: Problem,
    /// Each run writes its bias's address into them.
    descriptors: Mutex<Descriptors>,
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

    /// # Safety
    /// `create` must write an object that `set` and `destroy` take, or return an error's status.
    unsafe fn descriptor(
        &self,
        create: impl FnOnce(*mut *mut c_void) -> c_int,
        set: Setter,
        destroy: unsafe extern "C" fn(*mut c_void) -> c_int,
    ) -> Result<Descriptor, String> {
        // SAFETY: the caller vouches for the functions.
        Ok(Descriptor { object: unsafe { Object::new(|raw| self.check(create(raw)), destroy) }?, set })
    }

    /// The library checks the value's size against the attribute's.
    fn set<T>(
        &self,
        Descriptor { object, set }: &Descriptor,
        attribute: c_int,
        value: T,
    ) -> Result<(), String> {
        // SAFETY: the setter is the object's, and reads as many bytes as it is told.
        self.check(unsafe { set(object.raw, attribute, (&raw const value).cast(), size_of::<T>()) })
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

    fn layout(&self, layout: Layout, batch: usize) -> Result<Descriptor, String> {
        let dtype = data_type(layout.dtype);
        let pitch = layout.pitch as i64;
        let [inner, outer] = layout.inner_and_outer().map(|len| len as u64);
        // SAFETY: these are a layout's functions, and the first writes one descriptor.
        let object = unsafe {
            let create = |raw| (self.call.create_layout)(raw, dtype, inner, outer, pitch);
            self.descriptor(create, self.call.set_layout, self.call.destroy_layout)
        }?;
        if batch > 1 {
            self.set(&object, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch as i32)?;
            self.set(&object, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, layout.batch_stride as i64)?;
        }
        Ok(object)
    }

    fn describe(&self, problem: Problem) -> Result<Descriptors, String> {
        let Problem { batch, a, b, onto, out, has_bias } = problem;
        // Burn's own products round f32 factors to TF32 too.
        let compute = if a.dtype == DType::F32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
        // SAFETY: these are a product's functions, and the first writes one descriptor.
        let product = unsafe {
            let create = |raw| (self.call.create_product)(raw, compute, CUDA_R_32F);
            self.descriptor(create, self.call.set_product, self.call.destroy_product)
        }?;
        for (attribute, layout) in [(CUBLASLT_MATMUL_DESC_TRANSA, b), (CUBLASLT_MATMUL_DESC_TRANSB, a)] {
            let operation = if layout.is_by_columns { CUBLAS_OP_T } else { CUBLAS_OP_N };
            self.set(&product, attribute, operation)?;
        }
        if has_bias {
            self.set(&product, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS)?;
            // The heuristic takes the bias's alignment from this address. Each run sets the real one.
            self.set(&product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, BIAS_ALIGNMENT)?;
        }

        // SAFETY: these are a preference's functions, and the first writes one descriptor.
        let preference = unsafe {
            let create = |raw| (self.call.create_preference)(raw);
            self.descriptor(create, self.call.set_preference, self.call.destroy_preference)
        }?;
        self.set(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE)?;
        // The other ways to split a long sum round its parts to the output's type.
        let splits = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        self.set(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, splits)?;
        let [a, b, c, d] = [
            (b, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
            (a, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
            (onto.unwrap_or(out), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES),
            (out, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES),
        ]
        .map(|(layout, attribute)| {
            self.set(&preference, attribute, layout.alignment)?;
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
            let [a, b, c, d] = layouts.each_ref().map(|layout| layout.object.raw);
            let mut suggestion = Suggestion::default();
            let mut count = 0;
            // SAFETY: the objects are live, and it writes at most one suggestion.
            let status = unsafe {
                (self.call.suggest)(
                    handle,
                    product.object.raw,
                    a,
                    b,
                    c,
                    d,
                    preference.object.raw,
                    1,
                    &mut suggestion,
                    &mut count,
                )
            };
            if status == CUBLAS_STATUS_NOT_SUPPORTED {
                return Ok(None);
            }
            self.check(status)?;
            let plan = Plan { problem, descriptors: descriptors.into(), suggestion };
            Ok((count == 1 && plan.suggestion.status == 0).then_some(plan))
        })
    }

    /// # Panics
    /// If the operands are smaller or less aligned than the plan's problem says.
    pub(crate) fn run(&'static self, plan: Arc<Plan>, operands: Operands) {
        assert!(plan.problem.fits(&operands), "cuBLASLt's operands do not fit {:?}", plan.problem);
        let Operands { a, b, onto, out, bias } = operands;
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
            let Descriptors { product, layouts, .. } =
                &*plan.descriptors.lock().unwrap_or_else(PoisonError::into_inner);
            let [of_a, of_b, of_c, of_d] = layouts.each_ref().map(|layout| layout.object.raw);
            if has_bias {
                self.set(product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
            }
            let handle = self.handle()?;
            let algorithm = &plan.suggestion.algorithm;
            // SAFETY: the layouts lie within these tensors, which are pinned. Whatever reuses their memory
            // comes later on this stream.
            self.check(unsafe {
                (self.call.multiply)(
                    handle,
                    product.object.raw,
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
