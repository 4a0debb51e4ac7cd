//! bf16 compute over f32 master weights.

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, LinearConfig, RotaryEncodingConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::layers::{self, Kernels};
use burn_ddp::{FusedSgdConfig, Group, Optimizer, Precision, Sharding, SyncBatchNorm};
use burn_ddp_testkit::ranks;

use crate::common::*;

#[test]
fn updates_too_small_for_bf16_still_add_up() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in STAGES {
            for optimizer in
                [Optimizer::from(SgdConfig::new().init()), FusedSgdConfig::new().init().unwrap().into()]
            {
                let model = Param::from_tensor(Tensor::<2>::ones([1, 3], &device));
                let mut replica =
                    config(sharding).with_precision(Precision::Bf16).init(&group, model, optimizer).unwrap();
                for _ in 0..20 {
                    let weight = replica.model().val();
                    assert_eq!((weight.dtype(), replica.dtype()), (DType::BF16, DType::BF16));
                    replica.step(1e-4, weight.sum()).unwrap();
                }
                assert_close(&agreed(&mut replica), &[0.998; 3], 1e-6);
            }
        }
    });
}

#[test]
fn bf16_tracks_the_reference_and_halves_the_gradient_traffic() {
    ranks(2, || {
        let (group, device) = join();
        let schedule: Schedule =
            (0..4).map(|step| vec![vec![batch(step); 1 + step % 2], vec![batch(9)]]).collect();
        let expected = reference(Net::new(&device), sgd(), &schedule);
        for sharding in STAGES {
            let moved = [false, true].map(|half| {
                let config = config(sharding).with_bf16_wire(half).with_precision(if half {
                    Precision::Bf16
                } else {
                    Precision::Full
                });
                let mut replica = config.init(&group, Net::new(&device), sgd()).unwrap();
                let before = group.counters().bytes;
                train(&mut replica, &schedule);
                let moved = group.counters().bytes - before;
                assert_close(&agreed(&mut replica), &expected, 3e-3);
                moved
            });
            assert_eq!(moved[0], 2 * moved[1], "{sharding:?}");
        }
    });
}

/// The running mean after 600 steps on the values 96 and 104, which f32 takes to 99.76.
fn running_mean<M: Module>(
    group: &Group,
    wrap: impl Fn(BatchNorm) -> M,
    forward: impl Fn(&M, Tensor<2>) -> Tensor<2>,
) -> f32 {
    let device = group.device().autodiff();
    let model = wrap(BatchNormConfig::new(1).with_momentum(0.01).init(&device));
    let mut replica =
        config(Sharding::None).with_precision(Precision::Bf16).init(group, model, sgd()).unwrap();
    let x = |device: &Device| Tensor::<2>::from_floats([[96.0], [104.0]], device).cast(DType::BF16);
    for _ in 0..600 {
        replica.step(0.0, forward(replica.model(), x(&device)).mean()).unwrap();
    }
    assert_eq!(replica.evaluate(|model| forward(model, x(&group.device())).dtype()).unwrap(), DType::BF16);
    agreed(&mut replica)[2]
}

#[test]
fn running_statistics_stay_in_f32() {
    ranks(2, || {
        let (group, _) = join();
        for kernels in [Kernels::Fused, Kernels::Burn] {
            let fused = kernels.scope(|| running_mean(&group, |norm| norm, layers::batch_norm));
            let shared = kernels.scope(|| {
                running_mean(&group, |norm| SyncBatchNorm::new(norm, &group), SyncBatchNorm::forward)
            });
            assert_close(&[fused, shared], &[99.76; 2], 0.01);
        }
    });
}

#[test]
fn rotary_positions_work_in_bf16_by_our_layer_or_by_a_cast_around_burns() {
    ranks(2, || {
        let (group, device) = join();
        let model = || {
            (settled(LinearConfig::new(8, 8).init(&device)), RotaryEncodingConfig::new(300, 8).init(&device))
        };
        let x = wave([1, 2, 300, 8], 1, &device);
        let (linear, rotary) = model();
        let floats = |y: Tensor<4>| y.into_data().iter().collect::<Vec<f32>>();
        let expected = floats(rotary.forward(linear.forward(x.clone())));
        for sharding in STAGES {
            let mut replica =
                config(sharding).with_precision(Precision::Bf16).init(&group, model(), sgd()).unwrap();
            let (linear, rotary) = replica.model();
            let hidden = linear.forward(x.clone().cast(DType::BF16));
            let ours = layers::rotary(rotary, hidden.clone(), 0);
            let burns = rotary.forward(hidden.cast(DType::F32)).cast(DType::BF16);
            [&ours, &burns].into_iter().for_each(|y| assert_close(&floats(y.clone()), &expected, 0.02));
            replica.step(LR, (ours + burns).square().mean()).unwrap();
        }
    });
}
