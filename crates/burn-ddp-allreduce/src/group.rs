//! The handle on a job: who this rank is, and whether the job is still well.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::tensor::Device;
use burn_ddp_launch::internal::Session;
use burn_ddp_support::lock;

use crate::GroupError;
use crate::trace::{Lane, Stamp, Trace};
use crate::transport::Link;

/// The ranks of a job, as one of them sees it. Clones are handles on the same group.
///
/// All ranks must make the same collective calls in the same order. If they do not, or if a rank
/// dies or a deadline passes, every rank gets an error that says so, and the group stays failed.
#[derive(Clone)]
pub struct Group(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) local_rank: usize,
    pub(crate) device: Device,
    pub(crate) training_device: Mutex<Option<Device>>,
    pub(crate) timeout: Duration,
    pub(crate) first_step_timeout: Duration,
    pub(crate) in_first_step: AtomicBool,
    pub(crate) loss_weight: AtomicU64,
    pub(crate) link: Link,
    pub(crate) context: Arc<Context>,
}

/// What a group shares with its transport's threads.
pub(crate) struct Context {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    /// A lone rank has none.
    pub(crate) session: Option<Session>,
    pub(crate) collectives: AtomicU64,
    pub(crate) exchanges: AtomicU64,
    pub(crate) bytes: AtomicU64,
    pub(crate) trace: Option<Trace>,
}

impl Context {
    /// The session, for a transport. Only a lone rank has none, and it has no transport.
    pub(crate) fn transport_session(&self) -> &Session {
        self.session.as_ref().expect("a transport has a session")
    }
}

/// What a rank has communicated so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Tensor collectives started.
    pub collectives: u64,
    /// Exchanges of small values and barriers started.
    pub exchanges: u64,
    /// Tensor bytes received from other ranks, which over all ranks equals the bytes sent. Shared
    /// memory counts its copies. NCCL and MPI are counted as a ring would move them.
    pub bytes: u64,
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.world_size())
    }
}

impl Group {
    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.context.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.0.context.world_size
    }

    /// This process's position among the ranks of its machine.
    pub fn local_rank(&self) -> usize {
        self.0.local_rank
    }

    /// This rank's device, without autodiff.
    pub fn device(&self) -> Device {
        self.0.device.clone()
    }

    /// The calls and bytes so far.
    pub fn counters(&self) -> Counters {
        let context = &self.0.context;
        Counters {
            collectives: context.collectives.load(Relaxed),
            exchanges: context.exchanges.load(Relaxed),
            bytes: context.bytes.load(Relaxed),
        }
    }

    /// The job's fault, if it has failed. It does not communicate.
    ///
    /// NCCL's collectives finish after their `wait` has returned. Check after reading such a
    /// result on the host, unless another call on the group follows anyway.
    pub fn check(&self) -> Result<(), GroupError> {
        self.0.context.session.as_ref().map_or(Ok(()), |session| Ok(session.check()?))
    }

    /// Fails the job on every rank with `reason`, and returns the error that they all get.
    pub fn abort(&self, reason: impl std::fmt::Display) -> GroupError {
        match &self.0.context.session {
            Some(session) => session.abort(reason.to_string()).into(),
            None => GroupError::Argument(reason.to_string()),
        }
    }
}

#[doc(hidden)]
impl Group {
    /// The deadline that a call made now gets.
    pub fn timeout(&self) -> Duration {
        match self.0.in_first_step.load(Relaxed) {
            true => self.0.timeout.max(self.0.first_step_timeout),
            false => self.0.timeout,
        }
    }

    /// The newest replica's device, whose checkpointing strategy its inputs must share.
    pub fn training_device(&self) -> Device {
        lock(&self.0.training_device).clone().unwrap_or_else(|| self.device().autodiff())
    }

    pub fn set_training_device(&self, device: Option<Device>) {
        *lock(&self.0.training_device) = device;
    }

    pub fn set_in_first_step(&self, first: bool) {
        self.0.in_first_step.store(first, Relaxed);
    }

    /// The weight of the loss whose backward pass is running, for operations that mix ranks.
    pub fn loss_weight(&self) -> f64 {
        f64::from_bits(self.0.loss_weight.load(Relaxed))
    }

    pub fn set_loss_weight(&self, weight: f64) {
        self.0.loss_weight.store(weight.to_bits(), Relaxed);
    }

    /// Runs `work`, as a span of the trace if there is one.
    pub fn traced<T>(&self, name: &str, work: impl FnOnce() -> T) -> T {
        self.span(Lane::Compute, name, work)
    }

    /// For benchmarks: makes shared memory take as long as a link of this speed would.
    pub fn simulate_link(&self, bytes_per_second: Option<f64>) {
        if let Link::Host(worker) = &self.0.link {
            worker.simulate_link(bytes_per_second);
        }
    }

    pub(crate) fn span<T>(&self, lane: Lane, name: &str, work: impl FnOnce() -> T) -> T {
        let Some(trace) = &self.0.context.trace else { return work() };
        let start = self.stamp();
        let result = work();
        trace.record(lane, name, start, self.stamp());
        result
    }

    fn stamp(&self) -> Stamp {
        #[cfg(feature = "cuda")]
        if let Link::Nccl(nccl) = &self.0.link {
            return nccl.stamp();
        }
        Stamp::now()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.link.close();
        let (trace, session) = (&self.context.trace, &self.context.session);
        // After a failure the device's timestamps may never arrive.
        if let (Some(trace), Ok(())) = (trace, session.as_ref().map_or(Ok(()), Session::check)) {
            trace.finish(self.context.rank);
        }
    }
}
