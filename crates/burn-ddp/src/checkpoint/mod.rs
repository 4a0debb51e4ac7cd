//! Stores a [`State`](crate::params::State) on disk, and finds it again. `docs/checkpoints.md` describes the format.

mod boundary;
mod capture;
mod claim;
mod compression;
mod directory;
mod draft;
mod extras;
mod folder;
mod frozen;
mod guard;
mod manifest;
mod notes;
mod peer_copy;
mod pieces;
mod plain;
mod rescue;
mod restore;
mod search;
mod turns;

pub(crate) use boundary::{Boundary, ExtrasCopy, RankCopy, SharedBoundary};
pub(crate) use capture::{capture, join, writers};
pub(crate) use claim::Claim;
pub(crate) use directory::Directory;
pub(crate) use draft::{Contribution, Draft};
pub(crate) use extras::{Extras, OwnExtras};
pub(crate) use folder::Folder;
pub(crate) use frozen::FrozenWeights;
pub(crate) use guard::Guard;
pub(crate) use manifest::Manifest;
pub(crate) use plain::open_model;
pub use plain::{load_checkpoint, load_weights};
pub(crate) use rescue::{RankState, Rescue};
pub(crate) use restore::Saved;
pub(crate) use search::{list, newest_whole};
