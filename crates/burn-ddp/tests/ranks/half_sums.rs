//! Mixed precision loses neither sums of many terms, nor the bits of what training leaves alone.

use burn::module::{Initializer, RunningState};
use burn::nn::{BatchNormConfig, Embedding, EmbeddingConfig, PositionalEncodingConfig, RotaryEncodingConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::layers::Kernels;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;

fn mixed(sharding: Sharding) -> DdpConfig {
    config(sharding).with_precision(Precision::Bf16)
}

#[test]
fn a_frequent_tokens_gradient_is_whole_on_every_path_and_burns_own_embedding_is_refused() {
    ranks(2, || {
        let (group, device) = join();
        let tokens = || Tensor::<1, Int>::arange(0..4096, &device).remainder_scalar(2).unsqueeze();
        for config in STAGES.map(mixed) {
            let step = |look_up: &dyn Fn(&Embedding) -> Tensor<3>| {
                let model = EmbeddingConfig::new(2, 1).with_initializer(Initializer::Zeros).init(&device);
                let mut replica = config.init(&group, model, SgdConfig::new().init())?;
                replica.step(1.0, look_up(replica.model()).cast(DType::F32).mean())?;
                Ok::<_, DdpError>(agreed(&mut replica))
            };
            for kernels in [Kernels::Auto, Kernels::Burn] {
                assert_eq!(
                    step(&|table| kernels.scope(|| layers::embedding(table, tokens()))).unwrap(),
                    [-0.5; 2]
                );
            }
            assert_mentions(
                step(&|table| table.forward(tokens())).unwrap_err(),
                &["`weight`", "layers::embedding"],
            );
        }
    });
}

#[test]
fn batch_norms_mean_gets_there_and_burns_own_is_refused() {
    ranks(2, || {
        let (group, device) = join();
        let model = BatchNormConfig::new(1).with_momentum(0.01).init(&device);
        let mut replica = mixed(Sharding::None).init(&group, model, sgd()).unwrap();
        let x = || Tensor::<2>::from_data([[96.0], [104.0]], &device).cast(DType::BF16);
        let refused = replica.step(0.0, replica.model().forward(x()).mean());
        assert_mentions(refused.unwrap_err(), &["`running_mean`", "layers::batch_norm"]);
        for _ in 0..600 {
            replica.step(0.0, layers::batch_norm(replica.model(), x()).mean()).unwrap();
        }
        assert_close(&[replica.whole_model().unwrap().running_mean.value().into_scalar()], &[99.76], 0.01);
    });
}

#[test]
fn a_buffers_unchanged_elements_keep_their_bits_through_exports_and_resumes() {
    ranks(2, || {
        let (group, device) = join();
        let model = |first: f32| {
            (Net::new(&device), RunningState::new(Tensor::<1>::from_data([first, 0.0], &device)))
        };
        let buffer =
            |model: (Net, RunningState<Tensor<1>>)| Vec::from_iter(model.1.value().into_data().iter::<f32>());
        for (steps, (sharding, first)) in (1..).zip(STAGES.into_iter().zip([0.9999, 7.0, 7.0, 7.0])) {
            let mut replica = mixed(sharding).init(&group, model(first), sgd()).unwrap();
            let run = RunConfig::new(scratch()).with_resume(true).init(&mut replica, &[]).unwrap();
            let (net, state) = replica.model();
            state.update(state.value_sync() + Tensor::<1>::from_data([0.0, 1.0], &device).cast(DType::BF16));
            replica.step(LR, net.loss(batch(0))).unwrap();
            run.finish(&mut replica).unwrap();
            let expected = [0.9999, steps as f32];
            assert_eq!(buffer(replica.whole_model().unwrap()), expected);
            assert_eq!(buffer(model(5.0).load_file(scratch().join("model.bpk"))), expected);
            assert_eq!(buffer(load_checkpoint(scratch().join("checkpoints"), model(5.0)).unwrap()), expected);
        }
    });
}

#[test]
fn both_encodings_of_position_take_bf16() {
    let device = Device::flex().autodiff();
    let x = wave([2, 3, 4], 0, &device);
    let floats = |y: Tensor<3>| Vec::from_iter(y.into_data().iter::<f32>());
    let added = PositionalEncodingConfig::new(4).init(&device);
    let turned = RotaryEncodingConfig::new(8, 4).init(&device);
    let half = x.clone().cast(DType::BF16);
    assert_eq!(floats(layers::positional_encoding(&added, x.clone())), floats(added.forward(x.clone())));
    assert_close(
        &floats(layers::positional_encoding(&added, half.clone())),
        &floats(added.forward(x.clone())),
        0.02,
    );
    assert_close(&floats(layers::rotary(&turned, half, 0)), &floats(turned.forward(x)), 0.02);
}
