//! The control plane. Tensors never travel here.
//!
//! Every rank has a TCP connection to a hub on rank 0, for heartbeats and for the fault when something goes
//! wrong. Values do not pass through the hub: they are merged up a tree of ranks, and the result comes down it.

mod hub;
mod inquiry;
pub(crate) mod join;
mod ledger;
mod link;
mod log;
mod message;
mod plane;
mod relay;
pub(crate) mod session;
pub(crate) mod tree;
