//! Both imports in Burn's `Learner`.

use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::InMemDataset;
use burn::train::{InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep};

use super::*;

type Inputs = (Tensor<4>, Tensor<2, Int>);

struct Seeded;

impl Batcher<usize, Inputs> for Seeded {
    fn batch(&self, seeds: Vec<usize>, device: &Device) -> Inputs {
        inputs(seeds[0], device)
    }
}

macro_rules! steps {
    ($($model:ty),*) => {$(
        impl InferenceStep for $model {
            type Input = Inputs;
            type Output = RegressionOutput;

            fn step(&self, (images, tokens): Inputs) -> RegressionOutput {
                let zeros = Tensor::zeros([1, 1], &images.device());
                RegressionOutput::new(self.loss(images, tokens), zeros.clone(), zeros)
            }
        }

        impl TrainStep for $model {
            type Input = Inputs;
            type Output = RegressionOutput;

            fn step(&self, inputs: Inputs) -> TrainOutput<RegressionOutput> {
                let item = InferenceStep::step(self, inputs);
                burn_ddp::train::backward(self, item.loss.clone(), item)
            }
        }
    )*};
}
steps!(burns::Model, ours::Model);

#[test]
fn both_imports_train_to_the_same_weights_in_a_learner() {
    ranks(2, || {
        let (group, device) = join();
        let loader = || -> Arc<dyn DataLoader<Inputs>> {
            DataLoaderBuilder::new(Seeded).batch_size(1).build(InMemDataset::new((0..4).collect()))
        };
        macro_rules! learned {
            ($model:expr) => {{
                let folder = scratch().join(format!("rank-{}", group.rank()));
                let training = SupervisedTraining::new(folder, loader(), loader()).num_epochs(1);
                let training = burn_ddp::train::distribute(training, &group, config(Sharding::None));
                let learned = training.launch(Learner::new($model, sgd(), LR));
                assert!(learned.error.is_none(), "{:?}", learned.error);
                values(&learned.model)
            }};
        }
        let start = settled(burns::Model::new(&device));
        let before = values(&start);
        let result = learned!(loaded(ours::Model::new(&device), start.clone(), &group));
        assert_ne!(result, before);
        assert_close(&result, &learned!(start), 2e-5);
    });
}
