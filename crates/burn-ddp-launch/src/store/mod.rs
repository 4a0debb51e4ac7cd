//! The key-value store where ranks find each other.
//!
//! It speaks the part of PyTorch's c10d protocol that we need, because under torchrun the agent
//! already serves one on `MASTER_PORT`.

pub(crate) mod client;
pub(crate) mod server;
mod wire;

#[cfg(test)]
mod tests;
