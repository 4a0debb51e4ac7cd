//! All that the transport asks of CUDA, so that a test can stand in for it and for NCCL.

use std::any::Any;
use std::sync::Arc;

use burn::backend::fusion::custom::StreamId;
use burn::tensor::Device;
use burn_ddp_kernels::cube::CubeTensor;
pub use cudarc::driver::sys::CUstream;

use super::library::Library;

/// A machine's GPUs and its NCCL.
pub trait Platform: Sync {
    /// The UUIDs of the GPUs that this process sees.
    fn visible_gpus(&self) -> Result<Vec<String>, String>;

    /// Burn's device for one of them.
    fn device(&self, index: usize) -> Device;

    /// Opens one of them.
    fn open(&self, index: usize) -> Result<Arc<dyn Gpu>, String>;

    /// It is never unloaded, since its threads outlive a communicator.
    fn nccl(&self) -> Result<&'static Library, String>;
}

/// One GPU, with a stream for collectives.
pub trait Gpu: Send + Sync {
    /// Its model and its driver.
    fn describe(&self) -> String;

    /// Makes it the calling thread's.
    fn bind(&self) -> Result<(), String>;

    /// The stream for collectives.
    fn stream(&self) -> CUstream;

    /// A new event.
    fn event(&self, is_timed: bool) -> Result<Arc<dyn Event>, String>;

    /// Runs `work` after every kernel launched so far on Burn's `stream`, and before any later one. It may
    /// return first. There is at least one tensor.
    fn reach(
        &self,
        stream: StreamId,
        tensors: &[CubeTensor],
        work: Box<dyn FnOnce(Result<Reached, String>) + Send>,
    );
}

/// Burn's stream, at one point in its work.
pub struct Reached {
    /// The stream.
    pub stream: CUstream,
    /// The tensors' device addresses.
    pub addresses: Vec<u64>,
    /// CubeCL's pool may move a tensor, but not while this lives.
    pub pins: Box<dyn Any + Send>,
}

/// A mark on a stream. Streams must be those of its [`Gpu`].
pub trait Event: Any + Send + Sync {
    /// Puts it behind the stream's work so far.
    fn record(&self, stream: CUstream) -> Result<(), String>;

    /// Makes the stream's later work wait for it, as it is recorded now.
    fn hold(&self, stream: CUstream) -> Result<(), String>;

    /// Whether its stream has passed it.
    fn is_complete(&self) -> bool;

    /// For timed events.
    fn milliseconds_since(&self, origin: &dyn Event) -> Option<f64>;
}
