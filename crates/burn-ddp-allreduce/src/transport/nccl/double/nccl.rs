//! NCCL's part, behind its C interface.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use burn::tensor::{DType, TensorData};

use super::Quirk;
use super::gpu::{Job, launch};
use super::wires::Wires;
use crate::transport::nccl::library::{
    Config, IN_PROGRESS, Library, ncclDataType_t, ncclRedOp_t, ncclUniqueId,
};
use crate::transport::nccl::platform::CUstream;

const CUDA_ERROR: c_int = 1;
const INVALID_USAGE: c_int = 5;
const REMOTE_ERROR: c_int = 6;

struct Comm {
    rank: usize,
    size: usize,
    is_blocking: bool,
    wires: Wires,
    error: AtomicI32,
    aborted: OnceLock<()>,
    /// Held while a call is inside the library. Ending a communicator frees what that call uses.
    in_use: Mutex<()>,
    /// Calls that have not reached the stream. Without blocking, they do at the next poll.
    held: Mutex<Vec<Job>>,
    /// NCCL 2.19 to 2.25 follow such a pointer at the first call after a non-blocking set-up.
    founders_storage: Weak<()>,
}

thread_local! {
    static STORAGE: Arc<()> = Arc::new(());
}

/// Between `ncclGroupStart` and `ncclGroupEnd`, the communicator that has been called, once one has.
static GROUP: Mutex<Option<Option<&'static Comm>>> = Mutex::new(None);
static IDS: AtomicU32 = AtomicU32::new(0);

pub(crate) fn library() -> Result<Library, String> {
    let find = |name: &str| {
        Some(match name {
            "ncclGetVersion" => version as *const c_void,
            "ncclGetErrorString" => error_string as _,
            "ncclGetLastError" if !Quirk::Old.is_on() => last_error as _,
            "ncclGetUniqueId" => unique_id as _,
            "ncclCommInitRank" => init_rank as _,
            "ncclCommInitRankConfig" if !Quirk::Old.is_on() => init_rank_config as _,
            "ncclCommGetAsyncError" => async_error as _,
            "ncclCommAbort" => abort as _,
            "ncclCommDestroy" => destroy as _,
            "ncclGroupStart" => group_start as _,
            "ncclGroupEnd" => group_end as _,
            "ncclAllReduce" => all_reduce as _,
            "ncclReduce" => reduce as _,
            "ncclReduceScatter" => reduce_scatter as _,
            "ncclAllGather" => all_gather as _,
            "ncclBroadcast" => broadcast as _,
            "ncclSend" => send as _,
            "ncclRecv" => receive as _,
            _ => return None,
        })
    };
    // SAFETY: the functions have the signatures of `nccl.h`, with references and addresses for its pointers.
    unsafe { Library::from_symbols(&find) }
}

extern "C" fn version(version: &mut c_int) -> c_int {
    *version = if Quirk::Old.is_on() { 21212 } else { 22809 };
    0
}

extern "C" fn error_string(_: c_int) -> *const c_char {
    c"the double failed".as_ptr()
}

extern "C" fn last_error(_: *const c_void) -> *const c_char {
    c"its last warning".as_ptr()
}

extern "C" fn unique_id(id: &mut ncclUniqueId) -> c_int {
    let unique = u64::from(std::process::id()) << 32 | u64::from(IDS.fetch_add(1, SeqCst));
    id.internal[..8].copy_from_slice(&unique.to_ne_bytes().map(|byte| byte as c_char));
    0
}

fn connect(
    handle: &mut Option<&'static Comm>,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
    is_blocking: bool,
) -> c_int {
    if Quirk::HiddenPeers.is_on() {
        return CUDA_ERROR;
    }
    let rank = rank as usize;
    let size = size as usize;
    let job = std::array::from_fn(|at| id.internal[at] as u8);
    let Ok(wires) = Wires::connect(u64::from_ne_bytes(job), rank, size) else { return REMOTE_ERROR };
    let comm = Comm {
        rank,
        size,
        is_blocking,
        wires,
        error: 0.into(),
        aborted: OnceLock::new(),
        in_use: Mutex::default(),
        held: Mutex::default(),
        founders_storage: STORAGE.with(Arc::downgrade),
    };
    issue(handle.insert(Box::leak(Box::new(comm))))
}

extern "C" fn init_rank(
    handle: &mut Option<&'static Comm>,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
) -> c_int {
    connect(handle, size, id, rank, true)
}

extern "C" fn init_rank_config(
    handle: &mut Option<&'static Comm>,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
    config: &Config,
) -> c_int {
    connect(handle, size, id, rank, config.blocking != 0)
}

extern "C" fn async_error(comm: &'static Comm, code: &mut c_int) -> c_int {
    let mut held = comm.held.lock().unwrap();
    if Quirk::StuckEnqueue.is_on() && !held.is_empty() {
        *code = IN_PROGRESS;
    } else {
        held.drain(..).for_each(launch);
        *code = comm.error.load(SeqCst);
    }
    0
}

extern "C" fn abort(comm: &'static Comm) -> c_int {
    while Quirk::StuckAbort.is_on() {
        std::thread::park();
    }
    free(comm);
    comm.aborted.set(()).map_or(INVALID_USAGE, |()| 0)
}

extern "C" fn destroy(comm: &'static Comm) -> c_int {
    free(comm);
    std::thread::sleep(Duration::from_secs(if Quirk::SlowClose.is_on() { 60 } else { 0 }));
    0
}

fn free(comm: &Comm) {
    assert!(comm.in_use.try_lock().is_ok(), "a use after free: the communicator was ended during a call");
    comm.wires.cut();
}

extern "C" fn group_start() -> c_int {
    *GROUP.lock().unwrap() = Some(None);
    0
}

extern "C" fn group_end() -> c_int {
    let called = GROUP.lock().unwrap().take().flatten();
    called.map_or(0, issue)
}

fn issue(comm: &Comm) -> c_int {
    let _in_use = comm.in_use.lock().unwrap();
    if Quirk::SlowEnqueue.is_on() {
        std::thread::sleep(Duration::from_secs(4));
    }
    if !comm.is_blocking {
        return IN_PROGRESS;
    }
    if Quirk::StuckEnqueue.is_on() {
        comm.aborted.wait();
        return INVALID_USAGE;
    }
    comm.held.lock().unwrap().drain(..).for_each(launch);
    0
}

/// A collective that fails holds its stream until the abort.
fn enqueue(comm: &'static Comm, run: impl FnOnce() -> io::Result<()> + Send + 'static) -> c_int {
    assert!(
        comm.is_blocking || comm.founders_storage.strong_count() > 0,
        "a use after free: the thread that set this communicator up has ended"
    );
    let is_in_group = GROUP.lock().unwrap().as_mut().map(|called| *called = Some(comm)).is_some();
    let mut held = comm.held.lock().unwrap();
    if !is_in_group && !held.is_empty() {
        return INVALID_USAGE;
    }
    held.push(Box::new(move || {
        if Quirk::SlowRead.is_on() {
            std::thread::sleep(Duration::from_millis(500));
        }
        if Quirk::AsyncError.is_on() || run().is_err() {
            comm.error.store(REMOTE_ERROR, SeqCst);
            comm.aborted.wait();
        }
    }));
    drop(held);
    if is_in_group { 0 } else { issue(comm) }
}

fn dtype(datatype: ncclDataType_t) -> DType {
    use ncclDataType_t::*;
    match datatype {
        ncclFloat64 => DType::F64,
        ncclFloat32 => DType::F32,
        ncclFloat16 => DType::F16,
        ncclBfloat16 => DType::BF16,
        ncclInt64 => DType::I64,
        ncclInt32 => DType::I32,
        ncclInt8 => DType::I8,
        ncclUint64 => DType::U64,
        ncclUint32 => DType::U32,
        ncclUint8 => DType::U8,
        other => panic!("the double has no {other:?}"),
    }
}

fn read(address: usize, bytes: usize) -> Vec<u8> {
    // SAFETY: NCCL's caller vouches for its buffers.
    unsafe { std::slice::from_raw_parts(address as *const u8, bytes) }.to_vec()
}

/// Too few values, as from a rank in another call, leave the rest as it was.
fn write(address: usize, bytes: usize, values: &[u8]) {
    // SAFETY: as in `read`.
    unsafe { std::ptr::copy(values.as_ptr(), address as *mut u8, bytes.min(values.len())) };
}

fn combine(comm: &Comm, input: usize, len: usize, dtype: DType, op: ncclRedOp_t) -> io::Result<Vec<u8>> {
    let parts = comm.wires.share(&read(input, len * dtype.size()))?.into_iter().map(|mut bytes| {
        bytes.resize(len * dtype.size(), 0);
        TensorData::from_bytes_vec(bytes, [len], dtype)
    });
    if !dtype.is_float() {
        return Ok(combine_integers(&Vec::from_iter(parts), dtype, op));
    }
    // Like `fmaxf` in NCCL's kernels, `max` drops a NaN.
    let merge = |(a, b): (f64, f64)| if op == ncclRedOp_t::ncclMax { a.max(b) } else { a + b };
    let values = parts.map(|part| Vec::from_iter(part.iter::<f64>()));
    let totals = values.reduce(|totals, part| totals.into_iter().zip(part).map(merge).collect());
    let divisor = if op == ncclRedOp_t::ncclAvg { comm.size as f64 } else { 1.0 };
    let result = TensorData::new(totals.iter().flatten().map(|total| total / divisor).collect(), [len]);
    Ok(result.convert_dtype(dtype).as_bytes().to_vec())
}

/// A sum wraps, also before the division of a mean.
fn combine_integers(parts: &[TensorData], dtype: DType, op: ncclRedOp_t) -> Vec<u8> {
    let size = dtype.size();
    let spare = 128 - 8 * size;
    let wrap = |value: i128| {
        if dtype.is_int() { value << spare >> spare } else { ((value as u128) << spare >> spare) as i128 }
    };
    let from_bytes = |bytes: &[u8]| wrap(bytes.iter().rfold(0, |value, byte| value << 8 | i128::from(*byte)));
    let element = |start: usize| {
        let values = parts.iter().map(|part| from_bytes(&part.as_bytes()[start..start + size]));
        let result = match op {
            ncclRedOp_t::ncclMax => values.max().unwrap(),
            ncclRedOp_t::ncclAvg => wrap(values.sum()) / parts.len() as i128,
            _ => values.sum(),
        };
        result.to_le_bytes().into_iter().take(size)
    };
    (0..parts[0].as_bytes().len()).step_by(size).flat_map(element).collect()
}

type Type = ncclDataType_t;

extern "C" fn all_reduce(
    input: usize,
    output: usize,
    len: usize,
    of: Type,
    op: ncclRedOp_t,
    comm: &'static Comm,
    _: CUstream,
) -> c_int {
    enqueue(comm, move || {
        if Quirk::DeathInSeal.is_on() && (len, dtype(of)) == (1, DType::I32) {
            // The other ranks' hosts get time to queue their updates.
            std::thread::sleep(Duration::from_millis(500));
            std::process::abort();
        }
        combine(comm, input, len, dtype(of), op).map(|all| write(output, all.len(), &all))
    })
}

extern "C" fn reduce(
    input: usize,
    output: usize,
    len: usize,
    of: Type,
    op: ncclRedOp_t,
    root: c_int,
    comm: &'static Comm,
    _: CUstream,
) -> c_int {
    enqueue(comm, move || {
        let all = combine(comm, input, len, dtype(of), op)?;
        write(output, if comm.rank == root as usize { all.len() } else { 0 }, &all);
        Ok(())
    })
}

extern "C" fn reduce_scatter(
    input: usize,
    output: usize,
    len: usize,
    of: Type,
    op: ncclRedOp_t,
    comm: &'static Comm,
    _: CUstream,
) -> c_int {
    let bytes = len * dtype(of).size();
    enqueue(comm, move || {
        combine(comm, input, len * comm.size, dtype(of), op)
            .map(|all| write(output, bytes, &all[comm.rank * bytes..]))
    })
}

extern "C" fn all_gather(
    input: usize,
    output: usize,
    len: usize,
    of: Type,
    comm: &'static Comm,
    _: CUstream,
) -> c_int {
    let bytes = len * dtype(of).size();
    enqueue(comm, move || {
        comm.wires.share(&read(input, bytes)).map(|all| write(output, bytes * comm.size, &all.concat()))
    })
}

extern "C" fn broadcast(
    input: usize,
    output: usize,
    len: usize,
    of: Type,
    root: c_int,
    comm: &'static Comm,
    _: CUstream,
) -> c_int {
    let bytes = len * dtype(of).size();
    let root = root as usize;
    enqueue(comm, move || {
        let own = read(input, if comm.rank == root { bytes } else { 0 });
        comm.wires.share(&own).map(|all| write(output, bytes, &all[root]))
    })
}

extern "C" fn send(
    input: usize,
    len: usize,
    of: Type,
    peer: c_int,
    comm: &'static Comm,
    _: CUstream,
) -> c_int {
    enqueue(comm, move || comm.wires.send(peer as usize, &read(input, len * dtype(of).size())))
}

extern "C" fn receive(
    output: usize,
    len: usize,
    of: Type,
    peer: c_int,
    comm: &'static Comm,
    _: CUstream,
) -> c_int {
    enqueue(comm, move || {
        comm.wires.receive(peer as usize).map(|bytes| write(output, len * dtype(of).size(), &bytes))
    })
}
