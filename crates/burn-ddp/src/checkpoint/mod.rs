//! Stores a [`State`](crate::params::State) on disk, and finds it again. `docs/checkpoints.md` describes the format.

mod capture;
mod folder;
mod manifest;
mod pieces;
mod plain;
mod restore;
mod search;

pub(crate) use capture::{capture, writers};
pub(crate) use folder::{Draft, Folder};
pub use plain::load_checkpoint;
pub(crate) use plain::write_model;
pub(crate) use restore::load;
pub(crate) use search::newest_whole;
