//! The user's model, seen as a numbered list of tensors.

pub(crate) mod buffers;
mod catalog;
pub(crate) mod discrete;
pub(crate) mod drift;
pub(crate) mod start;
pub(crate) mod walk;

pub(crate) use catalog::{Catalog, Entry, Role, ids};

/// The methods of `Module` that have nothing to do when there are no tensors to move.
macro_rules! stateless_module {
    () => {
        fn collect_devices(&self, devices: burn::module::Devices) -> burn::module::Devices {
            devices
        }

        fn fork(self, _: &burn::tensor::Device) -> Self {
            self
        }

        fn to_device(self, _: &burn::tensor::Device) -> Self {
            self
        }

        fn train(self) -> Self {
            self
        }

        fn valid(&self) -> Self {
            self.clone()
        }

        fn materialize(self) -> Self {
            self
        }
    };
}
pub(crate) use stateless_module;
