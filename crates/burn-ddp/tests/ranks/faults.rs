//! Every fault in training ends in an error that names it, or in a clean stop.

use burn::optim::SgdConfig;
use burn::optim::decay::WeightDecayConfig;
use burn_ddp::{CheckpointConfig, DdpError, NonFinite, Sharding};
use burn_ddp_testkit::{Signal, assert_mentions, ranks, ranks_ending, scratch, signal_self};

use crate::common::*;

#[test]
fn one_ranks_nan_is_seen_by_all_and_corrupts_nothing() {
    ranks(3, || {
        let (group, device) = join();
        let schedule = plain_schedule(0..3, 3);
        let expected = reference(Net::new(&device), adamw(), &schedule);
        for (sharding, policy) in
            STAGES.into_iter().flat_map(|stage| [(stage, NonFinite::Stop), (stage, NonFinite::Skip)])
        {
            let mut replica =
                config(sharding).with_non_finite(policy).init(&group, Net::new(&device), adamw()).unwrap();
            for (step, poison) in schedule.iter().zip([f32::NAN, f32::INFINITY, f32::NAN]) {
                let loss = replica.model().loss(Batch { repeats: 2, ..batch(3) })
                    * if group.rank() == 1 { poison } else { 1.0 };
                match (replica.step(LR, loss), policy) {
                    (Err(DdpError::NonFinite { rank: 1, .. }), NonFinite::Stop) => {}
                    (Ok(report), NonFinite::Skip) => assert!(report.skipped),
                    other => panic!("{other:?}"),
                }
                train(&mut replica, &vec![step.clone()]);
            }
            assert_close(&agreed(&mut replica), &expected, 1e-5);
        }
        let mut replica = config(Sharding::None)
            .with_non_finite(NonFinite::Ignore)
            .init(&group, Net::new(&device), sgd())
            .unwrap();
        assert!(!replica.step(LR, replica.model().loss(batch(3)) * f32::NAN).unwrap().skipped);
    });
}

#[test]
fn one_ranks_request_stops_all_at_the_same_step_even_one_that_is_joining() {
    ranks(3, || {
        let (group, device) = join();
        let mut replica = config(Sharding::None).init(&group, Net::new(&device), sgd()).unwrap();
        for step in 0..if group.rank() == 0 { 1 } else { 10 } {
            if (group.rank(), step) == (2, 3) {
                replica.request_stop();
            }
            if replica.step(LR, replica.model().loss(batch(10 * step + group.rank()))).unwrap().stop {
                break;
            }
        }
        assert!(replica.join(|| LR).unwrap().unwrap().stop);
        assert_eq!(group.exchange(&replica.steps()).unwrap(), [4; 3]);
    });
}

#[test]
fn a_signal_to_one_rank_lets_all_save_and_ends_a_loop_that_ignores_it() {
    ranks(2, || {
        let (group, device) = join();
        let mut replica = config(Sharding::Gradients).init(&group, Net::new(&device), sgd()).unwrap();
        let mut checkpoints = CheckpointConfig::new(scratch()).init(&mut replica, &[]).unwrap();
        if group.rank() == 1 {
            signal_self(Signal::TERM);
        }
        assert!(train(&mut replica, &plain_schedule(0..1, 2))[0].stop);
        checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
        assert!(matches!(replica.step(LR, None), Err(DdpError::Interrupted)));
    });
    assert!(scratch().join("step-00000001/manifest.json").exists());
}

#[test]
fn replicas_that_drift_apart_are_caught_with_the_parameter() {
    ranks(3, || {
        let (group, device) = join();
        let decay = SgdConfig::new()
            .with_weight_decay(Some(WeightDecayConfig::new(0.01 * (group.rank() / 2) as f32)));
        let optimizer =
            sgd().with_group(burn::module::ParamGroup::from_path("block.bias"), decay.build(), None);
        let mut replica = config(Sharding::None)
            .with_drift_check_every(3)
            .init(&group, Net::new(&device), optimizer)
            .unwrap();
        train(&mut replica, &plain_schedule(0..2, 3));
        let error = replica.step(LR, replica.model().loss(batch(1))).unwrap_err();
        assert_mentions(error, &["rank 2's `block.bias` differs", "step 3"]);
    });
}

#[test]
fn a_save_on_rank_0_alone_names_both_ranks_calls() {
    ranks(2, || {
        let (group, device) = join();
        let mut replica = config(Sharding::None).init(&group, Net::new(&device), sgd()).unwrap();
        let mut checkpoints = CheckpointConfig::new(scratch()).init(&mut replica, &[]).unwrap();
        let outcome = match group.rank() {
            0 => checkpoints.save(&mut replica),
            _ => replica.step(LR, replica.model().loss(batch(1))).map(drop),
        };
        assert_mentions(outcome.unwrap_err(), &["different collective calls", "checkpoint save", "step"]);
    });
}

#[test]
fn a_rank_that_dies_mid_training_is_named_at_every_stage() {
    for sharding in STAGES {
        let ended = ranks_ending(3, || {
            let (group, device) = join();
            let mut replica = config(sharding).init(&group, Net::new(&device), sgd()).unwrap();
            train(&mut replica, &plain_schedule(0..2, 3));
            group.barrier().unwrap();
            if group.rank() == 1 {
                signal_self(Signal::KILL);
            }
            for _ in 0..2 {
                assert_mentions(
                    replica.step(LR, replica.model().loss(batch(1))).unwrap_err(),
                    &["rank 1 died"],
                );
            }
        });
        for (rank, ended) in ended.into_iter().flatten().enumerate() {
            assert_eq!(ended.status.success(), rank != 1, "{}", ended.output);
        }
    }
}
