//! The CubeCL kernels, and the way through Burn's fusion layer to the buffers they work on.

pub(crate) mod pack;
pub(crate) mod reading;
mod tables;
pub(crate) mod update;
pub(crate) mod verdict;

use std::sync::Mutex;

use burn::backend::fusion::custom::{
    CustomOpIr, HandleContainer, OperationFn, OperationIr, StreamId, TensorIr,
};
use burn::backend::{BackendTensor, DispatchTensor, DispatchTensorKind};
use burn::tensor::{DType, Shape, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
pub use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::AnyTensor;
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
    register(name, inputs, outputs, run, true)
}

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
        let buffer = |input| into_contiguous(handles.get_float_tensor::<CubeBackend>(input));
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
    } else {
        client.flush_queue();
    }
    let wrap = |fused: burn::backend::fusion::FusionTensor<_>| DispatchTensor {
        kind: DispatchTensorKind::Cube(match fused.dtype.is_float() {
            true => BackendTensor::Float(fused),
            false => BackendTensor::Int(fused),
        }),
        autodiff: Default::default(),
    };
    results.into_iter().map(wrap).collect()
}

/// An uninitialised flat buffer on the device of `beside`.
pub fn allocate(beside: &CubeTensor, len: usize, dtype: DType) -> CubeTensor {
    empty_device_contiguous_dtype(beside.client.clone(), beside.device.clone(), Shape::new([len]), dtype)
}

/// A buffer that a kernel may overwrite.
fn exclusive(tensor: CubeTensor) -> CubeTensor {
    if tensor.can_mut() { tensor } else { into_contiguous(tensor.copy()) }
}

/// A contiguous tensor of any rank as a flat kernel argument.
pub fn flat_arg(tensor: &CubeTensor) -> BufferArg {
    let shape = Shape::new([tensor.meta.num_elements()]);
    let (client, device) = (tensor.client.clone(), tensor.device.clone());
    CubeTensor::new_contiguous(client, device, shape, tensor.handle.clone(), tensor.dtype).into_buffer_arg()
}

/// Burn's `slice` copies unless both ends are aligned. Only the start needs to be.
pub(crate) fn views(flat: &Tensor<1>, views: Vec<(usize, Shape)>) -> Vec<AnyTensor> {
    if views.is_empty() {
        return Vec::new();
    }
    let outputs = views.iter().map(|(_, shape)| (shape.clone(), flat.dtype())).collect();
    let cut = move |inputs: Vec<CubeTensor>| {
        let flat = &inputs[0];
        let view = |(offset, shape): (usize, Shape)| {
            let (size, len) = (flat.dtype.size(), shape.num_elements());
            let start = (offset * size) as u64;
            let handle = if start.is_multiple_of(flat.client.properties().memory.alignment) {
                let spare = flat.handle.size_in_used() - start - (len * size) as u64;
                flat.handle.clone().offset_start(start).offset_end(spare)
            } else {
                burn_cubecl::kernel::slice(flat.clone(), std::slice::from_ref(&(offset..offset + len))).handle
            };
            CubeTensor::new_contiguous(flat.client.clone(), flat.device.clone(), shape, handle, flat.dtype)
        };
        views.into_iter().map(view).collect()
    };
    let outputs = queue("burn_ddp_views", vec![flat.clone().into_dispatch()], outputs, cut);
    outputs.into_iter().map(AnyTensor).collect()
}
