//! Running statistics, and undoing the forward passes that must not count.

use std::collections::{BTreeMap, HashSet};

use burn::module::ParamId;
use burn::tensor::DType;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::verdict::Verdict;

use super::walk::AnyModel;
use super::{Catalog, Entry, Role};
use crate::config::Precision;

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

    /// By position. A layer may have widened a buffer since the model was built.
    pub(crate) fn dtypes(&self) -> Vec<Option<DType>> {
        self.0.iter().map(|buffer| buffer.as_ref().map(AnyTensor::dtype)).collect()
    }

    /// Only the buffers that are `wanted`.
    pub(crate) fn only(&self, catalog: &Catalog, wanted: impl Fn(&Entry) -> bool) -> Self {
        let values = self.0.iter().zip(&catalog.entries);
        Self(values.map(|(value, entry)| value.clone().filter(|_| wanted(entry))).collect())
    }

    pub(crate) fn restore(&self, model: &dyn AnyModel, catalog: &Catalog) {
        if self.0.iter().any(Option::is_some) {
            model.write_buffers(catalog, &self.0);
        }
    }
}

/// The buffers in full precision, as they were built or loaded. It is kept only if the model computes with rounded
/// copies.
#[derive(Clone, Default)]
pub(crate) struct Unrounded(BTreeMap<usize, AnyTensor>);

impl Unrounded {
    pub(crate) fn keep(&mut self, index: usize, value: AnyTensor, precision: Precision) {
        if precision.of(value.dtype()) != value.dtype() {
            self.0.insert(index, value);
        }
    }

    /// A buffer in the dtype that it was built with. The elements that training has not changed get their bits back.
    pub(crate) fn restore(&self, catalog: &Catalog, index: usize, current: AnyTensor) -> AnyTensor {
        let Entry { shape, dtype, .. } = &catalog[index];
        let current = current.cast(*dtype);
        let Some(first) = self.0.get(&index).filter(|first| first.elements() > 0) else { return current };
        let current = current.flat();
        let rounded = first.clone().cast(DType::BF16).cast(*dtype).flat();
        AnyTensor::from(current.clone().mask_where(current.equal(rounded), first.clone().flat()))
            .reshape(shape)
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

    /// Undoes the last forward pass's changes to all buffers but the `spared` ones.
    pub(crate) fn undo_pass(&mut self, model: &dyn AnyModel, catalog: &Catalog, spared: &HashSet<ParamId>) {
        self.at_pass.only(catalog, |entry| !spared.contains(&entry.id)).restore(model, catalog);
        if !spared.is_empty() {
            self.keep_pass(model, catalog);
        }
    }

    /// Lets the next forward pass read the buffers as the step began with them. The kept passes' changes come back with
    /// the next [`undo_pass`](Self::undo_pass).
    pub(crate) fn hide_step(&self, model: &dyn AnyModel, catalog: &Catalog) {
        self.at_step.only(catalog, |entry| !entry.is_statistic).restore(model, catalog);
    }

    pub(crate) fn at_pass(&self) -> &Snapshot {
        &self.at_pass
    }

    /// Finds a running statistic that this step has changed while it was in half precision.
    pub(crate) fn coarse_statistic(&self, catalog: &Catalog) -> Option<usize> {
        let bytes = |value: &AnyTensor| value.clone().into_data().ok().map(|data| data.as_bytes().to_vec());
        catalog.with_role(Role::Buffer).filter(|index| catalog[*index].is_statistic).find(|index| {
            let values = self.at_step.0[*index].as_ref().zip(self.at_pass.0[*index].as_ref());
            values.is_some_and(|(before, now)| now.dtype().size() < 4 && bytes(before) != bytes(now))
        })
    }

    /// Queues an undo of the step's changes to the buffers, which the device runs only if the verdict skips the
    /// step.
    pub(crate) fn follow(&mut self, verdict: &Verdict, model: &dyn AnyModel, catalog: &Catalog) {
        for (before, after) in self.at_step.0.iter().zip(&mut self.at_pass.0) {
            *after = before.clone().zip(after.take()).map(|(before, after)| verdict.choose(before, after));
        }
        self.at_pass.restore(model, catalog);
    }

    pub(crate) fn keep_step(&mut self) {
        self.at_step = self.at_pass.clone();
    }

    pub(crate) fn undo_step(&mut self, model: &dyn AnyModel, catalog: &Catalog) {
        self.at_pass = self.at_step.clone();
        self.at_pass.restore(model, catalog);
    }
}
