//! The user's model, seen as a numbered list of tensors.

pub(crate) mod buffers;
mod catalog;
pub(crate) mod discrete;
pub(crate) mod drift;
pub(crate) mod start;
pub(crate) mod walk;

pub(crate) use catalog::{Catalog, Entry, Role, ids};
