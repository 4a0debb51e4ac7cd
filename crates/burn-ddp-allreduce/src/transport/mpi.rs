//! Collectives between machines on MPI's non-blocking calls, polled so that a fault can end them.
//!
//! The calls are the `mpi` crate's raw ones: its safe requests panic if dropped unfinished, and
//! after a fault they never finish.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use burn::tensor::{Bytes, DType, TensorData};
use burn_ddp_launch::Fault;
use mpi::traits::Communicator;
use mpi::{Threading, ffi};

use super::worker::{HostTransport, Task};
use crate::context::{Context, Setup};
use crate::op::{Op, part};
use crate::{GroupError, Reduce};

const SPIN: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(50);

/// Finalising waits for every rank, and by then all are known to be there.
const FINALIZE_GRACE: Duration = Duration::from_secs(30);

pub(super) struct Mpi {
    context: Arc<Context>,
    /// Has the thread that initialised MPI finalise it, as the standard asks, and hears when it has.
    finalize: mpsc::Sender<mpsc::Sender<()>>,
}

/// Initialises MPI, reports whether it fits the job, and finalises it if asked to.
fn own_mpi(
    expected: (usize, usize),
    report: &mpsc::Sender<Result<(), String>>,
    finalize: &mpsc::Receiver<mpsc::Sender<()>>,
) {
    let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Serialized) else {
        return drop(report.send(Err("MPI can be initialised once a process, and already was".into())));
    };
    // SAFETY: MPI is initialised, and these are its constants. Its default handler would abort.
    unsafe { ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN) };
    let place = (universe.world().rank() as usize, universe.world().size() as usize);
    let _ = report.send(if place != expected {
        Err(format!("MPI sees it as rank {} of {}: start the job with mpirun or srun", place.0, place.1))
    } else if threading < Threading::Serialized {
        Err("this MPI library cannot be called from a second thread".into())
    } else {
        Ok(())
    });
    match finalize.recv() {
        Ok(_done) => drop(universe),
        Err(_) => std::mem::forget(universe),
    }
}

impl Mpi {
    pub(super) fn connect(setup: &Setup) -> Result<Self, GroupError> {
        let (context, session) = (setup.context.clone(), setup.context.transport_session());
        let ((report, reported), (finalize, asked)) = (mpsc::channel(), mpsc::channel());
        let place = (context.rank, context.world_size);
        std::thread::spawn(move || own_mpi(place, &report, &asked));
        let call = session.begin("initialise MPI".into(), setup.limit());
        let outcome = loop {
            match reported.recv_timeout(Duration::from_millis(100)) {
                Ok(outcome) => break outcome,
                Err(_) => session.watch(&call)?,
            }
        };
        let mpi = Self { context, finalize };
        setup.agree("start MPI", outcome).map(|_| mpi)
    }

    /// Starts a call on `buffers` and polls it to its end. After a fault the buffers are leaked,
    /// because MPI cannot cancel a collective and may still write to them.
    fn complete(
        task: &Task,
        mut buffers: [Bytes; 2],
        start: impl FnOnce([*mut c_void; 2], ffi::MPI_Comm, *mut ffi::MPI_Request) -> c_int,
    ) -> Result<[Bytes; 2], Fault> {
        // SAFETY: these are constants of the MPI library.
        let (world, mut request, ignore) =
            unsafe { (ffi::RSMPI_COMM_WORLD, ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_STATUS_IGNORE) };
        let pointers = buffers
            .each_mut()
            .map(|buffer| if buffer.is_empty() { null_mut() } else { buffer.as_mut_ptr().cast() });
        let mut code = start(pointers, world, &mut request);
        let (began, mut done) = (Instant::now(), 0);
        let fault = loop {
            if code != 0 {
                break task.session.abort(format!(
                    "MPI failed in {}: {}",
                    task.call.description,
                    describe(code)
                ));
            }
            // SAFETY: the request is live, and so are its buffers.
            code = unsafe { ffi::MPI_Test(&mut request, &mut done, ignore) };
            if code == 0 && done != 0 {
                return Ok(buffers);
            }
            if began.elapsed() > SPIN {
                if let Err(fault) = task.session.watch(task.call) {
                    break fault;
                }
                if task.is_awaited() { std::thread::yield_now() } else { std::thread::sleep(NAP) }
            }
        };
        std::mem::forget(buffers);
        Err(fault)
    }

    /// MPI does not check that ranks make the same call, and may crash if they do not.
    fn compare(&self, task: &Task) -> Result<(), Fault> {
        let own = task.signature().to_ne_bytes();
        let buffers = [own.to_vec(), vec![0; 8 * self.context.world_size]].map(Bytes::from_bytes_vec);
        // SAFETY: the buffers hold 8 bytes, and 8 for each rank.
        let [_, all] = Self::complete(task, buffers, |[own, all], world, request| unsafe {
            ffi::MPI_Iallgather(own, 8, ffi::RSMPI_UINT8_T, all, 8, ffi::RSMPI_UINT8_T, world, request)
        })?;
        all.chunks(8)
            .position(|theirs| theirs != own)
            .map_or(Ok(()), |peer| Err(task.session.mismatch(task.call, peer)))
    }

    fn reduce(
        &self,
        task: &Task,
        buffer: Bytes,
        reduce: Reduce,
        cuts: Option<&[usize]>,
    ) -> Result<Bytes, Fault> {
        let len = buffer.len() / task.dtype.size();
        // MPI has no half-precision types, and the sum inside a mean must not overflow.
        let wide = match task.dtype {
            DType::F16 | DType::BF16 => DType::F32,
            DType::I8 | DType::I16 | DType::I32 | DType::U8 | DType::U16 | DType::U32
                if reduce == Reduce::Mean =>
            {
                DType::I64
            }
            dtype => dtype,
        };
        let send = TensorData::from_bytes(buffer, [len], task.dtype).convert_dtype(wide).into_bytes();
        let own = cuts.map_or(0..len, |cuts| part(cuts, self.context.rank));
        let counts = cuts.map(counts);
        // SAFETY: these are constants of the MPI library.
        let op = unsafe { if reduce == Reduce::Max { ffi::RSMPI_MAX } else { ffi::RSMPI_SUM } };
        let buffers = [send, TensorData::full_dtype([len], 0, wide).into_bytes()];
        // SAFETY: both buffers hold `len` elements, of which `own` is a part. `counts` has one entry a rank.
        let outcome = Self::complete(task, buffers, |[send, receive], world, request| unsafe {
            let (receive, datatype) = (receive.byte_add(own.start * wide.size()), datatype(wide));
            match &counts {
                None => ffi::MPI_Iallreduce(send, receive, len as c_int, datatype, op, world, request),
                Some(counts) => {
                    ffi::MPI_Ireduce_scatter(send, receive, counts.as_ptr(), datatype, op, world, request)
                }
            }
        });
        let [_, mut result] = outcome.inspect_err(|_| std::mem::forget(counts))?;
        if reduce == Reduce::Mean {
            let ranks = self.context.world_size;
            match wide {
                DType::F64 => divide(&mut result, ranks as f64),
                DType::I64 => divide(&mut result, ranks as i64),
                DType::U64 => divide(&mut result, ranks as u64),
                _ => divide(&mut result, ranks as f32),
            }
        }
        Ok(TensorData::from_bytes(result, [len], wide).convert_dtype(task.dtype).into_bytes())
    }

    fn send(&self, task: &Task, buffer: Bytes, count: c_int, [from, to]: [usize; 2]) -> Result<Bytes, Fault> {
        let (rank, datatype) = (self.context.rank, datatype(task.dtype));
        let buffers = [buffer, Bytes::from_bytes_vec(Vec::new())];
        // SAFETY: the buffer holds `count` elements. On other ranks the request stays null, which is complete.
        let [result, _] = Self::complete(task, buffers, |[data, _], world, request| unsafe {
            match rank {
                _ if rank == from => ffi::MPI_Isend(data, count, datatype, to as c_int, 0, world, request),
                _ if rank == to => ffi::MPI_Irecv(data, count, datatype, from as c_int, 0, world, request),
                _ => 0,
            }
        })?;
        Ok(result)
    }

    fn gather(&self, task: &Task, buffer: Bytes, cuts: &[usize]) -> Result<Bytes, Fault> {
        let (own, size) = (part(cuts, self.context.rank), task.dtype.size());
        let send = Bytes::from_bytes_vec(buffer[own.start * size..own.end * size].to_vec());
        let layout = (counts(cuts), cuts.iter().map(|cut| *cut as c_int).collect::<Vec<_>>());
        // SAFETY: `send` is this rank's part, and the cuts tile the whole buffer.
        let outcome = Self::complete(task, [send, buffer], |[send, whole], world, request| unsafe {
            let (datatype, counts, starts) = (datatype(task.dtype), layout.0.as_ptr(), layout.1.as_ptr());
            ffi::MPI_Iallgatherv(
                send,
                own.len() as c_int,
                datatype,
                whole,
                counts,
                starts,
                datatype,
                world,
                request,
            )
        });
        let [_, whole] = outcome.inspect_err(|_| std::mem::forget(layout))?;
        Ok(whole)
    }
}

impl HostTransport for Mpi {
    fn run(&mut self, task: &Task, buffer: &mut Bytes) -> Result<usize, Fault> {
        self.compare(task)?;
        let len = buffer.len() / task.dtype.size();
        if len == 0 {
            return Ok(0);
        }
        let Ok(count) = c_int::try_from(len) else {
            return Err(task.session.abort(format!("MPI takes under 2^31 elements a call, not {len}")));
        };
        let input = std::mem::replace(buffer, Bytes::from_bytes_vec(Vec::new()));
        *buffer = match task.op {
            Op::AllReduce(reduce) => self.reduce(task, input, *reduce, None)?,
            Op::ReduceScatter(reduce, cuts) => self.reduce(task, input, *reduce, Some(cuts))?,
            Op::AllGather(cuts) => self.gather(task, input, cuts)?,
            Op::Broadcast(root) => {
                let buffers = [input, Bytes::from_bytes_vec(Vec::new())];
                // SAFETY: the buffer holds `count` elements.
                let [result, _] = Self::complete(task, buffers, |[data, _], world, request| unsafe {
                    ffi::MPI_Ibcast(data, count, datatype(task.dtype), *root as c_int, world, request)
                })?;
                result
            }
            Op::Send { from, to } => self.send(task, input, count, [*from, *to])?,
        };
        Ok(task.op.nominal_traffic(len, self.context.rank, self.context.world_size) * task.dtype.size())
    }
}

impl Drop for Mpi {
    /// Finalising waits for every rank with no deadline, so it happens only once all are here.
    fn drop(&mut self) {
        let all_here = self.context.session.as_ref().is_some_and(|session| {
            let call = session.post("the end of the job".into(), Vec::new(), Duration::from_secs(3600));
            session.collect(&call).is_ok()
        });
        let (done, finalized) = mpsc::channel();
        if all_here && self.finalize.send(done).is_ok() {
            let _ = finalized.recv_timeout(FINALIZE_GRACE);
        }
    }
}

fn describe(code: c_int) -> String {
    let (mut text, mut len) = (vec![0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    String::from_utf8_lossy(&text[..len as usize]).into_owned()
}

fn counts(cuts: &[usize]) -> Vec<c_int> {
    cuts.windows(2).map(|part| (part[1] - part[0]) as c_int).collect()
}

fn divide<T: bytemuck::Pod + std::ops::DivAssign>(bytes: &mut [u8], ranks: T) {
    bytemuck::cast_slice_mut::<_, T>(bytes).iter_mut().for_each(|value| *value /= ranks);
}

/// Half-precision values are only copied under this type, never summed.
fn datatype(dtype: DType) -> ffi::MPI_Datatype {
    // SAFETY: these are constants of the MPI library.
    unsafe {
        match dtype {
            DType::F64 => ffi::RSMPI_DOUBLE,
            DType::F32 | DType::Flex32 => ffi::RSMPI_FLOAT,
            DType::I64 => ffi::RSMPI_INT64_T,
            DType::I32 => ffi::RSMPI_INT32_T,
            DType::I16 => ffi::RSMPI_INT16_T,
            DType::I8 => ffi::RSMPI_INT8_T,
            DType::U64 => ffi::RSMPI_UINT64_T,
            DType::U32 => ffi::RSMPI_UINT32_T,
            DType::U16 | DType::F16 | DType::BF16 => ffi::RSMPI_UINT16_T,
            _ => ffi::RSMPI_UINT8_T,
        }
    }
}
