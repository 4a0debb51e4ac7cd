//! bf16 compute over f32 master weights.

use burn::module::Param;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{FusedSgdConfig, Optimizer, Precision};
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
