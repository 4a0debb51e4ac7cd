//! Stores a [`State`](crate::params::State) on disk, and finds it again. `docs/checkpoints.md` describes the format.

mod capture;
mod claim;
mod draft;
mod extras;
mod folder;
mod frozen;
mod manifest;
mod notes;
mod pieces;
mod plain;
mod restore;
mod search;

pub(crate) use capture::{capture, join, writers};
pub(crate) use claim::Claim;
pub(crate) use draft::{Contribution, Draft};
pub(crate) use extras::Extras;
pub(crate) use folder::Folder;
pub(crate) use frozen::FrozenWeights;
pub(crate) use manifest::Manifest;
pub use plain::load_checkpoint;
pub(crate) use plain::open_model;
pub(crate) use restore::Saved;
pub(crate) use search::{list, newest_whole};
