//! What the threads that enqueue collectives share with the watchdog.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use burn::tensor::kind::Numeric;
use burn::tensor::{Device, Tensor, TensorData};
use burn_ddp_kernels::costs::{self, Cost};
use burn_ddp_kernels::reading;
use burn_ddp_launch::internal::{Call, Session, lock};

use super::communicator::Communicator;
use super::platform::{Event, Gpu};
use crate::GroupError;
use crate::context::Context;

pub(super) struct Shared {
    pub(super) context: Arc<Context>,
    pub(super) gpu: Arc<dyn Gpu>,
    pub(super) device: Device,
    pub(super) communicator: Arc<Communicator>,
    /// Started collectives by number. Once one is enqueued, it has the event that marks its end.
    pub(super) in_flight: Mutex<BTreeMap<u64, Unfinished>>,
    /// The number of the last call that NCCL was given.
    pub(super) enqueued: AtomicU64,
    pub(super) events: Mutex<Vec<Arc<dyn Event>>>,
    pub(super) closing: AtomicBool,
}

pub(super) type Unfinished = (Call, Option<Arc<dyn Event>>);

impl Shared {
    pub(super) fn session(&self) -> &Session {
        self.context.transport_session()
    }

    /// One that nothing refers to any longer, or else a new one. A trace keeps its events, which are timed.
    pub(super) fn event(&self) -> Result<Arc<dyn Event>, String> {
        let is_timed = self.context.trace.is_some();
        let mut events = lock(&self.events);
        if let Some(idle) = events.iter().find(|event| Arc::strong_count(event) == 1) {
            return Ok(idle.clone());
        }
        costs::count(Cost::Event);
        let event = self.gpu.event(is_timed)?;
        events.extend((!is_timed).then(|| event.clone()));
        Ok(event)
    }

    /// Waits for a tensor's values. After a fault they could be any, so that is an error.
    pub(super) fn read<K: Numeric>(&self, tensor: Tensor<1, K>) -> Result<TensorData, GroupError> {
        let data = reading::now(tensor);
        self.session().check()?;
        data.map_err(|error| self.context.abort(format!("its device failed: {error}")))
    }

    /// Fails the job if `outcome` is an error.
    pub(super) fn require(&self, outcome: Result<(), String>) {
        if let Err(reason) = outcome {
            self.session().abort(reason);
        }
    }
}
