//! What parameter sharding adds: weights that are absent from the model until it uses them.

mod gatherer;
mod stand_in;

pub(crate) use gatherer::Gatherer;
pub(crate) use stand_in::{attach, check_model};

use crate::model::{Entry, Role};

/// Vectors stay on every rank. They are small, and layers read their sizes without `val()`.
pub(crate) fn is_gathered(entry: &Entry) -> bool {
    entry.role != Role::Buffer && entry.shape.len() > 1 && entry.len() > 0
}
