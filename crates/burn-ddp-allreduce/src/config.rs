//! The settings of a group.

use std::path::PathBuf;

use burn_ddp_common::require;
use burn_ddp_common::{from_names, json_config, setters};
use serde::{Deserialize, Serialize};

/// What a rank computes on. The ranks of a job may differ.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Hardware {
    /// Burn's Flex backend, with the machine's cores shared out among its ranks.
    #[default]
    Cpu,
    /// One NVIDIA GPU a rank. Needs the `cuda` feature.
    Cuda,
    /// One GPU of any maker a rank, through Vulkan or Metal. Needs the `wgpu` feature.
    Wgpu,
}

/// What carries tensors between ranks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// NCCL if all ranks are on CUDA. Otherwise, shared memory within a machine and MPI between machines.
    #[default]
    Auto,
    /// Shared memory, on one machine. A tensor on another device passes through the host.
    Shm,
    /// NCCL, even for one rank. Needs the `cuda` feature.
    Nccl,
    /// MPI alone, even between the ranks of one machine.
    Mpi,
}

from_names!(Hardware, Transport);

/// How to start or join a job. Timeouts are in seconds.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[doc(alias("init_process_group"))]
pub struct GroupConfig {
    pub(crate) ranks: Option<usize>,
    pub(crate) hardware: Hardware,
    pub(crate) share_gpus: bool,
    pub(crate) kernel_cache: bool,
    pub(crate) transport: Transport,
    pub(crate) timeout: f64,
    pub(crate) first_step_timeout: f64,
    pub(crate) join_timeout: f64,
    pub(crate) heartbeat_timeout: f64,
    pub(crate) trace: Option<PathBuf>,
}
json_config!(GroupConfig);

impl Default for GroupConfig {
    fn default() -> Self {
        Self {
            ranks: None,
            hardware: Hardware::Cpu,
            share_gpus: false,
            kernel_cache: true,
            transport: Transport::Auto,
            timeout: 600.0,
            first_step_timeout: 1800.0,
            join_timeout: 300.0,
            heartbeat_timeout: 8.0,
            trace: None,
        }
    }
}

impl GroupConfig {
    /// Joins a launcher's job if there is one, and otherwise runs as one rank on the CPU.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The number of ranks to start. Under a launcher it must be the launcher's, or `None`.
        with_ranks(ranks: impl Into<Option<usize>>);
        /// What this rank computes on. Default: the CPU.
        with_hardware(hardware: Hardware);
        /// Lets ranks share GPUs, which tests correctness but not speed. Default: no.
        with_share_gpus(share_gpus: bool);
        /// Keeps a GPU's compiled kernels and autotune results on disk for later runs. Default: yes.
        with_kernel_cache(kernel_cache: bool);
        /// What carries tensors. Default: the best fit.
        with_transport(transport: Transport);
        /// The deadline of one collective. Default: 600.
        with_timeout(timeout: f64);
        /// The deadline until a replica's first step has ended, as it compiles kernels.
        /// Default: 1800.
        with_first_step_timeout(first_step_timeout: f64);
        /// How long ranks have to arrive. Default: 300.
        with_join_timeout(join_timeout: f64);
        /// How long a rank's process may be silent before it counts as dead. Default: 8.
        with_heartbeat_timeout(heartbeat_timeout: f64);
        /// A folder where each rank writes a Perfetto trace when its group is dropped.
        /// Default: the variable `BURN_DDP_TRACE`, if set.
        with_trace(trace: PathBuf);
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        require(self.ranks != Some(0), "ranks", 0, "at least 1")?;
        for (key, seconds) in [
            ("timeout", self.timeout),
            ("first_step_timeout", self.first_step_timeout),
            ("join_timeout", self.join_timeout),
            ("heartbeat_timeout", self.heartbeat_timeout),
        ] {
            require((1.0..=1e9).contains(&seconds), key, seconds, "from 1 to 1e9 seconds")?;
        }
        let fits = self.transport != Transport::Nccl || self.hardware == Hardware::Cuda;
        require(fits, "hardware", self.hardware, "Cuda for the NCCL transport")
    }
}
