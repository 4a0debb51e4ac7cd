//! Ranks that train on the same batches get an error, and no others do.

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataset::InMemDataset;
use burn::module::Param;
use burn::nn::{Dropout, DropoutConfig, Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks};

use crate::common::*;
use crate::data::Keep;

const CURE: [&str; 3] = ["same batches", "`ShardedLoader`", "with_allow_same_batches"];

#[test]
fn burns_own_loader_is_an_error_that_changes_nothing_at_every_stage_and_in_a_deferred_step() {
    ranks(2, || {
        let (group, device) = join();
        let loader = DataLoaderBuilder::new(Keep).batch_size(1).build(InMemDataset::new(vec![0, 1, 2]));
        let seeds: Vec<usize> = loader.iter().flat_map(Result::unwrap).collect();
        let unmeasured = DdpConfig::new().with_non_finite(NonFinite::Ignore);
        for config in STAGES.map(config).into_iter().chain([unmeasured]) {
            for defers in [false, true] {
                let mut replica = config.init(&group, Net::new(&device), fused()).unwrap();
                replica.step(LR, replica.model().loss(batch(seeds[0]))).unwrap();
                let before = agreed(&mut replica);
                for seed in &seeds[1..] {
                    let loss = replica.model().loss(batch(*seed));
                    let error = if defers {
                        replica.step_deferred(LR, loss).err()
                    } else {
                        replica.step(LR, loss).err()
                    };
                    assert_mentions(error.unwrap(), &CURE);
                }
                assert_eq!((replica.steps(), agreed(&mut replica)), (1, before));
            }
        }
    });
}

#[test]
fn a_reducer_names_two_ranks_with_the_same_batches_among_others() {
    ranks(3, || {
        let (group, device) = join();
        let (net, mut reducer) = DdpConfig::new().init_reducer(&group, Net::new(&device)).unwrap();
        let mut step =
            |step: usize| reducer.backward(&net, net.loss(batch(10 * step + group.rank() % 2))).err();
        assert!(step(0).is_none());
        assert_mentions(step(1).unwrap(), &["ranks 0 and 2 train on the same batches"]);
    });
}

#[test]
fn the_setting_allows_the_same_batches_and_gives_one_ranks_weights() {
    ranks(2, || {
        let (group, device) = join();
        let config = DdpConfig::new().with_allow_same_batches(true);
        let mut replica = config.init(&group, Net::new(&device), sgd()).unwrap();
        train(&mut replica, &(0..3).map(|step| vec![vec![batch(10 * step)]; 2]).collect());
        assert_close(
            &agreed(&mut replica),
            &reference(Net::new(&device), sgd(), &plain_schedule(0..3, 1)),
            1e-5,
        );
    });
}

#[derive(Module, Debug)]
struct Dropping {
    table: Embedding,
    stem: Linear,
    head: Linear,
    queries: Param<Tensor<2>>,
    dropout: Dropout,
}

/// The features of the batch with this seed, in this step.
type Forward = fn(&Dropping, usize, usize, &Device) -> Tensor<2>;

fn tokens(seed: usize, device: &Device) -> Tensor<2, Int> {
    (wave([4, 3], seed, device) * 9.0 + 10.0).int()
}

/// The first error of four steps, in which this rank has the batches of `seed`.
fn first_error(group: &Group, forward: Forward, seed: impl Fn(usize) -> usize) -> Option<DdpError> {
    let device = &group.device().autodiff();
    let model = Dropping {
        table: EmbeddingConfig::new(20, 5).init(device),
        stem: LinearConfig::new(5, 5).init(device),
        head: LinearConfig::new(5, 4).init(device),
        queries: Param::from_tensor(wave([4, 5], 99, device)),
        dropout: DropoutConfig::new(0.5).init(),
    };
    let mut replica = DdpConfig::new().with_seed(1).init(group, model, fused()).unwrap();
    (0..4).find_map(|step| {
        let model = replica.model();
        let logits = layers::linear(&model.head, forward(model, seed(step), step, device));
        // All ranks have these targets, whatever their samples.
        let targets = Tensor::arange(0..4, device).add_scalar(step as i64).remainder_scalar(4);
        replica.step_deferred(LR, layers::cross_entropy(logits, targets)).err()
    })
}

#[test]
fn under_dropout_the_layers_tell_the_same_batches_from_different_ones() {
    let forwards: [Forward; 3] = [
        |net, seed, _, device| net.dropout.forward(layers::linear(&net.stem, wave([4, 5], seed, device))),
        |net, seed, _, device| {
            net.dropout
                .forward(layers::embedding(&net.table, tokens(seed, device)).sum_dim(1).reshape([4, 5]))
        },
        |net, seed, _, device| layers::dropout(&net.dropout, net.stem.forward(wave([4, 5], seed, device))),
    ];
    ranks(2, || {
        let (group, _) = join();
        for forward in forwards {
            assert_mentions(first_error(&group, forward, |step| step).unwrap(), &CURE);
            assert!(first_error(&group, forward, |step| 10 * step + group.rank()).is_none());
            let after_a_common_warm_up = |step| step * (10 + group.rank());
            assert!(first_error(&group, forward, after_a_common_warm_up).is_none());
        }
    });
}

#[test]
fn inputs_that_honest_ranks_have_in_common_are_no_error() {
    let forwards: [Forward; 4] = [
        // Positions, whose number changes from step to step.
        |net, seed, step, device| {
            let positions = Tensor::arange(0..2 + step as i64, device).unsqueeze::<2>().repeat_dim(0, 4);
            let positions = layers::embedding(&net.table, positions).sum_dim(1).reshape([4, 5]);
            layers::dropout(&net.dropout, positions + net.stem.forward(wave([4, 5], seed, device)))
        },
        // Learned queries.
        |net, seed, _, device| layers::linear(&net.stem, net.queries.val()) + wave([4, 5], seed, device),
        // A constant.
        |net, seed, _, device| {
            layers::linear(&net.stem, wave([4, 5], 7, device)) + wave([4, 5], seed, device)
        },
        // Negatives that all ranks share in a step.
        |net, seed, step, device| {
            let [shared, own] =
                [50 + step, seed].map(|seed| layers::linear(&net.stem, wave([4, 5], seed, device)));
            shared * own
        },
    ];
    ranks(2, || {
        let (group, _) = join();
        for forward in forwards {
            assert!(first_error(&group, forward, |step| 10 * step + group.rank()).is_none());
        }
    });
}
