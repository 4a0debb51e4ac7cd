//! The CubeCL kernels, and the way through Burn's fusion layer to the buffers they work on.
#![allow(missing_docs, reason = "the `cube` macro makes undocumented public items")]

pub mod buffer;
pub(crate) mod pack;
mod queue;
pub(crate) mod reading;
pub mod replay;
pub mod stream;
mod tables;
pub mod team;
pub(crate) mod total;
pub(crate) mod update;
pub(crate) mod verdict;
pub(crate) mod views;

pub use burn::backend::cubecl::dtype_to_storage_type as element;
pub use burn_cubecl::tensor::CubeTensor;

pub use self::buffer::{allocate, flat_arg};
pub(crate) use self::queue::fail;
pub use self::queue::{overwrite, queue, queue_strided, run_now};

/// The most sources that one launch reads.
fn sources_per_launch(client: &cubecl::prelude::Client) -> usize {
    /// Their addresses must fit well within the 4 KiB that a CUDA kernel's arguments may take.
    const MOST: usize = 128;
    /// Packing also binds a table, two outputs, and CubeCL's scalars and lengths.
    const OTHER_BINDINGS: usize = 4;
    let bindings = client.properties().hardware.max_bindings as usize;
    bindings.saturating_sub(OTHER_BINDINGS).clamp(2, MOST)
}
