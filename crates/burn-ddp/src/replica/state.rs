//! A replica's way to and from the one state that checkpoints store.

use std::collections::BTreeSet;

use burn::module::Module;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_launch::internal::say;

use super::Core;
use crate::DdpError;
use crate::checkpoint::RankState;
use crate::error::Result;
use crate::job::agree;
use crate::params::buffers::Snapshot;
use crate::params::{State, discrete};
use crate::update::Average;

impl<M: Module> Core<M> {
    /// Brings ranks to a point that a state can describe, and gives this rank's part of it. Collective.
    pub(super) fn settled_state(&mut self) -> Result<Result<RankState, String>> {
        self.driver.settle_generator()?;
        let buffers = self.agree_on_buffers()?;
        if self.driver.is_accumulating() {
            return Ok(Err(
                "micro-batches have been accumulated since the last step, and would be lost: save after a step"
                    .into(),
            ));
        }
        Ok(self.rank_state(self.bare_state(buffers)))
    }

    /// Adds what this rank writes. Only the first copy of each shard gives its tensors.
    pub(super) fn rank_state(&self, bare: State) -> Result<RankState, String> {
        let bare = State { compression: self.driver.compression(), ..bare };
        self.complete(bare, self.group().rank() < self.layout().segments())
    }

    pub(super) fn complete(&self, bare: State, has_tensors: bool) -> Result<RankState, String> {
        let state = if has_tensors { self.with_tensors(bare)? } else { bare };
        Ok(RankState { state, layout: self.layout().clone(), precision: self.driver.config().precision })
    }

    pub(super) fn bare_state(&self, buffers: Snapshot) -> State {
        let plan = self.driver.plan();
        State {
            progress: self.driver.progress().clone(),
            draws: self.driver.draws(),
            order: plan.order.clone(),
            uses: plan.uses.clone(),
            weights: Vec::new(),
            average: self.average.as_ref().map(|_| Vec::new()),
            frozen_stamp: self.weights.frozen_stamp(),
            optimizer: Default::default(),
            updates: self.updater.updates().to_vec(),
            buffers,
            unrounded: self.weights.unrounded.clone(),
            adam: self.updater.adam(),
            compression: None,
            discrete: Vec::new(),
        }
    }

    fn with_tensors(&self, bare: State) -> Result<State, String> {
        Ok(State {
            weights: self.weights.own_parts(),
            average: self.average.as_ref().map(Average::parts),
            optimizer: self.updater.export()?,
            discrete: discrete::read(&self.skeleton),
            ..bare
        })
    }

    /// The names in each parameter's optimizer state once it has had an update.
    pub(super) fn optimizer_names(&self) -> Result<Vec<BTreeSet<String>>, String> {
        self.updater.state_names()
    }

    /// Goes on from `state`. `error` wraps the optimizer's refusal of it. Collective.
    pub(super) fn set_state(&mut self, state: State, error: impl FnOnce(String) -> DdpError) -> Result<()> {
        self.begin_change();
        let imported = self.updater.import(state.optimizer, state.updates);
        agree::on_outcome(self.group(), "optimizer load", imported, error)?;
        if let (Some(saved), Some(own)) = (state.adam, self.updater.adam())
            && saved != own
        {
            say::warn_for_job(format!(
                "the checkpoint's optimizer was {saved}, and its state now goes on under {own}"
            ));
        }
        self.weights.unrounded = state.unrounded;
        self.skeleton = discrete::write(self.skeleton.clone(), state.discrete.clone());
        self.model.change(|model| discrete::write(model, state.discrete));
        state.buffers.restore(self.model.get(), &self.driver.layout().catalog);
        self.driver.resume(self.model.get(), state.progress, state.draws, state.order, state.uses);
        self.driver.resume_compression(state.compression);
        self.weights.set_own_parts(state.weights, state.frozen_stamp);
        self.restore_average(state.average);
        self.install_weights()?;
        self.driver.measure_from_here();
        Ok(())
    }

    fn restore_average(&mut self, saved: Option<Vec<(usize, AnyTensor)>>) {
        let Some(average) = &mut self.average else { return };
        if saved.is_none() {
            say::warn_for_job("the checkpoint has no average, so it starts at the saved weights");
        }
        average.restore(saved.unwrap_or_default(), self.weights.own_parts());
    }
}
