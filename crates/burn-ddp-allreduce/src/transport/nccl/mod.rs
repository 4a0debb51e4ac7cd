//! Collectives on device buffers, on a stream of their own that events order against Burn's.
//!
//! `start` makes our stream wait for Burn's, and `wait` makes Burn's wait for ours. The host waits
//! for neither. A watchdog thread holds each collective to its deadline.

mod collectives;
mod communicator;
pub(crate) mod cuda;
#[cfg(feature = "nccl-double")]
pub mod double;
pub(crate) mod library;
pub(crate) mod platform;
mod shared;
mod watchdog;

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::kind::Numeric;
use burn::tensor::{DType, Device, Int, Shape, Tensor};
use burn_ddp_kernels::cube::stream::{self, Reached};
use burn_ddp_kernels::cube::{self, CubeTensor};
use burn_ddp_launch::internal::{Call, GpuChoice, lock, spawn};

use self::collectives::Buffers;
use self::communicator::Communicator;
use self::platform::{Event, Gpu};
use self::shared::Shared;
use super::environment;
use super::widening::Widening;
use crate::context::{Count, Setup};
use crate::gpu::Gpus;
use crate::op::Op;
use crate::trace::{Lane, Stamp};
use crate::{GroupError, Pending, Reduce};

const HIDDEN_PEERS: &str = ". The ranks of this machine cannot see each other's GPUs, which NCCL's direct \
    transfers need: under Slurm, ask for `--gpus-per-node` and not `--gpus-per-task`";

pub(crate) struct Nccl {
    shared: Arc<Shared>,
    watchdog: Option<JoinHandle<()>>,
}

/// What keeps a collective's buffers allocated and in place.
type Pins = Arc<Mutex<Option<Box<dyn Any + Send>>>>;

/// A collective on its way to the device's thread.
struct Request {
    shared: Arc<Shared>,
    number: u64,
    op: Op,
    len: usize,
    dtype: DType,
    is_seal: bool,
    /// For a trace.
    began: Option<Arc<dyn Event>>,
    /// It marks the input as ready, and is then used again to mark the end.
    done: Arc<dyn Event>,
    pins: Pins,
}

/// A started collective. Its buffers stay pinned until Burn's stream has waited for it.
struct InFlight {
    shared: Arc<Shared>,
    output: Option<DispatchTensor>,
    done: Arc<dyn Event>,
    pins: Pins,
}

impl Nccl {
    pub(super) fn connect(setup: &Setup, gpus: &dyn Gpus, choice: GpuChoice) -> Result<Self, GroupError> {
        if choice.any_is_shared {
            environment::pose_as_own_machine(setup.context.rank, choice.is_one_machine);
        }
        let platform = gpus.platform().expect("only ranks on CUDA choose NCCL");
        let gpu = platform.open(choice.index).map_err(|error| setup.context.abort(error))?;
        let hint = if choice.hides_peers { HIDDEN_PEERS } else { "" };
        let communicator = Communicator::connect(setup, platform.nccl(), &gpu, hint)?;
        Ok(Self::over(setup, communicator, gpu, gpus.device(choice.index)))
    }

    /// A communicator of its own, which any NCCL can make and which is aborted on its own. It shares this one's
    /// stream, so that the two cannot wait for each other on the GPU.
    pub(super) fn split(&self, setup: &Setup) -> Result<Self, GroupError> {
        let Shared { gpu, device, communicator, .. } = &*self.shared;
        let communicator = Communicator::connect(setup, Ok(communicator.library), gpu, "")?;
        Ok(Self::over(setup, communicator, gpu.clone(), device.clone()))
    }

    fn over(setup: &Setup, communicator: Arc<Communicator>, gpu: Arc<dyn Gpu>, device: Device) -> Self {
        let shared = Arc::new(Shared {
            context: setup.context.clone(),
            communicator,
            gpu,
            device,
            in_flight: Mutex::default(),
            enqueued: 0.into(),
            events: Mutex::default(),
            closing: false.into(),
        });
        let own = shared.clone();
        Self { shared, watchdog: Some(spawn(move || watchdog::run(own))) }
    }

    pub(super) fn version(&self) -> String {
        self.shared.communicator.library.version()
    }

    pub(super) fn start<K: Numeric + 'static>(
        &self,
        call: Call,
        op: Op,
        flat: Tensor<1, K>,
    ) -> Pending<Tensor<1, K>> {
        let dtype = flat.dtype();
        match op {
            Op::AllReduce(reduce) | Op::ReduceScatter(reduce, _)
                if !collectives::reduces(dtype, reduce) && flat.dims() != [0] =>
            {
                let widening = Widening { reduce, dtype, world_size: self.shared.context.world_size };
                self.start_widened(call, widening.op(&op), flat, widening)
            }
            _ => self.submit(call, op, flat, false),
        }
    }

    /// The host converts the input and the result, so it waits for both. No training step comes here.
    fn start_widened<K: Numeric + 'static>(
        &self,
        call: Call,
        op: Op,
        flat: Tensor<1, K>,
        widening: Widening,
    ) -> Pending<Tensor<1, K>> {
        let home = flat.device();
        let shared = self.shared.clone();
        let wide = match shared.read(flat) {
            Ok(data) => Tensor::<1, Int>::from_data(widening.widen(data), (&shared.device, DType::I64)),
            Err(error) => return Pending::ready(Err(error)),
        };
        let pending = self.submit(call, op, wide, false);
        Pending::new(move || {
            let result = widening.narrow(shared.read(pending.wait()?)?);
            Ok(Tensor::from_data(result, (&home, widening.dtype)))
        })
    }

    /// Starts summing the ranks' `stamp`, with each one's abort flag in its lowest byte.
    pub(crate) fn start_seal(&self, call: Call, stamp: i32) -> Pending<Tensor<1, Int>> {
        let word = Tensor::<1, Int>::full([1], stamp, (&self.shared.device, DType::I32));
        self.submit(call, Op::AllReduce(Reduce::Sum), word, true)
    }

    fn submit<K: Numeric + 'static>(
        &self,
        call: Call,
        op: Op,
        flat: Tensor<1, K>,
        is_seal: bool,
    ) -> Pending<Tensor<1, K>> {
        let home = flat.device();
        let dtype = flat.dtype();
        let [input_len] = flat.dims();
        let len = op.output_len(input_len);
        let shared = &self.shared;
        let context = &self.shared.context;
        if len == 0 {
            return Pending::ready(Ok(flat));
        }
        let began = context.trace.as_ref().map(|_| shared.event()).transpose();
        let (began, done) = match began.and_then(|began| Ok((began, shared.event()?))) {
            Ok(events) => events,
            Err(error) => return Pending::ready(Err(context.abort(error))),
        };
        if let Some((trace, began)) = context.trace.as_ref().zip(began.clone()) {
            trace.record(
                Lane::Communication,
                &call.description,
                Stamp::Device(began),
                Stamp::Device(done.clone()),
            );
        }
        let traffic = op.nominal_traffic(len, context.rank, context.world_size);
        context.count(Count::Bytes, (traffic * dtype.size()) as u64);
        // An empty part has no buffer to take an address of.
        let flat = if input_len == 0 {
            Tensor::zeros([1], (&shared.device, dtype))
        } else {
            flat.to_device(&shared.device)
        };

        let number = call.number;
        let pins = Pins::default();
        lock(&shared.in_flight).insert(number, (call, None));
        let request = Request {
            shared: shared.clone(),
            number,
            op,
            len,
            dtype,
            is_seal,
            began,
            done: done.clone(),
            pins: pins.clone(),
        };
        let outputs = vec![(Shape::new([len]), dtype)];
        let submit = move |mut inputs: Vec<CubeTensor>| vec![request.submit(inputs.remove(0))];
        let output = cube::run_now("burn_ddp_start", vec![flat.into_dispatch()], outputs, submit).pop();

        let mut started = InFlight { shared: shared.clone(), output, done, pins };
        Pending::new(move || {
            let output = started.wait().expect("it is waited for once");
            started.shared.session().check()?;
            Ok(Tensor::from_dispatch(output).to_device(&home))
        })
    }

    /// Marks the point that Burn's stream has been given work up to.
    pub(crate) fn stamp(&self) -> Stamp {
        let Ok(event) = self.shared.event() else { return Stamp::now() };
        let mark = event.clone();
        let shared = self.shared.clone();
        let anchor = Tensor::<1>::empty([1], &shared.device).into_dispatch();
        cube::run_now("burn_ddp_stamp", vec![anchor], Vec::new(), move |anchor| {
            reach(shared, &[&anchor[0]], move |reached| mark.record(reached?.stream.cast()));
            Vec::new()
        });
        Stamp::Device(event)
    }
}

/// Has `work` run at once on Burn's stream, after the kernels so far. Its error fails the job.
fn reach(
    shared: Arc<Shared>,
    tensors: &[&CubeTensor],
    work: impl FnOnce(Result<Reached, String>) -> Result<(), String> + Send + 'static,
) {
    stream::reach(tensors, 0, move |reached| {
        shared.require(work(reached));
        Ok(())
    });
    stream::flush(tensors[0]);
}

impl Request {
    /// Returns the buffer that will hold the result.
    fn submit(self, input: CubeTensor) -> CubeTensor {
        let in_place = input.can_mut() && !matches!(self.op, Op::AllGather(_));
        let output = if in_place { input.clone() } else { cube::allocate(&input, self.len, self.dtype) };
        // Burn overwrites a buffer that only one tensor holds, whatever pins it. So an input that the caller still
        // has must have a second holder for as long as NCCL reads it.
        let holder = (!in_place).then(|| input.clone());
        reach(self.shared.clone(), &[&input, &output], move |reached| self.enqueue(reached?, holder));
        output
    }

    fn enqueue(&self, reached: Reached, holder: Option<CubeTensor>) -> Result<(), String> {
        let shared = &self.shared;
        let number = self.number;
        *lock(&self.pins) = Some(Box::new((reached.pins, holder)));
        // NCCL matches calls by their order alone.
        if shared.enqueued.swap(number, Relaxed) > number {
            return Err(format!(
                "call #{number} reached NCCL after a later one: make collective calls from one thread"
            ));
        }
        let ours = shared.gpu.stream();
        self.done.record(reached.stream.cast())?;
        self.done.hold(ours)?;
        self.began.iter().try_for_each(|began| began.record(ours))?;
        let [input, output] = [0, 1].map(|which| reached.addresses[which]);
        if self.is_seal {
            // SAFETY: the input is a pinned word that only this collective uses.
            unsafe { shared.gpu.copy_abort_flag(input) }?;
        }
        // SAFETY: the sizes follow from the operation, and `InFlight` keeps the pins.
        unsafe {
            shared
                .communicator
                .enqueue(&self.op, &Buffers { input, output, len: self.len, dtype: self.dtype })
        }?;
        self.done.record(ours)?;
        lock(&shared.in_flight).entry(number).and_modify(|(_, done)| *done = Some(self.done.clone()));
        Ok(())
    }
}

impl InFlight {
    fn wait(&mut self) -> Option<DispatchTensor> {
        let output = self.output.take()?;
        let shared = self.shared.clone();
        let done = self.done.clone();
        let pins = self.pins.clone();
        let outputs = vec![(output.shape(), output.dtype())];
        let wait = move |output: Vec<CubeTensor>| {
            reach(shared, &[&output[0]], move |reached| {
                let held = reached.and_then(|at| done.hold(at.stream.cast()));
                // Whatever reuses or moves the buffers now runs after the collective.
                lock(&pins).take();
                held
            });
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
        // The watchdog is still there to end this wait.
        let _ = self.shared.device.sync();
        self.shared.closing.store(true, Relaxed);
        if let Some(watchdog) = self.watchdog.take() {
            let _ = watchdog.join();
        }
    }
}
