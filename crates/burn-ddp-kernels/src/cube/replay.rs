//! A function of tensors, captured once as a CUDA graph and then run with one call.
#![allow(unsafe_code, reason = "a graph's kernels work on the addresses that they were captured with")]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn::backend::fusion::custom::StreamId;
use burn::backend::fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn::backend::{Backend, BackendGraph, Dispatch, DispatchDevice, DispatchTensor, TensorMetadata};
use burn::tensor::Device;
use burn_ir::{FloatOperationIr, NumericOperationIr, OperationIr};

use super::buffer::{allocate_shaped, copy};
use super::{overwrite, queue_strided};

/// Runs in which Burn's fusion layer settles on its kernels, and the pool gets the memory that they need.
const WARM_UP: usize = 3;

/// It must give the same kernels whenever it is given the same shapes.
pub type Function<'a> = &'a dyn Fn(Vec<DispatchTensor>) -> Vec<DispatchTensor>;

/// A captured graph, with the buffers that it reads and writes. Those are never handed out.
pub struct Graph {
    device: Device,
    stream: StreamId,
    inputs: Vec<DispatchTensor>,
    outputs: Vec<DispatchTensor>,
    /// `None` on CubeCL's CPU runtime, which serves tests and has no graphs. There the function runs again on the
    /// same buffers.
    hardware: Option<BackendGraph<Dispatch>>,
}

impl Graph {
    /// There must be an input, and all must be outside autodiff. `function` is called several times.
    pub fn capture(inputs: Vec<DispatchTensor>, function: Function) -> Result<Self, String> {
        let device = Device::new(inputs[0].device());
        let dispatch = device.as_dispatch();
        let stream = StreamId::current();
        let inputs = copies(inputs);
        if matches!(dispatch, DispatchDevice::Cube(cube) if cube.runtime() == cubecl::RuntimeId::Cpu) {
            return Ok(Self { device, stream, inputs, outputs: Vec::new(), hardware: None });
        }
        let text = |error: burn::backend::ExecutionError| error.to_string();
        Dispatch::graph_prepare(dispatch).map_err(text)?;
        let warm = (0..WARM_UP).try_for_each(|_| {
            // Burn would not compute outputs that have been dropped.
            let _outputs = function(inputs.clone());
            Dispatch::sync(dispatch)
        });
        let outputs =
            warm.and_then(|()| Dispatch::graph_start_capture(dispatch)).map(|()| function(inputs.clone()));
        // Only this call ends the stream's capture, so it is made after a failure too.
        let graph = Dispatch::graph_stop_capture(dispatch);
        Ok(Self {
            outputs: outputs.map_err(text)?,
            hardware: Some(graph.map_err(text)?),
            inputs,
            device,
            stream,
        })
    }

    /// It refuses inputs that are unlike the captured ones, and any stream but the one that captured it.
    pub fn run(
        &self,
        inputs: Vec<DispatchTensor>,
        function: Function,
    ) -> Result<Vec<DispatchTensor>, String> {
        if StreamId::current() != self.stream {
            return Err("a graph was replayed on another stream than it was captured on".into());
        }
        let kind = |tensor: &DispatchTensor| (tensor.shape(), tensor.dtype(), tensor.device());
        if !inputs.iter().map(kind).eq(self.inputs.iter().map(kind)) {
            return Err("a replay's inputs differ from the captured ones in shape, dtype or device".into());
        }
        overwrite(inputs, self.inputs.clone());
        let Some(graph) = &self.hardware else { return Ok(copies(function(self.inputs.clone()))) };
        // SAFETY: `self` keeps the inputs and outputs alive, CubeCL guards the rest, and all is on one stream. Burn's
        // queue has run dry, so whatever read the last outputs has been launched.
        unsafe { Dispatch::graph_replay(self.device.as_dispatch(), graph) }
            .map_err(|error| error.to_string())?;
        Ok(copies(self.outputs.clone()))
    }
}

/// Contiguous copies, in memory of their own.
fn copies(tensors: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    let outputs = tensors.iter().map(|tensor| (tensor.shape(), tensor.dtype())).collect();
    queue_strided("burn_ddp_copies", tensors, outputs, |sources| {
        let targets = Vec::from_iter(
            sources.iter().map(|source| allocate_shaped(source, source.meta.shape(), source.dtype)),
        );
        sources.iter().zip(&targets).for_each(|(source, target)| copy(source, target));
        targets
    })
}

/// Calls `run`, and tells whether a random tensor was made meanwhile. A graph would repeat its values.
pub fn watch_draws<T>(device: &Device, run: impl FnOnce() -> T) -> (T, bool) {
    struct Draws(AtomicBool);
    impl FusionObserver for Draws {
        fn registered(&self, operation: &OperationIr) {
            let draws = matches!(
                operation,
                OperationIr::Float(_, FloatOperationIr::Random(_))
                    | OperationIr::NumericInt(_, NumericOperationIr::IntRandom(_))
            );
            self.0.fetch_or(draws, Relaxed);
        }

        fn block_starts(&self, _: BlockOperations<'_>) {}

        fn block_ran(&self) {}
    }
    // The observer is on Burn's thread, which lags behind this one.
    let catch_up = || drop(device.sync());
    let draws = Arc::new(Draws(false.into()));
    catch_up();
    let _observation = FusionObservation::new(draws.clone());
    let result = run();
    catch_up();
    (result, draws.0.load(Relaxed))
}
