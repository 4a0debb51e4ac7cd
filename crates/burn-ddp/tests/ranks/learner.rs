//! Burn's `Learner`, on two ranks.

use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::InMemDataset;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::train::metric::LossMetric;
use burn::train::{
    InferenceStep, Learner, LearningResult, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ddp::{Group, GroupConfig, Sharding};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;

/// A batch is named by its first sample and its size.
struct Named;

impl Batcher<usize, Batch> for Named {
    fn batch(&self, samples: Vec<usize>, _: &Device) -> Batch {
        Batch { size: samples.len(), repeats: 30, ..batch(samples[0]) }
    }
}

impl InferenceStep for Net {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, batch: Batch) -> RegressionOutput {
        let loss = self.loss(batch);
        let zeros = Tensor::zeros([batch.size, 1], &loss.device());
        RegressionOutput::new(loss, zeros.clone(), zeros)
    }
}

const FORGETS: usize = 1000;

impl TrainStep for Net {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, batch: Batch) -> TrainOutput<RegressionOutput> {
        let item = InferenceStep::step(self, batch);
        if batch.seed >= FORGETS {
            return TrainOutput::new(self, item.loss.backward(), item);
        }
        burn_ddp::train::backward(self, item.loss.clone(), item)
    }
}

fn training(group: &Group, samples: std::ops::Range<usize>) -> SupervisedTraining<Net> {
    let loader = |samples: Vec<usize>| -> Arc<dyn DataLoader<Batch>> {
        DataLoaderBuilder::new(Named).batch_size(2).build(InMemDataset::new(samples))
    };
    let folder = scratch().join(format!("rank-{}", group.rank()));
    let training = SupervisedTraining::new(folder, loader(samples.collect()), loader((0..5).collect()));
    training.metrics((LossMetric::new(),)).num_epochs(2).grads_accumulation(2).with_default_checkpointers()
}

fn learn(group: &Group, samples: std::ops::Range<usize>) -> LearningResult<Net> {
    let learner = Learner::new(Net::new(&group.device().autodiff()), sgd(), LR);
    burn_ddp::train::distribute(training(group, samples), group, config(Sharding::None)).launch(learner)
}

#[test]
fn a_learner_sums_each_rounds_mean_overlaps_and_leaves_its_files_to_rank_0() {
    ranks(2, || {
        let (group, device) = join_with(GroupConfig::new().with_trace(scratch()));
        let learned = learn(&group, 0..17);
        assert!(learned.error.is_none(), "{:?}", learned.error);

        // Rank 0 has 8 samples and rank 1 has 9, so rank 1 takes the third step alone.
        let named = |samples: &[usize]| Named.batch(samples.to_vec(), &device);
        let round = |first: usize| vec![named(&[first, 0]), named(&[first + 8, 0])];
        let epoch = [vec![round(0), round(2)], vec![round(4), round(6)], vec![vec![named(&[16])]]];
        let mut net = Net::new(&device);
        let mut optimizer = sgd();
        for step in [epoch.clone(), epoch].concat() {
            let mean = |round: &Vec<Batch>| {
                Tensor::cat(round.iter().map(|batch| net.loss(*batch)).collect(), 0).mean()
            };
            let sum = Tensor::cat(step.iter().map(mean).collect(), 0).sum();
            let gradients = GradientsParams::from_grads(sum.backward(), &net);
            net = optimizer.step(LR, net, gradients);
        }
        assert_close(&values(&learned.model), &values(&net), 1e-5);
    });
    let lines =
        |file: &str| std::fs::read_to_string(scratch().join("rank-0").join(file)).unwrap().lines().count();
    assert!(lines("train/epoch-2/Loss.log") >= 9 && lines("valid/epoch-2/Loss.log") >= 3);
    assert!(scratch().join("rank-0/checkpoint").read_dir().unwrap().count() > 0);
    assert!(!scratch().join("rank-1/train").exists() && !scratch().join("rank-1/experiment.log").exists());
    assert!((0..2).all(crate::overlap::a_bucket_left_during_backward));
}

#[test]
fn on_one_rank_accumulation_equals_burns_own_learner() {
    ranks(1, || {
        let group = GroupConfig::new().init().unwrap();
        let plain =
            training(&group, 0..7).launch(Learner::new(Net::new(&group.device().autodiff()), sgd(), LR));
        assert_close(&values(&learn(&group, 0..7).model), &values(&plain.model), 1e-5);
    });
}

#[test]
fn a_train_step_that_calls_backward_itself_is_an_error() {
    ranks(2, || {
        let error = learn(&join().0, FORGETS..FORGETS + 8).error.unwrap();
        assert_mentions(error, &["burn_ddp::train::backward"]);
    });
}
