//! Two replicas from one loss, and ranks that run out of data.

use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::ParamGroup;
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;
use crate::data::Keep;

fn models(device: &Device) -> (Linear, Net) {
    (settled(LinearConfig::new(7, 2).init(device)), Net::new(device))
}

fn loss(head: &Linear, encoder: &Net, seed: usize) -> Tensor<1> {
    let x = encoder.stem.forward(wave([3, 5], seed, &head.weight.device())).tanh();
    head.forward(encoder.block.forward(x)).square().mean()
}

#[test]
fn an_encoder_and_a_head_with_their_own_optimizers_equal_the_reference() {
    // The seeds of each step's micro-batches, by rank.
    let steps: [[&[usize]; 2]; 3] = [[&[1], &[2]], [&[3, 4, 5], &[6]], [&[7, 8], &[]]];
    ranks(2, || {
        let (group, device) = join();
        let (mut plain_head, mut plain_encoder) = models(&device);
        let mut optimizers = [adamw(), sgd()];
        for seeds in steps.map(|ranks| ranks.concat()) {
            let losses = seeds.iter().map(|seed| loss(&plain_head, &plain_encoder, *seed)).collect();
            let mut all = Tensor::cat(losses, 0).mean().backward();
            let of_head = GradientsParams::from_module(&mut all, &plain_head);
            let of_encoder = GradientsParams::from_module(&mut all, &plain_encoder);
            plain_head = optimizers[0].step(0.01, plain_head, of_head);
            plain_encoder = optimizers[1].step(0.3, plain_encoder, of_encoder);
        }
        for (first, second) in STAGES.into_iter().flat_map(|first| STAGES.map(|second| (first, second))) {
            println!("{first:?} {second:?}");
            let (head, encoder) = models(&device);
            let mut head = config(first).init(&group, head, adamw()).unwrap();
            let mut encoder = config(second).init(&group, encoder, sgd()).unwrap();
            for (last, before) in steps.iter().filter_map(|ranks| ranks[group.rank()].split_last()) {
                for seed in before {
                    let loss = loss(head.model(), encoder.model(), *seed);
                    head.with(&mut encoder).accumulate(loss).unwrap();
                }
                let loss = loss(head.model(), encoder.model(), *last);
                head.with(&mut encoder).step([0.01, 0.3], loss).unwrap();
            }
            while head.with(&mut encoder).join_step(|| [0.01, 0.3]).unwrap().is_some() {}
            assert_eq!([head.steps(), encoder.steps()], [3, 3]);
            assert_close(&agreed(&mut head), &values(&plain_head), 1e-5);
            assert_close(&agreed(&mut encoder), &values(&plain_encoder), 1e-5);
        }
    });
}

#[test]
fn one_replicas_bad_gradient_leaves_both_as_they_were() {
    ranks(2, || {
        let (group, device) = join();
        for policy in [NonFinite::Stop, NonFinite::Skip] {
            let config = config(Sharding::Gradients).with_non_finite(policy);
            let (head, encoder) = models(&device);
            let before = [values(&head), values(&encoder)];
            let mut head = config.init(&group, head, sgd()).unwrap();
            let mut encoder = config.init(&group, encoder, sgd()).unwrap();
            let spoiled = loss(head.model(), encoder.model(), 1) + head.model().weight.val().sum() * f32::NAN;
            match head.with(&mut encoder).step([LR, LR], spoiled) {
                Ok(reports) => {
                    assert!(policy == NonFinite::Skip && reports.iter().all(|report| report.skipped))
                }
                Err(error) => {
                    assert!(policy == NonFinite::Stop && matches!(error, DdpError::NonFinite { .. }))
                }
            }
            assert_eq!([agreed(&mut head), agreed(&mut encoder)], before);
            let good = loss(head.model(), encoder.model(), group.rank());
            assert_mentions(
                head.with(&mut encoder).step([LR], good.clone()).unwrap_err(),
                &["2 replicas", "not 1"],
            );
            assert!(!head.with(&mut encoder).step([LR, LR], good).unwrap()[1].skipped);
        }
    });
}

#[test]
fn ranks_that_step_different_replicas_get_an_error() {
    ranks(2, || {
        let (group, device) = join();
        let mut twins =
            [(); 2].map(|()| config(Sharding::None).init(&group, Net::new(&device), sgd()).unwrap());
        let own = &mut twins[group.rank()];
        assert_mentions(
            own.step(LR, own.model().loss(batch(1))).unwrap_err(),
            &["different collective calls", "replica 2"],
        );
    });
}

#[test]
fn a_groups_rate_that_differs_by_rank_is_an_error_at_the_first_step() {
    ranks(2, || {
        let (group, device) = join();
        let rates = |block: f64| {
            ModuleLrScheduler::new(LR).with_group(ParamGroup::from_predicate("block"), block).step()
        };
        for sharding in STAGES {
            let mut replica = config(sharding).init(&group, Net::new(&device), sgd()).unwrap();
            let outcome = replica.step(rates([0.1, 0.2][group.rank()]), replica.model().loss(batch(1)));
            assert_mentions(outcome.unwrap_err(), &["learning rate of `block.weight` is 0.2 on rank 1"]);
            // A joining rank's own rates do not count.
            if group.rank() == 0 {
                replica.step(rates(0.1), replica.model().loss(batch(1))).unwrap();
            }
            replica.join(|| 0.9).unwrap();
            assert_ne!(agreed(&mut replica), values(&Net::new(&device)));
        }
    });
}

#[test]
fn a_rank_that_is_out_of_data_still_saves_and_averages_metrics() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in STAGES {
            // Five samples give rank 0 three steps in an epoch, and rank 1 two.
            let run = |folder: &str, until: u64| {
                let mut replica = config(sharding).init(&group, Net::new(&device), adamw()).unwrap();
                let loader = ShardedLoaderConfig::evaluation(1)
                    .init(&group, InMemDataset::new((0..5).collect()), Keep)
                    .unwrap();
                let config =
                    CheckpointConfig::new(scratch().join(format!("{folder}-{sharding:?}"))).with_resume(true);
                let mut checkpoints = config.init(&mut replica, &[("loader", &loader)]).unwrap();
                let mut means = Vec::new();
                while replica.steps() < until {
                    let mut batches = loader.iter();
                    while replica.steps() < until {
                        let sample = batches.next().map(|samples| samples.unwrap()[0]);
                        let report = match sample {
                            Some(sample) => {
                                Some(replica.step(LR, replica.model().loss(batch(sample))).unwrap())
                            }
                            None => replica.join_step(|| LR).unwrap(),
                        };
                        if report.is_none() {
                            break;
                        }
                        means.push(
                            group.mean(sample.unwrap_or(0) as f64, usize::from(sample.is_some())).unwrap(),
                        );
                        checkpoints.save(&mut replica).unwrap();
                    }
                }
                checkpoints.wait().unwrap();
                (means, agreed(&mut replica))
            };
            let (means, weights) = run("whole", 6);
            assert_eq!(means, [0.5, 2.5, 4.0, 0.5, 2.5, 4.0]);
            assert_eq!([run("parts", 2).0, run("parts", 3).0].concat(), means[..3]);
            assert_eq!(run("parts", 6), (means[3..].to_vec(), weights));
        }
    });
}
