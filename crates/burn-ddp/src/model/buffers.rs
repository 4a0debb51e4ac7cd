//! Running statistics: agreeing on rank 0's, and undoing forward passes that must not count.
//!
//! Clones of a model share them, so a shared reference is enough to write them.

use burn::module::Module;
use burn_ddp_allreduce::Group;
use burn_ddp_support::AnyTensor;

use super::walk::{self, Install};
use super::{Catalog, Role};
use crate::error::Result;

/// The buffers' values by position, with `None` for weights. Empty if the model has no buffers.
#[derive(Clone, Default)]
pub(crate) struct Snapshot(pub(crate) Vec<Option<AnyTensor>>);

impl Snapshot {
    pub(crate) fn take<M: Module>(model: &M, catalog: &Catalog) -> Self {
        if catalog.with_role(Role::Buffer).next().is_none() {
            return Self::default();
        }
        // Burn holds each update back until the next forward pass, or until `valid`.
        let values = walk::values(&model.valid()).into_iter().zip(&catalog.entries);
        Self(values.map(|(value, entry)| (entry.role == Role::Buffer).then_some(value)).collect())
    }

    pub(crate) fn restore<M: Module>(&self, model: &M, catalog: &Catalog) {
        if !self.0.is_empty() {
            // An update still held back would later overwrite what is written here.
            model.valid();
            walk::replace(model.clone(), Install::Training(catalog), &self.0);
        }
    }

    pub(crate) fn of_rank_0(self, group: &Group) -> Result<Self> {
        let start = |value: AnyTensor| (value.shape(), group.broadcast(value.flat(), 0));
        let pending: Vec<_> = self.0.into_iter().map(|value| value.map(start)).collect();
        let mut agreed = Vec::new();
        for pending in pending {
            agreed.push(match pending {
                Some((shape, pending)) => Some(AnyTensor::from(pending.wait()?).reshape(&shape)),
                None => None,
            });
        }
        Ok(Self(agreed))
    }
}
