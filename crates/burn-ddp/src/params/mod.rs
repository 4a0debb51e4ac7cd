//! The user's model, seen as a numbered list of tensors, and who owns which of their elements.

pub(crate) mod buffers;
mod catalog;
pub(crate) mod discrete;
mod groups;
pub(crate) mod layout;
pub(crate) mod lora;
mod owned;
mod plan;
mod refusal;
mod state;
pub(crate) mod walk;

pub(crate) use catalog::{
    Catalog, DEPTH_HINT, Entry, Role, Scales, Switches, buffers_among, difference, ids,
};
pub(crate) use groups::{misnamed, note_file_name};
pub(crate) use layout::{Layout, assign_evenly, slice_shape};
pub(crate) use owned::OwnedTensors;
pub(crate) use plan::{Bucket, Plan, bucket_cap, gather_window};
pub(crate) use state::{
    Adam, Compression, Draws, ErrorFeedback, Feedback, OptimizerState, Progress, ReplicaState,
};

/// Gives the whole tensor at a position in the catalog, or says why it cannot.
pub(crate) type Fetch =
    std::sync::Arc<dyn Fn(usize) -> Result<burn_ddp_kernels::AnyTensor, String> + Send + Sync>;

/// The methods of `Module` that have nothing to do when there are no tensors to move. A `marker` has none to map either.
macro_rules! stateless_module {
    (marker) => {
        fn map<M: burn::module::ModuleMapper>(self, _: &mut M) -> Self {
            self
        }

        stateless_module!();
    };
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
