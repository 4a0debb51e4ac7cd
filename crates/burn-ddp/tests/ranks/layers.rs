//! The fused layers under a replica.

use burn::module::ParamGroup;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig};
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::layers::{self, Kernels, Path};
use burn_ddp::{CheckpointConfig, DdpConfig, Group, Precision, Replica, Sharding, SyncBatchNorm};
use burn_ddp_testkit::{ranks, scratch};

use crate::common::*;

#[derive(Module, Debug)]
struct Everything {
    convs: Vec<Conv2d>,
    batch_norm: BatchNorm,
    transformer: TransformerEncoder,
    rms_norm: RmsNorm,
    gate: SwiGlu,
    head: Linear,
}

impl Everything {
    fn new(device: &Device) -> Self {
        let conv = |stride| {
            let config = Conv2dConfig::new([4, 4], [3, 3]).with_stride([stride; 2]);
            config.with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1)).init(device)
        };
        settled(Self {
            convs: vec![conv(2), conv(1)],
            batch_norm: BatchNormConfig::new(4).init(device),
            transformer: TransformerEncoderConfig::new(8, 12, 2, 1).with_dropout(0.0).init(device),
            rms_norm: RmsNormConfig::new(8).init(device),
            gate: SwiGluConfig::new(8, 6).init(device),
            head: LinearConfig::new(6, 5).init(device),
        })
    }

    fn loss(&self, seed: usize, dtype: DType, device: &Device) -> Tensor<1> {
        let x = layers::conv2d(&self.convs[0], wave([3, 4, 4, 8], seed, device).cast(dtype));
        let x = layers::batch_norm_add_relu(&self.batch_norm, layers::conv2d(&self.convs[1], x.clone()), x);
        let x = layers::rotary(&RotaryEncodingConfig::new(4, 8).init(device), x.reshape([3, 4, 8]), 0);
        let x = layers::rms_norm(&self.rms_norm, layers::causal_transformer(&self.transformer, x));
        let targets = Tensor::<1, Int>::arange(0..12, device) % 6 - 1;
        let weight = self.head.weight.val();
        let bias = self.head.bias.as_ref().map(|bias| bias.val());
        layers::linear_cross_entropy(layers::swiglu(&self.gate, x).flatten(0, 1), weight, bias, targets)
    }
}

fn start(config: &DdpConfig, group: &Group, frozen: Option<&str>) -> Replica<Everything> {
    let model = Everything::new(&config.device(group));
    let model =
        frozen.into_iter().fold(model, |model, part| model.freeze_group(ParamGroup::from_predicate(part)));
    config.init(group, model, sgd()).unwrap()
}

fn step(replica: &mut Replica<Everything>, config: &DdpConfig) {
    let seed = 10 * replica.steps() as usize + replica.group().rank();
    let device = config.device(replica.group());
    replica.step(LR, replica.model().loss(seed, replica.dtype(), &device)).unwrap();
}

/// The weights after two steps, and then the loss in evaluation.
fn outcome(kernels: Kernels, config: &DdpConfig, group: &Group, frozen: Option<&str>) -> Vec<f32> {
    let mut replica = start(config, group, frozen);
    let (loss, calls) = layers::paths(|| {
        kernels.scope(|| {
            (0..2).for_each(|_| step(&mut replica, config));
            let dtype = replica.dtype();
            replica.evaluate(|model| model.loss(7, dtype, &group.device()).into_scalar::<f32>()).unwrap()
        })
    });
    let norms = calls.iter().filter(|call| call.layer.ends_with("norm"));
    assert!(norms.map(|call| matches!(call.path, Path::Burn(_))).eq([kernels == Kernels::Burn; 12]));
    [agreed(&mut replica), vec![loss]].concat()
}

#[test]
fn fused_layers_train_and_evaluate_as_burns_do_at_every_stage_with_or_without_frozen_weights() {
    ranks(2, || {
        let (group, _) = join();
        for frozen in [None, Some("convs.1"), Some("norm"), Some("weight")] {
            let expected = outcome(Kernels::Burn, &config(Sharding::None), &group, frozen);
            for sharding in STAGES {
                println!("{sharding:?} with {frozen:?} frozen");
                assert_close(&outcome(Kernels::Fused, &config(sharding), &group, frozen), &expected, 2e-5);
            }
        }
    });
}

#[test]
fn fused_layers_in_bf16_stay_near_full_precision() {
    ranks(2, || {
        let (group, _) = join();
        let expected = outcome(Kernels::Burn, &config(Sharding::None), &group, None);
        for sharding in STAGES {
            let config = config(sharding).with_precision(Precision::Bf16);
            assert_close(&outcome(Kernels::Fused, &config, &group, None), &expected, 0.03);
        }
    });
}

#[test]
fn fused_layers_gather_their_weights_again_for_backward_instead_of_keeping_them() {
    ranks(2, || {
        let (group, _) = join();
        let bytes_of_a_step = |keep| {
            let config = config(Sharding::Parameters).with_keep_gathered(keep);
            let mut replica = start(&config, &group, None);
            (0..2).for_each(|_| step(&mut replica, &config));
            let before = group.counters().bytes;
            step(&mut replica, &config);
            group.counters().bytes - before
        };
        // The second convolution, the transformer's six matrices and the gate's two. A rank gets half of each.
        let needed_again = 4 * 4 * 9 + 4 * 8 * 8 + 2 * 8 * 12 + 2 * 8 * 6;
        assert!(bytes_of_a_step(false) >= bytes_of_a_step(true) + 4 * needed_again / 2);
    });
}

#[test]
fn resuming_with_fused_layers_gives_the_same_bits() {
    ranks(2, || {
        let (group, _) = join();
        for sharding in STAGES {
            let config = config(sharding);
            let folder = scratch().join(format!("{sharding:?}"));
            let [unbroken, resumed] = [false, true].map(|resume| {
                let mut replica = start(&config, &group, None);
                let checkpoints = CheckpointConfig::new(&folder).with_resume(resume);
                let mut checkpoints = checkpoints.init(&mut replica, &[]).unwrap();
                while replica.steps() < 4 {
                    Kernels::Fused.scope(|| step(&mut replica, &config));
                    if replica.steps() == 2 {
                        checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
                    }
                }
                agreed(&mut replica)
            });
            assert_eq!(unbroken, resumed);
        }
    });
}

#[test]
fn synchronised_batch_norm_shares_the_kernels_and_takes_a_rank_without_rows() {
    ranks(3, || {
        let (group, device) = join();
        let share = |rank: usize| wave([[2, 0, 5][rank], 3, 4], rank, &device) + 1000.0;
        let norm = || BatchNormConfig::new(3).init(&device);
        let results = |x: Tensor<3>, forward: &dyn Fn(Tensor<3>) -> Tensor<3>| {
            let x = x.require_grad();
            let y = forward(x.clone());
            let gradient = x.grad(&(y.clone().square() * y.clone()).sum().backward()).unwrap();
            [y.into_data(), gradient.into_data()].map(|data| data.iter().collect::<Vec<f32>>())
        };
        let joined = norm();
        let synced = SyncBatchNorm::new(norm(), &group);
        let (expected, own) = Kernels::Fused.scope(|| {
            let expected =
                results(Tensor::cat(vec![share(0), share(2)], 0), &|x| layers::batch_norm(&joined, x));
            let (own, calls) = layers::paths(|| results(share(group.rank()), &|x| synced.forward(x)));
            assert!(calls[0].layer == "batch_norm" && !matches!(calls[0].path, Path::Burn(_)));
            (expected, own)
        });
        for (own, expected) in own.iter().zip(&expected) {
            assert_close(&group.exchange(own).unwrap().concat(), expected, 2e-5);
        }
        assert_close(&values(&synced), &values(&joined), 2e-5);
    });
}
