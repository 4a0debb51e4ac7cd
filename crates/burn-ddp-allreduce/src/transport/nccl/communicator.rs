//! An NCCL communicator from its set-up to its end, with a deadline on each wait for either.
//!
//! Where NCCL allows it, the communicator is non-blocking: a call returns at once, and is then polled. It can be
//! aborted between two polls, but never while a thread is inside NCCL.

use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use burn_ddp_launch::internal::{lock, spawn};

use super::collectives::{self, Buffers, Target};
use super::library::{Config, IN_PROGRESS, Library, ncclComm_t, ncclUniqueId};
use super::platform::Gpu;
use crate::GroupError;
use crate::context::Setup;
use crate::op::Op;
use crate::transport::{aside, wait_for};

/// Closing may wait for peers that are still running, so it is left behind after this long.
const CLOSE_GRACE: Duration = Duration::from_secs(5);
/// From 2.23 on, NCCL enqueues each call on a thread of its own, and Burn's kernels wait behind it.
const SPIN: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(50);

#[derive(Clone, Copy)]
struct Handle(ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator, one at a time, which `Communicator::turn` ensures.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub(super) struct Communicator {
    pub(super) library: &'static Library,
    gpu: Arc<dyn Gpu>,
    handle: Handle,
    rank: usize,
    ended: AtomicBool,
    turn: Mutex<()>,
    /// Keeps the thread that set it up alive. NCCL 2.19 to 2.26 keep a pointer into that thread's local storage.
    _founder: mpsc::Sender<()>,
}

impl Communicator {
    /// `hint` goes with an error from NCCL's set-up.
    pub(super) fn connect(
        setup: &Setup,
        library: Result<&'static Library, String>,
        gpu: &Arc<dyn Gpu>,
        hint: &str,
    ) -> Result<Arc<Self>, GroupError> {
        let rank = setup.context.rank;
        let world_size = setup.context.world_size as c_int;
        let id = library.clone().and_then(|library| {
            let mut id = ncclUniqueId { internal: [0; 128] };
            if rank == 0 {
                // SAFETY: it writes one id.
                library.check(unsafe { (library.unique_id)(&mut id) })?;
            }
            Ok(id.internal.to_vec())
        });
        let id: Vec<c_char> = setup.agree("load NCCL", id)?;
        let id = ncclUniqueId { internal: std::array::from_fn(|index| id[index]) };
        let library = library.map_err(GroupError::Transport)?;

        let gpu = gpu.clone();
        let (founder, ended) = mpsc::channel();
        let connect = move || {
            let mut comm = std::ptr::null_mut();
            let place = rank as c_int;
            gpu.bind()?;
            // SAFETY: the GPU's context is current, and either call writes one handle.
            let code = unsafe {
                match library.init_rank_config {
                    Some(init) => init(&mut comm, world_size, id, place, &mut Config::non_blocking()),
                    None => (library.init_rank)(&mut comm, world_size, id, place),
                }
            };
            let own = Self {
                library,
                gpu,
                handle: Handle(comm),
                rank,
                ended: false.into(),
                turn: Mutex::new(()),
                _founder: founder,
            };
            own.finish_call(code).map(|()| own)
        };
        let (sender, outcome) = mpsc::channel();
        spawn(move || {
            let _ = sender.send(connect());
            let _ = ended.recv();
        });
        let session = setup.context.transport_session();
        let call = session.begin("connect NCCL".into(), setup.limit);
        let connected = wait_for(session, &call, &outcome)?;
        Ok(Arc::new(connected.map_err(|error| session.abort(format!("{error}{hint}")))?))
    }

    /// Returns once `op` is on the GPU's stream for collectives.
    ///
    /// # Safety
    /// The buffers must have the sizes that `op` implies, and stay in place until it has run.
    pub(super) unsafe fn enqueue(&self, op: &Op, buffers: &Buffers) -> Result<(), String> {
        let _turn = lock(&self.turn);
        self.check_live()?;
        let target =
            Target { nccl: self.library, comm: self.handle.0, stream: self.gpu.stream(), rank: self.rank };
        // SAFETY: the communicator is live, it is this thread's turn, and the caller vouches for the buffers.
        self.finish_call(unsafe { collectives::call(target, op, buffers) })
    }

    fn finish_call(&self, mut code: c_int) -> Result<(), String> {
        let start = Instant::now();
        while code == IN_PROGRESS {
            if start.elapsed() < SPIN {
                std::thread::yield_now()
            } else {
                std::thread::sleep(NAP)
            }
            code = self.state()?;
        }
        self.library.check(code)
    }

    fn check_live(&self) -> Result<(), String> {
        if self.has_ended() { Err("the NCCL communicator was aborted".into()) } else { Ok(()) }
    }

    /// It must be this thread's turn.
    fn state(&self) -> Result<c_int, String> {
        self.check_live()?;
        let mut code = 0;
        // SAFETY: the communicator is live, and an abort waits for its turn.
        self.library.check(unsafe { (self.library.async_error)(self.handle.0, &mut code) })?;
        Ok(code)
    }

    /// An error that NCCL's own threads have met. A thread that is enqueuing sees those itself.
    pub(super) fn poll(&self) -> Result<(), String> {
        let Ok(_turn) = self.turn.try_lock() else { return Ok(()) };
        self.state().and_then(|code| self.library.check(if code == IN_PROGRESS { 0 } else { code }))
    }

    /// Whether it has been closed or aborted.
    pub(super) fn has_ended(&self) -> bool {
        self.ended.load(SeqCst)
    }

    /// Ends the communicator once nothing is in flight. Unlike an abort, this lets NCCL's threads
    /// finish sending: a collective can be complete here while a peer still waits for its bytes.
    pub(super) fn close(self: &Arc<Self>) {
        self.end(self.library.destroy, CLOSE_GRACE);
    }

    /// Ends every collective in flight, which frees the streams that wait for them. It says whether that
    /// was done within `limit`.
    pub(super) fn abort(self: &Arc<Self>, limit: Duration) -> bool {
        // The collectives that the abort frees end with any values, so later seals must be spoiled first.
        self.gpu.raise_abort_flag();
        self.end(self.library.abort, limit)
    }

    fn end(self: &Arc<Self>, end: unsafe extern "C" fn(ncclComm_t) -> c_int, limit: Duration) -> bool {
        if self.ended.swap(true, SeqCst) {
            return true;
        }
        let own = self.clone();
        let ended = aside(move || {
            let _ = own.gpu.bind();
            // Ending frees the communicator, so a call that is inside NCCL must return first, however long it takes.
            drop(lock(&own.turn));
            // SAFETY: this runs once, no call is under way, and each later one finds `ended` when it has its turn.
            unsafe { end(own.handle.0) };
        });
        ended.recv_timeout(limit).is_ok()
    }
}
