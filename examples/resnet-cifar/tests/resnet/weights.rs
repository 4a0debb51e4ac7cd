//! The weights that a run ends on, and starting from a saved model.

use std::fs;

use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::tensor::Tolerance;
use burn_ddp_testkit::{Running, assert_mentions, scratch};
use resnet_cifar::{Architecture, ResNet};

use crate::runs::lines;
use crate::{command, run, start, summary};

/// By default ranks share out the cores, so each world size has another number of threads.
#[test]
fn exact_sums_give_one_hash_on_one_rank_on_two_and_after_a_resume_with_no_thread_count_set() {
    let hash = |out, threads: Option<&str>, flags: &str| {
        let mut command = command("", out, &format!("--exact --global-batch 64 --batch-size 32 {flags}"));
        command.env_remove("RAYON_NUM_THREADS").env_remove("OMP_NUM_THREADS");
        command.envs(threads.map(|count| ("OMP_NUM_THREADS", count)));
        let output = Running::start(&mut command).finish().succeeded();
        (summary(out)["weights_sha256"][0].as_str().unwrap().to_owned(), output)
    };
    let (alone, _) = hash("one", None, "--max-steps 4 --ranks 1");
    assert_eq!(hash("two", None, "--max-steps 4 --ranks 2").0, alone);
    assert_ne!(hash("resumed", None, "--max-steps 2 --ranks 2 --resume").0, alone);
    let (resumed, output) = hash("resumed", None, "--max-steps 4 --ranks 1 --resume");
    assert_mentions(output, &["resumed at step 2"]);
    assert_eq!(resumed, alone);
    // On a machine with one core, all of those had one thread.
    assert_eq!(hash("threads", Some("3"), "--max-steps 4 --ranks 1").0, alone);
}

#[test]
fn a_saved_model_keeps_its_accuracy_and_trains_further() {
    let trained = run("first", "--max-steps 30");
    let checked = run("check", "--ranks 2 --sharding parameters --weights first/model.bpk --max-steps 0");
    assert_eq!(checked["test_accuracy"], trained["test_accuracy"]);

    let tuned = run("second", "--weights first/model.bpk --max-steps 2");
    let first_loss = |out| lines(out)[0]["loss"].as_f64().unwrap();
    assert!(first_loss("second") < 0.5 * first_loss("first"));
    assert_ne!(tuned["weights_sha256"], trained["weights_sha256"]);
}

#[test]
fn a_file_that_is_not_this_model_is_named_before_any_output() {
    run("first", "--max-steps 1");
    let whole = fs::read(scratch().join("first/model.bpk")).unwrap();
    fs::write(scratch().join("cut.bpk"), &whole[..whole.len() / 2]).unwrap();
    for (flags, cause) in [
        ("--weights missing.bpk", "cannot read a model from missing.bpk"),
        ("--weights cut.bpk", "cannot read a model from cut.bpk"),
        ("--weights first/summary.json", "cannot read a model from first/summary.json"),
        ("--weights first/model.bpk --model resnet20 --ranks 2", "first/model.bpk is not a Resnet20"),
    ] {
        assert_mentions(start("out", flags).finish().failed(), &[cause]);
        assert!(!scratch().join("out").exists());
    }
}

/// The published accuracy holds only while the file's paths and the network's arithmetic stay as they are.
#[test]
fn the_trained_resnet_20_loads_and_gives_the_logits_that_pytorch_does() {
    // From the same weights and image, in the ResNet-20 of `benches/peers/torch_models.py`.
    const LOGITS: [f32; 10] =
        [0.2863, -0.1718, 7.9987, 3.3596, -3.9225, -1.1828, -2.6026, -2.6832, 0.7101, -1.7695];

    let device = Device::flex();
    let record = ModuleRecord::load(concat!(env!("CARGO_MANIFEST_DIR"), "/resnet20-cifar10.bpk")).unwrap();
    let model = ResNet::new(Architecture::Resnet20, 3, 10, &device).try_load_record(record).unwrap();
    let stripes: Vec<f32> = (0..3 * 32 * 32).map(|at| (at % 61) as f32 / 30.0 - 1.0).collect();
    let logits = model.forward(Tensor::from_data(TensorData::new(stripes, [1, 3, 32, 32]), &device));
    logits.into_data().assert_approx_eq::<f32>(&TensorData::from([LOGITS]), Tolerance::absolute(1e-3));
}
