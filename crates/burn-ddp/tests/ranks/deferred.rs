//! Steps that report late do what plain ones do.

use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_ddp::{
    CheckpointConfig, DdpError, NonFinite, Precision, Replica, Sharding, StepMode, StepReport, WaitReason,
};
use burn_ddp_kernels::costs;
use burn_ddp_testkit::{Signal, assert_mentions, ranks, ranks_ending, scratch, signal_self};

use crate::common::*;

/// Counts, paths and the number of micro-batches differ by rank and by step, and one step has no samples.
fn uneven_schedule() -> Schedule {
    let of = |seed, size, head| Batch { size, head, ..batch(seed) };
    vec![
        vec![vec![of(1, 4, 0)], vec![of(2, 3, 0)], vec![of(3, 4, 0)]],
        vec![vec![of(4, 1, 0), of(5, 7, 1)], vec![of(6, 3, 0)], vec![]],
        vec![vec![of(7, 5, 0)], vec![of(8, 2, 0), of(9, 0, 0)], vec![of(10, 6, 0)]],
        vec![vec![], vec![], vec![]],
        vec![vec![], vec![of(11, 2, 1)], vec![of(12, 3, 0), of(13, 3, 1)]],
    ]
}

#[test]
fn weights_and_reports_equal_a_plain_steps_at_every_stage_and_with_any_optimizer() {
    ranks(3, || {
        let (group, device) = join();
        for (sharding, is_fused) in STAGES.into_iter().flat_map(|stage| [(stage, true), (stage, false)]) {
            let optimizer = || if is_fused { fused() } else { adamw().into() };
            let config = config(sharding).with_max_grad_norm(0.3).with_noise_scale(true);
            let [(plain, expected), (deferred, weights)] = [train, train_deferred].map(|train| {
                let mut replica = config.init(&group, Net::new(&device), optimizer()).unwrap();
                (train(&mut replica, &uneven_schedule()), agreed(&mut replica))
            });
            assert_close(&weights, &expected, 1e-5);
            let exact =
                |report: &StepReport| (report.step, report.skipped, report.samples, report.noise.is_some());
            assert!(deferred.iter().map(exact).eq(plain.iter().map(exact)), "{deferred:?}");
            assert_eq!(deferred[1].samples, Some(11));
            assert!(plain.iter().all(|report| report.mode == StepMode::Waiting(WaitReason::NotAsked)));
            let modes = if is_fused {
                [StepMode::Waiting(WaitReason::FirstStep), StepMode::Deferred, StepMode::Deferred]
            } else {
                [StepMode::Waiting(WaitReason::BurnOptimizer); 3]
            };
            assert_eq!([0, 1, 4].map(|step| deferred[step].mode), modes, "{sharding:?}");
            let norms = |reports: &[StepReport]| -> Vec<f32> {
                let each = reports.iter().flat_map(|report| report.grad_norm.zip(report.noise));
                each.flat_map(|(norm, noise)| [norm as f32, noise.local_norm_sq as f32]).collect()
            };
            assert_close(&norms(&deferred), &norms(&plain), 1e-5);
            assert!(deferred[1].grad_norm.unwrap() > 0.3 && deferred[3].loss.is_none());
        }
    });
}

#[test]
fn the_loss_is_the_mean_over_all_ranks_samples() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in [Sharding::None, Sharding::Gradients] {
            let config = config(sharding).with_precision(Precision::Bf16).with_bf16_wire(true);
            let mut replica = config.init(&group, Net::new(&device), fused()).unwrap();
            for _ in 0..2 {
                let loss = |replica: &Replica<Net>, value: f32| replica.model().loss(batch(1)) * 0.0 + value;
                if group.rank() == 0 {
                    replica.accumulate((loss(&replica, 8.0), 1)).unwrap();
                }
                replica.step_deferred(LR, (loss(&replica, [2.0, 4.0][group.rank()]), 2)).unwrap();
                assert_eq!(replica.confirm().unwrap().unwrap().loss, Some(4.0));
                assert_eq!(replica.confirm().unwrap(), None);
            }
        }
    });
}

#[test]
fn a_steady_step_reads_nothing_from_the_device_and_without_sharded_gradients_asks_its_peers_once() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in STAGES {
            let config = config(sharding).with_max_grad_norm(1.0).with_noise_scale(true);
            let mut replica = config.init(&group, normed(&device), fused()).unwrap();
            let mut waits = Vec::new();
            for seed in 0..3 {
                costs::take();
                replica.step_deferred(LR, (normed_loss(&replica, seed, 1.0), 4)).unwrap();
                let [reads, .., round_trips] = costs::take();
                waits.push((reads, round_trips));
                replica.confirm().unwrap();
            }
            // The hosts must hear whether any of them has a gradient that came after its bucket had left.
            let has_one_round = matches!(sharding, Sharding::None | Sharding::Optimizer);
            assert!(!has_one_round || waits[1..] == [(0, 1); 2], "{sharding:?}: {waits:?}");
            assert!(
                waits[0].0 > 0 && waits[1..].iter().all(|(reads, _)| *reads == 0),
                "{sharding:?}: {waits:?}"
            );
        }
    });
}

type Normed = (Linear, BatchNorm);

fn normed(device: &Device) -> Normed {
    settled((LinearConfig::new(2, 2).init(device), BatchNormConfig::new(3).init(device)))
}

fn normed_loss(replica: &Replica<Normed>, seed: usize, factor: f32) -> Tensor<1> {
    let (linear, norm) = replica.model();
    let group = replica.group();
    let x = wave([4, 3, 2], 10 * seed + group.rank(), &group.device().autodiff()) * factor;
    norm.forward(linear.forward(x)).tanh().mean()
}

#[test]
fn one_ranks_nan_is_named_a_step_later_and_corrupts_neither_weights_nor_statistics() {
    ranks(2, || {
        let (group, device) = join();
        for policy in [NonFinite::Stop, NonFinite::Skip] {
            let run = |is_disturbed: bool| {
                let config = config(Sharding::Optimizer).with_non_finite(policy);
                let mut replica = config.init(&group, normed(&device), fused()).unwrap();
                let mut step = |seed, factor| replica.step_deferred(LR, normed_loss(&replica, seed, factor));
                step(0, 1.0).and_then(|_| step(1, 1.0)).unwrap();
                if is_disturbed {
                    step(2, [1.0, f32::NAN][group.rank()]).unwrap();
                }
                match (step(3, 1.0), policy) {
                    (Err(DdpError::NonFinite { rank: 1, step: 3, .. }), NonFinite::Stop) => {
                        _ = step(3, 1.0).unwrap()
                    }
                    (Ok(taken), _) => assert_eq!(taken.previous.unwrap().skipped, is_disturbed),
                    other => panic!("{other:?}"),
                }
                agreed(&mut replica)
            };
            assert_eq!(run(true), run(false));
        }
    });
}

#[test]
fn a_mistake_is_named_before_the_update_and_training_goes_on() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in STAGES {
            let mut replica = config(sharding).init(&group, Net::new(&device), fused()).unwrap();
            train_deferred(&mut replica, &plain_schedule(0..2, 2));
            let mistaken = replica.step_deferred([0.1, 0.2][group.rank()], replica.model().loss(batch(1)));
            assert_mentions(mistaken.unwrap_err(), &["learning rate is 0.2 on rank 1"]);
            train_deferred(&mut replica, &plain_schedule(2..4, 2));
            let expected = reference(Net::new(&device), adamw(), &plain_schedule(0..4, 2));
            assert_close(&agreed(&mut replica), &expected, 1e-5);
        }

        let mut replica = config(Sharding::None).init(&group, Net::new(&device), fused()).unwrap();
        train_deferred(&mut replica, &plain_schedule(0..1, 2));
        let loss = replica.model().loss(batch(1));
        let error = match group.rank() {
            0 => replica.step(LR, loss).unwrap_err(),
            _ => replica.step_deferred(LR, loss).and_then(|_| replica.confirm()).unwrap_err(),
        };
        assert_mentions(error, &["rank 1 calls `step_deferred`"]);
    });
}

#[test]
fn a_dead_rank_is_named_and_the_last_steps_error_is_said_unasked() {
    let start = || {
        let (group, device) = join();
        let mut replica = config(Sharding::None).init(&group, Net::new(&device), fused()).unwrap();
        train_deferred(&mut replica, &plain_schedule(0..2, 2));
        replica
    };
    let ended = ranks_ending(2, || {
        let mut replica = start();
        replica.group().barrier().unwrap();
        if replica.group().rank() == 1 {
            std::thread::sleep(std::time::Duration::from_millis(200));
            signal_self(Signal::KILL);
        }
        let error = (0..2).find_map(|_| replica.step_deferred(LR, replica.model().loss(batch(1))).err());
        assert_mentions(error.unwrap(), &["rank 1"]);
    });
    ended.into_iter().for_each(|mut ended| drop(ended.remove(0).succeeded()));

    let said = outputs(2, || {
        let mut replica = start();
        replica.step_deferred(LR, replica.model().loss(batch(1)) * f32::NAN).unwrap();
    });
    said.iter().for_each(|said| assert_mentions(said, &["not finite at step 3"]));
}

#[test]
fn a_run_that_saves_and_resumes_has_the_bits_of_one_that_does_not() {
    ranks(3, || {
        let (group, device) = join();
        let schedule = uneven_schedule();
        let new = || config(Sharding::Optimizer).init(&group, Net::new(&device), fused()).unwrap();
        let [mut undisturbed, mut first, mut resumed] = [new(), new(), new()];
        train_deferred(&mut undisturbed, &schedule);
        let checkpoints = CheckpointConfig::new(scratch()).with_resume(true);
        let mut saver = checkpoints.init(&mut first, &[]).unwrap();
        for ranks in &schedule[..2] {
            let last = last_micro_batch(&mut first, ranks);
            first.step_deferred(LR, last).unwrap();
        }
        saver.save(&mut first).and_then(|()| saver.wait()).unwrap();
        assert_eq!(first.confirm().unwrap().unwrap().step, 2);
        checkpoints.init(&mut resumed, &[]).unwrap();
        train_deferred(&mut resumed, &schedule[2..].to_vec());
        assert_eq!(agreed(&mut resumed), agreed(&mut undisturbed));
    });
}

#[test]
fn a_request_or_a_signal_stops_all_a_step_later_even_a_rank_that_is_joining() {
    ranks(3, || {
        let (group, device) = join();
        for is_signal in [false, true] {
            let mut replica = config(Sharding::None).init(&group, Net::new(&device), fused()).unwrap();
            let mut schedule = plain_schedule(0..5, 3);
            schedule[2..].iter_mut().for_each(|ranks| ranks[0].clear());
            for step in 0..if group.rank() == 0 { 2 } else { 10 } {
                match (group.rank(), step, is_signal) {
                    (2, 3, false) => replica.request_stop(),
                    (2, 3, true) => signal_self(Signal::TERM),
                    _ => {}
                }
                let loss = replica.model().loss(batch(10 * step + group.rank()));
                if replica.step_deferred(LR, loss).unwrap().stop {
                    break;
                }
            }
            let last = replica.join(|| 99.0).unwrap().unwrap();
            assert!(last.stop && last.step == 5 && last.loss.is_some());
            assert_close(&agreed(&mut replica), &reference(Net::new(&device), adamw(), &schedule), 1e-5);
            assert_eq!(matches!(replica.step_deferred(LR, None), Err(DdpError::Interrupted)), is_signal);
        }
    });
}
