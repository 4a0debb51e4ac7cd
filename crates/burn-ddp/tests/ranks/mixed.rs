//! A job of a rank on the CPU and one on wgpu. They need an adapter, such as Mesa's software Vulkan.

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor};
use burn_ddp::layers::Kernels;
use burn_ddp::{Sharding, SyncBatchNorm};
use burn_ddp_testkit::{assert_mentions, ranks_with};

use crate::common::*;

fn on_two_kinds(body: impl FnOnce()) {
    ranks_with(2, &[("BURN_DDP_TEST_DEVICE", "mixed"), ("BURN_DDP_LAYERS", "burn")], body);
}

/// It has no matrix product, because Burn takes minutes to tune those on a software adapter.
type Scales = Vec<Param<Tensor<2>>>;

fn scales(device: &Device) -> Scales {
    (0..2).map(|seed| Param::from_tensor(wave([7, 9], seed, device))).collect()
}

fn loss(model: &Scales, step: usize, rank: usize) -> Tensor<1> {
    let x = wave([7, 9], 10 * step + rank, &model[0].device());
    model.iter().fold(x, |x, scale| (x * scale.val() + 0.5).tanh()).square().mean()
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn weights_have_the_same_bits_on_both_devices_at_every_stage() {
    const STEPS: usize = 3;
    on_two_kinds(|| {
        let (group, device) = join();
        assert_eq!(burn_ddp_kernels::is_wgpu(&device), group.rank() == 1);
        let mut plain = scales(&Device::flex().autodiff());
        let mut optimizer = adamw();
        for step in 0..STEPS {
            let mean = (loss(&plain, step, 0) + loss(&plain, step, 1)) / 2.0;
            let gradients = GradientsParams::from_grads(mean.backward(), &plain);
            plain = optimizer.step(LR, plain, gradients);
        }

        let fused_runs = STAGES.map(|sharding| (sharding, fused()));
        for (sharding, optimizer) in fused_runs.into_iter().chain([(Sharding::None, adamw().into())]) {
            let mut replica = config(sharding).init(&group, scales(&device), optimizer).unwrap();
            for step in 0..STEPS {
                replica.step_deferred(LR, loss(replica.model(), step, group.rank())).unwrap();
            }
            assert_close(&agreed(&mut replica), &values(&plain), 1e-5);
        }

        let error = config(Sharding::None).init_reducer(&group, scales(&device)).unwrap_err();
        assert_mentions(error, &["devices differ", "DdpConfig::init"]);
    });
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn power_sgd_keeps_the_weights_equal_without_sending_them() {
    on_two_kinds(|| {
        let (group, device) = join();
        let config = config(Sharding::None).with_power_sgd(1);
        let mut replica = config.init(&group, scales(&device), fused()).unwrap();
        let before = group.counters().bytes;
        for step in 0..3 {
            replica.step(LR, loss(replica.model(), step, group.rank())).unwrap();
        }
        // Each step sends two factors, of 7 and 9 floats, for each of two matrices.
        assert!(group.counters().bytes - before <= 3 * 2 * (7 + 9) * 4);
        assert_ne!(agreed(&mut replica), values(&scales(&device)));

        let error = config.init(&group, scales(&device), adamw()).unwrap_err();
        assert_mentions(error, &["unlike devices", "use a fused optimizer"]);
    });
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn batch_norm_joins_the_rows_of_both_devices() {
    on_two_kinds(|| {
        let (group, device) = join();
        let flex = Device::flex().autodiff();
        let rows = |rank: usize, device: &Device| wave([2 + rank, 3, 2], rank, device) + rank as f32;
        let norm = |device: &Device| -> BatchNorm { settled(BatchNormConfig::new(3).init(device)) };
        let plain = norm(&flex);
        let loss = plain.forward(Tensor::cat(vec![rows(0, &flex), rows(1, &flex)], 0)).tanh().mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &plain);
        let expected = values(&sgd().step(0.5, plain, gradients));

        // The trial may leave the GPU with Burn's operations, beside the CPU's fused kernels.
        for on_wgpu in [Kernels::Burn, Kernels::Fused] {
            let model = SyncBatchNorm::new(norm(&device), &group);
            let mut replica = config(Sharding::None).init(&group, model, sgd()).unwrap();
            let kernels = [Kernels::Fused, on_wgpu][group.rank()];
            let y = kernels.scope(|| replica.model().forward(rows(group.rank(), &device)));
            replica.step(0.5, (y.tanh().mean(), 2 + group.rank())).unwrap();
            assert_close(&agreed(&mut replica), &expected, 1e-5);
        }
    });
}
