//! Our operations in the queue of Burn's fusion layer.

use std::sync::Mutex;

use burn::backend::fusion::custom::{
    CustomOpIr, HandleContainer, OperationFn, OperationIr, StreamId, TensorIr,
};
use burn::backend::{BackendTensor, DispatchTensor, DispatchTensorKind};
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::{into_contiguous, untile};

use super::CubeTensor;
use crate::costs::{self, Cost};

/// Queues `run` behind the operations that produce `inputs`, and returns its future outputs.
///
/// `run` gets contiguous buffers, on another thread. Inputs must be float or int tensors on one
/// CubeCL device, and there must be at least one.
pub fn queue(
    name: &'static str,
    inputs: Vec<DispatchTensor>,
    outputs: Vec<(Shape, DType)>,
    run: impl FnOnce(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + 'static,
) -> Vec<DispatchTensor> {
    register(name, inputs, outputs, move |inputs| run(contiguous(inputs)), false)
}

/// Like [`queue`], but `run` gets the buffers with whatever strides they have.
pub fn queue_strided(
    name: &'static str,
    inputs: Vec<DispatchTensor>,
    outputs: Vec<(Shape, DType)>,
    run: impl FnOnce(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + 'static,
) -> Vec<DispatchTensor> {
    register(name, inputs, outputs, run, false)
}

/// Like [`queue`], but returns once `run` has. Burn's queue may otherwise hold it back, or let a later
/// operation that does not depend on it go first. This waits for Burn's thread, and not for the device.
pub fn run_now(
    name: &'static str,
    inputs: Vec<DispatchTensor>,
    outputs: Vec<(Shape, DType)>,
    run: impl FnOnce(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + 'static,
) -> Vec<DispatchTensor> {
    register(name, inputs, outputs, move |inputs| run(contiguous(inputs)), true)
}

/// Writes each of `sources` into the memory of its target, which all of that tensor's clones share.
pub fn overwrite(sources: Vec<DispatchTensor>, targets: Vec<DispatchTensor>) {
    let run = |buffers: Vec<CubeTensor>| {
        let (sources, targets) = buffers.split_at(buffers.len() / 2);
        sources.iter().zip(targets).for_each(|(source, target)| super::buffer::copy(source, target));
        Vec::new()
    };
    register("burn_ddp_overwrite", [sources, targets].concat(), Vec::new(), run, true);
}

/// The output of an operation that fails for this `reason`. Reading it, or anything computed from it, gives that
/// error.
pub(crate) fn fail(device: &Device, shape: Shape, dtype: DType, reason: String) -> DispatchTensor {
    let DispatchTensorKind::Cube(BackendTensor::Float(any)) =
        Tensor::<1>::empty([1], device).into_dispatch().kind
    else {
        unreachable!("callers check the device")
    };
    let output = TensorIr::uninit(any.client.create_empty_handle(), shape, dtype);
    let description = OperationIr::Custom(CustomOpIr::new("unreadable", &[], &[output]));
    let operation = OperationFn(move |_: &mut HandleContainer<_>| {
        Err(burn_std::ExecutionError::with_context(reason.clone()))
    });
    let output = any.client.register(StreamId::current(), description, operation).remove(0);
    DispatchTensor {
        kind: DispatchTensorKind::Cube(BackendTensor::Float(output)),
        autodiff: Default::default(),
    }
}

fn contiguous(buffers: Vec<CubeTensor>) -> Vec<CubeTensor> {
    buffers.into_iter().map(into_contiguous).collect()
}

/// Burn's thread takes operations 32 at a time. Handing one over early would make this thread spin until that
/// one is free, so only an operation that `drains` does.
fn register(
    name: &'static str,
    inputs: Vec<DispatchTensor>,
    outputs: Vec<(Shape, DType)>,
    run: impl FnOnce(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + 'static,
    drains: bool,
) -> Vec<DispatchTensor> {
    let unwrap = |tensor: DispatchTensor| match tensor.kind {
        DispatchTensorKind::Cube(BackendTensor::Float(fused) | BackendTensor::Int(fused)) => fused,
        _ => unreachable!("callers check the device"),
    };
    let inputs: Vec<_> = inputs.into_iter().map(unwrap).collect();
    let client = inputs[0].client.clone();
    let inputs: Vec<_> = inputs.into_iter().map(|tensor| tensor.into_ir()).collect();
    let declare = |(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype);
    let outputs: Vec<_> = outputs.into_iter().map(declare).collect();
    let description = OperationIr::Custom(CustomOpIr::new(name, &inputs, &outputs));

    let run = Mutex::new(Some(run));
    let operation = OperationFn(move |handles: &mut HandleContainer<_>| {
        // CubeCL has one primitive for floats and ints, so the float accessors serve both.
        let buffer = |input| untile(handles.get_float_tensor::<CubeBackend>(input));
        let buffers = inputs.iter().map(buffer).collect();
        let run = run.lock().ok().and_then(|mut run| run.take()).expect("an operation runs once");
        for (output, buffer) in outputs.iter().zip(run(buffers)) {
            handles.register_float_tensor::<CubeBackend>(&output.id, buffer);
        }
        Ok(())
    });
    let results = client.register(StreamId::current(), description, operation);
    if drains {
        costs::count(Cost::Flush);
        client.sync(|| ());
    }
    let wrap = |fused: burn::backend::fusion::FusionTensor<_>| DispatchTensor {
        kind: DispatchTensorKind::Cube(if fused.dtype.is_float() {
            BackendTensor::Float(fused)
        } else {
            BackendTensor::Int(fused)
        }),
        autodiff: Default::default(),
    };
    results.into_iter().map(wrap).collect()
}
