//! An MPI communicator of some ranks of the job.

use std::ffi::c_int;
use std::sync::Arc;

use super::fatal;
use super::library::{Handle, Library};
use super::world::{self, World};
use crate::GroupError;
use crate::context::{Context, Setup};
use crate::transport::{aside, wait_for};

pub(super) struct Communicator {
    pub(super) handle: Handle,
    context: Arc<Context>,
    pub(super) world: Arc<World>,
}

impl Communicator {
    /// All ranks of the group make this call. Only the `members` get a communicator, in which they keep their order.
    ///
    /// Unlike `MPI_Comm_split`, this needs no place among the collectives that a parent still has queued.
    pub(super) fn of(
        setup: &Setup,
        world: &Arc<World>,
        members: &[usize],
    ) -> Result<Option<Self>, GroupError> {
        let session = setup.context.transport_session();
        let call = session.begin("connect MPI".into(), setup.limit);
        if !members.contains(&setup.context.rank) {
            return Ok(None);
        }
        let members: Vec<_> = members.iter().map(|rank| session.job_rank(*rank) as c_int).collect();
        let library = world.library;
        let handle = wait_for(session, &call, &aside(move || fatal::contain(|| create(library, &members))))?;
        let handle =
            handle.map_err(|error| setup.context.abort(format!("MPI failed to connect: {error}")))?;
        Ok(Some(Self { handle, context: setup.context.clone(), world: world.clone() }))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let health = || self.context.transport_session().check();
        if let Ok(_turn) = health().and_then(|()| world::turn(health)) {
            // SAFETY: the communicator is this one's own, and without a fault all its calls have ended.
            unsafe { (self.world.library.call.comm_free)(&mut self.handle) };
        }
    }
}

/// It blocks until all the `members` have made this call.
fn create(library: &Library, members: &[c_int]) -> Result<Handle, String> {
    let _turn = world::turn_whenever();
    let call = &library.call;
    let [mut all, mut group, mut communicator] = [0; 3];
    // SAFETY: MPI has started, it is this thread's turn, and each call writes one handle.
    unsafe {
        library.check((call.comm_group)(library.world, &mut all))?;
        library.check((call.group_incl)(all, members.len() as c_int, members.as_ptr(), &mut group))?;
        library.check((call.comm_create_group)(library.world, group, 0, &mut communicator))?;
        library.check((call.set_errhandler)(communicator, library.errors_return))?;
        library.check((call.group_free)(&mut group))?;
        library.check((call.group_free)(&mut all))?;
    }
    Ok(communicator)
}
