//! Gradients that come when they were not expected, or that cannot come at all.

use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, ranks_ending};

use crate::common::*;

#[test]
fn a_deferred_step_that_is_the_first_to_use_a_weight_twice_gives_what_a_plain_one_does() {
    ranks(2, || {
        let (group, device) = join();
        let mut schedule = plain_schedule(0..5, 2);
        schedule[2][1][0].repeats = 2;
        schedule[3][0][0].repeats = 3;
        for sharding in [Sharding::None, Sharding::Optimizer] {
            let mut replica = config(sharding).init(&group, Net::new(&device), fused()).unwrap();
            assert!(train_deferred(&mut replica, &schedule).iter().all(|report| !report.skipped));
            assert_close(&agreed(&mut replica), &reference(Net::new(&device), adamw(), &schedule), 1e-5);
        }
    });
}

#[test]
fn a_loss_through_a_plain_collective_is_an_error_and_logging_one_is_not() {
    for world_size in [1, 2] {
        ranks(world_size, || {
            let (group, device) = join();
            let mut replica = config(Sharding::None).init(&group, Net::new(&device), sgd()).unwrap();
            let gather = |tensor: Tensor<1>| group.all_gather(tensor).wait().unwrap();
            let own = replica.model().loss(batch(group.rank()));
            let refused = replica.step(LR, own.clone() * gather(own).sum());
            assert_mentions(refused.unwrap_err(), &["differentiable"]);
            assert_eq!(agreed(&mut replica), values(&Net::new(&device)));

            let own = replica.model().loss(batch(0));
            assert_eq!(gather(own.clone()).max().into_scalar::<f32>(), own.clone().into_scalar::<f32>());
            let constant = gather(own.clone().detach()).sum() + gather(own.clone()).detach().sum();
            replica.step(LR, own * constant).unwrap();
        });
    }
}

#[test]
fn a_recomputed_block_that_uses_a_tracked_tensor_on_the_side_ends_its_rank() {
    let ended = ranks_ending(1, || {
        let device = Device::flex().autodiff();
        let layer = LinearConfig::new(2, 2).init(&device);
        let x = layer.forward(wave([2, 2], 0, &device));
        let outside = x.clone();
        let forward = move |layer: &Linear, [x]: [Tensor<2>; 1]| {
            drop(outside.clone().sum());
            layer.forward(x)
        };
        recompute(&layer, [x], forward).sum().backward();
    });
    for rank in ended.into_iter().flatten() {
        assert_mentions(rank.failed(), &["late_gradients.rs", "tracked tensor from outside"]);
    }
}

/// The cell's gradient comes first, and 16 MiB of others follow.
#[test]
#[cfg(target_os = "linux")]
fn a_cell_that_once_ran_twice_costs_later_steps_at_most_two_buckets() {
    const BUCKET: usize = 1 << 20;
    // glibc then returns each freed tensor at once. Otherwise the heap's holes move the peak by several buckets.
    let only_live_memory = [("MALLOC_MMAP_THRESHOLD_", "65536")];
    for sharding in [Sharding::Gradients, Sharding::Parameters] {
        burn_ddp_testkit::ranks_with(2, &only_live_memory, || {
            let group = GroupConfig::new().init().unwrap();
            let config = DdpConfig::new().with_sharding(sharding).with_bucket_bytes(BUCKET);
            let device = config.device(&group);
            let layers =
                Vec::from_iter((0..17).map(|_| LinearConfig::new(512, 512).with_bias(false).init(&device)));
            let mut replica = config.init(&group, layers, SgdConfig::new().init()).unwrap();
            let mut peak_of_step = |repeats: usize| {
                std::fs::write("/proc/self/clear_refs", "5").unwrap();
                let (cell, body) = replica.model().split_last().unwrap();
                let layers = body.iter().chain(std::iter::repeat_n(cell, repeats));
                let loss =
                    layers.fold(wave([1, 512], 0, &device), |x, layer| layer.forward(x)).square().mean();
                replica.step(0.0, loss).unwrap();
                peak_bytes(&device).unwrap()
            };
            let peaks = [1, 1, 1, 1, 2, 1].map(&mut peak_of_step);
            assert!(peaks[5] <= peaks[2].max(peaks[3]) + 2 * BUCKET, "{sharding:?}: {peaks:?}");
        });
    }
}
