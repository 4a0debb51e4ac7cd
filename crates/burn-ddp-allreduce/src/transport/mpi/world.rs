//! The start and end of MPI in this process. Those calls block, so they run on a thread that can be left behind.

use std::ffi::c_int;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::time::Duration;

use burn_ddp_launch::Fault;
use burn_ddp_launch::internal::{Job, Merger, Session, lock, spawn};

use super::library::{Family, Library, THREAD_SERIALIZED};
use super::operators::Operators;
use super::{fatal, interface, pmi, search, signals};
use crate::GroupError;
use crate::context::{Context, Setup};
use crate::merge::Alike;
use crate::posted::Audience;
use crate::transport::environment::{self, Changes};
use crate::transport::wait_for;

/// Finalising waits for every rank, and by then all are known to be there.
const FINALIZE_GRACE: Duration = Duration::from_secs(30);
/// A rank that has finished waits for the others for as long as they have a heartbeat.
const NO_LIMIT: Duration = Duration::from_secs(1 << 30);
/// How often an idle MPI gets a call. It sends only during calls, and a peer may still be waiting for the last bytes
/// of a collective that is complete here.
const PROGRESS_EVERY: Duration = Duration::from_millis(10);

/// Each group has a thread, and only one may be inside MPI at a time.
static TURN: Mutex<()> = Mutex::new(());

/// Waits for this thread's turn, for as long as `watch` finds no fault.
pub(super) fn turn(watch: impl Fn() -> Result<(), Fault>) -> Result<MutexGuard<'static, ()>, Fault> {
    loop {
        match TURN.try_lock() {
            Ok(turn) => return Ok(turn),
            Err(TryLockError::Poisoned(turn)) => return Ok(turn.into_inner()),
            Err(TryLockError::WouldBlock) => watch()?,
        }
        std::thread::yield_now();
    }
}

/// Waits for its turn with no deadline, on a thread that can be left behind.
pub(super) fn turn_whenever() -> MutexGuard<'static, ()> {
    lock(&TURN)
}

/// MPI, started on all ranks of the job.
pub(crate) struct World {
    pub(super) library: &'static Library,
    pub(super) operators: Operators,
    context: Arc<Context>,
    /// A group of all ranks that is used only for the last barrier.
    farewell: Session,
    /// Asks MPI's thread to end, and hears when it has.
    end: mpsc::Sender<mpsc::Sender<()>>,
}

impl World {
    /// Collective.
    pub(crate) fn start(setup: &Setup, job: &Job, is_on_first_machine: bool) -> Result<Self, GroupError> {
        let (library, is_launched) = load(setup, job)?;
        let mut changes = Changes::new();
        if !is_launched {
            let interface = interface::choose(setup, job.first_host(), is_on_first_machine)?;
            changes = stand_in_for_mpiexec(setup, &interface)?;
        }
        changes.insert(fatal::VARIABLE.into(), Some("1".into()));
        fatal::catch(setup.context).map_err(|error| setup.context.abort(error))?;
        let (report, reported) = mpsc::channel();
        let (end, asked_to_end) = mpsc::channel();
        let context = Arc::downgrade(setup.context);
        let place = [setup.context.rank, setup.context.world_size].map(|number| number as c_int);
        let session = setup.context.transport_session();
        // The call is logged first, so that it has the same number on all ranks as their barriers come.
        let call = session.begin("initialise MPI".into(), setup.limit);
        spawn(move || {
            let start = || fatal::contain(|| initialise(library, place));
            let started = environment::during(&changes, || signals::kept_around(start));
            let is_running = started.is_ok();
            if report.send(started).is_ok() && is_running {
                tend(library, is_launched, &context, &asked_to_end);
            }
        });
        let operators = setup.require("start MPI", wait_for(session, &call, &reported)?)?;
        Ok(Self {
            library,
            operators,
            context: setup.context.clone(),
            farewell: session.split(&Vec::from_iter(0..setup.context.world_size)),
            end,
        })
    }

    pub(crate) fn version(&self) -> String {
        self.library.version()
    }
}

impl Drop for World {
    /// A rank stays until all have finished, since its MPI may still have bytes to send. It first leaves the job, so
    /// that a rank which is waiting for it is told.
    fn drop(&mut self) {
        self.context.transport_session().leave();
        let call = self.farewell.post("the end of the job".into(), Vec::new(), Merger::CONCAT, NO_LIMIT);
        let (done, has_ended) = mpsc::channel();
        if self.farewell.collect(&call).is_ok() && self.end.send(done).is_ok() {
            let _ = has_ended.recv_timeout(FINALIZE_GRACE);
        }
    }
}

/// The library, once all ranks are known to have the same. Beside it comes whether the launcher has prepared its start.
fn load(setup: &Setup, job: &Job) -> Result<(&'static Library, bool), GroupError> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    let found = if IS_TAKEN.swap(true, Relaxed) {
        Err("a process can start MPI only once, and an earlier group of this one has".into())
    } else {
        signals::kept_around(|| search::find(job.launchers_mpi()))
    };
    let (library, is_launched) = setup.require("load MPI", found)?;
    let own = Alike::new(setup.context.rank, library.version());
    let Alike { first: (_, first), other } =
        setup.context.post_merge("MPI version".into(), &own, setup.limit)?.wait()?;
    match other {
        None => Ok((Box::leak(Box::new(library)), is_launched)),
        Some((rank, theirs)) => Err(GroupError::Transport(format!(
            "rank 0 has {first} and rank {rank} has {theirs}: install the same MPI on every machine"
        ))),
    }
}

/// Starts answering MPICH's requests to its launcher, and gives the variables that send it there.
fn stand_in_for_mpiexec(setup: &Setup, interface: &str) -> Result<Changes, GroupError> {
    let (ours, mpichs) = UnixStream::pair().map_err(|error| setup.context.abort(error))?;
    let Context { rank, world_size, .. } = **setup.context;
    let context = Arc::downgrade(setup.context);
    let limit = setup.limit;
    spawn(move || {
        let share = |own: pmi::Entries| {
            let posted = context.upgrade()?.post_list("MPI addresses".into(), &own, Audience::All, limit);
            let all: Vec<pmi::Entries> = posted.ok()?.wait().ok()?;
            Some(all.into_iter().flatten().collect())
        };
        if let (Err(reason), Some(context)) = (pmi::serve(ours, world_size, share), context.upgrade()) {
            context.abort(reason);
        }
    });

    // A launcher further out, such as `srun`, may have left variables that would send MPICH to it.
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut changes: Changes =
        names.filter(|name| name.starts_with("PMI")).map(|name| (name, None)).collect();
    for (name, value) in
        [("PMI_FD", mpichs.into_raw_fd() as usize), ("PMI_RANK", rank), ("PMI_SIZE", world_size)]
    {
        changes.insert(name.into(), Some(value.to_string()));
    }
    let defaults = [
        // Under UCX, any peer's death is fatal to MPICH 5. A build that has only UCX ignores this.
        ("MPIR_CVAR_CH4_NETMOD", "ofi"),
        ("FI_PROVIDER", "tcp"),
        ("FI_TCP_IFACE", interface),
        ("UCX_TLS", "tcp,self"),
        ("UCX_NET_DEVICES", interface),
        // Otherwise UCX patches the allocator's calls, for the sake of devices that TCP does not use.
        ("UCX_MEM_EVENTS", "no"),
    ];
    for (name, value) in defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()) {
        changes.insert(name.into(), Some(value.into()));
    }
    Ok(changes)
}

/// Starts MPI, and checks that it gives this process its `place`: its rank, and the world size.
fn initialise(library: &Library, place: [c_int; 2]) -> Result<Operators, String> {
    let _turn = turn_whenever();
    let call = &library.call;
    let mut threading = 0;
    let [mut rank, mut size] = [0; 2];
    // SAFETY: it is this thread's turn, MPI has not been started before, and each call writes one integer.
    unsafe {
        library.check((call.init_thread)(null_mut(), null_mut(), THREAD_SERIALIZED, &mut threading))?;
        // The default handler would end the process.
        library.check((call.set_errhandler)(library.world, library.errors_return))?;
        library.check((call.comm_rank)(library.world, &mut rank))?;
        library.check((call.comm_size)(library.world, &mut size))?;
    }
    if [rank, size] != place {
        let cure = match library.family {
            Family::Mpich => {
                "It may speak only PMIx, as Ubuntu 24.04's does: run `pip install mpich` on every machine"
            }
            Family::OpenMpi => "It is not the launcher's MPI: start the job with its own `mpirun`",
        };
        return Err(format!("{} sees it as rank {rank} of {size}. {cure}", library.version()));
    }
    if threading < THREAD_SERIALIZED {
        return Err("this MPI library cannot be called from a second thread".into());
    }
    // SAFETY: MPI has started, and it is this thread's turn.
    unsafe { Operators::create(library) }
}

/// Keeps MPI sending while the job is well. The standard wants the thread that started MPI to finalise it too.
fn tend(
    library: &Library,
    is_launched: bool,
    context: &Weak<Context>,
    end: &mpsc::Receiver<mpsc::Sender<()>>,
) {
    let is_well = || context.upgrade().is_some_and(|context| context.transport_session().check().is_ok());
    loop {
        match end.recv_timeout(PROGRESS_EVERY) {
            // Only a launcher minds if MPI is never finalised.
            Ok(_done) if is_launched => {
                let _turn = turn_whenever();
                // SAFETY: it is this thread's turn, and all groups have ended.
                fatal::contain(|| unsafe { (library.call.finalize)() });
                return;
            }
            Err(RecvTimeoutError::Timeout) if is_well() => {
                if let Ok(_turn) = TURN.try_lock() {
                    // SAFETY: it is this thread's turn. The call looks for a message that nobody sends.
                    fatal::contain(|| unsafe {
                        (library.call.probe)(0, 1, library.world, &mut 0, library.no_status())
                    });
                }
            }
            _ => return,
        }
    }
}
