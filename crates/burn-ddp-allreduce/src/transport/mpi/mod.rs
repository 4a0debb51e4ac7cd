//! Collectives between machines on MPI's non-blocking calls, polled so that a fault can end them.

mod communicator;
mod fatal;
mod interface;
mod library;
mod operators;
mod pmi;
mod search;
mod signals;
mod world;

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use burn::tensor::{Bytes, DType};
use burn_ddp_launch::Fault;
use burn_ddp_launch::internal::Session;

use self::communicator::Communicator;
use self::library::{Handle, Library};
pub(crate) use self::world::World;
use self::world::turn;
use super::worker::Task;
use crate::GroupError;
use crate::context::Setup;
use crate::op::{Op, part};

const SPIN: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(50);

/// An all-reduce goes in pieces, a few at a time. The link then carries one piece while MPI sums another.
const PIECE_BYTES: usize = 1 << 20;
const PIECES_AT_ONCE: usize = 4;
/// The pieces of the other collectives. MPI counts elements in an `int`, and MPICH 4.0 also bytes. They are no smaller
/// because a piece of a gather or a scatter keeps only the links of its parts' owners busy.
static LARGE_PIECE_BYTES: LazyLock<usize> = LazyLock::new(|| {
    let for_tests = std::env::var_os("BURN_DDP_TEST_SMALL_PIECES").is_some();
    if for_tests { 1 << 12 } else { 1 << 30 }
});

/// Some ranks of a group, which it numbers from 0 again.
pub(super) struct Mpi {
    communicator: Communicator,
    rank: usize,
}

/// What MPI reads and writes until a call has ended.
struct Memory {
    buffer: Bytes,
    /// For each piece, the length and the start of each rank's part in it.
    counts: Vec<Vec<c_int>>,
    starts: Vec<Vec<c_int>>,
    /// This rank's part of a reduce-scatter. In place, MPICH 5.0 ends the process if the parts are uneven.
    own_part: Bytes,
}

impl Memory {
    fn new(buffer: Bytes) -> Self {
        Self { buffer, counts: Vec::new(), starts: Vec::new(), own_part: Bytes::from_bytes_vec(Vec::new()) }
    }
}

impl Mpi {
    /// All ranks of the group make this call. It gives `None` to those that are not among the `members`.
    pub(super) fn connect(
        setup: &Setup,
        world: &Arc<World>,
        members: &[usize],
    ) -> Result<Option<Self>, GroupError> {
        let rank = members.partition_point(|member| *member < setup.context.rank);
        Ok(Communicator::of(setup, world, members)?.map(|communicator| Self { communicator, rank }))
    }

    /// Runs `op` in place. It takes no mean.
    pub(super) fn run(&self, task: &Task, op: &Op, buffer: Bytes) -> Result<Bytes, Fault> {
        self.compare(task)?;
        let size = task.dtype.size();
        let len = buffer.len() / size;
        let is_bystander =
            matches!(op, Op::Send { from, to } if from == to || ![from, to].contains(&&self.rank));
        if len == 0 || is_bystander {
            return Ok(buffer);
        }
        let piece_len = if matches!(op, Op::AllReduce(_)) { PIECE_BYTES } else { *LARGE_PIECE_BYTES } / size;
        let mut memory = Memory::new(buffer);
        if let Op::ReduceScatter(_, cuts) | Op::AllGather(cuts) = op {
            for first in (0..len).step_by(piece_len) {
                let starts =
                    Vec::from_iter(cuts.iter().map(|cut| cut.saturating_sub(first).min(piece_len) as c_int));
                memory.counts.push(starts.windows(2).map(|part| part[1] - part[0]).collect());
                memory.starts.push(starts);
            }
        }
        if let Op::ReduceScatter(_, cuts) = op {
            // Whole words, so that it is aligned for any type.
            let words = (part(cuts, self.rank).len() * size).div_ceil(size_of::<u64>());
            memory.own_part = Bytes::from_elems(vec![0u64; words.max(1)]);
        }

        let library = self.library();
        let call = &library.call;
        let in_place = library.in_place();
        let datatype = library.datatype(task.dtype);
        let comm = self.communicator.handle;
        let operator = |reduce| self.communicator.world.operators.find(task.dtype, reduce);
        let buffer = memory.buffer.as_mut_ptr();
        let own_part = memory.own_part.as_mut_ptr();
        // SAFETY: the buffer has `len` elements, which the pieces tile. A piece's counts tile it, with a part for
        // each rank. `own_part` has room for all of this rank's, of which the earlier pieces have `done` elements.
        let start = |memory: &mut Memory, piece: usize, request: &mut Handle| unsafe {
            let first = piece * piece_len;
            let data = buffer.add(first * size).cast();
            let count = piece_len.min(len - first) as c_int;
            match *op {
                Op::AllReduce(reduce) => {
                    (call.all_reduce)(in_place, data, count, datatype, operator(reduce), comm, request)
                }
                Op::ReduceScatter(reduce, ref cuts) => {
                    let own = part(cuts, self.rank);
                    let done = first.clamp(own.start, own.end) - own.start;
                    let own = own_part.add(done * size).cast();
                    let counts = memory.counts[piece].as_ptr();
                    (call.reduce_scatter)(data, own, counts, datatype, operator(reduce), comm, request)
                }
                Op::AllGather(_) => {
                    let [counts, starts] = [&memory.counts, &memory.starts].map(|all| all[piece].as_ptr());
                    (call.all_gather)(in_place, 0, datatype, data, counts, starts, datatype, comm, request)
                }
                Op::Broadcast(root) => (call.broadcast)(data, count, datatype, root as c_int, comm, request),
                Op::Send { from, to } if from == self.rank => {
                    (call.send)(data, count, datatype, to as c_int, 0, comm, request)
                }
                Op::Send { from, .. } => {
                    (call.receive)(data, count, datatype, from as c_int, 0, comm, request)
                }
            }
        };
        let Memory { mut buffer, own_part, .. } =
            self.complete(task, memory, len.div_ceil(piece_len), start)?;
        if let Op::ReduceScatter(_, cuts) = op {
            let own = part(cuts, self.rank);
            buffer[own.start * size..own.end * size].copy_from_slice(&own_part[..own.len() * size]);
        }
        Ok(buffer)
    }

    fn library(&self) -> &'static Library {
        self.communicator.world.library
    }

    /// MPI does not check that ranks make the same call, and may crash if they do not.
    fn compare(&self, task: &Task) -> Result<(), Fault> {
        // One all-reduce for the maximum gives both extremes, since the maximum of the complements is the complement
        // of the minimum.
        let own = [task.signature(), !task.signature()].map(|word| word as i64);
        let memory = Memory::new(Bytes::from_elems(own.to_vec()));
        let library = self.library();
        let datatype = library.datatype(DType::I64);
        let comm = self.communicator.handle;
        // SAFETY: the buffer holds two integers.
        let extremes = self.complete(task, memory, 1, |memory, _, request| unsafe {
            let data = memory.buffer.as_mut_ptr().cast();
            (library.call.all_reduce)(library.in_place(), data, 2, datatype, library.max, comm, request)
        })?;
        if *extremes.buffer == *bytemuck::cast_slice::<_, u8>(&own) {
            Ok(())
        } else {
            Err(task.session.mismatch(task.call, None))
        }
    }

    /// Starts a call on `memory` for each of so many `pieces`, and polls them to their ends.
    fn complete(
        &self,
        task: &Task,
        mut memory: Memory,
        pieces: usize,
        start: impl Fn(&mut Memory, usize, &mut Handle) -> c_int,
    ) -> Result<Memory, Fault> {
        let mut run = || {
            let mut under_way = VecDeque::new();
            for piece in 0..pieces {
                under_way.push_back(self.begin(task, |request| start(&mut memory, piece, request))?);
                if under_way.len() == PIECES_AT_ONCE {
                    self.poll(task, under_way.pop_front().expect("it is not empty"))?;
                }
            }
            under_way.into_iter().try_for_each(|request| self.poll(task, request))
        };
        match run() {
            Ok(()) => Ok(memory),
            Err(fault) => {
                // MPI cannot cancel a collective, and may still write there.
                std::mem::forget(memory);
                Err(fault)
            }
        }
    }

    /// Makes a call that starts a request.
    fn begin(&self, task: &Task, call: impl FnOnce(&mut Handle) -> c_int) -> Result<Handle, Fault> {
        let mut request = 0;
        let own_turn = turn(|| task.session.watch(task.call))?;
        let code = fatal::contain(|| call(&mut request));
        // SAFETY: it is this thread's turn.
        let started = unsafe { self.library().check(code) };
        drop(own_turn);
        started.map(|()| request).map_err(|error| failed(task, error))
    }

    fn poll(&self, task: &Task, mut request: Handle) -> Result<(), Fault> {
        let library = self.library();
        let began = Instant::now();
        loop {
            let mut is_done = 0;
            let own_turn = turn(|| task.session.watch(task.call))?;
            // SAFETY: it is this thread's turn. The request is live, and so is its memory.
            let tested = fatal::contain(|| unsafe {
                library.check((library.call.test)(&mut request, &mut is_done, library.no_status()))
            });
            drop(own_turn);
            tested.map_err(|error| failed(task, error))?;
            if is_done != 0 {
                return Ok(());
            }
            if began.elapsed() > SPIN {
                task.session.watch(task.call)?;
                if task.is_awaited() { std::thread::yield_now() } else { std::thread::sleep(NAP) }
            }
        }
    }
}

fn failed(task: &Task, error: String) -> Fault {
    let reason = format!("MPI failed in {}: {error}", task.call.description);
    fail(task.session, || task.session.watch(task.call), reason)
}

/// Fails the job. A peer's death is the usual cause, so `watch` first gets time to name that peer.
fn fail(session: &Session, watch: impl Fn() -> Result<(), Fault>, reason: String) -> Fault {
    const NAMING_GRACE: Duration = Duration::from_secs(2);
    let began = Instant::now();
    while began.elapsed() < NAMING_GRACE {
        if let Err(fault) = watch() {
            return fault;
        }
        std::thread::sleep(NAMING_GRACE / 100);
    }
    session.abort(reason)
}
