//! The real platform. All use of CUDA's driver is in this file.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use burn::tensor::Device;
use cudarc::driver::sys::{self, CUevent_flags, CUevent_wait_flags, CUresult, CUstream};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};

use super::library::Library;
use super::platform::{Event, Gpu, Platform};
use crate::GroupError;
use crate::gpu::{Gpus, Model, kernel_cache};

const NO_DRIVER: &str = "no NVIDIA driver was found (libcuda.so): install one, start the container with `--gpus all`, or use the CPU";

pub(crate) struct Cuda;

impl Gpus for Cuda {
    fn visible(&self) -> Result<Vec<String>, GroupError> {
        // SAFETY: it only tries to load the driver's library, which cudarc otherwise panics without.
        if !unsafe { sys::is_culib_present() } {
            return Err(GroupError::Transport(NO_DRIVER.into()));
        }
        let id = |index| {
            let bytes = result::device::get_uuid(result::device::get(index)?)?.bytes;
            Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
        };
        let ids = result::init().and_then(|()| (0..result::device::get_count()?).map(id).collect());
        ids.map_err(|error: DriverError| {
            GroupError::Transport(format!(
                "could not list the GPUs: {error}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
            ))
        })
    }

    fn model(&self, index: usize) -> Result<Model, String> {
        let device = result::init().and_then(|()| result::device::get(index as i32)).map_err(text)?;
        // SAFETY: the device is one that the driver gave.
        let memory = unsafe { result::device::total_mem(device) }.map_err(text)?;
        // The driver's interface tells only which CUDA it serves.
        let release = std::fs::read_to_string("/sys/module/nvidia/version");
        let driver =
            release.map_or_else(|_| format!("for CUDA {}", cuda_version()), |release| release.trim().into());
        Ok(Model {
            name: result::device::get_name(device).map_err(text)?,
            driver,
            memory,
            is_software: false,
        })
    }

    fn device(&self, index: usize) -> Device {
        Device::cuda(index)
    }

    fn set_kernel_cache(&self, enabled: bool, model: &Model) -> PathBuf {
        let compiler = cubecl::cuda::compiler::CudaBackend::default();
        kernel_cache::set(enabled, model, &format!("{compiler:?}").to_lowercase())
    }

    fn platform(&self) -> Option<&dyn Platform> {
        Some(self)
    }
}

impl Platform for Cuda {
    fn open(&self, index: usize) -> Result<Arc<dyn Gpu>, String> {
        let gpu = CudaGpu::open(index).map_err(|error| format!("could not open GPU {index}: {error}"))?;
        Ok(Arc::new(gpu))
    }

    fn nccl(&self) -> Result<&'static Library, String> {
        Library::installed()
    }
}

struct CudaGpu {
    stream: Arc<CudaStream>,
    /// In page-locked memory, which a copy reads only when its stream comes to it.
    abort_flag: &'static AtomicU8,
}

impl CudaGpu {
    fn open(index: usize) -> Result<Self, DriverError> {
        let stream = CudaContext::new(index)?.new_stream()?;
        let mut address = std::ptr::null_mut();
        // SAFETY: the context is current, and the call writes one address. That byte is never freed, because a copy
        // may still be queued when the group ends.
        let abort_flag = unsafe {
            sys::cuMemAllocHost_v2(&mut address, 1).result()?;
            address.cast::<u8>().write(0);
            AtomicU8::from_ptr(address.cast())
        };
        Ok(Self { stream, abort_flag })
    }
}

impl Gpu for CudaGpu {
    fn bind(&self) -> Result<(), String> {
        self.stream.context().bind_to_thread().map_err(text)?;
        // Otherwise a call from this thread would fail while another captures a graph, and would spoil that graph.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it exchanges one integer.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().map_err(text)
    }

    fn stream(&self) -> CUstream {
        self.stream.cu_stream()
    }

    fn event(&self, is_timed: bool) -> Result<Arc<dyn Event>, String> {
        let flags = is_timed.then_some(CUevent_flags::CU_EVENT_DEFAULT);
        Ok(Arc::new(self.stream.context().new_event(flags).map_err(text)?))
    }

    fn raise_abort_flag(&self) {
        self.abort_flag.store(1, SeqCst);
    }

    unsafe fn copy_abort_flag(&self, address: u64) -> Result<(), String> {
        let flag = self.abort_flag.as_ptr().cast();
        // SAFETY: the flag is never freed, and the caller vouches for the address.
        unsafe { sys::cuMemcpyHtoDAsync_v2(address, flag, 1, self.stream()) }.result().map_err(text)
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

    fn is_complete(&self) -> Result<bool, String> {
        // SAFETY: the event is live.
        match unsafe { result::event::query(self.cu_event()) } {
            Ok(()) => Ok(true),
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            Err(error) => Err(text(error)),
        }
    }

    fn milliseconds_since(&self, origin: &dyn Event) -> Option<f64> {
        (origin as &dyn Any).downcast_ref::<Self>()?.elapsed_ms(self).ok().map(f64::from)
    }
}

fn cuda_version() -> String {
    let mut version = 0;
    // SAFETY: it writes one integer.
    let _ = unsafe { sys::cuDriverGetVersion(&mut version) };
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn text(error: DriverError) -> String {
    format!("CUDA error: {error}")
}
