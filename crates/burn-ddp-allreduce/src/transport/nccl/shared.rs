//! What the threads that enqueue collectives share with the watchdog.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use burn_ddp_launch::internal::{Call, Session};
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaEvent, DriverError};

use super::communicator::Communicator;
use crate::context::Context;

pub(super) struct Shared {
    pub(super) context: Arc<Context>,
    pub(super) cuda: Arc<CudaContext>,
    pub(super) communicator: Communicator,
    /// Enqueued collectives, oldest first, each with the event that marks its end.
    pub(super) in_flight: Mutex<VecDeque<(Call, Arc<CudaEvent>)>>,
    pub(super) closing: AtomicBool,
}

impl Shared {
    pub(super) fn session(&self) -> &Session {
        self.context.transport_session()
    }

    pub(super) fn event(&self) -> Result<Arc<CudaEvent>, DriverError> {
        let timed = self.context.trace.as_ref().map(|_| CUevent_flags::CU_EVENT_DEFAULT);
        self.cuda.new_event(timed).map(Arc::new)
    }

    pub(super) fn failer(self: &Arc<Self>) -> impl FnOnce(String) + Send + use<> {
        let shared = self.clone();
        move |reason| drop(shared.session().abort(reason))
    }
}
