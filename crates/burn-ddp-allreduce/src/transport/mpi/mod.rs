//! Collectives between machines on MPI's non-blocking calls, polled so that a fault can end them.
//!
//! The calls are the `mpi` crate's raw ones: its safe requests panic if dropped unfinished, and
//! after a fault they never finish.

mod communicator;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::tensor::{Bytes, DType, TensorData};
use burn_ddp_launch::Fault;
use mpi::ffi;

use self::communicator::{Communicator, describe, turn};
use super::worker::{HostTransport, Task};
use crate::context::{Context, Setup};
use crate::op::{Op, part};
use crate::{GroupError, Reduce};

const SPIN: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(50);

pub(super) struct Mpi {
    context: Arc<Context>,
    communicator: Communicator,
}

impl Mpi {
    pub(super) fn connect(setup: &Setup) -> Result<Self, GroupError> {
        Ok(Self { context: setup.context.clone(), communicator: Communicator::of_job(setup)? })
    }

    pub(super) fn split(setup: &Setup) -> Result<Self, GroupError> {
        Ok(Self { context: setup.context.clone(), communicator: Communicator::of_group(setup)? })
    }

    /// Starts a call on `buffers` and polls it to its end. After a fault the buffers are leaked,
    /// because MPI cannot cancel a collective and may still write to them.
    fn complete(
        &self,
        task: &Task,
        mut buffers: [Bytes; 2],
        start: impl FnOnce([*mut c_void; 2], ffi::MPI_Comm, *mut ffi::MPI_Request) -> c_int,
    ) -> Result<[Bytes; 2], Fault> {
        // SAFETY: these are constants of the MPI library.
        let (mut request, ignore) = unsafe { (ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_STATUS_IGNORE) };
        let pointers = buffers
            .each_mut()
            .map(|buffer| if buffer.is_empty() { null_mut() } else { buffer.as_mut_ptr().cast() });
        let mut code = {
            let _turn = turn(task.session, task.call)?;
            start(pointers, self.communicator.handle(), &mut request)
        };
        let began = Instant::now();
        let mut done = 0;
        let fault = loop {
            let own_turn = match turn(task.session, task.call) {
                Ok(own_turn) => own_turn,
                Err(fault) => break fault,
            };
            if code != 0 {
                break task.session.abort(format!(
                    "MPI failed in {}: {}",
                    task.call.description,
                    describe(code)
                ));
            }
            // SAFETY: the request is live, and so are its buffers.
            code = unsafe { ffi::MPI_Test(&mut request, &mut done, ignore) };
            drop(own_turn);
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
        // One all-reduce for the maximum gives both extremes, since the maximum of the complements is the complement
        // of the minimum.
        let own = [task.signature(), !task.signature()].map(u64::to_ne_bytes).concat();
        let buffers = [own.clone(), vec![0; own.len()]].map(Bytes::from_bytes_vec);
        // SAFETY: each buffer holds two integers.
        let [_, extremes] = self.complete(task, buffers, |[own, extremes], comm, request| unsafe {
            ffi::MPI_Iallreduce(own, extremes, 2, ffi::RSMPI_INT64_T, ffi::RSMPI_MAX, comm, request)
        })?;
        if *extremes == own { Ok(()) } else { Err(task.session.mismatch(task.call, None)) }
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
        let outcome = self.complete(task, buffers, |[send, receive], comm, request| unsafe {
            let receive = receive.byte_add(own.start * wide.size());
            let datatype = datatype(wide);
            match &counts {
                None => ffi::MPI_Iallreduce(send, receive, len as c_int, datatype, op, comm, request),
                Some(counts) => {
                    ffi::MPI_Ireduce_scatter(send, receive, counts.as_ptr(), datatype, op, comm, request)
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
        let rank = self.context.rank;
        let datatype = datatype(task.dtype);
        let buffers = [buffer, Bytes::from_bytes_vec(Vec::new())];
        // SAFETY: the buffer holds `count` elements. On other ranks the request stays null, which is complete.
        let [result, _] = self.complete(task, buffers, |[data, _], comm, request| unsafe {
            match rank {
                _ if rank == from => ffi::MPI_Isend(data, count, datatype, to as c_int, 0, comm, request),
                _ if rank == to => ffi::MPI_Irecv(data, count, datatype, from as c_int, 0, comm, request),
                _ => 0,
            }
        })?;
        Ok(result)
    }

    fn gather(&self, task: &Task, buffer: Bytes, cuts: &[usize]) -> Result<Bytes, Fault> {
        let own = part(cuts, self.context.rank);
        let size = task.dtype.size();
        let send = Bytes::from_bytes_vec(buffer[own.start * size..own.end * size].to_vec());
        let layout = (counts(cuts), cuts.iter().map(|cut| *cut as c_int).collect::<Vec<_>>());
        // SAFETY: `send` is this rank's part, and the cuts tile the whole buffer.
        let outcome = self.complete(task, [send, buffer], |[send, whole], comm, request| unsafe {
            let datatype = datatype(task.dtype);
            let counts = layout.0.as_ptr();
            let starts = layout.1.as_ptr();
            ffi::MPI_Iallgatherv(
                send,
                own.len() as c_int,
                datatype,
                whole,
                counts,
                starts,
                datatype,
                comm,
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
                let [result, _] = self.complete(task, buffers, |[data, _], comm, request| unsafe {
                    ffi::MPI_Ibcast(data, count, datatype(task.dtype), *root as c_int, comm, request)
                })?;
                result
            }
            Op::Send { from, to } => self.send(task, input, count, [*from, *to])?,
        };
        Ok(task.op.nominal_traffic(len, self.context.rank, self.context.world_size) * task.dtype.size())
    }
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
