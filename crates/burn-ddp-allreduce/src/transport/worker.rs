//! The communication thread of the transports that work on host memory.
//!
//! Collectives run one at a time, in order. A caller that would otherwise sleep in `wait` runs the
//! next one itself, which saves two thread switches. While the caller keeps waiting at once, the
//! thread is not even woken: it dozes, and looks for work by itself.
//!
//! A call into MPI may never return once a peer has died. So only the thread makes those, and a caller that learns
//! of a fault leaves it behind.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use burn::tensor::kind::Numeric;
use burn::tensor::{Bytes, DType, Tensor, TensorData};
use burn_ddp_launch::Fault;
use burn_ddp_launch::internal::{Call, Session, lock, spawn};

use super::staging::Staged;
use crate::Pending;
use crate::context::{Context, Count};
use crate::op::Op;
use crate::trace::{Lane, Stamp};

/// How long collectives that nobody waited for may hold up a rank that is leaving.
const DRAIN: Duration = Duration::from_secs(2);

/// A caller that waits this soon after starting had nothing to overlap.
const AT_ONCE: Duration = Duration::from_micros(100);
/// The most that dozing delays a collective which nobody waits for.
const DOZE: Duration = Duration::from_millis(2);

/// How often a caller looks for a fault while the thread is inside a library.
const WATCH_EVERY: Duration = Duration::from_millis(100);
/// How long after a fault the thread has to come out by itself.
const LAST_CHANCE: Duration = Duration::from_millis(500);

/// One collective, as a transport sees it.
pub(super) struct Task<'a> {
    pub(super) session: &'a Session,
    pub(super) call: &'a Call,
    pub(super) op: &'a Op,
    pub(super) dtype: DType,
    waiters: &'a AtomicUsize,
}

impl Task<'_> {
    /// The same call, carried out as another operation.
    pub(super) fn with<'a>(&'a self, op: &'a Op, dtype: DType) -> Task<'a> {
        Task { op, dtype, ..*self }
    }

    /// Whether compute is waiting, so that spinning takes no time from it.
    pub(super) fn is_awaited(&self) -> bool {
        self.waiters.load(Relaxed) > 0
    }

    /// Equal on ranks that are making the same call.
    pub(super) fn signature(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.call.number, &self.call.description).hash(&mut hasher);
        hasher.finish()
    }
}

pub(super) trait HostTransport: Send {
    /// Runs `task` in place on the whole buffer, and returns the bytes received.
    fn run(&mut self, task: &Task, buffer: &mut Bytes) -> Result<usize, Fault>;

    /// Whether `run` calls a library that may never return.
    fn may_get_stuck(&self) -> bool {
        false
    }
}

type Outcome = Mutex<Option<Result<TensorData, Fault>>>;

struct Job {
    call: Call,
    op: Op,
    data: Staged,
    outcome: Weak<Outcome>,
}

struct WorkerState {
    queue: VecDeque<Job>,
    /// `None` while a thread is running a job with it.
    transport: Option<Box<dyn HostTransport>>,
    simulated_speed: Option<f64>,
    closing: bool,
    /// Whether the last `wait` came at once.
    blocking: bool,
    dozing: bool,
    /// Whether the thread has been left behind in a library.
    is_stuck: bool,
}

struct Shared {
    context: Arc<Context>,
    state: Mutex<WorkerState>,
    changed: Condvar,
    waiters: AtomicUsize,
    may_get_stuck: bool,
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub(super) fn spawn(transport: Box<dyn HostTransport>, context: Arc<Context>) -> Self {
        let may_get_stuck = transport.may_get_stuck();
        let state = WorkerState {
            queue: VecDeque::new(),
            transport: Some(transport),
            simulated_speed: None,
            closing: false,
            blocking: false,
            dozing: false,
            is_stuck: false,
        };
        let shared = Arc::new(Shared {
            context,
            state: Mutex::new(state),
            changed: Condvar::new(),
            waiters: 0.into(),
            may_get_stuck,
        });
        let own = shared.clone();
        let thread = spawn(move || own.serve());
        Self { shared, thread: Some(thread) }
    }

    pub(super) fn start<K: Numeric + 'static>(
        &self,
        call: Call,
        op: Op,
        flat: Tensor<1, K>,
    ) -> Pending<Tensor<1, K>> {
        let device = flat.device();
        let dtype = flat.dtype();
        let context = &self.shared.context;
        let data = match Staged::start(&op, context.rank, flat) {
            Ok(data) => data,
            Err(error) => return Pending::ready(Err(context.abort(format!("its device failed: {error}")))),
        };
        let outcome = Arc::new(Mutex::new(None));
        let job = Job { call: call.clone(), op, data, outcome: Arc::downgrade(&outcome) };
        let mut state = lock(&self.shared.state);
        state.queue.push_back(job);
        if !state.dozing {
            self.shared.changed.notify_all();
        }
        drop(state);

        let shared = self.shared.clone();
        let started = Instant::now();
        Pending::new(move || {
            if shared.may_get_stuck {
                shared.watch_over(&outcome, &call)?;
            } else {
                shared.wait_for(&outcome, started.elapsed() < AT_ONCE);
            }
            let data = lock(&outcome).take().expect("the job has run")?;
            Ok(Tensor::from_data(data, (&device, dtype)))
        })
    }

    pub(crate) fn simulate_link(&self, bytes_per_second: Option<f64>) {
        lock(&self.shared.state).simulated_speed = bytes_per_second;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let mut state = lock(&self.shared.state);
        state.closing = true;
        self.shared.changed.notify_all();
        drop(state);
        if !self.shared.becomes_idle(DRAIN) {
            self.shared.session().abort("it left in the middle of a collective".into());
            if self.shared.may_get_stuck && !self.shared.becomes_idle(LAST_CHANCE) {
                return;
            }
        }
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn session(&self) -> &Session {
        self.context.transport_session()
    }

    fn serve(&self) {
        let mut state = lock(&self.state);
        while !(state.closing && state.queue.is_empty()) {
            if state.transport.is_some() && !state.queue.is_empty() {
                state = self.run_next(state);
                self.changed.notify_all();
                continue;
            }
            state.dozing = std::mem::take(&mut state.blocking);
            let nap = if state.dozing { DOZE } else { Duration::MAX };
            state = self.changed.wait_timeout(state, nap).unwrap_or_else(|poison| poison.into_inner()).0;
            state.dozing = false;
        }
    }

    fn wait_for(&self, outcome: &Outcome, at_once: bool) {
        let mut state = lock(&self.state);
        state.blocking = at_once;
        self.waiters.fetch_add(1, Relaxed);
        while lock(outcome).is_none() {
            state = if state.transport.is_some() && !state.queue.is_empty() {
                self.run_next(state)
            } else {
                self.changed.wait(state).unwrap_or_else(|poison| poison.into_inner())
            };
        }
        let others = self.waiters.fetch_sub(1, Relaxed) > 1;
        if others || !state.queue.is_empty() {
            self.changed.notify_all();
        }
    }

    /// Waits until the thread has run `call`, or the job has failed.
    fn watch_over(&self, outcome: &Outcome, call: &Call) -> Result<(), Fault> {
        let has_run = |limit| self.holds_within(limit, |_| lock(outcome).is_some());
        self.waiters.fetch_add(1, Relaxed);
        let mut health = Ok(());
        while health.is_ok() && !has_run(WATCH_EVERY) {
            health = self.session().watch(call);
        }
        self.waiters.fetch_sub(1, Relaxed);
        if has_run(LAST_CHANCE) {
            return Ok(());
        }
        lock(&self.state).is_stuck = true;
        health
    }

    fn becomes_idle(&self, limit: Duration) -> bool {
        self.holds_within(limit, |state| state.queue.is_empty() && state.transport.is_some())
    }

    /// Waits for at most `limit` until `condition` holds. A thread that is stuck is not waited for.
    fn holds_within(&self, limit: Duration, condition: impl Fn(&WorkerState) -> bool) -> bool {
        let must_wait = |state: &mut WorkerState| !state.is_stuck && !condition(state);
        let waited = self.changed.wait_timeout_while(lock(&self.state), limit, must_wait);
        condition(&waited.unwrap_or_else(|poison| poison.into_inner()).0)
    }

    fn run_next(&self, mut state: MutexGuard<WorkerState>) -> MutexGuard<'_, WorkerState> {
        let Job { call, op, data, outcome } = state.queue.pop_front().expect("a queued job");
        let mut transport = state.transport.take().expect("an idle transport");
        let speed = state.simulated_speed;
        drop(state);

        let mut started = Instant::now();
        let run = std::panic::AssertUnwindSafe(|| {
            let data =
                data.wait().map_err(|error| self.session().abort(format!("its device failed: {error}")))?;
            started = Instant::now();
            self.run(transport.as_mut(), &call, &op, data)
        });
        let result = std::panic::catch_unwind(run)
            .unwrap_or_else(|_| Err(self.session().abort(format!("{} panicked", call.description))));
        if let Ok((_, received)) = result {
            self.context.count(Count::Bytes, received as u64);
            if let Some(speed) = speed {
                std::thread::sleep(
                    Duration::from_secs_f64(received as f64 / speed).saturating_sub(started.elapsed()),
                );
            }
        }
        if let Some(trace) = &self.context.trace {
            trace.record(Lane::Communication, &call.description, Stamp::Host(started), Stamp::now());
        }

        let mut state = lock(&self.state);
        state.transport = Some(transport);
        if let Some(outcome) = outcome.upgrade() {
            *lock(&outcome) = Some(result.map(|(data, _)| data));
        }
        state
    }

    fn run(
        &self,
        transport: &mut dyn HostTransport,
        call: &Call,
        op: &Op,
        data: TensorData,
    ) -> Result<(TensorData, usize), Fault> {
        let session = self.session();
        session.check()?;
        let (mut buffer, shape, dtype) = data.into_parts();

        let received =
            transport.run(&Task { session, call, op, dtype, waiters: &self.waiters }, &mut buffer)?;
        Ok((TensorData::from_bytes(buffer, shape, dtype), received))
    }
}
