//! A replica's part in a run's checkpoints: it notes its state at each [boundary](crate::checkpoint::Boundary), and
//! copies it to the host if that is to be saved.

use burn::module::Module;
use burn::tensor::Device;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_launch::internal::lock;

use super::Core;
use crate::checkpoint::{Call, RankState, SharedBoundary};
use crate::error::{DdpError, Result};
use crate::job::clock::{self, Activity};
use crate::params::{Catalog, Role, State};

/// A run's boundary, and the replica's position in the run.
pub(crate) struct InRun {
    pub(crate) boundary: SharedBoundary,
    pub(crate) position: usize,
}

impl<M: Module> Core<M> {
    /// Comes first in every call, once the last step is confirmed.
    pub(super) fn pass_boundary(&self, call: Call) {
        let Some(InRun { boundary, position }) = &self.in_run else { return };
        if self.driver.is_accumulating() {
            return;
        }
        let mut boundary = lock(boundary);
        boundary.pass(*position, self.driver.steps(), call, || self.state_without_tensors());
        let is_save_due = boundary.is_save_due;
        drop(boundary);
        if is_save_due {
            self.copy_marked(0);
        }
    }

    /// Copies the state before the boundary has come, for a program that may make no further call.
    pub(super) fn copy_ahead(&self) {
        let Some(InRun { boundary, position }) = &self.in_run else { return };
        let mut boundary = lock(boundary);
        boundary.slots[*position].mark = boundary.mark(*position, || self.state_without_tensors());
        drop(boundary);
        self.copy_marked(0);
    }

    /// If `error` is about a gradient that has exploded, keeps the last good step for the run to save. The failed step
    /// has counted `changes` that changed nothing.
    pub(super) fn note_error(&self, error: &DdpError, changes: u64) {
        if let (DdpError::NonFinite { .. } | DdpError::OutOfRange { .. }, Some(InRun { boundary, .. })) =
            (error, &self.in_run)
        {
            lock(boundary).has_exploded = true;
            self.copy_marked(changes);
        }
    }

    /// Comes before the tensors change.
    pub(super) fn note_change(&self) {
        self.in_run.iter().for_each(|run| lock(&run.boundary).slots[run.position].changes += 1);
    }

    pub(super) fn note_evaluation(&self) {
        self.in_run.iter().for_each(|run| lock(&run.boundary).note_evaluation());
    }

    pub(super) fn note_next_step(&self) {
        self.in_run.iter().for_each(|run| lock(&run.boundary).go_on());
    }

    /// Whether a fault after a guarded update should wait for the next call. The loop can then show that nothing
    /// follows the step, and only then may the survivors save it.
    pub(super) fn holds_back(&self, error: &DdpError, is_model_lost: bool) -> bool {
        let (DdpError::Group(_), Some(run)) = (error, &self.in_run) else { return false };
        let mut boundary = lock(&run.boundary);
        boundary.is_model_lost |= is_model_lost;
        boundary.awaits_tails()
    }

    /// The buffers are those from before any forward pass that has followed the step.
    fn state_without_tensors(&self) -> State {
        self.bare_state(self.driver.buffers().clone())
    }

    /// Adds the tensors to the mark, if they have had no more than so many `changes` since.
    fn copy_marked(&self, changes: u64) {
        let Some(InRun { boundary, position }) = &self.in_run else { return };
        let slot = &mut lock(boundary).slots[*position];
        let Some(mark) = slot.mark.take_if(|mark| mark.changes + changes == slot.changes) else { return };
        let unchanged = slot.copy.take().filter(|copy| copy.changes == mark.changes);
        slot.copy = Some(mark.map(|bare| match unchanged {
            Some(copy) => copy.state.map(|mut copy| {
                copy.state.draws = bare.draws;
                copy
            }),
            None => clock::during(self.group(), Activity::Aside, || self.host_state(bare)),
        }));
    }

    /// The device would otherwise hold two sets of weights during the next update.
    fn host_state(&self, bare: State) -> Result<RankState, String> {
        let mut copy = self.rank_state(bare)?;
        let State { weights, average, .. } = &mut copy.state;
        for parts in [weights].into_iter().chain(average) {
            move_parts(parts, &self.layout().catalog, &Device::flex())?;
        }
        Ok(copy)
    }
}

/// Frozen weights stay where they are, since no step replaces them.
pub(super) fn move_parts(
    parts: &mut [(usize, AnyTensor)],
    catalog: &Catalog,
    device: &Device,
) -> Result<(), String> {
    for (index, part) in parts {
        if catalog[*index].role != Role::Frozen && part.device() != *device {
            *part = AnyTensor::from_data(part.clone().into_data()?, device);
        }
    }
    Ok(())
}
