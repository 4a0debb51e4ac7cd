//! Data parallelism for Burn's `Learner`. Two lines change.
//!
//! ```
//! # use burn::{nn::Linear, prelude::*, train::*};
//! # use burn_ddp::{DdpConfig, Group};
//! # #[derive(Module, Debug)]
//! # struct Net { layer: Linear }
//! # impl InferenceStep for Net {
//! #     type Input = Tensor<2>;
//! #     type Output = RegressionOutput;
//! #     fn step(&self, x: Tensor<2>) -> RegressionOutput {
//! #         let y = self.layer.forward(x.clone());
//! #         RegressionOutput::new((y.clone() - x.clone()).square().mean(), y, x)
//! #     }
//! # }
//! impl TrainStep for Net {
//!     type Input = Tensor<2>;
//!     type Output = RegressionOutput;
//!
//!     fn step(&self, batch: Tensor<2>) -> TrainOutput<RegressionOutput> {
//!         let item = InferenceStep::step(self, batch);
//!         // Was: TrainOutput::new(self, item.loss.backward(), item)
//!         burn_ddp::train::backward(self, item.loss.clone(), item)
//!     }
//! }
//!
//! fn launch(group: &Group, training: SupervisedTraining<Net>, learner: Learner<Net>) -> LearningResult<Net> {
//!     // Was: training.launch(learner)
//!     burn_ddp::train::distribute(training, group, DdpConfig::new()).launch(learner)
//! }
//! ```

mod output;
mod quiet;
mod strategy;

use std::cell::RefCell;
use std::sync::Arc;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use burn::train::logger::InMemoryMetricLogger;
use burn::train::{
    InferenceStep, LearnerModel, SupervisedTraining, TrainOutput, TrainStep, TrainingStrategy,
};
pub use output::SharedOutput;

use crate::{DdpConfig, Group};

thread_local! {
    /// `TrainStep::step` has no argument through which the strategy could be reached. While the
    /// strategy calls it this is `Some`, and the loss is left inside.
    static LOSS: RefCell<Option<Option<Tensor<1>>>> = const { RefCell::new(None) };
}

/// Replaces `TrainOutput::new(model, loss.backward(), item)` in a `TrainStep`. Under [`distribute`]
/// it hands the loss over, so that buckets overlap with backward. Elsewhere it does what it replaces.
pub fn backward<M: Module, O>(model: &M, loss: Tensor<1>, item: O) -> TrainOutput<O> {
    match LOSS.with_borrow_mut(|slot| slot.as_mut().map(|slot| slot.replace(loss.clone()))) {
        Some(_) => TrainOutput { grads: GradientsParams::new(), item },
        None => TrainOutput::new(model, loss.backward(), item),
    }
}

/// Runs `step`, and also returns the loss that it gave to [`backward`].
fn catch_loss<T>(step: impl FnOnce() -> T) -> (T, Option<Tensor<1>>) {
    LOSS.set(Some(None));
    (step(), LOSS.take().flatten())
}

/// Makes `training` data-parallel, and leaves its dashboard, log and metric files to rank 0.
///
/// Each rank takes a slice of both loaders, and rank 0's metrics see every rank's outputs. The
/// `Learner` holds the optimizer, so sharding and mixed precision are not available. A
/// [`DdpError`](crate::DdpError) ends up in `LearningResult::error`, wrapped as a dataset error,
/// which is the only kind that Burn lets other crates make.
pub fn distribute<M: LearnerModel>(
    training: SupervisedTraining<M>,
    group: &Group,
    config: DdpConfig,
) -> SupervisedTraining<M>
where
    <M as TrainStep>::Output: SharedOutput,
    <M as InferenceStep>::Output: SharedOutput,
{
    let strategy = strategy::Strategy { group: group.clone(), config };
    let training = training.with_training_strategy(TrainingStrategy::Custom(Arc::new(strategy)));
    if group.rank() == 0 {
        return training;
    }
    training
        .renderer(Box::new(quiet::Quiet))
        .with_application_logger(None)
        .with_metric_logger(InMemoryMetricLogger::new())
}
