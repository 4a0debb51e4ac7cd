//! A replica's part in checkpoints: its way to and from the state that they store, and the marks from which a run
//! saves it at a [boundary](crate::checkpoint::Boundary) or after a fault.

use std::sync::{Arc, Mutex};

use burn::tensor::Device;
use burn_ddp_kernels::{AnyTensor, ForwardPass};
use burn_ddp_launch::internal::{lock, say};

use super::{Core, RunLink, StepMode};
use crate::checkpoint::{Call, Guard, RankState};
use crate::error::{DdpError, Result};
use crate::job::agree;
use crate::job::clock::{self, Activity};
use crate::params::buffers::{Rollback, Snapshot};
use crate::params::{Catalog, Progress, ReplicaState, Role};
use crate::update::Average;

/// The state.
impl Core<'_> {
    /// Brings ranks to a point that a state can describe, and gives this rank's part of it. Collective.
    pub(crate) fn settled_state(&mut self) -> Result<Result<RankState, String>> {
        self.driver.seeds.settle(&self.driver.progress)?;
        let buffers = self.driver.agree_on_buffers(self.model.get())?;
        if self.driver.is_accumulating() {
            let reason = "micro-batches have been accumulated since the last step, and would be lost: save after a step";
            return Ok(Err(reason.into()));
        }
        Ok(self.rank_state(self.bare_state(buffers)))
    }

    /// The state without its tensors.
    fn bare_state(&self, buffers: Snapshot) -> ReplicaState {
        ReplicaState {
            progress: self.driver.progress.clone(),
            draws: self.driver.seeds.draws(),
            order: self.driver.plan.order.clone(),
            uses: self.driver.plan.uses.clone(),
            weights: Vec::new(),
            average: self.average.as_ref().map(|_| Vec::new()),
            frozen_stamp: self.weights.frozen_stamp(),
            optimizer: Default::default(),
            updates: self.updater.updates.clone(),
            buffers,
            unrounded: self.weights.unrounded.clone(),
            adam: self.updater.adam,
            compression: None,
            discrete: Vec::new(),
        }
    }

    /// Adds what this rank writes. Only the first copy of each shard gives its tensors.
    fn rank_state(&self, bare: ReplicaState) -> Result<RankState, String> {
        let bare = ReplicaState { compression: lock(&self.driver.reduction).save(), ..bare };
        self.complete(bare, self.driver.comm.copy().0 == 0)
    }

    fn complete(&self, mut state: ReplicaState, has_tensors: bool) -> Result<RankState, String> {
        if has_tensors {
            state.weights = self.weights.own_parts();
            state.average = self.average.as_ref().map(Average::parts);
            state.optimizer = self.updater.export()?;
            state.discrete = self.model.discrete();
        }
        let comm = &self.driver.comm;
        Ok(RankState { state, layout: comm.layout().clone(), precision: comm.config().precision })
    }

    /// Resumes from `state`. `error` wraps the optimizer's refusal of it. Collective.
    pub(crate) fn set_state(
        &mut self,
        state: ReplicaState,
        error: impl FnOnce(String) -> DdpError,
    ) -> Result<()> {
        self.begin_change();
        let driver = &mut self.driver;
        let imported = self.updater.import(state.optimizer, state.updates);
        agree::on_outcome(driver.comm.group(), "optimizer load", imported, error)?;
        if let (Some(saved), Some(own)) = (state.adam, self.updater.adam)
            && saved != own
        {
            say::warn_for_job(format!(
                "the checkpoint's optimizer was {saved}, and its state now continues under {own}"
            ));
        }
        self.weights.unrounded = state.unrounded;
        self.model.set_discrete(state.discrete);
        state.buffers.restore(self.model.get(), driver.comm.catalog());
        driver.buffers = Rollback::new(Snapshot::take(self.model.get(), driver.comm.catalog()));
        let noise = state.progress.noise.with_smoothing(driver.comm.config().noise_smoothing);
        driver.progress = Progress { noise, ..state.progress };
        driver.replan(state.order, state.uses);
        driver.seeds.resume(&driver.progress, state.draws);
        lock(&driver.reduction).restore(state.compression);
        self.weights.set_own_parts(state.weights, state.frozen_stamp);
        if let Some(average) = &mut self.average {
            if state.average.is_none() {
                say::warn_for_job("the checkpoint has no average, so it starts at the saved weights");
            }
            average.restore(state.average.unwrap_or_default(), self.weights.own_parts());
        }
        self.install_weights()?;
        // A resume's allocations are no part of the first forward pass.
        self.driver.first_forward = self.driver.first_forward.take().map(|_| ForwardPass::expect());
        Ok(())
    }
}

/// A run's boundaries. The replica notes its state at each, and copies it to the host if that is to be saved.
impl Core<'_> {
    /// Comes first in every call, once the last step is confirmed.
    pub(super) fn pass_boundary(&self, call: Call) {
        let Some(RunLink { boundary, position, .. }) = &self.run else { return };
        if self.driver.is_accumulating() {
            return;
        }
        let mut boundary = lock(boundary);
        boundary.pass(*position, self.driver.progress.step, call, || self.state_at_boundary());
        let is_save_due = boundary.is_save_due;
        drop(boundary);
        if is_save_due {
            self.copy_marked(0);
        }
    }

    /// Copies the state before the boundary has come, for a program that may make no further call.
    pub(crate) fn copy_ahead(&self) {
        let Some(RunLink { boundary, position, .. }) = &self.run else { return };
        let mut boundary = lock(boundary);
        boundary.slots[*position].mark = boundary.mark(*position, || self.state_at_boundary());
        drop(boundary);
        self.copy_marked(0);
    }

    /// If `error` is about a gradient that has exploded, keeps the last good step for the run to save. The failed step
    /// has counted `changes` that changed nothing.
    pub(super) fn note_error(&self, error: &DdpError, changes: u64) {
        if let (DdpError::NonFinite { .. } | DdpError::OutOfRange { .. }, Some(run)) = (error, &self.run) {
            lock(&run.boundary).has_exploded = true;
            self.copy_marked(changes);
        }
    }

    /// The buffers are those from before any forward pass that has followed the step.
    fn state_at_boundary(&self) -> ReplicaState {
        self.bare_state(self.driver.buffers.at_pass().clone())
    }

    /// Adds the tensors to the mark, if they have had no more than so many `changes` since.
    fn copy_marked(&self, changes: u64) {
        let Some(RunLink { boundary, position, .. }) = &self.run else { return };
        let slot = &mut lock(boundary).slots[*position];
        let Some(mark) = slot.mark.take_if(|mark| mark.changes + changes == slot.changes) else { return };
        let unchanged = slot.copy.take().filter(|copy| copy.changes == mark.changes);
        slot.copy = Some(mark.map(|bare| match unchanged {
            Some(copy) => copy.state.map(|mut copy| {
                copy.state.draws = bare.draws;
                copy
            }),
            None => clock::during(self.driver.comm.group(), Activity::Aside, || self.host_state(bare)),
        }));
    }

    /// The device would otherwise hold two sets of weights during the next update.
    fn host_state(&self, bare: ReplicaState) -> Result<RankState, String> {
        let mut copy = self.rank_state(bare)?;
        let ReplicaState { weights, average, .. } = &mut copy.state;
        for parts in [weights].into_iter().chain(average) {
            move_parts(
                parts.iter_mut().map(|(index, part)| (*index, part)),
                self.driver.comm.catalog(),
                &Device::flex(),
            )?;
        }
        Ok(copy)
    }
}

/// A run's guard.
impl Core<'_> {
    pub(super) fn guard(&self) -> Option<&Arc<Mutex<Guard>>> {
        self.run.as_ref()?.guard.as_ref()
    }

    /// [`Guard::mark`].
    pub(crate) fn mark(&self, state: Option<ReplicaState>) -> Option<ReplicaState> {
        lock(self.guard()?).mark(self.run.as_ref()?.position, state)
    }

    /// Tells the guard that the tensors are those of the step that it has agreed on.
    pub(super) fn mark_this_step(&self) {
        self.mark(Some(self.bare_state(Snapshot::default())));
    }

    /// The tensors are about to change. It gives the guard's mark of them.
    pub(super) fn begin_change(&self) -> Option<ReplicaState> {
        self.run.iter().for_each(|run| lock(&run.boundary).slots[run.position].changes += 1);
        self.mark(None)
    }

    /// Whether a fault after a guarded update should wait for the next call. The loop can then show that nothing
    /// follows the step, and only then may the survivors save it.
    pub(super) fn holds_back(&self, error: &DdpError, is_model_lost: bool) -> bool {
        let (DdpError::Group(_), Some(run)) = (error, &self.run) else { return false };
        let mut boundary = lock(&run.boundary);
        boundary.is_model_lost |= is_model_lost;
        boundary.awaits_tails()
    }

    /// Gives the guard this rank's part of the last step, if it is to be saved after a fault.
    pub(crate) fn save_on_drop(&mut self) {
        if let Some(RunLink { guard: Some(guard), position, .. }) = self.run.take() {
            lock(&guard).save_on_drop(position, |mark, has_tensors| self.complete(mark, has_tensors));
        }
    }
}

/// Guards the step that `cores` have just counted. It says whether that step can be saved after a fault. Collective.
pub(super) fn guard(cores: &[&Core], mode: StepMode) -> Result<bool> {
    let mut guarded: Vec<_> = cores.iter().filter_map(|core| Some((core.guard()?, core))).collect();
    guarded.sort_by_key(|(_, core)| core.run.as_ref().map(|run| run.position));
    let Some((guard, first)) = guarded.first() else { return Ok(false) };
    let of_this_run = guarded.iter().filter(|(other, _)| Arc::ptr_eq(other, guard));
    let buffers: Vec<_> = of_this_run.map(|(_, core)| core.driver.buffers.at_pass()).collect();
    let (comm, step) = (&first.driver.comm, first.driver.progress.step);
    Ok(lock(guard).secure(comm, step, &buffers, mode == StepMode::Deferred)?
        && buffers.len() == guarded.len())
}

/// Frozen weights stay where they are, since no step replaces them.
pub(crate) fn move_parts<'a>(
    parts: impl Iterator<Item = (usize, &'a mut AnyTensor)>,
    catalog: &Catalog,
    device: &Device,
) -> Result<(), String> {
    for (index, part) in parts {
        if catalog[index].role != Role::Frozen && part.device() != *device {
            *part = AnyTensor::from_data(part.clone().into_data()?, device);
        }
    }
    Ok(())
}
