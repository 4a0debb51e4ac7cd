//! A small run whose learning rate follows its count of right answers. `cargo xtask chaos --plateau` disturbs it.
//!
//! An evaluation that a resume skips or repeats changes all later weights.

use std::path::PathBuf;
use std::process::ExitCode;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::{DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_ddp::{
    Best, DdpError, Extra, Flags, FusedSgdConfig, Resumable, RunConfig, ShardedLoader, ShardedLoaderConfig,
    layers,
};
use clap::Parser;

const FEATURES: usize = 16;
const CLASSES: usize = 4;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "runs/plateau")]
    out: PathBuf,
    #[arg(long, default_value_t = 20)]
    epochs: u64,
    #[arg(long)]
    max_steps: Option<u64>,
    #[arg(long, default_value_t = 8)]
    batch_size: usize,
    #[command(flatten)]
    job: Flags,
}

#[derive(Module, Debug)]
struct Classifier {
    hidden: Linear,
    head: Linear,
}

impl Classifier {
    fn forward(&self, points: Tensor<2>) -> Tensor<2> {
        self.head.forward(DropoutConfig::new(0.1).init().forward(self.hidden.forward(points).tanh()))
    }
}

type Batch = (Tensor<2>, Tensor<1, Int>);

/// Turns numbers into points. A point's class is the largest of its first features.
struct Points;

impl Batcher<usize, Batch> for Points {
    fn batch(&self, numbers: Vec<usize>, device: &Device) -> Batch {
        let feature = |at: usize| ((at * at % 1009) as f32).sin();
        let values =
            numbers.iter().flat_map(|number| (0..FEATURES).map(move |at| feature(number * FEATURES + at)));
        let points =
            Tensor::<2>::from_data(TensorData::new(values.collect(), [numbers.len(), FEATURES]), device);
        (points.clone(), points.narrow(1, 0, CLASSES).argmax(1).squeeze_dim(1))
    }
}

struct LearningRate(f64);

impl Resumable for LearningRate {
    fn save(&self) -> Result<Vec<u8>, String> {
        Ok(self.0.to_le_bytes().into())
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        self.0 = f64::from_le_bytes(saved.try_into().map_err(|_| "it is not a learning rate")?);
        Ok(())
    }
}

/// This rank's right answers, and its samples.
fn count_right(model: &Classifier, test: &ShardedLoader<usize, Batch>) -> Result<(i64, usize), DdpError> {
    test.iter().try_fold((0, 0), |(right, seen), batch| {
        let (points, classes) = batch?;
        let hits = model.forward(points).argmax(1).squeeze_dim::<1>(1).equal(classes);
        Ok((right + hits.clone().int().sum().into_scalar::<i64>(), seen + hits.dims()[0]))
    })
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let args = Args::parse();
    let group = args.job.group().init()?;
    let config = args.job.ddp();
    let device = config.device(&group);
    let model = Classifier {
        hidden: LinearConfig::new(FEATURES, 32).init(&device),
        head: LinearConfig::new(32, CLASSES).init(&device),
    };
    let mut replica = config.init(&group, model, FusedSgdConfig::new().with_momentum(0.9).init()?)?;
    let loader = args.job.loader(ShardedLoaderConfig::new(args.batch_size).with_shuffle(args.job.seed));
    let loader = loader.init(&group, InMemDataset::new((0..384).collect()), Points)?;
    let test =
        ShardedLoaderConfig::evaluation(64).init(&group, InMemDataset::new((384..1008).collect()), Points)?;
    let rate = Extra::new(LearningRate(0.05));

    let run = args.job.run(RunConfig::new(args.out)).with_epochs(args.epochs).with_max_steps(args.max_steps);
    let run = run.with_best(Best::Highest("test_accuracy".into()));
    let mut run = run.init(&mut replica, &[("loader", &loader), ("rate", &rate)])?;
    for batch in run.batches(loader.cycle()) {
        let (points, classes) = batch?;
        let samples = classes.dims()[0];
        let loss = (layers::cross_entropy(replica.model().forward(points), classes), samples);
        if loader.ends_step() {
            run.step(&mut replica, rate.with(|rate| rate.0), loss)?;
        } else {
            replica.accumulate(loss)?;
        }
        if loader.ends_epoch() {
            run.say("evaluating");
            let (right, seen) = replica.evaluate(|model| count_right(model, &test))??;
            let accuracy = run.score(&mut replica, "test_accuracy", right as f64, seen)?;
            rate.with(|rate| rate.0 = 0.5 * rate.0 + 0.05 * (1.0 - accuracy));
        }
    }
    Ok(run.finish(&mut replica)?)
}
