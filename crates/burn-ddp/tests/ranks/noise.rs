//! The noise meter, on a problem whose noise scale is known.

use burn::module::Param;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::Sharding;
use burn_ddp_testkit::{assert_mentions, ranks};

use crate::common::*;

/// A sample's loss is `w · x` with `x ~ N(1, 4² I)`. Its gradient is `x`, so the noise scale, the
/// covariance's trace over the mean's squared norm, is 16.
fn measure(sharding: Sharding, group: &burn_ddp::Group, sizes: &[usize]) {
    let device = group.device().autodiff();
    let model = [0, 1].map(|_| Param::from_tensor(Tensor::<2>::zeros([1, 100], &device)));
    let config = config(sharding).with_noise_scale(true).with_seed(1);
    let mut replica = config.init(group, model, SgdConfig::new().init()).unwrap();
    let loss = |model: &[Param<Tensor<2>>; 2], size: usize| {
        let term = |w: &Param<Tensor<2>>| {
            (w.val() * Tensor::random([size, 100], Distribution::Normal(1.0, 4.0), &device)).sum()
        };
        ((term(&model[0]) + term(&model[1])) / size as f32, size)
    };
    let mut step = || {
        sizes.iter().for_each(|size| replica.accumulate(loss(replica.model(), *size)).unwrap());
        replica.step(1e-3, None).unwrap().noise.unwrap()
    };
    let noise = (0..100).map(|_| step()).last().unwrap();
    let scale = noise.noise_scale.unwrap();
    let global = group.sum(sizes.iter().sum::<usize>() as f64).unwrap();
    assert!((scale / 16.0 - 1.0).abs() < 0.1, "{sharding:?}: {scale}");
    assert!((noise.efficiency().unwrap() - 16.0 / (16.0 + global)).abs() < 0.03);
    assert_mentions(replica.step(1e-3, loss(replica.model(), 2).0).unwrap_err(), &["noise meter"]);
}

#[test]
fn the_meter_is_within_10_percent_at_every_stage_with_uneven_batches() {
    ranks(3, || {
        let (group, _) = join();
        STAGES.into_iter().for_each(|sharding| measure(sharding, &group, &[2 + 3 * group.rank()]));
    });
}

#[test]
fn the_meter_works_on_one_rank_through_accumulation() {
    ranks(1, || measure(Sharding::None, &join().0, &[4; 4]));
}
