//! The key-value store where ranks find each other.
//!
//! It speaks the part of PyTorch's c10d protocol that we need, because under torchrun the agent
//! already serves one on `MASTER_PORT`. One request of our own carries a launcher's report.
//!
//! Ranks use the job's store only to find rank 0, because it cannot push a fault to a rank that is waiting elsewhere.

pub(crate) mod client;
pub(crate) mod server;
mod wire;

pub(crate) use server::Keys;

#[cfg(test)]
mod tests;
