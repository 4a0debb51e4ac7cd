//! The kernels that pack buckets, decide on a step and update weights, and the way to a backend's buffers and
//! graph that all of burn-ddp's kernels take. Depend on `burn-ddp` instead: everything here may change in any
//! release.
//!
//! It is a crate of its own because the transports, the optimizers and the layers all need that way.
#![doc(hidden)]

mod any_tensor;
mod arguments;
pub mod c_library;
pub mod costs;
mod cpu;
#[cfg(feature = "cube")]
pub mod cube;
mod devices;
pub mod fixed;
pub mod graph;
pub mod pack;
pub mod reading;
pub mod rule;
mod unreadable;
pub mod update;
pub mod verdict;

pub use any_tensor::{AnyTensor, overwrite};
pub use cpu::cast::{narrow, widen};
pub use cpu::heap::{ForwardPass, keep_freed_memory, make_room, return_freed_memory};
pub use cpu::low_rank;
pub use devices::{arithmetic, has_cube_kernels, is_like_cuda, is_wgpu, lacks_dtype};
pub use unreadable::{failed, unreadable};
