//! The real platform. All use of CUDA's driver and of CubeCL's server is in this file.

use std::any::Any;
use std::sync::Arc;

use burn::backend::fusion::custom::StreamId;
use burn::tensor::Device;
use burn_ddp_kernels::cube::CubeTensor;
use cubecl::cuda::CudaRuntime;
use cubecl::server::ServerStorage;
use cubecl_common::device_handle::DeviceHandle;
use cubecl_server::stream::WriteScoped;
use cudarc::driver::sys::{self, CUevent_flags, CUevent_wait_flags, CUstream};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};

use super::library::Library;
use super::platform::{Event, Gpu, Platform, Reached};

type Server = <CudaRuntime as cubecl_server::runtime::Runtime>::Server;

pub(crate) struct Cuda;

impl Platform for Cuda {
    fn visible_gpus(&self) -> Result<Vec<String>, String> {
        // SAFETY: it only tries to load the driver's library, which cudarc otherwise panics without.
        if !unsafe { sys::is_culib_present() } {
            return Err("no NVIDIA driver was found (libcuda.so): install one, start the container with \
                        `--gpus all`, or use the CPU"
                .into());
        }
        let id = |index| {
            let bytes = result::device::get_uuid(result::device::get(index)?)?.bytes;
            Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
        };
        let ids = result::init().and_then(|()| (0..result::device::get_count()?).map(id).collect());
        ids.map_err(|error: DriverError| {
            format!("could not list the GPUs: {error}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
        })
    }

    fn device(&self, index: usize) -> Device {
        Device::cuda(index)
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Gpu>, String> {
        let stream = CudaContext::new(index).and_then(|context| context.new_stream());
        Ok(Arc::new(CudaGpu(stream.map_err(|error| format!("could not open GPU {index}: {error}"))?)))
    }

    fn nccl(&self) -> Result<&'static Library, String> {
        Library::installed()
    }
}

struct CudaGpu(Arc<CudaStream>);

impl Gpu for CudaGpu {
    fn describe(&self) -> String {
        let mut version = 0;
        // SAFETY: it writes one integer.
        let _ = unsafe { sys::cuDriverGetVersion(&mut version) };
        let name = self.0.context().name().unwrap_or_default();
        format!("{name}, driver for CUDA {}.{}", version / 1000, version % 1000 / 10)
    }

    fn bind(&self) -> Result<(), String> {
        self.0.context().bind_to_thread().map_err(text)
    }

    fn stream(&self) -> CUstream {
        self.0.cu_stream()
    }

    fn event(&self, is_timed: bool) -> Result<Arc<dyn Event>, String> {
        let flags = is_timed.then_some(CUevent_flags::CU_EVENT_DEFAULT);
        Ok(Arc::new(self.0.context().new_event(flags).map_err(text)?))
    }

    /// `work` runs on the device's thread, where a panic is only logged.
    fn reach(
        &self,
        stream: StreamId,
        tensors: &[CubeTensor],
        work: Box<dyn FnOnce(Result<Reached, String>) + Send>,
    ) {
        let bindings: Vec<_> = tensors.iter().map(|tensor| tensor.handle.clone().binding()).collect();
        let device = DeviceHandle::<Server>::new(tensors[0].client.service_id().device);
        device.submit(move |server| {
            let reach = || {
                let resources = bindings.into_iter().map(|binding| server.get_resource(binding, stream));
                let resources: Vec<_> =
                    resources.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
                let addresses = resources.iter().map(|resource| resource.resource().ptr).collect();
                let compute = server.write_streams().try_stream_mut(&stream);
                let stream = compute.ok_or("Burn has no stream for this thread")?.sys;
                Ok(Reached { stream, addresses, pins: Box::new(resources) })
            };
            work(reach());
        });
        device.flush_queue();
    }
}

#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "a stream is a handle, which the driver checks")]
impl Event for CudaEvent {
    fn record(&self, stream: CUstream) -> Result<(), String> {
        // SAFETY: both handles are live, and the device's thread has their context current.
        unsafe { result::event::record(self.cu_event(), stream) }.map_err(text)
    }

    fn hold(&self, stream: CUstream) -> Result<(), String> {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: as in `record`.
        unsafe { result::stream::wait_event(stream, self.cu_event(), flags) }.map_err(text)
    }

    fn is_complete(&self) -> bool {
        CudaEvent::is_complete(self)
    }

    fn milliseconds_since(&self, origin: &dyn Event) -> Option<f64> {
        (origin as &dyn Any).downcast_ref::<Self>()?.elapsed_ms(self).ok().map(f64::from)
    }
}

fn text(error: DriverError) -> String {
    format!("CUDA error: {error}")
}
