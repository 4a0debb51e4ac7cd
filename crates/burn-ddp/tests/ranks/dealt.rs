//! A training run on a global batch, with all that could depend on the ranks.

use std::time::Duration;

use burn::data::dataset::InMemDataset;
use burn::module::RunningState;
use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::scratch;
use serde::{Deserialize, Serialize};

use crate::common::*;
use crate::data::Keep;

pub const MICRO_BATCHES: usize = 6;
const BATCH_SIZE: usize = 4;
/// The last micro-batch is short.
const GLOBAL_BATCH: usize = MICRO_BATCHES * BATCH_SIZE - 1;
/// An epoch's last step has fewer samples than micro-batches.
const SAMPLES: usize = 3 * GLOBAL_BATCH + 4;

#[derive(Module, Debug)]
struct Noisy {
    stem: Linear,
    norm: BatchNorm,
    dropout: Dropout,
    /// It is used twice.
    block: Linear,
    /// Only some micro-batches use it.
    rare: Linear,
    /// A buffer that training reads.
    shift: RunningState<Tensor<1>>,
}

impl Noisy {
    fn new(device: &Device) -> Self {
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        Self {
            stem: linear(5, 7),
            norm: BatchNormConfig::new(7).init(device),
            dropout: DropoutConfig::new(0.2).init(),
            block: linear(7, 7),
            rare: linear(7, 7),
            shift: RunningState::new(Tensor::zeros([1], device)),
        }
    }

    fn loss(&self, samples: &[usize]) -> MicroBatch {
        if samples.is_empty() {
            return MicroBatch::empty();
        }
        let device = self.stem.weight.device();
        let rows = samples.iter().map(|sample| wave([2, 5], *sample, &device));
        let x = Tensor::cat(rows.collect(), 0).cast(self.stem.weight.dtype());
        let shift = self.shift.value_sync();
        self.shift.update(shift.clone() * 0.5 + x.clone().mean());
        let x = layers::batch_norm(&self.norm, self.stem.forward(x + shift.unsqueeze()));
        let x = self.block.forward(self.dropout.forward(x)).tanh();
        let x = self.block.forward(layers::dropout(&self.dropout, x));
        let x = if samples[0].is_multiple_of(3) { self.rare.forward(x) } else { x };
        ((x - 0.3).square().mean(), samples.len()).into()
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Data {
    Shuffled,
    Weighted,
    Budgeted,
    Stream,
}

#[derive(Clone)]
pub struct Training {
    pub config: DdpConfig,
    pub optimizer: Make<Optimizer>,
    pub data: Data,
    pub steps: u64,
    /// It resumes from this folder, and saves there.
    pub folder: Option<&'static str>,
    pub balance: bool,
    pub growth: Option<BatchGrowth>,
    /// What this rank adds to each micro-batch after so many steps.
    pub delay: fn(usize, u64) -> Duration,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub values: Vec<f32>,
    /// The last step's loss, norm and noise scale.
    pub metrics: [Option<f64>; 3],
}

impl Outcome {
    pub fn store(&self, name: &str) {
        std::fs::write(scratch().join(name), postcard::to_stdvec(self).unwrap()).unwrap();
    }

    pub fn stored(name: &str) -> Self {
        postcard::from_bytes(&std::fs::read(scratch().join(name)).unwrap()).unwrap()
    }
}

impl Training {
    /// With exact sums, clipping and the noise meter.
    pub fn new(sharding: Sharding) -> Self {
        Self {
            config: config(sharding)
                .with_seed(5)
                .with_exact_sums(true)
                .with_max_grad_norm(0.05)
                .with_noise_scale(true),
            optimizer: fused,
            data: Data::Shuffled,
            steps: 6,
            folder: None,
            balance: false,
            growth: None,
            delay: |_, _| Duration::ZERO,
        }
    }

    pub fn outcome(&self, group: &Group) -> Outcome {
        self.run(group).0
    }

    /// Also gives how many micro-batches this rank had in each step.
    pub fn run(&self, group: &Group) -> (Outcome, Vec<usize>) {
        let config = ShardedLoaderConfig::new(BATCH_SIZE).with_global_batch(GLOBAL_BATCH);
        let config = config.with_shuffle(1).with_balance(self.balance);
        let dataset = || config.init(group, InMemDataset::new((0..SAMPLES).collect()), Keep).unwrap();
        let lengths: Vec<_> = (0..SAMPLES).map(|sample| 1 + sample % 5).collect();
        let rates = LrScalingConfig::new(LR, GLOBAL_BATCH).with_decay(Decay::LinearBySteps { steps: 8 });
        let mut loader = match self.data {
            Data::Shuffled => dataset(),
            Data::Weighted => {
                dataset().with_weights(&Vec::from_iter(lengths.iter().map(|length| *length as f64))).unwrap()
            }
            Data::Budgeted => dataset().with_token_budget(10, &lengths).unwrap(),
            Data::Stream => {
                let config = StreamLoaderConfig::new(BATCH_SIZE).with_global_batch(GLOBAL_BATCH);
                let config = config.with_shuffle(1).with_buffer(40).with_balance(self.balance);
                let mut loader = config.init(group, Ranges(9), Keep).unwrap();
                self.growth.iter().for_each(|growth| _ = loader.grow_batch(growth.clone(), &rates).unwrap());
                return self.train(group, &loader.with_augmentation(|item, rng| item + rng.below(9)));
            }
        };
        self.growth.iter().for_each(|growth| _ = loader.grow_batch(growth.clone(), &rates).unwrap());
        self.train(group, &loader.with_augmentation(|sample, rng| sample + rng.below(9)))
    }

    fn train(
        &self,
        group: &Group,
        loader: &impl Loader<Batch: Into<Option<Vec<usize>>>>,
    ) -> (Outcome, Vec<usize>) {
        let model = Noisy::new(&self.config.device(group));
        let mut replica = self.config.init(group, model, (self.optimizer)()).unwrap();
        let resumed = |folder| RunConfig::new(scratch().join(folder)).with_resume(true);
        let run = self.folder.map_or_else(RunConfig::default, resumed).with_max_steps(self.steps);
        let mut run = run.init(&mut replica, &[("loader", loader)]).unwrap();
        let mut shares = vec![0];
        let mut metrics = Vec::new();
        for samples in run.batches(loader.cycle()) {
            std::thread::sleep((self.delay)(group.rank(), replica.steps()));
            let loss = replica.model().loss(&samples.unwrap().into().unwrap_or_default());
            *shares.last_mut().unwrap() += 1;
            if loader.ends_step() {
                metrics.extend(run.step(&mut replica, LR, loss).unwrap());
                shares.push(0);
            } else {
                replica.accumulate(loss).unwrap();
            }
        }
        shares.pop();
        run.finish(&mut replica).unwrap();
        let last = metrics.pop().unwrap();
        (
            Outcome { values: agreed(&mut replica), metrics: [last.loss, last.grad_norm, last.noise_scale] },
            shares,
        )
    }
}

/// So many parts of unequal lengths, which together have each number up to [`Ranges::items`] once.
pub struct Ranges(pub usize);

impl Ranges {
    pub fn items(&self) -> usize {
        start_of(self.0)
    }
}

fn start_of(part: usize) -> usize {
    part * (part + 3)
}

impl Stream for Ranges {
    type Item = usize;

    fn parts(&self) -> usize {
        self.0
    }

    fn read(&self, part: usize) -> std::io::Result<Items<'_, usize>> {
        Ok(Box::new((start_of(part)..start_of(part + 1)).map(Ok)))
    }
}
