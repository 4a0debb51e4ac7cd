//! A batch size that is fitted to the memory.

use burn::data::dataset::InMemDataset;
use burn::nn::{BatchNorm, BatchNormConfig, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, say_skipped, scratch};

use crate::common::*;
use crate::data::Keep;
use crate::dealt::Ranges;

/// Its activations are megabytes for each sample.
#[derive(Module, Debug)]
struct Wide {
    first: Linear,
    norm: BatchNorm,
    second: Linear,
    rows: usize,
}

impl Wide {
    fn new(rows: usize, device: &Device) -> Self {
        let [first, second] = [(); 2].map(|()| LinearConfig::new(16, 16).init(device));
        settled(Self { first, norm: BatchNormConfig::new(16).init(device), second, rows })
    }

    fn loss(&self, samples: Vec<usize>) -> (Tensor<1>, usize) {
        let x = wave([samples.len(), 16], samples[0], &self.first.weight.device()).repeat_dim(0, self.rows);
        let x = layers::batch_norm(&self.norm, layers::linear(&self.first, x));
        let x = layers::dropout(&DropoutConfig::new(0.2).init(), layers::gelu(x));
        (layers::linear(&self.second, x).square().mean(), samples.len())
    }
}

type Samples = ShardedLoader<usize, Vec<usize>>;

fn loader(group: &Group, batch_size: usize, global_batch: usize) -> Samples {
    let config = ShardedLoaderConfig::new(batch_size).with_global_batch(global_batch).with_shuffle(1);
    config.init(group, InMemDataset::new((0..200).collect()), Keep).unwrap()
}

fn train(replica: &mut Replica<Wide>, loader: &Samples, run: RunConfig) {
    let mut run = run.init(&mut *replica, &[("loader", loader)]).unwrap();
    for samples in run.batches(loader.cycle()) {
        let loss = replica.model().loss(samples.unwrap());
        if loader.ends_step() {
            _ = run.step(replica, LR, loss).unwrap()
        } else {
            replica.accumulate(loss).unwrap()
        }
    }
    run.finish(replica).unwrap();
}

#[test]
fn with_room_to_spare_each_rank_gets_one_micro_batch_and_training_keeps_its_bits_at_every_stage() {
    ranks(3, || {
        let (group, _) = join();
        for sharding in STAGES {
            let config = config(sharding).with_seed(2).with_exact_sums(true);
            let outcome = |fits: bool| {
                let mut replica = config.init(&group, Wide::new(2, &config.device(&group)), fused()).unwrap();
                let mut loader = loader(&group, if fits { 1 } else { 7 }, 20);
                if fits {
                    loader.fit_batch_size(&mut replica, Some(usize::MAX), Wide::loss).unwrap();
                }
                assert_eq!(loader.batch_size(), 7);
                let drawn =
                    Tensor::<1>::random([1], Default::default(), &group.device()).into_scalar::<f32>();
                train(&mut replica, &loader, RunConfig::default().with_max_steps(3));
                (drawn, agreed(&mut replica))
            };
            assert_eq!(outcome(true), outcome(false), "{sharding:?}");
        }
        let mut replica =
            config(Sharding::None).init(&group, Wide::new(2, &group.device().autodiff()), fused()).unwrap();
        let mut stream =
            StreamLoaderConfig::new(1).with_global_batch(20).init(&group, Ranges(1), Keep).unwrap();
        stream.fit_batch_size(&mut replica, Some(usize::MAX), Wide::loss).unwrap();
        assert_eq!(stream.batch_size(), 7);

        let balanced = StreamLoaderConfig::new(1).with_global_batch(24).with_balance(true);
        let mut balanced = balanced.init(&group, Ranges(1), Keep).unwrap();
        balanced.fit_batch_size(&mut replica, Some(usize::MAX), Wide::loss).unwrap();
        assert_eq!(balanced.batch_size(), 2);
    });
}

/// Resumes the test's run for one more step, with so many MiB to spare on rank 1. It gives the batch size.
fn step_within(mebibytes: usize) -> Result<usize, DdpError> {
    let (group, device) = join();
    let mut replica = DdpConfig::new().init(&group, Wide::new(4096, &device), fused()).unwrap();
    let mut loader = loader(&group, 1, 200);
    let limit = (group.rank() == 1).then(|| peak_bytes(&device).unwrap() + (mebibytes << 20));
    loader.fit_batch_size(&mut replica, limit, Wide::loss)?;
    let done =
        std::fs::read_to_string(scratch().join("run/metrics.jsonl")).unwrap_or_default().lines().count();
    group.barrier().unwrap();
    train(
        &mut replica,
        &loader,
        RunConfig::new(scratch().join("run")).with_resume(true).with_max_steps(done as u64 + 1),
    );
    let peak = peak_bytes(&device).unwrap();
    assert!(limit.is_none_or(|limit| peak <= limit), "{peak} is past {limit:?}");
    Ok(loader.batch_size())
}

#[test]
fn the_tightest_rank_sets_the_size_and_a_resume_keeps_it_while_it_fits() {
    if !cfg!(target_os = "linux") || std::env::var("BURN_DDP_TEST_DEVICE").is_ok() {
        return say_skipped("it reads the peak resident size");
    }
    let file = scratch().join("size");
    let first_size = || std::fs::read_to_string(&file).unwrap().parse::<usize>().unwrap();
    ranks(2, || {
        let size = step_within(100).unwrap();
        assert!((10..100).contains(&size), "{size}");
        std::fs::write(&file, size.to_string()).unwrap();
    });
    let roomier = outputs(2, || assert_eq!(step_within(300).unwrap(), first_size()));
    let tighter = outputs(2, || assert!(step_within(50).unwrap() < first_size()));
    ranks(2, || {
        let (group, device) = join();
        let mut replica = DdpConfig::new().init(&group, Wide::new(1 << 17, &device), fused()).unwrap();
        let mut refusal = |limit: usize| {
            let limit = (group.rank() == 1).then_some(limit);
            loader(&group, 1, 200).fit_batch_size(&mut replica, limit, Wide::loss).unwrap_err()
        };
        let for_state = refusal(0);
        assert_mentions(&for_state, &["optimizer's state", "rank 1", "Sharding::Parameters"]);
        assert!(!for_state.to_string().contains("Bf16"));
        let for_sample = refusal(peak_bytes(&device).unwrap() + (4 << 20));
        assert_mentions(for_sample, &["one sample", "rank 1", "Sharding::Parameters", "Bf16"]);
    });
    let Some((roomier, tighter)) = roomier.zip(tighter) else { return };
    assert!(!roomier.contains("no longer fits"));
    assert_eq!(tighter.matches("no longer fits").count(), 1, "{tighter}");
}
