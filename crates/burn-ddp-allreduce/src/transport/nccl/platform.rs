//! All that the transport asks of CUDA, so that a test can stand in for it and for NCCL.

use std::any::Any;
use std::sync::Arc;

pub use cudarc::driver::sys::CUstream;

use super::library::Library;

/// A machine's CUDA driver and its NCCL.
pub trait Platform {
    /// Opens the GPU of this index.
    fn open(&self, index: usize) -> Result<Arc<dyn Gpu>, String>;

    /// It is never unloaded, since its threads outlive a communicator.
    fn nccl(&self) -> Result<&'static Library, String>;
}

/// One GPU, with a stream for collectives.
pub trait Gpu: Send + Sync {
    /// Makes this GPU current for the calling thread.
    fn bind(&self) -> Result<(), String>;

    /// The stream for collectives.
    fn stream(&self) -> CUstream;

    /// A new event.
    fn event(&self, is_timed: bool) -> Result<Arc<dyn Event>, String>;

    /// Sets the abort flag, for good. It makes no call that could block.
    fn raise_abort_flag(&self);

    /// Has the stream for collectives write one byte to `address`: 1 if the abort flag is set by the time that the
    /// stream comes to it, and otherwise 0.
    ///
    /// # Safety
    /// That byte of the device's memory must stay allocated until then, and nothing else may use it.
    unsafe fn copy_abort_flag(&self, address: u64) -> Result<(), String>;
}

/// A mark on a stream. Streams must be those of its [`Gpu`].
pub trait Event: Any + Send + Sync {
    /// Puts it behind the stream's work so far.
    fn record(&self, stream: CUstream) -> Result<(), String>;

    /// Makes the stream's later work wait for it, as it is recorded now.
    fn hold(&self, stream: CUstream) -> Result<(), String>;

    /// Whether its stream has passed it. After a kernel's fault it is an error.
    fn is_complete(&self) -> Result<bool, String>;

    /// For timed events.
    fn milliseconds_since(&self, origin: &dyn Event) -> Option<f64>;
}
