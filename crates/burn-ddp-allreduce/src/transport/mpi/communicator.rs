//! The start and end of MPI and of its communicators. Those calls block, so they run where they can be left behind.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, mpsc};
use std::time::Duration;

use burn_ddp_launch::Fault;
use burn_ddp_launch::internal::{Call, Session, lock};
use mpi::traits::Communicator as _;
use mpi::{Threading, ffi};

use crate::GroupError;
use crate::context::{Context, Setup};

/// Finalising waits for every rank, and by then all are known to be there.
const FINALIZE_GRACE: Duration = Duration::from_secs(30);
const LAST_RANK_WAIT: Duration = Duration::from_secs(3600);

/// Each group has a thread, and only one may be inside MPI at a time.
static TURN: Mutex<()> = Mutex::new(());

/// Waits for this thread's turn, for as long as `call` can still finish.
pub(super) fn turn(session: &Session, call: &Call) -> Result<MutexGuard<'static, ()>, Fault> {
    loop {
        match TURN.try_lock() {
            Ok(turn) => return Ok(turn),
            Err(TryLockError::Poisoned(turn)) => return Ok(turn.into_inner()),
            Err(TryLockError::WouldBlock) => session.watch(call)?,
        }
        std::thread::yield_now();
    }
}

struct Handle(ffi::MPI_Comm);

// SAFETY: MPI was started for calls from any thread, one at a time, which `TURN` ensures.
unsafe impl Send for Handle {}

pub(super) struct Communicator {
    context: Arc<Context>,
    handle: Handle,
    /// The whole job's has the thread that initialised MPI finalise it, as the standard asks, and hears when it has.
    finalize: Option<mpsc::Sender<mpsc::Sender<()>>>,
}

impl Communicator {
    pub(super) fn of_job(setup: &Setup) -> Result<Self, GroupError> {
        let (report, reported) = mpsc::channel();
        let (finalize, asked) = mpsc::channel();
        let place = (setup.context.rank, setup.context.world_size);
        std::thread::spawn(move || own_mpi(place, &report, &asked));
        let outcome = wait_for(setup, "initialise MPI", &reported)?;
        // SAFETY: this is a constant of the MPI library.
        let handle = Handle(unsafe { ffi::RSMPI_COMM_WORLD });
        let own = Self { context: setup.context.clone(), handle, finalize: Some(finalize) };
        setup.agree("start MPI", outcome).map(|()| own)
    }

    /// Unlike `MPI_Comm_split`, this needs no place among the collectives that the parent still has queued.
    pub(super) fn of_group(setup: &Setup) -> Result<Self, GroupError> {
        let session = setup.context.transport_session();
        let (report, reported) = mpsc::channel();
        let members: Vec<_> =
            (0..setup.context.world_size).map(|rank| session.job_rank(rank) as c_int).collect();
        std::thread::spawn(move || report.send(create(&members)));
        let handle = wait_for(setup, "split MPI", &reported)?.map_err(|error| setup.context.abort(error))?;
        Ok(Self { context: setup.context.clone(), handle, finalize: None })
    }

    pub(super) fn handle(&self) -> ffi::MPI_Comm {
        self.handle.0
    }
}

impl Drop for Communicator {
    /// Finalising waits for every rank with no deadline, so it happens only once all are here.
    fn drop(&mut self) {
        let Some(finalize) = &self.finalize else {
            let session = self.context.transport_session();
            if session.check().is_ok() {
                let _turn = lock(&TURN);
                // SAFETY: the communicator is this one's own, and without a fault all its calls have ended.
                unsafe { ffi::MPI_Comm_free(&mut self.handle.0) };
            }
            return;
        };
        let all_here = self.context.post_merge("the end of the job".into(), &(), LAST_RANK_WAIT);
        let (done, finalized) = mpsc::channel();
        if all_here.and_then(|posted| posted.wait()).is_ok() && finalize.send(done).is_ok() {
            let _ = finalized.recv_timeout(FINALIZE_GRACE);
        }
    }
}

fn wait_for<T>(setup: &Setup, name: &str, outcome: &mpsc::Receiver<T>) -> Result<T, Fault> {
    let session = setup.context.transport_session();
    let call = session.begin(name.into(), setup.limit);
    loop {
        match outcome.recv_timeout(Duration::from_millis(100)) {
            Ok(outcome) => return Ok(outcome),
            Err(_) => session.watch(&call)?,
        }
    }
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

/// A communicator of these ranks of the job, which all make this call.
fn create(members: &[c_int]) -> Result<Handle, String> {
    let _turn = lock(&TURN);
    let check =
        |code| if code == 0 { Ok(()) } else { Err(format!("MPI failed to split: {}", describe(code))) };
    // SAFETY: MPI is initialised, it is this thread's turn, and each call writes one handle.
    unsafe {
        let mut all = ffi::RSMPI_GROUP_NULL;
        let mut group = ffi::RSMPI_GROUP_NULL;
        let mut comm = ffi::RSMPI_COMM_NULL;
        check(ffi::MPI_Comm_group(ffi::RSMPI_COMM_WORLD, &mut all))?;
        check(ffi::MPI_Group_incl(all, members.len() as c_int, members.as_ptr(), &mut group))?;
        check(ffi::MPI_Comm_create_group(ffi::RSMPI_COMM_WORLD, group, 0, &mut comm))?;
        check(ffi::MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN))?;
        check(ffi::MPI_Group_free(&mut group))?;
        check(ffi::MPI_Group_free(&mut all))?;
        Ok(Handle(comm))
    }
}

/// It must be this thread's turn.
pub(super) fn describe(code: c_int) -> String {
    let mut text = vec![0u8; ffi::MPI_MAX_ERROR_STRING as usize];
    let mut len = 0;
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    String::from_utf8_lossy(&text[..len as usize]).into_owned()
}
