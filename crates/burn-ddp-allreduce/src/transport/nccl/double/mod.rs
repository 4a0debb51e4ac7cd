//! A stand-in for CUDA and NCCL, under which the real NCCL transport runs on CubeCL's CPU runtime.
//!
//! It behaves as NCCL's documentation says at its worst: a collective whose peer is gone never ends, and one
//! that ranks disagree on ends with rubbish. It shows nothing about a GPU.

mod gpu;
mod nccl;
mod wires;

use std::sync::Mutex;

use crate::{Group, GroupConfig, GroupError, Hardware};

/// A way to misbehave.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Quirk {
    /// It is NCCL 2.12, whose calls block.
    Old,
    /// All ranks see the same one GPU.
    OneGpu,
    /// Each rank sees only its own GPU, and set-up fails.
    HiddenPeers,
    /// A collective is never enqueued.
    StuckEnqueue,
    /// The call that enqueues a collective returns only after four seconds.
    SlowEnqueue,
    /// A collective fails after it was enqueued.
    AsyncError,
    /// An abort never returns, and frees nothing.
    StuckAbort,
    /// Destroying a communicator closes its connections, and then takes long.
    SlowClose,
    /// A collective reads its input only after half a second.
    SlowRead,
    /// The process dies in its next all-reduce of one integer, which is a deferred step's seal.
    DeathInSeal,
    /// A kernel has faulted, so every question to the GPU gives an error.
    KernelFault,
    /// The driver lacks a function that only one of our threads calls, and its bindings panic.
    MissingSymbol,
}

static QUIRKS: Mutex<Vec<Quirk>> = Mutex::new(Vec::new());

impl Quirk {
    /// For the rest of this process.
    pub fn turn_on(self) {
        QUIRKS.lock().unwrap().push(self);
    }

    fn is_on(self) -> bool {
        QUIRKS.lock().unwrap().contains(&self)
    }
}

/// Joins the job on a make-believe machine of eight GPUs.
pub fn init(config: GroupConfig) -> Result<Group, GroupError> {
    crate::startup::start(&config.with_hardware(Hardware::Cuda), None, Ok(Some(&gpu::Machine)))
}
