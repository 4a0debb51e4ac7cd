//! A replica of any model, for what takes several.

use std::collections::BTreeSet;
use std::path::Path;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use sha2::Sha256;

use super::step::{Committed, Guarded, Stepper};
use super::{Core, HeldModel, InRun, Replica, Version};
use crate::checkpoint::{Call, RankState};
use crate::error::Result;
use crate::params::{State, Switches};
use crate::step::Driver;
use crate::step::together::Member;
use crate::{DdpError, StepReport};

/// A [`Replica`] of any model.
pub(crate) trait AnyReplica {
    fn driver(&self) -> &Driver;

    fn is_stopping(&self) -> bool;

    fn confirmed(&mut self) -> Result<&mut dyn AnyCore>;
}

impl<M: Module> AnyReplica for Replica<M> {
    fn driver(&self) -> &Driver {
        Replica::driver(self)
    }

    fn is_stopping(&self) -> bool {
        Replica::is_stopping(self)
    }

    fn confirmed(&mut self) -> Result<&mut dyn AnyCore> {
        Ok(Replica::confirmed(self)?)
    }
}

/// A confirmed replica of any model. A method here calls the one of the same name on [`Core`], if there is one.
pub(crate) trait AnyCore: Stepper {
    fn set_guard(&mut self, guarded: Option<Guarded>);

    fn set_run(&mut self, run: Option<InRun>);

    fn copy_ahead(&self);

    fn settled_state(&mut self) -> Result<Result<RankState, String>>;

    fn optimizer_names(&self) -> Result<Vec<BTreeSet<String>>, String>;

    fn switch(&mut self, switches: &Switches) -> Result<()>;

    fn set_state(&mut self, state: State, error: &dyn Fn(String) -> DdpError) -> Result<()>;

    /// The weights that a score is of, as this rank saw them used. `None` if it could be of either.
    fn scored_version(&mut self) -> Option<Version>;

    fn hold_model(&mut self, version: Version) -> Result<HeldModel>;

    fn export_held(&self, model: &HeldModel, file: &Path) -> Result<()>;

    fn hash_weights(&mut self, hash: &mut Sha256) -> Result<()>;
}

impl<M: Module> Stepper for Core<M> {
    fn driver(&self) -> &Driver {
        &self.driver
    }

    fn member(&mut self) -> Member<'_> {
        (self.model.get(), &mut self.driver)
    }

    fn is_stopping(&self) -> bool {
        self.stopping.is_some()
    }

    fn update(
        &mut self,
        lr: Option<&ModuleLearningRate>,
        committed: Committed,
        is_secured: bool,
    ) -> Result<StepReport> {
        Core::update(self, lr, committed, is_secured)
    }

    fn note_call(&self, call: Call) {
        self.pass_boundary(call);
    }

    fn note_failure(&self, error: &DdpError) {
        self.note_error(error, 0);
    }

    fn guarded(&self) -> Option<&Guarded> {
        self.guarded.as_ref()
    }

    fn has_fused_optimizer(&self) -> bool {
        self.updater.is_fused()
    }
}

impl<M: Module> AnyCore for Core<M> {
    fn set_guard(&mut self, guarded: Option<Guarded>) {
        self.guarded = guarded;
    }

    fn set_run(&mut self, run: Option<InRun>) {
        self.in_run = run;
    }

    fn copy_ahead(&self) {
        Core::copy_ahead(self);
    }

    fn settled_state(&mut self) -> Result<Result<RankState, String>> {
        Core::settled_state(self)
    }

    fn optimizer_names(&self) -> Result<Vec<BTreeSet<String>>, String> {
        Core::optimizer_names(self)
    }

    fn switch(&mut self, switches: &Switches) -> Result<()> {
        Core::switch(self, switches)
    }

    fn set_state(&mut self, state: State, error: &dyn Fn(String) -> DdpError) -> Result<()> {
        Core::set_state(self, state, error)
    }

    fn scored_version(&mut self) -> Option<Version> {
        self.sightings.score(self.driver.steps())
    }

    fn hold_model(&mut self, version: Version) -> Result<HeldModel> {
        match version {
            Version::Live => Core::hold_model(self),
            Version::Average => self.with_average(Core::hold_model),
        }
    }

    fn export_held(&self, model: &HeldModel, file: &Path) -> Result<()> {
        Core::export_held(self, model, file)
    }

    fn hash_weights(&mut self, hash: &mut Sha256) -> Result<()> {
        Core::hash_weights(self, hash)
    }
}
