//! A tensor that has no values, and says why to whatever reads them.
#![allow(unsafe_code, reason = "a buffer's controller has no safe interface")]

use std::mem::MaybeUninit;

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::tensor::{Bytes, DType, Device, Tensor, TensorData};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty};

use crate::AnyTensor;

/// One element, whose reader panics with `why`. Only Flex can do that, so elsewhere it is a NaN.
pub fn unreadable(device: &Device, dtype: DType, why: String) -> AnyTensor {
    if *device != Device::flex() {
        return Tensor::<1>::full([1], f32::NAN, (device, dtype)).into();
    }
    // SAFETY: the bytes must be initialised wherever they can be reached, and these never can.
    let bytes = unsafe { Bytes::from_controller(Box::new(Trap(why)), dtype.size()) };
    Tensor::<1>::from_primitive::<Flex>(FlexTensor::from_data(TensorData::from_bytes(bytes, [1], dtype)))
        .into()
}

/// A tensor of `shape` that takes no memory, and whose reader fails with `why`.
///
/// On CubeCL it is the output of an operation that has failed. While one exists, Burn checks every operation's inputs.
pub fn failed(device: &Device, dtype: DType, shape: &[usize], why: String) -> AnyTensor {
    #[cfg(feature = "cube")]
    if crate::has_cube_kernels(device) {
        return AnyTensor::new(crate::cube::fail(device, shape.into(), dtype, why));
    }
    unreadable(device, dtype, why).spread(shape)
}

struct Trap(String);

impl AllocationController for Trap {
    fn alloc_align(&self) -> usize {
        align_of::<f64>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn capacity(&self) -> usize {
        size_of::<f64>()
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        panic!("{}", self.0)
    }

    // SAFETY: the trait makes it unsafe, and it hands out no memory.
    unsafe fn memory_mut(&mut self, _: AccessPolicy) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        panic!("{}", self.0)
    }
}
