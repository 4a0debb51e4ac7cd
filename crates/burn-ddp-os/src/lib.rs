//! Plumbing that several of burn-ddp's crates need. Depend on `burn-ddp` instead: everything here may change in any
//! release.
#![doc(hidden)]

pub mod proc;
pub mod text;
