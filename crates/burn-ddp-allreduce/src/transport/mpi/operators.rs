//! Our own reductions, where MPI has none or its result is not shared memory's.
//!
//! MPI has no half precision. Open MPI's sums of 8 and 16 bits saturate, MPICH 4.0 compares unsigned integers as
//! signed, and each rank keeps its own value if a maximum meets a NaN. The other sums stay MPI's, which has faster
//! algorithms for its own operators.

use std::ffi::{c_int, c_void};

use burn::tensor::{DType, Element};
use half::{bf16, f16};

use super::library::{Combine, Handle, Library};
use crate::Reduce;
use crate::transport::fold::fold;

/// MPI's handle for each.
pub(super) struct Operators(Vec<(DType, Reduce, Handle)>);

impl Operators {
    /// # Safety
    /// MPI must have started, and no other thread may be inside it.
    pub(super) unsafe fn create(library: &Library) -> Result<Self, String> {
        let floats = [of::<f64>(), of::<f32>(), of::<f16>(), of::<bf16>()];
        let signed = [of::<i64>(), of::<i32>(), of::<i16>(), of::<i8>()];
        let unsigned = [of::<u64>(), of::<u32>(), of::<u16>(), of::<u8>()];
        let create = |(dtype, reduce, function): (DType, _, _)| {
            let mut handle = 0;
            if reduce == Reduce::Sum && dtype.size() >= 4 {
                handle = library.sum;
            } else {
                // SAFETY: the caller has MPI to itself. The function is commutative, as the 1 says.
                unsafe { library.check((library.call.op_create)(function, 1, &mut handle)) }?;
            }
            Ok((dtype, reduce, handle))
        };
        let all = [floats, signed, unsigned].into_iter().flatten().flatten();
        all.map(create).collect::<Result<_, String>>().map(Self)
    }

    pub(super) fn find(&self, dtype: DType, reduce: Reduce) -> Handle {
        let dtype = if dtype == DType::Flex32 { DType::F32 } else { dtype };
        self.0.iter().find(|op| (op.0, op.1) == (dtype, reduce)).expect("a mean travels as a sum").2
    }
}

fn of<T: Element>() -> [(DType, Reduce, Combine); 2] {
    [(T::dtype(), Reduce::Sum, combine::<T, true>), (T::dtype(), Reduce::Max, combine::<T, false>)]
}

/// # Safety
/// Both buffers must have `len` elements, and must not overlap.
unsafe extern "C" fn combine<T: Element, const SUMS: bool>(
    input: *const c_void,
    output: *mut c_void,
    len: *const c_int,
    _: *const Handle,
) {
    // MPI does not promise that its buffers are aligned, and these are.
    let mut blocks = [[0_u64; 512]; 2];
    let [theirs, own] = blocks.each_mut().map(|block| bytemuck::cast_slice_mut::<_, u8>(block));
    // SAFETY: MPI vouches for the length.
    let bytes = unsafe { *len } as usize * size_of::<T>();
    for start in (0..bytes).step_by(own.len()) {
        let count = own.len().min(bytes - start);
        // SAFETY: MPI vouches for the buffers, and these bytes lie within them.
        let (input, output) = unsafe {
            (
                std::slice::from_raw_parts(input.cast::<u8>().add(start), count),
                std::slice::from_raw_parts_mut(output.cast::<u8>().add(start), count),
            )
        };
        theirs[..count].copy_from_slice(input);
        own[..count].copy_from_slice(output);
        let reduce = if SUMS { Reduce::Sum } else { Reduce::Max };
        fold(T::dtype(), reduce, &[None, Some(&theirs[..count])], &mut own[..count]);
        output.copy_from_slice(&own[..count]);
    }
}
