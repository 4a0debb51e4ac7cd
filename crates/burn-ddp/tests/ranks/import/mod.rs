//! One source file, under `burn::nn` and under `burn_ddp::nn`.

use burn::module::Lora;
use burn::prelude::*;
use burn_ddp::layers::{self, Path};
use burn_ddp::{DdpConfig, Group, Precision, SafetensorsConfig, Sharding};
use burn_ddp_testkit::{ranks, scratch};

use crate::common::*;

mod learner;

mod burns {
    use burn::nn;
    include!("model.rs");
}

mod ours {
    use burn_ddp::nn;
    include!("model.rs");
}

type Loss<M> = fn(&M, Tensor<4>, Tensor<2, Int>) -> Tensor<1>;

/// Its images are in f32 at any precision.
fn inputs(seed: usize, device: &Device) -> (Tensor<4>, Tensor<2, Int>) {
    let tokens = (Tensor::<1, Int>::arange(0..12, device) * 3 + seed as i64) % 7;
    (wave([3, 2, 4, 6], seed, device), tokens.reshape([3, 4]))
}

/// The model after three steps.
fn trained<M: Module>(model: M, loss: Loss<M>, config: &DdpConfig, group: &Group) -> M {
    let device = config.device(group);
    let mut replica = config.init(group, model, sgd()).unwrap();
    for step in 0..3 {
        let (images, tokens) = inputs(10 * step + group.rank(), &device);
        let loss = loss(replica.model(), images, tokens);
        replica.step(LR, loss).unwrap();
    }
    replica.whole_model().unwrap()
}

/// `into`, with the weights of `from`, by way of a file.
fn loaded<M: Module>(into: M, from: impl Module, group: &Group) -> M {
    let file = scratch().join(format!("model-{}.bpk", group.rank()));
    _ = std::fs::remove_file(&file);
    from.save_file(&file).unwrap();
    into.load_file(file)
}

#[test]
fn both_imports_train_to_the_same_weights_at_every_stage_and_load_each_others_files() {
    ranks(2, || {
        let (group, device) = join();
        let start = settled(burns::Model::new(&device));
        // A clone would share its running statistics.
        let copy = loaded(burns::Model::new(&device), start.clone(), &group);
        let expected = values(&trained(copy, burns::Model::loss, &config(Sharding::None), &group));
        for sharding in STAGES {
            for (precision, tolerance) in [(Precision::Full, 2e-5), (Precision::Bf16, 0.03)] {
                println!("{sharding:?} in {precision:?}");
                let config = config(sharding).with_precision(precision);
                let model = loaded(ours::Model::new(&config.device(&group)), start.clone(), &group);
                let (model, calls) = layers::paths(|| trained(model, ours::Model::loss, &config, &group));
                assert!(calls.iter().all(|call| !matches!(call.path, Path::Burn(_))), "{calls:?}");
                let returned = loaded(burns::Model::new(&device), model, &group);
                assert_close(&values(&returned), &expected, tolerance);
            }
        }
    });
}

#[test]
fn both_imports_train_the_same_adapters() {
    ranks(2, || {
        let (group, _) = join();
        for sharding in [Sharding::None, Sharding::Parameters] {
            let config = config(sharding);
            let device = config.device(&group);
            let start = settled(burns::Model::new(&device).apply_lora(Lora::new(2, 4.0)));
            let model =
                loaded(ours::Model::new(&device).apply_lora(Lora::new(2, 4.0)), start.clone(), &group);
            let before = values(&start);
            let expected = values(&trained(start, burns::Model::loss, &config, &group));
            assert_ne!(expected, before);
            assert_close(&values(&trained(model, ours::Model::loss, &config, &group)), &expected, 2e-5);
        }
    });
}

#[test]
fn both_imports_write_the_same_safetensors_and_load_them() {
    let device = Device::flex();
    let files = SafetensorsConfig::new();
    let [first, second] = ["burns", "ours"].map(|name| scratch().join(format!("{name}.safetensors")));
    let start = settled(burns::Model::new(&device));
    files.save(&start, &first).unwrap();
    let model = files.load(&first, ours::Model::new(&device)).unwrap();
    assert_eq!(values(&model), values(&start));
    files.save(&model, &second).unwrap();
    assert!(std::fs::read(first).unwrap() == std::fs::read(second).unwrap());
}

fn advice_of<M: Module>(new: fn(&Device) -> M, loss: Loss<M>) -> Option<Vec<String>> {
    let output = outputs(2, || {
        let (group, device) = join();
        (0..2).for_each(|_| _ = trained(new(&device), loss, &config(Sharding::None), &group));
    })?;
    Some(output.lines().filter(|line| line.contains("use burn_ddp::nn")).map(String::from).collect())
}

#[test]
fn a_model_on_burns_layers_is_told_of_the_import_once() {
    if let Some(advice) = advice_of(burns::Model::new, burns::Model::loss) {
        assert!(
            matches!(&advice[..], [line] if line.contains("Conv1d, Conv2d, ConvTranspose2d, Linear")),
            "{advice:?}"
        );
    }
}

#[test]
fn a_model_that_mixes_both_imports_for_one_kind_of_layer_is_told_of_that_kind() {
    #[derive(Module, Debug)]
    struct Mixed {
        fused: burn_ddp::nn::Linear,
        slow: burn::nn::Linear,
    }
    let new = |device: &Device| Mixed {
        fused: burn_ddp::nn::LinearConfig::new(6, 6).init(device),
        slow: burn::nn::LinearConfig::new(6, 1).init(device),
    };
    if let Some(advice) = advice_of(new, |model, x, _| model.slow.forward(model.fused.forward(x)).mean()) {
        assert!(matches!(&advice[..], [line] if line.contains("own Linear:")), "{advice:?}");
    }
}

#[test]
fn a_model_on_the_fused_layers_is_not_told_of_the_import() {
    assert_eq!(advice_of(ours::Model::new, ours::Model::loss).unwrap_or_default(), [""; 0]);
}
