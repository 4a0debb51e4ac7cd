//! CUDA's part. The stream for collectives is a thread. Burn's is the thread that runs its queue.

use std::any::Any;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::Instant;

use burn::backend::fusion::custom::StreamId;
use burn::tensor::Device;
use burn_ddp_allreduce::internal::nccl::{CUstream, Event, Gpu, Library, Platform, Reached};
use burn_ddp_kernels::cube::CubeTensor;

use crate::Quirk;

type Server = <cubecl::cpu::CpuRuntime as cubecl_server::runtime::Runtime>::Server;
pub(crate) type Job = Box<dyn FnOnce() + Send>;

const BURNS_STREAM: CUstream = std::ptr::null_mut();

/// Puts `job` on the stream for collectives.
pub(crate) fn launch(job: Job) {
    static STREAM: LazyLock<Sender<Job>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(move || jobs.into_iter().for_each(|job| job()));
        sender
    });
    STREAM.send(job).unwrap();
}

pub(crate) struct Machine;

impl Platform for Machine {
    fn visible_gpus(&self) -> Result<Vec<String>, String> {
        if Quirk::HiddenPeers.is_on() {
            return Ok(vec![format!("double-{}", std::process::id())]);
        }
        Ok((0..if Quirk::OneGpu.is_on() { 1 } else { 8 }).map(|index| format!("double-{index}")).collect())
    }

    fn device(&self, _: usize) -> Device {
        Device::cpu()
    }

    fn open(&self, _: usize) -> Result<Arc<dyn Gpu>, String> {
        Ok(Arc::new(Self))
    }

    fn nccl(&self) -> Result<&'static Library, String> {
        Ok(Box::leak(Box::new(crate::nccl::library()?)))
    }
}

impl Gpu for Machine {
    fn describe(&self) -> String {
        "a test double".into()
    }

    fn bind(&self) -> Result<(), String> {
        Ok(())
    }

    fn stream(&self) -> CUstream {
        std::ptr::dangling_mut()
    }

    fn event(&self, _: bool) -> Result<Arc<dyn Event>, String> {
        Ok(Arc::new(Mark(Mutex::new(Arc::new(Instant::now().into())))))
    }

    fn reach(
        &self,
        _: StreamId,
        tensors: &[CubeTensor],
        work: Box<dyn FnOnce(Result<Reached, String>) + Send>,
    ) {
        let client = &tensors[0].client;
        let resources = cubecl::future::block_on(client.sync()).and_then(|()| {
            let pin = |tensor: &CubeTensor| client.get_resource::<Server>(tensor.handle.clone());
            tensors.iter().map(pin).collect::<Result<Vec<_>, _>>()
        });
        work(resources.map_err(|error| error.to_string()).map(|pins| {
            let addresses =
                pins.iter().map(|pin| pin.resource().get_write_ptr_and_length().0 as u64).collect();
            Reached { stream: BURNS_STREAM, addresses, pins: Box::new(pins) }
        }));
    }
}

/// When its latest recording was passed.
struct Mark(Mutex<Arc<OnceLock<Instant>>>);

impl Mark {
    fn latest(&self) -> Arc<OnceLock<Instant>> {
        self.0.lock().unwrap().clone()
    }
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

    fn is_complete(&self) -> bool {
        self.latest().get().is_some()
    }

    fn milliseconds_since(&self, origin: &dyn Event) -> Option<f64> {
        let origin = *(origin as &dyn Any).downcast_ref::<Self>()?.latest().get()?;
        Some(self.latest().get()?.checked_duration_since(origin)?.as_secs_f64() * 1e3)
    }
}
