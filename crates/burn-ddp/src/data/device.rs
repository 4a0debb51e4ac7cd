//! The device that loaders put training batches on.

use burn::tensor::Device;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::lock;

/// The device of the group's newest replica. Inputs must have the same checkpointing strategy as the model.
#[derive(Default)]
struct TrainingDevice(Option<Device>);

pub(crate) fn train_on(group: &Group, devices: Vec<Device>) {
    lock(&group.attached::<TrainingDevice>()).0 = devices.into_iter().find(Device::is_autodiff);
}

pub(crate) fn training_device(group: &Group) -> Device {
    lock(&group.attached::<TrainingDevice>()).0.clone().unwrap_or_else(|| group.device().autodiff())
}
