//! Models and graphs that outlive the weights they were made of.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::{ModuleMapper, Param};
use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_ddp::{DdpConfig, Sharding};
use burn_ddp_testkit::{Signal, assert_mentions, ranks, ranks_ending, scratch, signal_self};

use crate::common::*;

fn panic_of<T>(run: impl FnOnce() -> T) -> String {
    *catch_unwind(AssertUnwindSafe(run)).err().expect("it should panic").downcast().unwrap()
}

#[test]
fn a_backward_pass_through_weights_that_have_since_changed_is_right_or_an_error() {
    for world_size in [1, 2] {
        ranks(world_size, || {
            let (group, device) = join();
            let layer = |from, to| settled(LinearConfig::new(from, to).init(&device));
            let loss = |head: &Linear, code| head.forward::<2>(code).square().mean();
            let plain = layer(3, 4);
            let x = wave([2, 3], 1, &device);
            let gradients =
                GradientsParams::from_grads(loss(&layer(4, 2), plain.forward(x.clone())).backward(), &plain);
            let expected = values(&SgdConfig::new().init().step(0.5, plain, gradients));
            for (sharding, keep) in
                STAGES.map(|stage| (stage, false)).into_iter().chain([(Sharding::Parameters, true)])
            {
                let config = config(sharding).with_keep_gathered(keep);
                let [mut encoder, mut head] = [layer(3, 4), layer(4, 2)]
                    .map(|model| config.init(&group, model, SgdConfig::new().init()).unwrap());
                let code = encoder.model().forward(x.clone());
                let [for_head, for_encoder] =
                    [code.clone().detach(), code].map(|code| loss(head.model(), code));
                head.step(0.5, for_head).unwrap();
                let outcome = encoder.step(0.5, for_encoder);
                if sharding == Sharding::Parameters && !keep {
                    assert_mentions(outcome.unwrap_err(), &["`weight`", "changed since"]);
                    assert_eq!(agreed(&mut encoder), values(&layer(3, 4)));
                } else {
                    assert_close(&agreed(&mut encoder), &expected, 1e-6);
                }
            }
        });
    }
}

#[test]
fn a_kept_copy_of_a_sharded_model_says_that_it_is_sharded() {
    struct Halve;
    impl ModuleMapper for Halve {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|value| value * 0.5)
        }
    }
    ranks(2, || {
        let (group, device) = join();
        let mut replica = config(Sharding::Parameters).init(&group, Net::new(&device), sgd()).unwrap();
        let average = replica.model().valid();
        let target = replica.model().clone();
        assert_eq!(average.stem.weight.val().into_data(), Net::new(&device).stem.weight.to_data());
        if group.device() == Device::flex() {
            assert_mentions(panic_of(|| values(&average)), &["`stem.weight`", "sharded", "whole_model"]);
            assert_mentions(panic_of(|| average.clone().map(&mut Halve)), &["sharded"]);
        }
        train(&mut replica, &plain_schedule(0..1, 2));
        for copy in [average, target] {
            assert_mentions(panic_of(|| copy.loss(batch(1))), &["sharded", "whole_model"]);
        }
        train(&mut replica, &plain_schedule(1..2, 2));
        assert_close(
            &agreed(&mut replica),
            &reference(Net::new(&device), sgd(), &plain_schedule(0..2, 2)),
            1e-6,
        );
    });
}

/// A joining rank is asked for its rate between the averaging and the update.
#[test]
fn after_a_peer_dies_in_mid_step_the_model_saves_real_weights_or_not_at_all() {
    for sharding in STAGES {
        let ended = ranks_ending(2, || {
            let (group, device) = join();
            let mut replica =
                DdpConfig::new().with_sharding(sharding).init(&group, Net::new(&device), sgd()).unwrap();
            if group.rank() == 1 {
                let die = || {
                    std::thread::sleep(std::time::Duration::from_millis(300));
                    signal_self(Signal::KILL);
                    LR
                };
                replica.join(die).unwrap();
            }
            let stepped = replica.step(LR, replica.model().loss(batch(0)));
            let file = scratch().join("last.bpk");
            let saved = replica.model().clone().save_file(&file);
            if sharding == Sharding::None {
                let expected = reference(Net::new(&device), sgd(), &vec![vec![vec![batch(0)]]]);
                assert_close(&values(&Net::new(&device).load_file(file)), &expected, 1e-6);
            } else {
                assert_mentions(stepped.unwrap_err(), &["rank 1 died"]);
                assert_mentions(saved.unwrap_err(), &["resume from a checkpoint"]);
                assert_mentions(
                    replica.step(LR, replica.model().loss(batch(1))).unwrap_err(),
                    &["rank 1 died"],
                );
            }
        });
        ended.into_iter().for_each(|mut ended| drop(ended.swap_remove(0).succeeded()));
    }
}
