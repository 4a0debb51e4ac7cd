//! Tells kinds of device apart.

#[cfg(feature = "cube")]
use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device};
#[cfg(feature = "cube")]
use cubecl::RuntimeId;

#[cfg(feature = "cube")]
fn cube(device: &Device) -> Option<cubecl::Device> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(cube) => Some(cube.clone()),
        _ => None,
    }
}

/// Whether the CubeCL kernels serve `device`. Every other device goes through the CPU's.
#[cfg_attr(not(feature = "cube"), expect(unused_variables))]
pub fn has_cube_kernels(device: &Device) -> bool {
    #[cfg(feature = "cube")]
    if let Some(cube) = cube(device) {
        return matches!(cube.runtime(), RuntimeId::Cuda | RuntimeId::Wgpu | RuntimeId::Cpu);
    }
    false
}

/// Whether wgpu drives `device`.
#[cfg_attr(not(feature = "cube"), expect(unused_variables))]
pub fn is_wgpu(device: &Device) -> bool {
    #[cfg(feature = "cube")]
    if let Some(cube) = cube(device) {
        return cube.runtime() == RuntimeId::Wgpu;
    }
    false
}

/// Whether `device` is CUDA's, or CubeCL's CPU runtime, which stands in for it. Only these replay graphs, and bind a
/// buffer from any offset.
pub fn is_like_cuda(device: &Device) -> bool {
    has_cube_kernels(device) && !is_wgpu(device)
}

/// Whether `device` cannot hold `dtype` at all, as many of wgpu's cannot hold bf16.
pub fn lacks_dtype(device: &Device, dtype: DType) -> bool {
    is_wgpu(device) && !device.supports_dtype(dtype)
}

/// A name that two devices share only if an element-wise update gives the same bits on both.
///
/// All of CUDA's GPUs round as IEEE 754 says. Under wgpu, each driver may round a quotient or a root in its own way.
/// On the CPU, powers come from the system's C library.
///
/// `gpu` is the GPU's model and driver, if they are known.
#[cfg_attr(not(feature = "cube"), expect(unused_variables))]
pub fn arithmetic(device: &Device, gpu: Option<&str>) -> String {
    #[cfg(feature = "cube")]
    if let Some(cube) = cube(device) {
        let client = cube.client();
        return match cube.runtime() {
            RuntimeId::Cuda => "CUDA".into(),
            _ => format!("{} on {}", client.name(), gpu.unwrap_or(&client.properties().identity.name)),
        };
    }
    if *device == Device::flex() {
        format!("the CPU ({}, {})", std::env::consts::ARCH, std::env::consts::OS)
    } else {
        "another of Burn's backends".into()
    }
}
