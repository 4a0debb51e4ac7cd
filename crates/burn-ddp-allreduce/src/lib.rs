//! Asynchronous collectives on Burn tensors, between the processes of one job.
//!
//! ```
//! use burn::tensor::Tensor;
//! use burn_ddp_allreduce::{GroupConfig, Reduce};
//!
//! let group = GroupConfig::new().init()?;
//! let ones = Tensor::<1>::ones([4], &group.device());
//! let pending = group.all_reduce(ones, Reduce::Sum);
//! // The sum travels while this thread does other work.
//! let sum = pending.wait()?;
//! assert_eq!(sum.sum().into_scalar::<f32>(), 4.0 * group.world_size() as f32);
//! # Ok::<(), burn_ddp_allreduce::GroupError>(())
//! ```
//!
//! `burn-ddp` re-exports all of it.

mod config;
mod context;
#[doc(hidden)]
pub mod dead_end;
mod error;
mod exchange;
mod gpu;
mod group;
mod merge;
mod op;
mod pending;
mod posted;
mod seal;
mod split;
mod startup;
mod tensors;
mod trace;
mod transport;

pub use burn_ddp_launch::{Fault, LaunchError};
pub use config::{GroupConfig, Hardware, Transport};
pub use error::GroupError;
pub use group::{Counters, Group};
pub use op::Reduce;
pub use pending::Pending;

/// What `burn-ddp` builds on, beside the hidden methods of [`Group`]. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::context::{Setup, is_waiting_for_ranks};
    pub use crate::exchange::Exchange;
    pub use crate::gpu::readiness::{OwnGpu, StartHook};
    pub use crate::gpu::uncached_device;
    pub use crate::group::LongTimeout;
    pub use crate::merge::{Alike, First, Merge};
    pub use crate::op::even_cuts;
    pub use crate::posted::Posted;
    #[cfg(feature = "nccl-double")]
    pub use crate::transport::nccl::double as nccl_double;
    pub use crate::transport::{Equipment, on_the_host};
}
