//! The control plane: one TCP connection from every rank to a hub on rank 0.
//!
//! It carries heartbeats, a log of each rank's calls, small host-side values and the fault when
//! something goes wrong. Tensors never travel here.

mod hub;
pub(crate) mod join;
mod ledger;
mod message;
pub(crate) mod session;
