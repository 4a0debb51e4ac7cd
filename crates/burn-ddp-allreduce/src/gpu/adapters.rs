//! The GPUs that wgpu offers, which it calls adapters.

use std::path::PathBuf;
use std::sync::LazyLock;

use burn::tensor::Device;
use burn_ddp_launch::internal::Placement;
use cubecl::wgpu::wgpu::{self, AdapterInfo, DeviceType};
use cubecl::wgpu::{AutoGraphicsApi, GraphicsApi, WgpuDevice, WgpuDeviceKind};

use super::{Gpus, Model, kernel_cache};
use crate::GroupError;

const NO_ADAPTER: &str = "wgpu found no GPU. On Linux, install its Vulkan driver (`mesa-vulkan-drivers` for AMD and \
    Intel) and check `vulkaninfo --summary`; a container also needs `--device /dev/dri`";

/// The types of adapter, in the order that ranks take them.
const BEST_FIRST: [DeviceType; 5] = [
    DeviceType::DiscreteGpu,
    DeviceType::IntegratedGpu,
    DeviceType::VirtualGpu,
    DeviceType::Other,
    DeviceType::Cpu,
];

struct Adapter {
    info: AdapterInfo,
    /// CubeCL's name for it.
    kind: WgpuDeviceKind,
}

pub(super) struct Wgpu;

impl Gpus for Wgpu {
    fn visible(&self) -> Result<Vec<String>, GroupError> {
        if all().is_empty() {
            return Err(GroupError::Config(NO_ADAPTER.into()));
        }
        let machine = Placement::boot_tag();
        // Processes of one machine may see different adapters, and only the bus address is the same for all.
        let id = |adapter: &Adapter| match adapter.info.device_pci_bus_id.as_str() {
            "" => format!("{:?} of machine {machine:08x}", adapter.kind),
            address => format!("{address} of machine {machine:08x}"),
        };
        Ok(all().iter().map(id).collect())
    }

    fn model(&self, index: usize) -> Result<Model, String> {
        let AdapterInfo { name, driver, driver_info, backend, device_type, .. } = &all()[index].info;
        let driver = format!("{} for {backend}", format!("{driver} {driver_info}").trim());
        Ok(Model { name: name.clone(), driver, memory: 0, is_software: *device_type == DeviceType::Cpu })
    }

    fn device(&self, index: usize) -> Device {
        Device::new(cubecl::Device::Wgpu(WgpuDevice::new(all()[index].kind.clone())))
    }

    fn set_kernel_cache(&self, enabled: bool, model: &Model) -> PathBuf {
        kernel_cache::set(enabled, model, "wgpu")
    }
}

/// Those that ranks may use, best first. It opens none of them.
fn all() -> &'static [Adapter] {
    static ALL: LazyLock<Vec<Adapter>> = LazyLock::new(|| {
        // CubeCL opens its devices on this API, and numbers them in the order that it lists them.
        let backends = AutoGraphicsApi::backend().into();
        let settings =
            wgpu::InstanceDescriptor { backends, ..wgpu::InstanceDescriptor::new_without_display_handle() };
        let adapters = cubecl::future::block_on(wgpu::Instance::new(settings).enumerate_adapters(backends));
        let infos: Vec<_> = adapters.iter().map(wgpu::Adapter::get_info).collect();
        let types: Vec<_> = infos.iter().map(|info| info.device_type).collect();
        usable(&types).into_iter().map(|(at, kind)| Adapter { info: infos[at].clone(), kind }).collect()
    });
    &ALL
}

/// The positions and CubeCL's names of the adapters to use. A software adapter is one only if there is no other.
fn usable(types: &[DeviceType]) -> Vec<(usize, WgpuDeviceKind)> {
    let mut usable = Vec::new();
    for wanted in BEST_FIRST {
        for (index, at) in (0..types.len()).filter(|at| types[*at] == wanted).enumerate() {
            let kind = match wanted {
                DeviceType::DiscreteGpu => WgpuDeviceKind::DiscreteGpu(index),
                DeviceType::IntegratedGpu => WgpuDeviceKind::IntegratedGpu(index),
                DeviceType::VirtualGpu => WgpuDeviceKind::VirtualGpu(index),
                DeviceType::Other => WgpuDeviceKind::Other(index),
                DeviceType::Cpu if usable.is_empty() => WgpuDeviceKind::Cpu,
                DeviceType::Cpu => continue,
            };
            usable.push((at, kind));
        }
    }
    usable
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn discrete_gpus_come_first_and_software_serves_only_alone() {
        use DeviceType::{Cpu, DiscreteGpu, IntegratedGpu};
        let expected = [
            (2, WgpuDeviceKind::DiscreteGpu(0)),
            (3, WgpuDeviceKind::DiscreteGpu(1)),
            (0, WgpuDeviceKind::IntegratedGpu(0)),
        ];
        assert_eq!(usable(&[IntegratedGpu, Cpu, DiscreteGpu, DiscreteGpu]), expected);
        assert_eq!(usable(&[Cpu, Cpu]), [(0, WgpuDeviceKind::Cpu)]);
    }
}
