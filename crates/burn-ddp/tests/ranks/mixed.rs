//! A job of a rank on the CPU and one on wgpu. They need an adapter, such as Mesa's software Vulkan.

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor};
use burn_ddp::{Sharding, SyncBatchNorm};
use burn_ddp_testkit::{assert_mentions, ranks_with};

use crate::common::*;

fn on_two_kinds(body: impl FnOnce()) {
    ranks_with(2, &[("BURN_DDP_TEST_DEVICE", "mixed"), ("BURN_DDP_LAYERS", "burn")], body);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn weights_have_the_same_bits_on_both_devices_at_every_stage() {
    on_two_kinds(|| {
        let (group, device) = join();
        assert_eq!(burn_ddp_kernels::is_wgpu(&device), group.rank() == 1);
        let schedule = plain_schedule(0..3, 2);
        let expected = reference(Net::new(&Device::flex().autodiff()), adamw(), &schedule);
        for sharding in STAGES {
            let config = config(sharding).with_max_grad_norm(1e3);
            let mut replica = config.init(&group, Net::new(&device), fused()).unwrap();
            train_deferred(&mut replica, &schedule);
            assert_close(&agreed(&mut replica), &expected, 1e-5);
        }
        let mut replica = config(Sharding::None).init(&group, Net::new(&device), adamw()).unwrap();
        assert!(train(&mut replica, &schedule)[2].overlapped_buckets > 0);
        assert_close(&agreed(&mut replica), &expected, 1e-5);

        let error = config(Sharding::None).init_reducer(&group, Net::new(&device)).unwrap_err();
        assert_mentions(error, &["devices differ", "DdpConfig::init"]);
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

        let model = SyncBatchNorm::new(norm(&device), &group);
        let mut replica = config(Sharding::None).init(&group, model, sgd()).unwrap();
        let loss = replica.model().forward(rows(group.rank(), &device)).tanh().mean();
        replica.step(0.5, (loss, 2 + group.rank())).unwrap();
        assert_close(&agreed(&mut replica), &expected, 1e-5);
    });
}
