//! The CPU kernels. They work in place on Flex, and on a host copy for any other backend.

pub(crate) mod cast;
pub(crate) mod fixed;
pub(crate) mod heap;
pub mod low_rank;
pub(crate) mod pack;
pub(crate) mod update;
pub(crate) mod verdict;

use burn::backend::flex::FlexTensor;
use burn::backend::{BackendTensor, DispatchTensorKind, Flex};
use burn::tensor::{Device, Element, Tensor};
use rayon::prelude::*;

use crate::AnyTensor;

/// Elements in one task. It is fixed, so that sums do not depend on the number of threads.
const TASK: usize = 1 << 16;

/// A tensor's elements as one slice of host memory.
struct Host(FlexTensor);

impl Host {
    fn new(tensor: impl Into<AnyTensor>) -> Self {
        let tensor = tensor.into();
        #[allow(unreachable_patterns)]
        match tensor.0.kind {
            DispatchTensorKind::Flex(BackendTensor::Float(flex)) if flex.is_contiguous() => Self(flex),
            _ => Self(FlexTensor::from_data(tensor.flat().into_data())),
        }
    }

    fn range(&self) -> std::ops::Range<usize> {
        let layout = self.0.layout();
        layout.start_offset()..layout.start_offset() + layout.num_elements()
    }

    fn read<E: Element + bytemuck::Pod>(&self) -> &[E] {
        &self.0.storage()[self.range()]
    }

    fn write<E: Element + bytemuck::Pod>(&mut self) -> &mut [E] {
        let range = self.range();
        &mut self.0.storage_mut()[range]
    }

    fn into_flat(self, device: &Device) -> Tensor<1> {
        if *device == Device::flex() {
            return Tensor::from_primitive::<Flex>(self.0);
        }
        AnyTensor::from_data(self.0.into_data(), device).flat()
    }
}

/// Maps the tasks in order, on Flex's thread pool if it has threads to spare.
fn spread<T: Send, R: Send>(tasks: Vec<T>, run: impl Fn(T) -> R + Send + Sync) -> Vec<R> {
    if tasks.len() > 1 && rayon::current_num_threads() > 1 {
        return tasks.into_par_iter().map(run).collect();
    }
    tasks.into_iter().map(run).collect()
}

/// Runs `kernel`, which must be inlined, compiled for the widest vectors that the processor has. Those
/// keep more of memory's requests in flight. Rust fuses no operations, so the result is the same.
#[inline(always)]
fn widest<R>(kernel: impl FnOnce() -> R) -> R {
    macerator::AutoArch::new().dispatch(kernel)
}

/// Cuts `len` elements into the lengths of its tasks.
fn task_lengths(len: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(TASK).map(move |start| TASK.min(len - start))
}
