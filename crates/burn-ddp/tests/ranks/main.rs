//! Training as users see it, on real processes. They are one program, since each link is slow.
//!
//! `BURN_DDP_TEST_DEVICE=cuda` runs them over NCCL on shared GPUs, `cubecl-cpu` on CubeCL's CPU
//! runtime, and `nccl-double` on that over a stand-in for NCCL. `wgpu` runs them on a shared adapter, and `mixed`
//! puts only the odd ranks there. Each needs its features.

mod adapters;
mod altering;
mod averaging;
mod balance;
mod batch_norm;
mod buffers;
mod checkpoints;
mod common;
mod data;
mod dealt;
mod deferred;
mod devices;
mod differentiable;
mod elastic;
mod exact_sums;
mod extras;
mod faults;
mod fitting;
mod folders;
mod global_batch;
mod groups;
mod growth;
mod half_sums;
mod hybrid;
mod import;
mod late_gradients;
mod layers;
mod learner;
mod looking;
mod lora;
#[cfg(feature = "wgpu")]
mod mishaps;
mod mixed;
mod module_order;
mod muon;
mod noise;
mod overlap;
mod own_optimizers;
mod power_sgd;
mod precision;
mod random;
mod recompute;
mod refusals;
mod replay;
mod rescue;
mod results;
mod run;
mod run_together;
mod safetensors;
mod same_batches;
mod sampling;
mod schedules;
mod second_models;
mod sharding;
mod stale;
mod stragglers;
mod strategy;
mod streams;
mod tails;
mod tiny;
mod together;
mod unshared;
mod workers;
