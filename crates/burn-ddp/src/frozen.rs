//! A second model that only runs, such as a teacher or a reference policy.

use std::sync::Arc;

use burn::module::Module;
use burn_ddp_allreduce::Group;

use crate::autodiff::DepthHints;
use crate::autodiff::stand_in::{self, Source};
use crate::comm::start;
use crate::error::Result;
use crate::params::walk::{self, Install};
use crate::strategy::UpdatedBy;
use crate::update::Weights;
use crate::{DdpConfig, Sharding, step};

impl DdpConfig {
    /// `model` in inference mode, with rank 0's weights in this config's precision. It is in no checkpoint.
    /// Collective.
    ///
    /// Under [`Sharding::Parameters`] each rank keeps only its share, and forward passes communicate. Make them
    /// where a replica's could be: before its `accumulate` or `step`, or inside its `evaluate`.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
    /// # use burn_ddp::{DdpConfig, GroupConfig, Sharding};
    /// # let group = GroupConfig::new().init()?;
    /// let config = DdpConfig::new().with_sharding(Sharding::Parameters);
    /// let device = config.device(&group);
    /// let teacher = config.init_frozen(&group, LinearConfig::new(4, 2).init(&device))?;
    /// let mut student = config.init(&group, LinearConfig::new(4, 2).init(&device), SgdConfig::new().init())?;
    ///
    /// let x = Tensor::<2>::ones([8, 4], &device);
    /// let target = teacher.forward(x.clone().without_autodiff());
    /// student.step(0.1, (student.model().forward(x) - target).square().mean())?;
    /// # Ok::<(), burn_ddp::DdpError>(())
    /// ```
    pub fn init_frozen<M: Module>(&self, group: &Group, model: M) -> Result<M> {
        let model = walk::unshared(model).freeze();
        // It has no gradients or optimizer state to shard.
        let sharding = if self.sharding == Sharding::Parameters { self.sharding } else { Sharding::None };
        let config = self.clone().with_sharding(sharding);
        let (comm, _timeout) =
            start::connect(&config, group, &model, UpdatedBy::Nothing, |_, _| Ok(Vec::new()))?;
        let catalog = comm.catalog();
        let buffers = walk::buffer_values(&model, catalog);
        let (mut model, weights) = Weights::adopt(&comm, model)?;
        step::return_to_stream(comm.job(), &catalog.device);
        if let Some(gatherer) = &comm.gatherer {
            weights.leave_to_gatherer();
            gatherer.expect_in_order();
            let source: Arc<dyn Source> = Arc::new(gatherer.clone());
            model = stand_in::attach(model, catalog, &source, &DepthHints::new(catalog), false);
        }
        let frozen = model.valid();
        // Any clone of the model shares these buffers, and must not be left with the frozen one's.
        walk::replace(model, Install::AsBefore, &buffers);
        Ok(frozen)
    }
}
