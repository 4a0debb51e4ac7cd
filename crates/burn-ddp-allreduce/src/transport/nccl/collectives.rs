//! The NCCL calls that make up each operation.

use std::ffi::{c_int, c_void};

use burn::tensor::DType;

use super::library::{IN_PROGRESS, Library, ncclComm_t, ncclDataType_t, ncclRedOp_t};
use super::platform::CUstream;
use crate::Reduce;
use crate::op::{Op, part};

/// Device addresses of a collective's input and output, and the output's length.
pub(super) struct Buffers {
    pub(super) input: u64,
    pub(super) output: u64,
    pub(super) len: usize,
    pub(super) dtype: DType,
}

/// Where the calls go.
pub(super) struct Target {
    pub(super) nccl: &'static Library,
    pub(super) comm: ncclComm_t,
    pub(super) stream: CUstream,
    pub(super) rank: usize,
}

/// NCCL's code for `op`.
///
/// # Safety
/// The communicator must be live and idle. The buffers must have the sizes that `op` implies, and stay in
/// place until it has run.
pub(super) unsafe fn call(target: Target, op: &Op, buffers: &Buffers) -> c_int {
    let Target { nccl, comm, stream, rank } = target;
    let len = buffers.len;
    let datatype = datatype(buffers.dtype);
    let at = |base: u64, offset: usize| (base + (offset * buffers.dtype.size()) as u64) as *mut c_void;
    let input = at(buffers.input, 0);
    let output = at(buffers.output, 0);
    // Parts of unequal sizes take one rooted call each, grouped into one launch.
    let each_part = |cuts: &[usize], call: &dyn Fn(c_int, usize, usize) -> c_int| {
        // SAFETY: the two calls bracket the group on this thread.
        let mut codes = vec![unsafe { (nccl.group_start)() }];
        let parts = cuts.windows(2).enumerate().filter(|(_, part)| part[0] < part[1]);
        codes.extend(parts.map(|(root, part)| call(root as c_int, part[0], part[1] - part[0])));
        // SAFETY: as above.
        let end = unsafe { (nccl.group_end)() };
        codes.into_iter().find(|code| ![0, IN_PROGRESS].contains(code)).unwrap_or(end)
    };
    let is_even = |cuts: &[usize]| cuts.windows(2).all(|part| part[1] - part[0] == cuts[1]);
    // SAFETY: the caller vouches for the communicator and the buffers.
    unsafe {
        match op {
            Op::AllReduce(reduce) => {
                (nccl.all_reduce)(input, output, len, datatype, operator(*reduce), comm, stream)
            }
            Op::Broadcast(root) => {
                (nccl.broadcast)(input, output, len, datatype, *root as c_int, comm, stream)
            }
            Op::ReduceScatter(reduce, cuts) if is_even(cuts) => {
                let own = at(buffers.output, part(cuts, rank).start);
                (nccl.reduce_scatter)(input, own, cuts[1], datatype, operator(*reduce), comm, stream)
            }
            Op::ReduceScatter(reduce, cuts) => each_part(cuts, &|root, start, len| {
                let from = at(buffers.input, start);
                let to = at(buffers.output, start);
                (nccl.reduce)(from, to, len, datatype, operator(*reduce), root, comm, stream)
            }),
            Op::AllGather(cuts) if is_even(cuts) => {
                (nccl.all_gather)(input, output, cuts[1], datatype, comm, stream)
            }
            Op::AllGather(cuts) => each_part(cuts, &|root, start, len| {
                let to = at(buffers.output, start);
                let from = if root as usize == rank { input } else { to };
                (nccl.broadcast)(from, to, len, datatype, root, comm, stream)
            }),
            Op::Send { from, to } if rank == *from => {
                (nccl.send)(input, len, datatype, *to as c_int, comm, stream)
            }
            Op::Send { from, to } if rank == *to => {
                (nccl.receive)(output, len, datatype, *from as c_int, comm, stream)
            }
            Op::Send { .. } => 0,
        }
    }
}

/// Whether NCCL's own reduction gives shared memory's result. Its maximum drops a NaN, its mean of integers overflows,
/// and it has no integers of 16 bits.
pub(super) fn reduces(dtype: DType, reduce: Reduce) -> bool {
    match (dtype, reduce) {
        (DType::I16 | DType::U16, _) => false,
        (_, Reduce::Sum) => true,
        (_, Reduce::Mean) => dtype.is_float(),
        (_, Reduce::Max) => !dtype.is_float(),
    }
}

fn operator(reduce: Reduce) -> ncclRedOp_t {
    match reduce {
        Reduce::Sum => ncclRedOp_t::ncclSum,
        // For floats NCCL divides before it sums, so half precision does not overflow.
        Reduce::Mean => ncclRedOp_t::ncclAvg,
        Reduce::Max => ncclRedOp_t::ncclMax,
    }
}

fn datatype(dtype: DType) -> ncclDataType_t {
    match dtype {
        DType::F64 => ncclDataType_t::ncclFloat64,
        DType::F32 | DType::Flex32 => ncclDataType_t::ncclFloat32,
        // Those integers are only moved.
        DType::F16 | DType::I16 | DType::U16 => ncclDataType_t::ncclFloat16,
        DType::BF16 => ncclDataType_t::ncclBfloat16,
        DType::I64 => ncclDataType_t::ncclInt64,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::I8 => ncclDataType_t::ncclInt8,
        DType::U64 => ncclDataType_t::ncclUint64,
        DType::U32 => ncclDataType_t::ncclUint32,
        DType::U8 => ncclDataType_t::ncclUint8,
        _ => unreachable!("the group takes only floats and integers"),
    }
}
