//! Changing a replica between steps: its weights, and which of them train.

use std::sync::Arc;

use burn::module::{Module, ModuleMapper, ParamGroup};

use super::{Core, Replica};
use crate::DdpError;
use crate::comm::start;
use crate::error::Result;
use crate::job::agree;
use crate::params::Switches;

impl<M: Module> Replica<M> {
    /// Passes every weight through `mapper`, to clamp or prune it. Optimizer state stays. Collective.
    ///
    /// At every stage the mapper sees whole weights in full precision, in the model's order, under their
    /// ids. `enter_module` gets each one's whole path. All ranks go on from rank 0's result, so it may draw
    /// random numbers. If it changes a shape or a dtype, that is an error and nothing changes.
    ///
    /// ```
    /// # use burn::{module::{ModuleMapper, Param}, nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
    /// # let group = burn_ddp::GroupConfig::new().init()?;
    /// # let model = LinearConfig::new(4, 1).init(&group.device().autodiff());
    /// # let mut replica = burn_ddp::DdpConfig::new().init(&group, model, SgdConfig::new().init())?;
    /// struct Clamp(f32);
    ///
    /// impl ModuleMapper for Clamp {
    ///     fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    ///         param.map(|weight| weight.clamp(-self.0, self.0))
    ///     }
    /// }
    ///
    /// replica.change_weights(&mut Clamp(0.01))?;
    /// # Ok::<(), burn_ddp::DdpError>(())
    /// ```
    pub fn change_weights(&mut self, mapper: &mut impl ModuleMapper) -> Result<()> {
        let core = self.confirmed()?;
        core.driver.comm().job().meet("change of the weights")?;
        core.begin_change();
        core.weights.change(mapper)?;
        // The mapper may have drawn random numbers, which a resumed run would not.
        core.driver.settle_generator()?;
        core.install_weights()
    }

    /// Stops training `group`, as Burn's `freeze_group` does, so its dropout and batch norm also act as in
    /// inference. Its optimizer state waits for [`unfreeze`](Self::unfreeze). Collective.
    ///
    /// Checkpoints keep what these two calls did, and resuming does it again.
    pub fn freeze(&mut self, group: ParamGroup) -> Result<()> {
        self.confirmed()?.set_training(&group, false)
    }

    /// Trains `group` from the next step on, whether it was built frozen or was frozen later. Collective.
    pub fn unfreeze(&mut self, group: ParamGroup) -> Result<()> {
        self.confirmed()?.set_training(&group, true)
    }
}

impl<M: Module> Core<M> {
    fn set_training(&mut self, group: &ParamGroup, wanted: bool) -> Result<()> {
        let mut after = Switches::new();
        let mut switches = Switches::new();
        for (path, id, trains, _) in self.layout().catalog.switchable() {
            let is_in_group = group.matches(&id, Some(path));
            after.insert(path.clone(), if is_in_group { wanted } else { trains });
            if is_in_group && trains != wanted {
                switches.insert(path.clone(), wanted);
            }
        }
        agree::on_settings(self.group(), "what trains", &after)?;
        let is_usable = match self.driver.is_accumulating() {
            true => Err("micro-batches have been accumulated: freeze or unfreeze after a step".into()),
            false => self.layout().catalog.check_matches(group, "the group"),
        };
        agree::on_success(self.group(), "freeze", is_usable, DdpError::Step)?;
        if switches.is_empty() { Ok(()) } else { self.switch(&switches) }
    }

    /// Collective, with the same `switches` on all ranks.
    pub(super) fn switch(&mut self, switches: &Switches) -> Result<()> {
        let config = self.driver.config();
        let layout = self.layout();
        let catalog = Arc::new((*layout.catalog).clone().switched(switches));
        let sliceable = catalog.check_trainable().and_then(|()| self.updater.sliceable(config, &catalog));
        let layout = Arc::new(layout.switched(catalog, &start::sliceable(self.group(), sliceable)?));
        let comm = self.driver.comm().with_layout(config, layout.clone());
        self.begin_change();
        self.weights.switch_to(&comm)?;
        self.updater.switch_to(&layout);
        if let Some(average) = &mut self.average {
            average.switch_to(&layout, self.weights.own_parts());
        }
        self.driver.switch_to(comm);

        let [on, off] = [true, false].map(|wanted| {
            let ids = layout.catalog.switchable().filter(|(path, ..)| switches.get(*path) == Some(&wanted));
            ParamGroup::from_ids(ids.map(|(_, id, ..)| id).collect())
        });
        self.skeleton = self.skeleton.clone().unfreeze_group(on).freeze_group(off);
        self.model.change(|_| self.weights.hollow(&self.skeleton));
        self.attach();
        self.install_weights()
    }
}
