//! The handle on a job: who this rank is, and whether the job is still well.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::tensor::Device;
use burn_ddp_launch::internal::{Session, lock};

use crate::GroupError;
use crate::context::{Context, Count};
use crate::trace::{Lane, Stamp};
use crate::transport::{Equipment, Link};

/// The ranks of a job, as one of them sees it. Clones are handles on the same group.
///
/// All ranks must make the same collective calls in the same order. If they do not, or if a rank
/// dies or a deadline passes, every rank gets an error that says so, and the group stays failed.
#[derive(Clone, derive_more::Debug)]
#[doc(alias("ProcessGroup"))]
#[debug("Group(rank {} of {})", self.rank(), self.world_size())]
pub struct Group {
    pub(crate) inner: Arc<Inner>,
    /// What this handle's calls are for. Calls match only if their labels do.
    label: Option<Arc<str>>,
    pub(crate) is_vouched_for: bool,
}

/// While one lives, calls get the longer deadline that compiling kernels needs.
pub struct LongTimeout(#[expect(dead_code, reason = "it is only counted")] Arc<()>);

/// What is the same in all groups of a process.
pub(crate) struct Process {
    pub(crate) local_rank: usize,
    /// The lowest rank of the job on this machine.
    pub(crate) machine: usize,
    /// All but the transport, which each group has for itself.
    pub(crate) equipment: Equipment,
    pub(crate) device: Device,
    pub(crate) timeout: Duration,
    pub(crate) long_timeout: Duration,
    pub(crate) heartbeat_timeout: Duration,
    /// Each [`LongTimeout`] has a clone.
    pub(crate) long_timeout_holders: Arc<()>,
}

pub(crate) struct Inner {
    pub(crate) process: Arc<Process>,
    /// What errors add to the name of a sub-group's call.
    pub(crate) suffix: String,
    pub(crate) extensions: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    pub(crate) link: Link,
    pub(crate) context: Arc<Context>,
    /// Keeps the parent alive, because its transport must outlive this group's.
    pub(crate) parent: Option<Group>,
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

impl Group {
    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.inner.context.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.inner.context.world_size
    }

    /// This process's position among the ranks of its machine.
    pub fn local_rank(&self) -> usize {
        self.inner.process.local_rank
    }

    /// This rank's device, without autodiff.
    pub fn device(&self) -> Device {
        self.inner.process.device.clone()
    }

    /// The calls and bytes so far, with those of the groups that were split from this one.
    pub fn counters(&self) -> Counters {
        let context = &self.inner.context;
        Counters {
            collectives: context.total(Count::Collectives),
            exchanges: context.total(Count::Exchanges),
            bytes: context.total(Count::Bytes),
        }
    }

    /// The job's fault, if it has failed. It does not communicate.
    ///
    /// NCCL's collectives finish after their `wait` has returned. Check after reading such a
    /// result on the host, unless another call on the group follows anyway.
    pub fn check(&self) -> Result<(), GroupError> {
        self.inner.context.session.as_ref().map_or(Ok(()), |session| Ok(session.check()?))
    }

    /// Fails the job on every rank with `reason`, and returns the error that they all get.
    pub fn abort(&self, reason: impl std::fmt::Display) -> GroupError {
        self.inner.context.abort(reason)
    }
}

#[doc(hidden)]
impl Group {
    pub(crate) fn new(inner: Inner) -> Self {
        Self { inner: Arc::new(inner), label: None, is_vouched_for: false }
    }

    /// The deadline that a call made now gets.
    pub fn timeout(&self) -> Duration {
        if Arc::strong_count(&self.inner.process.long_timeout_holders) > 1 {
            self.inner.process.long_timeout
        } else {
            self.inner.process.timeout
        }
    }

    /// How long a rank may be silent.
    pub fn heartbeat_timeout(&self) -> Duration {
        self.inner.process.heartbeat_timeout
    }

    pub fn extend_timeout(&self) -> LongTimeout {
        LongTimeout(self.inner.process.long_timeout_holders.clone())
    }

    /// Has the launcher name `rank`, if the job ends before its next call.
    pub fn suspect(&self, rank: usize, reason: &str) {
        self.inner.context.session.iter().for_each(|session| session.suspect(rank, reason));
    }

    /// Asks the launcher to give the survivors of a fault this long to exit.
    pub fn ask_for_grace(&self, grace: Duration) {
        self.inner.context.session.iter().for_each(|session| session.ask_for_grace(grace));
    }

    /// A number that ranks share exactly if they share a machine.
    pub fn machine(&self) -> usize {
        self.inner.process.machine
    }

    /// The bytes that this process has sent and received on the control plane.
    pub fn control_bytes(&self) -> u64 {
        self.inner.context.session.as_ref().map_or(0, Session::traffic)
    }

    /// A handle whose calls match only those with the same `label`.
    pub fn labelled(&self, label: &str) -> Self {
        Self { label: Some(label.into()), ..self.clone() }
    }

    /// A handle for a caller whose exchanges show that ranks make the same calls, before a result counts.
    /// With NCCL that saves each collective a round trip.
    pub fn vouched_for(&self) -> Self {
        Self { is_vouched_for: true, ..self.clone() }
    }

    /// What this rank runs on.
    pub fn equipment(&self) -> Equipment {
        Equipment { transport: self.inner.link.describe(), ..self.inner.process.equipment.clone() }
    }

    pub(crate) fn describe(&self, call: String) -> String {
        match &self.label {
            Some(label) => format!("{call} of {label}{}", self.inner.suffix),
            None => call + &self.inner.suffix,
        }
    }

    /// This group's value of type `T`, which is made on first use and dropped with the group.
    ///
    /// It must hold no handle on the group, or the group would never end.
    pub fn extension<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut extensions = lock(&self.inner.extensions);
        let value = extensions.entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(T::default()));
        value.clone().downcast().expect("a value is stored under its own type")
    }

    /// Runs `work`, as a span of the trace if there is one.
    pub fn traced<T>(&self, name: &str, work: impl FnOnce() -> T) -> T {
        self.span(Lane::Compute, name, work)
    }

    /// Writes the trace of a job that has failed. That cannot wait until the group is dropped, because the graph of
    /// the last forward pass may keep the group alive.
    pub fn write_trace_if_failed(&self) {
        if self.check().is_err() {
            self.whole_job().inner.context.write_trace();
        }
    }

    /// How long this rank has been blocked on other ranks so far.
    pub fn waited(&self) -> Duration {
        Duration::from_nanos(self.inner.context.total(Count::Nanoseconds))
    }

    /// Marks in the trace, if there is one, that `rank` has just been `seconds` behind the others.
    pub fn trace_delay(&self, rank: usize, cause: String, seconds: f64) {
        if let Some(trace) = &self.inner.context.trace {
            trace.record_delay(rank, cause, seconds, self.stamp());
        }
    }

    /// For benchmarks: makes shared memory take as long as a link of this speed would.
    pub fn simulate_link(&self, bytes_per_second: Option<f64>) {
        if let Link::Host(worker, _) = &self.inner.link {
            worker.simulate_link(bytes_per_second);
        }
    }

    pub(crate) fn span<T>(&self, lane: Lane, name: &str, work: impl FnOnce() -> T) -> T {
        let Some(trace) = &self.inner.context.trace else { return work() };
        let start = self.stamp();
        let result = work();
        trace.record(lane, name, start, self.stamp());
        result
    }

    fn stamp(&self) -> Stamp {
        #[cfg(feature = "cuda")]
        if let Link::Nccl(nccl) = &self.inner.link {
            return nccl.stamp();
        }
        Stamp::now()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // This ends the transport's threads, once what is in flight has finished or failed. They may need the control
        // plane until then.
        self.link = Link::Alone;
        if self.parent.is_none() {
            self.context.write_trace();
            self.context.session.iter().for_each(Session::leave_job);
        }
    }
}
