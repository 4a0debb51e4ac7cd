//! Reaches the CUDA stream that Burn computes on. All use of CubeCL's server is in this file.

use burn::backend::fusion::custom::StreamId;
use burn_ddp_kernels::cube::CubeTensor;
use cubecl::client::Client;
use cubecl::cuda::CudaRuntime;
use cubecl::server::ServerStorage;
use cubecl_common::device_handle::DeviceHandle;
use cubecl_server::stream::WriteScoped;
use cudarc::driver::result::{event, stream};
use cudarc::driver::sys::{CUevent_wait_flags, CUstream};
use cudarc::driver::{CudaEvent, DriverError};

type Server = <CudaRuntime as cubecl_server::runtime::Runtime>::Server;

/// Burn's stream, at one point in its work.
pub(super) struct ComputeStream(CUstream);

impl ComputeStream {
    /// Runs `work` on the device's thread, after every kernel launched so far on `stream` and
    /// before any later one, with the device addresses of `tensors`. It does not block.
    ///
    /// A panic on that thread is only logged, so failures go to `fail`.
    pub(super) fn with(
        client: &Client,
        stream: StreamId,
        tensors: &[CubeTensor],
        work: impl FnOnce(Self, &[u64]) -> Result<(), String> + Send + 'static,
        fail: impl FnOnce(String) + Send + 'static,
    ) {
        let bindings: Vec<_> = tensors.iter().map(|tensor| tensor.handle.clone().binding()).collect();
        let device = DeviceHandle::<Server>::new(client.service_id().device);
        device.submit(move |server| {
            let run = || {
                let resources = bindings.into_iter().map(|binding| server.get_resource(binding, stream));
                let resources: Vec<_> =
                    resources.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
                let addresses: Vec<_> = resources.iter().map(|resource| resource.resource().ptr).collect();
                let compute = server.write_streams().try_stream_mut(&stream);
                work(Self(compute.ok_or("Burn has no stream for this thread")?.sys), &addresses)
            };
            run().unwrap_or_else(fail);
        });
        device.flush_queue();
    }

    pub(super) fn record(&self, mark: &CudaEvent) -> Result<(), DriverError> {
        // SAFETY: both handles are live, and the device's thread has their context current.
        unsafe { event::record(mark.cu_event(), self.0) }
    }

    pub(super) fn wait_for(&self, mark: &CudaEvent) -> Result<(), DriverError> {
        // SAFETY: as in `record`.
        unsafe { stream::wait_event(self.0, mark.cu_event(), CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT) }
    }
}
