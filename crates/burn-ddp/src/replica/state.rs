//! A replica's way to and from the one state that checkpoints store.

use std::collections::BTreeSet;

use burn::module::Module;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_launch::internal::say;

use super::Core;
use crate::DdpError;
use crate::error::Result;
use crate::job::agree;
use crate::params::buffers::Snapshot;
use crate::params::{State, discrete};
use crate::update::Average;

impl<M: Module> Core<M> {
    /// Brings ranks to a point that a state can describe, and gives the buffers that they agree on. Collective.
    pub(super) fn settle(&mut self) -> Result<Snapshot> {
        self.driver.settle_generator()?;
        self.agree_on_buffers()
    }

    /// With `buffers`, which the ranks have agreed on. Only a rank that `has_tensors` copies any.
    pub(super) fn state(&self, buffers: Snapshot, has_tensors: bool) -> Result<State, String> {
        if self.driver.is_accumulating() {
            return Err(
                "micro-batches have been accumulated since the last step, and would be lost: save after a step"
                    .into(),
            );
        }
        let bare = State { compression: self.driver.compression(), ..self.bare_state(buffers) };
        if has_tensors { self.with_tensors(bare) } else { Ok(bare) }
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

    pub(super) fn with_tensors(&self, bare: State) -> Result<State, String> {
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
        self.mark(None);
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
        match (&self.average, &saved) {
            (Some(_), None) => {
                say::warn_for_job("the checkpoint has no average, so it starts at the saved weights")
            }
            (None, Some(_)) => say::warn_for_job(
                "the checkpoint has an average of the weights, and new ones will not: set `with_ema_decay` to keep it",
            ),
            _ => {}
        }
        if let Some(average) = &mut self.average {
            average.restore(saved.unwrap_or_default(), self.weights.own_parts());
        }
    }
}
