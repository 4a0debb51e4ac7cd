//! Sums that do not depend on their order.

use burn::module::Param;
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, ranks_on};

use crate::common::*;
use crate::dealt::{Data, Outcome, Training};

/// Each has a name, and is run at every stage.
fn variants(sharding: Sharding) -> Vec<(&'static str, Training)> {
    let plain = Training::new(sharding);
    vec![
        ("weights", Training { data: Data::Weighted, optimizer: || adamw().into(), ..plain.clone() }),
        ("budget", Training { data: Data::Budgeted, optimizer: || sgd().into(), ..plain.clone() }),
        ("stream", Training { data: Data::Stream, steps: 9, ..plain.clone() }),
        ("bf16", Training { config: plain.config.clone().with_precision(Precision::Bf16), ..plain.clone() }),
        ("plain", plain),
    ]
}

fn store_those_of_one_rank() {
    ranks(1, || {
        let (group, _) = join();
        variants(Sharding::None).iter().for_each(|(name, training)| training.outcome(&group).store(name));
    });
}

#[test]
fn any_number_of_ranks_ends_on_the_same_bits_at_every_stage() {
    store_those_of_one_rank();
    for world_size in [2, 5] {
        ranks(world_size, || {
            let (group, _) = join();
            for sharding in STAGES {
                for (name, training) in variants(sharding) {
                    assert_eq!(training.outcome(&group), Outcome::stored(name), "{name} under {sharding:?}");
                }
            }
        });
    }
}

fn assert_same_bits_in_hybrid_jobs() {
    let (group, _) = join();
    for sharding in STAGES {
        let plain = Training::new(sharding);
        let config = if sharding == Sharding::None { plain.config } else { plain.config.with_shard_size(2) };
        let hybrid = Training { config: config.with_bucket_bytes(90), ..plain };
        assert_eq!(hybrid.outcome(&group), Outcome::stored("plain"), "{sharding:?}");
    }
}

#[test]
fn other_shard_sizes_and_buckets_give_the_same_bits() {
    store_those_of_one_rank();
    ranks(4, assert_same_bits_in_hybrid_jobs);
}

#[test]
#[ignore = "needs MPICH and network namespaces"]
fn ranks_on_three_machines_give_the_same_bits() {
    store_those_of_one_rank();
    ranks_on(&[0, 1, 1, 2], assert_same_bits_in_hybrid_jobs);
}

#[test]
fn a_run_that_resumes_on_other_ranks_within_an_epoch_gives_the_same_bits() {
    store_those_of_one_rank();
    for (world_size, sharding, steps) in [
        (3, Sharding::Parameters, 1),
        (1, Sharding::None, 2),
        (4, Sharding::Gradients, 5),
        (2, Sharding::None, 99),
    ] {
        ranks(world_size, || {
            let (group, _) = join();
            for ((name, training), folder) in variants(sharding).into_iter().zip(["a", "b", "c", "d", "e"]) {
                let part = Training { steps: training.steps.min(steps), folder: Some(folder), ..training };
                let outcome = part.outcome(&group);
                assert!(steps < training.steps || outcome == Outcome::stored(name), "{name}");
            }
        });
    }
}

#[test]
fn a_sum_that_could_wrap_is_an_error_whatever_the_policy_and_changes_nothing() {
    ranks(2, || {
        let (group, device) = join();
        for policy in [NonFinite::Stop, NonFinite::Skip, NonFinite::Ignore] {
            let config = DdpConfig::new().with_exact_sums(true).with_non_finite(policy);
            let weight = Param::from_tensor(Tensor::<1>::zeros([3], &device));
            let mut replica = config.init(&group, weight, burn::optim::SgdConfig::new().init()).unwrap();
            let mut step = |gradient: f32| {
                let loss = (replica.model().val() * gradient).sum();
                replica.step(1.0, (loss, 100))
            };
            // Each rank's own term fits.
            let error = step(7e5).unwrap_err();
            assert!(matches!(error, DdpError::OutOfRange { step: 1, .. }), "{error}");
            assert_mentions(error, &["1.4e8", "lower the learning rate"]);
            match (policy, step([f32::NAN, 1.0][group.rank()])) {
                (NonFinite::Stop, Err(DdpError::NonFinite { rank: 0, .. })) => {}
                (NonFinite::Skip, Ok(report)) if report.skipped => {}
                (NonFinite::Ignore, Err(DdpError::OutOfRange { .. })) => {}
                other => panic!("{other:?}"),
            }
            step(-4e5).unwrap();
            assert_eq!(agreed(&mut replica), [4e5; 3]);
        }
    });
}

#[test]
fn exact_sums_equal_the_joined_batch_and_refuse_a_lossy_wire() {
    ranks(2, || {
        let (group, device) = join();
        let other = Batch { size: 7, head: 1, repeats: 3, ..batch(3) };
        let schedule = vec![vec![vec![batch(1), other], vec![batch(2)]], vec![vec![], vec![other]]];
        let expected = reference(Net::new(&Device::flex().autodiff()), adamw(), &schedule);
        for sharding in [Sharding::None, Sharding::Gradients] {
            let config = config(sharding).with_exact_sums(true).with_max_grad_norm(1e3);
            let mut replica = config.init(&group, Net::new(&device), fused()).unwrap();
            let reports = train_deferred(&mut replica, &schedule);
            assert_eq!(reports[1].mode, StepMode::Waiting(WaitReason::ExactSums));
            assert_close(&agreed(&mut replica), &expected, 1e-5);
        }
        let exact = DdpConfig::new().with_exact_sums(true);
        let gradients =
            |config: &DdpConfig| config.estimate_memory(&Net::new(&device), 2, 2).unwrap().gradients;
        assert_eq!(gradients(&exact), 2 * gradients(&DdpConfig::new()));
        for lossy in [exact.clone().with_bf16_wire(true), exact.with_power_sgd(2)] {
            assert_mentions(lossy.init(&group, Net::new(&device), sgd()).unwrap_err(), &["exact_sums"]);
        }
    });
}
