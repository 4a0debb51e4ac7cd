//! Lets NVIDIA's libraries work on Burn's buffers, in order with Burn's kernels. All use of CubeCL's server is here.
//!
//! CubeCL's CPU runtime serves the libraries' test doubles. Its stream is null, and its addresses are the host's.

use std::any::Any;
use std::ffi::c_void;

#[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
use cubecl::RuntimeId;
use cubecl::prelude::*;

use super::CubeTensor;

/// Burn's stream, at one point in its work.
pub struct Reached {
    /// The CUDA stream.
    pub stream: *mut c_void,
    /// The tensors' device addresses.
    pub addresses: Vec<u64>,
    /// CubeCL's pool may move a tensor, but not while this lives.
    pub pins: Box<dyn Any + Send>,
    /// Whether the stream's work goes into a graph, which can run it again at any later time.
    pub is_captured: bool,
}

/// Runs `work` after every kernel launched so far on this thread's stream, and before any later one. It may
/// return first, and `work` may wait for a [`flush`].
///
/// `work` writes the last `written` of the tensors. If it fails, reading one of those gives its error.
#[allow(clippy::match_single_binding, reason = "with wgpu alone one arm is left")]
pub fn reach(
    tensors: &[&CubeTensor],
    written: usize,
    work: impl FnOnce(Result<Reached, String>) -> Result<(), String> + Send + 'static,
) {
    assert!(written <= tensors.len());
    match tensors[0].device.runtime() {
        #[cfg(feature = "cuda")]
        RuntimeId::Cuda => cuda::reach(tensors, written, work),
        #[cfg(feature = "cubecl-cpu")]
        RuntimeId::Cpu => work(cpu::reach(tensors)).unwrap_or_else(|error| panic!("{error}")),
        _ => work(Err("this device has no CUDA stream".into())).unwrap_or_else(|error| panic!("{error}")),
    }
}

/// Has the device's thread start on what it has been given. It waits for neither that thread nor the device.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn flush(tensor: &CubeTensor) {
    #[cfg(feature = "cuda")]
    if tensor.device.runtime() == RuntimeId::Cuda {
        cuda::thread(&tensor.client).flush_queue();
    }
}

/// Waits for `work` to run on the thread that [`reach`] uses, where the GPU's context is current.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn on_device_thread<T: Send>(client: &Client, work: impl FnOnce() -> T + Send) -> T {
    #[cfg(feature = "cuda")]
    if client.name() == "cuda" {
        let outcome = cuda::thread(client).submit_blocking(|_| work());
        return outcome.unwrap_or_else(|error| panic!("the GPU's thread failed: {error:?}"));
    }
    work()
}

#[cfg(feature = "cuda")]
mod cuda {
    use burn::backend::fusion::custom::StreamId;
    use cubecl::server::{ServerError, ServerStorage};
    use cubecl_common::device_handle::DeviceHandle;
    use cubecl_server::stream::{ExecuteScope, WriteScoped};

    use super::{Client, CubeTensor, Reached};

    type Server = <cubecl::cuda::CudaRuntime as cubecl_server::runtime::Runtime>::Server;

    pub(super) fn thread(client: &Client) -> DeviceHandle<Server> {
        DeviceHandle::new(client.service_id().device)
    }

    pub(super) fn reach(
        tensors: &[&CubeTensor],
        written: usize,
        work: impl FnOnce(Result<Reached, String>) -> Result<(), String> + Send + 'static,
    ) {
        let bindings: Vec<_> = tensors.iter().map(|tensor| tensor.handle.clone().binding()).collect();
        let stream = StreamId::current();
        thread(&tensors[0].client).submit(move |server| {
            let written = bindings[bindings.len() - written..].to_vec();
            // A graph must keep the memory that it was captured with, which CubeCL notes only for its own kernels.
            let is_captured = server.capturing(stream).is_some();
            if let Some(capture) = server.capturing(stream) {
                for binding in &bindings {
                    capture.touch(binding.stream, binding.memory.descriptor().location());
                }
            }
            let reach = || {
                let resources = bindings.into_iter().map(|binding| server.get_resource(binding, stream));
                let resources: Vec<_> =
                    resources.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
                let addresses = resources.iter().map(|resource| resource.resource().ptr).collect();
                let compute = server.write_streams().try_stream_mut(&stream);
                let stream = compute.ok_or("Burn has no stream for this thread")?.sys.cast();
                Ok(Reached { stream, addresses, pins: Box::new(resources), is_captured })
            };
            let reached = reach();
            let failure = |reason| ServerError::Generic { reason, backtrace: Default::default() };
            let _ = ExecuteScope::over(server, stream, written).execute(|_| work(reached).map_err(failure));
        });
    }
}

#[cfg(feature = "cubecl-cpu")]
mod cpu {
    use super::{CubeTensor, Reached};

    type Server = <cubecl::cpu::CpuRuntime as cubecl_server::runtime::Runtime>::Server;

    pub(super) fn reach(tensors: &[&CubeTensor]) -> Result<Reached, String> {
        let client = &tensors[0].client;
        let pin = |tensor: &&CubeTensor| client.get_resource::<Server>(tensor.handle.clone());
        let pins = cubecl::future::block_on(client.sync()).and_then(|()| tensors.iter().map(pin).collect());
        let pins: Vec<_> = pins.map_err(|error| error.to_string())?;
        let addresses = pins.iter().map(|pin| pin.resource().get_write_ptr_and_length().0 as u64).collect();
        Ok(Reached { stream: std::ptr::null_mut(), addresses, pins: Box::new(pins), is_captured: false })
    }
}
