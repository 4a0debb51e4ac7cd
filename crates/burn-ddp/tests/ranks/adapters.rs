//! Freezing or adapting one model leaves its clones alone, and an adapter's file has all that was trained.

use burn::module::{Lora, ParamGroup};
use burn::nn::conv::Conv2dConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;

#[derive(Module, Debug)]
struct Classifier {
    body: Linear,
    norm: BatchNorm,
    head: Linear,
}

impl Classifier {
    /// Its weights are lazy.
    fn new(device: &Device) -> Self {
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        Self { body: linear(5, 7), norm: BatchNormConfig::new(7).init(device), head: linear(7, 3) }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.head.forward(self.norm.forward(self.body.forward(x)).tanh())
    }
}

fn train(replica: &mut Replica<Classifier>) {
    let device = replica.group().device().autodiff();
    for step in 0..3 {
        let y = replica.model().forward(wave([4, 5], step + 9 * replica.group().rank(), &device));
        replica.step(0.3, (y - 1.0).square().mean()).unwrap();
    }
}

fn floats(tensor: Tensor<2>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

fn lora(part: &str, alpha: f64) -> Lora {
    Lora::new(2, alpha).set_param_group(ParamGroup::from_predicate(part))
}

#[test]
fn a_model_learns_while_its_frozen_clone_stays() {
    ranks(2, || {
        let (group, device) = join();
        let probe = || wave([2, 5], 3, &group.device());
        for config in STAGES.map(config) {
            let model = Classifier::new(&device);
            let body = config.init_frozen(&group, model.body.clone()).unwrap();
            let whole = config.init_frozen(&group, model.clone()).unwrap();
            let mut replica = config.init(&group, model, sgd()).unwrap();
            let outputs = |replica: &mut Replica<Classifier>| {
                let both = |model: &Classifier| {
                    [
                        body.forward(probe()),
                        model.body.forward(probe()),
                        whole.forward(probe()),
                        model.forward(probe()),
                    ]
                };
                replica.evaluate(both).unwrap().map(floats)
            };
            let before = outputs(&mut replica);
            assert_eq!((&before[0], &before[2]), (&before[1], &before[3]));
            train(&mut replica);
            let after = outputs(&mut replica);
            assert_eq!([0, 1, 2, 3].map(|at| after[at] == before[at]), [true, false, true, false]);
        }
    });
}

#[test]
fn a_frozen_or_adapted_clone_changes_neither_the_buffers_nor_the_roles_of_the_model() {
    ranks(1, || {
        let (group, device) = join();
        let model = Classifier::new(&device);
        drop(apply_lora(model.clone(), lora("body", 4.0)));
        DdpConfig::new().with_precision(Precision::Bf16).init_frozen(&group, model.clone()).unwrap();
        assert!(model.body.weight.is_require_grad() && model.head.weight.is_require_grad());
        assert_eq!(model.norm.running_var.value().dtype(), burn::tensor::DType::F32);
    });
}

#[test]
fn an_adapters_file_has_the_head_and_the_statistics_and_knows_its_alpha() {
    ranks(2, || {
        let (group, device) = join();
        let files = SafetensorsConfig::new().with_contents(Contents::Adapters);
        let adapted = |alpha| apply_lora(settled(Classifier::new(&device)), lora("body", alpha));
        for (number, config) in STAGES.map(config).into_iter().enumerate() {
            let mut replica = config.init(&group, adapted(4.0), sgd()).unwrap();
            replica.unfreeze(ParamGroup::from_predicate("head")).unwrap();
            let folder = scratch().join(number.to_string());
            let mut checkpoints = CheckpointConfig::new(&folder).init(&mut replica, &[]).unwrap();
            train(&mut replica);
            checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
            let [shared, plain, offline] =
                [9, group.rank(), 2 + group.rank()].map(|name| folder.join(format!("{name}.st")));
            replica.export_safetensors(&files, &shared).unwrap();
            let whole = replica.whole_model().unwrap();
            files.save(&whole, &plain).unwrap();
            files.export_checkpoint(&folder, &adapted(4.0), &offline).unwrap();
            for file in [shared, plain, offline] {
                assert_eq!(values(&files.load(&file, adapted(4.0)).unwrap()), values(&whole), "{file:?}");
                assert!(
                    !String::from_utf8_lossy(&std::fs::read(&file).unwrap()).contains("\"body.weight\":{")
                );
                assert_mentions(files.load(&file, adapted(2.0)).unwrap_err(), &["alpha of 4", "has 2"]);
            }

            let mut other = config.init(&group, adapted(2.0), sgd()).unwrap();
            let resumed = CheckpointConfig::new(&folder).with_resume(true).init(&mut other, &[]);
            assert_mentions(resumed.unwrap_err(), &["`body.weight`", "alpha of 4"]);
            assert_mentions(load_checkpoint(&folder, adapted(2.0)).unwrap_err(), &["alpha"]);
        }
    });
}

#[test]
fn a_group_that_can_get_no_adapter_is_an_error() {
    ranks(2, || {
        let (group, device) = join();
        let model = || (Classifier::new(&device), vec![Conv2dConfig::new([1, 1], [3, 3]).init(&device)]);
        let init = |model| DdpConfig::new().init(&group, model, sgd());
        let typo =
            apply_lora(model(), lora("q_proj", 4.0)).unfreeze_group(ParamGroup::from_predicate("head"));
        assert_mentions(init(typo).unwrap_err(), &["matches no"]);
        assert_mentions(
            init(apply_lora(model(), lora("weight", 4.0))).unwrap_err(),
            &["`1.0.weight`", "only matrices"],
        );
        let twice = apply_lora(apply_lora(model(), lora("body", 4.0)), lora("body", 4.0));
        assert_mentions(init(twice).unwrap_err(), &["body.weight", "already"]);
        init(apply_lora(model(), Lora::new(2, 4.0))).unwrap();
    });
}

#[test]
fn adapters_of_two_calls_both_learn() {
    ranks(2, || {
        let (group, device) = join();
        for config in STAGES.map(config) {
            let model =
                apply_lora(apply_lora(Classifier::new(&device), lora("body", 4.0)), lora("head", 2.0));
            let mut replica = config.init(&group, model, sgd()).unwrap();
            train(&mut replica);
            let whole = replica.whole_model().unwrap();
            for layer in [whole.body, whole.head] {
                assert!(floats(layer.weight.adapter().unwrap().b.val()).iter().all(|value| *value != 0.0));
            }
        }
    });
}
