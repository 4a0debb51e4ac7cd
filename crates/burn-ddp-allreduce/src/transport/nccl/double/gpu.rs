//! CUDA's part. Burn's stream is the thread that runs its queue.

use std::any::Any;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, mpsc};
use std::time::Instant;

use burn::tensor::Device;

use super::Quirk;
use crate::GroupError;
use crate::gpu::{Gpus, Model};
use crate::transport::nccl::cuda::Cuda;
use crate::transport::nccl::library::Library;
use crate::transport::nccl::platform::{CUstream, Event, Gpu, Platform};

const BURNS_STREAM: CUstream = std::ptr::null_mut();

static ABORT_FLAG: AtomicU8 = AtomicU8::new(0);

pub(crate) struct Machine;

impl Gpus for Machine {
    fn visible(&self) -> Result<Vec<String>, GroupError> {
        if Quirk::HiddenPeers.is_on() {
            return Ok(vec![format!("double-{}", std::process::id())]);
        }
        Ok((0..if Quirk::OneGpu.is_on() { 1 } else { 8 }).map(|index| format!("double-{index}")).collect())
    }

    fn model(&self, _: usize) -> Result<Model, String> {
        Ok(Model { name: "a test double".into(), driver: "none".into(), memory: 0, is_software: false })
    }

    fn is_real(&self) -> bool {
        false
    }

    fn device(&self, _: usize) -> Device {
        Device::cpu()
    }

    fn set_kernel_cache(&self, enabled: bool, model: &Model) -> PathBuf {
        Cuda.set_kernel_cache(enabled, model)
    }

    fn platform(&self) -> Option<&dyn Platform> {
        Some(self)
    }
}

impl Platform for Machine {
    fn open(&self, _: usize) -> Result<Arc<dyn Gpu>, String> {
        Ok(Arc::new(Self))
    }

    fn nccl(&self) -> Result<&'static Library, String> {
        Ok(Box::leak(Box::new(super::nccl::library()?)))
    }
}

impl Gpu for Machine {
    fn bind(&self) -> Result<(), String> {
        assert!(!Quirk::MissingSymbol.is_on(), "the driver has no cuThreadExchangeStreamCaptureMode");
        Ok(())
    }

    fn stream(&self) -> CUstream {
        std::ptr::dangling_mut()
    }

    fn event(&self, _: bool) -> Result<Arc<dyn Event>, String> {
        Ok(Arc::new(Mark(Mutex::new(Arc::new(Instant::now().into())))))
    }

    fn raise_abort_flag(&self) {
        ABORT_FLAG.store(1, SeqCst);
    }

    unsafe fn copy_abort_flag(&self, address: u64) -> Result<(), String> {
        // SAFETY: the device's memory is the host's, and the caller vouches for the address.
        run_on(self.stream(), move || unsafe { (address as *mut u8).write(ABORT_FLAG.load(SeqCst)) })
    }
}

/// When its latest recording was passed.
struct Mark(Mutex<Arc<OnceLock<Instant>>>);

impl Mark {
    fn latest(&self) -> Arc<OnceLock<Instant>> {
        self.0.lock().unwrap().clone()
    }
}

pub(super) type Job = Box<dyn FnOnce() + Send>;

/// Puts `job` on the stream for collectives, which is a thread.
pub(super) fn launch(job: Job) {
    static STREAM: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(move || jobs.into_iter().for_each(|job| job()));
        sender
    });
    STREAM.send(job).unwrap();
}

fn run_on(stream: CUstream, job: impl FnOnce() + Send + 'static) -> Result<(), String> {
    if stream == BURNS_STREAM {
        job()
    } else {
        launch(Box::new(job))
    }
    Ok(())
}

impl Event for Mark {
    fn record(&self, stream: CUstream) -> Result<(), String> {
        let passed = Arc::new(OnceLock::new());
        *self.0.lock().unwrap() = passed.clone();
        run_on(stream, move || _ = passed.set(Instant::now()))
    }

    fn hold(&self, stream: CUstream) -> Result<(), String> {
        let passed = self.latest();
        run_on(stream, move || _ = passed.wait())
    }

    fn is_complete(&self) -> Result<bool, String> {
        if Quirk::KernelFault.is_on() {
            return Err("an illegal memory access was encountered".into());
        }
        Ok(self.latest().get().is_some())
    }

    fn milliseconds_since(&self, origin: &dyn Event) -> Option<f64> {
        let origin = *(origin as &dyn Any).downcast_ref::<Self>()?.latest().get()?;
        Some(self.latest().get()?.checked_duration_since(origin)?.as_secs_f64() * 1e3)
    }
}
