//! Running statistics, and undoing the forward passes that must not count.

use burn_ddp_kernels::AnyTensor;

use super::walk::AnyModel;
use super::{Catalog, Role};

/// The buffers' values by position, with `None` for weights. Empty if the model has no buffers.
#[derive(Clone, Default)]
pub(crate) struct Snapshot(pub(crate) Vec<Option<AnyTensor>>);

impl Snapshot {
    pub(crate) fn take(model: &dyn AnyModel, catalog: &Catalog) -> Self {
        if catalog.with_role(Role::Buffer).next().is_none() {
            return Self::default();
        }
        let values = model.values().into_iter().zip(&catalog.entries);
        Self(values.map(|(value, entry)| (entry.role == Role::Buffer).then_some(value)).collect())
    }

    pub(crate) fn restore(&self, model: &dyn AnyModel, catalog: &Catalog) {
        if self.0.iter().any(Option::is_some) {
            model.write_buffers(catalog, &self.0);
        }
    }
}

/// The buffers as the step began, and after its last micro-batch that counts.
pub(crate) struct Rollback {
    at_step: Snapshot,
    at_pass: Snapshot,
}

impl Rollback {
    pub(crate) fn new(now: Snapshot) -> Self {
        Self { at_step: now.clone(), at_pass: now }
    }

    pub(crate) fn keep_pass(&mut self, model: &dyn AnyModel, catalog: &Catalog) {
        self.at_pass = Snapshot::take(model, catalog);
    }

    pub(crate) fn undo_pass(&self, model: &dyn AnyModel, catalog: &Catalog) {
        self.at_pass.restore(model, catalog);
    }

    pub(crate) fn keep_step(&mut self) {
        self.at_step = self.at_pass.clone();
    }

    pub(crate) fn undo_step(&mut self, model: &dyn AnyModel, catalog: &Catalog) {
        self.at_pass = self.at_step.clone();
        self.undo_pass(model, catalog);
    }
}
