//! Sums and maxima in half precision, which MPI lacks. With them, half-precision tensors take half the bytes on a link.

use std::ffi::{c_int, c_void};

use burn::tensor::DType;
use half::{bf16, f16};

use super::library::{Combine, Handle, Library};
use crate::Reduce;

/// MPI's handles for them.
pub(super) struct HalfOps(Vec<(DType, Reduce, Handle)>);

impl HalfOps {
    /// # Safety
    /// MPI must have started, and no other thread may be inside it.
    pub(super) unsafe fn create(library: &Library) -> Result<Self, String> {
        let all: [(_, _, Combine); 4] = [
            (DType::F16, Reduce::Sum, combine::<f16, true>),
            (DType::F16, Reduce::Max, combine::<f16, false>),
            (DType::BF16, Reduce::Sum, combine::<bf16, true>),
            (DType::BF16, Reduce::Max, combine::<bf16, false>),
        ];
        let create = |(dtype, reduce, function)| {
            let mut handle = 0;
            // SAFETY: the caller has MPI to itself. The function is commutative, as the 1 says.
            unsafe { library.check((library.call.op_create)(function, 1, &mut handle)) }?;
            Ok((dtype, reduce, handle))
        };
        all.into_iter().map(create).collect::<Result<_, String>>().map(Self)
    }

    /// `None` if MPI has an operator of its own for this.
    pub(super) fn find(&self, dtype: DType, reduce: Reduce) -> Option<Handle> {
        self.0.iter().find(|op| (op.0, op.1) == (dtype, reduce)).map(|op| op.2)
    }
}

/// # Safety
/// Both buffers must have `len` elements, and must not overlap.
unsafe extern "C" fn combine<T: Copy + PartialOrd + std::ops::Add<Output = T>, const SUMS: bool>(
    input: *const c_void,
    output: *mut c_void,
    len: *const c_int,
    _: *const Handle,
) {
    // SAFETY: MPI vouches for the buffers. It does not promise that they are aligned.
    unsafe {
        for at in 0..*len as usize {
            let place = output.cast::<T>().add(at);
            let [theirs, own] = [input.cast::<T>().add(at).read_unaligned(), place.read_unaligned()];
            // The sum of two values that do not compare is NaN, whichever comes first.
            place.write_unaligned(match own.partial_cmp(&theirs).filter(|_| !SUMS) {
                None => own + theirs,
                Some(order) if order.is_lt() => theirs,
                Some(_) => own,
            });
        }
    }
}
