//! Collectives on device buffers, on a stream of their own that events order against Burn's.
//!
//! `start` makes our stream wait for Burn's, and `wait` makes Burn's wait for ours. The host waits
//! for neither. A watchdog thread holds each collective to its deadline.

mod communicator;
mod compute_stream;
mod library;
mod shared;
mod watchdog;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use burn::backend::DispatchTensor;
use burn::backend::fusion::custom::StreamId;
use burn::tensor::kind::Numeric;
use burn::tensor::{Device, Shape, Tensor};
use burn_ddp_kernels::cube::{self, CubeTensor};
use burn_ddp_launch::internal::{Call, lock};
use cudarc::driver::{CudaContext, CudaEvent, DriverError, result};

use self::communicator::{Buffers, Communicator};
use self::compute_stream::ComputeStream;
use self::shared::Shared;
use crate::context::Setup;
use crate::op::Op;
use crate::trace::{Lane, Stamp};
use crate::{GroupError, Pending};

pub(super) fn visible_gpus() -> Result<Vec<String>, String> {
    // SAFETY: it only tries to load the driver's library, which cudarc otherwise panics without.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err("no NVIDIA driver was found (libcuda.so): use the CPU, or a machine with a GPU".into());
    }
    let id = |index| Ok(format!("{:?}", result::device::get_uuid(result::device::get(index)?)?.bytes));
    let ids = result::init().and_then(|()| (0..result::device::get_count()?).map(id).collect());
    ids.map_err(|error: DriverError| format!("could not list the GPUs: {error}"))
}

pub(crate) struct Nccl {
    shared: Arc<Shared>,
    device: Device,
    watchdog: Option<JoinHandle<()>>,
}

/// A started collective. Its buffers stay allocated until Burn's stream has waited for it.
struct InFlight {
    shared: Arc<Shared>,
    output: Option<DispatchTensor>,
    held: Arc<Mutex<Vec<CubeTensor>>>,
    done: Arc<CudaEvent>,
}

impl Nccl {
    pub(super) fn connect(setup: &Setup, gpu: usize) -> Result<Self, GroupError> {
        let cuda = CudaContext::new(gpu)
            .map_err(|error| GroupError::Transport(format!("could not open GPU {gpu}: {error}")))?;
        let shared = Arc::new(Shared {
            context: setup.context.clone(),
            communicator: Communicator::connect(setup, &cuda)?,
            cuda,
            in_flight: Mutex::default(),
            closing: false.into(),
        });
        let own = shared.clone();
        Ok(Self {
            shared,
            device: Device::cuda(gpu),
            watchdog: Some(std::thread::spawn(move || watchdog::run(own))),
        })
    }

    pub(super) fn start<K: Numeric + 'static>(
        &self,
        call: Call,
        op: Op,
        flat: Tensor<1, K>,
    ) -> Pending<Tensor<1, K>> {
        let (home, dtype, [input_len]) = (flat.device(), flat.dtype(), flat.dims());
        let (len, context) = (op.output_len(input_len), &self.shared.context);
        if len == 0 {
            return Pending::ready(Ok(flat));
        }
        let events =
            self.shared.event().and_then(|ready| Ok((ready, self.shared.event()?, self.shared.event()?)));
        let (ready, began, done) = match events {
            Ok(events) => events,
            Err(error) => return Pending::ready(Err(context.abort(error))),
        };
        context.bytes.fetch_add(
            (op.nominal_traffic(len, context.rank, context.world_size) * dtype.size()) as u64,
            Relaxed,
        );
        if let Some(trace) = &context.trace {
            trace.record(
                Lane::Communication,
                &call.description,
                Stamp::Device(began.clone()),
                Stamp::Device(done.clone()),
            );
        }
        // An empty part has no buffer to take an address of.
        let flat = if input_len == 0 {
            Tensor::zeros([1], (&self.device, dtype))
        } else {
            flat.to_device(&self.device)
        };

        let held = Arc::new(Mutex::new(Vec::new()));
        let mut started =
            InFlight { shared: self.shared.clone(), output: None, held: held.clone(), done: done.clone() };
        let (shared, stream) = (self.shared.clone(), StreamId::current());
        let enqueue = move |mut inputs: Vec<CubeTensor>| {
            let input = inputs.remove(0);
            let in_place = input.can_mut() && !matches!(op, Op::AllGather(_));
            let output = if in_place { input.clone() } else { cube::allocate(&input, len, dtype) };
            let (tensors, fail) = ([input, output.clone()], shared.failer());
            let work = move |compute: ComputeStream, addresses: &[u64]| {
                let ours = &shared.communicator.stream;
                compute
                    .record(&ready)
                    .and_then(|()| ours.wait(&ready))
                    .and_then(|()| began.record(ours))
                    .map_err(text)?;
                let buffers = Buffers { input: addresses[0], output: addresses[1], len, dtype };
                // SAFETY: the sizes follow from `op`, and `InFlight` holds both buffers.
                unsafe { shared.communicator.enqueue(&op, &buffers) }?;
                done.record(ours).map_err(text)?;
                lock(&shared.in_flight).push_back((call, done));
                Ok(())
            };
            ComputeStream::with(&output.client, stream, &tensors, work, fail);
            lock(&held).extend(tensors);
            vec![output]
        };
        started.output = cube::queue(
            "burn_ddp_start",
            vec![flat.into_dispatch()],
            vec![(Shape::new([len]), dtype)],
            enqueue,
        )
        .pop();

        Pending::new(move || {
            let output = started.wait().expect("it is waited for once");
            started.shared.session().check()?;
            Ok(Tensor::from_dispatch(output).to_device(&home))
        })
    }

    /// Marks the point that Burn's stream has been given work up to.
    pub(crate) fn stamp(&self) -> Stamp {
        let Ok(event) = self.shared.event() else { return Stamp::now() };
        let (mark, stream, fail) = (event.clone(), StreamId::current(), self.shared.failer());
        let anchor = Tensor::<1>::empty([1], &self.device).into_dispatch();
        cube::queue("burn_ddp_stamp", vec![anchor], Vec::new(), move |anchor| {
            ComputeStream::with(
                &anchor[0].client,
                stream,
                &anchor,
                move |compute, _| compute.record(&mark).map_err(text),
                fail,
            );
            Vec::new()
        });
        Stamp::Device(event)
    }
}

impl InFlight {
    fn wait(&mut self) -> Option<DispatchTensor> {
        use burn::backend::TensorMetadata;

        let output = self.output.take()?;
        let (done, held, stream, fail) =
            (self.done.clone(), self.held.clone(), StreamId::current(), self.shared.failer());
        let outputs = vec![(output.shape(), output.dtype())];
        let wait = move |output: Vec<CubeTensor>| {
            // The device's thread keeps order, so whatever reuses the buffers runs after the wait.
            let tensors = std::mem::take(&mut *lock(&held));
            ComputeStream::with(
                &output[0].client,
                stream,
                &tensors,
                move |compute, _| compute.wait_for(&done).map_err(text),
                fail,
            );
            output
        };
        cube::queue("burn_ddp_wait", vec![output], outputs, wait).pop()
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.wait();
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // Every queued collective must be enqueued, or peers would wait for it. The watchdog is
        // still there to end this wait.
        let _ = self.device.sync();
        self.shared.closing.store(true, Relaxed);
        if let Some(watchdog) = self.watchdog.take() {
            let _ = watchdog.join();
        }
    }
}

fn text(error: DriverError) -> String {
    format!("CUDA error: {error}")
}
