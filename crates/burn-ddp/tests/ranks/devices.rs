//! What matters only on a device with a queue and tuned kernels. They need a `BURN_DDP_TEST_DEVICE`.

use burn::module::{Lora, Module, ModuleMapper, Param};
use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, LambConfig, SgdConfig};
use burn::tensor::Tensor;
use burn_ddp::{
    CheckpointConfig, NonFinite, Precision, Replica, RunConfig, SafetensorsConfig, Sharding, layers,
};
use burn_ddp_kernels::costs;
use burn_ddp_testkit::{ranks, scratch};

use crate::common::*;

/// Each process compiles its kernels anew, so this is one test.
#[test]
#[ignore = "needs a test device"]
fn every_stage_averages_resumes_and_runs_in_bf16() {
    ranks(2, || {
        let (group, device) = join();
        let schedule =
            vec![vec![vec![batch(1), batch(2)], vec![batch(3)]], vec![vec![batch(4)], vec![batch(5)]]];
        let expected = reference(Net::new(&burn::tensor::Device::flex().autodiff()), adamw(), &schedule);
        for (sharding, optimizer) in STAGES.into_iter().zip([|| adamw().into(), fused, fused, fused]) {
            let checkpoints =
                CheckpointConfig::new(scratch().join(format!("{sharding:?}"))).with_resume(true);
            let [mut first, mut resumed] =
                [(); 2].map(|()| config(sharding).init(&group, Net::new(&device), optimizer()).unwrap());
            let mut saver = checkpoints.init(&mut first, &[]).unwrap();
            train(&mut first, &schedule[..1].to_vec());
            saver.save(&mut first).and_then(|()| saver.wait()).unwrap();
            checkpoints.init(&mut resumed, &[]).unwrap();
            assert_eq!(train(&mut resumed, &schedule[1..].to_vec())[0].step, 2);
            assert_close(&agreed(&mut resumed), &expected, 1e-5);
        }
        let half = config(Sharding::Parameters).with_precision(Precision::Bf16).with_bf16_wire(true);
        let replica = half.init(&group, Net::new(&device), sgd());
        if group.exchange(&burn_ddp_kernels::is_wgpu(&device)).unwrap().contains(&true) {
            return burn_ddp_testkit::assert_mentions(
                replica.unwrap_err(),
                &["this wgpu device has no bf16"],
            );
        }
        let mut replica = replica.unwrap();
        train(&mut replica, &schedule);
        let expected = reference(Net::new(&burn::tensor::Device::flex().autodiff()), sgd(), &schedule);
        assert_close(&agreed(&mut replica), &expected, 3e-3);
    });
}

#[test]
#[ignore = "needs a test device"]
fn a_published_layer_is_adapted_recomputed_averaged_and_exported() {
    ranks(2, || {
        let (group, device) = join();
        let files = SafetensorsConfig::new();
        let flex = burn::tensor::Device::flex().autodiff();
        let [published, tuned] = [&group.rank().to_string(), "tuned"].map(|name| scratch().join(name));
        let blank = |device| LinearConfig::new(5, 7).init(device);
        files.save(&settled(blank(&flex)), &published).unwrap();
        let adapted = |device| {
            let mut layer = files.load(&published, blank(device)).unwrap();
            layer = burn_ddp::apply_lora(layer, Lora::new(2, 3.0));
            layer.map(&mut Factors)
        };
        let expected = adapted(&flex);
        let loss = expected.forward(wave([4, 5], 1, &flex)).square().mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &expected);
        let expected = SgdConfig::new().init().step(LR / 2.0, expected, gradients).materialize();

        let config = config(Sharding::Parameters).with_ema_decay(0.5);
        let mut replica = config.init(&group, adapted(&device), SgdConfig::new().init()).unwrap();
        let y = burn_ddp::recompute(replica.model(), [wave([4, 5], 1, &device)], |layer, [x]| {
            layers::linear(layer, x)
        });
        replica.step(LR, y.square().mean()).unwrap();
        replica.ema().unwrap().export_safetensors(&files, &tuned).unwrap();
        assert_close(&values(&files.load(tuned, blank(&flex)).unwrap()), &values(&expected), 1e-5);
    });
}

/// Gives what trains repeatable values, whatever the device's generator draws.
struct Factors;

impl ModuleMapper for Factors {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if param.is_require_grad() {
            param.map(|old| wave(old.dims(), 2, &old.device()).require_grad())
        } else {
            param
        }
    }
}

/// Settings that differ a little by rank stand in for kernels that round differently.
#[test]
#[ignore = "needs a test device"]
fn an_update_that_sums_over_a_tensor_has_one_owner() {
    ranks(2, || {
        let (group, device) = join();
        let lamb = LambConfig::new().with_epsilon([1e-3, 1.1e-3][group.rank()]).init();
        let mut moved = Vec::new();
        for optimizer in [lamb, SgdConfig::new().init()] {
            let model = Param::from_tensor(wave([2, 4], 1, &device));
            let mut replica = config(Sharding::None).init(&group, model, optimizer).unwrap();
            let before = group.counters().collectives;
            replica.step(LR, replica.model().val().square().sum()).unwrap();
            moved.push(group.counters().collectives - before);
            agreed(&mut replica);
        }
        assert_eq!(moved, [2, 1]);
    });
}

/// A simulation: rank 1's rate is off by a little, as the sums in its optimizer could be. Then it is off by a quarter.
#[test]
#[ignore = "needs a test device"]
fn a_reducer_keeps_weights_equal_when_its_ranks_optimizers_round_differently() {
    ranks(2, || {
        let (group, device) = join();
        for (error, is_rounding) in [(1e-4, true), (0.25, false)] {
            let model = settled(LinearConfig::new(4, 3).init(&device));
            // Unlike devices are refused.
            let Ok((mut model, mut reducer)) = config(Sharding::None).init_reducer(&group, model) else {
                return;
            };
            let mut optimizer = SgdConfig::new().init();
            let outcome = (0..4).try_for_each(|step| {
                let loss = layers::linear(&model, wave([2, 4], step + group.rank(), &device)).sum();
                let gradients = reducer.backward(&model, loss)?;
                model = optimizer.step(0.1 * (1.0 + error * group.rank() as f64), model.clone(), gradients);
                Ok(())
            });
            let outcome = outcome.and_then(|()| reducer.broadcast_buffers(&model));
            if is_rounding {
                outcome.unwrap();
                let weights = group.exchange(&values(&model)).unwrap();
                assert_eq!(weights[0], weights[1]);
            } else {
                assert!(
                    matches!(outcome, Err(burn_ddp::DdpError::Drift { rank: 1, step: 2, .. })),
                    "{outcome:?}"
                );
            }
        }
    });
}

#[test]
#[ignore = "needs a test device"]
fn the_device_clips_and_skips_as_the_host_does() {
    ranks(2, || {
        let (group, device) = join();
        let config = config(Sharding::Optimizer).with_max_grad_norm(0.1).with_non_finite(NonFinite::Skip);
        let [plain, deferred] = [train, train_deferred].map(|train| {
            let mut replica = config.init(&group, Net::new(&device), fused()).unwrap();
            train(&mut replica, &plain_schedule(0..2, 2));
            let loss = replica.model().loss(batch(1)) * [1.0, f32::NAN][group.rank()];
            replica.accumulate((loss, 4)).unwrap();
            let reports = train(&mut replica, &plain_schedule(2..4, 2));
            assert!(reports[0].skipped && reports[1].grad_norm.unwrap() > 0.1);
            agreed(&mut replica)
        });
        assert_close(&deferred, &plain, 1e-5);
    });
}

#[test]
#[ignore = "needs NCCL or its double"]
fn a_steady_step_costs_the_host_no_more_than_this() {
    ranks(2, || {
        let (group, device) = join();
        let mut replica = config(Sharding::None).init(&group, Net::new(&device), fused()).unwrap();
        let loss = |replica: &Replica<Net>| {
            let both = [0, 1].map(|head| replica.model().loss(Batch { head, ..batch(group.rank()) }));
            both.into_iter().reduce(Tensor::add).unwrap()
        };
        let mut cost_of = |call: &dyn Fn(&mut Replica<Net>)| {
            let _ = costs::take();
            let before = group.counters().collectives;
            call(&mut replica);
            group.device().sync().unwrap();
            let [reads, flushes, uploads, events, round_trips] = costs::take();
            let collectives = group.counters().collectives - before;
            // An event is made only while none is idle, which the watchdog's timing decides.
            assert!(events <= collectives);
            (collectives, [reads, flushes, uploads, round_trips])
        };
        let plain = |replica: &mut Replica<Net>| _ = replica.step(LR, loss(replica)).unwrap();
        let deferred = |replica: &mut Replica<Net>| _ = replica.step_deferred(LR, loss(replica)).unwrap();
        let confirm = |replica: &mut Replica<Net>| _ = replica.confirm().unwrap().unwrap();
        for _ in 0..2 {
            cost_of(&plain);
            cost_of(&deferred);
        }
        assert_eq!(cost_of(&confirm), (0, [1, 0, 0, 1]));
        let (buckets, costs) = cost_of(&plain);
        assert_eq!(costs, [1, buckets + 1, buckets, 2]);
        assert_eq!(cost_of(&deferred), (buckets + 1, [0, buckets + 3, buckets + 1, 1]));
    });
}

/// A read waits only for the work that was queued before it started.
#[test]
#[ignore = "needs a test device"]
fn a_run_reads_logged_tensors_in_one_copy_a_step_later() {
    ranks(2, || {
        let (group, device) = join();
        let (mut replica, mut run) = crate::run::start(&group, RunConfig::default().with_max_steps(6));
        let mut reads = Vec::new();
        let mut means = Vec::new();
        for step in run.batches(1..) {
            crate::run::step(&mut replica);
            costs::take();
            for name in ["first", "second"].into_iter().filter(|_| step == 3) {
                run.log(name, Tensor::<1>::from_floats([2.0, 4.0], &device) * group.rank() as f32).unwrap();
            }
            let complete = run.end_step(&mut replica).unwrap();
            reads.push(costs::take()[0]);
            means.extend(complete.iter().flat_map(|metrics| metrics.scalars.values().copied()));
        }
        assert_eq!((&reads[1..5], means), (&[0, 0, 1, 0][..], vec![1.5; 2]));
    });
}

#[test]
fn a_visitor_or_a_mapper_that_reads_a_sharded_copy_gets_the_same_error_on_every_device() {
    ranks(2, || {
        let (group, device) = join();
        let weight = burn::module::Param::from_tensor(Tensor::<2>::ones([2, 2], &device));
        let mut replica = config(Sharding::Parameters)
            .init(&group, weight, burn_ddp::FusedSgdConfig::new().init().unwrap())
            .unwrap();
        let copy = replica.model().valid();
        let reads: [&dyn Fn(); 2] =
            [&|| drop(values(&copy)), &|| drop((copy.base() * 2.0).sum().into_data())];
        for read in reads {
            let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(read)).unwrap_err();
            burn_ddp_testkit::assert_mentions(
                panic.downcast_ref::<String>().unwrap(),
                &["has no values here"],
            );
        }
        replica.step(1.0, replica.model().val().sum()).unwrap();
        assert_eq!(agreed(&mut replica), [0.0; 4]);
    });
}
