//! LoRA and frozen weights at every stage, and their checkpoints.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use burn::module::{Lora, ModuleMapper, Param, ParamGroup};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{CheckpointConfig, Group, Replica, Sharding, layers, load_checkpoint};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::checkpoints::copy_fixture;
use crate::common::*;

/// The first head has no adapter, and is only frozen.
pub fn adapted(device: &Device) -> Net {
    let lora = Lora::new(2, 3.0).set_param_group(ParamGroup::from_any_predicates(vec!["stem", "block"]));
    settled(burn_ddp::apply_lora(Net::new(device), lora))
}

#[test]
fn adapters_train_as_in_plain_burn_at_every_stage() {
    ranks(3, || {
        let (group, device) = join();
        let mut schedule = plain_schedule(0..3, 3);
        schedule[1][1] = vec![Batch { repeats: 2, ..batch(7) }, batch(8)];
        let burns = || settled(Net::new(&device).apply_lora(Lora::new(2, 3.0)));
        for make in [&burns as &dyn Fn() -> Net, &|| adapted(&device)] {
            let expected = reference(make(), adamw(), &schedule);
            assert_ne!(expected, values(&make()));
            for sharding in STAGES {
                let mut replica = config(sharding).init(&group, make(), adamw()).unwrap();
                train(&mut replica, &schedule);
                assert_close(&agreed(&mut replica), &expected, 1e-5);
                let whole = replica.whole_model().unwrap().loss(batch(1)).into_scalar();
                assert_close(
                    &[replica.evaluate(|net| net.loss(batch(1)).into_scalar()).unwrap()],
                    &[whole],
                    1e-6,
                );
            }
        }
    });
}

#[derive(Module, Debug)]
struct Tagger {
    words: Embedding,
    stack: Vec<Linear>,
}

impl Tagger {
    fn new(device: &Device) -> Self {
        let stack = (0..4).map(|at| LinearConfig::new(6, 6).with_bias(at % 2 == 0).init(device)).collect();
        let plain = Self { words: EmbeddingConfig::new(9, 6).init(device), stack };
        let lora =
            Lora::new(2, 5.0).set_param_group(ParamGroup::from_any_predicates(vec!["stack.1", "stack.2"]));
        settled(burn_ddp::apply_lora(plain, lora))
    }

    /// The outputs of the embedding and of each layer.
    fn outputs(&self, seed: usize, linear: fn(&Linear, Tensor<3>) -> Tensor<3>) -> Vec<Tensor<3>> {
        let tokens = Tensor::from_data(
            [[seed % 9, 3, 4], [1, 8, seed % 5]].map(|row| row.map(|at| at as i32)),
            &self.devices()[0],
        );
        let mut outputs = vec![self.words.forward(tokens)];
        for layer in &self.stack {
            outputs.push(linear(layer, outputs[outputs.len() - 1].clone()).tanh());
        }
        outputs
    }
}

#[test]
fn the_fused_linear_applies_adapters_and_tracks_nothing_for_a_frozen_base() {
    ranks(2, || {
        let (group, device) = join();
        let mut expected = Tagger::new(&device);
        let mut optimizer = adamw();
        for step in 0..3usize {
            let loss =
                |rank: usize| expected.outputs(2 * step + rank, Linear::forward)[4].clone().square().mean();
            let gradients = GradientsParams::from_grads(((loss(0) + loss(1)) / 2.0).backward(), &expected);
            expected = optimizer.step(LR, expected, gradients);
        }
        for (sharding, kernels) in STAGES
            .into_iter()
            .flat_map(|stage| [layers::Kernels::Auto, layers::Kernels::Burn].map(|kernels| (stage, kernels)))
        {
            let config = config(sharding);
            let mut replica = config.init(&group, Tagger::new(&config.device(&group)), adamw()).unwrap();
            for step in 0..3 {
                let outputs =
                    kernels.scope(|| replica.model().outputs(2 * step + group.rank(), layers::linear));
                assert_eq!(
                    Vec::from_iter(outputs.iter().map(Tensor::is_tracked)),
                    [false, false, true, true, true]
                );
                replica.step(LR, outputs[4].clone().square().mean()).unwrap();
            }
            assert_close(&agreed(&mut replica), &values(&expected), 1e-5);
        }
    });
}

#[test]
fn a_sharded_model_with_adapters_is_not_saved_as_if_it_had_weights() {
    ranks(2, || {
        let (group, device) = join();
        let layer = burn_ddp::apply_lora(LinearConfig::new(4, 4).init(&device), Lora::new(2, 2.0));
        let replica = config(Sharding::Parameters).init(&group, layer, sgd()).unwrap();
        let saved = replica.model().clone().save_file(scratch().join(format!("{}.bpk", group.rank())));
        assert_mentions(saved.unwrap_err(), &["is sharded", "export"]);
    });
}

fn checkpoint(step: u64) -> PathBuf {
    scratch().join(format!("run/step-{step:08}"))
}

/// Which file a checkpoint's first frozen weights are in, and how many names that has.
fn base_of(step: u64) -> (u64, u64) {
    let file = checkpoint(step).join("frozen-0.bpk").metadata().unwrap();
    (file.ino(), file.nlink())
}

/// Resumes or starts, and saves after each step until `last`.
fn train_to(group: &Group, sharding: Sharding, net: Net, last: usize) -> Replica<Net> {
    let mut replica = config(sharding).with_ema_decay(0.5).init(group, net, fused()).unwrap();
    let config = CheckpointConfig::new(scratch().join("run")).with_keep(2).with_resume(true);
    let mut checkpoints = config.init(&mut replica, &[]).unwrap();
    for step in replica.steps() as usize..last {
        train(&mut replica, &plain_schedule(step..step + 1, group.world_size()));
        checkpoints.save(&mut replica).unwrap();
    }
    checkpoints.wait().unwrap();
    replica
}

pub struct Halve;

impl ModuleMapper for Halve {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|weight| weight / 2.0)
    }
}

#[test]
fn the_frozen_base_is_written_once_and_outlives_the_checkpoint_that_wrote_it() {
    ranks(2, || {
        let (group, device) = join();
        train_to(&group, Sharding::Parameters, adapted(&device), 1);
        let (file, _) = base_of(1);
        group.barrier().unwrap();
        // Another stage, and a base that only the checkpoint can supply.
        let blank = || adapted(&device).valid().map(&mut Halve).train();
        let mut replica = train_to(&group, Sharding::None, blank(), 4);
        assert!(!checkpoint(1).exists() && !checkpoint(2).exists());
        assert_eq!([base_of(3), base_of(4)], [(file, 2); 2]);
        let own = std::fs::read(checkpoint(4).join("rank-0.bpk")).unwrap();
        let has = |name: &str| own.windows(name.len()).any(|window| window == name.as_bytes());
        assert!(has("stem.weight.lora.a") && !has("heads.0.weight"));
        let expected = reference(adapted(&device), adamw(), &plain_schedule(0..4, 2));
        assert_close(&agreed(&mut replica), &expected, 1e-5);
        assert_eq!(values(&load_checkpoint(checkpoint(4), blank()).unwrap()), agreed(&mut replica));
    });
}

#[test]
fn a_base_that_changed_is_written_again_and_a_damaged_one_is_named() {
    ranks(2, || {
        let (group, device) = join();
        let mut replica = train_to(&group, Sharding::Parameters, adapted(&device), 1);
        let mut checkpoints =
            CheckpointConfig::new(scratch().join("run")).with_keep(9).open(&group, &[]).unwrap();
        let head = || ParamGroup::from_predicate("heads.0");
        type Change<'a> = &'a dyn Fn(&mut Replica<Net>);
        let changes: [Change; 3] = [
            &|replica| replica.change_weights(&mut Halve).unwrap(),
            &|replica| replica.unfreeze(head()).unwrap(),
            &|replica| replica.freeze(head()).unwrap(),
        ];
        for (change, step) in changes.into_iter().zip(2..) {
            change(&mut replica);
            train(&mut replica, &plain_schedule(0..1, 2));
            checkpoints.save(&mut replica).unwrap();
            checkpoints.wait().unwrap();
            assert_eq!(base_of(step).1, 1);
            assert_eq!(
                values(&load_checkpoint(checkpoint(step), adapted(&device)).unwrap()),
                agreed(&mut replica)
            );
        }
        if group.rank() == 0 {
            std::fs::write(checkpoint(4).join("frozen-1.bpk"), "cut").unwrap();
        }
        group.barrier().unwrap();
        assert_mentions(
            load_checkpoint(checkpoint(4), adapted(&device)).unwrap_err(),
            &["frozen-1.bpk", "checksum"],
        );
        train(&mut replica, &plain_schedule(0..1, 2));
        checkpoints.save(&mut replica).unwrap();
        checkpoints.wait().unwrap();
        assert_eq!(values(&load_checkpoint(checkpoint(5), adapted(&device)).unwrap()), agreed(&mut replica));
    });
}

/// The fixture is `train_to` step 2 under parameter sharding, on two ranks. It may never be rewritten.
#[test]
fn format_version_4_still_resumes() {
    ranks(2, || {
        let (group, device) = join();
        let mut expected =
            config(Sharding::None).with_ema_decay(0.5).init(&group, adapted(&device), fused()).unwrap();
        train(&mut expected, &plain_schedule(0..3, 2));
        copy_fixture(&group, "format-4", "run/step-00000002");
        let mut resumed =
            train_to(&group, Sharding::Gradients, adapted(&device).valid().map(&mut Halve).train(), 3);
        assert_close(&agreed(&mut resumed), &agreed(&mut expected), 1e-5);
        let [resumed, expected] =
            [resumed, expected].map(|mut one| values(&one.ema().unwrap().whole_model().unwrap()));
        assert_close(&resumed, &expected, 1e-5);
    });
}
