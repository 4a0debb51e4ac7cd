//! An NCCL communicator with its own stream, which another thread can abort.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, RwLock, mpsc};
use std::time::{Duration, Instant};

use burn::tensor::DType;
use cudarc::driver::{CudaContext, CudaStream};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::library::Library;
use crate::context::Setup;
use crate::op::{Op, part};
use crate::{GroupError, Reduce};

const IN_PROGRESS: c_int = 7;
/// A call that has not returned by now is stuck inside NCCL, and only the abort can free it.
const CALL_GRACE: Duration = Duration::from_secs(1);
/// Closing may wait for peers that are still running, so it is left behind after this long.
pub(super) const CLOSE_GRACE: Duration = Duration::from_secs(5);

struct Handle(ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator. One device thread enqueues, and the watchdog
// only polls and aborts, which NCCL allows beside it.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub(super) struct Communicator {
    library: &'static Library,
    handle: Handle,
    pub(super) stream: Arc<CudaStream>,
    rank: usize,
    ended: AtomicBool,
    in_use: RwLock<()>,
}

/// Device addresses of a collective's input and output, and the output's length.
pub(super) struct Buffers {
    pub(super) input: u64,
    pub(super) output: u64,
    pub(super) len: usize,
    pub(super) dtype: DType,
}

impl Communicator {
    pub(super) fn connect(setup: &Setup, cuda: &Arc<CudaContext>) -> Result<Self, GroupError> {
        let (rank, world_size) = (setup.context.rank, setup.context.world_size);
        set_variables(rank, setup.config.share_gpus);
        let id = Library::get().and_then(|library| {
            let mut id = ncclUniqueId { internal: [0; 128] };
            if rank == 0 {
                // SAFETY: it writes one id.
                library.check(unsafe { (library.unique_id)(&mut id) })?;
            }
            Ok(id.internal.to_vec())
        });
        let id: Vec<c_char> = setup.agree("load NCCL", id)?.swap_remove(0);
        let id = ncclUniqueId { internal: std::array::from_fn(|index| id[index]) };
        let library = Library::get().map_err(GroupError::Transport)?;

        // NCCL's set-up has no deadline, so it runs on a thread that can be left behind.
        let (sender, receiver) = mpsc::channel();
        let context = cuda.clone();
        std::thread::spawn(move || {
            let mut comm = std::ptr::null_mut();
            let outcome = context.bind_to_thread().map_err(|error| error.to_string()).and_then(|()| {
                // SAFETY: the GPU's context is current, and it writes one handle.
                library
                    .check(unsafe { (library.init_rank)(&mut comm, world_size as c_int, id, rank as c_int) })
            });
            let _ = sender.send(outcome.map(|()| Handle(comm)));
        });
        let session = setup.context.transport_session();
        let call = session.begin("connect NCCL".into(), setup.limit());
        let outcome = loop {
            match receiver.recv_timeout(Duration::from_millis(100)) {
                Ok(outcome) => break outcome,
                Err(_) => session.watch(&call)?,
            }
        };
        let stream = cuda.new_stream().map_err(|error| error.to_string());
        let (handle, stream) =
            outcome.and_then(|handle| Ok((handle, stream?))).map_err(|error| session.abort(error))?;
        Ok(Self { library, handle, stream, rank, ended: false.into(), in_use: RwLock::new(()) })
    }

    /// Enqueues `op` on the communicator's stream.
    ///
    /// # Safety
    /// The buffers must have the sizes that `op` implies, and stay allocated until it has run.
    pub(super) unsafe fn enqueue(&self, op: &Op, buffers: &Buffers) -> Result<(), String> {
        let _in_use = self.in_use.read();
        if self.ended.load(SeqCst) {
            return Err("the NCCL communicator was aborted".into());
        }
        let (nccl, comm, stream) = (self.library, self.handle.0, self.stream.cu_stream());
        let (len, datatype) = (buffers.len, datatype(buffers.dtype)?);
        let at = |base: u64, offset: usize| (base + (offset * buffers.dtype.size()) as u64) as *mut c_void;
        let (input, output) = (at(buffers.input, 0), at(buffers.output, 0));
        // Parts of unequal sizes take one rooted call each, grouped into one launch.
        let each_part = |cuts: &[usize], call: &dyn Fn(c_int, usize, usize) -> c_int| {
            // SAFETY: the two calls bracket the group on this thread.
            nccl.check(unsafe { (nccl.group_start)() })?;
            let parts = cuts.windows(2).enumerate().filter(|(_, part)| part[0] < part[1]);
            let codes: Vec<_> =
                parts.map(|(root, part)| call(root as c_int, part[0], part[1] - part[0])).collect();
            // SAFETY: as above.
            let end = unsafe { (nccl.group_end)() };
            codes.into_iter().chain([end]).try_for_each(|code| nccl.check(code))
        };
        let is_even = |cuts: &[usize]| cuts.windows(2).all(|part| part[1] - part[0] == cuts[1]);
        // SAFETY: the communicator is live, and the caller vouches for the buffers.
        unsafe {
            match op {
                Op::AllReduce(reduce) => nccl.check((nccl.all_reduce)(
                    input,
                    output,
                    len,
                    datatype,
                    operator(*reduce),
                    comm,
                    stream,
                )),
                Op::Broadcast(root) => {
                    nccl.check((nccl.broadcast)(input, output, len, datatype, *root as c_int, comm, stream))
                }
                Op::ReduceScatter(reduce, cuts) if is_even(cuts) => {
                    let own = at(buffers.output, part(cuts, self.rank).start);
                    nccl.check((nccl.reduce_scatter)(
                        input,
                        own,
                        cuts[1],
                        datatype,
                        operator(*reduce),
                        comm,
                        stream,
                    ))
                }
                Op::ReduceScatter(reduce, cuts) => each_part(cuts, &|root, start, len| {
                    let (from, to) = (at(buffers.input, start), at(buffers.output, start));
                    (nccl.reduce)(from, to, len, datatype, operator(*reduce), root, comm, stream)
                }),
                Op::AllGather(cuts) if is_even(cuts) => {
                    nccl.check((nccl.all_gather)(input, output, cuts[1], datatype, comm, stream))
                }
                Op::AllGather(cuts) => each_part(cuts, &|root, start, len| {
                    let to = at(buffers.output, start);
                    let from = if root as usize == self.rank { input } else { to };
                    (nccl.broadcast)(from, to, len, datatype, root, comm, stream)
                }),
            }
        }
    }

    /// An error that NCCL's own threads have met. Only the thread that aborts may ask.
    pub(super) fn poll(&self) -> Result<(), String> {
        let mut code = 0;
        // SAFETY: the communicator is live, as this thread has not aborted it yet.
        self.library.check(unsafe { (self.library.async_error)(self.handle.0, &mut code) })?;
        self.library.check(if code == IN_PROGRESS { 0 } else { code })
    }

    /// Whether it has been closed or aborted.
    pub(super) fn has_ended(&self) -> bool {
        self.ended.load(SeqCst)
    }

    /// Ends the communicator once nothing is in flight. Unlike an abort, this lets NCCL's threads
    /// finish sending: a collective can be complete here while a peer still waits for its bytes.
    pub(super) fn close(&self) {
        if self.ended.swap(true, SeqCst) {
            return;
        }
        let (library, handle, context) = (self.library, Handle(self.handle.0), self.stream.context().clone());
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            let (handle, _) = (handle, context.bind_to_thread());
            // SAFETY: this runs once, and `ended` keeps any new call from using the handle.
            let _ = sender.send(unsafe { (library.destroy)(handle.0) });
        });
        let _ = receiver.recv_timeout(CLOSE_GRACE);
    }

    /// Ends every collective in flight, which frees the streams that wait for them.
    pub(super) fn abort(&self) {
        if self.ended.swap(true, SeqCst) {
            return;
        }
        let start = Instant::now();
        while self.in_use.try_write().is_err() && start.elapsed() < CALL_GRACE {
            std::thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: this runs once, and `ended` keeps any new call from using the handle.
        unsafe { (self.library.abort)(self.handle.0) };
    }
}

fn set_variables(rank: usize, share_gpus: bool) {
    // Connecting on first use would block that call on its peers, where no deadline reaches it.
    let mut defaults = vec![("NCCL_RUNTIME_CONNECT", "0")];
    let host = format!("burn-ddp-rank-{rank}");
    if share_gpus {
        // NCCL refuses two ranks on one GPU, unless it takes them for two machines.
        defaults.extend([("NCCL_HOSTID", &*host), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
    }
    for (name, value) in defaults {
        if name == "NCCL_HOSTID" || std::env::var_os(name).is_none() {
            // SAFETY: NCCL takes these from the environment alone. Its threads have not started,
            // and ours read the environment only under the standard library's lock.
            unsafe { std::env::set_var(name, value) };
        }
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

fn datatype(dtype: DType) -> Result<ncclDataType_t, String> {
    Ok(match dtype {
        DType::F64 => ncclDataType_t::ncclFloat64,
        DType::F32 | DType::Flex32 => ncclDataType_t::ncclFloat32,
        DType::F16 => ncclDataType_t::ncclFloat16,
        DType::BF16 => ncclDataType_t::ncclBfloat16,
        DType::I64 => ncclDataType_t::ncclInt64,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::I8 => ncclDataType_t::ncclInt8,
        DType::U64 => ncclDataType_t::ncclUint64,
        DType::U32 => ncclDataType_t::ncclUint32,
        DType::U8 => ncclDataType_t::ncclUint8,
        other => return Err(format!("NCCL has no {} type: cast the tensor to 32 bits", other.name())),
    })
}
