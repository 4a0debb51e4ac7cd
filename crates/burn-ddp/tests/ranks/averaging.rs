//! Whatever each rank does, the step is that of one process on the joined batch.

use burn::module::{Param, ParamId};
use burn::nn::{DropoutConfig, LinearConfig, LinearLayout};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{DdpConfig, Sharding};
use burn_ddp_testkit::ranks;

use crate::common::*;

#[test]
fn ranks_may_take_different_branches_and_reuse_a_layer_differently() {
    ranks(3, || {
        let (group, device) = join();
        let pick = |step: usize, rank: usize| Batch {
            head: (step + rank) / 3 % 2,
            repeats: (step * 2 + rank * step) % 4,
            ..batch(9 * step + rank)
        };
        let schedule = (0..5).map(|step| (0..3).map(|rank| vec![pick(step, rank)]).collect()).collect();
        assert_equals_reference(&group, &device, &schedule);
        assert_equals_reference(&group, &device.gradient_checkpointing(), &schedule);
    });
}

#[test]
fn a_head_used_only_in_a_micro_batch_that_did_not_sync_is_still_reduced() {
    ranks(2, || {
        let (group, device) = join();
        let step = vec![vec![Batch { head: 1, repeats: 2, ..batch(1) }, batch(2)], vec![batch(3), batch(4)]];
        assert_equals_reference(&group, &device, &vec![step; 3]);
    });
}

#[test]
fn a_head_no_rank_used_is_not_decayed() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in STAGES {
            let mut replica = config(sharding).init(&group, Net::new(&device), adamw()).unwrap();
            train(&mut replica, &plain_schedule(0..2, 2));
            let before = Net::new(&device);
            let after = replica.whole_model().unwrap();
            assert_eq!(values(&after.heads[1]), values(&before.heads[1]));
            assert_ne!(values(&after.heads[0]), values(&before.heads[0]));
        }
    });
}

#[test]
fn micro_batches_of_1_7_3_and_0_give_the_mean_over_11() {
    ranks(2, || {
        let (group, device) = join();
        let sized = |size| Batch { size, ..batch(size) };
        let steps = vec![
            vec![vec![sized(1), sized(7)], vec![sized(3), sized(0)]],
            vec![vec![sized(0), sized(2), sized(5)], vec![]],
            vec![vec![sized(2)], vec![sized(1), sized(3), sized(0), sized(6)]],
        ];
        assert_equals_reference(&group, &device, &steps);
    });
}

#[test]
fn ranks_with_3_and_2_batches_both_finish_and_a_partial_accumulation_is_flushed() {
    ranks(2, || {
        let (group, device) = join();
        let mut schedule = plain_schedule(0..3, 2);
        schedule[2][1].clear();
        schedule.push(vec![vec![batch(77)], vec![]]);
        for sharding in STAGES {
            let mut replica = config(sharding).init(&group, Net::new(&device), sgd()).unwrap();
            train(&mut replica, &schedule[..3 - group.rank()].to_vec());
            if group.rank() == 0 {
                replica.accumulate(replica.model().micro_batch(batch(77))).unwrap();
            }
            let mut ticks = 0;
            let rate = || {
                ticks += 1;
                LR
            };
            replica.join(rate).unwrap();
            assert_eq!((ticks, replica.steps()), (1 + group.rank(), 4));
            assert_close(&agreed(&mut replica), &reference(Net::new(&device), sgd(), &schedule), 1e-5);
        }
    });
}

#[test]
fn the_bucket_size_and_overlap_change_the_result_by_rounding_at_most() {
    ranks(3, || {
        let (group, device) = join();
        let schedule = plain_schedule(0..3, 3);
        let expected = reference(Net::new(&device), sgd(), &schedule);
        for (bytes, overlap) in [(1, true), (150, true), (150, false), (1 << 30, true)] {
            let config = DdpConfig::new().with_bucket_bytes(bytes).with_overlap(overlap);
            let mut replica = config.init(&group, Net::new(&device), sgd()).unwrap();
            train(&mut replica, &schedule);
            assert_close(&agreed(&mut replica), &expected, 1e-6);
        }
    });
}

#[test]
fn a_reducer_drops_into_a_plain_loop() {
    ranks(2, || {
        let (group, device) = join();
        let schedule: Schedule = (0..3)
            .map(|step| vec![vec![batch(step), batch(step + 5)], vec![batch(9), batch(step + 20)]])
            .collect();
        let (mut net, mut reducer) = config(Sharding::None).init_reducer(&group, Net::new(&device)).unwrap();
        let mut optimizer = sgd();
        for step in &schedule {
            reducer.accumulate(&net, net.loss(step[group.rank()][0])).unwrap();
            let gradients = reducer.backward(&net, net.loss(step[group.rank()][1])).unwrap();
            net = optimizer.step(LR, net, gradients);
        }
        assert_close(&values(&net), &reference(Net::new(&device), sgd(), &schedule), 1e-5);
    });
}

#[test]
fn half_precision_gradients_of_40000_have_a_finite_mean() {
    ranks(2, || {
        let (group, device) = join();
        let model = [DType::F16, DType::F32]
            .map(|dtype| Param::from_tensor(Tensor::<1>::zeros([1], (&device, dtype))));
        let (model, mut reducer) = DdpConfig::new().init_reducer(&group, model).unwrap();
        let loss = || model[0].val().mul_scalar(40_000).cast(DType::F32) + model[1].val();
        reducer.accumulate(&model, loss()).unwrap();
        let gradients = reducer.backward(&model, loss()).unwrap();
        let [half, full] = model.map(|param| gradients.get::<1>(param.id).unwrap());
        assert_eq!(
            (half.dtype(), half.into_scalar::<f32>(), full.into_scalar::<f32>()),
            (DType::F16, 40_000.0, 1.0)
        );
    });
}

#[test]
fn one_seed_gives_equal_weights_and_different_dropout_masks() {
    ranks(2, || {
        let (group, device) = join();
        let run = || {
            device.seed(5);
            let model = LinearConfig::new(3, 3).init(&device);
            let mut replica = DdpConfig::new().init(&group, model, sgd()).unwrap();
            let mut masks = Vec::new();
            for _ in 0..2 {
                let mask = DropoutConfig::new(0.5).init().forward(Tensor::<2>::ones([40, 3], &device));
                masks.push(mask.to_data().iter::<f32>().collect::<Vec<_>>());
                replica.step(LR, replica.model().forward(mask).mean()).unwrap();
            }
            (agreed(&mut replica), masks)
        };
        let first = run();
        assert_ne!(first.1[0], first.1[1]);
        let all = group.exchange(&first.1).unwrap();
        assert_ne!(all[0], all[1]);
        assert_eq!(run(), first);
    });
}

#[derive(Module, Debug)]
struct Mixed {
    column_major: burn::nn::Linear,
    table: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
}

#[test]
fn every_kind_of_tensor_starts_from_rank_0s() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in STAGES {
            device.seed(group.rank() as u64);
            let model = Mixed {
                column_major: LinearConfig::new(2, 3).with_layout(LinearLayout::Col).init(&device),
                table: Param::initialized(
                    ParamId::new(),
                    Tensor::from_data([7 + group.rank() as i32], &device),
                ),
                mask: Param::initialized(ParamId::new(), Tensor::from_data([group.rank() == 0], &device)),
            };
            let mut replica = config(sharding).init(&group, model, SgdConfig::new().init()).unwrap();
            replica.step(LR, replica.model().column_major.forward(wave([4, 2], 1, &device)).mean()).unwrap();
            agreed(&mut replica);
            assert_eq!(replica.model().table.val().into_scalar::<i32>(), 7);
            assert_eq!(replica.model().mask.val().int().into_scalar::<i32>(), 1);
        }
    });
}
